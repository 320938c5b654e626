import json

import numpy as np
import pytest
from evaluation.synthetic import predict_row_by_row, write_text_dataset
from scipy import stats
from sklearn.metrics import f1_score

from mmseq2set import compare, evaluate
from mmseq2set.cli import main
from mmseq2set.evaluation.formatting import build_report_tables, format_tables


def test_comparison_matches_scipy(model, dataset, rows, references, write_prediction_file):
    generator = np.random.default_rng(0)
    runs = {name: references ^ (generator.random((3, 48, 5)) < rate) for name, rate in (("a", 0.2), ("b", 0.25))}
    files = {
        name: [write_prediction_file(sets, name=f"{name}{index}.jsonl") for index, sets in enumerate(runs[name])]
        for name in runs
    }
    result = compare(files | {"model": model, "two": files["b"][:2]}, dataset)
    systems = result["systems"]

    first_f1 = [f1_score(references, sets, average="micro") for sets in runs["a"]]
    second_f1 = [f1_score(references, sets, average="micro") for sets in runs["b"]]
    expected = {
        "mean": np.mean(second_f1),
        "spread": stats.tstd(second_f1),
        "difference": np.mean(second_f1) - np.mean(first_f1),
        "p_over_runs": stats.ttest_rel(first_f1, second_f1).pvalue,
        "p_over_rows": None,
    }
    summary = systems["b"]["micro_f1"]
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
    assert summary["interval"][0] < summary["difference"] < summary["interval"][1]
    row_errors = [(sets != references).mean((0, 2)) for sets in runs.values()]
    assert systems["b"]["hamming_loss"]["p_over_rows"] == pytest.approx(stats.ttest_rel(*row_errors).pvalue)
    model_f1 = f1_score(references, predict_row_by_row(model, rows["test"]), average="micro")
    assert systems["model"]["micro_f1"]["p_over_runs"] == pytest.approx(stats.ttest_1samp(first_f1, model_f1).pvalue)
    assert systems["two"]["micro_f1"]["p_over_runs"] is None
    assert result["precision_modes"]["model"] == [evaluate(model, dataset, brief=True)["precision_mode"]]

    report = evaluate(files["b"][1], dataset)
    for key in ("by_group", "by_pattern"):
        scores = {name: section["systems"]["b"]["jaccard"]["runs"][1] for name, section in result[key].items()}
        assert scores == {name: section["jaccard"] for name, section in report[key].items()}
    assert json.loads(json.dumps(result, allow_nan=False)) == result


def test_repeated_run_and_missing_name_are_rejected(dataset, references, write_prediction_file):
    path = write_prediction_file(references)
    with pytest.raises(ValueError, match="same run twice"):
        compare({"a": [path, path]}, dataset)
    with pytest.raises(SystemExit, match="a name is expected"):
        main(["compare", str(dataset), "--system", str(path), str(path)])


def test_intervals_and_tests_treat_groups_as_clusters(tmp_path, write_prediction_file):
    generator = np.random.default_rng(0)
    speaker_ids = np.arange(30).repeat(9)
    references = generator.random((30, 3)) < 0.5
    predictions = {name: references ^ (generator.random(references.shape) < 0.3) for name in ("a", "b")}
    files = {name: write_prediction_file(sets[speaker_ids], name=f"{name}.jsonl") for name, sets in predictions.items()}
    grouped = write_text_dataset(tmp_path / "grouped", references[speaker_ids], group_ids=speaker_ids)
    ungrouped = write_text_dataset(tmp_path / "ungrouped", references[speaker_ids])

    report = evaluate(files["a"], grouped)
    ungrouped_width = np.ptp(evaluate(files["a"], ungrouped)["intervals"]["micro_f1"])
    assert np.ptp(report["intervals"]["micro_f1"]) / ungrouped_width == pytest.approx(9**0.5, abs=0.5)
    assert "30 groups of rows" in format_tables(build_report_tables(report))
    expected = stats.ttest_rel((predictions["b"] != references).mean(1), (predictions["a"] != references).mean(1))
    summary = compare(files, grouped)["systems"]["b"]["hamming_loss"]
    assert summary["p_over_rows"] == pytest.approx(expected.pvalue)
    assert summary["interval"] == pytest.approx(expected.confidence_interval(), abs=0.02)

import json
import stat
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, List
from evaluation.synthetic import assert_scores, build_inputs, predict_row_by_row, write_text_dataset
from sklearn.metrics import balanced_accuracy_score, f1_score
from tiny import SIZES, create_tiny_model

import mmseq2set
from mmseq2set import evaluate
from mmseq2set.cli import main
from mmseq2set.evaluation.formatting import build_report_tables, format_tables
from mmseq2set.evaluation.html_report import write_html_report
from mmseq2set.evaluation.missing_rates import sample_dropped_inputs


def format_report(report):
    return format_tables(build_report_tables(report))


@pytest.fixture(scope="module")
def report(model, dataset):
    return evaluate(model, dataset, withhold=[*SIZES, "text,audio"])


@pytest.fixture(scope="module")
def predictions(model, rows):
    return predict_row_by_row(model, rows["test"])


def test_scores_match_row_by_row_predictions(report, predictions, references):
    assert_scores(report, predictions, references)
    assert_scores(report["by_group"]["free labels"], predictions[:, :3], references[:, :3])
    assert report["group_accuracy"] == {"mood": (predictions[:, 3] == references[:, 3]).mean()}
    label_f1 = [scores["f1"] for scores in report["by_label"].values()]
    assert label_f1 == pytest.approx(f1_score(references, predictions, average=None))
    assert report["cooccurrence"]["predicted"][0][3] == (predictions[:, 0] & predictions[:, 3]).sum()
    assert report["cooccurrence"]["true"][1][4] == (references[:, 1] & references[:, 4]).sum()
    assert all(low <= report[name] <= high for name, (low, high) in report["intervals"].items())


def test_patterns_partition_the_rows(report, predictions, rows, references):
    patterns = ["+".join(name for name in SIZES if row[name] is not None) or "no input" for row in rows["test"]]
    assert set(report["by_pattern"]) == set(patterns)
    assert report["rows_without_input"] == patterns.count("no input") > 0
    for name, section in report["by_pattern"].items():
        mask = np.array(patterns) == name
        assert_scores(section, predictions[mask], references[mask])


def test_log_likelihood_matches_set_log_prob(report, model, rows, references):
    log_probs = [
        model.set_log_prob(labels=torch.from_numpy(labels[None]), **build_inputs(row)).item()
        for row, labels in zip(rows["test"], references, strict=True)
    ]
    assert report["log_likelihood"] == pytest.approx(np.mean(log_probs), abs=1e-4)


@pytest.mark.parametrize("modalities", [["video"], ["text", "audio"]])
def test_withholding_equals_masking(modalities, report, predictions, model, rows, references):
    indices = [index for index, row in enumerate(rows["test"]) if any(row[name] is not None for name in modalities)]
    masked_predictions = predict_row_by_row(model, [rows["test"][index] for index in indices], modalities)
    assert (masked_predictions != predictions[indices]).any()
    section = report["withheld"]["+".join(modalities)]
    assert_scores(section, masked_predictions, references[indices])
    masked_f1 = f1_score(references[indices], masked_predictions, average=None)
    changes = masked_f1 - f1_score(references[indices], predictions[indices], average=None)
    assert list(section["f1_change_by_label"].values()) == pytest.approx(changes)
    assert section["change"]["macro_f1"] == pytest.approx(changes.mean())


def test_missing_rates_equal_masking(report, model, rows, references):
    is_present = np.array([[row[name] is not None for name in SIZES] for row in rows["test"]])
    masks = sample_dropped_inputs(is_present)
    rates = [section["missing_rate"] for section in report["by_missing_rate"]]
    assert rates == [mask.sum() / is_present.sum() for mask in masks]
    assert rates[:4] == pytest.approx([0, 0.1, 0.2, 0.3], abs=0.01)
    np.testing.assert_array_equal((is_present & ~masks[-1]).sum(1), is_present.any(1))
    assert report["by_missing_rate"][0]["micro_f1"] == report["micro_f1"]
    masked_rows = [
        row | dict.fromkeys(np.array(list(SIZES))[mask]) for row, mask in zip(rows["test"], masks[3], strict=True)
    ]
    assert_scores(report["by_missing_rate"][3], predict_row_by_row(model, masked_rows), references)
    assert "By missing rate" in format_report(report)


def test_each_label_family_is_scored(model, dataset, predictions, references, monkeypatch):
    monkeypatch.setattr(model.config, "label_families", {"topic": ["l0", "l2"], "tone": ["l1", "l3", "l4"]})
    report = evaluate(model, dataset, withhold=[], resamples=0)
    assert_scores(report["by_family"]["topic"], predictions[:, [0, 2]], references[:, [0, 2]])
    assert report["by_family"]["tone"]["group_accuracy"] == report["group_accuracy"]
    assert report["by_missing_rate"] == []
    assert "By label family" in format_report(report)
    comparison = mmseq2set.compare({"model": model}, dataset)["by_family"]["topic"]
    assert comparison["systems"]["model"]["micro_f1"]["mean"] == report["by_family"]["topic"]["micro_f1"]
    assert list(evaluate(model, dataset, dataset_config="mood", brief=True)["by_family"]) == ["tone"]


def test_labels_that_the_dataset_lacks_affect_no_score(model, dataset, tmp_path):
    model.save_pretrained(tmp_path / "model")
    report = evaluate(model, dataset, dataset_config="mood", withhold=[], resamples=0)
    # With one label of a group and no other label, the confidence is that label's probability.
    assert report["by_confidence"][0]["confidence"] >= 0.5
    for name in ("predictions.csv", "predictions.jsonl"):
        main(["predict", str(tmp_path / "model"), str(dataset), "--output", str(tmp_path / name)])
        file_report = evaluate(tmp_path / name, dataset, dataset_config="mood", resamples=0)
        assert file_report["confusion"] == report["confusion"]
        assert file_report["unscored_labels"]
        for key in ("micro_f1", "roc_auc", "calibration_error"):
            assert file_report[key] == pytest.approx(report[key], abs=0.005)
        assert file_report["by_confidence"][-1] == pytest.approx(report["by_confidence"][-1], abs=0.005)


def test_report_names_the_training_data_of_an_ensemble(model, dataset, monkeypatch):
    monkeypatch.setattr(model.config, "run", {"members": [{"dataset": name} for name in ("calls", "calls", "chats")]})
    assert "The model was trained on the dataset calls + chats." in format_report(evaluate(model, dataset, brief=True))


def test_constant_baseline_is_chosen_on_another_split(report, model, dataset, references):
    assert (report["constant_split"], report["constant_answers"]["micro_f1"]) == ("train", ["l0", "l3"])
    expected_f1 = f1_score(references, [[1, 0, 0, 1, 0]] * len(references), average="micro")
    assert report["constant"]["micro_f1"] == pytest.approx(expected_f1)
    assert evaluate(model, dataset, "train", brief=True)["constant_answers"]["micro_f1"] == ["l2", "l3"]
    prepared = mmseq2set.open_dataset(dataset)
    test_only_report = evaluate(model, replace(prepared, splits={"test": prepared.split("test")}), withhold=[])
    assert test_only_report["constant"] is None
    assert "no constant baseline" in format_report(test_only_report)


def test_dataset_config_restricts_the_scored_labels(model, dataset, predictions, references, write_prediction_file):
    report = evaluate(model, dataset, dataset_config="mood", brief=True)
    assert_scores(report, predictions[:, 3:], references[:, 3:])
    assert (report["unscored_labels"], report["log_likelihood"]) == (["l0", "l1", "l2"], None)
    file_report = evaluate(write_prediction_file(predictions, predictions), dataset, dataset_config="mood")
    assert_scores(file_report, predictions[:, 3:], references[:, 3:])


def test_bounded_likelihood_is_reported():
    rows = Dataset.from_dict({"audio": [[[0.5] * 5]] * 2, "labels": [list(range(7)), [0]]})
    rows = rows.cast_column("labels", List(ClassLabel(names=[f"l{label_id}" for label_id in range(7)])))
    report = evaluate(create_tiny_model(labels=7, exact_labels=6), DatasetDict(test=rows))
    assert report["rows_with_bounded_likelihood"] == 1
    assert "lower bound" in format_report(report)


def test_report_records_and_follows_precision(model, dataset, monkeypatch):
    log_likelihoods = []
    for precision in ("float32", "bfloat16"):
        monkeypatch.setenv("MMSEQ2SET_PRECISION", precision)
        report = evaluate(model, dataset, brief=True)
        assert report["precision_mode"] == precision
        assert f"ran in {precision}" in format_report(report)
        log_likelihoods.append(report["log_likelihood"])
    assert 0 < np.ptp(log_likelihoods) < 0.03
    monkeypatch.setenv("MMSEQ2SET_PRECISION", "float")
    with pytest.raises(ValueError, match=r"MMSEQ2SET_PRECISION.*'float32'"):
        evaluate(model, dataset)


def test_json_output_is_strict_for_sets_with_zero_probability(dataset, tmp_path, capsys):
    create_tiny_model(labels=5, label_groups={"violated": ["l0", "l1"]}).save_pretrained(tmp_path)
    main(["evaluate", str(tmp_path), str(dataset), "--json", "--brief", "--decision", "threshold"])
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert report["log_likelihood"] is None
    assert report["decision"] == "threshold"
    assert report.keys().isdisjoint({"intervals", "withheld", "calibration"})


def test_repeated_withhold_flags_accumulate(model, dataset, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    main(["evaluate", str(tmp_path), str(dataset), "--json", "--withhold", "text", "--withhold", "audio"])
    assert list(json.loads(capsys.readouterr().out)["withheld"]) == ["text", "audio"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"withhold": ["txt"]}, "mean 'text'"),
        ({"withhold": ["text"], "brief": True}, "mutually exclusive"),
        ({"decision": "best"}, "decision"),
        ({"resamples": 10**9}, "resamples"),
    ],
)
def test_invalid_option_is_named(options, message, model, dataset):
    with pytest.raises(ValueError, match=message):
        evaluate(model, dataset, **options)


def test_perfect_predictions_have_intervals_of_positive_width(tmp_path, write_prediction_file):
    references = np.zeros((200, 3), int)
    references[:, 0] = 1
    references[:6, 1] = 1
    report = evaluate(write_prediction_file(references), write_text_dataset(tmp_path / "dataset", references))
    intervals = [*report["intervals"].values(), *report["over_constant"].values()]
    assert all(low < high for low, high in intervals)
    label_intervals = [scores["f1_interval"] for scores in report["by_label"].values()]
    np.testing.assert_allclose(label_intervals, [[0.982, 1], [0.541, 1], [0, 1]], atol=1e-3)  # 200, 6 and 0 rows


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_predictions_for_unannotated_cells_change_nothing(write_prediction_file, tmp_path):
    # l0 is always annotated, l1 and the mood sometimes, and the act never.
    generator = np.random.default_rng(0)
    moods = np.eye(3)[generator.choice(3, 60, p=[0.6, 0.4, 0])]
    references = np.hstack([generator.random((60, 2)) < [0.4, 0.8], moods, np.full((60, 2), -100)])
    references[generator.random(60) < 0.6, 1] = -100
    references[generator.random(60) < 0.3, 2:5] = -100
    label_groups = {"mood": ["l2", "l3", "l4"], "act": ["l5", "l6"]}
    dataset = write_text_dataset(tmp_path / "dataset", references, label_groups=label_groups)
    annotated = references >= 0
    probabilities = generator.random(references.shape)
    predictions = probabilities > 0.5
    predictions[:, 2:5] = np.eye(3)[probabilities[:, 2:5].argmax(1)]
    path = write_prediction_file(predictions, probabilities)
    flipped_path = write_prediction_file(predictions ^ ~annotated, np.where(annotated, probabilities, 1), "other.jsonl")

    report = evaluate(path, dataset)
    assert report | {"worst_rows": None} == evaluate(flipped_path, dataset) | {"worst_rows": None}
    assert report["micro_f1"] == pytest.approx(f1_score(references[annotated], predictions[annotated]))
    assert (report["unrated_cells"], report["unrated_labels"]) == ((~annotated).sum(), ["l5", "l6"])
    assert list(report["by_label"]) == report["cooccurrence"]["labels"] == ["l0", "l1", "l2", "l3", "l4"]
    assert report["cooccurrence"]["true_rated"][0][1] == ((references[:, 0] == 1) & annotated[:, 1]).sum()
    true_moods = references[annotated[:, 2], 2:5].argmax(1)
    predicted_moods = predictions[annotated[:, 2], 2:5].argmax(1)
    assert report["group_accuracy"] == {"mood": pytest.approx(np.mean(true_moods == predicted_moods))}
    assert report["group_mean_recall"] == {"mood": pytest.approx(balanced_accuracy_score(true_moods, predicted_moods))}
    assert report["by_group"]["mood"]["rows"] == annotated[:, 2].sum()
    assert "l1" in report["constant_answers"]["hamming_loss"]  # most annotated rows have it, though most rows do not
    assert "mean recall of mood" in format_report(json.loads(json.dumps(report, allow_nan=False)))
    write_html_report(report, tmp_path / "report.html")
    assert evaluate(path, dataset, dataset_config="one")["rows"] == annotated[:, 1].sum()

    comparison = mmseq2set.compare({"first": path, "second": flipped_path}, dataset)
    assert list(comparison["by_group"]) == ["mood", "free labels"]
    for summary in comparison["systems"]["second"].values():
        assert (summary["difference"], summary["p_over_rows"]) == (0, None)
        assert summary["interval"][0] == -summary["interval"][1] < 0


@pytest.fixture
def scored_files(tmp_path, write_prediction_file):
    """The paths of a prediction file with three misclassified rows, and of its dataset."""
    dataset = write_text_dataset(tmp_path / "dataset", np.array([[1, 0], [1, 0], [1, -100], [0, 1], [0, -100]]))
    probabilities = np.array([[0.9, 0.1], [0.4, 0.1], [0.9, 0.9], [0.8, 0.1], [0.95, 0.9]])
    return [str(write_prediction_file(probabilities > 0.5, probabilities)), str(dataset)]


def test_errors_are_listed_by_severity(scored_files, tmp_path):
    for name in ("errors.jsonl", "errors.xlsx", "errors.csv"):
        main(["evaluate", *scored_files, "--errors", str(tmp_path / name), "--brief"])
    errors = [json.loads(line) for line in (tmp_path / "errors.jsonl").read_text().splitlines()]
    assert [(row["id"], row["severity"]) for row in errors] == [("003", 1.7), ("004", 0.95), ("001", 0.6)]
    labels = {"true": [], "predicted": ["l0", "l1"], "missed": [], "extra": ["l0"], "unrated": ["l1"]}
    assert errors[1] == {"id": "004", "text": "=text 4", **labels, "severity": 0.95}
    assert pd.read_excel(tmp_path / "errors.xlsx")["text"].tolist() == ["=text 3", "=text 4", "=text 1"]
    assert pd.read_csv(tmp_path / "errors.csv", dtype=str)["id"].tolist() == ["003", "004", "001"]
    report = evaluate(*scored_files)
    assert [row["id"] for row in report["worst_rows"]] == ["003", "004", "001"]
    assert "=text" not in json.dumps(report)


@pytest.mark.parametrize(("flag", "name"), [("--errors", "rows.csv"), ("--html", "notes.html")])
def test_existing_output_is_replaced_only_with_overwrite(flag, name, scored_files, tmp_path):
    path = tmp_path / name
    path.write_text("user content")
    path.chmod(0o600)
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["evaluate", "no-such-model", "no-such-dataset", flag, str(path)])  # before anything is loaded
    assert path.read_text() == "user content"
    main(["evaluate", *scored_files, flag, str(path), "--overwrite"])
    assert "003" in path.read_text("utf-8")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(("flag", "message"), [("--errors", "is the prediction file"), ("--html", r"ends in \.html")])
def test_prediction_file_is_never_replaced(flag, message, scored_files):
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", *scored_files, flag, scored_files[0], "--overwrite"])


def test_errors_path_needs_a_table_suffix(scored_files, tmp_path):
    with pytest.raises(ValueError, match=r"\.csv"):
        evaluate(*scored_files, errors=tmp_path / "errors.txt")


def test_trivial_predictions_on_mosei_have_known_scores(real_data, tmp_path):
    emotions = ["happy", "sad", "anger", "surprise", "disgust", "fear"]
    mmseq2set.prepare_table(real_data / "mosei", tmp_path / "mosei", text="text", labels=emotions)
    rows = mmseq2set.open_dataset(tmp_path / "mosei").split("test")
    report = evaluate(pd.DataFrame({"id": list(rows["id"]), "labels": list(rows["labels"])}), tmp_path / "mosei")
    assert (report["rows"], report["micro_f1"], round(report["jaccard"], 4)) == (4659, 1, 0.8493)
    assert (report["constant_answers"]["jaccard"], round(report["constant"]["jaccard"], 4)) == (["happy"], 0.4298)

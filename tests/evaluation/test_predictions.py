import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, List
from evaluation.synthetic import assert_scores

import mmseq2set
from mmseq2set import evaluate
from mmseq2set.cli import main


def test_every_file_layout_gives_the_same_scores(dataset, references, write_prediction_file, tmp_path):
    predictions = references ^ (np.random.default_rng(0).random(references.shape) < 0.3)
    probabilities = np.where(predictions, 0.75, 0.125)
    ids = [f"{index:03}" for index in range(len(references))]
    names = [f"L{label_id}" for label_id in range(5)]
    cells = [", ".join(np.array(names)[row]) for row in predictions]
    pd.DataFrame({"ID": ids, "Labels": cells}).to_csv(tmp_path / "names.csv", sep=";", index=False)
    indicators = pd.DataFrame(predictions.astype(int), pd.Index(ids, name="id"), names)
    indicators.iloc[::-1, ::-1].to_csv(tmp_path / "indicators.csv")
    flat = pd.DataFrame(probabilities, columns=names).assign(id=ids, labels=cells)
    flat.to_excel(tmp_path / "flat.xlsx", index=False)
    reversed_ids = Dataset.from_dict({"id": ids, "labels": [4 - np.flatnonzero(row) for row in predictions]})
    reversed_ids.cast_column("labels", List(ClassLabel(names=names[::-1]))).to_parquet(tmp_path / "ids.parquet")
    nested = pd.read_json(write_prediction_file(predictions, probabilities), lines=True, dtype=False)
    nested.to_parquet(tmp_path / "nested.parquet")

    residuals = probabilities - references
    expected_error = (abs(residuals[predictions].sum()) + abs(residuals[~predictions].sum())) / references.size
    for path in tmp_path.iterdir():
        report = evaluate(path, dataset, brief=True)
        assert_scores(report, predictions, references)
        has_probabilities = path.stem in ("flat", "nested", "predictions")
        assert report.get("calibration_error") == (pytest.approx(expected_error) if has_probabilities else None)


def test_file_of_empty_sets_is_scored(dataset, references, write_prediction_file):
    empty_sets = np.zeros_like(references)
    assert_scores(evaluate(write_prediction_file(empty_sets), dataset), empty_sets, references)


@pytest.mark.parametrize("value", ["high", None])
def test_unusable_confidence_is_reported(value, dataset, caplog):
    table = pd.DataFrame({"id": [f"{index:03}" for index in range(48)], "labels": "l3"})
    table["confidence"] = [value] + ["0.5"] * 47
    assert evaluate(table, dataset, resamples=0)["by_confidence"] == []
    assert "column 'confidence'" in caplog.text


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows: rows[1:], "lacks the ids '047'"),
        (lambda rows: [*rows, rows[0] | {"id": "x"}], "extra ids 'x'"),
        (lambda rows: [*rows, rows[0]], "repeats the ids '047'"),
        (lambda rows: [rows[0] | {"labels": ["joy"]}, *rows[1:]], r"row 1.*joy.*labels are 'l0'"),
        (lambda rows: [rows[0] | {"labels": None}, *rows[1:]], "row 1.*not a prediction"),
        (lambda rows: [rows[0] | {"probabilities": [0.5]}, *rows[1:]], "row 1.*not of the form"),
        (lambda rows: [rows[0] | {"probabilities": {"l0": 7}}, *rows[1:]], "row 1.*not a probability"),
        (lambda rows: [row | {"prediction": []} for row in rows], "Keep only the one"),
        (lambda rows: [{"id": row["id"], **row["probabilities"]} for row in rows], "not 0 or 1"),
        (lambda rows: [{"id": row["id"], "l0": 1} for row in rows], "none for 'l1'"),
    ],
)
def test_invalid_file_is_rejected(corrupt, message, dataset, references, write_prediction_file):
    path = write_prediction_file(references, references / 2)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("\n".join(map(json.dumps, corrupt(rows))))
    with pytest.raises(ValueError, match=message):
        evaluate(path, dataset)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl"])
def test_ids_and_labels_that_look_like_formulas_round_trip(suffix, tmp_path):
    prefixes = ["-", "=", "+", "@", "'", "'-", "00"]
    table = pd.DataFrame(
        {
            "id": [f"{prefixes[index % 7]}{index}x" for index in range(42)],
            "split": ["train"] * 21 + ["validation"] * 7 + ["test"] * 14,
            "f0": [index % 2 + index / 100 for index in range(42)],
            "labels": [("-down", "+up")[index % 2] for index in range(42)],
        }
    )
    dataset = tmp_path / "dataset"
    mmseq2set.prepare_table(table, dataset, features={"f": "f*"}, labels="labels")
    run = mmseq2set.train(dataset, output_dir=tmp_path / "run").output_dir
    main(["predict", str(run), str(dataset), "--output", str(tmp_path / f"predictions.{suffix}")])
    report = evaluate(tmp_path / f"predictions.{suffix}", dataset, brief=True)
    expected = evaluate(run, dataset, brief=True)
    assert (report["rows"], report["micro_f1"]) == (14, expected["micro_f1"])
    assert report["calibration_error"] == pytest.approx(expected["calibration_error"], abs=1e-3)


def test_predict_then_evaluate_equals_evaluate_with_rows_without_input(model, dataset, tmp_path):
    model.save_pretrained(tmp_path / "model")
    main(["predict", str(tmp_path / "model"), str(dataset), "--output", str(tmp_path / "predictions.jsonl")])
    expected = evaluate(model, dataset, brief=True)
    assert expected["rows_without_input"] > 0
    report = evaluate(tmp_path / "predictions.jsonl", dataset, brief=True)
    for metric in ("micro_f1", "hamming_loss", "calibration_error"):
        assert report[metric] == pytest.approx(expected[metric], abs=1e-4)


def test_files_are_scored_without_importing_torch(dataset, references, write_prediction_file):
    if subprocess.run([sys.executable, "-c", "import sys, datasets; sys.exit('torch' in sys.modules)"]).returncode:
        pytest.skip("this release of datasets imports torch itself")
    path = str(write_prediction_file(references))
    commands = [
        ["evaluate", path, str(dataset)],
        ["compare", str(dataset), "--system", "a", path, "--system", "b", path],
    ]
    script = f"import sys, mmseq2set.cli; list(map(mmseq2set.cli.main, {commands})); sys.exit('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert re.search(r"accuracy of mood +1\.000", output)
    assert "Each system minus a" in output

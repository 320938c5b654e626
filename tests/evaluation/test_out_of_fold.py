"""Rows that a linear probe was trained on are never scored as held-out."""

import shutil

import numpy as np
import pandas as pd
import pytest
from datasets import load_dataset

import mmseq2set
from mmseq2set.cli import main


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A probe that can only memorize: 120 rows with 300 random features, random labels and a random test split."""
    directory = tmp_path_factory.mktemp("out_of_fold")
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(120, 300))).add_prefix("f")
    table["mood"] = np.where(table["f0"] + table["f1"] + generator.normal(size=120) > 0, "up", "down")
    table["id"] = [f"row{index}" for index in range(120)]
    table.to_csv(directory / "table.csv", index=False)
    mmseq2set.prepare_table(directory / "table.csv", directory / "dataset", features={"f": "f*"}, one_of="mood")
    mmseq2set.train(directory / "dataset", output_dir=directory / "run")
    return directory


@pytest.mark.parametrize("split", ["validation", "dev", "test"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_prediction_file_has_the_out_of_fold_scores(directory, split, suffix, tmp_path):
    expected = mmseq2set.evaluate(directory / "run", directory / "dataset", split, brief=True)
    assert expected["out_of_fold_rows"] == expected["rows"]
    assert expected["log_likelihood"] is None
    path = tmp_path / f"predictions.{suffix}"
    main(["predict", str(directory / "run"), str(directory / "dataset"), "--split", split, "--output", str(path)])
    report = mmseq2set.evaluate(path, directory / "dataset", split, brief=True)
    assert (report["micro_f1"], report["out_of_fold_rows"]) == (expected["micro_f1"], expected["rows"])
    assert report["calibration_error"] == pytest.approx(expected["calibration_error"], abs=1e-3)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl"])
def test_in_sample_predictions_for_a_table_are_rejected(directory, suffix, tmp_path):
    test_ids = list(mmseq2set.open_dataset(directory / "dataset").split("test")["id"])
    table = pd.read_csv(directory / "table.csv", dtype=str)
    table[table["id"].isin(test_ids)].to_csv(tmp_path / "test_rows.csv", index=False)
    path = tmp_path / f"predictions.{suffix}"
    main(["predict", str(directory / "run"), str(tmp_path / "test_rows.csv"), "--output", str(path)])
    with pytest.raises(ValueError, match=f"marks {len(test_ids)} rows as `in_sample`"):
        mmseq2set.evaluate(path, directory / "dataset")


def test_dataset_dict_has_the_out_of_fold_scores(directory):
    expected = mmseq2set.evaluate(directory / "run", directory / "dataset", brief=True)
    report = mmseq2set.evaluate(directory / "run", load_dataset(str(directory / "dataset")), brief=True)
    assert (report["micro_f1"], report["out_of_fold_rows"]) == (expected["micro_f1"], expected["rows"])


@pytest.mark.parametrize("dataset_name", ["dataset", "renamed"])
def test_training_split_is_rejected_without_out_of_fold_file(directory, dataset_name, tmp_path):
    run = shutil.copytree(directory / "run", tmp_path / "run", ignore=shutil.ignore_patterns("out_of_fold.json"))
    dataset = shutil.copytree(directory / "dataset", tmp_path / dataset_name)
    with pytest.raises(ValueError, match="trained on the test split"):
        mmseq2set.evaluate(run, dataset)


def test_withholding_is_rejected_on_training_rows(directory):
    with pytest.raises(ValueError, match="not trained on"):
        mmseq2set.evaluate(directory / "run", directory / "dataset", withhold=["f"])

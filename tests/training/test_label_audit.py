"""`mmseq2set audit`."""

import itertools

import numpy as np
import pandas as pd
import pytest
from tiny_data import write_features

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.training.label_audit import PRIOR_ERROR_RATE, estimate_label_error_probabilities

MISLABELLED_ROWS = {("train", "r3"), ("train", "r40"), ("validation", "r7"), ("test", "r2")}


def test_error_probability_matches_enumeration():
    label_sets = np.array(list(itertools.product([0, 1], repeat=4)))
    labels = label_sets[1:-1]  # Every label has the rate 0.5.
    probabilities = np.random.default_rng(0).uniform(0.05, 0.95, labels.shape)
    expected = []
    for row_probabilities, row_labels in zip(probabilities, labels, strict=True):
        set_probabilities = np.where(label_sets, row_probabilities, 1 - row_probabilities).prod(1)
        distances = (label_sets != row_labels).sum(1)
        is_swap = (distances == 2) & (label_sets.sum(1) == row_labels.sum())
        likelihoods = [0.5**4, set_probabilities[distances == 1].mean(), set_probabilities[is_swap].mean()]
        error_mass = PRIOR_ERROR_RATE * np.mean(likelihoods)
        expected.append(error_mass / (error_mass + (1 - PRIOR_ERROR_RATE) * set_probabilities[distances == 0].item()))
    np.testing.assert_allclose(estimate_label_error_probabilities(probabilities, labels, np.ones(4, bool)), expected)


def test_unannotated_label_does_not_affect_error_probability():
    labels = np.array([[1, 0, -100], [0, 1, -100], [-100, -100, -100]])
    low, high = (
        estimate_label_error_probabilities(np.array([[0.9, 0.1, probability]] * 3), labels, np.arange(3) == 2)
        for probability in (0.01, 0.99)
    )
    assert (low == high).all()
    assert low[1] > low[0] > low[2] == 0


def test_mislabelled_rows_rank_first_and_output_is_not_overwritten(tmp_path, monkeypatch, capsys):
    def invert_labels(split, row):
        if (split, row["id"]) in MISLABELLED_ROWS:
            return row | {"labels": sorted({0, 1, 2}.difference(row["labels"]))}
        return row

    monkeypatch.chdir(tmp_path)
    main(["audit", write_features(tmp_path / "posts", change=invert_labels)])
    table = pd.read_csv("posts-audit.csv", keep_default_na=False)
    assert len(table) == 95
    assert table["suspicion"].is_monotonic_decreasing
    assert set(zip(table["split"][:4], table["id"][:4], strict=True)) == MISLABELLED_ROWS
    assert (table["to_remove"][:4] == table["labels"][:4]).all()
    assert "posts-audit.csv has all 95 rows" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["audit", "posts"])


def test_split_selection_and_minimum_row_count(feature_data):
    assert {row["split"] for row in mmseq2set.audit(feature_data, "dev,test")} == {"validation", "test"}
    with pytest.raises(ValueError, match="needs 20, not 11"):
        mmseq2set.audit(feature_data, "test")
    data = mmseq2set.open_dataset(feature_data)
    data.splits = {"train": data.split("train")}
    assert sorted(row["id"] for row in mmseq2set.audit(data)) == sorted(data.splits["train"]["id"])

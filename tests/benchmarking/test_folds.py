import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, roc_auc_score
from tiny_data import QUICK

import mmseq2set
from mmseq2set.benchmarking import trials
from mmseq2set.benchmarking.folds import create_folds
from mmseq2set.cli import main
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset
from mmseq2set.evaluation.scored_split import open_scored_split
from mmseq2set.training import fitting, loop

MOODS = ["angry", "calm", "sad"]
ROW_COUNT = 60
CLASSES = np.arange(ROW_COUNT) % 5 % 3
SPEAKERS = [f"speaker {index // 20}" for index in range(ROW_COUNT)]
FEATURES = np.random.default_rng(0).normal(np.eye(3)[CLASSES], 0.7)


@pytest.fixture(autouse=True)
def shorten_runs(monkeypatch):
    monkeypatch.setattr(trials, "MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr(fitting, "PRIOR_STEPS", 1)


def write_clips(directory, groups=SPEAKERS, features=FEATURES, order=range(ROW_COUNT)):
    """Write rows whose ids are their indices, with a random test split as `prepare table` gives."""
    schema = Schema(MOODS, [Modality("voice", "features", 3)], {"mood": MOODS}, optional=["group"], has_drawn_test=True)
    rows = [
        {"id": index, "labels": [CLASSES[index]], "voice": features[index], "group": groups[index]} for index in order
    ]
    write_dataset(directory, schema, [("train" if row["id"] % 7 else "test", row) for row in rows])
    return str(directory)


def get_fold_indices(dataset, fold_count):
    """Return the row indices of each split of each fold."""
    folds = create_folds(*open_scored_split(dataset, "all", None), fold_count)
    return [{split: set(map(int, rows["id"])) for split, rows in fold.dataset.splits.items()} for fold in folds]


def test_leave_one_group_out_matches_scikit_learn(tmp_path, capsys):
    dataset = write_clips(tmp_path / "clips")
    main(["benchmark", dataset, "--leave-one-group-out", "--seeds", "1", "--output", str(tmp_path / "output")])
    result = json.loads((tmp_path / "output/table.json").read_text())
    run = result["runs"]["default"]
    probabilities = np.zeros((ROW_COUNT, 3))
    for directory, row_indices in zip(run["folders"], np.split(np.arange(ROW_COUNT), 3), strict=True):
        model = mmseq2set.MMS2SModel.from_pretrained(directory)
        assert model.config.run["rows"]["train"] <= 40
        assert model.config.run["settings"]["use_starter"] is False
        inputs = mmseq2set.MMS2SProcessor.from_pretrained(directory)(voice=list(FEATURES[row_indices, None]))
        probabilities[row_indices] = model.generate_set(**inputs).probabilities

    is_correct = probabilities.argmax(1) == CLASSES
    assert (
        result["confusion"]["default"]["mood"]["counts"] == confusion_matrix(CLASSES, probabilities.argmax(1)).tolist()
    )
    expected_auc = roc_auc_score(CLASSES, probabilities, multi_class="ovr")
    assert result["systems"]["default"]["roc_auc"]["mean"] == pytest.approx(expected_auc)
    fold_accuracies = {
        name: fold["systems"]["default"]["exact_match"]["mean"] for name, fold in result["by_fold"].items()
    }
    assert fold_accuracies == pytest.approx(pd.Series(is_correct).groupby(SPEAKERS).mean().to_dict())
    for text in (capsys.readouterr().out, (tmp_path / "output/table.md").read_text("utf-8")):
        assert "all 60 rows, pooled over 3 folds" in text
        assert "Confusion matrix of mood for default" in text
        assert f"{expected_auc:.3f}" in text
    report = mmseq2set.evaluate(run["predictions"][0], dataset, "all")
    assert report["roc_auc"] == pytest.approx(expected_auc)
    assert report["confusion"] == result["confusion"]["default"]


def test_each_fold_is_tuned_on_its_own_rows_and_resumes(tmp_path, monkeypatch):
    def run_benchmark():
        settings = QUICK | {"strategy": "network", "max_steps": 4}
        tune = {"learning_rate": [0, 0.05]}
        return mmseq2set.benchmark(
            dataset, ["default"], tmp_path / "output", seeds=1, settings=settings, tune=tune, folds=2
        )

    dataset = pd.DataFrame({"voice": list(FEATURES), "label": np.array(MOODS)[CLASSES]})
    result = run_benchmark()
    run = result["runs"]["default"]
    scores = pd.DataFrame(run["trials"]).pivot(index="fold", columns="learning_rate", values="validation")
    assert run["choice"] == {"learning_rate": scores.idxmax(axis=1).tolist()}
    assert result["rows"] == ROW_COUNT
    monkeypatch.setattr(loop.TrainingLoop, "run", lambda _: pytest.fail("A finished run was trained again."))
    assert run_benchmark()["systems"] == result["systems"]


def test_folds_are_stratified_and_ignore_the_row_order(tmp_path):
    folds = get_fold_indices(write_clips(tmp_path / "clips", groups=[None] * ROW_COUNT), 4)
    assert sorted(index for fold in folds for index in fold["test"]) == list(range(ROW_COUNT))
    for fold in folds:
        assert sorted(index for indices in fold.values() for index in indices) == list(range(ROW_COUNT))
        assert np.bincount(CLASSES[list(fold["test"])]).tolist() == [6, 6, 3]
    reversed_dataset = write_clips(tmp_path / "reversed", groups=[None] * ROW_COUNT, order=range(ROW_COUNT)[::-1])
    assert get_fold_indices(reversed_dataset, 4) == folds


@pytest.mark.parametrize(("fold_count", "group_count"), [(3, 10), (None, 10), (None, 2)])
def test_no_group_or_duplicate_of_a_held_out_row_is_trained_on(fold_count, group_count, tmp_path):
    groups = [f"video {index % group_count}" for index in range(ROW_COUNT)]
    features = FEATURES.copy()
    features[1] = features[0]
    folds = get_fold_indices(write_clips(tmp_path / "clips", groups, features), fold_count)
    assert len(folds) == (fold_count or group_count)
    assert sum(len(fold["test"]) for fold in folds) == ROW_COUNT
    for fold in folds:
        training_indices = fold["train"] | fold["validation"]
        assert fold["train"] and fold["validation"]
        assert {groups[index] for index in fold["test"]}.isdisjoint(groups[index] for index in training_indices)
        assert fold["test"].isdisjoint({0, 1}) or training_indices.isdisjoint({0, 1})


def test_pooled_ids_are_unique(tmp_path):
    dataset = mmseq2set.open_dataset(write_clips(tmp_path / "clips"))
    rows = dataset.split("test").select([1, 0])
    _, ground_truth = open_scored_split(replace(dataset, splits={"train": rows, "test": rows}), "all", None)
    assert ground_truth.ids == ["train/7", "train/0", "test/7", "test/0"]


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({"folds": 1}, SPEAKERS, "from 2 to"),
        ({"folds": 4}, SPEAKERS, "only 3 groups"),
        ({"folds": 2, "leave_one_group_out": True}, SPEAKERS, "mutually exclusive"),
        ({"leave_one_group_out": True}, [None, *SPEAKERS[1:]], "have none, such as 0"),
        ({"leave_one_group_out": True}, ["one"] * ROW_COUNT, "got 1"),
        ({"split": "all"}, SPEAKERS, "includes the training rows"),
        ({"scores": ["roc_auc"], "tune": {"calibrate": [True, False]}}, SPEAKERS, "cannot be roc_auc"),
    ],
)
def test_invalid_folds_are_rejected_before_training(options, groups, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        mmseq2set.benchmark(write_clips(tmp_path / "clips", groups), ["default"], tmp_path / "output", **options)
    assert not (tmp_path / "output").exists()

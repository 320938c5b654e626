"""`recall`, `threshold` and the confidence, through the model, the pipeline, the commands and the report."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score, recall_score
from tiny import create_tiny_batch, create_tiny_model
from tiny_data import train_tiny_model, write_features
from transformers import AutoConfig, pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.data.dataset import get_targets
from mmseq2set.model.decision_rules import compute_confidence


@pytest.fixture(scope="module")
def training_dataset(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("decisions") / "dataset")


@pytest.fixture(scope="module")
def run(training_dataset, tmp_path_factory):
    return train_tiny_model(
        training_dataset, tmp_path_factory.mktemp("decisions") / "run", max_steps=4, modalities=["x"]
    )


def test_recall_gives_the_same_sets_through_every_entry_point(run, training_dataset, capsys):
    rows = mmseq2set.open_dataset(training_dataset).split("validation")
    references = get_targets(rows, 3)
    has_label = references.any(1)
    output = run.model.generate_set(**run.model.processor(x=rows[:]["x"]), recall=0.9)
    recall = recall_score(references[has_label], output.multi_hot[has_label], average="samples")
    assert recall >= 0.9

    classify = pipeline("label-set-prediction", model=run.model, threshold=1)
    inputs = [{"x": features} for features in rows["x"]]
    assert [prediction["labels"] for prediction in classify(inputs, recall=0.9)] == output.labels
    assert not any(prediction["labels"] for prediction in classify(inputs))

    arguments = [str(run.output_dir), training_dataset, "--split", "validation", "--recall", "0.9"]
    main(["predict", *arguments, "--json"])
    predictions = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [prediction["labels"] for prediction in predictions] == output.labels
    confidence = [prediction["confidence"] for prediction in predictions]
    assert confidence == pytest.approx(output.confidence.tolist(), abs=1e-5)
    main(["evaluate", *arguments, "--brief"])
    assert f"the predictions contain {recall:.3f} of a row's true labels" in capsys.readouterr().out


def test_group_has_one_label_under_threshold_and_several_under_recall():
    model = create_tiny_model(label_groups={"group": ["l0", "l1", "l2"]}, recall_thresholds=[0.99] * 50 + [0.1] * 40)
    batch = create_tiny_batch(30)
    thresholded = model.generate_set(**batch, threshold=0.1)
    assert (thresholded.multi_hot[:, :3].sum(1) == 1).all()
    assert thresholded.multi_hot[:, 3].equal(thresholded.probabilities[:, 3] > 0.1)
    assert model.generate_set(**batch, recall=0.5).multi_hot[:, :3].equal(thresholded.multi_hot[:, :3])
    high_recall = model.generate_set(**batch, recall=0.9)
    assert high_recall.multi_hot.equal(high_recall.probabilities >= 0.1)
    assert high_recall.multi_hot[:, :3].sum(1).max() > 1


@pytest.mark.parametrize(
    ("recall_thresholds", "options", "message"),
    [
        (None, {"recall": 0.9}, "no .*thresholds"),
        ([0.5] * 83, {"recall": 0.9}, "at least 9 held-out rows .*0.83"),
        ([0.5] * 90, {"recall": 0.901}, "at least 11 held-out rows"),
        ([0.5] * 99, {"recall": 90}, "recall.*90"),
        ([0.5] * 99, {"recall": float("nan")}, "recall.*nan"),
        (None, {"threshold": "0.2"}, "threshold.* must be a probability"),
        (None, {"threshold": 0, "decision": "majority"}, "mutually exclusive"),
    ],
)
def test_unsupported_rule_is_rejected(recall_thresholds, options, message):
    with pytest.raises(ValueError, match=message):
        create_tiny_model(recall_thresholds=recall_thresholds).generate_set(**create_tiny_batch(), **options)


def test_starter_has_a_threshold_for_every_recall():
    thresholds = AutoConfig.from_pretrained(mmseq2set.STARTER).recall_thresholds
    assert len(thresholds) == 99
    assert thresholds == sorted(thresholds, reverse=True)


def test_confidence_matches_hand_computed_values():
    marginals = torch.tensor([[0.7, 0.2, 0.1], [1, 1, 0], [1, 1, 0], [0.1, 0.5, 0]])
    sets = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 0], [0, 0, 0]]).bool()
    assert compute_confidence(sets, marginals).tolist() == pytest.approx([0.7, 1, 2 / 3, 0.45])


@pytest.mark.parametrize("labels", [["a", "b", "c"], ["a", "confidence", "c"]])
def test_by_confidence_matches_filtering_the_prediction_file(run, training_dataset, labels, tmp_path):
    fields = json.loads((run.output_dir / "config.json").read_text()) | {"id2label": dict(enumerate(labels))}
    model = mmseq2set.MMS2SModel.from_pretrained(run.output_dir, config=mmseq2set.MMS2SConfig(**fields))
    model.save_pretrained(tmp_path / "model")
    dataset = mmseq2set.open_dataset(training_dataset)
    dataset = replace(dataset, schema=replace(dataset.schema, labels=labels))
    main(["predict", str(tmp_path / "model"), training_dataset, "--output", str(tmp_path / "predictions.csv")])
    table = pd.read_csv(tmp_path / "predictions.csv", keep_default_na=False)
    references = get_targets(dataset.split("test"), 3)
    sets = np.array([np.isin(labels, cell.split(", ")) for cell in table["labels"]])

    model_report = mmseq2set.evaluate(tmp_path / "model", dataset, resamples=0)
    file_report = mmseq2set.evaluate(tmp_path / "predictions.csv", dataset, resamples=0)
    assert file_report["calibration_error"] == pytest.approx(model_report["calibration_error"], abs=1e-3)
    for sections in (model_report["by_confidence"], file_report["by_confidence"]):
        assert sections[0]["share"] == 1
        assert len(sections) > 5
        for section in sections:
            mask = table["confidence"] >= section["confidence"]
            assert section["rows"] == mask.sum()
            assert section["micro_f1"] == pytest.approx(f1_score(references[mask], sets[mask], average="micro"))

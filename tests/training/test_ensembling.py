"""Ensembles of several runs."""

import pytest
import torch
from tiny import create_tiny_batch, create_tiny_model, enumerate_probabilities, enumerate_sets
from tiny_data import train_tiny_model, write_texts
from transformers import AutoModel, AutoProcessor, pipeline

import mmseq2set
from mmseq2set.cli import main

GROUPS = {"label_groups": {"mood": ["l0", "l1"]}}


def test_ensemble_is_mean_of_member_distributions(tmp_path):
    models = [
        create_tiny_model("set", seed=1, threshold=0.2, **GROUPS),
        create_tiny_model(
            "sigmoid", seed=2, hidden_size=8, calibration={"scale": [2] * 4, "bias": [0, 1, 1, 0]}, **GROUPS
        ),
        create_tiny_model("sequence", seed=3, beam_size=70, max_recording_seconds=45.0, **GROUPS),
    ]
    mmseq2set.average([mmseq2set.average(models[:2]), models[2]], tmp_path)
    ensemble = AutoModel.from_pretrained(tmp_path)
    batch = create_tiny_batch(4, absent=0.5, longest=5)
    expected = torch.stack([enumerate_probabilities(model, batch) for model in models]).mean(0)
    torch.testing.assert_close(enumerate_probabilities(ensemble, batch), expected)
    output = ensemble.generate_set("most_probable", top_k=16, **batch)
    torch.testing.assert_close(output.probabilities, expected @ enumerate_sets(4).float())
    torch.testing.assert_close(ensemble(**batch).probabilities, output.probabilities)
    torch.testing.assert_close(torch.tensor(output.top_set_probabilities), expected.topk(8).values)
    assert torch.equal(output.multi_hot, enumerate_sets(4)[expected.argmax(1)])
    assert ensemble.config.threshold == pytest.approx(0.4)
    assert ensemble.config.max_recording_seconds == 45


def test_ensemble_of_fine_tuned_runs_works_as_checkpoint(tmp_path, text_encoder):
    data = write_texts(tmp_path / "data")
    directory = str(tmp_path / "ensemble")
    settings = {"text_encoder": text_encoder, "tuned_layers": 1, "max_steps": 4}
    runs = [train_tiny_model(data, tmp_path / str(seed), seed=seed, **settings) for seed in (1, 2)]
    main(["average", *(str(run.output_dir) for run in runs), "--output", directory])

    inputs = AutoProcessor.from_pretrained(directory)(text=["we won"])
    expected = sum(run.model.generate_set(**inputs).probabilities[0] for run in runs) / 2
    probabilities = pipeline("label-set-prediction", model=directory)("we won", explain=True)["probabilities"]
    assert [probabilities["happy"], probabilities["surprise"]] == pytest.approx(expected.tolist(), abs=1e-3)
    member_scores = [mmseq2set.evaluate(run.model, data, resamples=0)["log_likelihood"] for run in runs]
    assert mmseq2set.evaluate(directory, data, resamples=0)["log_likelihood"] >= sum(member_scores) / 2  # Jensen
    card = (tmp_path / "ensemble/README.md").read_text()
    assert "2 runs" in card
    assert "seed 2" in card
    with pytest.raises(ValueError, match="ensemble"):
        mmseq2set.train(data, init_from=directory, output_dir=tmp_path / "continued")
    with pytest.raises(ValueError, match="ensemble"):
        mmseq2set.train(resume_from_checkpoint=directory)
    with pytest.raises(SystemExit, match="not empty"):
        main(["average", directory, directory, "--output", str(runs[0].output_dir)])


def test_recall_thresholds_are_dropped_and_can_be_refitted(feature_data):
    config_fields = {"modalities": [{"name": "x", "size": 3}], "labels": 3}
    models = [create_tiny_model(seed=seed, **config_fields) for seed in (1, 2)]
    for model, threshold_count in zip(models, (90, 95), strict=True):
        model.config.id2label = dict(enumerate("abc"))
        model.config.recall_thresholds = [0.5] * threshold_count
    ensemble = mmseq2set.average(models)
    with pytest.raises(ValueError, match="fit_decision_rule"):
        ensemble.generate_set(x=torch.ones(1, 3), recall=0.8)
    mmseq2set.fit_decision_rule(ensemble, feature_data)
    rows = mmseq2set.open_dataset(feature_data).split("validation")
    label_sets = ensemble.generate_set(**ensemble.processor(x=rows["x"]), recall=0.8).multi_hot
    recalls = [label_sets[index, labels].float().mean() for index, labels in enumerate(rows["labels"]) if labels]
    assert sum(recalls) / len(recalls) >= 0.8


def test_runs_with_different_labels_are_rejected():
    with pytest.raises(ValueError, match="Runs 1 and 2 differ in id2label"):
        mmseq2set.average([create_tiny_model(), create_tiny_model(labels=3)])

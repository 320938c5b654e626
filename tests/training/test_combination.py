"""The comparison of a probe, a network and their combination."""

import numpy as np
import pytest
from mock_gpu import MockGpu
from scipy.special import expit, logit
from tiny_data import train_tiny_model

import mmseq2set
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset
from mmseq2set.features.extraction import encode_split
from mmseq2set.features.runner import predict_dataset
from mmseq2set.training import combination, probe_fitting, step, strategy
from mmseq2set.training.calibration import predict_held_out


@pytest.fixture
def comparison_settings(monkeypatch):
    """Make `auto` compare the models on any data, with a purely linear probe."""
    monkeypatch.setattr(strategy, "PROBE_ONLY_MAX_ROWS", 10)
    monkeypatch.setattr(probe_fitting, "HIDDEN_LAYER_MIN_ROWS", 1000)
    monkeypatch.setattr(step, "DEFAULT_STEPS", 1)
    monkeypatch.setattr(step, "DEFAULT_EPOCHS", 0)


@pytest.mark.usefixtures("comparison_settings")
@pytest.mark.parametrize(("task", "step_count", "expected"), [("linear", 1, "probe"), ("xor", 150, "network")])
def test_comparison_keeps_better_model(tmp_path, monkeypatch, task, step_count, expected):
    features = np.random.default_rng(0).normal(size=(200, 2))
    scores = features[:, 0] if task == "linear" else features.prod(1)
    rows = [
        ("train" if index < 150 else "validation", {"id": index, "labels": [0] if score > 0 else [], "x": vector})
        for index, (vector, score) in enumerate(zip(features, scores, strict=True))
    ]
    write_dataset(tmp_path / "data", Schema(["a"], [Modality("x", "features", 2)]), rows)
    monkeypatch.setattr(step, "DEFAULT_STEPS", step_count)
    run = mmseq2set.train(tmp_path / "data", output_dir=tmp_path / "run", use_cpu=True).model.config.run
    assert (run["strategy"], run["finished"]) == (expected, True)


def test_combination_averages_logits_of_probe_and_network(feature_data, tmp_path):
    data = mmseq2set.open_dataset(feature_data)
    network = train_tiny_model(data, tmp_path, max_steps=4).model
    validation = predict_held_out(network, encode_split(data, "validation", network.config))
    trainer = combination.CombinationTrainer(data, mmseq2set.TrainingConfig(), network, validation)
    row_indices = np.arange(len(trainer.dataset))
    probe_logits = logit(trainer.probe.predict_rows(row_indices, row_indices))
    network_logits = logit(predict_dataset(network, trainer.dataset).probabilities)
    assert trainer.network_weight == 0.25  # The network has had only four steps.
    expected = expit(0.75 * probe_logits + 0.25 * network_logits)
    with MockGpu() as gpu:
        gpu.move(network)
        model = trainer.fit_model()
    np.testing.assert_allclose(predict_dataset(model, trainer.dataset).probabilities, expected, atol=1e-4)


@pytest.mark.usefixtures("comparison_settings")
def test_combination_is_scored_on_validation_rows_and_can_be_continued(feature_data, tmp_path, monkeypatch):
    monkeypatch.setattr(combination, "COMBINATION_MIN_VALIDATION_ROWS", 10)
    monkeypatch.setattr(combination, "select_candidate", lambda losses: next(iter(losses)))
    result = mmseq2set.train(feature_data, output_dir=tmp_path / "run", use_cpu=True)
    run = result.model.config.run
    assert (run["strategy"], run["rows"]) == ("combination", {"train": 84, "validation": 23})
    report = mmseq2set.evaluate(tmp_path / "run", feature_data, "validation", brief=True)
    assert (report["out_of_fold_rows"], report["micro_f1"]) == (23, pytest.approx(result.scores["micro_f1"]))
    child = mmseq2set.train(feature_data, output_dir=tmp_path / "child", init_from=tmp_path / "run")
    assert child.scores["micro_f1"] > 0.8


@pytest.mark.parametrize(("offset", "expected"), [(0.1, "first"), (-0.05, "first"), (-0.2, "second")])
def test_candidate_must_win_by_a_standard_error(offset, expected):
    noise = np.tile([1.0, -1.0], 50)  # Its standard error is 0.1.
    assert combination.select_candidate({"first": np.full(100, 2.0), "second": 2 + noise + offset}) == expected

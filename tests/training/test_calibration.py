"""The calibration and thresholds, against distributions whose true probabilities are known."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.metrics import f1_score
from tiny import create_tiny_batch, create_tiny_model, enumerate_probabilities, enumerate_sets
from tiny_data import train_tiny_model

import mmseq2set
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset
from mmseq2set.evaluation.thresholds import THRESHOLD_GRID, fit_recall_thresholds, fit_thresholds
from mmseq2set.training.calibration import fit_calibration_and_thresholds

GROUP = {"g": ["l0", "l1", "l2"]}


def sample_rows(row_count, rng):
    """Return the logits of a single-label group of three and of three other labels, and labels sampled from them."""
    logits = rng.normal(-0.5, 1.5, (row_count, 6))
    group_labels = np.eye(3)[(logits[:, :3] + rng.gumbel(size=(row_count, 3))).argmax(1)]
    return logits, np.hstack([group_labels, rng.random((row_count, 3)) < expit(logits[:, 3:])])


def compute_probabilities(logits):
    return np.hstack([softmax(logits[:, :3], 1), expit(logits[:, 3:])])


@pytest.mark.parametrize(("row_count", "max_error"), [(20, 0.1), (3000, 0.02)])
def test_calibration_inverts_distortion(row_count, max_error):
    rng = np.random.default_rng(0)
    logits, labels = sample_rows(row_count, rng)
    labels[:, 3:][rng.random((row_count, 3)) < 0.2] = -100
    expected = compute_probabilities(logits)
    distorted = compute_probabilities(logits * [3, 3, 3, 2, 2, 2] + [0.5, 0, 0, 2, 2, 1.5])
    calibrated = fit_calibration_and_thresholds(
        create_tiny_model(labels=6, label_groups=GROUP).config, distorted, labels
    )
    assert abs(calibrated - expected).mean() < max_error < abs(distorted - expected).mean()
    np.testing.assert_allclose(calibrated[:, :3].sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("label", [0, 1, -100])
def test_degenerate_rows_give_valid_config(label):
    config = create_tiny_model(labels=2).config
    calibrated = fit_calibration_and_thresholds(config, np.array([[0.0, 1.0], [1.0, 0.5]]), np.full((2, 2), label))
    assert np.isfinite(calibrated).all()
    assert min(config.calibration["scale"]) > 0
    config.check_fields()


@pytest.mark.parametrize(("decoder", "marginal_head"), [("sigmoid", False), ("set", True)])
def test_model_reproduces_fitted_probabilities(decoder, marginal_head):
    model = create_tiny_model(decoder, 6, label_groups=GROUP, marginal_head=marginal_head)
    batch = create_tiny_batch(40, absent=0)
    uncalibrated = model.generate_set(**batch).probabilities
    _, labels = sample_rows(40, np.random.default_rng(0))
    expected = torch.from_numpy(fit_calibration_and_thresholds(model.config, uncalibrated.numpy(), labels))
    assert not torch.allclose(expected, uncalibrated, atol=0.01)
    torch.testing.assert_close(model.generate_set(**batch).probabilities, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(**batch).logits.sigmoid(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("decoder", ["set", "sequence", "sigmoid"])
def test_calibrated_set_distribution_matches_marginals(decoder):
    model = create_tiny_model(decoder, label_groups={"g": ["l0", "l1"]}, beam_size=64)
    batch = create_tiny_batch(12, absent=0.6)
    uncalibrated = model.generate_set(**batch).probabilities
    model.config.calibration = {"scale": [0.5, 0.5, 0.7, 0.7], "bias": [0.3, 0, -1, 0.5]}
    set_probabilities = enumerate_probabilities(model, batch)
    output = model.generate_set(**batch)
    torch.testing.assert_close(set_probabilities.sum(1), torch.ones(12))
    torch.testing.assert_close(set_probabilities @ enumerate_sets(4).float(), output.probabilities)
    top_probabilities = [row[0] for row in output.top_set_probabilities]
    assert top_probabilities == pytest.approx(set_probabilities.amax(1).tolist(), abs=1e-5)
    is_changed = (output.probabilities - uncalibrated).abs().amax(1) > 1e-5
    assert output.no_input.any()
    assert is_changed.tolist() == (~output.no_input).tolist()


@pytest.mark.parametrize("settings", [{}, {"decision_metric": "jaccard"}, {"model": {"marginal_head": False}}])
def test_recorded_scores_are_those_of_calibrated_model(feature_data, settings, tmp_path):
    result = train_tiny_model(feature_data, tmp_path, **settings)
    report = mmseq2set.evaluate(tmp_path, feature_data, "validation", brief=True)
    assert result.model.config.calibration
    assert result.model.config.recall_thresholds
    for name in ("micro_f1", "jaccard"):
        assert report[name] == result.scores[name]


def test_fitted_thresholds_are_near_grid_optimum():
    rng = np.random.default_rng(0)
    probabilities = rng.beta([0.3, 1, 3], 3, (4000, 3))
    references = rng.random((4000, 3)) < probabilities
    threshold, label_thresholds = fit_thresholds(probabilities, references)
    grid_predictions = [probabilities > candidate for candidate in THRESHOLD_GRID[::4]]
    best_label_scores = np.max([f1_score(references, sets, average=None) for sets in grid_predictions], 0)
    assert (f1_score(references, probabilities > label_thresholds, average=None) > best_label_scores - 0.015).all()
    best_micro_f1 = max(f1_score(references, sets, average="micro") for sets in grid_predictions)
    assert f1_score(references, probabilities > threshold, average="micro") > best_micro_f1 - 0.005


@pytest.mark.parametrize("row_count", [9, 40, 1000])
def test_recall_threshold_holds_on_new_rows(row_count):
    rng = np.random.default_rng(0)
    logits, labels = (array[:, 3:] for array in sample_rows(20_000, rng))
    probabilities = expit(logits[labels.any(1)]).round(2)  # Rounding creates ties.
    labels = labels[labels.any(1)]
    recalls = []
    for _ in range(200):
        row_indices = rng.choice(len(labels), row_count)
        threshold = fit_recall_thresholds(probabilities[row_indices], labels[row_indices])[89]
        recalls.append((((probabilities >= threshold) * labels).sum(1) / labels.sum(1)).mean())
    assert 0.9 <= np.mean(recalls) <= 0.915 + 1 / row_count
    assert len(fit_recall_thresholds(probabilities[:8], labels[:8])) == 88


@pytest.mark.parametrize("strategy", ["network", "probe"])
def test_recall_holds_for_each_modality_pattern(tmp_path, strategy):
    """Each row has `clean` or `noisy`. One threshold for both would give too little recall on `noisy`."""
    rng = np.random.default_rng(0)
    labels = rng.random((3000, 3)) < 0.3
    features = {"clean": rng.normal(labels, 0.2), "noisy": rng.normal(labels, 1.0)}
    rows = []
    for index in range(1200):
        name = "noisy" if index % 2 else "clean"
        row = {"id": index, "labels": labels[index].nonzero()[0].tolist(), name: features[name][index]}
        rows.append(("train" if index < 300 else "validation", row))
    write_dataset(tmp_path / "data", Schema(list("abc"), [Modality(name, "features", 3) for name in features]), rows)
    model = train_tiny_model(tmp_path / "data", tmp_path / "run", strategy=strategy, max_steps=60, eval_steps=60).model

    test_indices = 1200 + np.flatnonzero(labels[1200:].any(1))
    inputs = {name: torch.tensor(values[test_indices]).float() for name, values in features.items()}
    for name, values in inputs.items():
        sets = model.generate_set(**{name: values}, recall=0.9, top_k=0).multi_hot.numpy()
        recall = ((sets & labels[test_indices]).sum(1) / labels[test_indices].sum(1)).mean()
        assert recall == pytest.approx(0.91, abs=0.04)
    with pytest.raises(ValueError, match=r"clean\+noisy"):
        model.generate_set(**inputs, recall=0.9)


def test_network_fits_recall_for_dropped_modalities(feature_data, tmp_path):
    thresholds = train_tiny_model(feature_data, tmp_path).model.config.recall_thresholds_by_modalities
    assert thresholds.keys() == {"x", "rare", "x+rare"}  # No row has `rare` alone.
    assert len(thresholds["rare"]) == len(thresholds["x+rare"]) < len(thresholds["x"])

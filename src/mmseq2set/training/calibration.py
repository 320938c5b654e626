"""Fits what a model learns from held-out rows: the calibration and the decision thresholds.

Arrays have the shape [rows, labels]. Only a few numbers per label reach the config, and nothing of any single row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from scipy.optimize import Bounds, minimize
from torch import Tensor

from ..data.schema import IGNORE_INDEX
from ..evaluation.metrics import get_annotated_row_mask, set_scores
from ..evaluation.thresholds import fit_recall_thresholds, fit_thresholds
from ..features.dataset import EncodedDataset
from ..features.runner import Predictions, predict_dataset
from ..model.configuration_mms2s import MMS2SConfig
from ..model.decision_rules import DECISIONS
from ..model.errors import check_choice
from ..model.head import apply_decision_rule
from ..model.labels import LabelSpace, Targets, get_label_space
from ..model.modeling_mms2s import MMS2SModel

type Scores = dict[str, float]

MAX_CALIBRATION_CELLS = 500_000  # Rows times labels. Above it, the calibration is fitted on a sample.
# The standard deviations of the calibration's priors, which limit how far a few rows can move the probabilities.
LOG_SCALE_STD = 0.5
SHARED_BIAS_STD = 1.0
LABEL_BIAS_STD = 0.3
MIN_ROWS_FOR_ANY_RECALL = 99  # The conformal bound for a recall of 0.99 needs this many rows.


@dataclass
class HeldOutSplit:
    """Rows with uncalibrated probabilities from weights that were not trained on them.

    Attributes:
        dataset: The rows.
        probabilities: From validation or cross-validation.
        loss: The mean negative log-likelihood of the label sets, if it is known.
        sets: The uncalibrated model's label sets, if it predicted any.
        predict: `predict_dataset` bound to the model and these rows. Out-of-fold probabilities have none.
        label_groups: The data set's single-label groups that the model does not have, as label ids.
    """

    dataset: EncodedDataset
    probabilities: np.ndarray
    loss: float | None = None
    sets: np.ndarray | None = None
    predict: Callable[..., Predictions] | None = None
    label_groups: Sequence[list[int]] = ()


class HeldOutResult(NamedTuple):
    """The calibrated model's predictions for a `HeldOutSplit`. The losses in `scores` are the uncalibrated ones."""

    probabilities: np.ndarray
    sets: np.ndarray
    scores: Scores


def get_decision_rule_name(metric: str) -> str:
    """Return the name of the decision rule that maximizes `metric`.

    Raises:
        ValueError: If no rule does.
    """
    rule_names = {rule.metric: name for name, rule in DECISIONS.items()}
    check_choice("decision_metric", metric, rule_names)
    return rule_names[metric]


def predict_held_out(
    model: MMS2SModel,
    dataset: EncodedDataset,
    label_groups: Sequence[list[int]] = (),
    batch_size: int | None = None,
    accelerator: Accelerator | None = None,
) -> HeldOutSplit:
    """Remove the model's calibration and predict `dataset`. With `accelerator`, every process must call this."""
    model.config.calibration = None
    predict = partial(predict_dataset, model, dataset, batch_size=batch_size, accelerator=accelerator)
    predictions = predict(with_log_probs=True)
    loss = -float(predictions.log_probs.mean())
    return HeldOutSplit(dataset, predictions.probabilities, loss, predictions.sets, predict, label_groups)


def calibrate_model(
    model: MMS2SModel, splits: Mapping[str, HeldOutSplit], calibrate: bool = True
) -> dict[str, HeldOutResult]:
    """Fit the calibration and thresholds in `model.config` on all `splits` together, and score each split.

    Args:
        model: The model, without a calibration.
        splits: The held-out rows of each data set.
        calibrate: If false, only the thresholds are fitted.

    Returns:
        The result of each split.
    """
    config = model.config
    rule = config.get_decision_rule()
    probabilities = {name: split.probabilities for name, split in splits.items()}
    searched_sets = {name: split.sets for name, split in splits.items()}
    if calibrate:
        probabilities = _calibrate_splits(config, splits)
        for name, split in splits.items():
            # A search over sets applies the calibration at each step, so it has to run again.
            if split.predict and (rule.select_set or not model.head.has_direct_marginals):
                predictions = split.predict()
                probabilities[name] = predictions.probabilities
                searched_sets[name] = predictions.sets

    dataset_spaces = {
        name: LabelSpace.from_groups(len(config.labels), split.label_groups) for name, split in splits.items()
    }
    fit_config_thresholds(
        config,
        np.concatenate(list(probabilities.values())),
        np.concatenate([split.dataset.labels for split in splits.values()]),
        np.concatenate([_resolve_groups(probabilities[name], dataset_spaces[name]) for name in splits]),
    )

    results = {}
    for name, split in splits.items():
        marginals = torch.from_numpy(probabilities[name])
        if rule.select_set and searched_sets[name] is not None:
            model_sets = torch.from_numpy(searched_sets[name])
        else:
            model_sets = apply_decision_rule(marginals, rule, config)
        sets = dataset_spaces[name].select_best_in_groups(model_sets, marginals).numpy()
        scores = {} if split.loss is None else {"loss": split.loss}
        scores["brier_loss"] = compute_brier_loss(split.probabilities, split.dataset.targets)
        if get_annotated_row_mask(split.dataset.labels).any():
            scores |= set_scores(predictions=sets, references=split.dataset.labels)
        results[name] = HeldOutResult(probabilities[name], sets, scores)
    return results


def _calibrate_splits(config: MMS2SConfig, splits: Mapping[str, HeldOutSplit]) -> dict[str, np.ndarray]:
    """Fit the calibration and return each split's calibrated probabilities. A row without input keeps the prior."""
    datasets = [split.dataset for split in splits.values()]
    probabilities = np.concatenate([split.probabilities for split in splits.values()])
    has_input = np.concatenate([dataset.lengths.any(1, keepdims=True) for dataset in datasets])
    targets = np.where(has_input, np.concatenate([dataset.targets for dataset in datasets]), IGNORE_INDEX)
    probabilities = np.where(has_input, fit_calibration(config, probabilities, targets), probabilities)
    boundaries = np.cumsum([len(dataset) for dataset in datasets])[:-1]
    return dict(zip(splits, np.split(probabilities, boundaries), strict=True))


def compute_brier_loss(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """Return the squared error of the annotated labels, summed over labels and averaged over rows."""
    return float(((probabilities - targets) ** 2 * (targets != IGNORE_INDEX)).sum(1).mean())


def average_scores(results: Mapping[str, HeldOutResult]) -> Scores:
    """Return each score's mean over the data sets."""
    all_scores = [result.scores for result in results.values()]
    return {name: float(np.mean([scores[name] for scores in all_scores])) for name in all_scores[0]}


def fit_calibration_and_thresholds(
    config: MMS2SConfig, probabilities: np.ndarray, labels: np.ndarray, soft_labels: np.ndarray | None = None
) -> np.ndarray:
    """Fit the calibration and thresholds in `config` from arrays alone.

    Args:
        config: The config to update.
        probabilities: Uncalibrated probabilities of held-out rows.
        labels: 1, 0 or `IGNORE_INDEX`.
        soft_labels: The calibration's targets, if the model was trained on soft labels.

    Returns:
        The calibrated probabilities.
    """
    probabilities = fit_calibration(config, probabilities, labels if soft_labels is None else soft_labels)
    fit_config_thresholds(config, probabilities, labels, probabilities)
    return probabilities


def fit_calibration(config: MMS2SConfig, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit `config.calibration` by Platt scaling, and return the calibrated probabilities.

    The multi-label outputs share one scale, each single-label group has its own, and each label has a bias.
    """
    label_space = get_label_space(config)
    label_count = label_space.label_count
    marginals = torch.from_numpy(probabilities).double()
    # The inverse of the sigmoid, or within a single-label group of the softmax.
    logits = marginals.clamp_min(1e-30).log() - (1 - marginals).clamp_min(3e-8).log() * label_space.multi_label_mask

    annotated_indices = np.flatnonzero(get_annotated_row_mask(targets))
    sample_size = max(1000, MAX_CALIBRATION_CELLS // label_count)
    sample_indices = np.random.default_rng(0).permutation(annotated_indices)[:sample_size]
    sample_logits = logits[sample_indices.tolist()]
    sample_targets = Targets.from_labels(targets[sample_indices], label_space)
    scale_masks = torch.cat([label_space.multi_label_mask[None], label_space.group_mask]).double()
    sizes = [len(scale_masks), 1, label_count]

    def unpack_parameters(parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return each label's scale and bias. Each parameter has a standard normal prior."""
        log_scales, shared_bias, label_biases = parameters.split(sizes)
        scale = (LOG_SCALE_STD * log_scales).exp() @ scale_masks
        return scale, SHARED_BIAS_STD * shared_bias * label_space.multi_label_mask + LABEL_BIAS_STD * label_biases

    def compute_loss(parameters: Tensor) -> Tensor:
        scale, bias = unpack_parameters(parameters)
        log_likelihood = label_space.compute_log_likelihood(sample_logits * scale + bias, sample_targets)
        return parameters.square().sum() / 2 - log_likelihood.double().sum()

    parameters = minimize_loss(compute_loss, np.zeros(sum(sizes)), -10, 10, tolerance=1e-7)
    scale, bias = (values.round(decimals=4) for values in unpack_parameters(parameters))
    config.calibration = {"scale": scale.tolist(), "bias": bias.tolist()}
    return compute_probabilities(logits * scale + bias, label_space)


def compute_probabilities(logits: Tensor, label_space: LabelSpace) -> np.ndarray:
    """Apply a sigmoid to the multi-label outputs, and a softmax to each single-label group."""
    positive_log_probs, _ = label_space.compute_label_log_probs(logits)
    return positive_log_probs.exp().numpy()


def minimize_loss(
    compute_loss: Callable[[Tensor], Tensor],
    initial_parameters: np.ndarray,
    lower_bounds: np.ndarray | float,
    upper_bounds: np.ndarray | float,
    tolerance: float,
) -> Tensor:
    """Minimize a differentiable function of a float64 vector within bounds, by L-BFGS-B."""

    @torch.enable_grad()
    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.from_numpy(values).requires_grad_()
        loss = compute_loss(parameters)
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

    bounds = Bounds(lower_bounds, upper_bounds)
    result = minimize(
        compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", bounds=bounds, tol=tolerance
    )
    return torch.from_numpy(result.x)


def fit_config_thresholds(
    config: MMS2SConfig, probabilities: np.ndarray, labels: np.ndarray, resolved_probabilities: np.ndarray
) -> None:
    """Fit the thresholds in `config` on calibrated probabilities.

    `resolved_probabilities` is `probabilities` with 0 or 1 in the single-label groups that only a data set has.
    """
    label_space = get_label_space(config)
    thresholded_values = np.where(
        label_space.multi_label_mask.numpy(), resolved_probabilities, _resolve_groups(probabilities, label_space)
    )
    config.threshold, config.label_thresholds = fit_thresholds(thresholded_values, labels)
    config.recall_thresholds = _fit_recall_thresholds(config, probabilities, labels)


def _resolve_groups(probabilities: np.ndarray, label_space: LabelSpace) -> np.ndarray:
    """Replace each single-label group's probabilities by its one-hot prediction, which no threshold changes."""
    marginals = torch.from_numpy(probabilities)
    group_predictions = label_space.select_best_in_groups(torch.zeros_like(marginals, dtype=torch.bool), marginals)
    return np.where(label_space.multi_label_mask.numpy(), probabilities, group_predictions.numpy())


def _fit_recall_thresholds(config: MMS2SConfig, probabilities: np.ndarray, labels: np.ndarray) -> list[float]:
    # The recall rule predicts a group's most probable label at any threshold.
    return fit_recall_thresholds(
        np.maximum(probabilities, _resolve_groups(probabilities, get_label_space(config))), labels
    )


def fit_modality_recall_thresholds(
    config: MMS2SConfig, splits: Mapping[str, HeldOutSplit], results: Mapping[str, HeldOutResult]
) -> None:
    """Fit `config.recall_thresholds_by_modalities`, since a threshold holds only for rows with the same modalities.

    A pattern of modalities is fitted on the held-out rows that have exactly that pattern. Where those are few and the
    model can predict again, it is fitted on all rows that have at least that pattern, with the others dropped.

    Args:
        config: The calibrated config to update.
        splits: The held-out rows of each data set.
        results: What `calibrate_model` returned for them.
    """
    modality_names = [modality.name for modality in config.modalities if modality.kind != "context"]
    config.recall_thresholds_by_modalities = None
    if len(modality_names) < 2:
        return
    presence = {name: _get_presence(split.dataset, modality_names) for name, split in splits.items()}
    single_patterns = np.eye(len(modality_names), dtype=bool)
    patterns = np.unique(np.concatenate([*presence.values(), single_patterns, ~single_patterns]), axis=0)

    config.recall_thresholds_by_modalities = {}
    for pattern in patterns[patterns.any(1)]:
        exact_indices = {name: np.flatnonzero((presence[name] == pattern).all(1)) for name in splits}
        has_few_rows = sum(map(len, exact_indices.values())) < MIN_ROWS_FOR_ANY_RECALL
        probabilities = []
        labels = []
        for name, split in splits.items():
            row_indices = exact_indices[name]
            superset_indices = np.flatnonzero(presence[name][:, pattern].all(1))
            if has_few_rows and split.predict and len(superset_indices) > len(row_indices):
                row_indices = superset_indices
                dropped_modalities = np.compress(~pattern, modality_names).tolist()
                predictions = split.predict(row_indices=row_indices, dropped_modalities=dropped_modalities)
                probabilities.append(predictions.probabilities)
            else:
                probabilities.append(results[name].probabilities[row_indices])
            labels.append(split.dataset.labels[row_indices])
        if any(len(split_labels) for split_labels in labels):
            key = "+".join(np.compress(pattern, modality_names))
            thresholds = _fit_recall_thresholds(config, np.concatenate(probabilities), np.concatenate(labels))
            config.recall_thresholds_by_modalities[key] = thresholds


def _get_presence(dataset: EncodedDataset, modality_names: list[str]) -> np.ndarray:
    """Return [rows, modality_names] booleans. The data set may lack some of the modalities."""
    lengths = dataset.lengths
    return np.stack([lengths[:, dataset.get_modality_mask([name])].any(1) for name in modality_names], 1)

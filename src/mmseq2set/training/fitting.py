"""Fits the parts of a model that need no training loop: the feature statistics, the prior and the decision rule."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ..data.dataset import DatasetSource, PreparedData, open_dataset
from ..data.schema import IGNORE_INDEX
from ..evaluation.out_of_fold import get_out_of_fold_probabilities
from ..features.dataset import EncodedDataset
from ..features.extraction import encode_rows, encode_split
from ..features.runner import iterate_batches
from ..model.errors import remap_row_errors
from ..model.labels import Targets, get_label_space
from ..model.modeling_mms2s import MMS2SModel
from ..model.processing_mms2s import build_label_matrix
from ..model.set_decoders import Decoder
from .calibration import (
    Scores,
    calibrate_model,
    fit_modality_recall_thresholds,
    get_decision_rule_name,
    predict_held_out,
)

TUNED_STATISTICS_ROW_COUNT = 256  # Fine-tuned layers have to run to give their features, so they get a sample.
MIN_RELATIVE_STD = 0.02  # Encoder features are rounded to half precision, and that noise must not be amplified.
PRIOR_ROW_COUNT = 16_384
PRIOR_BATCH_SIZE = 256
PRIOR_STEPS = 60
PRIOR_LEARNING_RATE = 0.15

type Rows = Iterable[Mapping[str, object]]


def fit_normalisation(model: MMS2SModel, dataset: DatasetSource | Rows) -> None:
    """Fit each feature's mean and scale, and the prediction for a row without input. Call it before `Trainer.train`.

    Args:
        model: The model to update.
        dataset: A prepared data set, whose train split is used, or rows that the processor can collate.
    """
    was_training = model.training
    train_dataset = _encode_dataset(model, dataset, "train")
    fit_feature_statistics(model, train_dataset, train_dataset.columns)
    fit_prior(model, train_dataset.targets)
    model.train(was_training)


def fit_decision_rule(model: MMS2SModel, dataset: DatasetSource | Rows, metric: str = "micro_f1") -> Scores:
    """Store the decision rule for `metric` in the model's config, and fit the calibration and thresholds.

    Args:
        model: The model to update.
        dataset: A prepared data set, whose validation split is used, or rows that the model was not trained on.
        metric: The score that the rule should maximize.

    Returns:
        The scores on those rows.

    Raises:
        ValueError: If there is no rule for `metric`, or the model is a linear probe that trained on the split.
    """
    if isinstance(dataset, str | Path | Mapping | PreparedData | pd.DataFrame):
        dataset = open_dataset(dataset, split="validation")
        if get_out_of_fold_probabilities(model, dataset, "validation"):
            raise ValueError(
                "The model is a linear probe that was trained on rows of the validation split, so they cannot "
                "calibrate it. Pass other rows, or train it again with another decision_metric."
            )
    model.config.decision = get_decision_rule_name(metric)
    splits = {"validation": predict_held_out(model, _encode_dataset(model, dataset, "validation"))}
    results = calibrate_model(model, splits)
    fit_modality_recall_thresholds(model.config, splits, results)
    return results["validation"].scores


def _encode_dataset(model: MMS2SModel, dataset: DatasetSource | Rows, split: str) -> EncodedDataset:
    if isinstance(dataset, str | Path | Mapping | PreparedData | pd.DataFrame):
        return encode_split(open_dataset(dataset), split, model.config, encoders=model.encoders)
    rows = list(dataset)
    soft_labels = build_label_matrix(rows, model.config.labels)
    labels = build_label_matrix([{**row, "shares": None} for row in rows], model.config.labels)
    labels = np.where(labels > 0, labels >= 0.5, labels)
    return replace(encode_rows(model, rows, cache="write"), labels=labels, soft_labels=soft_labels)


@torch.no_grad()
def fit_feature_statistics(model: MMS2SModel, dataset: EncodedDataset, modality_names: Collection[str]) -> None:
    """Fit the mean and scale of each feature of `modality_names`. A constant feature gets the scale 0."""
    model.eval()
    for modality, backbone in zip(model.config.modalities, model.backbones, strict=True):
        if modality.name not in modality_names or modality.is_in_context_window:
            continue
        modality_dataset = dataset.select_modalities([modality.name])
        row_indices = np.flatnonzero(modality_dataset.lengths[:, 0])
        if not len(row_indices):
            continue
        if modality.is_tuned:
            row_indices = _sample_rows(row_indices, TUNED_STATISTICS_ROW_COUNT)

        origin = None  # Sums relative to the first position lose no precision to a large mean.
        position_count = 0
        total = torch.zeros(len(backbone.mean), dtype=torch.float64)
        total_squares = torch.zeros_like(total)
        for batch_indices, inputs in iterate_batches(model, modality_dataset, row_indices=row_indices):
            with remap_row_errors(dataset.ids), remap_row_errors(row_indices[batch_indices]):
                features, mask = model.extract_features(inputs)[modality.name]
            values = features[mask].cpu().double()
            if origin is None:
                origin = values[0].clone()
            values -= origin
            position_count += len(values)
            total += values.sum(0)
            total_squares += values.square_().sum(0)

        assert origin is not None
        offset = total / position_count
        mean = offset + origin
        std = (total_squares / position_count - offset**2).clamp_min(0).sqrt()
        is_constant = std <= 1e-7 * mean.abs() + 1e-30
        if modality.encoder:
            std = std.maximum(MIN_RELATIVE_STD * (mean.abs() + std.median()))
        backbone.mean.copy_(mean)
        backbone.scale.copy_(torch.where(is_constant, 0, 1 / std))


def fit_prior(model: MMS2SModel, targets: np.ndarray) -> None:
    """Fit the prediction for a row without input to the distribution of the [rows, labels] training `targets`."""
    head = model.head
    label_space = get_label_space(model.config)
    is_annotated = targets != IGNORE_INDEX
    label_rates = torch.from_numpy(((targets * is_annotated).sum(0) + 0.5) / (is_annotated.sum(0) + 1))
    if hasattr(head, "prior_logits"):
        head.get_buffer("prior_logits").copy_(label_space.convert_to_logits(label_rates))
    if not isinstance(head, Decoder):
        return

    with torch.no_grad():
        head.prior.weight.zero_()
        head.prior.bias.copy_(torch.cat([label_rates.logit(), label_rates.new_zeros(1)]))
    label_sets, set_counts = np.unique(_sample_rows(targets, PRIOR_ROW_COUNT), axis=0, return_counts=True)
    set_frequencies = set_counts / set_counts.sum()
    rng = np.random.default_rng(0)
    optimizer = torch.optim.Adam(head.prior.parameters())
    for step in range(PRIOR_STEPS):
        optimizer.param_groups[0]["lr"] = PRIOR_LEARNING_RATE * (1 - step / PRIOR_STEPS)
        if len(label_sets) <= PRIOR_BATCH_SIZE:
            batch_sets = label_sets
            set_weights = set_frequencies
        else:
            batch_sets = label_sets[rng.choice(len(label_sets), PRIOR_BATCH_SIZE, p=set_frequencies)]
            set_weights = np.full(PRIOR_BATCH_SIZE, 1 / PRIOR_BATCH_SIZE)
        objective = head.compute_prior_objective(Targets.from_labels(batch_sets, label_space))
        weight_penalty = head.prior.weight.square().sum() / len(targets)
        loss = weight_penalty - (objective * torch.from_numpy(set_weights).float().to(model.device)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _sample_rows(array: np.ndarray, max_row_count: int) -> np.ndarray:
    return array[np.random.default_rng(0).permutation(len(array))[:max_row_count]]

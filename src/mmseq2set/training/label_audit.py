"""Ranks the rows of a data set by the probability that their labels are wrong."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit

from ..data.dataset import DatasetSource, open_dataset
from ..data.schema import IGNORE_INDEX, normalize_split_name
from ..data.tables.columns import split_names
from ..evaluation.ground_truth import get_display_inputs
from ..evaluation.metrics import divide_or_zero, get_annotated_row_mask, set_scores
from ..hub.card import MIN_VALIDATION_ROWS
from ..model.head import apply_decision_rule
from .arguments import TrainingConfig
from .calibration import fit_calibration_and_thresholds
from .linear_probe import LinearProbeTrainer

logger = logging.getLogger(__name__)

PRIOR_ERROR_RATE = 0.1  # It scales every row's odds, and so does not affect the ranking.


def audit(
    dataset: DatasetSource, splits: str | Sequence[str] = (), *, dataset_config: str | None = None, **settings: object
) -> list[dict[str, Any]]:
    """Rank rows by the probability that their labels are wrong, using a linear probe's out-of-fold predictions.

    >>> row = mmseq2set.audit("posts")[0]
    >>> row["text"], row["labels"], row["suggested"], row["suspicion"]

    Args:
        dataset: A prepared directory, a Hub id or a `DatasetDict`.
        splits: The splits to fit on and to rank, as a list or comma-separated. By default all.
        dataset_config: One of the data set's configs.
        settings: Those settings of `train` that select the inputs, such as `text_encoder`.

    Returns:
        For each annotated row its `id`, `split`, inputs, `labels`, the `suggested` labels, their differences `to_add`
        and `to_remove`, and the probability of an error as `suspicion`. The highest probability comes first.

    Raises:
        ValueError: If a split is unknown, or the splits have fewer than 20 rows.
    """
    data = open_dataset(dataset, dataset_config)
    args = TrainingConfig.from_recipe(None, **settings)
    all_splits = list(data.splits)
    if "train" in data.splits:
        all_splits.append("validation")  # Without such a split, it is a part of train.
    selected_splits = list(
        dict.fromkeys(normalize_split_name(name) or name for name in split_names(splits) or all_splits)
    )
    row_count = sum(len(data.split(split)) for split in selected_splits)
    if row_count < MIN_VALIDATION_ROWS:
        raise ValueError(
            f"An audit predicts each row from the other rows, and needs {MIN_VALIDATION_ROWS}, not {row_count}. "
            "Label more rows."
        )

    probe = LinearProbeTrainer(data, selected_splits, args).probe
    config = probe.model.config
    labels = probe.dataset.labels
    probabilities = probe.predict_out_of_fold()
    probabilities = fit_calibration_and_thresholds(config, probabilities, labels, probe.dataset.soft_labels)
    rule = config.get_decision_rule("threshold")
    is_suggested = apply_decision_rule(torch.from_numpy(probabilities), rule, config).numpy() & (labels != IGNORE_INDEX)
    score = set_scores(predictions=is_suggested, references=labels)["micro_f1"]
    logger.info("The out-of-fold predictions have micro-F1 %.3f. The ranking is only as reliable as they are.", score)

    multi_label_mask = probe.label_space.multi_label_mask.numpy()
    error_probabilities = estimate_label_error_probabilities(probabilities, labels, multi_label_mask)
    is_positive = labels == 1
    label_masks = {
        "labels": is_positive,
        "suggested": is_suggested,
        "to_add": is_suggested & ~is_positive,
        "to_remove": is_positive & ~is_suggested,
    }
    label_names = np.array(config.labels)
    inputs = [{"split": split} | row for split in selected_splits for row in get_display_inputs(data, split)]
    row_indices = np.flatnonzero(get_annotated_row_mask(labels) & probe.dataset.lengths.any(1))
    return [
        {
            "id": probe.dataset.ids[index],
            **inputs[index],
            **{name: label_names[mask[index]].tolist() for name, mask in label_masks.items()},
            "suspicion": round(float(error_probabilities[index]), 4),
        }
        for index in row_indices[np.argsort(-error_probabilities[row_indices], kind="stable")].tolist()
    ]


def estimate_label_error_probabilities(
    probabilities: np.ndarray, labels: np.ndarray, multi_label_mask: np.ndarray
) -> np.ndarray:
    """Return each row's posterior probability of a labelling error.

    Three kinds of error are equally probable: the labels are another row's, one label was added or dropped, or one
    label replaced another. The first kind keeps a row from ranking high only because its labels are many or rare.

    Args:
        probabilities: [rows, labels] from a model that was not trained on the row.
        labels: [rows, labels] of 1, 0 or `IGNORE_INDEX`.
        multi_label_mask: [labels], False in a single-label group.
    """
    is_positive = labels == 1
    is_annotated = labels != IGNORE_INDEX
    is_negative = is_annotated & ~is_positive
    is_counted = is_positive | (is_annotated & multi_label_mask)  # A single-label group counts once, by its label.

    def compute_likelihoods(label_probabilities: np.ndarray) -> np.ndarray:
        likelihoods = np.where(is_positive, label_probabilities, 1 - label_probabilities)
        return np.where(is_counted, likelihoods, 1).clip(1e-6, 1)

    likelihoods = compute_likelihoods(probabilities.astype(float))
    label_rates = (is_positive.sum(0) + 0.5) / (is_annotated.sum(0) + 1)
    other_row_log_ratio = np.log(compute_likelihoods(label_rates) / likelihoods).sum(1)
    flip_odds = (1 - likelihoods) / likelihoods

    def average_odds(mask: np.ndarray) -> np.ndarray:
        return divide_or_zero((flip_odds * mask).sum(1), mask.sum(1))

    flip_ratio = divide_or_zero(flip_odds.sum(1), is_annotated.sum(1))
    swap_ratio = average_odds(is_positive & multi_label_mask) * average_odds(is_negative & multi_label_mask)
    swap_ratio += divide_or_zero((flip_odds * ~multi_label_mask).sum(1), (is_negative & ~multi_label_mask).sum(1))
    log_likelihood_ratio = np.logaddexp(other_row_log_ratio, np.log(flip_ratio + swap_ratio + 1e-30)) - np.log(3)
    return expit(logit(PRIOR_ERROR_RATE) + log_likelihood_ratio) * is_annotated.any(1)

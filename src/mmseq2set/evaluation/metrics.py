"""Multi-label metrics. A ratio of 0/0 counts as 0, as in scikit-learn.

`references` are booleans, or the numbers 1, 0 and `IGNORE_INDEX`. A cell with `IGNORE_INDEX` is unannotated and counts
in no metric. Neither does a row or a label that has no annotated cell.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..data.schema import IGNORE_INDEX

CALIBRATION_BIN_COUNT = 10


def divide_or_zero(numerator: np.ndarray | np.number, denominator: np.ndarray | np.number) -> np.ndarray:
    """Divide elementwise. `numerator` must be 0 wherever `denominator` is, and the result is 0 there."""
    return numerator / np.where(denominator, denominator, 1)


def get_annotated_row_mask(references: np.ndarray) -> np.ndarray:
    """Return a `[rows]` mask of the rows of `references` that have at least one annotated cell."""
    return (references != IGNORE_INDEX).any(1)


class ConfusionCounts(NamedTuple):
    """The sufficient statistics of every metric.

    Each field is additive over rows, so a bootstrap resample is a weighted sum. A leading axis, of rows or of
    resamples, is kept in the scores.
    """

    true_positives: np.ndarray  # [..., labels]
    predicted: np.ndarray  # [..., labels]
    support: np.ndarray  # [..., labels]
    annotated: np.ndarray  # [..., labels]
    overlaps: np.ndarray  # [..., 4], from `compute_row_overlaps`

    def sum_rows(self) -> "ConfusionCounts":
        """Sum every field over its leading axis."""
        return ConfusionCounts(*(field.sum(0) for field in self))

    def compute_label_scores(self) -> dict[str, np.ndarray]:
        """Return each label's `f1`, `precision`, `recall` and `weighted_accuracy`, as `[..., labels]` arrays."""
        true_positives, predicted, support, annotated = (np.asarray(field, float) for field in self[:4])
        negatives = annotated - support
        recall = divide_or_zero(true_positives, support)
        specificity = divide_or_zero(negatives - predicted + true_positives, negatives)
        return {
            "f1": divide_or_zero(2 * true_positives, predicted + support),
            "precision": divide_or_zero(true_positives, predicted),
            "recall": recall,
            # As in scikit-learn's balanced accuracy, a label that is never or always true has only one of the rates.
            "weighted_accuracy": divide_or_zero(recall + specificity, np.sign(support) + np.sign(negatives)),
        }

    def compute_scores(self) -> dict[str, np.ndarray]:
        """Return every metric of `set_scores`, as `[...]` arrays."""
        true_positives, predicted, support, annotated = (field.sum(-1) for field in self[:4])
        f1_sum, jaccard_sum, exact_match_count, row_count = np.moveaxis(self.overlaps, -1, 0)
        label_scores = self.compute_label_scores()
        label_count = np.count_nonzero(self.annotated, -1)
        macro_scores = {name: divide_or_zero(scores.sum(-1), label_count) for name, scores in label_scores.items()}
        return {
            "micro_f1": divide_or_zero(2 * true_positives, predicted + support),
            "macro_f1": macro_scores["f1"],
            "weighted_f1": divide_or_zero((label_scores["f1"] * self.support).sum(-1), support),
            "samples_f1": divide_or_zero(f1_sum, row_count),
            "precision": divide_or_zero(true_positives, predicted),
            "recall": divide_or_zero(true_positives, support),
            "jaccard": divide_or_zero(jaccard_sum, row_count),
            "hamming_loss": divide_or_zero(predicted + support - 2 * true_positives, annotated),
            "exact_match": divide_or_zero(exact_match_count, row_count),
            "macro_precision": macro_scores["precision"],
            "macro_recall": macro_scores["recall"],
            "weighted_accuracy": macro_scores["weighted_accuracy"],
            "mean_recall": divide_or_zero(label_scores["recall"].sum(-1), np.count_nonzero(self.support, -1)),
        }


def compute_row_overlaps(intersection_sizes: np.ndarray, size_sums: np.ndarray) -> np.ndarray:
    """Return `[rows, 4]`: each row's F1, Jaccard index and exact match, and a 1 that counts the row.

    Args:
        intersection_sizes: `[rows]`, the number of labels that are both predicted and true.
        size_sums: `[rows]`, the size of the predicted set plus the size of the true set.
    """
    f1 = divide_or_zero(2 * intersection_sizes, size_sums)
    jaccard = divide_or_zero(intersection_sizes, size_sums - intersection_sizes)
    return np.stack([f1, jaccard, 2 * intersection_sizes == size_sums, np.ones(len(size_sums))], 1)


def compute_row_counts(*, predictions: np.ndarray, references: np.ndarray) -> ConfusionCounts:
    """Return the counts of each row of two `[rows, labels]` arrays."""
    annotated = references != IGNORE_INDEX
    support = references == 1
    predicted = (predictions == 1) & annotated
    true_positives = predicted & support
    overlaps = compute_row_overlaps(true_positives.sum(1), predicted.sum(1) + support.sum(1))
    return ConfusionCounts(true_positives, predicted, support, annotated, overlaps * annotated.any(1, keepdims=True))


def set_scores(*, predictions: ArrayLike, references: ArrayLike) -> dict[str, float]:
    """Score predicted label sets against the true ones.

    >>> set_scores(predictions=[[1, 1]], references=[[1, 0]])["precision"]
    0.5

    Args:
        predictions: `[rows, labels]`, of 0 and 1.
        references: `[rows, labels]`, of 0, 1, and -100 for an unannotated cell, which counts in no score.

    Returns:
        The scores by name. `jaccard` is the literature's "Acc", and `precision` and `recall` are micro-averaged.

    Raises:
        ValueError: If the shapes differ, a value is not allowed, or no cell is annotated.
    """
    predictions = np.asarray(predictions)
    references = np.asarray(references)
    if predictions.shape != references.shape or references.ndim != 2 or not references.size:
        raise ValueError(
            "`predictions` and `references` must both have the shape [rows, labels]; "
            f"got {predictions.shape} and {references.shape}."
        )
    if not (np.isin(predictions, (0, 1)).all() and np.isin(references, (0, 1, IGNORE_INDEX)).all()):
        raise ValueError(
            f"`predictions` and `references` must contain only 0 and 1, or {IGNORE_INDEX} for an unannotated "
            "reference. Apply a threshold to probabilities first."
        )
    if not get_annotated_row_mask(references).any():
        raise ValueError(f"Every value of `references` is {IGNORE_INDEX} (unannotated), so there is nothing to score.")
    counts = compute_row_counts(predictions=predictions, references=references).sum_rows()
    return {name: float(score) for name, score in counts.compute_scores().items()}


def compute_row_recall(*, predictions: np.ndarray, references: np.ndarray) -> float:
    """Return the recall of each row, averaged over the rows that have a true label."""
    counts = compute_row_counts(predictions=predictions, references=references)
    set_sizes = counts.support.sum(1)
    recalls = divide_or_zero(counts.true_positives.sum(1), set_sizes)
    return float(recalls.sum() / max(1, np.count_nonzero(set_sizes)))


def compute_calibration(*, probabilities: np.ndarray, references: np.ndarray) -> tuple[float, dict[str, list[float]]]:
    """Compute the expected calibration error over the annotated cells, in bins of equal width.

    Returns:
        The error, and each non-empty bin's number of `cells`, mean `probability` and observed `frequency`.
    """
    annotated = references != IGNORE_INDEX
    bin_indices = np.searchsorted(np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1)[1:-1], probabilities[annotated])
    cell_counts = np.bincount(bin_indices)
    probability_sums = np.bincount(bin_indices, probabilities[annotated])
    positive_counts = np.bincount(bin_indices, references[annotated])
    error = divide_or_zero(abs(probability_sums - positive_counts).sum(), cell_counts.sum())
    curve = {
        "cells": cell_counts,
        "probability": divide_or_zero(probability_sums, cell_counts),
        "frequency": divide_or_zero(positive_counts, cell_counts),
    }
    return float(error), {name: values[cell_counts > 0].tolist() for name, values in curve.items()}

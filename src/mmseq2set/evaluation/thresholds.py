"""Fits the thresholds of the decision rules to `[rows, labels]` probabilities and references."""

import numpy as np

from ..data.schema import IGNORE_INDEX
from .metrics import divide_or_zero

# Evenly spaced in log-odds, so that rare labels get a fine grid near 0.
THRESHOLD_GRID = 1 / (1 + np.exp(-np.linspace(-5, 3, 161)))
SMOOTHING_STD = 5  # in grid steps; on a few hundred rows the exact optimum is mostly noise
PRIOR_SUPPORT = 10  # a label with this support gets a threshold halfway between its optimum and the global one
MAX_RECALL_MARGIN = 0.01  # how far above the requested recall a threshold may aim


def fit_thresholds(probabilities: np.ndarray, references: np.ndarray) -> tuple[float, list[float]]:
    """Fit the thresholds that maximize a smoothed F1.

    No threshold changes the prediction of a single-label group, so its columns in `probabilities` must hold that
    prediction, as 0 or 1.

    Returns:
        The global threshold for micro-F1, and each label's threshold for macro-F1.
    """
    label_count = probabilities.shape[1]
    grid_size = len(THRESHOLD_GRID)
    bin_indices = (np.searchsorted(THRESHOLD_GRID, probabilities) * label_count + np.arange(label_count)).ravel()

    def count_above_thresholds(mask: np.ndarray) -> np.ndarray:
        """Return `[grid, labels]`: the number of cells of `mask` whose probability is above each threshold."""
        counts = np.bincount(bin_indices, mask.ravel(), (grid_size + 1) * label_count).reshape(-1, label_count)
        return counts[::-1].cumsum(0)[::-1][1:]

    support = (references == 1).sum(0)
    true_positives = count_above_thresholds(references == 1)
    size_sums = count_above_thresholds(references != IGNORE_INDEX) + support
    kernel = np.exp(-0.5 * ((np.arange(grid_size)[:, None] - np.arange(grid_size)) / SMOOTHING_STD) ** 2)
    kernel /= kernel.sum(1, keepdims=True)
    if support.any():
        global_index = (kernel @ divide_or_zero(true_positives.sum(1), size_sums.sum(1))).argmax()
    else:
        global_index = np.searchsorted(THRESHOLD_GRID, 0.5)
    label_indices = (kernel @ divide_or_zero(true_positives, size_sums)).argmax(0)
    shrunk_indices = (label_indices * support + global_index * PRIOR_SUPPORT) / (support + PRIOR_SUPPORT)
    label_thresholds = THRESHOLD_GRID[np.rint(shrunk_indices).astype(int)]
    return round(float(THRESHOLD_GRID[global_index]), 4), label_thresholds.round(4).tolist()


def fit_recall_thresholds(probabilities: np.ndarray, references: np.ndarray) -> list[float]:
    """Fit the thresholds for a recall of 0.01, 0.02 and so on, by conformal risk control (Angelopoulos et al. 2022).

    Recall is the fraction of a row's true labels that reach the threshold. It is averaged over the `n` rows that have
    a true label, and one more row that represents a new input and counts as 0.

    Returns:
        One threshold for each hundredth of recall, up to `n / (n + 1)`.
    """
    row_indices, label_ids = np.nonzero(references == 1)
    set_sizes = np.bincount(row_indices)
    row_count = np.count_nonzero(set_sizes)
    positive_probabilities = probabilities[row_indices, label_ids].astype(float)
    order = np.argsort(-positive_probabilities)
    cumulative_recall = (1 / set_sizes[row_indices])[order].cumsum() / (row_count + 1)
    target_recalls = np.arange(1, 100 * row_count // (row_count + 1) + 1) / 100
    # The bound holds in expectation over held-out sets, and a user has only one. Two standard errors allow for that.
    margins = np.minimum(MAX_RECALL_MARGIN, 2 * np.sqrt(target_recalls * (1 - target_recalls) / (row_count + 1)))
    ranks = np.searchsorted(cumulative_recall, target_recalls + margins).clip(max=len(order) - 1)
    # Lowered slightly, so that rounding to four digits excludes no tie.
    return [float(f"{threshold * 0.999:.4g}") for threshold in positive_probabilities[order][ranks]]


def compute_best_micro_f1(probabilities: np.ndarray, references: np.ndarray) -> float:
    """Return the micro-F1 of the oracle threshold."""
    annotated = references != IGNORE_INDEX
    true_positives = (references[annotated] == 1)[np.argsort(-probabilities[annotated])].cumsum()
    predicted_counts = np.arange(1, len(true_positives) + 1)
    return float((2 * true_positives / (predicted_counts + true_positives[-1])).max())

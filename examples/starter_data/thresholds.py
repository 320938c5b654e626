"""Per-label decision thresholds that optimize micro-F1 and macro-F1 jointly."""

import numpy as np

ITERATION_COUNT = 20


def fit_balanced_thresholds(
    probabilities: np.ndarray, references: np.ndarray, macro_weight: float = 0.5
) -> list[float]:
    """Return the thresholds that maximize micro-F1 + `macro_weight` * macro-F1, from `[rows, labels]` arrays.

    Predicting a label of probability p changes an F1 by (2p - F1) / n, where n counts its predictions and references.
    The optimal threshold is therefore a weighted mean of half the micro-F1 and half the label's F1, which is solved by
    fixed-point iteration. A rare label has few references, so `references` are averaged with `probabilities`.
    """
    smoothed_references = (references + probabilities) / 2
    thresholds = np.full(probabilities.shape[1], 0.1)
    for _ in range(ITERATION_COUNT):
        predictions = probabilities > thresholds
        true_positives = (predictions * smoothed_references).sum(0)
        counts = (predictions + smoothed_references).sum(0)
        label_weights = macro_weight / (len(counts) * counts)
        micro_weight = 1 / counts.sum()
        numerators = label_weights * true_positives / counts + micro_weight * true_positives.sum() / counts.sum()
        thresholds = numerators / (label_weights + micro_weight)
    return thresholds.astype(float).round(4).tolist()

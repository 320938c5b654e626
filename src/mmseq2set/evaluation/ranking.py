"""ROC-AUC and average precision, which score the order of the probabilities and need no threshold.

Both equal scikit-learn's on a label's annotated rows. Average precision is undefined for a label without a positive
row, and ROC-AUC also for one without a negative row. Such a label is left out of the mean over labels.
"""

import numpy as np

from ..data.schema import IGNORE_INDEX
from .metrics import divide_or_zero, get_annotated_row_mask
from .significance import MAX_BLOCK_ELEMENTS

# The name of each mean over labels, and of the score of one label that it averages.
RANKING_METRICS = {"roc_auc": "roc_auc", "mean_average_precision": "average_precision"}


class LabelRanking:
    """One label's rows, binned by the distinct probabilities of its positive rows.

    Only those thresholds change either score, so a resample costs one sparse product and no sort.
    """

    def __init__(self, probabilities: np.ndarray, references: np.ndarray, group_indices: np.ndarray) -> None:
        from scipy.sparse import csr_array

        is_positive = references == 1
        is_annotated = references != IGNORE_INDEX
        thresholds = np.unique(-probabilities[is_positive])  # negated, so that the highest comes first
        ranks = np.searchsorted(thresholds, -probabilities)
        is_tied = np.searchsorted(thresholds, -probabilities, "right") > ranks
        # Each threshold has three bins: the negatives just above it, the negatives at it, and its positives.
        # The negatives below every threshold fill the first bin of one more triple.
        bin_indices = 3 * ranks + is_tied + is_positive
        self.bin_counts = csr_array(  # [bins, groups]
            (np.ones(is_annotated.sum()), (bin_indices[is_annotated], group_indices[is_annotated])),
            shape=(3 * len(thresholds) + 3, group_indices.max() + 1),
        )

    def compute_scores(self, group_weights: np.ndarray) -> np.ndarray:
        """Return `[2, resamples]`, ROC-AUC and average precision or NaN, for `[groups, resamples]` weights."""
        bins = (self.bin_counts @ group_weights).reshape(-1, 3, group_weights.shape[1])
        higher_negatives, tied_negatives, positives = bins.swapaxes(0, 1)
        false_positives = (higher_negatives + tied_negatives).cumsum(0)
        true_positives = positives.cumsum(0)
        misordered_pairs = (positives * (false_positives - tied_negatives / 2)).sum(0)
        precision_sum = (positives * divide_or_zero(true_positives, true_positives + false_positives)).sum(0)
        with np.errstate(invalid="ignore"):
            roc_auc = 1 - misordered_pairs / (true_positives[-1] * false_positives[-1])
            return np.stack([roc_auc, precision_sum / true_positives[-1]])


def compute_label_ranking_scores(*, probabilities: np.ndarray, references: np.ndarray) -> dict[str, np.ndarray]:
    """Return the `[labels]` arrays `roc_auc` and `average_precision`, with NaN where a score is undefined."""
    rankings = _rank_labels(probabilities, references, np.zeros(len(references), int))
    scores = np.hstack([ranking.compute_scores(np.ones((1, 1))) for ranking in rankings])
    return dict(zip(RANKING_METRICS.values(), scores, strict=True))


def compute_ranking_scores(*, probabilities: np.ndarray | None, references: np.ndarray) -> dict[str, float]:
    """Return those of `RANKING_METRICS` that are defined for some label. Without `probabilities`, none is."""
    if probabilities is None:
        return {}
    label_scores = compute_label_ranking_scores(probabilities=probabilities, references=references)
    return {
        metric: float(np.nanmean(label_scores[name]))
        for metric, name in RANKING_METRICS.items()
        if not np.isnan(label_scores[name]).all()
    }


def resample_ranking_scores(
    probabilities: np.ndarray | None, references: np.ndarray, group_ids: np.ndarray, resamples: int
) -> dict[str, np.ndarray]:
    """Sample whole groups with replacement, and return each of `RANKING_METRICS` on the resamples that define it.

    The resamples do not depend on `probabilities`, so the values of two systems are paired.
    """
    if probabilities is None:
        return {}
    is_annotated = get_annotated_row_mask(references)
    unique_ids, group_indices = np.unique(group_ids[is_annotated], return_inverse=True)
    rankings = _rank_labels(probabilities[is_annotated], references[is_annotated], group_indices)
    group_count = len(unique_ids)
    block_size = max(1, MAX_BLOCK_ELEMENTS // len(group_indices))
    generator = np.random.default_rng(0)
    blocks = []
    for start in range(0, resamples, block_size):
        resample_count = min(block_size, resamples - start)
        draws = generator.integers(group_count, size=(group_count, resample_count))
        cell_indices = draws * resample_count + np.arange(resample_count)
        weights = np.bincount(cell_indices.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)
        blocks.append(_average_defined_scores(np.stack([ranking.compute_scores(weights) for ranking in rankings])))
    scores = dict(zip(RANKING_METRICS, np.hstack(blocks), strict=True))
    return {metric: values[~np.isnan(values)] for metric, values in scores.items() if not np.isnan(values).all()}


def _rank_labels(probabilities: np.ndarray, references: np.ndarray, group_indices: np.ndarray) -> list[LabelRanking]:
    return [LabelRanking(*columns, group_indices) for columns in zip(probabilities.T, references.T, strict=True)]


def _average_defined_scores(label_scores: np.ndarray) -> np.ndarray:
    """Like `np.nanmean` over the first axis, but with no warning where every label's score is NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(label_scores, 0) / (~np.isnan(label_scores)).sum(0)

"""The constant baseline: for each metric, the best label set that ignores the input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..data.schema import IGNORE_INDEX
from .metrics import ConfusionCounts, compute_row_overlaps, divide_or_zero, set_scores

MAX_ENUMERATED_LABELS = 8
FREQUENT_SET_COUNT = 64
# Precision and recall alone have trivial optima, so they use the set that maximizes their F1.
SELECTION_METRICS = {
    "precision": "micro_f1",
    "recall": "micro_f1",
    "macro_precision": "macro_f1",
    "macro_recall": "macro_f1",
    "mean_recall": "macro_f1",
}


@dataclass
class ConstantBaseline:
    """Predicts the same label set for every row.

    Attributes:
        label_sets: `[sets, labels]` booleans, the distinct sets that are best for some metric.
        set_indices: For each metric's name, the index of its set in `label_sets`.
    """

    label_sets: np.ndarray
    set_indices: dict[str, int]

    @classmethod
    def from_references(cls, references: np.ndarray, groups: Sequence[np.ndarray]) -> Self:
        """Choose the best set for each metric.

        Args:
            references: `[rows, labels]`, from another split than the one that will be scored.
            groups: The label ids of each single-label group. Every set has exactly one label of each.
        """
        positive = references == 1
        annotated = references != IGNORE_INDEX
        packed_rows = np.packbits(np.hstack([positive, annotated])[annotated.any(1)], axis=1)
        packed_rows, row_counts = np.unique(packed_rows, axis=0, return_counts=True)
        unique_rows = np.unpackbits(packed_rows, axis=1, count=2 * references.shape[1]).astype(bool)
        true_sets, annotation_masks = np.split(unique_rows, 2, axis=1)
        support = positive.sum(0)
        annotation_counts = annotated.sum(0)
        candidates = _generate_candidates(true_sets, row_counts, divide_or_zero(support, annotation_counts), groups)

        # The true sets are sparse, so the cost of a candidate does not grow with the number of labels.
        set_indices, label_ids = true_sets.nonzero()
        true_sizes = true_sets.sum(1)
        unique_masks, mask_indices = np.unique(annotation_masks, axis=0, return_inverse=True)
        candidate_sizes = (candidates.astype(np.float32) @ unique_masks.T.astype(np.float32)).astype(int)
        overlaps = []
        for candidate, size_by_mask in zip(candidates, candidate_sizes, strict=True):
            intersection_sizes = np.bincount(set_indices, candidate[label_ids], len(true_sets))
            size_sums = true_sizes + size_by_mask[mask_indices.ravel()]
            overlaps.append(row_counts @ compute_row_overlaps(intersection_sizes, size_sums))
        scores = ConfusionCounts(
            candidates * support, candidates * annotation_counts, support, annotation_counts, np.array(overlaps)
        ).compute_scores()
        scores["hamming_loss"] *= -1

        best_indices = [scores[SELECTION_METRICS.get(name, name)].argmax() for name in scores]
        unique_indices, inverse = np.unique(best_indices, return_inverse=True)
        return cls(candidates[unique_indices], dict(zip(scores, inverse.tolist(), strict=True)))

    def get_predictions(self, row_count: int) -> list[np.ndarray]:
        """Return a `[row_count, labels]` view of each of `label_sets`."""
        return [np.broadcast_to(label_set, (row_count, len(label_set))) for label_set in self.label_sets]

    def compute_scores(self, references: np.ndarray) -> dict[str, float]:
        """Return each metric of its own set on the `[rows, labels]` array `references`."""
        scores = [
            set_scores(predictions=predictions, references=references)
            for predictions in self.get_predictions(len(references))
        ]
        return {name: scores[set_index][name] for name, set_index in self.set_indices.items()}


def _generate_candidates(
    true_sets: np.ndarray, row_counts: np.ndarray, frequencies: np.ndarray, groups: Sequence[np.ndarray]
) -> np.ndarray:
    """Return every set if there are few labels, else the most frequent sets and the top-k labels for each k."""
    label_count = len(frequencies)
    if label_count <= MAX_ENUMERATED_LABELS:
        candidates = (np.arange(2**label_count)[:, None] >> np.arange(label_count) & 1).astype(bool)
    else:
        ranks = np.argsort(np.argsort(-frequencies, kind="stable"))
        top_k_sets = ranks < np.arange(label_count + 1)[:, None]
        for label_ids in groups:
            top_k_sets[:, label_ids] = label_ids == label_ids[frequencies[label_ids].argmax()]
        frequent_sets = true_sets[np.argsort(-row_counts, kind="stable")[:FREQUENT_SET_COUNT]]
        candidates = np.concatenate([top_k_sets, frequent_sets])
    for label_ids in groups:
        candidates = candidates[candidates[:, label_ids].sum(1) == 1]
    return candidates

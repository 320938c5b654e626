"""Bootstrap confidence intervals and the paired t-test.

Rows of one group, such as one speaker's, are not independent, so both treat a group as one cluster.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .metrics import ConfusionCounts, compute_row_counts, get_annotated_row_mask

DEFAULT_RESAMPLES = 1000
MIN_RESAMPLES = 100
MAX_RESAMPLES = 10_000
MAX_BLOCK_ELEMENTS = 1 << 20  # resampling weights in memory at once
TAIL_PROBABILITY = 0.025  # on each side of a 95% interval
ROUNDING_TOLERANCE = 1e-12


class BootstrapSample(NamedTuple):
    """The counts of several systems on the same resamples, so that their differences are paired.

    Attributes:
        counts: For each system, counts whose leading axis is the resample.
        group_count: The effective number of groups that were resampled.
    """

    counts: list[ConfusionCounts]
    group_count: float

    def compute_interval(self, scores: np.ndarray, minimum: float = 0.0, row_count: float = math.inf) -> list[float]:
        """Return the 95% interval of a score, as `[low, high]`. It never has zero width.

        Args:
            scores: `[resamples]`, the resampled values of the score.
            minimum: The lowest possible value of the score. The highest is 1.
            row_count: The number of rows that the score depends on, if that is not all of them.
        """
        from scipy.special import ndtri, stdtrit

        sample_size = min(self.group_count, row_count)
        if self.group_count < 2 or sample_size < 1:
            return [minimum, 1.0]
        low, median, high = np.quantile(scores, [TAIL_PROBABILITY, 0.5, 1 - TAIL_PROBABILITY]).tolist()
        if high - low < ROUNDING_TOLERANCE:
            # Every group has the same outcome, so resampling shows no variance. Clopper and Pearson's bound gives the
            # fraction of the population that may still have another one.
            unseen_fraction = 1 - TAIL_PROBABILITY ** (1 / sample_size)
            return [median - unseen_fraction * (median - minimum), median + unseen_fraction * (1 - median)]
        # The percentiles of few groups are too close together, by the ratio of Student's interval to the normal one.
        quantile_ratio = stdtrit(self.group_count - 1, TAIL_PROBABILITY) / ndtri(TAIL_PROBABILITY)
        scale = math.sqrt(self.group_count / (self.group_count - 1)) * quantile_ratio
        return (median + scale * (np.array([low, high]) - median)).clip(minimum, 1).tolist()

    def compute_difference_interval(self, first: np.ndarray, second: np.ndarray) -> list[float]:
        """Return the 95% interval of the resampled score `first` minus the resampled score `second`."""
        return self.compute_interval(first - second, minimum=-1.0)


def check_resamples(resamples: int) -> None:
    """Raise a `ValueError` unless `resamples` is 0 or within the limits."""
    if resamples and not MIN_RESAMPLES <= resamples <= MAX_RESAMPLES:
        raise ValueError(
            f"`resamples` must be from {MIN_RESAMPLES} to {MAX_RESAMPLES:,}, or 0 for no intervals; got {resamples}."
        )


def resample_counts(
    systems: Sequence[np.ndarray], references: np.ndarray, group_ids: np.ndarray, resamples: int
) -> BootstrapSample:
    """Sample whole groups with replacement, from a fixed seed, and count each system's results on every resample.

    Args:
        systems: Each system's `[rows, labels]` predictions.
        references: `[rows, labels]`.
        group_ids: `[rows]`, each row's group.
        resamples: The number of resamples.
    """
    row_indices = np.flatnonzero(get_annotated_row_mask(references))
    row_indices = row_indices[np.argsort(group_ids[row_indices], kind="stable")]
    _, group_starts, group_sizes = np.unique(group_ids[row_indices], return_index=True, return_counts=True)
    group_count = len(group_sizes)
    block_count = min(group_count, math.ceil(len(row_indices) * resamples / MAX_BLOCK_ELEMENTS))
    blocks = np.array_split(np.arange(group_count), block_count)

    # Sampling how many draws fall in each block, and then which groups they hit, bounds the memory.
    generator = np.random.default_rng(0)
    draws_per_block = generator.multinomial(group_count, [len(block) / group_count for block in blocks], resamples)
    totals = [[np.zeros(())] * len(ConfusionCounts._fields) for _ in systems]
    for block, draw_counts in zip(blocks, draws_per_block.T, strict=True):
        offsets = np.repeat(np.arange(resamples) * len(block), draw_counts)
        draws = offsets + generator.integers(len(block), size=draw_counts.sum())
        weights = np.bincount(draws, minlength=resamples * len(block)).reshape(resamples, -1).astype(float)
        block_start = group_starts[block[0]]
        block_rows = row_indices[block_start : block_start + group_sizes[block].sum()]
        for total, predictions in zip(totals, systems, strict=True):
            counts = compute_row_counts(predictions=predictions[block_rows], references=references[block_rows])
            for field_index, field in enumerate(counts):
                group_sums = np.add.reduceat(field, group_starts[block] - block_start, dtype=float)
                total[field_index] = total[field_index] + weights @ group_sums
    return BootstrapSample([ConfusionCounts(*total) for total in totals], _compute_effective_group_count(group_sizes))


def compute_score_intervals(
    predictions: np.ndarray, references: np.ndarray, group_ids: np.ndarray, resamples: int = DEFAULT_RESAMPLES
) -> dict[str, list[float]]:
    """Return the 95% interval of every metric of `set_scores`, by name. The arguments are as in `resample_counts`."""
    sample = resample_counts([predictions], references, group_ids, resamples)
    return {name: sample.compute_interval(scores) for name, scores in sample.counts[0].compute_scores().items()}


def compute_paired_p_value(
    first: np.ndarray, second: np.ndarray, group_ids: np.ndarray | None = None, weights: np.ndarray | None = None
) -> float | None:
    """Run a two-sided paired t-test. With `group_ids` or `weights`, its standard error is cluster-robust.

    Returns:
        The p-value of the mean of `first - second`, or `None` if that difference is the same in every group.
    """
    from scipy.special import stdtr

    differences = np.asarray(first, float) - np.asarray(second, float)
    if group_ids is None:
        group_ids = np.arange(len(differences))
    if weights is None:
        weights = np.ones(len(differences))
    group_sizes = np.bincount(group_ids, weights)
    is_used = group_sizes > 0
    group_sizes = group_sizes[is_used]
    group_means = np.bincount(group_ids, weights * differences)[is_used] / group_sizes
    if np.ptp(group_means) < ROUNDING_TOLERANCE:
        return None
    leverages = group_sizes / group_sizes.sum()
    mean = leverages @ group_means
    # The CR2 correction: a group's squared residual is biased low by the factor `1 - leverage`.
    standard_error = np.sqrt(((leverages * (group_means - mean)) ** 2 / (1 - leverages)).sum())
    return float(2 * stdtr(_compute_effective_group_count(group_sizes) - 1, -abs(mean) / standard_error))


def _compute_effective_group_count(group_sizes: np.ndarray) -> float:
    """Return Kish's effective sample size, but at least 2 if there are several groups."""
    return float(max(min(len(group_sizes), 2), group_sizes.sum() ** 2 / (group_sizes**2).sum()))

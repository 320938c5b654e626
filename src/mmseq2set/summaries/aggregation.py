"""Computes each group's fraction with each label, and its confidence interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from ..utils.formatting import format_list
from .grouping import Grouping

CONFIDENCE_LEVEL = 0.95
MAX_CELL_COUNT = 5_000_000  # groups times labels


@dataclass(frozen=True)
class Observations:
    """The rows that a summary counts.

    Attributes:
        sets: `[rows, labels]` booleans.
        durations: Each utterance's seconds, if the fractions are of the time. Otherwise each row counts once.
        recording_indices: The recording of each utterance. Only used with `durations`.
    """

    sets: np.ndarray
    durations: np.ndarray | None = None
    recording_indices: np.ndarray | None = None


@dataclass(frozen=True)
class Aggregate:
    """The statistics of each group that has rows, in ascending order of the groups' values.

    Attributes:
        codes: `[groups, groupings]` indices into each grouping's `values`.
        keys: Those values.
        totals: `[groups]`, each group's rows or seconds.
        amounts: `[groups, labels]`, the rows or seconds with each label.
        row_counts: `[groups, labels]`, the rows with each label.
        fractions: `amounts` over `totals`.
        low: The lower bounds of `fractions`.
        high: The upper bounds of `fractions`.
    """

    codes: np.ndarray
    keys: list[tuple[str, ...]]
    totals: np.ndarray
    amounts: np.ndarray
    row_counts: np.ndarray
    fractions: np.ndarray
    low: np.ndarray
    high: np.ndarray


def aggregate_labels(observations: Observations, groupings: Sequence[Grouping] = ()) -> Aggregate:
    """Compute the statistics of every combination of the groupings' values that has a row.

    Args:
        observations: At least one row.
        groupings: The groups of the same rows. Without any, all rows are one group.

    Returns:
        The statistics, with Wilson score intervals at `CONFIDENCE_LEVEL`.

    Raises:
        ValueError: If there are more than `MAX_CELL_COUNT` pairs of a group and a label.
    """
    sets = observations.sets
    row_codes = np.array([grouping.codes for grouping in groupings], int).reshape(len(groupings), len(sets)).T
    group_indices = np.zeros(len(sets), int)
    for grouping in groupings:
        group_indices = np.unique(group_indices * len(grouping.values) + grouping.codes, return_inverse=True)[1]
    codes = row_codes[np.unique(group_indices, return_index=True)[1]]
    if len(codes) * sets.shape[1] > MAX_CELL_COUNT:
        raise ValueError(
            f"The columns {format_list(grouping.column for grouping in groupings)} give {len(codes):,} groups, which "
            f"with {sets.shape[1]:,} labels is over the limit of {MAX_CELL_COUNT:,} lines. Choose a longer period, "
            "fewer --by columns, or fewer labels."
        )

    row_counts = _sum_by_index(sets, group_indices)
    if observations.durations is None:
        totals: np.ndarray = np.bincount(group_indices)
        amounts = row_counts
        fractions = amounts / totals[:, None]
        sample_sizes = totals[:, None]
    else:
        totals = np.bincount(group_indices, observations.durations)
        amounts = _sum_by_index(sets * observations.durations[:, None], group_indices)
        fractions = np.minimum(amounts / totals[:, None], 1)
        sample_sizes = _compute_effective_sample_sizes(observations, group_indices, totals, fractions)
    keys = [tuple(grouping.values[code] for grouping, code in zip(groupings, row, strict=True)) for row in codes]
    low, high = _compute_wilson_interval(fractions, sample_sizes)
    return Aggregate(codes, keys, totals, amounts, row_counts, fractions, low, high)


def _sum_by_index(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Sum the rows of `values` that have the same index. Every index from 0 to the largest must occur."""
    return pd.DataFrame(values, copy=False).groupby(indices).sum().to_numpy()


def _compute_effective_sample_sizes(
    observations: Observations, group_indices: np.ndarray, totals: np.ndarray, fractions: np.ndarray
) -> np.ndarray:
    """Return `[groups, labels]` counts of independent, equally long utterances that would give the same variance.

    This is Kish's effective sample size of the durations. The utterances of a recording are correlated, so in a group
    with several recordings it is lowered to match the cluster-robust variance.
    """
    durations = observations.durations
    recording_indices = observations.recording_indices
    assert durations is not None and recording_indices is not None
    kish_sizes = totals**2 / np.bincount(group_indices, durations**2)
    _, first_rows, cluster_indices = np.unique(
        group_indices * (recording_indices.max() + 1) + recording_indices, return_index=True, return_inverse=True
    )
    residuals = _sum_by_index((observations.sets - fractions[group_indices]) * durations[:, None], cluster_indices)
    cluster_counts = np.bincount(group_indices[first_rows])[:, None]
    variances = _sum_by_index(residuals**2, group_indices[first_rows]) / totals[:, None] ** 2
    variances = variances * cluster_counts / np.maximum(cluster_counts - 1, 1)
    bernoulli_variances = fractions * (1 - fractions)
    is_defined = (cluster_counts > 1) & (variances > 0) & (bernoulli_variances > 1e-9)
    cluster_sizes = np.divide(bernoulli_variances, variances, out=np.full_like(variances, np.inf), where=is_defined)
    return np.minimum(kish_sizes[:, None], cluster_sizes)


def _compute_wilson_interval(fractions: np.ndarray, sample_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    z_score = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)
    correction = z_score**2 / sample_sizes
    center = (fractions + correction / 2) / (1 + correction)
    half_width = np.sqrt(correction * fractions * (1 - fractions) + correction**2 / 4) / (1 + correction)
    low = np.where(fractions > 0, np.clip(center - half_width, 0, fractions), 0)
    high = np.where(fractions < 1, np.clip(center + half_width, fractions, 1), 1)
    return low, high

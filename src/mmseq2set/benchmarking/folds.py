"""The folds of cross-validation. Each row is held out once, and the predictions for all rows are scored together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.dataset import PreparedData, get_column
from ..data.duplicates import get_split_units
from ..data.splits import complete_splits
from ..evaluation.ground_truth import GroundTruth
from ..evaluation.predictions import SplitPredictions

MAX_FOLDS = 200
MIN_TRAINING_ROWS = 2  # one each for the train and the validation split


@dataclass
class Fold:
    """Some held-out rows, and the data for a model that predicts them.

    Attributes:
        fold_number: The fold's position, counted from 1.
        name: The name of the held-out group, or else the `fold_number`.
        row_indices: The held-out rows, among the cross-validated ones.
        dataset: Its test split is the held-out rows, and its train and validation splits are the other rows.
        excluded_row_count: The number of other rows that it lacks, since they duplicate a held-out row.
    """

    fold_number: int
    name: str
    row_indices: np.ndarray
    dataset: PreparedData
    excluded_row_count: int


def create_folds(dataset: PreparedData, ground_truth: GroundTruth, fold_count: int | None) -> list[Fold]:
    """Divide the rows of `ground_truth` into folds, each with whole groups. The row order does not affect the folds.

    Args:
        dataset: The dataset that has the split of `ground_truth`.
        ground_truth: The rows to cross-validate.
        fold_count: The number of folds, or `None` for one fold for each group.

    Returns:
        The folds that hold out an annotated row.

    Raises:
        ValueError: If there are too few or too many groups, or a fold has nothing to train on.
    """
    rows = dataset.split(ground_truth.split)
    duplicate_keys = np.array(dataset.compute_duplicate_keys(ground_truth.split))
    group_column = get_column(rows, "group").to_pylist() if "group" in dataset.schema.optional else [None] * len(rows)
    groups = np.array(["" if name is None else str(name) for name in group_column])
    if fold_count is None:
        indices_by_name = _assign_groups(groups, ground_truth.ids)
    else:
        units = [f"group {group}" if group else key for group, key in zip(groups, duplicate_keys, strict=True)]
        indices_by_name = _assign_units(units, ground_truth.references, fold_count)

    schema = replace(dataset.schema, has_drawn_test=False)  # or else a linear probe would train on the test split
    folds = []
    for fold_number, (name, held_out_indices) in enumerate(indices_by_name.items(), 1):
        if not ground_truth.count_annotated_rows(held_out_indices):
            continue
        training_indices = np.flatnonzero(~np.isin(duplicate_keys, duplicate_keys[held_out_indices]))
        if len(set(duplicate_keys[training_indices])) < MIN_TRAINING_ROWS:
            raise ValueError(
                f"Fold {name} leaves fewer than {MIN_TRAINING_ROWS} distinct rows to train on, since a duplicate of a "
                "held-out row is not trained on. Add rows, or an input that distinguishes them."
            )
        is_validation = _sample_validation_mask(duplicate_keys[training_indices], groups[training_indices])
        indices_by_split = {
            "train": training_indices[~is_validation],
            "validation": training_indices[is_validation],
            "test": held_out_indices,
        }
        splits = {split: rows.select(indices, keep_in_memory=True) for split, indices in indices_by_split.items()}
        fold_dataset = replace(dataset, schema=schema, splits=splits, name=f"{dataset.name} without fold {fold_number}")
        excluded_row_count = len(rows) - len(training_indices) - len(held_out_indices)
        folds.append(Fold(fold_number, name, held_out_indices, fold_dataset, excluded_row_count))
    return folds


def pool_predictions(folds: Sequence[Fold], runs: Sequence[SplitPredictions], row_count: int) -> SplitPredictions:
    """Join the predictions `runs`, one for each of `folds`, in the order of the cross-validated rows."""
    row_indices = np.concatenate([fold.row_indices for fold in folds])
    arrays = []
    for field_name in ("sets", "probabilities", "confidence"):
        values = np.concatenate([getattr(run, field_name) for run in runs])
        arrays.append(np.zeros((row_count, *values.shape[1:]), values.dtype))
        arrays[-1][row_indices] = values
    sets, probabilities, confidence = arrays
    return SplitPredictions(sets, probabilities, confidence)


def _assign_groups(groups: np.ndarray, row_ids: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the row indices of each group."""
    ungrouped_indices = np.flatnonzero(groups == "").tolist()
    if ungrouped_indices:
        raise ValueError(
            f"Leave-one-group-out needs a `group` in every row, and {len(ungrouped_indices):,} rows have none, such as "
            f"{row_ids[ungrouped_indices[0]]}. Prepare the data with the speaker or video as its group, or set `folds`."
        )
    names = np.unique(groups).tolist()
    if not 2 <= len(names) <= MAX_FOLDS:
        raise ValueError(f"Leave-one-group-out needs 2 to {MAX_FOLDS} groups; got {len(names):,}. Set `folds` instead.")
    return {name: np.flatnonzero(groups == name) for name in names}


def _assign_units(units: Sequence[str], references: np.ndarray, fold_count: int) -> dict[str, np.ndarray]:
    """Return the row indices of each fold. Each unit, the largest first, joins the smallest fold.

    Units of one size are sorted by their labels and so are dealt out in turn, which stratifies rows without a group.
    """
    indices_by_unit = defaultdict(list)
    for row_index, unit in enumerate(units):
        indices_by_unit[unit].append(row_index)
    if len(indices_by_unit) < fold_count:
        raise ValueError(
            f"`folds` is {fold_count}, but there are only {len(indices_by_unit)} groups or distinct rows, and a fold "
            "holds out whole groups."
        )
    frequency_order = np.argsort((references == 1).sum(0), kind="stable")  # the rarest label is stratified first
    positive = references[:, frequency_order] == 1
    sorted_units = sorted(
        (-len(indices), positive[indices].sum(0).tolist(), unit) for unit, indices in indices_by_unit.items()
    )
    fold_indices: list[list[int]] = [[] for _ in range(fold_count)]
    for *_, unit in sorted_units:
        min(fold_indices, key=len).extend(indices_by_unit[unit])
    return {str(fold_number): np.sort(indices) for fold_number, indices in enumerate(fold_indices, 1)}


def _sample_validation_mask(duplicate_keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Select about a tenth of the rows as `prepare` would: whole groups, unless the rows are all one group."""
    units = get_split_units(duplicate_keys.tolist(), groups.tolist())
    if len(set(units)) == 1:
        units = duplicate_keys.tolist()
    return np.array(complete_splits(["train"] * len(units), units, seed=0, notes=[])) == "validation"

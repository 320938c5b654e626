"""`EncodedDataset`: rows in a model's terms, ready to be collated into batches."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..model.padding import RowArray, pad_arrays


@dataclass(frozen=True)
class Column:
    """One modality of many rows, wherever it is stored: in memory, in the cache, or in files that are read on demand.

    Attributes:
        lengths: [rows], the number of positions of each row. 0 means absent.
        get_rows: Returns the arrays of the rows at some indices.
        input_name: For raw input, the encoder's `input_name`. None for features.
    """

    lengths: np.ndarray
    get_rows: Callable[[np.ndarray], Sequence[RowArray]]
    input_name: str | None = None

    @classmethod
    def from_arrays(cls, arrays: Sequence[RowArray], input_name: str | None = None) -> Self:
        """Wrap arrays in memory."""
        lengths = np.array([0 if array is None else len(array) for array in arrays], np.int64)
        return cls(lengths, lambda indices: [arrays[index] for index in indices.tolist()], input_name)

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Self:
        """Return the rows of `columns`, one column after the other."""
        starts = np.cumsum([0, *(len(column.lengths) for column in columns)])

        def get_rows(indices: np.ndarray) -> list[RowArray]:
            column_indices = np.searchsorted(starts, indices, "right") - 1
            rows_by_column = [
                iter(column.get_rows(indices[column_indices == column_index] - starts[column_index]))
                for column_index, column in enumerate(columns)
            ]
            return [next(rows_by_column[column_index]) for column_index in column_indices]

        input_name = next((column.input_name for column in columns if column.input_name), None)
        return cls(np.concatenate([column.lengths for column in columns]), get_rows, input_name)

    def select_rows(self, row_indices: np.ndarray) -> Self:
        """Return a view of the rows at `row_indices`, which may repeat."""
        return type(self)(
            self.lengths[row_indices], lambda indices: self.get_rows(row_indices[indices]), self.input_name
        )


@dataclass(frozen=True)
class EncodedDataset:
    """Rows in a model's label order, with those of its modalities that the data has.

    Attributes:
        ids: The name of each row in error messages.
        labels: [rows, labels] of 1, 0 or `IGNORE_INDEX`. A label that the data set lacks is `IGNORE_INDEX`.
        columns: The column of each modality, by name.
        soft_labels: Like `labels`, with the fraction of raters, if the data has them.
        window_ids: [rows], equal for the rows that share a context window, and so should share a batch.
    """

    ids: list[str]
    labels: np.ndarray
    columns: dict[str, Column]
    soft_labels: np.ndarray | None = None
    window_ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> np.ndarray:
        """[rows, labels]: what training fits."""
        return self.labels if self.soft_labels is None else self.soft_labels

    @cached_property
    def lengths(self) -> np.ndarray:
        """[rows, modalities]: the number of positions, which is 0 where a modality is absent."""
        return np.stack([column.lengths for column in self.columns.values()], 1)

    def collate(self, row_indices: np.ndarray, dropped: np.ndarray | None = None) -> dict[str, Tensor]:
        """Return the model's keyword inputs for some rows, on the host.

        Args:
            row_indices: The rows of the batch.
            dropped: [modalities] or [len(row_indices), modalities] booleans: the modalities to treat as absent.
        """
        is_present = self.lengths[row_indices] > 0
        if dropped is not None:
            is_present &= ~dropped
        inputs = {}
        for (name, column), row_mask in zip(self.columns.items(), is_present.T, strict=True):
            if not row_mask.any():
                continue
            present_rows = iter(column.get_rows(row_indices[row_mask]))
            values, mask = pad_arrays([next(present_rows) if has_value else None for has_value in row_mask.tolist()])
            inputs[f"{name}_{column.input_name}" if column.input_name else name] = torch.from_numpy(values)
            inputs[f"{name}_mask"] = torch.from_numpy(mask)
        # With no modality in any row, a mask alone tells the model the number of rows.
        return inputs or {f"{next(iter(self.columns))}_mask": torch.from_numpy(is_present[:, :1])}

    def get_modality_mask(self, names: Collection[str]) -> np.ndarray:
        """Return [modalities] booleans that are True at `names`."""
        return np.array([name in names for name in self.columns])

    def select_modalities(self, names: Collection[str]) -> Self:
        """Return the same rows with only the modalities `names`."""
        return replace(self, columns={name: column for name, column in self.columns.items() if name in names})

    def select_rows(self, row_indices: np.ndarray) -> Self:
        """Return a view of the rows at `row_indices`, which may repeat."""
        return type(self)(
            ids=[self.ids[row_index] for row_index in row_indices],
            labels=self.labels[row_indices],
            columns={name: column.select_rows(row_indices) for name, column in self.columns.items()},
            soft_labels=None if self.soft_labels is None else self.soft_labels[row_indices],
            window_ids=None if self.window_ids is None else self.window_ids[row_indices],
        )

    def replace_column(self, name: str, column: Column) -> Self:
        """Return the same rows with `column` as the modality `name`."""
        return replace(self, columns=self.columns | {name: column})

    @classmethod
    def concatenate(cls, datasets: Sequence[Self], modality_names: Collection[str]) -> Self:
        """Return the rows of several data sets. A modality that one of them lacks is absent from its rows."""
        if len(datasets) == 1:
            return datasets[0]
        columns = {
            name: Column.concatenate(
                [dataset.columns.get(name) or Column.from_arrays([None] * len(dataset)) for dataset in datasets]
            )
            for name in modality_names
        }
        window_ids = None
        if any(dataset.window_ids is not None for dataset in datasets):
            local_ids = [np.arange(len(x)) if x.window_ids is None else x.window_ids for x in datasets]
            window_ids = np.concatenate([ids * len(datasets) + index for index, ids in enumerate(local_ids)])
        return cls(
            ids=[row_id for dataset in datasets for row_id in dataset.ids],
            labels=np.concatenate([dataset.labels for dataset in datasets]),
            columns=columns,
            soft_labels=np.concatenate([dataset.targets for dataset in datasets]),
            window_ids=window_ids,
        )


def batch_by_length(lengths: np.ndarray, max_rows: int, max_positions: int) -> Iterator[np.ndarray]:
    """Yield row indices, longest first, in batches of at most `max_rows` and about `max_positions` with padding."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        row_count = int(np.clip(max_positions // max(1, lengths[order[0]]), 1, max_rows))
        yield order[:row_count]
        order = order[row_count:]


def split_by_group(group_ids: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each group, in the order of the ids."""
    order = np.argsort(group_ids, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(group_ids[order])) + 1)


def batch_by_group(
    lengths: np.ndarray, group_ids: np.ndarray, max_rows: int, max_positions: int
) -> Iterator[np.ndarray]:
    """Like `batch_by_length`, but in the order of `group_ids`. A group is split only if it exceeds a batch."""
    batch: list[int] = []
    longest = 0
    for group in split_by_group(group_ids):
        for indices in batch_by_length(lengths[group], max_rows, max_positions):
            chunk = group[indices]
            row_count = len(batch) + len(chunk)
            longest = max(longest, lengths[chunk[0]])
            if batch and (row_count > max_rows or row_count * longest > max_positions):
                yield np.array(batch)
                batch = []
                longest = lengths[chunk[0]]
            batch += chunk.tolist()
    if batch:
        yield np.array(batch)

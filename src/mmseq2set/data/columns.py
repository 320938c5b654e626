"""Reads and converts the columns of a `Dataset` in the row format, without decoding its cells in Python."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..utils.formatting import format_list
from .media_files import resolve_media_paths, store_media
from .schema import MEDIA_KINDS, OPTIONAL_COLUMNS, Modality, normalize_split_name

if TYPE_CHECKING:
    from datasets import Dataset


def get_column(rows: "Dataset", name: str) -> pa.Array:
    """Return the column `name`, in the order of any `select` or `shuffle`."""
    return rows.select_columns(name).with_format("arrow")[:][name].combine_chunks()


def flatten_lists(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the value of each element of a list column."""
    return pc.list_parent_indices(column).to_numpy(), column.flatten().to_numpy()


def get_label_names(rows: "Dataset", column: str = "labels") -> list[str] | None:
    """Return the names of a `List(ClassLabel)` column, or None if it is missing or has another type."""
    return getattr(getattr(rows.features.get(column), "feature", None), "names", None)


def find_optional_columns(rows: "Dataset") -> list[str]:
    """Return the `OPTIONAL_COLUMNS` that `rows` has, by name and type.

    Format 1 may have a modality with the name of an optional column.
    """
    from datasets import ClassLabel, Value

    is_present = {
        "unrated": get_label_names(rows, "unrated") is not None,
        "shares": isinstance(getattr(rows.features.get("shares"), "feature", None), Value),
        "group": isinstance(rows.features.get("group"), Value | ClassLabel),
        "context_window": isinstance(rows.features.get("context_window"), dict),
    }
    return [name for name in OPTIONAL_COLUMNS if is_present[name]]


def iterate_column(rows: "Dataset", modality: Modality) -> Iterator[np.ndarray | str | list[str] | None]:
    """Yield each row's value. Features are flat arrays, which avoids a Python object for each element."""
    for batch in rows.select_columns(modality.name).with_format("arrow").iter(32 if modality.kind == "video" else 256):
        column = batch[modality.name].combine_chunks()
        if modality.kind != "features":
            yield from column.to_pylist()
            continue
        column = getattr(column, "storage", column)
        for index in range(len(column)):
            yield pc.list_flatten(column.slice(index, 1), recursive=True).to_numpy(zero_copy_only=False)


def normalize_splits(splits: Mapping[str, "Dataset"]) -> dict[str, "Dataset"]:
    """Return the non-empty splits, unformatted and under their standard names."""
    normalized_splits = {}
    for name, rows in splits.items():
        split = normalize_split_name(name) or str(name)
        if split in normalized_splits:
            raise ValueError(f"The data set has several {split} splits, of {format_list(splits)}. Keep one of them.")
        if len(rows):
            normalized_splits[split] = rows.with_format(None)
    if not normalized_splits:
        raise ValueError("The data set has no rows.")
    return normalized_splits


def convert_media_columns(rows: "Dataset", modalities: Sequence[Modality], directory: Path) -> "Dataset":
    """Replace each `Audio`, `Image` or `Video` column by file paths. Embedded bytes are written to the cache."""
    from datasets import Value

    for modality in modalities:
        feature = rows.features.get(modality.name)
        if modality.kind not in MEDIA_KINDS or isinstance(getattr(feature, "feature", feature), Value | None):
            continue
        path_lists = [
            [path for item in store_media(cell, modality.kind) for path in resolve_media_paths(item, directory)]
            for cell in iterate_column(rows, modality)
        ]
        if modality.kind == "image":
            column = pa.array([paths or None for paths in path_lists], pa.list_(pa.string()))
        else:
            column = pa.array([paths[0] if paths else None for paths in path_lists], pa.string())
        rows = rows.remove_columns(modality.name).add_column(modality.name, column)
    return rows

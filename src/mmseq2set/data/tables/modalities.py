"""Builds the modalities of a data set from a table's input columns and from array files."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...utils.formatting import format_list
from ..arrays import load_arrays, to_feature_matrix
from ..context import SPEAKER, ContextRule
from ..media_files import drop_bad_media
from ..schema import Modality, ModalityKind
from ..strings import format_cell
from .columns import ColumnRoles
from .sources import TableCollection
from .table import get_template_fields
from .values import build_context, iter_values

ARRAY_FILE_SPEC = re.compile(r"(.+\.np[yz])(?::(.+))?", re.IGNORECASE)  # FILE or FILE:ARRAY


class ModalityReader(NamedTuple):
    """A modality, and a function that returns its value for every row. Features are read again, not held in memory."""

    modality: Modality
    read_values: Callable[[], Iterable[Any]]


def create_raw_readers(
    collection: TableCollection,
    columns_by_kind: Mapping[ModalityKind, list[str]],
    skip_bad_media: bool,
    notes: list[str],
) -> list[ModalityReader]:
    """Read the texts and the media paths, and validate the media files.

    Args:
        collection: The tables.
        columns_by_kind: The columns of `text`, `audio`, `image` and `video`.
        skip_bad_media: Whether a bad file counts as absent.
        notes: Receives sentences for the data set's card.

    Raises:
        ValueError: If a column is empty in every row, or a file is bad.
    """
    modalities = [Modality(kind, kind, None, columns) for kind, columns in columns_by_kind.items() if columns]
    values = {modality.name: list(_iter_all_values(collection, modality)) for modality in modalities}
    empty_columns = [column for modality in modalities if not any(values[modality.name]) for column in modality.columns]
    if empty_columns:
        raise ValueError(f"The column {format_list(empty_columns)} is empty in every row. Choose another.")
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    drop_bad_media(rows, skip_bad_media, notes, collection.notes)
    if rows and not any(any(row.values()) for row in rows):
        raise ValueError(f"No row has a file that can be read. {' '.join(collection.notes[-1:])}")

    readers = []
    for modality in modalities:
        modality.columns = [column for column in modality.columns if not _is_absolute_template(column)]
        if any(row[modality.name] for row in rows):
            readers.append(ModalityReader(modality, partial(map, itemgetter(modality.name), rows)))
    return readers


def create_context_readers(
    collection: TableCollection, roles: ColumnRoles, window: int, splits: Sequence[Hashable], *, use_speaker: bool
) -> list[ModalityReader]:
    """Return the readers of `context` and, with `use_speaker`, of `own_context` and `speaker`, where `roles` has them.

    Args:
        collection: The tables.
        roles: The columns.
        window: See `ContextRule.window`.
        splits: Only rows with equal values are neighbours.
        use_speaker: Whether to use the speaker column.

    Raises:
        ValueError: If the speaker column is empty in every row.
    """

    def create_reader(speaker_column: str) -> ModalityReader:
        conversation = ",".join(roles.conversation)
        rule = ContextRule(roles.inputs["text"], conversation, roles.order or "", window, speaker_column)
        return ModalityReader(rule.to_modality(), build_context(collection, rule, roles.conversation, splits).copy)

    readers = [create_reader("")] if roles.conversation else []
    if not (use_speaker and roles.speaker):
        return readers
    speaker_modality = Modality(SPEAKER, "context", None, [roles.speaker])
    if not any(_iter_all_values(collection, speaker_modality)):
        raise ValueError(f"The column {roles.speaker!r} is empty in every row. Choose another for --speaker.")
    if roles.conversation:
        own_context_reader = create_reader(roles.speaker)
        if any(own_context_reader.read_values()):  # it is empty if two speakers alternate and the window is 1
            readers.append(own_context_reader)
    return [*readers, ModalityReader(speaker_modality, partial(_iter_all_values, collection, speaker_modality))]


def create_column_feature_reader(collection: TableCollection, name: str, columns: list[str]) -> ModalityReader:
    """Return the reader of the features in `columns`. Raises `ValueError` if they are empty in every row."""
    modality = Modality(name, "features", None, columns)
    example = next((value for value in _iter_all_values(collection, modality) if value is not None), None)
    if example is None:
        raise ValueError(
            f"The features {name!r} are empty in every row of {format_list(columns)}. Choose other columns."
        )
    modality.size = example.shape[1]
    return ModalityReader(modality, partial(_iter_all_values, collection, modality))


def create_array_file_reader(
    collection: TableCollection, name: str, file_name: str, array_name: str | None, key_column: str | None
) -> ModalityReader:
    """Return the reader of the features in an `.npy` or `.npz` file.

    Args:
        collection: The tables.
        name: The modality's name.
        file_name: A path relative to the working directory or to the first table.
        array_name: The array in an `.npz` file. Defaults to the only matrix, or else to `name`.
        key_column: The column to join on. Defaults to the one named like an array of keys. Without keys, the array
            has a row for each row of the table.

    Raises:
        ValueError: If the array does not exist, or its rows cannot be matched to the table's.
    """
    first_table = collection.tables[0]
    path = Path(file_name) if Path(file_name).exists() else first_table.directory / file_name
    arrays = load_arrays(path)
    numeric_arrays = {key: array for key, array in arrays.items() if array.dtype.kind in "fiub"}
    key_arrays = {key: array for key, array in arrays.items() if array.ndim == 1 and array.dtype.kind in "USiu"}
    key_column = key_column or first_table.find_column(*key_arrays)
    row_keys = collection.get_texts(key_column) if key_column else []
    if not numeric_arrays.keys().isdisjoint(row_keys):  # the file has one array for each key
        size = np.atleast_1d(next(iter(numeric_arrays.values()))).shape[-1]
        return _create_array_reader(name, size, [numeric_arrays.get(key) for key in row_keys])

    matrix_names = [key for key, array in numeric_arrays.items() if array.ndim in (2, 3)]
    array_name = array_name or (matrix_names[0] if len(matrix_names) == 1 else name)
    if array_name not in matrix_names:
        raise ValueError(
            f"{path} has no array {array_name!r} of shape [rows, size] or [rows, steps, size]. It has "
            f"{format_list(arrays)}. Choose one with NAME=FILE:ARRAY, or pass --key if they are named after a column's "
            "values."
        )
    matrix = numeric_arrays[array_name]
    key_arrays = {key: array for key, array in key_arrays.items() if len(array) == len(matrix)}
    if key_column and key_arrays:
        named_arrays = {key: array for key, array in key_arrays.items() if first_table.find_column(key) == key_column}
        indices = _join_keys(row_keys, key_column, named_arrays or key_arrays, path)
        return _create_array_reader(name, matrix.shape[-1], [None if i is None else matrix[i] for i in indices])
    if any(array.dtype.kind in "US" for array in key_arrays.values()):
        raise ValueError(
            f"{path} has the keys {format_list(key_arrays)}. Name the table's column that holds them with --key."
        )
    if len(collection.tables) > 1 or len(matrix) != len(collection):
        raise ValueError(
            f"{path} has {len(matrix)} rows and no keys, so it needs one table of as many rows, not {len(collection)} "
            f"rows in {len(collection.tables)}. Save an .npz file with an array of ids beside the features, and pass "
            "--key."
        )
    return _create_array_reader(name, matrix.shape[-1], matrix)


def _create_array_reader(name: str, size: int, arrays: Iterable[np.ndarray | None]) -> ModalityReader:
    def read_values() -> Iterator[np.ndarray | None]:
        return (None if array is None else to_feature_matrix(array) for array in arrays)

    return ModalityReader(Modality(name, "features", size), read_values)


def _join_keys(row_keys: list[str], key_column: str, key_arrays: dict[str, np.ndarray], path: Path) -> list[int | None]:
    """Return the index of each row's key in the first of `key_arrays` that has one of `row_keys`."""
    for array_name, array in key_arrays.items():
        keys = [format_cell(key) for key in array.astype(str).tolist()]
        if set(keys).isdisjoint(row_keys):
            continue
        key, count = Counter(keys).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{path} has the key {key!r} twice in {array_name!r}. Keep one row for each key.")
        index_by_key = {key: index for index, key in enumerate(keys)}
        return [index_by_key.get(key) for key in row_keys]
    raise ValueError(f"No value of the column {key_column!r} is among the keys of {path}. Choose another --key.")


def _iter_all_values(collection: TableCollection, modality: Modality) -> Iterator[Any]:
    tables = collection.tables
    return chain.from_iterable(iter_values(table, modality, modality.columns, missing_ok=True) for table in tables)


def _is_absolute_template(column: str) -> bool:
    """Such a template is not recorded, since the card would show a local directory."""
    return bool(get_template_fields(column) and Path(column).expanduser().anchor)

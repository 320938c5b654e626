"""Converts cells to the values of the row format, for both preparation and prediction."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...utils.formatting import format_list
from ..arrays import load_arrays, parse_array, to_feature_matrix
from ..context import SPEAKER, ContextRule, ContextWindow, get_context_texts, get_context_windows
from ..media_files import is_existing_file, resolve_media_paths, store_media
from ..schema import Modality
from ..strings import format_cell, normalize_name, repair_punctuation
from .sources import TableCollection
from .table import Table, is_list

# The start of a list, a NumPy file's name, or several numbers.
_ARRAY_CELL = re.compile(r"\[|.*\.np[yz]$|[-+\d.e]+(\s|[,;]\s|[,;][-+\d.e]+[,;])")
_ARRAY_LITERAL = re.compile(r"\[.*|[-+\d.e,;\s]+", re.DOTALL)
_CLOCK_TIME = re.compile(r"\d+(:\d\d){1,2}([.,]\d+)?Z?")
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d?(:\d\d){1,2}([.,]\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)?)?")


def iter_values(table: Table, modality: Modality, columns: Sequence[str], *, missing_ok: bool = False) -> Iterator[Any]:
    """Yield each row's value for `modality`, or None where it is absent.

    Args:
        table: The rows.
        modality: Determines the type of the values. See `Modality`.
        columns: The columns that hold them.
        missing_ok: Whether media files may be missing.

    Raises:
        ValueError: If a cell does not hold such a value.
    """
    if modality.kind == "text":
        return _iter_texts(table, columns)
    if modality.kind == "features":
        return _iter_features(table, columns, modality.size)
    if modality.kind == "context":
        return (list(filter(None, map(format_cell, _to_list(cell)))) or None for cell in table.get_cells(columns[0]))
    return _iter_media(table, columns, modality.kind, missing_ok)


def build_context(
    collection: TableCollection, rule: ContextRule, conversation_columns: Sequence[str], splits: Sequence[Hashable]
) -> list[list[str] | None]:
    """Return, for each row, the texts that `rule` selects among the rows of the same conversation and split.

    Raises:
        ValueError: If the order column does not hold numbers, clock times or ISO 8601 dates.
    """
    texts = [text for table in collection.tables for text in _iter_texts(table, rule.text_columns)]
    speakers = list(map(normalize_name, collection.get_texts(rule.speaker_column))) if rule.speaker_column else None
    contexts: list[list[str] | None] = [None] * len(collection)
    for row_indices in _find_conversations(collection, rule, conversation_columns, splits):
        conversation_texts = [texts[index] for index in row_indices]
        conversation_speakers = [speakers[index] for index in row_indices] if speakers else None
        conversation_contexts = get_context_texts(conversation_texts, rule.window, conversation_speakers)
        for row_index, context in zip(row_indices, conversation_contexts, strict=True):
            contexts[row_index] = context
    return contexts


def build_context_windows(
    collection: TableCollection, rule: ContextRule, conversation_columns: Sequence[str], splits: Sequence[Hashable]
) -> list[ContextWindow | None]:
    """Like `build_context`, but return each row's `context_window`. `rule.speaker_column` only names the speakers."""
    texts = [text for table in collection.tables for text in _iter_texts(table, rule.text_columns)]
    speakers: list[str | None] = [None] * len(collection)
    if rule.speaker_column:
        modality = Modality(SPEAKER, "context")
        cells = (cell for table in collection.tables for cell in iter_values(table, modality, [rule.speaker_column]))
        speakers = [cell[0] if cell else None for cell in cells]
    windows: dict[int, ContextWindow | None] = {}
    for row_indices in _find_conversations(collection, rule, conversation_columns, splits):
        conversation_texts = [texts[index] for index in row_indices]
        conversation_speakers = [speakers[index] for index in row_indices]
        conversation_windows = get_context_windows(conversation_texts, rule.window, conversation_speakers)
        windows.update(zip(row_indices, conversation_windows, strict=True))
    return [windows.get(row_index) for row_index in range(len(collection))]


def _find_conversations(
    collection: TableCollection, rule: ContextRule, conversation_columns: Sequence[str], splits: Sequence[Hashable]
) -> list[list[int]]:
    """Return the row indices of each conversation, in the order of its turns."""
    conversations = defaultdict(list)
    for row_index, (name, split) in enumerate(zip(collection.join_columns(conversation_columns), splits, strict=True)):
        if name:
            conversations[normalize_name(name), split].append(row_index)
    sort_keys = _read_sort_keys(collection, rule.order_column) if rule.order_column else range(len(collection))
    return [sorted(row_indices, key=sort_keys.__getitem__) for row_indices in conversations.values()]


def _read_sort_keys(collection: TableCollection, column: str) -> Sequence[float | pd.Timestamp]:
    texts = collection.get_texts(column)
    if "" in texts:
        raise collection.make_error(texts.index(""), column, "gives no position in the conversation. Fill it in")
    if _ISO_TIMESTAMP.fullmatch(texts[0]):
        return _parse_timestamps(collection, column, texts)
    if _CLOCK_TIME.fullmatch(texts[0]):
        return _parse_clock_times(collection, column, texts)
    if re.search(r"\d[-/:]\d|\d\.\d+\.\d", texts[0]):
        raise collection.make_error(0, column, "is not an ISO 8601 date. Write dates like 2025-03-21 16:00:00")
    values = collection.get_numbers(column)
    if np.isnan(values).any():
        row_index = int(np.isnan(values).argmax())
        raise collection.make_error(row_index, column, "gives no position in the conversation. Fill it in")
    return values.tolist()


def _parse_timestamps(collection: TableCollection, column: str, texts: list[str]) -> list[pd.Timestamp]:
    """Timestamps with different UTC offsets compare by their instant."""
    timestamps: list[pd.Timestamp] = []
    for row_index, text in enumerate(texts):
        timestamp = pd.NaT
        if _ISO_TIMESTAMP.fullmatch(text):
            with suppress(ValueError):
                timestamp = pd.Timestamp(text.replace(",", "."))
        if timestamp is pd.NaT:
            raise collection.make_error(row_index, column, "is not an ISO 8601 date, as the first row's is. Correct it")
        if timestamps and (timestamp.tzinfo is None) != (timestamps[0].tzinfo is None):
            message = (
                f"cannot be compared with {texts[0]!r}, since only one has a time zone. Give all rows one, or none"
            )
            raise collection.make_error(row_index, column, message)
        timestamps.append(timestamp)
    return timestamps


def _parse_clock_times(collection: TableCollection, column: str, texts: list[str]) -> list[float]:
    """Return seconds. A time with two fields may be H:MM or M:SS, which is an error only if the orders differ."""
    fields = []
    for row_index, text in enumerate(texts):
        if not _CLOCK_TIME.fullmatch(text):
            raise collection.make_error(row_index, column, "is not a clock time, as the first row's is. Correct it")
        fields.append([float(part) for part in text.removesuffix("Z").replace(",", ".").split(":")])
    seconds = np.array([np.polyval(parts, 60) for parts in fields])
    has_two_fields = np.array([len(parts) == 2 for parts in fields])
    alternative_seconds = np.where(has_two_fields, 60 * seconds, seconds)
    if (seconds.argsort(stable=True) != alternative_seconds.argsort(stable=True)).any():
        message = "may be hours and minutes, or minutes and seconds. Write every time as H:MM:SS"
        raise collection.make_error(int(has_two_fields.argmax()), column, message)
    return seconds.tolist()


def _iter_texts(table: Table, columns: Sequence[str]) -> Iterator[str | None]:
    """The texts of several columns are joined by line breaks."""
    for column in columns:
        for row_index, cell in enumerate(table.get_cells(column)):
            if is_list(cell):
                raise table.make_error(row_index, column, "is a list, not a text. Pass arrays as features, or join it")
    rows = zip(*map(table.get_texts, columns), strict=True)
    return (repair_punctuation("\n".join(filter(None, texts))) or None for texts in rows)


def _to_list(cell: Any) -> list[object]:
    return list(cell) if is_list(cell) else [cell]


def _iter_media(table: Table, columns: Sequence[str], kind: str, missing_ok: bool) -> Iterator[str | list[str] | None]:
    allow_multiple = kind == "image"
    rate_column = table.find_column("sampling_rate", "sample_rate")
    sampling_rates = table.get_cells(rate_column) if rate_column else [None] * len(table)
    for row_index, cells in enumerate(zip(*map(table.get_cells, columns), strict=True)):
        paths = []
        for column, cell in zip(columns, cells, strict=True):
            try:
                items = store_media(cell, kind, sampling_rates[row_index])
            except ValueError as error:
                raise table.make_error(row_index, column, f"cannot be read: {str(error).rstrip('.')}") from None
            paths += _resolve_cell_paths(table, row_index, column, items, allow_multiple, missing_ok)
        if len(paths) > 1 and not allow_multiple:
            raise table.make_error(
                row_index, columns[0], "names several files, and only images may be several. Keep one"
            )
        if not paths:
            yield None
        else:
            yield paths if allow_multiple else paths[0]


def _resolve_cell_paths(
    table: Table, row_index: int, column: str, cell: object, allow_multiple: bool, missing_ok: bool
) -> list[str]:
    paths = []
    for item in _to_list(cell):
        paths += resolve_media_paths(item, table.directory, allow_multiple=allow_multiple)
    if not missing_ok and not all(map(is_existing_file, paths)):
        message = f"is not a file (paths are relative to {table.directory.absolute()}). Correct or clear it"
        raise table.make_error(row_index, column, message)
    return paths


def _iter_features(table: Table, columns: Sequence[str], size: int | None) -> Iterator[np.ndarray | None]:
    """Read one column of arrays, or several numeric columns as one vector."""
    cells = table.get_cells(columns[0]) if len(columns) == 1 else []
    if any(is_list(cell) or _ARRAY_CELL.match(format_cell(cell)) for cell in cells):
        for row_index, cell in enumerate(cells):
            features = _read_array_cell(table, row_index, columns[0], cell)
            if features is not None and size not in (None, features.shape[1]):
                message = f"has {features.shape[1]} numbers a step, not {size}. Correct it"
                raise table.make_error(row_index, columns[0], message)
            yield features
        return
    is_empty_column = cells and not any(map(format_cell, cells))
    if size not in (None, len(columns)) and not is_empty_column:
        raise ValueError(f"{table.source} has {len(columns)} numbers a row in {format_list(columns)}, not {size}.")
    yield from map(to_feature_matrix, table.get_matrix(columns))


def _read_array_cell(table: Table, row_index: int, column: str, cell: Any) -> np.ndarray | None:
    """Return the array in a cell that holds a list, an array literal or the path of a NumPy file."""
    if not is_list(cell) and not _ARRAY_LITERAL.fullmatch(format_cell(cell)):
        paths = _resolve_cell_paths(table, row_index, column, cell, allow_multiple=False, missing_ok=False)
        if not paths:
            return None
        arrays = [array for path in paths for array in load_arrays(Path(path)).values()]
        if len(arrays) != 1:
            raise table.make_error(row_index, column, f"holds {len(arrays)} arrays. Keep one in it")
        cell = arrays[0]
    try:
        return to_feature_matrix(cell if is_list(cell) else parse_array(format_cell(cell)))
    except (ValueError, TypeError, RecursionError):
        raise table.make_error(row_index, column, "is not a vector or a [steps, size] array. Correct it") from None

"""The row format of the pipeline, and the conversion of Python values to rows.

A row is a dict with an `id` and a value for each present modality. This module imports no table library, so that
predicting a text loads none. Files, tables and data sets are read in `inputs.py`.
"""

import difflib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date
from numbers import Real
from typing import Any

import numpy as np

from ..data.context import CONTEXT, CONTEXT_WINDOW, CONVERSATION_MODALITIES, OWN_CONTEXT, SPEAKER
from ..data.files import MEDIA_KIND_BY_SUFFIX, READABLE_SUFFIXES
from ..data.media_files import is_existing_file
from ..data.schema import MEDIA_KINDS, OPTIONAL_COLUMNS
from ..data.strings import format_cell, is_null
from ..media.files import split_fragment
from ..media.subtitles import SUBTITLE_SUFFIXES
from ..media.values import (
    convert_media_value,
    detect_file_kind,
    detect_media_kind,
    get_file_content,
    infer_array_kind,
    is_array,
    is_media_mapping,
)
from ..model.configuration_mms2s import MMS2SConfig
from ..model.errors import RowError
from ..model.processing_mms2s import get_column_aliases, repair_texts

Row = dict[str, Any]
Prediction = dict[str, Any]

LABEL_KEYS = ("labels", "label")
RECORDING_KEYS = ("audio", "video")  # The inputs that can have an audio track, in order of precedence.

# Metadata keys of a row. They are not identifiers, so they cannot collide with a modality name.
TRANSCRIPT_KEY = "(transcript)"
NOTES_KEY = "(notes)"
SKIPPED_KEY = "(skipped)"
COLUMNS_KEY = "(columns)"
OUT_OF_FOLD_KEY = "(out_of_fold)"
IN_SAMPLE_KEY = "(in_sample)"
PREPARED_KEY = "(prepared)"

NO_INPUT_NOTE = "The row has no input, so it has no labels."
PRIOR_NOTE = "The row has no input, so it gets the prior, as in `evaluate`."

# A window's memory is estimated in units of one short text.
MAX_WINDOW_COST = 2048
MEDIA_FILE_COST = 64
CHARACTERS_PER_COST_UNIT = 400
ARRAY_ELEMENTS_PER_COST_UNIT = 16_384


def get_input_kinds(config: MMS2SConfig) -> dict[str, str]:
    """Return the kind of each accepted input by name: the modalities, then the files that can substitute."""
    input_kinds: dict[str, str] = {modality.name: modality.kind for modality in config.modalities}
    if config.has_raw_modality("text"):
        input_kinds.setdefault("audio", "audio")
    if config.has_raw_modality("text") or config.has_raw_modality("audio"):
        input_kinds.setdefault("video", "video")
        input_kinds.setdefault("transcript", "transcript")
    return input_kinds


def get_media_kind(path: object) -> str | None:
    """Return "audio", "image", "video" or "transcript" according to the suffix of `path`, or None for any other."""
    file_name, _ = split_fragment(str(path))
    suffix = os.path.splitext(file_name)[1].lower()  # noqa: PTH122
    return "transcript" if suffix in SUBTITLE_SUFFIXES else MEDIA_KIND_BY_SUFFIX.get(suffix)


def is_recording(value: object) -> bool:
    """Return whether `value` is a path or a `media.recordings.Waveform`."""
    return isinstance(value, str | os.PathLike) or hasattr(value, "sampling_rate")


def is_single_input(inputs: Any) -> bool:
    """Return whether `inputs` is one row rather than a source of rows."""
    if isinstance(inputs, os.PathLike):
        return get_media_kind(inputs) is not None
    if is_datasets_object(inputs, "DatasetDict", "IterableDatasetDict"):
        return False
    if _is_loaded_instance(inputs, "mmseq2set.data.dataset", "PreparedData"):
        return False
    if is_array(inputs):
        return inputs.ndim == 1 or infer_array_kind(inputs) is not None
    if detect_media_kind(inputs):
        return True
    is_iterable = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")  # such as transformers' `KeyDataset`
    return isinstance(inputs, str | bytes | Mapping) or not is_iterable


def convert_series_row(value: Any, config: MMS2SConfig) -> Any:
    """Return a data frame's row, which is a `Series` whose index names an input, as a dict. Other values pass."""
    if not _is_loaded_instance(value, "pandas", "Series"):
        return value
    names = [*get_input_kinds(config), *get_column_aliases(config.modalities)]
    return value.to_dict() if value.index.isin(names).any() else value


def is_datasets_object(value: object, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of these classes of the `datasets` library."""
    return _is_loaded_instance(value, "datasets", *class_names)


def _is_loaded_instance(value: object, module_name: str, *class_names: str) -> bool:
    """`isinstance` without an import: a module that is not loaded has no instances."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in class_names))


def build_rows(inputs: Iterable[object], config: MMS2SConfig, sampling_rate: int | None = None) -> Iterator[Row]:
    """Convert Python values to rows.

    Args:
        inputs: For each row, a mapping by input name with an optional `id`, or a bare text, path or array, or any
            form of `media.values`.
        config: The configuration of the model that reads the rows.
        sampling_rate: The rate of an audio array whose row has no `sampling_rate`.

    Returns:
        An iterator of rows. A row's default `id` is its index.

    Raises:
        RowError: During iteration, if a value is ambiguous or the model has no such input.
    """
    input_kinds = get_input_kinds(config)
    aliases = get_column_aliases(config.modalities)
    for row_index, item in enumerate(inputs):
        item = convert_series_row(item, config)
        values: Any = item
        if not isinstance(item, Mapping) or (is_media_mapping(item) and input_kinds.keys().isdisjoint(item)):
            values = _wrap_bare_value(item, row_index, input_kinds)
        elif config.has_context_windows:  # A window names its speakers, so the model has no use for `own_context`.
            context = values.get(CONTEXT) if is_null(values.get(CONTEXT_WINDOW)) else values[CONTEXT_WINDOW]
            values = {**values, CONTEXT: context, OWN_CONTEXT: None}
        values = {"sampling_rate": sampling_rate} | _select_inputs(values, row_index, input_kinds, aliases)
        yield add_audio_from_video(_build_row(values, row_index, input_kinds), input_kinds)


def _select_inputs(
    values: Mapping[str, Any], row_index: int, input_kinds: dict[str, str], aliases: dict[str, str]
) -> dict[str, object]:
    """Return `values` without the metadata that a row of a data set has, such as its labels or its speaker's age.

    In a row without labels, an unknown key that resembles an input or holds media is an error, since it would be lost.
    """
    has_labels = not values.keys().isdisjoint(LABEL_KEYS)
    selected = {}
    unknown_names = []
    for name, value in values.items():
        # A column `transcript` or `video` often holds a text or an id, and not a file.
        is_text = input_kinds.get(name) in ("transcript", "video") and isinstance(value, str)
        is_text = is_text and (has_labels or name in aliases) and not (get_media_kind(value) or is_existing_file(value))
        if (name in input_kinds and not is_text) or name in ("id", "sampling_rate"):
            selected[name] = value
        elif name in aliases and aliases[name] not in values.keys() - {name}:
            selected[aliases[name]] = value
        elif not (is_null(value) or name in (*LABEL_KEYS, *OPTIONAL_COLUMNS)):
            unknown_names.append(name)
    for name in unknown_names:
        value = values[name]
        is_input = (
            name in ("text", *MEDIA_KINDS, *CONVERSATION_MODALITIES)
            or difflib.get_close_matches(str(name).lower(), input_kinds, 1, 0.75)
            or not isinstance(value, str | Real | date)
            or get_media_kind(value)
        )
        if input_kinds.keys().isdisjoint(selected) or (is_input and not has_labels):
            row_id = str(row_index if values.get("id") is None else values["id"])
            raise RowError(row_id, f"this model takes {', '.join(input_kinds)}, but not {name!r}. Remove that key.")
    return selected


def _build_row(values: Mapping[str, Any], row_index: int, input_kinds: dict[str, str]) -> Row:
    row_id = str(row_index if values.get("id") is None else values["id"])
    row: Row = {"id": row_id}
    for name, value in values.items():
        kind = input_kinds.get(name)
        if kind is None or is_null(value):
            continue
        if kind in MEDIA_KINDS:
            try:
                row[name] = convert_media_value(value, kind, values.get("sampling_rate"))
            except ValueError as error:
                raise RowError(row_id, str(error)) from error
        elif kind == "context" and name == SPEAKER and isinstance(value, Real):
            row[name] = format_cell(value)
        elif kind in ("text", "context"):
            row[name] = repair_texts(value)
        else:
            row[name] = value
    return row


def _wrap_bare_value(value: object, row_index: int, input_kinds: dict[str, str]) -> dict[str, object]:
    """Return a row for a value without a name. The kind of a file's bytes follows from their content."""
    try:
        if get_file_content(value) or (is_media_mapping(value) and not detect_media_kind(value)):
            value = convert_media_value(value, "audio")
            name = detect_file_kind(str(value))
        else:
            name = _infer_input_name(value, row_index, input_kinds)
    except RowError:
        raise
    except ValueError as error:
        raise RowError(row_index, str(error)) from error
    if name == "video" and name not in input_kinds and "audio" in input_kinds:
        name = "audio"
    return {name: value}


def _infer_input_name(value: Any, row_index: int, input_kinds: dict[str, str]) -> str:
    """Return the name of the input that a bare `value` belongs to."""
    media_kind = get_media_kind(value) if isinstance(value, str | os.PathLike) else None
    if media_kind and isinstance(value, os.PathLike):
        return media_kind
    detected_kind = detect_media_kind(value)
    if is_array(value) and "features" not in input_kinds.values():
        detected_kind = infer_array_kind(value) or ("image" if value.ndim == 3 else "audio")
    if detected_kind:
        return detected_kind
    text_name = next((name for name, kind in input_kinds.items() if kind == "text"), None)
    if text_name:
        is_file_name = isinstance(value, str) and (media_kind or value.lower().endswith(READABLE_SUFFIXES))
        if is_file_name and os.path.isfile(str(value)):  # noqa: PTH113
            raise RowError(
                row_index, f"{value!r} names a file. Pass Path(...) to read it, or {{'text': ...}} for a text."
            )
        return text_name
    if media_kind and media_kind in input_kinds:
        return media_kind
    if len(input_kinds) > 1:
        raise RowError(
            row_index, f"the value's modality is ambiguous. Pass a dict with any of: {', '.join(input_kinds)}."
        )
    return next(iter(input_kinds))


def add_audio_from_video(row: Row, input_kinds: dict[str, str]) -> Row:
    """Set the `audio` of a row that has none to its `video`, in place, and return the row."""
    accepts_both = all(input_kinds.get(name) == name for name in RECORDING_KEYS)
    if accepts_both and row.get("audio") is None:
        row["audio"] = row.get("video")
    return row


def list_media_values(row: Row, name: str) -> list[object]:
    """Return the files of the media input `name`. An image input can have several."""
    value = row.get(name)
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if item is not None]


def drop_bad_files(row: Row, config: MMS2SConfig, find_error: Callable[[str, object], str | None]) -> Row:
    """Remove the media files of a row that fail a check, and keep its other files.

    Args:
        row: The row, which is not modified.
        config: The model's configuration.
        find_error: Returns the error message for `(input_name, file)`, or None if the file is good.

    Returns:
        `row` itself if no file is bad, and otherwise a copy with the error messages under `SKIPPED_KEY`.
    """
    for name, kind in get_input_kinds(config).items():
        if kind not in (*MEDIA_KINDS, "transcript"):
            continue
        for value in list_media_values(row, name):
            error_message = find_error(name, value)
            if error_message:
                remaining_values = [item for item in list_media_values(row, name) if item is not value]
                error_messages = dict.fromkeys([*row.get(SKIPPED_KEY, []), error_message])
                row = row | {name: remaining_values or None, SKIPPED_KEY: list(error_messages)}
    return row


def drop_unreadable_files(rows: list[Row], config: MMS2SConfig) -> list[Row]:
    """Apply `drop_bad_files` with the fast check of `media.validation`, which scans files in parallel."""
    from ..media.validation import find_media_errors

    error_messages: dict[tuple[str, str], str] = {}
    for name, kind in get_input_kinds(config).items():
        if kind in MEDIA_KINDS:
            values = (value for row in rows for value in list_media_values(row, name))
            paths = [str(value) for value in values if isinstance(value, str | os.PathLike) and value]
            error_messages |= {(name, path): message for path, message in find_media_errors(paths, kind).items()}
    return [drop_bad_files(row, config, lambda name, value: error_messages.get((name, str(value)))) for row in rows]


def split_into_windows(rows: Iterable[Row], max_rows: int, process_count: int = 1) -> Iterator[list[Row]]:
    """Group a stream of rows into lists of bounded memory.

    Args:
        rows: The rows, which may be endless.
        max_rows: The maximum number of rows for each process.
        process_count: The number of processes that share a window.

    Returns:
        An iterator of windows. If reading a row fails, the preceding rows are yielded before the error is raised.
    """
    window: list[Row] = []
    window_cost = 0.0
    try:
        for row in rows:
            window.append(row)
            window_cost += 1 + sum(_estimate_cost(name, value) for name, value in row.items())
            if len(window) >= max_rows * process_count or window_cost >= MAX_WINDOW_COST * process_count:
                yield window
                window = []
                window_cost = 0.0
    except (ValueError, OSError):
        if window:
            yield window
        raise
    if window:
        yield window


def _estimate_cost(name: str, value: object) -> float:
    if isinstance(value, np.ndarray):
        return value.size / ARRAY_ELEMENTS_PER_COST_UNIT
    if value is None or name == "id" or name.startswith("(") or name in CONVERSATION_MODALITIES:
        return 0
    if name == "text" and isinstance(value, str):
        return len(value) / CHARACTERS_PER_COST_UNIT
    return MEDIA_FILE_COST

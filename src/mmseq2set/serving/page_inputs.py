"""Converts the web page's form to an input of the pipeline, and previews an uploaded table.

The server reads only the files that were uploaded, so a table's cells may not refer to any other.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from openpyxl import load_workbook

from ..data.files import MEDIA_KIND_BY_SUFFIX, READABLE_SUFFIXES
from ..data.schema import Modality
from ..data.tables.columns import ColumnSelector
from ..data.tables.inputs import iter_input_tables
from ..data.tables.reading import ReadOptions
from ..data.tables.table import Table
from ..inference.inputs import find_input_files
from ..inference.pipeline import LabelSetPipeline
from ..inference.rows import RECORDING_KEYS, Row, get_input_kinds, get_media_kind, list_media_values
from ..media.files import split_fragment
from ..media.recordings import has_video_track
from ..media.subtitles import SUBTITLE_SUFFIXES
from ..model.configuration_mms2s import MMS2SConfig
from .forms import FILES_FIELD, Form
from .schemas import FILE_KINDS, RowSchema

RECORDING_FIELD = "recording"  # one audio or video file of a single row
PREVIEW_ROWS = 3
MAX_PREVIEW_CHARACTERS = 200
ARRAY_FILE_PATTERN = re.compile(r"\.np[yz]\b", re.IGNORECASE)


class RowDescription(NamedTuple):
    """The parts of a row that the page displays beside its prediction."""

    text: str | None
    recording_path: str | None


@dataclass
class PageInput:
    """What one request of the page predicts.

    Attributes:
        source: The input of the pipeline.
        rows: A description of each row.
        has_table: Whether the rows come from a table.
        options: The pipeline options that depend on the input.
    """

    source: Any
    rows: list[RowDescription]
    has_table: bool = False
    options: dict[str, Any] = field(default_factory=dict)


def get_file_kinds(config: MMS2SConfig) -> dict[str, str]:
    """Return `table` or a media kind for each suffix that the model accepts in `FILES_FIELD`."""
    input_kinds = get_input_kinds(config)
    media_kinds = {suffix: get_media_kind(f"file{suffix}") for suffix in (*MEDIA_KIND_BY_SUFFIX, *SUBTITLE_SUFFIXES)}
    accepted_kinds = {suffix: kind for suffix, kind in media_kinds.items() if kind and kind in input_kinds}
    return dict.fromkeys(READABLE_SUFFIXES, "table") | accepted_kinds


def parse_row(form: Form, row_schema: RowSchema) -> PageInput | None:
    """Return the one row of a form, or None if the form has only files in `FILES_FIELD`.

    Raises:
        ValueError: If a field is invalid.
    """
    if not form.texts and {upload.field for upload in form.uploads} == {FILES_FIELD}:
        return None
    row = row_schema.parse_form(_normalize_form(form))
    return PageInput([row], [_describe_row(row)])


def read_files(
    paths: list[Path], classify: LabelSetPipeline, options: dict[str, Any], check_preemption: Callable[[], None]
) -> PageInput:
    """Return the input that `mmseq2set predict` makes of these files.

    Args:
        paths: The uploads. A media file that a table names belongs to that table's row.
        classify: The pipeline, whose readers open the files.
        options: The request's pipeline options.
        check_preemption: Called for each row that is read.

    Raises:
        ValueError: If a file is invalid, or a table refers to a file that was not uploaded.
    """
    config = classify.model.config
    file_kinds = [_get_file_kind(path, config) for path in paths]
    table_paths = [path for path, kind in zip(paths, file_kinds, strict=True) if kind == "table"]
    for table_path in table_paths:
        _check_array_references(table_path, config, options)

    def read_rows(source: object) -> Iterator[Row]:
        # With `skip_bad_media`, no error reveals whether a path exists.
        rows, _ = classify.read_rows(source, classify.resolve_options(**options, skip_bad_media=True))
        for row in rows:
            check_preemption()
            yield row

    input_paths = paths
    if table_paths and table_paths != paths:
        table_rows = chain.from_iterable(map(read_rows, table_paths))
        referenced_paths = {path for row in table_rows for path in _list_media_paths(row, config)}
        input_paths = [path for path in paths if path not in referenced_paths]
    source = input_paths[0] if len(input_paths) == 1 and table_paths else find_input_files(input_paths, config)
    descriptions = []
    for row in read_rows(source):
        for path in _list_media_paths(row, config):
            if path not in paths:
                raise _create_reference_error(path.name)
        descriptions.append(_describe_row(row))
    # One damaged file must not discard the predictions of the others.
    return PageInput(source, descriptions, bool(table_paths), {"skip_bad_media": len(descriptions) > 1})


def preview_table(path: Path, config: MMS2SConfig, options: dict[str, Any]) -> dict[str, object]:
    """Return a table's columns, first rows and default text column, or `error`, and in both cases its sheets."""
    preview: dict[str, object] = {"sheets": _get_sheet_names(path)}
    try:
        table = next(_iterate_tables(path, config, options))
    except ValueError as error:
        return preview | {"error": str(error)}
    columns = [
        {"name": name, "cells": [text[:MAX_PREVIEW_CHARACTERS] for text in table.get_texts(name)[:PREVIEW_ROWS]]}
        for name in table.columns
    ]
    return preview | {"columns": columns, "textColumn": _select_text_column(table, config)}


def _describe_row(row: Row) -> RowDescription:
    recording_path = next((str(row[name]) for name in RECORDING_KEYS if row.get(name)), None)
    return RowDescription(row.get("text"), recording_path)


def _normalize_form(form: Form) -> Form:
    """Undo the browser's conversion of line breaks to CRLF, and move `RECORDING_FIELD` to `video` or `audio`."""
    texts = {name: [text.replace("\r\n", "\n") for text in values] for name, values in form.texts.items()}
    uploads = [
        upload._replace(field="video" if has_video_track(upload.path) else "audio")
        if upload.field == RECORDING_FIELD
        else upload
        for upload in form.uploads
    ]
    return Form(texts, uploads)


def _get_file_kind(path: Path, config: MMS2SConfig) -> str:
    file_kinds = get_file_kinds(config)
    if path.suffix.lower() in file_kinds:
        return file_kinds[path.suffix.lower()]
    media_kind = get_media_kind(path)
    if media_kind:
        raise ValueError(f"This model reads no {media_kind} files, such as {path}. Remove that file.")
    remedy = "Save a spreadsheet as .xlsx or .csv"
    if not set(RECORDING_KEYS).isdisjoint(file_kinds.values()):
        remedy += ", and a recording as .wav, .mp3 or .mp4"
    raise ValueError(f"The format of {path} is not supported. {remedy}.")


def _iterate_tables(path: Path, config: MMS2SConfig, options: dict[str, Any]) -> Iterator[Table]:
    modalities = [
        Modality(modality.name, "text", None, list(modality.columns or []))
        for modality in config.modalities
        if modality.kind == "text"
    ]
    read_options = ReadOptions(
        encoding=options.get("encoding"), header_rows=options.get("header_rows"), sheet=options.get("sheet")
    )
    return iter_input_tables(path, modalities, read_options, text_column=options.get("text_column"))


def _list_media_paths(row: Row, config: MMS2SConfig) -> list[Path]:
    names = [name for name, kind in get_input_kinds(config).items() if kind in FILE_KINDS]
    return [Path(split_fragment(str(value))[0]) for name in names for value in list_media_values(row, name)]


def _check_array_references(table_path: Path, config: MMS2SConfig, options: dict[str, Any]) -> None:
    """Reject a table that names NumPy files, which the table reader would open."""
    if all(modality.kind != "features" for modality in config.modalities):
        return
    for table in _iterate_tables(table_path, config, options):
        if any(isinstance(cell, str) and ARRAY_FILE_PATTERN.search(cell) for cell in table.frame.to_numpy().flat):
            raise _create_reference_error("a NumPy file")


def _create_reference_error(file_description: str) -> ValueError:
    return ValueError(
        f"The table refers to {file_description}, but the page reads only the files that you choose, by their "
        "bare names. Use `mmseq2set predict` for a table of paths."
    )


def _get_sheet_names(path: Path) -> list[str]:
    if path.suffix.lower() != ".xlsx":
        return []
    try:
        with closing(load_workbook(path, read_only=True)) as workbook:
            return [sheet.title for sheet in workbook.worksheets]
    except (BadZipFile, KeyError, OSError, SyntaxError, ValueError):  # the table reader reports the cause
        return []


def _select_text_column(table: Table, config: MMS2SConfig) -> str | None:
    """Return the default of `text_column`, or None unless the model has exactly one text modality.

    It names the columns that the model was trained on, or else the candidate with the most text. An empty string stands
    for a table without a candidate.
    """
    text_modalities = [modality for modality in config.modalities if modality.kind == "text"]
    if len(text_modalities) != 1:
        return None
    names = text_modalities[0].columns or []
    recorded_columns = [table.find_column(name) for name in names if not name.isdecimal()]
    if recorded_columns and all(recorded_columns):
        return ",".join(map(str, recorded_columns))
    candidates = ColumnSelector(table).find_text_columns()
    return max(candidates, key=lambda name: sum(map(len, table.get_texts(name))), default="")

"""Reads a model's inputs from a table, which needs no labels."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any

from ...utils.formatting import format_list
from ..context import CONTEXT, CONTEXT_WINDOW, SPEAKER, ContextRule
from ..schema import MEDIA_KINDS, Modality
from .columns import TEXT_COLUMNS, ColumnSelector, find_id_column, find_split_columns, split_names
from .header import count_name_matches
from .reading import DEFAULT_READ_OPTIONS, ReadOptions, Source, read_chunks, read_lines
from .sources import TableCollection, read_source_splits
from .table import Table, get_template_fields
from .values import build_context, build_context_windows, iter_values

logger = logging.getLogger(__name__)


def read_inputs(
    source: Source,
    modalities: Sequence[Modality],
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    *,
    text_column: str | None = None,
    missing_ok: bool = False,
    context_windows: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield `{"id": ..., modality name: value or None, ...}` for each row of a table, in order.

    A modality's columns are those that it was prepared from, or else the one with its name. Rows without an `id` are
    numbered from 0. The table is read in chunks, except for the columns that context is rebuilt from.

    Args:
        source: A table. A `.txt` file has one text a line.
        modalities: The model's modalities.
        options: How to read a file.
        text_column: The name or position of the column of texts, if it is not to be inferred.
        missing_ok: Whether media files may be missing.
        context_windows: Whether the value of `context` is a `ContextWindow`, where the table has or determines one.

    Raises:
        ValueError: If a file has no rows, no column for any modality, or only some of a modality's columns.
    """
    tables = iter_input_tables(source, modalities, options, text_column=text_column)
    first_table = next(tables)
    if not len(first_table):
        if isinstance(source, str | Path):
            raise ValueError(f"{source} has no rows. Pass a file with at least one.")
        return
    for note in first_table.notes:
        logger.warning("%s", note)

    resolved_modalities = _resolve_text_columns(first_table, modalities, text_column)
    columns = _find_columns(first_table, resolved_modalities)
    _check_columns(first_table, resolved_modalities, columns)
    contexts = {}
    for modality in resolved_modalities:
        if _is_neighbour_context(modality) and modality.columns and modality.name not in columns:
            context_tables = iter_input_tables(source, modalities, options, text_column=text_column)
            context = _rebuild_context(context_tables, modality, resolved_modalities, context_windows)
            if context:
                contexts[modality.name] = iter(context)
    names = [modality.name for modality in modalities]
    absent_names = [name for name in names if name not in columns and name not in contexts]
    has_texts = any(modality.kind == "text" and modality.name in columns for modality in modalities)
    lacks_only_recordings = has_texts and {"audio", "video"}.issuperset(
        modality.kind for modality in modalities if modality.name in absent_names
    )
    if absent_names and not lacks_only_recordings:
        logger.warning(
            "%s has no column for %s, so it is absent in every row.", first_table.source, format_list(absent_names)
        )

    id_column = find_id_column(first_table, set(first_table.columns).difference(*columns.values()))
    row_indices = count()
    for table in chain([first_table], tables):
        columns = _find_columns(table, resolved_modalities)  # the keys of JSON records may change along the file
        values: list[Iterable[Any]] = [
            iter_values(table, modality, columns[modality.name], missing_ok=missing_ok)
            if modality.name in columns
            else contexts.get(modality.name, repeat(None))
            for modality in resolved_modalities
        ]
        if context_windows and CONTEXT in names and table.find_column(CONTEXT_WINDOW):
            cells = zip(table.get_cells(CONTEXT_WINDOW), values[names.index(CONTEXT)], strict=False)
            values[names.index(CONTEXT)] = [cell if isinstance(cell, dict) else texts for cell, texts in cells]
        ids = table.get_texts(id_column) if id_column and table.find_column(id_column) else [""] * len(table)
        for row_id, row_index, *row in zip(ids, row_indices, *values, strict=False):
            yield {"id": row_id or str(row_index)} | dict(zip(names, row, strict=True))


def iter_input_tables(
    source: Source,
    modalities: Sequence[Modality],
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    *,
    text_column: str | None = None,
) -> Iterator[Table]:
    """Yield the chunks of `source` that `read_inputs` reads, with the model's path templates filled in."""
    recorded_names = [name for modality in modalities for name in (modality.name, *modality.columns)]
    names = [field for name in recorded_names for field in get_template_fields(name) or [name]]
    names += [text_column or "", "id", *TEXT_COLUMNS, *MEDIA_KINDS]
    expected_columns = [name for name in names if name and not name.isdecimal()]

    if isinstance(source, str | Path) and Path(source).suffix.lower() == ".txt" and not options.has_header:
        column = next((modality.name for modality in modalities if modality.kind == "text"), "text")
        chunks = read_lines(Path(source), column, options.encoding)
        first_chunk = next(chunks)
        first_cells = first_chunk.get_texts(column)[0].split("\t") if len(first_chunk) else []
        has_tsv_header = len(first_cells) > 1 and count_name_matches(first_cells, expected_columns)
        if not has_tsv_header or options.has_header is False:
            yield from chain([first_chunk], chunks)
            return
    for table in read_chunks(source, expected_columns, options):
        table.add_template_columns(
            [name for name in recorded_names if all(map(table.find_column, get_template_fields(name)))]
        )
        yield table


def _resolve_text_columns(table: Table, modalities: Sequence[Modality], text_column: str | None) -> list[Modality]:
    """Return `modalities`, with each text modality's `columns` set to those that hold its texts in `table`."""
    text_modalities = [modality for modality in modalities if modality.kind == "text"]
    if text_column is None:
        return [
            _infer_text_column(table, modality, modalities) if modality.kind == "text" else modality
            for modality in modalities
        ]
    if len(text_modalities) != 1:
        raise ValueError(
            f"--text-column needs a model with one text modality, and this one has {len(text_modalities)}."
        )
    columns = ColumnSelector(table).select_columns(text_column)
    table.check_header()
    return [replace(modality, columns=columns) if modality.kind == "text" else modality for modality in modalities]


def _infer_text_column(table: Table, modality: Modality, modalities: Sequence[Modality]) -> Modality:
    """If `table` lacks the recorded text column, replace it by the only column of sentences."""
    is_positional = len(modality.columns) == 1 and modality.columns[0].isdecimal()
    positional_column = table.find_column(modality.columns[0]) if is_positional else None
    if is_positional:
        modality = replace(modality, columns=[])
    other_columns = _find_columns(table, [other for other in modalities if other.kind != "text"])
    has_other_inputs = bool(other_columns.keys() - {SPEAKER})
    if _find_columns(table, [modality]) or (has_other_inputs and not is_positional):
        return modality

    candidates = ColumnSelector(table, used_columns=set(chain(*other_columns.values()))).find_text_columns()
    if positional_column and table.is_headerless and (positional_column in candidates or not candidates):
        has_letters = any(map(str.isalpha, "".join(table.get_texts(positional_column))))  # and not row numbers
        candidates = [positional_column] if has_letters else []
    if len(candidates) != 1:
        return modality
    table.check_header()
    logger.warning("Reading the texts of %s from the column %r.", table.source, candidates[0])
    return replace(modality, columns=candidates)


def _find_columns(table: Table, modalities: Sequence[Modality]) -> dict[str, list[str]]:
    """Return the columns of each modality that has any in `table`."""
    columns = {}
    for modality in modalities:
        recorded_names = [] if _is_neighbour_context(modality) else modality.columns
        recorded_columns = list(filter(None, map(table.find_column, recorded_names)))
        # Audio that was prepared from the videos is read from a column with its name, or else from the videos.
        video_names = [
            other.name for other in modalities if other.kind == "video" and other.columns == modality.columns != []
        ]
        named_column = table.find_column(modality.name)
        is_overridden = modality.kind == "audio" and video_names and named_column
        fallback_column = named_column or table.find_column(*video_names)
        is_complete = 0 < len(recorded_columns) == len(recorded_names)
        if fallback_column and (is_overridden or not is_complete):
            columns[modality.name] = [fallback_column]
        elif recorded_columns:
            columns[modality.name] = recorded_columns
    return columns


def _check_columns(table: Table, modalities: Sequence[Modality], columns: dict[str, list[str]]) -> None:
    """Raise if `columns` has no input other than the speaker, or only a part of a modality's recorded columns."""
    input_modalities = [modality for modality in modalities if not _is_speaker(modality)]
    if not any(modality.name in columns for modality in input_modalities):
        descriptions = [
            modality.name
            if modality.columns in ([], [modality.name])
            else f"{modality.name} from {format_list(modality.columns, 5)}"
            for modality in modalities
            if modality.kind != "context"
        ]
        has_text = any(modality.kind == "text" for modality in modalities)
        alternative = ", or choose the texts with --text-column" if has_text else ""
        raise ValueError(
            f"{table.source} has {table.describe_columns()}, but the model reads: {'; '.join(descriptions)}. "
            f"Rename a column{alternative}."
        )
    for modality in modalities:
        missing_names = [name for name in modality.columns if not table.find_column(name)]
        recorded_columns = set(map(table.find_column, modality.columns))
        if missing_names and modality.name in columns and set(columns[modality.name]) <= recorded_columns:
            raise ValueError(
                f"{table.source} lacks the columns {format_list(missing_names)} of {modality.name!r}. Add them, even "
                "if empty."
            )


def _is_speaker(modality: Modality) -> bool:
    return modality.kind == "context" and modality.name == SPEAKER


def _is_neighbour_context(modality: Modality) -> bool:
    return modality.kind == "context" and modality.name != SPEAKER


def _rebuild_context(
    tables: Iterator[Table], modality: Modality, modalities: Sequence[Modality], as_windows: bool
) -> Sequence[object] | None:
    """Return each row's context by the modality's `ContextRule`, or None if the table lacks the rule's columns."""
    rule = ContextRule.from_columns(modality.name, modality.columns)
    table = next(tables)
    text_modalities = (other for other in modalities if other.kind == "text")
    text_modality = next(text_modalities, Modality("text", "text", None, rule.text_columns))
    text_columns = _find_columns(table, [text_modality]).get(text_modality.name)
    is_one_column = table.find_column(rule.conversation_columns)
    conversation_columns = [rule.conversation_columns] if is_one_column else split_names(rule.conversation_columns)
    speaker_column = table.find_column(rule.speaker_column, SPEAKER) if rule.speaker_column else ""
    if as_windows:
        speaker_column = _find_columns(table, list(filter(_is_speaker, modalities))).get(SPEAKER, [""])[0]
    if not text_columns or speaker_column is None or not all(map(table.find_column, conversation_columns)):
        return None
    rule = rule._replace(text_columns=text_columns, speaker_column=speaker_column)
    if rule.order_column and not table.find_column(rule.order_column):
        logger.warning(
            "%s has no column %r, so %s follows the order of its rows.", table.source, rule.order_column, modality.name
        )
        rule = rule._replace(order_column="")

    split_columns = find_split_columns(table, table.columns)[:1]
    names = filter(None, (*text_columns, *conversation_columns, rule.order_column, speaker_column, *split_columns))
    required_columns = list(dict.fromkeys(map(table.require_column, names)))
    chunks = [
        replace(chunk, frame=chunk.frame[list(map(chunk.require_column, required_columns))])
        for chunk in chain([table], tables)
    ]
    collection = TableCollection(chunks, [None] * len(chunks))
    splits = read_source_splits(collection, split_columns, strict=False)
    return (build_context_windows if as_windows else build_context)(collection, rule, conversation_columns, splits)

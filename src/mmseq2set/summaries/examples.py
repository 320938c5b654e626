"""Selects what a report quotes from the predictions: each label's most confident rows, and the first timelines."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.strings import normalize_name
from ..data.tables.columns import ColumnSelector
from ..utils.formatting import format_speaker
from .reading import PredictionTable

MAX_EXAMPLE_LENGTH = 400
MAX_TIMELINE_COUNT = 20


class Example(NamedTuple):
    """A row with a label.

    Attributes:
        text: Its text or transcript, truncated to `MAX_EXAMPLE_LENGTH` characters.
        probability: The label's probability, or NaN.
        origin: What locates the row: its id or file, its time and speaker, and its groups.
    """

    text: str
    probability: float
    origin: str


class Timeline(NamedTuple):
    """The utterances of one recording.

    Attributes:
        name: The recording's id or file.
        time_ranges: `[utterances, 2]` in seconds.
        speakers: Each utterance's speaker, or `""`.
        sets: `[utterances, labels]` booleans.
    """

    name: str
    time_ranges: np.ndarray
    speakers: np.ndarray
    sets: np.ndarray


def read_example_texts(
    predictions: PredictionTable, text_column: str | None, group_columns: Collection[str]
) -> list[str]:
    """Return each row's transcript, or else its cell in `text_column`.

    The default column is one with a name like `text`, or else the longest of those with sentences.
    """
    table = predictions.table
    if text_column is not None:
        text_column = predictions.find_input_column(text_column) or text_column
    else:
        excluded_columns = set(table.columns).difference(predictions.input_columns).union(group_columns)
        selector = ColumnSelector(table, used_columns=excluded_columns)
        columns = selector.find_text_columns() or selector.unused_columns
        text_column = max(columns, key=lambda column: sum(map(len, set(table.get_texts(column)))), default=None)
    transcripts = predictions.get_texts("transcript")
    if text_column is None:
        return transcripts
    return [transcript or text for transcript, text in zip(transcripts, table.get_texts(text_column), strict=True)]


def select_examples(
    predictions: PredictionTable,
    texts: list[str],
    group_columns: Collection[str],
    label_id: int,
    is_candidate: np.ndarray,
    example_count: int,
) -> list[Example]:
    """Return the `example_count` candidates in which the label is most probable, without repeating a text."""
    row_indices = np.flatnonzero(is_candidate)
    probabilities = predictions.probabilities[:, label_id]
    examples: dict[object, Example] = {}
    for row_index in row_indices[np.argsort(-probabilities[row_indices], stable=True)].tolist():
        if len(examples) >= example_count:
            break
        text = " ".join(texts[row_index].split())
        key = normalize_name(text) or row_index
        if key not in examples:
            if len(text) > MAX_EXAMPLE_LENGTH:
                text = f"{text[: MAX_EXAMPLE_LENGTH - 1]}…"
            origin = _describe_row(predictions, row_index, group_columns)
            examples[key] = Example(text, float(probabilities[row_index]), origin)
    return list(examples.values())


def select_timelines(predictions: PredictionTable, label_ids: list[int]) -> list[Timeline]:
    """Return the first `MAX_TIMELINE_COUNT` timelines, with the columns `label_ids` of their sets."""
    speakers = np.array(predictions.get_texts("speaker"), object)
    timelines = []
    for input_index in pd.unique(predictions.input_indices[predictions.is_utterance])[:MAX_TIMELINE_COUNT]:
        rows = np.flatnonzero(predictions.input_indices == input_index)
        sets = predictions.sets[rows][:, label_ids]
        timelines.append(
            Timeline(predictions.input_names[rows[0]], predictions.time_ranges[rows], speakers[rows], sets)
        )
    return timelines


def format_duration(seconds: float) -> str:
    """Return `seconds` like `1:05` or `1:01:05`."""
    minutes, whole_seconds = divmod(int(seconds), 60)
    if minutes < 60:
        return f"{minutes}:{whole_seconds:02}"
    return f"{minutes // 60}:{minutes % 60:02}:{whole_seconds:02}"


def _describe_row(predictions: PredictionTable, row_index: int, group_columns: Collection[str]) -> str:
    row = predictions.select_rows(np.array([row_index]))
    (name,) = row.input_names
    parts = [_format_value("id", name)]
    if row.is_utterance[0]:
        parts += [format_duration(row.time_ranges[0, 0]), format_speaker(row.get_texts("speaker")[0])]
    for column in group_columns:
        if column in row.input_columns:
            parts.append(_format_value(column, row.get_texts(column)[0]))
    return " · ".join(filter(None, parts))


def _format_value(column: str, text: str) -> str:
    """A number needs the name of its column, and a date needs no time of midnight."""
    return f"{column} {text}" if text.isdecimal() else text.removesuffix(" 00:00:00")

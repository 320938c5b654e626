"""Reads the files and the objects that `predict` and the pipeline produce, as arrays with a row for each prediction."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..data.labels.cells import BLANK_MARKERS, parse_cell
from ..data.strings import format_cell, normalize_name
from ..data.tables.reading import CHUNK_ROWS, ReadOptions, read_chunks
from ..data.tables.table import STRING_DTYPE, Table, is_list
from ..media.subtitles import read_cues

type Record = Mapping[str, Any]
type PredictionSource = str | os.PathLike[str] | pd.DataFrame | Record | Iterable[Record]

EXPECTED_COLUMNS = ("labels", "confidence", "probabilities")
UTTERANCE_FIELDS = ("start", "end", "speaker", "transcript", "recording_labels")
# The fields that a summary does not use. In a spreadsheet, a name in `JSON_FIELDS` is the user's own column or label.
UNUSED_FIELDS = ("in_sample", "key_words", "notes", "out_of_fold", "skipped", "voice", "words")
JSON_FIELDS = ("coverage", "embedding", "explanations", "modalities", "probabilities", "sentences", "top_sets")
RESERVED_COLUMNS = ("id", "file", "labels", "confidence", *UTTERANCE_FIELDS, *UNUSED_FIELDS)
RECORDING_COLUMNS = ("audio", "video", "input_transcript")
FAMILY_COLUMN = re.compile(r"(.+)_labels", re.IGNORECASE)

_LABELLED_CUE = re.compile(r"\[(?P<labels>.+?)\](?:\s+|$)(?P<transcript>.*)", re.DOTALL)


@dataclass
class PredictionTable:
    """Predictions with a row for each input, or for each utterance of a recording.

    Attributes:
        table: The input's columns and the prediction's fields, without the probabilities.
        labels: Every label that has a probability or is predicted.
        sets: `[rows, labels]` booleans.
        probabilities: `[rows, labels]`, NaN where the source has none.
        families: The predicted labels of each family. The source does not give the family of any other label.
    """

    table: Table
    labels: list[str]
    sets: np.ndarray
    probabilities: np.ndarray
    families: dict[str, list[str]]

    def select_rows(self, rows: np.ndarray) -> "PredictionTable":
        """Return the rows that a mask or an array of indices selects."""
        table = replace(self.table, frame=self.table.frame.iloc[rows])
        return replace(self, table=table, sets=self.sets[rows], probabilities=self.probabilities[rows])

    def get_texts(self, column: str) -> list[str]:
        """Return the cells of `column` as strings, which are all empty if the column does not exist."""
        return self.table.get_texts(column) if self.table.find_column(column) else [""] * len(self.table)

    @property
    def input_columns(self) -> list[str]:
        """The columns that `predict` copied from its input, or that the user has added."""
        return [column for column in self.table.columns if normalize_name(column) not in RESERVED_COLUMNS]

    def find_input_column(self, name: str) -> str | None:
        """Return the input's column `name`, which `predict` may have renamed, or else the prediction's field."""
        names = [f"input_{name}", name]
        return self.table.find_column(*(names[::-1] if normalize_name(name) == "speaker" else names))

    @property
    def has_input(self) -> np.ndarray:
        """Whether the model read anything in each row. Otherwise the row has no label and probabilities of 0."""
        return self.sets.any(axis=1) | np.isnan(self.probabilities).all(axis=1) | (self.probabilities > 0).any(axis=1)

    @cached_property
    def time_ranges(self) -> np.ndarray:
        """`[rows, 2]` start and end times in seconds, NaN in a row that is not an utterance."""
        if not (self.table.find_column("start") and self.table.find_column("end")):
            return np.full((len(self.table), 2), np.nan)
        # `predict` writes no thousands separator, so `12,345` is a time with milliseconds.
        time_ranges = replace(self.table, decimal_comma=True).get_matrix(["start", "end"])
        start, end = time_ranges.T
        is_valid = np.isnan(time_ranges).all(axis=1) | ((start >= 0) & (start <= end) & np.isfinite(end))
        if not is_valid.all():
            message = "does not end the utterance at or after its `start`. Give both times in seconds"
            raise self.table.make_error(int(is_valid.argmin()), "end", message)
        return time_ranges

    @property
    def is_utterance(self) -> np.ndarray:
        """Whether each row is an utterance of a timeline."""
        return ~np.isnan(self.time_ranges[:, 0])

    @cached_property
    def name_column(self) -> str | None:
        """The column that has the `input_names`."""
        names = ("file", "id") if self.get_texts("file") == self.input_names else ("id", "file")
        return self.table.find_column(*names)

    @cached_property
    def input_names(self) -> list[str]:
        """Each row's id, or else its file. An output of tables and media files has each of them in some rows."""
        return [row_id or file for row_id, file in zip(self.get_texts("id"), self.get_texts("file"), strict=True)]

    @cached_property
    def input_indices(self) -> np.ndarray:
        """The index of each row's input. The utterances of one recording share theirs.

        A table may repeat an id, such as a customer's, so its columns of paths also distinguish recordings.
        """
        names = map("\n".join, zip(self.input_names, *map(self.get_texts, RECORDING_COLUMNS), strict=True))
        keys = np.where(self.is_utterance, np.array(list(names), object), np.arange(len(self.table)))
        return pd.factorize(keys)[0]

    def get_input_sets(self) -> np.ndarray:
        """Return `sets`, with the labels of its whole recording for each utterance.

        Raises:
            ValueError: If the source has utterances but no `recording_labels`.
        """
        if not self.is_utterance.any():
            return self.sets
        if not self.table.find_column("recording_labels"):
            raise ValueError(f"{self.table.source} has no `recording_labels` to count. Pass --unit 'seconds'.")
        recording_sets = _encode_sets(_parse_label_column(self.table, "recording_labels", self.labels), self.labels)
        return np.where(self.is_utterance[:, None], recording_sets, self.sets)


def read_predictions(source: PredictionSource, options: ReadOptions) -> PredictionTable:
    """Read predictions.

    Args:
        source: A file that `predict` wrote, a data frame of such a file, or predictions of the pipeline.
        options: How to read a table file.

    Returns:
        The predictions, in the order of `source`.

    Raises:
        ValueError: If `source` holds no predictions, or a cell is invalid.
    """
    chunks = []
    probability_chunks = []
    for chunk in _iter_chunks(source, options):
        unused_columns = list(UNUSED_FIELDS)
        if _has_objects(chunk, "probabilities"):
            probability_chunks.append(_read_probability_objects(chunk))
            unused_columns += JSON_FIELDS
        chunks.append(replace(chunk, frame=chunk.frame.drop(columns=unused_columns, errors="ignore")))
    if not sum(map(len, chunks)):
        raise ValueError(f"{chunks[0].source if chunks else 'The list'} has no predictions to summarize.")
    table = replace(chunks[0], frame=pd.concat([chunk.frame for chunk in chunks]))
    if not table.find_column("labels"):
        raise ValueError(
            f"{table.source} has no column `labels`, so it holds no predictions. Write them first, with "
            "`mmseq2set predict MODEL FILE --output predictions.xlsx`."
        )

    if len(probability_chunks) == len(chunks):
        probabilities = pd.concat(probability_chunks)
        label_lists = _parse_label_column(table, "labels", list(probabilities))
    else:
        table.frame = table.frame[_find_prediction_rows(table)]
        label_lists = _parse_label_column(table, "labels", table.columns)
        probabilities = _pop_probability_columns(table, {label for labels in label_lists for label in labels})
    all_names = [*probabilities, *(label for labels in dict.fromkeys(label_lists) for label in labels)]
    if table.find_column("recording_labels"):
        recording_lists = _parse_label_column(table, "recording_labels", all_names)
        all_names += [label for labels in dict.fromkeys(recording_lists) for label in labels]
    labels = list(_index_by_key(all_names).values())
    if not labels:
        raise ValueError(f"{table.source} has neither a predicted label nor a probability. Pass a result of `predict`.")
    families = _pop_families(table, labels)
    sets = _encode_sets(label_lists, labels)
    return PredictionTable(table, labels, sets, probabilities.reindex(columns=labels).to_numpy(np.float32), families)


def _iter_chunks(source: PredictionSource, options: ReadOptions) -> Iterator[Table]:
    """Yield tables in which no row has a nested `timeline` or `columns`."""
    recording_ids: set[str] = set()
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    if isinstance(source, str) and source.lower().endswith(".vtt"):
        cues = dict(enumerate(_read_subtitles(Path(source), options.encoding), 1))
        yield Table(pd.DataFrame(list(cues.values()), list(cues), dtype=object), source)
    elif isinstance(source, str | pd.DataFrame):
        for chunk in read_chunks(source, EXPECTED_COLUMNS, options):
            if _has_objects(chunk, "probabilities") and not {"timeline", "columns"}.isdisjoint(chunk.columns):
                records = zip(chunk.frame.index, chunk.frame.to_dict("records"), strict=True)
                chunk = replace(chunk, frame=_flatten_predictions(records, recording_ids))
            yield chunk
    else:
        predictions: Iterable[Any] = [source] if isinstance(source, Mapping) else source
        for batch in batched(enumerate(predictions, 1), CHUNK_ROWS):
            yield Table(_flatten_predictions(batch, recording_ids), "The list of predictions")


def _flatten_predictions(numbered_predictions: Iterable[tuple[int, Record]], recording_ids: set[str]) -> pd.DataFrame:
    """Return the rows that a JSON Lines output has: the input's columns, then the fields of each utterance.

    `recording_ids` accumulates the ids of the timelines. A repeated one gets its row number, since utterances are
    assigned to recordings by id, and every call of the pipeline counts its ids from 0.
    """
    row_numbers = []
    records = []
    for row_number, prediction in numbered_predictions:
        if not isinstance(prediction, Mapping):
            raise TypeError(f"Prediction {row_number} must be a dict, not {type(prediction).__name__}.")
        fields = dict(prediction)
        columns = fields.pop("columns") if isinstance(fields.get("columns"), Mapping) else {}
        utterances = fields.pop("timeline") if is_list(fields.get("timeline")) else []
        record = {}
        for name, value in columns.items():
            is_reserved = name != "file" and (name in fields or name.casefold() in (*RESERVED_COLUMNS, *JSON_FIELDS))
            record[f"input_{name}" if is_reserved else name] = value
        if len(utterances):
            if str(fields.get("id")) in recording_ids:
                fields["id"] = f"{fields.get('id', '')} (row {row_number})".lstrip()
            recording_ids.add(str(fields.get("id")))
        if fields.get("id") == record.get("file"):
            fields.pop("id", None)
        if len(utterances):
            record |= {"id": fields["id"]} if "id" in fields else {}
            record["recording_labels"] = fields.get("labels")
        for part in utterances if len(utterances) else [fields]:
            row_numbers.append(row_number)
            records.append(record | part)
    return pd.DataFrame(records, row_numbers, dtype=object)


def _read_subtitles(path: Path, encoding: str | None) -> Iterator[Record]:
    """Yield a record for each cue, whose text starts with its labels in brackets."""
    for cue in read_cues(path, encoding):
        match = _LABELLED_CUE.fullmatch(cue.text)
        if not match:
            raise ValueError(
                f"{path} has no labels in its cue at {cue.start:g} s. Pass subtitles that `predict` wrote."
            )
        yield {
            "file": path.name,
            "start": cue.start,
            "end": cue.end,
            "speaker": re.sub(r"^[Ss]peaker (?=\d+$)", "", cue.speaker or ""),
            "transcript": match["transcript"],
            "labels": "" if match["labels"] == "no label" else match["labels"],
        }


def _has_objects(table: Table, column: str) -> bool:
    cells = table.frame.get(column, ())
    return any(isinstance(cell, Mapping) or str(cell).startswith("{") for cell in cells)


def _read_objects(table: Table, column: str) -> list[Record]:
    """Return a column of JSON objects, which a spreadsheet stores as text. An empty cell is an empty object."""
    objects = []
    for row_index, cell in enumerate(table.get_cells(column)):
        if not isinstance(cell, Mapping):
            with suppress(ValueError, RecursionError):
                cell = json.loads(format_cell(cell) or "{}")
        if not isinstance(cell, Mapping):
            raise table.make_error(row_index, column, "is not a JSON object. Restore what `predict` wrote")
        objects.append(cell)
    return objects


def _read_probability_objects(table: Table) -> pd.DataFrame:
    frame = pd.DataFrame(_read_objects(table, "probabilities"), table.frame.index)
    return frame.apply(pd.to_numeric, errors="coerce").astype(np.float32)


def _parse_fractions(table: Table, column: str) -> np.ndarray:
    """Return a column's numbers from 0 to 1, also in percent, and NaN for any other cell."""
    texts = pd.Series(table.get_texts(column), dtype=STRING_DTYPE).str.replace(",", ".")
    values = pd.to_numeric(texts.str.rstrip("%\N{NO-BREAK SPACE} "), errors="coerce").to_numpy(
        np.float32, na_value=np.nan
    )
    fractions = np.where(texts.str.endswith("%"), values / 100, values)
    return np.where((fractions >= 0) & (fractions <= 1), fractions, np.nan)


def _find_prediction_rows(table: Table) -> np.ndarray:
    """Return a mask without the rows that a user has added, such as totals. Those have no label and no confidence."""
    if not table.find_column("confidence"):
        return np.ones(len(table), bool)
    has_labels = np.array([text not in BLANK_MARKERS for text in table.get_texts("labels")])
    has_confidence = ~np.isnan(_parse_fractions(table, "confidence"))
    return has_labels | has_confidence | ~has_confidence.any()


def _pop_probability_columns(table: Table, predicted_labels: set[str]) -> pd.DataFrame:
    """Remove the columns of a spreadsheet that hold a label's probability from `table`, and return them by label."""
    predicted_keys = set(map(normalize_name, predicted_labels))
    trailing_columns = _get_columns_after(table, table.find_column("confidence") or "labels")
    probabilities = {}
    for column in table.columns:
        label = column
        if normalize_name(column) not in predicted_keys:
            label = column.removesuffix("_probability").removeprefix("probabilities.")  # from `pandas.json_normalize`
        is_predicted = normalize_name(label) in predicted_keys
        if normalize_name(column) in RESERVED_COLUMNS or not (is_predicted or column in trailing_columns):
            continue
        values = _parse_fractions(table, column)
        # A column that the user has added is no label: it has other cells, or a 1, which would have been predicted.
        is_probability = not np.isnan(values).all() if is_predicted else (values < 1).all()
        if is_probability:
            probabilities[label] = values
            table.frame = table.frame.drop(columns=column)
    return pd.DataFrame(probabilities, table.frame.index)


def _get_columns_after(table: Table, column: str) -> list[str]:
    """Return the later columns that are no field of a prediction. The input's columns precede all such fields."""
    columns = table.columns[table.columns.index(table.require_column(column)) + 1 :]
    return [name for name in columns if normalize_name(name) not in RESERVED_COLUMNS]


def _index_by_key(names: Iterable[str]) -> dict[str, str]:
    """Return the first spelling of each name, by its normalized form."""
    names_by_key: dict[str, str] = {}
    for name in names:
        names_by_key.setdefault(normalize_name(name), name)
    return names_by_key


def _parse_label_column(table: Table, column: str, known_names: Iterable[str]) -> list[tuple[str, ...]]:
    known_keys = set(map(normalize_name, known_names))
    labels_by_text: dict[str, tuple[str, ...]] = {}
    label_lists = []
    for row_index, cell in enumerate(table.get_cells(column)):
        if is_list(cell):
            label_lists.append(tuple(map(format_cell, cell)))
            continue
        text = format_cell(cell)
        if text not in labels_by_text:
            try:
                labels = parse_cell(text, names=known_keys)
            except ValueError:
                labels = {}
            if isinstance(labels, dict):
                raise table.make_error(row_index, column, "is not a list of labels. Write it like joy, anger")
            labels_by_text[text] = tuple(labels or ())
        label_lists.append(labels_by_text[text])
    return label_lists


def _encode_sets(label_lists: Sequence[tuple[str, ...]], labels: Sequence[str]) -> np.ndarray:
    """Return `[rows, labels]` booleans."""
    label_ids = {normalize_name(label): label_id for label_id, label in enumerate(labels)}
    set_indices = {names: index for index, names in enumerate(dict.fromkeys(label_lists))}
    distinct_sets = np.zeros((len(set_indices), len(labels)), bool)
    for names, index in set_indices.items():
        distinct_sets[index, [label_ids[normalize_name(name)] for name in names]] = True
    return distinct_sets[[set_indices[names] for names in label_lists]]


def _pop_families(table: Table, labels: list[str]) -> dict[str, list[str]]:
    """Remove the columns of families from `table`, and return each family's predicted labels.

    They are the objects under `families`, or else a spreadsheet's columns such as `emotion_labels`.
    """
    if _has_objects(table, "families"):
        frame = pd.DataFrame(_read_objects(table, "families"), table.frame.index)
        columns = {name: name for name in frame}
        table.frame = table.frame.drop(columns="families")
    else:
        matches = filter(None, map(FAMILY_COLUMN.fullmatch, _get_columns_after(table, "labels")))
        columns = {match[1]: match[0] for match in matches}
        frame = table.frame[list(columns.values())]
        table.frame = table.frame.drop(columns=frame.columns)
    family_table = Table(frame, table.source)
    families = {}
    assigned_keys: set[str] = set()
    for family, column in columns.items():
        keys = {
            normalize_name(name) for names in set(_parse_label_column(family_table, column, labels)) for name in names
        }
        families[family] = [label for label in labels if normalize_name(label) in keys - assigned_keys]
        assigned_keys |= keys
    return families

"""Writes rows as Parquet files with a card, atomically and in bounded memory."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from ..utils.files import is_empty_directory, write_directory_atomically
from ..utils.formatting import format_markdown_table
from .arrays import to_arrow_sequences
from .card import CARD_FILE_NAME, DEFAULT_CONFIG, CardMetadata, read_card_metadata, render_card
from .schema import SPLITS, Modality, Schema, merge_families

logger = logging.getLogger(__name__)

DATA_DIRECTORY_NAME = "data"
MAX_ROW_GROUP_BYTES = 32 << 20
MAX_ROW_GROUP_ROWS = 8192

Row = dict[str, Any]


@dataclass
class DatasetSummary:
    """The counts of a written data set.

    Attributes:
        rows: Rows by split.
        support: Rows by (split, label).
        present: Rows by (split, modality).
        empty_label_sets: Rows without a positive label, by split.
        partly_rated: Rows with unrated labels, by split.
        excluded: Rows that were not written because no label is rated, by split.
        non_finite: Feature values that were replaced by zero, by modality.
        notes: Sentences for the log.
    """

    directory: Path
    schema: Schema
    rows: Counter[str] = field(default_factory=Counter)
    support: Counter[tuple[str, str]] = field(default_factory=Counter)
    present: Counter[tuple[str, str]] = field(default_factory=Counter)
    empty_label_sets: Counter[str] = field(default_factory=Counter)
    partly_rated: Counter[str] = field(default_factory=Counter)
    excluded: Counter[str] = field(default_factory=Counter)
    non_finite: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def to_table(self) -> list[list[object]]:
        """Return a header row, then the counts of rows, modalities and labels in each split."""
        splits = [split for split in SPLITS if self.rows[split]]
        modality_names = [modality.name for modality in self.schema.modalities]
        return [
            ["", *splits],
            ["rows", *(self.rows[split] for split in splits)],
            *([f"with {name}", *(self.present[split, name] for split in splits)] for name in modality_names),
            ["with no label", *(self.empty_label_sets[split] for split in splits)],
            ["with unrated labels", *(self.partly_rated[split] for split in splits)],
            *([label, *(self.support[split, label] for split in splits)] for label in self.schema.labels),
        ]

    def __str__(self) -> str:
        table = self.to_table()
        width = max(len(str(line[0])) for line in table)
        lines = [f"{name:<{width}}" + "".join(f"{count:>12}" for count in counts) for name, *counts in table]
        return "\n".join([*lines, *self.notes, f"Wrote {self.directory}."])


def write_dataset(
    output: str | Path,
    schema: Schema,
    rows: Iterable[tuple[str, Row]],
    *,
    subsets: Mapping[str, Sequence[str]] | None = None,
    notes: Sequence[str] = (),
    private_notes: Sequence[str] = (),
) -> DatasetSummary:
    """Write a prepared data set. An earlier one in `output` is replaced, and any other file there stays.

    Rows without a rated label are excluded, and non-finite feature values become zero. Both are counted.

    Args:
        output: The directory to write.
        schema: The schema of the default config.
        rows: `(split, row)` pairs, in any order of splits. A row has `id`, `labels` (label ids) and a value for each
            present modality. If `schema.optional` names them, it may have `unrated` (label ids), `shares` (a soft
            label for each label) and `group`.
        subsets: The label names of each further config.
        notes: Sentences for the card and the log. They are read after the last row, so `rows` may append to them.
        private_notes: Sentences for the log only, such as those that name local files or unused columns.

    Returns:
        The counts of what was written.

    Raises:
        ValueError: If a row does not match `schema`, no row has a rated label, or `output` holds other files.
    """
    directory = Path(output)
    check_output_directory(directory)
    schemas = {DEFAULT_CONFIG: schema}
    schemas |= {name: _restrict_labels(schema, labels) for name, labels in (subsets or {}).items()}
    summary = DatasetSummary(directory, schema)
    with write_directory_atomically(directory, commit_last=CARD_FILE_NAME) as staging_directory:
        metadata = CardMetadata(schemas, _write_data_files(staging_directory, schemas, rows, summary))
        card_notes = [*notes, *_describe_changes(summary)]
        header, *counts = summary.to_table()
        card = render_card(metadata, format_markdown_table(header, counts), card_notes)
        (staging_directory / CARD_FILE_NAME).write_text(card, "utf-8")
        check_output_directory(directory)
        previous_metadata = read_card_metadata(directory)
    if previous_metadata:
        # Only the base name is trusted, so that an edited card cannot delete a file elsewhere.
        previous_names = {Path(name).name for name in previous_metadata.file_names}
        for name in previous_names - {Path(name).name for name in metadata.file_names}:
            (directory / DATA_DIRECTORY_NAME / name).unlink(missing_ok=True)
    summary.notes = [*private_notes, *card_notes]
    logger.info("%s", summary)
    return summary


def check_output_directory(directory: Path) -> None:
    """Check that `directory` is missing, empty or a prepared data set.

    Raises:
        ValueError: Otherwise.
    """
    if directory.exists() and not is_empty_directory(directory) and read_card_metadata(directory) is None:
        raise ValueError(f"{directory} exists and was not written by `mmseq2set prepare`. Choose another --output.")


def format_data_file_name(prefix: str, path: Path) -> str:
    """Return `prefix`, followed by a hash of the content of the Parquet file `path` and the suffix."""
    with path.open("rb") as file:
        return f"{prefix}-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.parquet"


def _restrict_labels(schema: Schema, labels: Sequence[str]) -> Schema:
    groups = {name: members for name, members in schema.groups.items() if set(members) <= set(labels)}
    return replace(schema, labels=list(labels), groups=groups, families=merge_families([schema], labels))


def _describe_changes(summary: DatasetSummary) -> Iterable[str]:
    for split, count in summary.excluded.items():
        yield f"Rows of {split} left out, as no label is rated: {count}."
    for name, count in summary.non_finite.items():
        if count:
            yield f"Non-finite {name} values replaced by zero: {count}."


def _write_data_files(
    directory: Path, schemas: Mapping[str, Schema], rows: Iterable[tuple[str, Row]], summary: DatasetSummary
) -> dict[str, dict[str, list[str]]]:
    """Write one Parquet file for each config and split, and return their names."""
    (directory / DATA_DIRECTORY_NAME).mkdir()
    writers: dict[str, _SplitWriter] = {}
    with ExitStack() as stack:
        for split, row in rows:
            if split not in SPLITS:
                raise ValueError(f"Row {row['id']} is in the split {split!r}. Use one of {', '.join(SPLITS)}.")
            if len(set(row.get("unrated", ()))) == len(summary.schema.labels):
                summary.excluded[split] += 1
                continue
            if split not in writers:
                writers[split] = stack.enter_context(closing(_SplitWriter(directory, split, schemas)))
            stored_row = _normalize_row(row, summary)
            _count_row(stored_row, split, summary)
            writers[split].add_row(stored_row)
        if not writers:
            raise ValueError("The source has no rows with a rated label. Check the label columns.")
        names = {split: writers[split].finalize_files() for split in SPLITS if split in writers}
    return {config: {split: [names[split][config]] for split in names} for config in schemas}


def _normalize_row(row: Row, summary: DatasetSummary) -> Row:
    """Validate `row` and return its stored form."""
    schema = summary.schema
    stored_row: Row = {"id": str(row["id"])} | {
        name: row.get(name) for name in (*schema.extras, *schema.numeric_extras)
    }
    stored_row |= _normalize_labels(row, schema)
    if "group" in schema.optional:
        stored_row["group"] = None if row.get("group") is None else str(row["group"])
    if "context_window" in schema.optional:
        stored_row["context_window"] = row.get("context_window")
    for modality in schema.modalities:
        value = row.get(modality.name)
        if value is None or not len(value):
            value = None
        elif modality.kind == "features":
            value = _normalize_features(value, modality, row["id"], summary)
        stored_row[modality.name] = value
    return stored_row


def _count_row(row: Row, split: str, summary: DatasetSummary) -> None:
    summary.rows[split] += 1
    summary.support.update((split, label) for label in row["labels"])
    summary.empty_label_sets[split] += not row["labels"]
    summary.partly_rated[split] += bool(row.get("unrated"))
    for modality in summary.schema.modalities:
        summary.present[split, modality.name] += row[modality.name] is not None


def _normalize_labels(row: Row, schema: Schema) -> Row:
    """Return the row's `labels`, `unrated` and `shares` by label name, since label ids differ between configs."""
    label_count = len(schema.labels)
    for label_id in (*row["labels"], *row.get("unrated", ())):
        if not 0 <= label_id < label_count:
            raise ValueError(f"Row {row['id']} has the label id {label_id}, outside 0 to {label_count - 1}.")
    labels = [schema.labels[label_id] for label_id in sorted(set(row["labels"]))]
    unrated = [schema.labels[label_id] for label_id in sorted(set(row.get("unrated", ())))]
    if unrated and ("unrated" not in schema.optional or not set(labels).isdisjoint(unrated)):
        raise ValueError(
            f'Row {row["id"]} has unrated labels. They need `optional=["unrated"]`, and cannot be in `labels`.'
        )
    for group, members in schema.groups.items():
        positive_count = sum(label in members for label in labels)
        unrated_count = sum(label in members for label in unrated)
        if (positive_count, unrated_count) not in ((1, 0), (0, len(members))):
            raise ValueError(
                f"Row {row['id']} has {positive_count} labels of the group {group!r}, which takes exactly one or is "
                "all unrated."
            )
    columns: Row = {"labels": labels}
    if "unrated" in schema.optional:
        columns["unrated"] = unrated
    if "shares" in schema.optional:
        soft_labels = row.get("shares", [float(label in labels) for label in schema.labels])
        if len(soft_labels) != label_count or not all(0 <= value <= 1 for value in soft_labels):
            raise ValueError(f"Row {row['id']} needs `shares` from 0 to 1 for each of the {label_count} labels.")
        columns["shares"] = dict(zip(schema.labels, soft_labels, strict=True))
    return columns


def _normalize_features(value: ArrayLike, modality: Modality, row_id: object, summary: DatasetSummary) -> np.ndarray:
    with np.errstate(over="ignore"):
        sequence = np.array(value, np.float32, ndmin=2)
    if sequence.shape[1:] != (modality.size,):
        raise ValueError(f"Row {row_id} has {modality.name} of shape {sequence.shape}, not [steps, {modality.size}].")
    is_non_finite = ~np.isfinite(sequence)
    sequence[is_non_finite] = 0
    summary.non_finite[modality.name] += int(np.count_nonzero(is_non_finite))
    return sequence


class _SplitWriter:
    """Writes one split's Parquet file for every config, one row group at a time."""

    def __init__(self, directory: Path, split: str, schemas: Mapping[str, Schema]) -> None:
        self.directory = directory
        self.schemas = schemas
        self.buffer: list[Row] = []
        self.buffer_bytes = 0
        self.prefixes = {config: f"{DATA_DIRECTORY_NAME}/{config}-{split}" for config in schemas}
        self.writers = {
            # Dictionary encoding and statistics only slow down the writing of floats.
            config: pq.ParquetWriter(
                directory / self.prefixes[config],
                schema.to_features().arrow_schema,
                use_dictionary=False,
                write_statistics=False,
            )
            for config, schema in schemas.items()
        }

    def add_row(self, row: Row) -> None:
        self.buffer.append(row)
        self.buffer_bytes += sum(value.nbytes for value in row.values() if isinstance(value, np.ndarray))
        if self.buffer_bytes >= MAX_ROW_GROUP_BYTES or len(self.buffer) >= MAX_ROW_GROUP_ROWS:
            self._flush_buffer()

    def finalize_files(self) -> dict[str, str]:
        """Close the files, rename them after their content, and return each config's file name."""
        self._flush_buffer()
        self.close()
        names = {}
        for config, prefix in self.prefixes.items():
            names[config] = format_data_file_name(prefix, self.directory / prefix)
            (self.directory / prefix).rename(self.directory / names[config])
        return names

    def close(self) -> None:
        for writer in self.writers.values():
            writer.close()

    def _flush_buffer(self) -> None:
        if not self.buffer:
            return
        schema = self.schemas[DEFAULT_CONFIG]
        columns = {name: [row[name] for row in self.buffer] for name in schema.column_names}
        for modality in schema.modalities:
            if modality.size and modality.kind == "features":
                columns[modality.name] = to_arrow_sequences(columns[modality.name], modality.size)
        for config, writer in self.writers.items():
            writer.write_table(pa.table(columns | self._encode_labels(self.schemas[config]), schema=writer.schema))
        self.buffer = []
        self.buffer_bytes = 0

    def _encode_labels(self, schema: Schema) -> dict[str, list[list[float]]]:
        """Return the buffer's label columns, with the label ids of one config."""
        label_ids = {label: label_id for label_id, label in enumerate(schema.labels)}
        columns: dict[str, list[list[float]]] = {
            name: [[label_ids[label] for label in row[name] if label in label_ids] for row in self.buffer]
            for name in {"labels", *schema.optional} & {"labels", "unrated"}
        }
        if "shares" in schema.optional:
            columns["shares"] = [[row["shares"][label] for label in schema.labels] for row in self.buffer]
        return columns

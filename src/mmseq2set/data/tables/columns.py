"""Assigns a role to each column: from the user's options, or else by inference where only one choice exists."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain, filterfalse, islice
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from ...media.values import detect_media_kind, infer_array_kind, is_array, list_media_items
from ...utils.formatting import format_list
from ..schema import MEDIA_KINDS, OPTIONAL_COLUMNS, ModalityKind, find_split_in_name, normalize_split_name
from ..strings import BOOLEAN_DIGITS, MISSING_VALUE_MARKERS, format_cell, is_null, normalize_name, normalize_rating
from .table import Table, get_template_fields, is_list

LABEL_COLUMNS = ("labels", "label", "emotions", "emotion", "intents", "intent", "intentions", "intention", "tags")
TEXT_COLUMNS = ("text", "sentence", "utterance", "transcript", "comment", "tweet")
SPLIT_COLUMNS = ("mode", "set", "subset", "partition", "fold", "usage")
DEFAULT_EXPECTED_COLUMNS = ("id", *TEXT_COLUMNS, *LABEL_COLUMNS, *MEDIA_KINDS)
BINARY_VALUES = {"0", "1", *BOOLEAN_DIGITS}
UNRATED_MARKERS = {*MISSING_VALUE_MARKERS, "-1", "-100"}

# A space and a word, which a list of numbers or a time such as "10:00 AM" lacks.
_SENTENCE = re.compile(r"(?=.* ).*?(?![AP]M$)[^\W\d_]{2}", re.DOTALL)
_INTEGER_LIST = re.compile(r"\d+(?:\s*[,;| ]\s*\d+)*")

# Column names, positions or glob patterns: one, several as `"a,b"`, or a sequence of them.
ColumnSpec = str | int | Sequence[str | int] | None


def split_names(names: ColumnSpec) -> list[str]:
    """Return the stripped, non-empty names in `"a,b"` or `["a", "b"]`."""
    items = names.split(",") if isinstance(names, str) else _to_strings(names)
    return [item.strip() for item in items if item.strip()]


def _to_strings(spec: ColumnSpec) -> list[str]:
    if spec is None:
        return []
    return [str(spec)] if isinstance(spec, str | int) else list(map(str, spec))


def _is_media(item: Any, kind: str) -> bool:
    """Return whether an item in a column named `kind` is a file, a waveform or pixels, and not an id or features."""
    if not is_array(item):
        return isinstance(item, dict | bytes) or (not isinstance(item, Number) and bool(Path(format_cell(item)).suffix))
    return infer_array_kind(item) == kind or (kind == "image" and item.ndim == 3)


@dataclass
class ColumnSelector:
    """Selects a table's columns, and tracks which of them are in use.

    Attributes:
        first_position: The position of the first column: 1, or 0 if the user refers to a column 0.
    """

    table: Table
    first_position: int = 1
    used_columns: set[str] = field(default_factory=set)

    @property
    def unused_columns(self) -> list[str]:
        """The columns that have not been selected."""
        return [column for column in self.table.columns if column not in self.used_columns]

    def select_columns(self, spec: ColumnSpec) -> list[str]:
        """Resolve `spec` and mark its columns as used. A glob pattern matches only unused columns."""
        columns = []
        for item in _to_strings(spec):
            is_one_name = self.table.find_column(item) or normalize_name(item) in self.table.column_aliases
            for name in [item] if is_one_name else split_names(item):
                columns += self._match_columns(name)
        return self.mark_used(list(dict.fromkeys(columns)))

    def select_column(self, spec: ColumnSpec) -> str | None:
        """Like `select_columns`, but raise `ValueError` for more than one column."""
        columns = self.select_columns(spec)
        if len(columns) > 1:
            raise ValueError(f"{spec!r} names the columns {format_list(columns)}, where one is needed. Choose one.")
        return columns[0] if columns else None

    def mark_used(self, columns: list[str]) -> list[str]:
        """Mark `columns` as used, and return them."""
        self.used_columns.update(columns)
        return columns

    def infer_label_columns(self) -> list[str]:
        """Return the one column that is named or typed as labels, or else all the binary columns.

        Raises:
            ValueError: If the table has none of these, or several.
        """
        table = self.table
        named_columns = [column for column in self.unused_columns if normalize_name(column) in LABEL_COLUMNS]
        candidates = [
            [column] for column in self.unused_columns if column in named_columns or column in table.class_names
        ]
        other_ratings = {
            column: self._get_ratings(column)
            for column in self.unused_columns
            if [column] not in candidates and not normalize_name(column).endswith("id")
        }
        binary_columns = [
            column for column, texts in other_ratings.items() if set() < set(texts) - UNRATED_MARKERS <= BINARY_VALUES
        ]
        nonbinary_ratings = {column: texts for column, texts in other_ratings.items() if column not in binary_columns}
        has_complete_binary_column = any(set(other_ratings[column]) <= {"0", "1"} for column in binary_columns)
        if binary_columns and (not candidates or has_complete_binary_column):
            candidates.append(binary_columns)
            for column, texts in nonbinary_ratings.items():
                self._reject_mostly_binary_column(column, texts)
        if table.is_headerless:
            candidates += [
                [column]
                for column, texts in nonbinary_ratings.items()
                if len(set(texts)) < len(table) and all(map(_INTEGER_LIST.fullmatch, texts))
            ]
        # -1, 0 and 1 in a column `label` may be three classes, or one label with unrated rows.
        is_polarity = any(set(self._get_ratings(column)) == {"-1", "0", "1"} for column in named_columns)
        if len(candidates) != 1 or (is_polarity and not table.class_names):
            raise self._make_ambiguity_error("labels", "--labels COL,... or --one-of COL")
        return candidates[0]

    def infer_input_columns(self, *, required: bool = True) -> dict[ModalityKind, list[str]]:
        """Return the columns of `find_media_columns`, and the one of `find_text_columns`.

        Raises:
            ValueError: If there are several columns of text, audio or video, or none of any kind although `required`.
        """
        inputs = self.find_media_columns()
        inputs["text"] = self.find_text_columns()
        has_alternatives = any(len(columns) > 1 for kind, columns in inputs.items() if kind != "image")
        if has_alternatives or (required and not any(inputs.values())):
            raise self._make_ambiguity_error("inputs", "--text, --audio, --image, --video or --features")
        return inputs

    def find_media_columns(self) -> dict[ModalityKind, list[str]]:
        """Return the unused columns of each media kind: the one that is named after it, or else those of its type."""
        kinds = {column: self._detect_media_kind(column) for column in self.unused_columns}
        columns: dict[ModalityKind, list[str]] = {}
        for kind in MEDIA_KINDS:
            matches = [column for column in kinds if kinds[column] == kind]
            columns[kind] = [column for column in matches if normalize_name(column) == kind] or matches
        return columns

    def find_array_columns(self) -> list[str]:
        """Return the unused columns whose cells are arrays of floats, other than media and soft labels."""

        def has_floats(cell: Any) -> bool:
            return has_floats(cell[0]) if is_list(cell) and len(cell) else isinstance(cell, float | np.floating)

        return [
            column
            for column in self.unused_columns
            if column not in OPTIONAL_COLUMNS
            and any(is_list(cell) and has_floats(cell) for cell in self.table.get_cells(column))
            and not self._detect_media_kind(column)
        ]

    def find_text_columns(self) -> list[str]:
        """Return the unused columns that are named like `text`, or else those in which most cells are sentences."""

        def has_sentences(column: str) -> bool:
            cells = self.table.get_cells(column)
            return 2 * sum(isinstance(cell, str) and bool(_SENTENCE.match(cell)) for cell in cells) > len(cells)

        columns = [column for column in self.unused_columns if normalize_name(column) not in MEDIA_KINDS]
        named_columns = [column for column in columns if normalize_name(column) in TEXT_COLUMNS]
        if named_columns:
            return named_columns
        sentence_columns = list(filter(has_sentences, columns))
        # Exports have constant metadata, such as the status "IP Address".
        varying_columns = [column for column in sentence_columns if len(set(self.table.get_texts(column))) > 1]
        return varying_columns or sentence_columns

    def _detect_media_kind(self, column: str) -> str | None:
        """Paths, bytes and arrays do not state their kind, so they count only in a column that is named after one."""
        if column in self.table.media_kinds:
            return self.table.media_kinds[column]
        name = normalize_name(column)
        cells = self.table.get_cells(column)
        for cell in cells if name in MEDIA_KINDS else islice(filterfalse(is_null, cells), 1):
            for item in list_media_items(cell):
                kind = detect_media_kind(item) or (name if name in MEDIA_KINDS and _is_media(item, name) else None)
                if kind:
                    return kind
        return None

    def _match_columns(self, name: str) -> list[str]:
        table = self.table
        is_column_name = table.find_column(name) is not None
        if name.isdecimal() and (table.is_headerless or not is_column_name):
            index = int(name) - self.first_position
            if not 0 <= index < len(table.columns):
                raise ValueError(
                    f"{table.source} has no column {name}: it has {len(table.columns)}, counted from "
                    f"{self.first_position}."
                )
            return [table.columns[index]]
        if not is_column_name:
            pattern = normalize_name(name)
            matches = table.column_aliases.get(pattern) or [
                column for column in self.unused_columns if fnmatchcase(normalize_name(column), pattern)
            ]
            if matches:
                return matches
        return [table.require_column(name)]

    def _get_ratings(self, column: str) -> list[str]:
        if self._detect_media_kind(column):  # formatting the bytes of every file would be slow
            return [column]
        return list(map(normalize_rating, self.table.get_texts(column)))

    def _reject_mostly_binary_column(self, column: str, texts: list[str]) -> None:
        outliers = [index for index, text in enumerate(texts) if text not in BINARY_VALUES | UNRATED_MARKERS]
        if 0 < len(outliers) < sum(text in BINARY_VALUES for text in texts):
            message = "is not 0 or 1, so it is unclear if the column is a label. Correct it, or pass --labels"
            raise self.table.make_error(outliers[0], column, message)

    def _make_ambiguity_error(self, role: str, flags: str) -> ValueError:
        return ValueError(
            f"It is unclear which columns of {self.table.source} are the {role}. Name them with {flags}. "
            f"It has {self.table.describe_columns()}."
        )


@dataclass(frozen=True)
class ColumnOptions:
    """The options of `prepare_table` that refer to columns."""

    labels: ColumnSpec
    one_of: ColumnSpec
    sign_of: ColumnSpec
    inputs: Mapping[ModalityKind, ColumnSpec]
    features: Mapping[str, ColumnSpec]
    key: ColumnSpec
    conversation: ColumnSpec
    order: ColumnSpec
    speaker: ColumnSpec
    id: ColumnSpec
    split_column: ColumnSpec
    group: ColumnSpec
    infer_features: bool = False

    @property
    def referenced_names(self) -> list[str]:
        """All names, positions and patterns in the options, including the fields of path templates."""
        specs = [self.labels, self.one_of, self.sign_of, *self.inputs.values(), *self.features.values()]
        specs += [self.key, self.conversation, self.order, self.speaker, self.id, self.split_column, self.group]
        items = chain.from_iterable(map(_to_strings, specs))
        return [name for item in items for name in get_template_fields(item) or split_names(item)]

    @property
    def expected_columns(self) -> list[str]:
        """The names that identify the header row."""
        names = [name for name in self.referenced_names if not name.isdecimal()]
        return names or list(DEFAULT_EXPECTED_COLUMNS)


@dataclass
class ColumnRoles:
    """The resolved columns of each option in `ColumnOptions`, and the `unused` columns."""

    labels: list[str]
    one_of: list[str]
    sign_of: list[str]
    inputs: dict[ModalityKind, list[str]]
    features: dict[str, list[str]]
    key: str | None
    conversation: list[str]
    order: str | None
    speaker: str | None
    id: str | None
    split_columns: list[str]
    group: list[str]
    unused: list[str]

    @property
    def label_columns(self) -> list[str]:
        """The columns of all three label options."""
        return [*self.labels, *self.one_of, *self.sign_of]


def assign_column_roles(
    tables: Sequence[Table], options: ColumnOptions, notes: list[str], *, has_array_files: bool
) -> ColumnRoles:
    """Resolve `options` against the first table, and infer the label and input columns that they leave open.

    Args:
        tables: The source's tables. The columns of path templates are added to each.
        options: The user's options.
        notes: Receives sentences for the log about what was inferred.
        has_array_files: Whether array files provide features, so that no input column is required.

    Raises:
        ValueError: If a column does not exist, a role is ambiguous, or a column is both an input and a label.
    """
    media_specs = [item for kind in MEDIA_KINDS for item in _to_strings(options.inputs.get(kind))]
    for table in tables:
        table.add_template_columns([item for item in media_specs if not table.find_column(item)])
    table = tables[0]
    names = options.referenced_names
    selector = ColumnSelector(table, first_position=0 if "0" in names else 1)
    roles = _select_roles(selector, options)

    if not roles.label_columns:
        roles.labels = selector.mark_used(selector.infer_label_columns())
        notes.append(f"Found the labels in {format_list(roles.labels)}. --labels and --one-of choose others.")
    array_columns = selector.mark_used(selector.find_array_columns()) if options.infer_features else []
    if not (has_array_files or roles.features or any(roles.inputs.values())):
        roles.inputs |= selector.infer_input_columns(required=not array_columns)
        input_columns = selector.mark_used(list(chain(*roles.inputs.values(), array_columns)))
        notes.append(f"Found the inputs in {format_list(input_columns)}. --text and its like choose others.")
    roles.features |= {column: [column] for column in array_columns}
    roles.id = roles.id or find_id_column(table, selector.unused_columns)
    roles.unused = [column for column in selector.unused_columns if column != roles.id and column not in names]

    leaked_columns = set(roles.label_columns) & {
        *chain(*roles.inputs.values(), *roles.features.values()),
        roles.speaker,
    }
    if leaked_columns:
        raise ValueError(
            f"The column {format_list(sorted(leaked_columns))} is both an input and a label. Use it as one of them."
        )
    if roles.conversation and not roles.inputs["text"]:
        raise ValueError("Context consists of the neighbours' texts. Name their column with --text.")
    if any(name.isdecimal() for name in names):
        table.check_header()
        first_row = "data" if table.is_headerless else "the header (else pass --no-header)"
        notes.append(f"Column positions count from {selector.first_position}, and the first row is {first_row}.")
    if roles.unused:
        notes.append(f"Columns not used: {format_list(roles.unused, 10)}.")
    return roles


def _select_roles(selector: ColumnSelector, options: ColumnOptions) -> ColumnRoles:
    """Select in the order of precedence, since a glob pattern skips the columns that are selected before it."""
    key = selector.select_column(options.key)
    order = selector.select_column(options.order)
    id_column = selector.select_column(options.id)
    speaker = selector.select_column(options.speaker)
    conversation = selector.select_columns(options.conversation)
    group = selector.select_columns(options.group)
    split_columns = selector.select_columns(options.split_column)
    selector.mark_used(list(filter(None, map(selector.table.find_column, ("id", "split")))))
    inputs = {kind: selector.select_columns(spec) for kind, spec in options.inputs.items()}
    one_of = selector.select_columns(options.one_of)
    sign_of = selector.select_columns(options.sign_of)
    labels = selector.select_columns(options.labels)
    split_columns = split_columns or selector.mark_used(find_split_columns(selector.table, selector.unused_columns))
    features = {name: selector.select_columns(spec) for name, spec in options.features.items()}
    return ColumnRoles(
        labels,
        one_of,
        sign_of,
        inputs,
        features,
        key,
        conversation,
        order,
        speaker,
        id_column,
        split_columns,
        group,
        [],
    )


def find_id_column(table: Table, candidates: Iterable[str]) -> str | None:
    """Return the column `id` or, in a table without a header, the only candidate whose cells are distinct tokens."""
    if not table.is_headerless:
        return table.find_column("id")
    columns = [
        column
        for column in candidates
        if len({text for text in table.get_texts(column) if re.fullmatch(r"[^\s,]+", text)}) == len(table)
    ]
    return columns[0] if len(columns) == 1 else None


def find_split_columns(table: Table, candidates: Sequence[str]) -> list[str]:
    """Return the column `split`, or else the candidates whose cells appear to state splits."""

    def is_binary(column: str) -> bool:
        return all(normalize_name(text) in BINARY_VALUES for text in table.get_texts(column))

    def is_split_flag(column: str) -> bool:
        """A binary column `is_test`, or `train` unless other binary columns suggest that it is a label."""
        if not find_split_in_name(column) or not is_binary(column):
            return False
        if normalize_name(column).startswith("is"):
            return True
        other_columns = (name for name in candidates if not find_split_in_name(name))
        return normalize_split_name(column) in ("train", "test") and not any(map(is_binary, other_columns))

    def is_split_column(column: str) -> bool:
        if column in table.media_kinds:
            return False
        if normalize_name(column) in LABEL_COLUMNS or len(set(map(str, table.get_cells(column)[:100]))) > 10:
            return False
        split_counts: Counter[str | None] = Counter()
        for text, count in Counter(table.get_texts(column)).items():
            split_counts[find_split_in_name(text) if len(text) < 20 else None] += count
        return (
            is_split_flag(column)
            or (normalize_name(column) in SPLIT_COLUMNS and None not in split_counts)
            or ("train" in split_counts and len(split_counts.keys() - {None}) > 1)
            or len(table) / 2 < split_counts["train"] < len(table)
        )

    column = table.find_column("split")
    return [column] if column else list(filter(is_split_column, candidates))

"""Opens a file, a directory of splits, a `datasets` object or a Hub id as one sequence of rows."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.formatting import format_list
from ..files import READABLE_SUFFIXES, is_ignored_name
from ..schema import SPLITS, find_split_in_name, normalize_split_name
from ..strings import normalize_name
from .reading import DEFAULT_READ_OPTIONS, ReadOptions, Source, read_table
from .table import Table

SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")
LABEL_NAME_FILES = ("labels.txt", "emotions.txt", "classes.txt", "label_names.txt")

# The split that a source's name implies, if any, and the source.
_NamedSource = tuple[str | None, Source]


@dataclass
class TableCollection:
    """Concatenated tables. A row index counts through all of them.

    Attributes:
        splits: The split that each table's name implies, if any.
        notes: Sentences for the log.
    """

    tables: list[Table]
    splits: list[str | None]
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.tables))

    def get_texts(self, name: str) -> list[str]:
        """See `Table.get_texts`."""
        return [text for table in self.tables for text in table.get_texts(name)]

    def get_cells(self, name: str) -> list[Any]:
        """See `Table.get_cells`."""
        return [cell for table in self.tables for cell in table.get_cells(name)]

    def get_numbers(self, name: str) -> np.ndarray:
        """See `Table.get_numbers`."""
        return np.concatenate([table.get_numbers(name) for table in self.tables])

    def join_columns(self, columns: Sequence[str]) -> list[str]:
        """Return each row's composite key from `columns`, or "" if all its cells are empty."""
        if not columns:
            return [""] * len(self)
        return [" / ".join(texts) if any(texts) else "" for texts in zip(*map(self.get_texts, columns), strict=True)]

    def get_class_names(self, name: str) -> list[str] | None:
        """Return the label names of a `ClassLabel` column, or None for any other column."""
        return next((table.class_names[column] for table, column in self._find_class_columns(name)), None)

    def set_class_names(self, name: str, class_names: Sequence[str]) -> None:
        """Renumber a `ClassLabel` column in every table, so that its ids index `class_names`."""
        for table, column in self._find_class_columns(name):
            if table.class_names[column] != class_names:
                table.remap_class_ids(column, class_names)

    def unify_class_labels(self) -> None:
        """Give each `ClassLabel` column the same names in all tables, since each file numbers its own."""
        for name in dict.fromkeys(name for table in self.tables for name in table.class_names):
            name_lists = [table.class_names[column] for table, column in self._find_class_columns(name)]
            if any(class_names != name_lists[0] for class_names in name_lists):
                spellings: dict[str, str] = {}
                for class_names in name_lists:
                    for class_name in class_names:
                        spellings.setdefault(normalize_name(class_name), class_name)
                self.set_class_names(name, list(spellings.values()))

    def make_error(self, row_index: int, name: str, message: str) -> ValueError:
        """See `Table.make_error`."""
        for table in self.tables:
            if row_index < len(table):
                break
            row_index -= len(table)
        return table.make_error(row_index, name, message)

    def _find_class_columns(self, name: str) -> list[tuple[Table, str]]:
        columns = [(table, table.find_column(name)) for table in self.tables if table.class_names]
        return [(table, column) for table, column in columns if column and column in table.class_names]


def open_tables(
    source: Source | Mapping[str, Source],
    expected_columns: Collection[str] = (),
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    config: str | None = None,
) -> TableCollection:
    """Read all tables of `source`, in the order train, validation, test.

    Args:
        source: A table, a directory, a Hub id, or a mapping from split name to table.
        expected_columns: See `read_table`.
        options: How to read each file.
        config: The config of a Hub data set.

    Raises:
        ValueError: If the source has no rows, or it is ambiguous which files are its splits.
    """
    notes: list[str] = []
    named_sources = _list_sources(_load_dataset_source(source, config), notes)
    collection = TableCollection([], [], notes)
    for split, split_source in sorted(named_sources, key=lambda pair: SPLITS.index(pair[0] or "train")):
        table = read_table(split_source, expected_columns, options)
        notes += table.notes
        if len(table):
            collection.tables.append(table)
            collection.splits.append(split)
    if not collection.tables:
        raise ValueError("The source has no rows in train, validation or test. Pass a table with at least one.")
    collection.unify_class_labels()
    return collection


def read_source_splits(collection: TableCollection, columns: Sequence[str], *, strict: bool) -> list[str | None]:
    """Return the split that the source gives each row, in a column or by a file name, or None.

    Args:
        collection: The tables.
        columns: The candidates for the split column.
        strict: Whether to raise `ValueError` for several candidates, an unknown split name or a contradiction.
    """
    if len(columns) > 1 and strict:
        raise ValueError(
            f"The columns {format_list(columns)} all name splits. Choose a --split-column, or use --resplit."
        )
    splits: list[str | None] = []
    for table, table_split in zip(collection.tables, collection.splits, strict=True):
        if not columns or (table_split and not table.find_column(columns[0])):
            splits += [table_split] * len(table)
            continue
        for row_index, split in enumerate(map(normalize_split_name, table.get_texts(columns[0]))):
            if strict and split is None:
                message = f"is none of {', '.join(SPLITS)}. Correct it, or use --resplit"
                raise table.make_error(row_index, columns[0], message)
            if strict and table_split not in (None, "train", split) and len(collection.tables) > 1:
                message = f"disagrees with the name of the split, {table_split}. Correct one"
                raise table.make_error(row_index, columns[0], message)
            splits.append(split)
    return splits


def _load_dataset_source(source: Source | Mapping[str, Source], config: str | None) -> Source | Mapping[str, Source]:
    """Load a Hub id or the output of `save_to_disk`. Any other source is returned as it is."""
    if isinstance(source, str) and _is_hub_id(source):
        from datasets import load_dataset

        return load_dataset(source, config)
    if isinstance(source, str | Path) and any(Path(source, name).exists() for name in SAVE_TO_DISK_FILES):
        from datasets import load_from_disk

        return load_from_disk(str(source))
    return source


def _is_hub_id(source: str) -> bool:
    path = Path(source)
    has_hub_form = bool(re.fullmatch(r"[\w.-]+/[\w.-]+", source))
    return has_hub_form and not path.parent.exists() and path.suffix not in READABLE_SUFFIXES


def _list_sources(source: Source | Mapping[str, Source], notes: list[str]) -> list[_NamedSource]:
    if isinstance(source, Mapping):
        named_sources = [(find_split_in_name(str(name)), table) for name, table in source.items()]
        unknown_names = [name for name in source if not find_split_in_name(str(name))]
        if len(named_sources) == 1 or not unknown_names:
            return named_sources
        notes.append(f"Left out, as neither train, validation nor test: {format_list(unknown_names)}.")
        return [(split, table) for split, table in named_sources if split]
    if not isinstance(source, str | Path):
        return [(None, source)]
    if Path(source).is_dir():
        return _list_directory(Path(source), notes)
    return [(find_split_in_name(Path(source).stem), source)]


def _list_directory(directory: Path, notes: list[str]) -> list[_NamedSource]:
    """Return the tables whose file name or subdirectory names a split, or else the directory's only table."""

    def find_tables(pattern: str) -> list[Path]:
        paths = (path for path in sorted(directory.glob(pattern)) if path.suffix.lower() in READABLE_SUFFIXES)
        return [path for path in paths if not is_ignored_name(path.name) and path.name.lower() not in LABEL_NAME_FILES]

    top_level_paths = find_tables("*")
    splits = {path: find_split_in_name(path.stem) for path in top_level_paths}
    unnamed_paths = [path for path, split in splits.items() if not split and path.suffix.lower() != ".txt"]
    if not any(splits.values()):
        if len(unnamed_paths) == 1:
            return [(None, unnamed_paths[0])]
        splits = {path: find_split_in_name(f"{path.parent.name} {path.stem}") for path in find_tables("*/*")}
    if not any(splits.values()):
        names = format_list(path.name for path in top_level_paths) or "none"
        raise ValueError(
            f"{directory} has no tables named train, validation or test (it has {names}). Rename them, or pass "
            "one file."
        )

    named_sources: list[_NamedSource] = []
    paths_by_stem: dict[str, dict[str, Path]] = defaultdict(dict)  # for each split; shards differ only in numbers
    for path, split in splits.items():
        if not split:
            continue
        relative_path = path.relative_to(directory)
        paths_by_stem[split][re.sub(r"\d+-of-\d+(-[0-9a-f]+)?|\d+", "", str(relative_path))] = relative_path
        if len(paths_by_stem[split]) > 1:
            raise ValueError(
                f"{directory} has two tables for {split}: {format_list(paths_by_stem[split].values())}. If they are "
                "parallel files, with the texts in one and the labels in the other, join them into one table with a "
                "row for each text. Otherwise move one away."
            )
        named_sources.append((split, path))
    if unnamed_paths:
        names = format_list(path.name for path in unnamed_paths)
        notes.append(f"Left out, as neither train, validation nor test: {names}.")
    return named_sources

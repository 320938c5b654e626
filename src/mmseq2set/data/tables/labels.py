"""Detects what each label column holds and reads it, together with the labels' names and descriptions."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...utils.formatting import format_list
from ..labels.blocks import ErrorFactory, LabelBlock, LabelOptions, concatenate_blocks
from ..labels.cells import LABEL_SEPARATORS, ParsedCell, is_number, parse_cell
from ..labels.lists import read_label_lists
from ..labels.ratings import read_rating_cells, read_rating_matrix
from ..strings import BOOLEAN_DIGITS, NUMBER_PATTERN, is_null, normalize_name, normalize_rating
from .columns import BINARY_VALUES, LABEL_COLUMNS, UNRATED_MARKERS, split_names
from .reading import ReadOptions, Source, read_lines, read_table
from .sources import LABEL_NAME_FILES, TableCollection
from .table import Table, is_list

SIGN_LABELS = ("negative", "neutral", "positive")
MAX_DESCRIPTION_CHARACTERS = 2000
# The columns in which Prodigy, Mechanical Turk and Label Studio withdraw a row's annotation, and their values for it.
REJECTION_VALUES_BY_COLUMN = {
    "answer": {"reject", "ignore"},
    "assignmentstatus": {"rejected"},
    "was_cancelled": {"true"},
}
# The names of other columns that judge an annotation, if their values are verdicts.
_VERDICT_COLUMN = re.compile(r"(?:is_?)?(?:accept(?:ed)?|approved?|correct|valid|keep)|.*(?:verdict|status|review)")
_POSITIVE_VERDICTS = {"accept", "accepted", "approved", "correct", "1", "true", "yes", "y"}
_NEGATIVE_VERDICTS = {"reject", "rejected", "ignore", "ignored", "incorrect", "wrong", "0", "false", "no", "n"}


def read_labels(
    collection: TableCollection,
    multi_label_columns: Sequence[str],
    single_label_columns: Sequence[str],
    signed_columns: Sequence[str],
    options: LabelOptions,
) -> LabelBlock:
    """Read all label columns. What was inferred is appended to `collection.notes`.

    Args:
        collection: The tables.
        multi_label_columns: Columns of ratings for one label each, and columns that list labels.
        single_label_columns: Columns with exactly one label a row. Each becomes a group.
        signed_columns: Numeric columns. The sign of each becomes a group of `SIGN_LABELS`.
        options: The label options.

    Raises:
        ValueError: For the first cell that is invalid or ambiguous.
    """
    # Label Studio gives a row an annotation id only after somebody has rated it.
    if not options.blank and all(_is_filled_column(table, "annotation_id") for table in collection.tables):
        options = replace(options, blank="none")
    is_only_column = len(multi_label_columns) == 1
    rating_columns = [
        column for column in multi_label_columns if _is_rating_column(collection, column, is_only_column, options)
    ]
    blocks = [_read_rating_columns(collection, rating_columns, options)] if rating_columns else []

    list_columns = [column for column in multi_label_columns if column not in rating_columns]
    column_sets: list[tuple[list[str], str | None]] = [(list_columns, None)] if list_columns else []
    column_sets += [([column], column) for column in single_label_columns]
    blocks += _read_list_columns(collection, column_sets, options)
    blocks += [_read_signs(collection, column, options) for column in signed_columns]

    labels = concatenate_blocks(blocks, options.rename)
    if options.soft and labels.soft_labels is None:
        raise ValueError("--soft-labels needs a value from 0 to 1 for each label, and the table has none. Remove it.")
    return labels


def read_label_column(table: Table, column: str, label_names: Sequence[str]) -> LabelBlock:
    """Read one column of label sets, such as predictions, in which a blank is the empty set. See `read_labels`."""
    return read_labels(
        TableCollection([table], [None]), [column], (), (), LabelOptions(list(label_names), blank="none")
    )


def read_label_names(names: str | Path | Sequence[str], encoding: str | None = None) -> list[str]:
    """Return the names in a sequence, in `"a,b"`, or in a file with one name a line.

    Raises:
        ValueError: If the file is missing or empty.
    """
    if not isinstance(names, str | Path):
        return split_names(names)
    is_file = os.path.isfile(names)  # noqa: PTH113 (a long list of names is no valid path)
    if isinstance(names, str) and "," in names and not is_file:
        return split_names(names)
    tables = read_lines(Path(names), "name", encoding) if is_file else ()
    label_names = [name for table in tables for name in table.get_texts("name")]
    if not label_names:
        raise ValueError(f"{names} is not a file of label names. Pass a file with one name a line, or A,B,...")
    return label_names


def is_single_label_column(collection: TableCollection, column: str, options: LabelOptions) -> bool:
    """Return whether `column` is a scalar `ClassLabel`, and no row of it means the empty set."""
    if not collection.get_class_names(column):
        return False
    cells = collection.get_cells(column)
    return not any(map(is_list, cells)) and (options.blank == "unknown" or not any(map(is_null, cells)))


def check_label_columns_filled(collection: TableCollection, columns: Sequence[str], options: LabelOptions) -> None:
    """Raise `ValueError` if nobody has filled in the label columns, or one that must list the label names."""
    blank_columns = [column for column in columns if not any(collection.get_texts(column))]
    if len(blank_columns) < len(columns):
        blank_columns = [name for name in blank_columns if normalize_name(name) in LABEL_COLUMNS and not options.names]
    if blank_columns:
        raise ValueError(
            f"No row of {collection.tables[0].source} has a label: the column {format_list(blank_columns)} is empty. "
            "Fill in the labels of some rows, or choose other columns with --labels or --one-of."
        )


def check_annotation_verdicts(
    collection: TableCollection, unused_columns: Sequence[str], labels: LabelBlock, duplicate_keys: Sequence[str]
) -> None:
    """Raise `ValueError` if an unused column rejects some rows' labels, which would be read as ground truth.

    That is a column of `REJECTION_VALUES_BY_COLUMN`, or a column of verdicts. The latter has a name such as
    `accepted`, or is in a table that has a row for each pair of an input and a label.
    """
    pairs = {(key, *label_ids) for key, label_ids in zip(duplicate_keys, labels.positive_ids, strict=True)}
    is_long_format = len(pairs) == len(duplicate_keys) >= 2 * len(set(duplicate_keys)) and {
        len(label_ids) for label_ids in labels.positive_ids
    } == {1}
    for column in unused_columns:
        rejection_values = REJECTION_VALUES_BY_COLUMN.get(normalize_name(column), set())
        may_hold_verdicts = is_long_format or _VERDICT_COLUMN.fullmatch(normalize_name(column))
        for table in collection.tables:
            if not (rejection_values or may_hold_verdicts) or not table.find_column(column):
                continue
            values = list(map(normalize_name, table.get_texts(column)))
            are_verdicts = set() < set(values) - {"", *_NEGATIVE_VERDICTS} <= _POSITIVE_VERDICTS
            if may_hold_verdicts and are_verdicts:
                rejection_values = rejection_values | _NEGATIVE_VERDICTS
            for row_index, value in enumerate(values):
                if value in rejection_values:
                    message = (
                        "rejects the row's annotation, which would be read as a true label. Write one row for each "
                        "input, with only its accepted labels, or with 1, 0 or NA in a column for each label. If the "
                        "column is not about the labels, remove it"
                    )
                    raise table.make_error(row_index, column, message)


def count_label_conflicts(labels: LabelBlock, duplicate_keys: Sequence[str]) -> int:
    """Return the number of rows in sets of duplicates in which a label is positive once and negative once."""
    row_indices_by_key = defaultdict(list)
    for row_index, key in enumerate(duplicate_keys):
        row_indices_by_key[key].append(row_index)
    conflict_count = 0
    for row_indices in row_indices_by_key.values():
        positive_ids = {label_id for index in row_indices for label_id in labels.positive_ids[index]}
        if any(positive_ids.difference(labels.positive_ids[i], labels.unrated_ids[i]) for i in row_indices):
            conflict_count += len(row_indices)
    return conflict_count


def read_descriptions(source: Source | Mapping[str, str], encoding: str | None) -> dict[str, str]:
    """Return the description of each label, from a mapping or a table with the columns `label` and `description`.

    Raises:
        ValueError: If a description has no label or is too long, or a label has two.
    """
    if isinstance(source, Mapping):
        return dict(source)
    table = read_table(source, ["label", "description"], ReadOptions(encoding))
    entries: dict[str, tuple[str, str]] = {}
    for row_index, (name, text) in enumerate(
        zip(table.get_texts("label"), table.get_texts("description"), strict=True)
    ):
        if text and not name:
            raise table.make_error(row_index, "label", "has a description beside it. Fill it in")
        if len(text) > MAX_DESCRIPTION_CHARACTERS:
            message = f"is over {MAX_DESCRIPTION_CHARACTERS:,} characters. Shorten it"
            raise table.make_error(row_index, "description", message)
        if name and entries.setdefault(normalize_name(name), (name, text))[1] != text:
            raise table.make_error(row_index, "label", "has two descriptions. Keep one")
    return dict(entries.values())


def match_descriptions(
    labels: LabelBlock,
    descriptions: Mapping[str, str],
    rename: Mapping[str, str | None],
    multi_label_columns: Sequence[str],
    notes: list[str],
) -> dict[str, str]:
    """Return the non-empty descriptions by the names in `labels`.

    A described label that no row has is added to `labels` if the cells list the labels by name. Otherwise it is left
    out, and reported in `notes`.

    Raises:
        ValueError: If no described label is among `labels`.
    """
    new_names = {normalize_name(old_name): new_name for old_name, new_name in rename.items()}
    labels_by_name = defaultdict(list)
    for label in labels.names:
        for spelling in {label, label.rpartition(":")[2]}:  # with and without the group's prefix
            labels_by_name[normalize_name(spelling)].append(label)
    matched: dict[str, str] = {}
    unmatched: dict[str, str] = {}
    for described_name, text in descriptions.items():
        name = new_names.get(normalize_name(described_name), described_name)
        if name and normalize_name(name) in labels_by_name:
            matched |= dict.fromkeys(labels_by_name[normalize_name(name)], text)
        elif name:
            unmatched[name] = text
    if descriptions and not matched:
        raise ValueError(
            f"--label-descriptions names {format_list(unmatched, 5)}, but the labels are {format_list(labels.names)}."
        )

    if unmatched:
        # A label without a rating column was never rated, and with several groups its own group would be a guess.
        label_names = set(map(normalize_name, [*labels.names, *rename]))
        has_rating_columns = not label_names.isdisjoint(map(normalize_name, multi_label_columns))
        if has_rating_columns or len(labels.groups) + bool(multi_label_columns) > 1:
            notes.append(f"These described labels are not in the table, and are left out: {format_list(unmatched)}.")
        else:
            labels.add_labels(list(unmatched))
            matched |= unmatched
    return {name: text for name, text in matched.items() if text}


def _is_filled_column(table: Table, name: str) -> bool:
    return bool(table.find_column(name)) and all(table.get_texts(name))


def _create_error_factory(collection: TableCollection, columns: Sequence[str]) -> ErrorFactory:
    return lambda row_index, column_index, message: collection.make_error(row_index, columns[column_index], message)


def _find_label_name_file(collection: TableCollection) -> Path | None:
    """Return the file of label names in the directory of the first table."""
    directory = collection.tables[0].directory
    paths = (directory / name for name in LABEL_NAME_FILES)
    return next(filter(Path.is_file, paths), None) if directory.is_absolute() else None


def _is_rating_column(collection: TableCollection, column: str, is_only_column: bool, options: LabelOptions) -> bool:
    """Return whether a column rates one label, as opposed to listing each row's labels."""
    if any(map(is_list, collection.get_cells(column))) or (is_only_column and options.names):
        return False
    class_names = collection.get_class_names(column)
    if class_names:
        digits = [BOOLEAN_DIGITS.get(name.lower(), name) for name in class_names]
        if is_only_column or sorted(digits) != ["0", "1"]:
            return False
        collection.set_class_names(column, class_names if digits[0] == "0" else class_names[::-1])
        return True

    texts = list(map(normalize_rating, collection.get_texts(column)))
    counts = Counter(text for text in texts if text not in UNRATED_MARKERS)
    numeric_texts = {
        text for text in counts if text in BOOLEAN_DIGITS or re.fullmatch(NUMBER_PATTERN, text.replace(",", "."))
    }
    if not is_only_column:
        numeric_count = sum(counts[text] for text in numeric_texts)
        return 2 * len(numeric_texts) >= len(counts) or 2 * numeric_count > counts.total()

    has_name_file = _find_label_name_file(collection) is not None
    if len(numeric_texts) == len(counts):
        if options.threshold is not None or any(re.search(r"\.\d*[1-9]", text) for text in counts):
            return True
        if counts.keys() <= BINARY_VALUES:
            return not {"x", "y"} <= counts.keys()
        comma_texts = [text for text in counts if "," in text]
        are_fractions = all(re.fullmatch(r"[01]|0,\d+", text) for text in counts) and comma_texts != ["0,1"]
        if comma_texts and (collection.tables[0].decimal_comma or are_fractions) and not has_name_file:
            message = "may be two labels or an intensity. Pass --label-names or --label-threshold"
            raise collection.make_error(texts.index(comma_texts[0]), column, message)
    # The integers of a single column are label ids, unless so few differ from 0 and 1 that those may be errors.
    outliers = [text for text in counts if text not in BINARY_VALUES]
    are_rare = 5 * sum(counts[text] for text in outliers) <= counts.total()
    if outliers and (are_rare or set(outliers) <= {"9", "99", "999"}) and not (has_name_file or options.separator):
        message = "is not 0 or 1. Correct it, or pass --one-of or --label-names if the values are labels"
        raise collection.make_error(texts.index(outliers[0]), column, message)
    return False


def _read_rating_columns(collection: TableCollection, columns: list[str], options: LabelOptions) -> LabelBlock:
    ratings = np.column_stack([collection.get_numbers(column) for column in columns])
    table_ends = np.cumsum([len(table) for table in collection.tables])
    for table_end, table_ratings in zip(table_ends, np.split(np.nan_to_num(ratings), table_ends[:-1]), strict=True):
        body = table_ratings[:-1]
        last_row = table_ratings[-1]
        if len(body) > 2 and last_row.max() > body.max() and np.allclose(last_row, body.sum(axis=0), rtol=0.01):
            message = "is the sum of the rows above it. Remove the total row"
            raise collection.make_error(table_end - 1, columns[last_row.argmax()], message)
    blank_mask = np.isnan(ratings)
    for index in np.flatnonzero(blank_mask.any(axis=0)):
        blank_mask[:, index] = [text.lower() in ("", "none") for text in collection.get_texts(columns[index])]
    return read_rating_matrix(columns, ratings, blank_mask, options, _create_error_factory(collection, columns))


def _read_list_columns(
    collection: TableCollection, column_sets: list[tuple[list[str], str | None]], options: LabelOptions
) -> list[LabelBlock]:
    """Return a block for each `(columns, group)`, whose columns share their labels."""
    for columns, _ in column_sets:
        _align_class_names(collection, columns, options.names)
    parsed_sets = [
        [_parse_column(collection, column, options, group) for column in columns] for columns, group in column_sets
    ]
    has_ids = [
        all(map(is_number, {token for cells in parsed_columns for cell in cells for token in cell or ()}))
        for parsed_columns in parsed_sets
    ]
    if options.names and sum(has_ids) != 1 and len(column_sets) != 1:
        raise ValueError("--label-names needs exactly one column of label numbers. Write the names in the table.")

    blocks = []
    for (columns, group), parsed_columns, is_numeric in zip(column_sets, parsed_sets, has_ids, strict=True):
        class_names = collection.get_class_names(columns[0])
        names = (options.names if is_numeric or len(column_sets) == 1 else None) or class_names
        if names is None and is_numeric:
            name_file = _find_label_name_file(collection) if sum(has_ids) == 1 else None
            if name_file:
                names = read_label_names(name_file)
                collection.notes.append(f"Label names are from {name_file.name}, whose first line is number 0.")
            else:
                collection.notes.append(
                    f"The labels in {format_list(columns)} are named by their numbers. See --label-names."
                )
        block_options = replace(options, names=names)
        make_error = _create_error_factory(collection, columns)
        block = None
        if len(columns) == 1 and not class_names:
            block = read_rating_cells(parsed_columns[0], block_options, group, make_error)
        if block is None:
            block = read_label_lists(parsed_columns, block_options, group, make_error, is_class_label=bool(class_names))
        blocks.append(block)
    return blocks


def _align_class_names(collection: TableCollection, columns: list[str], label_names: list[str] | None) -> None:
    """Give the `ClassLabel` columns among `columns` one numbering, which is that of `label_names` if they cover it."""
    spellings = {normalize_name(name): name for column in columns for name in collection.get_class_names(column) or ()}
    is_covered = label_names and spellings.keys() <= set(map(normalize_name, label_names))
    if is_covered or len(columns) > 1:
        for column in columns:
            collection.set_class_names(column, (label_names if is_covered else None) or list(spellings.values()))


def _parse_column(
    collection: TableCollection, column: str, options: LabelOptions, group: str | None
) -> list[ParsedCell]:
    separators = [options.separator] if options.separator else list(LABEL_SEPARATORS)
    if group:
        separators = []
    declared_names = [*(options.names or ()), *options.rename, *(collection.get_class_names(column) or ())]
    names = set(map(normalize_name, declared_names))
    parsed_by_text: dict[str, ParsedCell] = {}
    parsed_cells = []
    for row_index, cell in enumerate(collection.get_cells(column)):
        try:
            if isinstance(cell, str) and cell not in parsed_by_text:
                parsed_by_text[cell] = parse_cell(cell, separators, names)
            parsed_cells.append(parsed_by_text[cell] if isinstance(cell, str) else parse_cell(cell, separators, names))
        except ValueError as error:
            raise collection.make_error(row_index, column, str(error)) from None
    return parsed_cells


def _read_signs(collection: TableCollection, column: str, options: LabelOptions) -> LabelBlock:
    values = collection.get_numbers(column)
    cells: list[ParsedCell] = [None if np.isnan(value) else [SIGN_LABELS[int(np.sign(value)) + 1]] for value in values]
    names = [name for name in SIGN_LABELS if [name] in cells]
    return read_label_lists([cells], replace(options, names=names), column, _create_error_factory(collection, [column]))

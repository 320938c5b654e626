"""Finds the title, the header and the data rows in a grid of cells, which is a delimited file or a worksheet."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import pandas as pd

from ..strings import MISSING_VALUE_MARKERS, normalize_name
from .table import STRING_DTYPE, Table

SAMPLE_ROWS = 200
MAX_HEADER_ROWS = 100
MAX_DETECTED_HEADER_ROWS = 4
CHUNK_CELLS = 1 << 18

# A number, a date or a time of day.
_NUMERIC_CELL = re.compile(r"[-+]?\d[\d.,;:/ T+-]*(?:Z|[AP]M)?")
_MEDIA_FILE_NAME = re.compile(r"\S+\.(?:wav|mp[34]|flac|ogg|png|jpe?g)")
# What Qualtrics and SurveyMonkey write in their additional header rows.
_SURVEY_HEADER_CELL = re.compile(r'\{"ImportId":.*|Open-Ended Response')
_QUESTION_CODE = re.compile(r"Q\d+(?:[._]\w+)?")
_COMMON_COLUMN_NAME = re.compile(
    r"(?:\w+_)?(?:text|sentence|utterance|transcript|comment|tweet|review|message|body|content|feedback|response"
    r"|post|title|subject|description|answer|input|query|question|label|name|user|author|category)s?(?:_\w+)?"
)


class GridRow(NamedTuple):
    """A row that is not empty.

    Attributes:
        row_number: The row's number in messages. In a delimited file it is the number of its first line.
        position: The row's number in a spreadsheet program, which counts empty rows but not line breaks in cells.
        texts: The cells as stripped strings.
        values: The cells with their stored types.
    """

    row_number: int
    position: int
    texts: list[str]
    values: Sequence[object]


@dataclass
class _Layout:
    """Where the header and the data are among a grid's first rows. `first_index` is the first row below any title."""

    first_index: int
    data_index: int
    names: list[str] = field(default_factory=list)
    aliases: dict[str, list[int]] = field(default_factory=dict)
    is_ambiguous: bool = False


def iter_grid_tables(
    rows: Iterator[GridRow],
    path: Path,
    expected_columns: Collection[str],
    *,
    header: bool | None,
    header_rows: int | None,
    is_worksheet: bool,
) -> Iterator[Table]:
    """Yield the data rows of a grid in chunks of about `CHUNK_CELLS` cells.

    Args:
        rows: The rows of the grid.
        path: The file that they are from.
        expected_columns: Names or patterns that the header may have.
        header: See `ReadOptions`.
        header_rows: See `ReadOptions`.
        is_worksheet: Whether cells have types, and rows may end before their trailing empty cells.

    Raises:
        ValueError: If the grid is empty, has undeclared header rows or repeated names, or a row has the wrong width.
    """
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        raise ValueError(f"{path} is empty. Pass a table with at least one row.")
    texts = [row.texts for row in sample]
    if header_rows and header_rows > 1:
        layout = _read_multirow_header(texts, sum(row.position <= header_rows for row in sample), path)
    else:
        layout = _detect_layout(texts, expected_columns, header, is_worksheet)
    if header is not False:
        _reject_extra_header_rows(sample, layout, path, use_heuristics=header_rows is None)

    first_row = sample[layout.first_index]
    width = max(map(len, texts[layout.first_index :])) if is_worksheet else len(first_row.texts)
    min_width = 0 if is_worksheet else _get_extent(first_row.texts)
    names = [name or str(position) for position, name in enumerate(_pad_cells(layout.names, width), 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
    aliases = {alias: [names[index] for index in indices] for alias, indices in layout.aliases.items()}
    notes = (
        [f"The rows above row {first_row.row_number} of {path.name} are read as a title."] if layout.first_index else []
    )
    # Concatenated files repeat their header. In a single column, such a row may be a text.
    header_texts = texts[layout.first_index : layout.data_index] if width > 1 else []

    def create_table(chunk: dict[int, list[object]]) -> Table:
        frame = pd.DataFrame(list(chunk.values()), list(chunk), names, dtype=object if is_worksheet else STRING_DTYPE)
        return Table(frame, str(path), column_aliases=aliases, is_header_ambiguous=layout.is_ambiguous, notes=notes)

    chunk: dict[int, list[object]] = {}
    for row in chain(sample[layout.data_index :], rows):
        if len(row.texts) < min_width or any(row.texts[width:]):
            raise ValueError(
                f"{path}, row {row.row_number} has {len(row.texts)} cells, but row {first_row.row_number} has {width}. "
                "Complete the row, or put texts that contain the separator or a line break in quotation marks."
            )
        if len(chunk) * width >= CHUNK_CELLS:
            yield create_table(chunk)
            chunk = {}
        if row.texts not in header_texts:
            chunk[row.row_number] = [*row.values[:width], *[""] * (width - len(row.values))]
    yield create_table(chunk)


def count_name_matches(cells: Sequence[str], expected_columns: Collection[str]) -> int:
    """Return how many of `expected_columns`, which may be glob patterns, are among `cells`."""
    names = {normalize_name(cell) for cell in cells}
    patterns = {normalize_name(name) for name in expected_columns}
    glob_match_count = sum(
        any(fnmatchcase(name, pattern) and " " not in name for name in names) for pattern in patterns if "*" in pattern
    )
    return len(patterns & names) + glob_match_count


def _detect_layout(
    rows: list[list[str]], expected_columns: Collection[str], header: bool | None, is_worksheet: bool
) -> _Layout:
    """Locate a header of at most one row."""
    first_index = _find_first_row(rows, () if header is False else expected_columns)
    first_row = rows[first_index]
    body = rows[first_index + 1 :]
    if header or (header is None and count_name_matches(first_row, expected_columns)):
        return _Layout(first_index, first_index + 1, first_row)
    if header is None and not _is_data_row(first_row, body):
        return _Layout(first_index, first_index + 1, first_row, is_ambiguous=not _has_header_evidence(first_row, body))
    # Without a header, a shorter row above is no title but a data row whose last cells are empty.
    while first_index and (is_worksheet or len(rows[first_index - 1]) == len(first_row)):
        first_index -= 1
    return _Layout(first_index, first_index)


def _read_multirow_header(rows: list[list[str]], row_count: int, path: Path) -> _Layout:
    """Name the columns from the first `row_count` rows.

    A column is named by its top cell. If that cell spans several columns, as a survey question spans its options,
    each is named by the cell below. Every header cell is an alias for the columns under it.
    """
    if not row_count:
        raise ValueError(f"The header rows of {path} are empty. Correct --header-rows, which counts empty rows too.")
    first_index = next((index for index in range(row_count) if _get_extent(rows[index]) > 1), 0)
    columns = list(zip_longest(*rows[first_index:row_count], fillvalue=""))
    subheaders = [next(filter(None, cells[1:]), "") for cells in columns]
    spans: list[list[int]] = []
    for index, cells in enumerate(columns):
        if spans and not cells[0] and subheaders[index] and columns[spans[-1][0]][0]:
            spans[-1].append(index)
        else:
            spans.append([index])

    layout = _Layout(first_index, row_count)
    name_counts = Counter([*subheaders, *(cells[0] for cells in columns)])
    for span in spans:
        heading = columns[span[0]][0]
        for index in span:
            subheader = subheaders[index]
            if len(span) == 1 or not subheader:
                layout.names.append(heading or subheader)
            else:
                layout.names.append(subheader if name_counts[subheader] == 1 else f"{heading}: {subheader}")
            for alias in {heading, subheader} - {""}:
                layout.aliases.setdefault(normalize_name(alias), []).append(index)
    return layout


def _reject_extra_header_rows(sample: list[GridRow], layout: _Layout, path: Path, *, use_heuristics: bool) -> None:
    """Raise if the rows below the header look like more header rows, as survey exports have them."""
    rows = [row.texts for row in sample]
    first_row = rows[layout.first_index]
    start = max(layout.data_index, layout.first_index + 1)
    if not layout.names and any(map(_NUMERIC_CELL.fullmatch, first_row)):
        return
    for end in range(min(len(rows), start + MAX_DETECTED_HEADER_ROWS - 1), start, -1):
        body = rows[end:]
        if all(
            any(map(_SURVEY_HEADER_CELL.fullmatch, row)) or (use_heuristics and _is_header_row(row, first_row, body))
            for row in rows[start:end]
        ):
            position = sample[end - 1].position
            positions = (
                f"row {position} looks" if end - start == 1 else f"rows {sample[start].position} to {position} look"
            )
            alternative = ", or --header-rows 1 if the header has only one row" if use_heuristics else ""
            raise ValueError(
                f"{path} seems to have several header rows: {positions} like a part of the header. "
                f"Pass --header-rows {position}{alternative}."
            )


def _is_header_row(row: list[str], header: list[str], body: list[list[str]]) -> bool:
    """Return whether `row` resembles the `header` above it more than the `body` below it."""
    if row == header or any(map(_NUMERIC_CELL.fullmatch, row)):
        return False
    columns = [_get_column(body, index) for index in range(len(row))]
    names = _pad_cells(header, len(row))
    # Under a heading that spans several columns, the data may repeat the subheaders.
    is_subheader = any(cell and not name for cell, name in zip(row[1:], names[1:], strict=True))
    if is_subheader and not row[0] and names[0] and len(body) >= 2 and len(columns[0]) == len(body):
        return True
    if any(cell and cell in column for cell, column in zip(row, columns, strict=True)):
        return False
    if sum(bool(cell) and cell == name for cell, name in zip(row, names, strict=True)) >= 2:
        return True
    return any(
        _is_caption(cell, column, bool(_QUESTION_CODE.fullmatch(name)))
        for cell, column, name in zip(row, columns, names, strict=True)
    )


def _is_caption(cell: str, column: list[str], is_survey_question: bool) -> bool:
    """Return whether `cell` describes the non-empty cells of `column` instead of being one of them.

    Survey tools put the question's text below its code, such as `Q2`, so less evidence is needed there.
    """
    if cell.lower() in ("?", "-", "unknown", *MISSING_VALUE_MARKERS) or len(column) < 3:
        return False
    if all(map(_NUMERIC_CELL.fullmatch, column)):
        return not any(map(str.isdigit, cell)) or len(cell.split()) >= 3
    counts = Counter(column)
    if 2 * len(counts) > len(column):  # free text, not categories
        return False
    if "?" in cell:
        return not any("?" in value for value in counts)
    words = re.findall(r"\w+", cell.lower())
    vocabulary = re.findall(r"\w+", " ".join(counts).lower())
    is_phrase = len(words) >= 2 if is_survey_question else len(words) >= 3 and min(counts.values()) > 1
    return is_phrase and set(words).isdisjoint(vocabulary)


def _find_first_row(rows: Sequence[list[str]], expected_columns: Collection[str]) -> int:
    """Return the index of the table's first row. The rows above it are a title, which is narrower than the table."""
    extents = [_get_extent(cells) for cells in rows]
    typical_extent = min(max(mode(reversed(extents)), 2), max(extents))
    wide_index = next(index for index, extent in enumerate(extents) if extent >= typical_extent)
    # A data cell may equal a column name by chance, so a later row needs several matches to override the widths.
    match_counts = [count_name_matches(cells, expected_columns) for cells in rows]
    scores = [count if index <= wide_index or count > 1 else 0 for index, count in enumerate(match_counts)]
    return wide_index if scores[wide_index] == max(scores) else scores.index(max(scores))


def _is_data_row(row: list[str], body: list[list[str]]) -> bool:
    """Return whether `row` has a number, a date, a media file name, or a value that recurs in its column."""
    if _is_default_pandas_header(row):
        return False
    other_rows = [cells for cells in body if cells != row]
    return any(
        _NUMERIC_CELL.fullmatch(cell) or _MEDIA_FILE_NAME.fullmatch(cell) or cell in _get_column(other_rows, index)
        for index, cell in enumerate(row)
        if cell
    )


def _has_header_evidence(row: list[str], body: list[list[str]]) -> bool:
    """Return whether `row` has a common column name, or a word above a numeric column."""
    if _is_default_pandas_header(row) or any(_COMMON_COLUMN_NAME.fullmatch(cell.lower()) for cell in row):
        return True
    columns = (_get_column(body, index) for index, cell in enumerate(row) if cell.lower() not in MISSING_VALUE_MARKERS)
    return any(column and all(map(_NUMERIC_CELL.fullmatch, column)) for column in columns)


def _is_default_pandas_header(row: list[str]) -> bool:
    """pandas writes nothing above its index, and 0, 1, ... above unnamed columns."""
    names = row if row[0] else row[1:]
    return names == [str(index) for index in range(len(names))]


def _get_column(rows: list[list[str]], index: int) -> list[str]:
    """Return the non-empty cells of a column."""
    return [cells[index] for cells in rows if index < len(cells) and cells[index]]


def _get_extent(cells: Sequence[str]) -> int:
    """Return the position of the last non-empty cell, counted from 1."""
    return max(position for position, cell in enumerate(cells, 1) if cell)


def _pad_cells(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))

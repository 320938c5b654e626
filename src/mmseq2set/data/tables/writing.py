"""Writes rows as CSV, xlsx or JSON Lines, such that a spreadsheet never evaluates a user's text as a formula."""

import csv
import json
import math
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd

from ...utils.files import check_output_path, exit_on_sigterm, write_atomically
from ..labels.cells import LABEL_SEPARATORS
from ..strings import is_null

WRITABLE_SUFFIXES = (".csv", ".xlsx", ".jsonl")
MAX_XLSX_ROWS = 1_048_575
MAX_XLSX_COLUMNS = 16_384
MAX_XLSX_CHARACTERS = 32_767
MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 significant digits
MIN_XLSX_YEAR = 1900

Row = Mapping[str, object]
Cell = str | float | Decimal | date | time | timedelta | None

# Leading apostrophes match too, so that `unescape_formula` inverts `escape_formula` for every text.
_FORMULA = re.compile(r"[\s\x00']*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"'*[+-]?\d*[.,]?\d+([eE][+-]?\d+)?\s*")
# Characters that XML cannot hold, and an underscore that would be read as the start of their escape, `_x0001_`.
_XLSX_RESERVED = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
# Unpaired surrogates, except those that stand for the undecodable bytes of a file name, which must stay distinct.
_TEXT_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_UNICODE_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


def check_table_suffix(path: Path) -> None:
    """Raise `ValueError` unless `write_table` supports the suffix of `path`."""
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        raise ValueError(
            f"Cannot write {path.name} as a table. End its name with one of {', '.join(WRITABLE_SUFFIXES)}."
        )


def check_xlsx_row(row: Row, row_description: str) -> None:
    """Raise `ValueError`, naming `row_description` and the column, if a cell of `row` is too long for xlsx."""
    for column, value in row.items():
        cell = _to_cell(_to_builtin(value))
        length = len(_escape_xlsx_text(cell).encode("utf-16-le")) // 2 if isinstance(cell, str) else 0
        if length > MAX_XLSX_CHARACTERS:
            raise ValueError(
                f"{row_description}, column {column!r} has {length:,} characters, and an xlsx cell holds at most "
                f"{MAX_XLSX_CHARACTERS:,} characters. Write a .csv or .jsonl file instead."
            )


def write_table(
    path: str | os.PathLike[str], rows: Iterable[Row], *, overwrite: bool, get_rank: Callable[[str], int] | None = None
) -> None:
    """Write `rows` atomically, in the format that the suffix of `path` names.

    In xlsx, numbers, booleans, dates and times keep their types. In CSV and xlsx, a list of names is joined with
    commas. CSV has no types, so there a text that a spreadsheet would evaluate gets a leading `'`, which
    `read_table` removes.

    Args:
        path: The output file, with one of `WRITABLE_SUFFIXES`.
        rows: Dicts from column name to value. The columns are the union of their keys.
        overwrite: Whether an existing file may be replaced.
        get_rank: The sort key of a column name. Ties keep the order of first occurrence.

    Raises:
        ValueError: If the suffix is unsupported, the file exists without `overwrite`, or a limit of xlsx is exceeded.
            A limit is reported as soon as `rows` yields the row that exceeds it.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    check_table_suffix(path)
    check_output_path(path, overwrite=overwrite)
    # The header is known only after the last row, so the rows are spooled to an unnamed file, which no kill can leak.
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=path.parent) as spool:
        columns: dict[str, None] = {}
        row_count = 0
        for row_count, row in enumerate(rows, 1):
            columns.update(dict.fromkeys(row))
            if suffix == ".xlsx":
                _check_xlsx_shape(row_count, len(columns))
                check_xlsx_row(row, f"The row with id {row['id']!r}" if "id" in row else f"Row {row_count}")
            pickle.dump(_to_builtin(dict(row)), spool)
        spool.seek(0)
        records = (pickle.load(spool) for _ in range(row_count))
        header = sorted(columns, key=get_rank) if get_rank else list(columns)
        # openpyxl removes its temporary file at interpreter exit, which SIGTERM would skip.
        with exit_on_sigterm(), write_atomically(path, overwrite=overwrite) as temporary_path:
            if suffix == ".jsonl":
                _write_json_lines(temporary_path, records)
            else:
                write_cells = _write_csv if suffix == ".csv" else _write_xlsx
                write_cells(temporary_path, header, ([_to_cell(row.get(name)) for name in header] for row in records))


def escape_formula(text: str) -> str:
    """Prefix `'` to a text that a spreadsheet would evaluate when it opens a CSV file."""
    return f"'{text}" if _is_formula(text) else text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`."""
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _SIGNED_NUMBER.fullmatch(text)


def _check_xlsx_shape(row_count: int, column_count: int) -> None:
    for count, limit, unit in ((row_count, MAX_XLSX_ROWS, "rows"), (column_count, MAX_XLSX_COLUMNS, "columns")):
        if count > limit:
            raise ValueError(f"An xlsx file holds at most {limit:,} {unit}. Write a .csv or .jsonl file instead.")


def _to_builtin(value: object) -> object:
    """Convert NumPy, pandas and other values to types of the standard library. Non-finite floats become None."""
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if is_null(value) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, dict):
        return {str(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    return value if isinstance(value, str | int | float | Decimal | date | time | timedelta) else str(value)


def _to_cell(value: object) -> Cell:
    """Convert a result of `_to_builtin` to a value that a spreadsheet cell can hold without loss."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        has_separator = not set(LABEL_SEPARATORS).isdisjoint("".join(value))
        if not has_separator:
            return ", ".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, int) and abs(value) >= MAX_EXACT_INTEGER:
        return str(value)
    if getattr(value, "tzinfo", None) or (isinstance(value, date) and value.year < MIN_XLSX_YEAR):
        return str(value)
    return value if isinstance(value, str | int | float | Decimal | date | time | timedelta) else None


def _write_json_lines(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for row in rows:
            line = json.dumps(row, ensure_ascii=False, default=str)
            file.write(_UNICODE_LINE_BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n")


def _write_csv(path: Path, header: list[str], rows: Iterator[list[Cell]]) -> None:
    # Excel needs the byte order mark to read UTF-8. Quoting keeps a text in one cell in locales that separate with `;`.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escape_csv_text, header))
        writer.writerows([_escape_csv_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _escape_csv_text(text: str) -> str:
    return escape_formula(_TEXT_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text))


def _escape_xlsx_text(text: str) -> str:
    return _XLSX_RESERVED.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def create_xlsx_cell(sheet: Any, value: Cell) -> object:
    """Return `value` in the form that the write-only worksheet `sheet` appends. A text always stays a text."""
    from openpyxl.cell import WriteOnlyCell

    if isinstance(value, datetime) and value.time() == time():
        return value.date()  # displayed without 0:00:00
    if not isinstance(value, str):
        return value
    if not value:
        return None
    cell = WriteOnlyCell(sheet, _escape_xlsx_text(value))
    cell.data_type = "s"  # openpyxl would store `=1+1` as a formula, and `#N/A` as an error
    return cell


def _write_xlsx(path: Path, header: list[str], rows: Iterator[list[Cell]]) -> None:
    from openpyxl import Workbook

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.freeze_panes = "A2"
    create_cell = partial(create_xlsx_cell, sheet)
    with closing(sheet):
        sheet.append(list(map(create_cell, header)))
        for row in rows:
            sheet.append(list(map(create_cell, row)))
    workbook.save(path)

"""Reads the cells of an xlsx worksheet as a spreadsheet program displays them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.worksheet.cell_range import CellRange

from ...utils.formatting import format_list
from ..strings import format_cell
from .header import SAMPLE_ROWS, GridRow, count_name_matches

MIN_TABLE_ROWS = 10  # a smaller sheet without a known column name holds notes, unless the table is as small


def iter_worksheet_rows(
    path: Path, expected_columns: Collection[str], sheet_name: str | None, header_rows: int | None, notes: list[str]
) -> Iterator[GridRow]:
    """Yield the non-empty rows of a workbook's table. A vertically merged cell has its value in each of its rows.

    Args:
        path: The xlsx file.
        expected_columns: Names or patterns that the table's header may have.
        sheet_name: The sheet to read. By default, it is the only one that has a table.
        header_rows: The number of leading rows in which cells may be merged horizontally.
        notes: Receives a sentence that names the sheets that are not read.

    Raises:
        ValueError: If several sheets have a table, cells are merged across columns, or a formula has no result.
    """
    with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
        strings = _read_shared_strings(path)
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        if sheet_name is None:
            sheet_name = _select_sheet(sheets, strings, expected_columns, path, notes)
        elif sheet_name not in sheets:
            raise ValueError(f"{path} has no sheet {sheet_name!r}. Pass one of {format_list(sheets)} as --sheet.")
        sheet = sheets[sheet_name]
        yield from _fill_merged_cells(_iter_stored_rows(sheet, strings), _scan_sheet(sheet, path), header_rows, path)


def _select_sheet(
    sheets: dict[str, ReadOnlyWorksheet],
    strings: list[str],
    expected_columns: Collection[str],
    path: Path,
    notes: list[str],
) -> str:
    """Return the name of the only sheet that has a table."""
    samples = {
        name: [row.texts for row in islice(_iter_stored_rows(sheet, strings), SAMPLE_ROWS)]
        for name, sheet in sheets.items()
    }
    samples = {name: rows for name, rows in samples.items() if rows}
    if not samples:
        return next(iter(sheets))

    def score_row(cells: list[str]) -> tuple[int, bool]:
        return count_name_matches(cells, expected_columns), _count_values(cells) > 1

    def is_visible(name: str) -> bool:
        return sheets[name].sheet_state == "visible"

    selected = max(samples, key=lambda name: (max(map(score_row, samples[name])), is_visible(name), len(samples[name])))
    header = list(filter(None, max(samples[selected], key=score_row)))

    def has_table(name: str) -> bool:
        rows = samples[name]
        if any(count_name_matches(cells, [*expected_columns, *header]) for cells in rows[:-1]):
            return True
        wide_row_count = sum(_count_values(cells) >= min(2, len(header)) for cells in rows)
        return wide_row_count >= min(MIN_TABLE_ROWS, len(samples[selected]))

    unread = [name for name in samples if name != selected]
    competing = [name for name in unread if has_table(name) and (is_visible(name) or not is_visible(selected))]
    if competing:
        names = [name for name in samples if name == selected or name in competing]
        raise ValueError(
            f"{path} has a table in each of the sheets {format_list(names)}. Choose one with --sheet NAME, or copy "
            "their rows into one sheet."
        )
    if unread:
        notes.append(f"Reading the sheet {selected!r} of {path.name}, and not {format_list(unread)}. See --sheet.")
    return selected


def _count_values(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _read_shared_strings(path: Path) -> list[str]:
    """Return the shared strings with their escapes. openpyxl's own copy has lost the escape of a literal `_x0041_`."""
    strings = []
    with ZipFile(path) as archive:
        for name in archive.namelist():
            if name.lower().endswith("sharedstrings.xml"):
                with archive.open(name) as file:
                    for _, element in iterparse(file):
                        if element.tag.endswith("}si"):
                            runs = element.findall("{*}t") + element.findall("{*}r/{*}t")
                            strings.append("".join(run.text or "" for run in runs))
                            element.clear()
    return strings


def _iter_stored_rows(sheet: ReadOnlyWorksheet, strings: list[str]) -> Iterator[GridRow]:
    """Yield the non-empty rows, each up to its last non-empty cell.

    `sheet.values` would pad a row up to its last formatted cell, which can be in column 16,384.
    """
    workbook = sheet.parent
    with sheet._get_source() as source:
        parser = WorkSheetParser(
            source,
            strings,
            data_only=True,
            epoch=workbook.epoch,
            date_formats=workbook._date_formats,
            timedelta_formats=workbook._timedelta_formats,
        )
        for row_number, cells in parser.parse():
            value_by_column = {cell["column"]: _decode_value(cell["value"]) for cell in cells}
            width = max((column for column, value in value_by_column.items() if value != ""), default=0)
            if width:
                values = [value_by_column.get(column, "") for column in range(1, width + 1)]
                yield GridRow(row_number, row_number, list(map(format_cell, values)), values)


def _decode_value(value: object) -> object:
    """Decode `_xHHHH_` escapes, and normalize line breaks as reading a text file does."""
    if not isinstance(value, str):
        return "" if value is None else value
    text = value
    if "_x" in text:  # the escapes are UTF-16 code units
        text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return re.sub(r"\r\n?", "\n", text).strip()


def _fill_merged_cells(
    rows: Iterator[GridRow], merged_ranges: list[CellRange], header_rows: int | None, path: Path
) -> Iterator[GridRow]:
    ranges_by_first_row = defaultdict(list)
    for cell_range in merged_ranges:
        ranges_by_first_row[cell_range.min_row].append(cell_range)
    vertical_merges: dict[int, tuple[int, object]] = {}  # the last row number and the value, by column index
    for row in rows:
        values = list(row.values)
        for cell_range in ranges_by_first_row.get(row.row_number, ()):
            index = cell_range.min_col - 1
            value = values[index] if index < len(values) else ""
            if cell_range.max_col == cell_range.min_col:
                vertical_merges[index] = (cell_range.max_row, value)
            elif value != "" and _count_values(row.texts) > 1 and row.row_number > (header_rows or 0):
                raise ValueError(
                    f"{path} has the cells {cell_range.coord} merged, so it is unclear which column "
                    f"{row.texts[index][:40]!r} belongs to. Unmerge them, and give each column one name and its own "
                    "values. If the header has several rows, pass their number as --header-rows."
                )
        for index, (last_row_number, value) in vertical_merges.items():
            if row.row_number <= last_row_number and value != "":
                values += [""] * (index + 1 - len(values))
                values[index] = value
        yield row._replace(texts=list(map(format_cell, values)), values=values) if vertical_merges else row


def _scan_sheet(sheet: ReadOnlyWorksheet, path: Path) -> list[CellRange]:
    """Return the merged ranges, and raise for a formula without a stored result. Streaming openpyxl reports neither."""
    with ZipFile(path) as archive:
        # Libraries that cannot evaluate formulas store nothing or 0, and request a recalculation on load.
        needs_recalculation = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    placeholders = ("", "0") if needs_recalculation else ("",)
    merged_ranges = []
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                merged_ranges.append(CellRange(element.attrib["ref"]))
            elif tag == "row":
                element.clear()
            elif tag == "c" and len(element) and element[0].tag.endswith("}f"):
                is_text_result = element.get("t") == "str"  # which may be empty
                if not is_text_result and element.findtext("{*}v", "") in placeholders:
                    raise ValueError(
                        f"{path}, cell {element.get('r')} has a formula whose result is not stored. Open the workbook "
                        "in a spreadsheet program, recalculate it and save it, or write the values themselves."
                    )
    return merged_ranges

import re
import zipfile
from datetime import datetime

import pytest
from openpyxl import load_workbook

from mmseq2set.data.tables import ReadOptions, read_table

HEADER = ["id", "text", "labels"]
ROWS = [[index, f"text number {index}", "ab"[index % 2]] for index in range(12)]
EXPECTED_COLUMNS = ["id", "text", "labels"]


def replace_in_archive(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, re.sub(pattern, replacement, content))


def test_notes_sheet_and_title_are_skipped_and_reported(write_workbook):
    path = write_workbook({"notes": [["Read", "me"], ["Exported on Monday"]], "data": [["Ratings"], [], HEADER, *ROWS]})
    table = read_table(path, EXPECTED_COLUMNS)
    assert table.frame.to_numpy().tolist() == ROWS
    assert "the sheet 'data' of book.xlsx, and not 'notes'" in table.notes[0]
    assert "above row 3" in table.notes[1]


@pytest.mark.parametrize(
    "second_sheet",
    [[HEADER, *ROWS], [["ticket", "text", "labels"], ROWS[0]], [["nr", "message", "category"], *ROWS], ROWS],
    ids=["same header", "one other name", "other names", "no header"],
)
def test_second_table_requires_sheet_option(write_workbook, second_sheet):
    path = write_workbook({"January": [HEADER, *ROWS], "February": second_sheet})
    with pytest.raises(ValueError, match=r"each of the sheets 'January', 'February'.*--sheet"):
        read_table(path, EXPECTED_COLUMNS)
    assert read_table(path, options=ReadOptions(sheet="February")).frame.iloc[-1].tolist() == second_sheet[-1]
    with pytest.raises(ValueError, match="no sheet 'March'"):
        read_table(path, options=ReadOptions(sheet="March"))


def test_formatted_empty_cells_add_no_columns(write_workbook):
    path = write_workbook({"data": [HEADER, *ROWS]})
    workbook = load_workbook(path)
    for coordinate in ("XFD1", "XFD5", "A1048576"):
        workbook.active[coordinate].number_format = "0.00"
    workbook.save(path)
    assert read_table(path).frame.shape == (len(ROWS), len(HEADER))


def test_cells_keep_their_types(write_workbook):
    row = [1, "007", 12.5, datetime(2024, 3, 4, 5, 6), True]
    cells = read_table(write_workbook({"data": [["id", "text", "amount", "time", "flag"], row]})).frame.iloc[0].tolist()
    assert [(cell, type(cell)) for cell in cells] == [(cell, type(cell)) for cell in row]


@pytest.mark.parametrize("is_shared_string", [False, True])
def test_escapes_are_decoded_once(write_workbook, is_shared_string):
    escaped_text = "a_x000D_\nb_x000d_c _x005F_x0041_ _xD83D__xDE00_"
    path = write_workbook({"data": [["text"], [escaped_text]]})
    if is_shared_string:
        replace_in_archive(path, rb'<c r="A2".*?</c>', b'<c r="A2" t="s"><v>0</v></c>')
        runs = f"<r><t>{escaped_text[:1]}</t></r><r><t>{escaped_text[1:]}</t></r><rPh><t>phonetic</t></rPh>"
        with zipfile.ZipFile(path, "a") as archive:
            namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
            archive.writestr("xl/sharedStrings.xml", f'<sst xmlns="{namespace}"><si>{runs}</si></sst>')
    assert read_table(path, ["text"]).get_texts("text") == ["a\nb\nc _x0041_ 😀"]


def test_vertical_merge_is_filled_and_horizontal_merge_raises(write_workbook):
    sheets = {"data": [["Ratings"], ["text", "joy", "chat"], ["a", 1, "t"], ["b", 0], ["c", 1]]}
    assert read_table(write_workbook(sheets, ["A1:C1", "C3:C4"])).get_texts("chat") == ["t", "t", ""]
    with pytest.raises(ValueError, match="B4:C4 merged"):
        read_table(write_workbook(sheets, ["B4:C4"]))


def test_merged_header_cells_require_header_rows(write_workbook):
    path = write_workbook({"data": [["text", "Feelings"], [None, "joy", "fear"], ["a", 1, 0]]}, ["A1:A2", "B1:C1"])
    with pytest.raises(ValueError, match="--header-rows"):
        read_table(path)
    assert read_table(path, options=ReadOptions(header_rows=2)).columns == ["text", "joy", "fear"]


def test_formula_requires_stored_result(write_workbook):
    path = write_workbook({"data": [["text", "joy"], ["a", "=2-1"]]})
    with pytest.raises(ValueError, match="B2 has a formula"):
        read_table(path)
    replace_in_archive(path, rb"<v ?/>|<v></v>", b"<v>1</v>")
    assert read_table(path).get_texts("joy") == ["1"]

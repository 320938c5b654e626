import csv
import json
import os
import random
import subprocess
import sys
from datetime import UTC, date, datetime, time

import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from mmseq2set.data.tables import read_table
from mmseq2set.data.tables.labels import read_label_column
from mmseq2set.data.tables.writing import WRITABLE_SUFFIXES, write_table

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1+1", " =1+1"]
TEXTS = ["007", "1234567890123456789", "-3.5", "#N/A", 'a,"b";\r\nc', "\x00\x1b[0m", "_x0041_", "怒り 😡\u2028", "1/2"]


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_xlsx_stores_every_text_as_string_cell(tmp_path):
    write_table(tmp_path / "a.xlsx", ({"=name": text} for text in FORMULAS + TEXTS), overwrite=False)
    cells = load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [unescape(cell.value) for cell in cells] == ["=name", *FORMULAS, *TEXTS]
    assert {cell.data_type for cell in cells} == {"s"}


def test_csv_escapes_only_formulas(tmp_path):
    write_table(tmp_path / "a.csv", ({"=name": text} for text in FORMULAS + TEXTS), overwrite=False)
    expected_cells = ["'=name", *(f"'{text}" for text in FORMULAS), *TEXTS]
    assert [cell for (cell,) in read_csv_rows(tmp_path / "a.csv")] == expected_cells


def test_json_lines_round_trip(tmp_path):
    rows = [{"text": text, "labels": ["a"]} for text in [*FORMULAS, *TEXTS, "not UTF-8 \udcff"]]
    write_table(tmp_path / "a.jsonl", rows, overwrite=False)
    assert list(map(json.loads, (tmp_path / "a.jsonl").read_text("utf-8").splitlines())) == rows


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_random_texts_round_trip_through_reader(tmp_path, suffix):
    generator = random.Random(0)
    pieces = ["'", "'", "=", "+", "-", "@", " ", "\t", "\n", '"', ",", ";", "3", ".5", "a", "_x0041_", "_x005F_", "😡"]
    texts = ["".join(generator.choices(pieces, k=generator.randint(1, 5))) for _ in range(2000)]
    rows = [{"id": f"-row_{index}", "@text": text} for index, text in enumerate(texts)]
    write_table(tmp_path / f"a{suffix}", rows, overwrite=False)
    table = read_table(tmp_path / f"a{suffix}", ["id"])
    assert table.get_texts("id") == [row["id"] for row in rows]
    assert table.get_texts("@text") == [text.strip() for text in texts]


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_label_lists_round_trip_through_reader(tmp_path, suffix):
    names = ["a", "b", "-", "Worried (money; time)", "Sad, but hopeful"]
    label_lists = [names[:2], [], names[2:3], names[1:], names[4:]]
    rows = [{"id": index, "labels": label_list} for index, label_list in enumerate(label_lists)]
    write_table(tmp_path / f"a{suffix}", rows, overwrite=False)
    labels = read_label_column(read_table(tmp_path / f"a{suffix}"), "labels", names)
    assert [[labels.names[label_id] for label_id in ids] for ids in labels.positive_ids] == label_lists


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_unpaired_surrogate_reads_back_as_replacement_character(tmp_path, suffix):
    write_table(tmp_path / f"a{suffix}", [{"text": "cut \ud83d"}], overwrite=False)
    assert read_table(tmp_path / f"a{suffix}", ["text"]).get_texts("text") == ["cut \ufffd"]


def test_columns_are_union_of_keys_and_numbers_keep_their_type(tmp_path):
    rows = [{"id": 2**60 + 1, "p": np.float32(-0.5)}, {"labels": ["a", "b"], "p": float("nan"), "id": 3}]
    write_table(tmp_path / "a.XLSX", rows, overwrite=False)
    write_table(tmp_path / "a.csv", rows, overwrite=False)
    expected = [("id", "p", "labels"), (str(2**60 + 1), -0.5, None), (3, None, "a, b")]
    assert list(load_workbook(tmp_path / "a.XLSX").active.values) == expected
    assert read_csv_rows(tmp_path / "a.csv") == [
        ["" if cell is None else str(cell) for cell in row] for row in expected
    ]


def test_xlsx_keeps_dates_and_booleans(tmp_path):
    values_and_cells = [
        (True, True),
        (date(2024, 3, 4), datetime(2024, 3, 4)),
        (time(5, 6), time(5, 6)),
        (pd.Timestamp("2024-03-04 05:06"), datetime(2024, 3, 4, 5, 6)),
        (np.datetime64("2024-03-04T05:06", "ns"), datetime(2024, 3, 4, 5, 6)),
        (pd.NaT, None),
        (datetime(2024, 3, 4, tzinfo=UTC), "2024-03-04 00:00:00+00:00"),  # xlsx has no time zones
    ]
    write_table(tmp_path / "a.xlsx", [{"id": 1, "value": value} for value, _ in values_and_cells], overwrite=False)
    cells = [cell.value for cell in load_workbook(tmp_path / "a.xlsx").active["B"][1:]]
    assert cells == [cell for _, cell in values_and_cells]


def test_long_xlsx_cell_raises_before_later_rows_are_computed(tmp_path):
    rows = iter([{"id": "a", "text": "short"}, {"id": "b", "text": "😡" * 20_000}, {"id": "c"}])
    with pytest.raises(ValueError, match=r"id 'b', column 'text' has 40,000 characters.*32,767"):
        write_table(tmp_path / "a.xlsx", rows, overwrite=False)
    assert list(rows) == [{"id": "c"}]


@pytest.mark.parametrize(
    ("name", "overwrite", "message"),
    [("a.xlsx", True, "Row 1.*32,767 characters"), ("a.xls", True, ".csv, .xlsx, .jsonl"), ("a.csv", False, "exists")],
)
def test_failed_write_keeps_existing_file(tmp_path, name, overwrite, message):
    (tmp_path / name).write_text("original")
    with pytest.raises(ValueError, match=message):
        write_table(tmp_path / name, [{"text": "a" * 40_000}], overwrite=overwrite)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "original")]


def test_sigterm_leaves_no_temporary_files(tmp_path):
    script = """
import os, signal
from mmseq2set.data.tables import writing

def send_sigterm(workbook, path):
    assert any(name.startswith("openpyxl.") for name in os.listdir())
    signal.raise_signal(signal.SIGTERM)

from openpyxl import Workbook
Workbook.save = send_sigterm
writing.write_table("a.xlsx", [{"text": "private"}], overwrite=False)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (143, b"")
    assert list(tmp_path.iterdir()) == []

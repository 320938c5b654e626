from typing import NamedTuple

import pyarrow.parquet as pq
import pytest

from mmseq2set.data.schema import Schema
from mmseq2set.data.tables import prepare_table


class PreparedTable(NamedTuple):
    """`rows` maps each id to its row, with its `split` and with sets of names for `labels` and `unrated`."""

    schema: Schema
    rows: dict
    notes: str

    def get_column(self, name):
        """Return a column of rows whose ids are integers, in the order of the ids."""
        return [self.rows[row_id].get(name) for row_id in sorted(self.rows, key=int)]


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def write_workbook(tmp_path):
    """Write `book.xlsx` from rows by sheet name. `merged_ranges` apply to the last sheet."""

    def write_workbook(rows_by_sheet, merged_ranges=()):
        from openpyxl import Workbook

        workbook = Workbook()
        workbook.remove(workbook.active)
        for name, rows in rows_by_sheet.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        for cell_range in merged_ranges:
            sheet.merge_cells(cell_range)
        workbook.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write_workbook


@pytest.fixture
def run_prepare(tmp_path):
    """Run `prepare_table` into `tmp_path / "prepared"`, and read the result with nothing but Parquet."""

    def run_prepare(source, **options):
        summary = prepare_table(source, tmp_path / "prepared", **options)
        rows = {}
        for path in (tmp_path / "prepared" / "data").iterdir():
            for row in pq.read_table(path).to_pylist():
                for column in row.keys() & {"labels", "unrated"}:
                    row[column] = {summary.schema.labels[label_id] for label_id in row[column]}
                rows[row["id"]] = row | {"split": path.name.split("-")[1]}
        return PreparedTable(summary.schema, rows, " ".join(summary.notes))

    return run_prepare

import csv
import io
import json
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmseq2set.data.tables import ReadOptions, read_table
from mmseq2set.data.tables.reading import read_chunks

HEADER = ["id", "text", "joy"]
ROWS = [["007", "NA", 0.5], ["1e3", "null", 0], ["-a_1", 'Café, "so"; good', 1.25], ["12", "two\nlines", 2]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def format_delimited(rows, separator=",", line_end="\n"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(rows)
    return buffer.getvalue().replace("\n", line_end)


def assert_expected_rows(path):
    table = read_table(path, ["text", "joy"])
    columns = [table.get_texts("id"), table.get_texts("text"), table.get_numbers("joy")]
    assert list(map(list, zip(*columns, strict=True))) == ROWS


FILE_CONTENTS = {
    "clean.csv": format_delimited([HEADER, *ROWS]),
    "tabs.tsv": format_delimited([HEADER, *ROWS], "\t"),
    "tabs.CSV": format_delimited([HEADER, *ROWS], "\t"),
    "german.csv": format_delimited([HEADER, *([*row[:2], str(row[2]).replace(".", ",")] for row in ROWS)], ";"),
    "bom.csv": "\ufeff" + format_delimited([HEADER, *ROWS], line_end="\r\n"),
    "mac.csv": format_delimited([HEADER, *ROWS], line_end="\r"),
    "spaces.csv": format_delimited([[" ID", "Text ", " JOY "], *([f" {cell} " for cell in row] for row in ROWS)]),
    "gaps.csv": format_delimited([[], HEADER, ROWS[0], [], ["", "", ""], *ROWS[1:], []]),
    "title.csv": format_delimited([["Ratings, wave 2"], ["Exported", "today"], [], HEADER, *ROWS]),
    "padded-title.csv": format_delimited([["Text", "", ""], HEADER, *ROWS], ";"),
    "concatenated.csv": format_delimited([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "keyed.json": json.dumps({row_id: {"text": text, "joy": joy} for row_id, text, joy in ROWS}),
    "conversations.json": json.dumps([RECORDS[:2], RECORDS[2:]]),
    "keyed-conversations.json": json.dumps({"a": RECORDS[:2], "b": RECORDS[2:]}),
    "array.json": json.dumps(RECORDS, indent=1),
    "api-response.json": json.dumps({"data": RECORDS, "meta": {"result_count": 4}}),
    "api-page.json": json.dumps({"id": 7, "next": None, "results": RECORDS, "errors": []}, indent=1),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_file_formats_give_equal_rows(write_file, name):
    assert_expected_rows(write_file(name, FILE_CONTENTS[name]))


def test_parquet_gives_equal_rows(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert_expected_rows(tmp_path / "a.parquet")


def test_skipped_json_metadata_is_reported(write_file):
    table = read_table(write_file("a.json", FILE_CONTENTS["api-response.json"]))
    assert table.notes == ["Reading the rows under 'data' in a.json, and not 'meta'."]


def test_single_json_line_with_nested_array_is_one_row(write_file):
    table = read_table(write_file("a.jsonl", '{"text": "hi", "spans": [{"start": 0}, {"start": 1}]}'), ["text"])
    assert table.get_texts("text") == ["hi"]


@pytest.mark.parametrize("separator", ["unquoted", "\t", ",", ";"])
def test_random_texts_round_trip(write_file, separator):
    generator = random.Random(0)
    for _ in range(40):
        # Never both: a quoted cell with a tab and a line break can be the same bytes as two unquoted rows.
        whitespace = " " if separator == "unquoted" else generator.choice("\n\t")
        pieces = ["a", "b c", '"', ",", ";", "|", "'", whitespace]
        texts = ["".join(generator.choices(pieces, k=generator.randint(0, 5))) + "z" for _ in range(6)]
        rows = [["text", "n"], *([text.strip(), str(index)] for index, text in enumerate(texts))]
        content = "\n".join(map("\t".join, rows)) if separator == "unquoted" else format_delimited(rows, separator)
        assert read_table(write_file("a.tsv", content), ["text"]).frame.to_numpy().tolist() == rows[1:]


def test_quotes_in_unquoted_tsv_do_not_join_lines(write_file):
    table = read_table(write_file("a.tsv", 'text\tn\n"open\t1\nclose"\t2\n'))
    assert table.get_texts("text") == ['"open', 'close"']


def test_single_column_is_not_split_and_keeps_a_row_equal_to_its_name(write_file):
    table = read_table(write_file("a.csv", "text\na; b\ntext\nc; d\n"), ["text"])
    assert table.get_texts("text") == ["a; b", "text", "c; d"]


def test_large_file_is_chunked_with_row_numbers(write_file):
    rows = [[f"c{index}" for index in range(500)], *[["1"] * 500] * 1200]
    chunks = list(read_chunks(write_file("a.csv", format_delimited(rows))))
    assert len(chunks) > 1
    assert np.concatenate([chunk.frame.index for chunk in chunks]).tolist() == list(range(2, 1202))


def test_large_integers_keep_their_digits(write_file):
    table = read_table(write_file("a.jsonl", '{"id": 1234567890123456789}\n{"id": null}\n'))
    assert table.get_texts("id") == ["1234567890123456789", ""]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,joy\nhi, you,1\n", "row 2 has 3 cells"),
        ("a.csv", "text,joy\nhi,1\ncut", "row 3 has 1 cells"),
        ("a.csv", 'text,joy\n"hi,1\nyou,0\n', "row 2 cannot be read"),
        ("a.csv", "text,joy\nhi,1\nyou,high\n", "row 3, column 'joy': 'high' is not a number"),
        ("a.csv", 'text,joy\nhi,"1,234"\n', "decimal or a thousands comma"),
        ("a.csv", "text,joy,joy\nhi,1,0\n", "two columns named 'joy'"),
        ("a.csv", "text,sad\nhi,1\n", "no column 'joy'. It has the columns 'text', 'sad'"),
        ("a.csv", "text,joy\ncafé,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "\n", "is empty"),
        ("a.jsonl", '{"joy": 1}\n{"joy": }\n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"joy": 1}\n{"joy": 1, "joy": 0}\n', "key 'joy' twice"),
        ("a.jsonl", "", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.json", '{"a": {"joy": 1}, "a": {"joy": 0}}', "key 'a' twice"),
        ("a.json", '{"text": {"0": "hi"}, "joy": {"0": 1}}', "column by column"),
        ("a.json", '{"data": [{"joy": 1}], "errors": [{"code": 404}]}', "unclear which values.*'data', 'errors'"),
        ("a.json", '{"data": [{"joy": 1}], "users": [{"id": 1}], "count": 1}', "unclear which values"),
        ("a.json", '{"data": {"items": [{"joy": 1}]}, "meta": {"count": 1}}', "unclear which values"),
        ("a.json", '{"text": "Export", "data": [{"joy": 1}]}', "unclear which values"),
        ("a.json", "[1]", "row 1 is not an object"),
        ("a.parquet", "text", "not a valid .parquet"),
        ("a.xlsx", "text", "not a valid .xlsx"),
        ("a.xls", "text", "Save it as one of"),
    ],
)
def test_invalid_file_raises_with_cause(write_file, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(write_file(name, content), ["text", "joy"]).get_numbers("joy")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "UTF8"])
def test_encoding_option(write_file, encoding):
    path = write_file("a.csv", FILE_CONTENTS["clean.csv"].encode("utf-8-sig" if encoding == "UTF8" else encoding))
    expected_frame = read_table(write_file("b.csv", FILE_CONTENTS["clean.csv"])).frame
    assert read_table(path, options=ReadOptions(encoding)).frame.equals(expected_frame)
    with pytest.raises(ValueError, match="unknown encoding"):
        read_table(path, options=ReadOptions("excel"))


def test_imports_are_lazy():
    script = (
        "import sys; from mmseq2set.data import context, files, media_files, strings; "
        "assert 'pandas' not in sys.modules; import mmseq2set.data.tables; "
        "assert not {'datasets', 'torch', 'openpyxl', 'scipy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

import csv
import io

import pytest

from mmseq2set.data.tables import ReadOptions, read_table

LABEL_SETS = [{"joy"}, {"anger"}, {"fear"}, {"anger", "fear"}] * 3
TEXTS = [f"My answer number {index}" for index in range(len(LABEL_SETS))]
OPTIONS = ["joy", "anger", "fear"]
QUESTIONS = ["Tell us about\nyour order.", "How did you feel?"]
ANSWERS = [[text, ",".join(sorted(labels))] for text, labels in zip(TEXTS, LABEL_SETS, strict=True)]
TIMED_ANSWERS = [[f"2025-05-{index + 1:02} 09:30", *row] for index, row in enumerate(ANSWERS)]
NAMED_OPTIONS = [[name if name in labels else "" for name in OPTIONS] for labels in LABEL_SETS]
BINARY_OPTIONS = [[int(name in labels) for name in OPTIONS] for labels in LABEL_SETS]
BY_CODE = {"text": "Q1", "labels": "Q2"}


def join_columns(option_rows):
    return [[500 + index, text, *row] for index, (text, row) in enumerate(zip(TEXTS, option_rows, strict=True))]


# The header rows, the data rows, and the column options.
SURVEYS = {
    "import ids": (
        [["Time", "Q1", "Q2"], ["Time", *QUESTIONS], [f'{{"ImportId":"QID{index}"}}' for index in range(3)]],
        TIMED_ANSWERS,
        BY_CODE,
    ),
    "question row": ([["Time", "Q1", "Q2"], ["Recorded at", *QUESTIONS]], TIMED_ANSWERS, BY_CODE),
    "question row, only texts": ([["Q1", "Q2"], QUESTIONS], ANSWERS, BY_CODE),
    "short question row": ([["Q1", "Q2"], ["Describe the event", "Your emotion"]], ANSWERS, BY_CODE),
    "question row with a suffix": ([["Q1", "Q2"], ["Why", "Which feelings? - Selected Choice"]], ANSWERS, BY_CODE),
    "question row, by question": (
        [["Time", "Q1", "Q2"], ["Recorded at", *QUESTIONS]],
        TIMED_ANSWERS,
        {"text": "Q1", "labels": QUESTIONS[1]},
    ),
    "title and question row": ([["Wave 2"], [], ["Q1", "Q2"], QUESTIONS], ANSWERS, BY_CODE),
    "spanning question, by position": (
        [["Respondent", *QUESTIONS, "", ""], ["", "Open-Ended Response", *OPTIONS]],
        join_columns(NAMED_OPTIONS),
        {"text": 2, "labels": "3,4,5"},
    ),
    "spanning question, by question": (
        [["Respondent", *QUESTIONS, "", ""], ["", "Freitext", *OPTIONS]],
        join_columns(NAMED_OPTIONS),
        {"text": QUESTIONS[0], "labels": QUESTIONS[1], "blank_labels": "none"},
    ),
    "spanning question, binary": (
        [["Respondent", "text", "Feelings", "", ""], ["", "", *OPTIONS]],
        join_columns(BINARY_OPTIONS),
        {"text": "text", "labels": "Feelings"},
    ),
}


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("name", SURVEYS)
def test_multirow_header_requires_header_rows(write_file, write_workbook, run_prepare, name, suffix):
    header, rows, options = SURVEYS[name]
    buffer = io.StringIO()
    csv.writer(buffer).writerows(header + rows)
    path = write_file("a.csv", buffer.getvalue()) if suffix == ".csv" else write_workbook({"data": header + rows})
    with pytest.raises(ValueError, match=rf"several header rows.*Pass `header_rows={len(header)}"):
        run_prepare(path, **options)
    prepared = run_prepare(path, header_rows=len(header), **options)
    assert prepared.get_column("text") == TEXTS
    assert prepared.get_column("labels") == LABEL_SETS


def test_too_few_header_rows_raises(write_file):
    path = write_file("a.csv", 'Q1,Q2\nWhy?,How?\n"{""ImportId"":""a""}","{""ImportId"":""b""}"\nso good,joy\n')
    with pytest.raises(ValueError, match=r"row 3 looks.*--header-rows 3"):
        read_table(path, options=ReadOptions(header_rows=2))


def test_one_header_row_overrides_detection(write_file):
    path = write_file("a.csv", "text,age\nfirst,declined\nsecond,31\nthird,45\nfourth,27\n")
    with pytest.raises(ValueError, match="--header-rows 1 if"):
        read_table(path)
    assert len(read_table(path, options=ReadOptions(header_rows=1))) == 4


@pytest.mark.parametrize(
    "first_row", ["Why is that?,joy,declined", "hello,awe,NA", "hello,awe,", "hello,card was not delivered,7"]
)
def test_unusual_first_data_row_is_no_header(write_file, first_row):
    rows = [f"row {index},{'joy' if index % 2 else 'fear'},{index}" for index in range(10)]
    assert len(read_table(write_file("a.csv", "\n".join(["text,label,age", first_row, *rows])))) == 11


def test_repeated_subheaders_get_their_question_as_prefix(write_file):
    path = write_file("a.csv", "id,Before,,After,\n,joy,other,fear,other\n1,1,0,1,0\n")
    table = read_table(path, options=ReadOptions(header_rows=2))
    assert table.columns == ["id", "joy", "Before: other", "fear", "After: other"]


@pytest.mark.parametrize("options", [{"header_rows": -1}, {"header_rows": 2, "header": False}])
def test_invalid_header_options_raise(options):
    with pytest.raises(ValueError, match="--header-rows"):
        ReadOptions(**options)


@pytest.mark.parametrize(
    ("content", "first_cell"),
    [
        ("hello there\t4,27\nbye\t2\n", "hello there"),
        ("hello there\tjoy\nbye\tsad\nyes\tjoy\n", "hello there"),
        ("hello there\t2025/01/02 10:00\nbye\t2025/01/03 11:00\n", "hello there"),
        ("no label\t\nbye\t2\nyes\t3\n", "no label"),
        ('"two\nlines"\t1\nbye\t2\n', "two\nlines"),
        ("0\t1\nbye\t2\n", "bye"),
        ("words\tfeeling\nbye\tjoy\n", "bye"),
    ],
)
def test_first_row_is_header_unless_it_looks_like_data(write_file, content, first_cell):
    assert read_table(write_file("a.tsv", content)).frame.iloc[0, 0] == first_cell

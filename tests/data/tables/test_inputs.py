import numpy as np
import pytest
from datasets import Dataset
from sources import media_files

from mmseq2set.data.dataset import open_dataset
from mmseq2set.data.schema import OPTIONAL_COLUMNS, Modality
from mmseq2set.data.tables import ReadOptions, read_inputs

TEXT = Modality("text", "text", None, ["comment"])
FACE = Modality("face", "features", 2, ["a", "b"])
CLIP = [Modality("audio", "audio", None, ["clip"]), Modality("video", "video", None, ["clip"])]


def convert_arrays_to_lists(rows):
    return [
        {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in row.items()}
        for row in rows
    ]


def read_texts(path, modality=TEXT, **options):
    return [row["text"] for row in read_inputs(path, [modality], **options)]


def test_prediction_inputs_equal_prepared_rows(tmp_path, write_file, run_prepare):
    write_file("c.mp4", media_files.encode_video())
    path = write_file(
        "all.csv",
        "id;comment;b;a;clip;chat;turn;split;joy\n01;one;0,5;1;c.mp4;t;3;train;1\n02;two;;;;t;1;train;0\n"
        "03;;2;3;;t;2;train;0\n04;four;4;5;;t;4;dev;1\n",
    )
    options = {"features": {"face": "a,b"}, "context": 1, "conversation": "chat", "order": "turn"}
    schema, rows, _ = run_prepare(path, text="comment", video="clip", labels="joy", **options)
    expected_rows = [
        {name: value for name, value in rows[row_id].items() if name not in ("labels", "split", *OPTIONAL_COLUMNS)}
        for row_id in sorted(rows)
    ]
    assert expected_rows[2]["context"] == ["two", "one"]
    assert expected_rows[0]["context"] is None
    context = next(modality for modality in schema.modalities if modality.kind == "context")
    context.size = 384  # in a checkpoint it is the encoder's width
    assert convert_arrays_to_lists(read_inputs(path, schema.modalities)) == expected_rows
    train = open_dataset(tmp_path / "prepared").split("train")
    assert convert_arrays_to_lists(read_inputs(train, schema.modalities)) == expected_rows[:3]


def test_modality_without_column_is_absent_and_logged(write_file, caplog):
    context = Modality("context", "context", None, ["comment", "chat", "", "1"])
    rows = read_inputs(write_file("a.csv", "Text\nNA\nb\n"), [TEXT, FACE, context])
    assert list(rows) == [
        {"id": "0", "text": "NA", "face": None, "context": None},
        {"id": "1", "text": "b", "face": None, "context": None},
    ]
    assert "no column for 'face', 'context'" in caplog.text


def test_unread_parts_of_file_are_logged(write_file, caplog):
    assert read_texts(write_file("a.json", '{"data": [{"text": "hi"}], "meta": {"count": 1}}')) == ["hi"]
    assert caplog.text.count("and not 'meta'") == 1


def test_txt_file_has_one_text_per_line(write_file):
    assert read_texts(write_file("a.txt", '\ufeffa, "b\r\n\r\ntext\r\n')) == ['a, "b', "text"]


def test_recorded_position_applies_only_without_header(write_file):
    modalities = [Modality("text", "text", None, ["1"])]
    rows = read_inputs(write_file("a.tsv", "so good\t1\ta1\nso so\t1\ta2\n"), modalities)
    assert next(rows) == {"id": "a1", "text": "so good"}
    assert list(read_inputs(write_file("a.csv", "id,text\n1,hi\n"), modalities)) == [{"id": "1", "text": "hi"}]


def test_audio_defaults_to_video_column(write_file):
    video_path = str(write_file("c.mp4").resolve())
    audio_path = str(write_file("s.wav").resolve())
    assert next(read_inputs(write_file("a.csv", "video\nc.mp4\n"), CLIP))["audio"] == video_path
    assert next(read_inputs(write_file("a.csv", "clip,audio\nc.mp4,s.wav\n"), CLIP))["audio"] == audio_path


def test_row_ids_continue_across_chunks():
    rows = read_inputs(Dataset.from_dict({"text": [f"t{index}" for index in range(2500)]}), [TEXT])
    assert list(rows) == [{"id": str(index), "text": f"t{index}"} for index in range(2500)]


def test_rows_are_streamed(write_file):
    rows = read_inputs(write_file("a.jsonl", '{"text": "a"}\n' * 3000 + "truncated"), [TEXT])
    assert next(rows)["text"] == "a"
    with pytest.raises(ValueError, match="line 3001"):
        list(rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,words\n1,hi\n", "columns 'id', 'words', but the model reads: text from 'comment'; face from 'a', 'b'"),
        ("text\n", "has no rows"),
        ("text,a\nhi,1\n", "lacks the columns 'b'"),
        ('face\n"[1, 2, 3]"\n', "row 2.*3 numbers a step, not 2"),
        ("text,clip\nhi,\nho,gone.mp4\n", "row 3, column 'clip': 'gone.mp4' is not a file"),
    ],
)
def test_invalid_inputs_raise(write_file, content, message):
    with pytest.raises(ValueError, match=message):
        list(read_inputs(write_file("a.csv", content), [TEXT, FACE, *CLIP]))


@pytest.mark.parametrize("recorded_column", ["1", "comment"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", ",text\n0,so good\n1,so bad\n"),
        ("a.csv", ",0\n0,so good\n1,so bad\n"),
        ("a.csv", "0,so good\n1,so bad\n"),
        ("a.csv", "tweet\nso good\nso bad\n"),
        ("a.csv", "customer_feedback\nso good\nso bad\n"),
        ("a.csv", "n,review\n1,so good\n2,so bad\n"),
        ("a.csv", "Timestamp,How was it?\n2024/01/02 10:00,so good\n2024/01/03 11:00,so bad\n"),
        ("a.csv", "Start,Status,Q1\n03/01/2026 9:00 AM,IP Address,so good\n03/02/2026 9:00 PM,IP Address,so bad\n"),
        ("a.txt", "ID\tTweet\tjoy\nb0\tso good\tNONE\nb1\tso bad\tNONE\n"),
    ],
)
def test_only_column_of_sentences_is_read(write_file, name, content, recorded_column):
    modality = Modality("text", "text", None, [recorded_column])
    assert read_texts(write_file(name, content), modality) == ["so good", "so bad"]


@pytest.mark.parametrize("first_text", ["Thanks", "Thank you so much!"])
@pytest.mark.parametrize("template", ["{}\nso good\nso bad\n", "{},ann\nso good,bob\nso bad,bob\n"])
def test_ambiguous_first_row_requires_header_option(write_file, first_text, template):
    path = write_file("a.csv", template.format(first_text))
    for text_column in (None, "1"):
        with pytest.raises(ValueError, match="--header or --no-header"):
            read_texts(path, text_column=text_column)
    assert read_texts(path, options=ReadOptions(header=False)) == [first_text, "so good", "so bad"]
    assert read_texts(path, options=ReadOptions(header=True)) == ["so good", "so bad"]


def test_text_column_selects_among_several(write_file):
    path = write_file("a.csv", "n,What was good?,What was bad?\n1,the food here,the long wait\n")
    with pytest.raises(ValueError, match="--text-column"):
        read_texts(path)
    assert read_texts(path, text_column="what was bad?") == read_texts(path, text_column="3") == ["the long wait"]
    with pytest.raises(ValueError, match="no column 'other'"):
        read_texts(path, text_column="other")
    with pytest.raises(ValueError, match="one text modality"):
        read_texts(path, FACE, text_column="3")


def test_recorded_position_accepts_single_words_but_not_numbers(write_file):
    modality = Modality("text", "text", None, ["1"])
    assert read_texts(write_file("a.csv", "wow,1\nugh,2\n"), modality) == ["wow", "ugh"]
    with pytest.raises(ValueError, match="Rename a column"):
        read_texts(write_file("a.csv", "1,wow\n2,ugh\n"), modality)


def test_partial_text_columns_raise(write_file):
    with pytest.raises(ValueError, match="lacks the columns 'body'"):
        read_texts(write_file("a.csv", "title\nso good\n"), Modality("text", "text", None, ["title", "body"]))


def test_cp1252_punctuation_is_repaired(write_file):
    assert read_texts(write_file("a.csv", b"text\nisn\x92t it\n"), options=ReadOptions("cp1252")) == ["isn\u2019t it"]
    assert read_texts(write_file("a.txt", "isn\x92t it\n")) == ["isn\u2019t it"]

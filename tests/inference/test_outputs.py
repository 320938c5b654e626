"""The files that `predict` writes, and the resumption of a stopped job."""

import json
import shutil
import sqlite3
import stat
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from inference.multimodal_run import write_recording
from inference.spoken import create_speech
from recordings import write_wav

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.inference.jobs import open_journal
from mmseq2set.inference.pipeline import LabelSetPipeline
from mmseq2set.inference.rows import NO_INPUT_NOTE
from mmseq2set.media.transcription import Transcriber


@pytest.fixture(name="run_predict")
def provide_run_predict(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("calls/monday").mkdir(parents=True)
    for index, name in enumerate(["calls/a.wav", "calls/=b.WAV", "calls/monday/c.wav"]):
        write_recording(name, 300 + 100 * index)
    for name in ("calls/._a.wav", "calls/notes.txt"):
        Path(name).write_text("no audio")
    return lambda *arguments: main(["predict", str(run.model), *arguments])


def read_output(path):
    if path.endswith(".jsonl"):
        table = pd.json_normalize(list(map(json.loads, Path(path).read_text().splitlines())))
        return table.rename(columns=lambda name: name.removeprefix("probabilities."))
    read_table = pd.read_excel if path.endswith(".xlsx") else pd.read_csv
    return read_table(path, dtype=str, keep_default_na=False)


@pytest.mark.parametrize("output_path", ["out.csv", "new/out.xlsx", "calls/out.jsonl"])
def test_directory_gives_row_per_file_and_utterance(run_predict, classify, transcribed_values, output_path, caplog):
    write_wav("calls/long.wav", create_speech([1, 30], 35)[0])
    run_predict("calls", "--output", output_path)
    paths = [str(Path("calls", name)) for name in ("=b.WAV", "a.wav", "long.wav", "long.wav", "monday/c.wav")]
    first, second, recording, last = classify(Path("calls"))
    expected = [prediction["probabilities"]["happy"] for prediction in (first, second, *recording["timeline"], last)]
    table = read_output(output_path)
    assert table["file"].tolist() == paths
    assert last["probabilities"] == pytest.approx(classify(audio=paths[-1])["probabilities"], abs=1e-5)
    assert table["happy"].astype(float).tolist() == pytest.approx(expected, abs=1e-3)
    assert table["start"][2:4].astype(float).tolist() == [utterance["start"] for utterance in recording["timeline"]]
    assert "notes.txt" in caplog.text
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("output_path", ["out.xlsx", "out.jsonl"])
def test_input_columns_are_kept_apart_from_predictions(run_predict, classify, output_path):
    columns = {
        "id": ["007", "8"],
        "said": ["=we won", "wow"],
        "card": ["1234567890123456789", "NA"],
        "Labels": ["a", "b"],
    }
    pd.DataFrame(columns).to_csv("posts.csv", index=False)
    run_predict("posts.csv", "--output", output_path)
    table = read_output(output_path)
    assert table.iloc[:, :4].rename(columns={"input_Labels": "Labels"}).to_dict("list") == columns
    assert float(table["happy"][1]) == pytest.approx(classify("wow")["probabilities"]["happy"], abs=1e-3)


def test_xlsx_cells_keep_their_types(run_predict):
    rows = [("id", "text", "date", "amount", "paid"), (1, "we won\nwow", datetime(2026, 3, 1, 9, 30), 12.5, True)]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save("typed.xlsx")
    run_predict("typed.xlsx", "--output", "out.xlsx")
    assert [row[:5] for row in openpyxl.load_workbook("out.xlsx").active.values] == rows


def test_blank_cell_gets_note_and_no_labels(run_predict):
    Path("posts.csv").write_text("id,text\na,wow\nb,\n")
    run_predict("posts.csv", "--threshold", "0.001", "--output", "out.csv")
    table = read_output("out.csv")
    assert table["labels"].astype(bool).tolist() == [True, False]
    assert table["notes"].tolist() == ["", NO_INPUT_NOTE]


def test_formula_like_ids_round_trip_through_evaluate(run_predict, run):
    row_ids = ["-a1", "=b2", "@c3", "+d4", "'e5", "'-f6"]
    table = pd.DataFrame({"id": row_ids * 2, "text": [f"we won{' !' * index}" for index in range(12)]})
    table = table.assign(labels=["happy", "surprise"] * 6, split=["test"] * 6 + ["train"] * 6)
    table.loc[6:, "id"] += "x"
    mmseq2set.prepare_table(table, "data", text="text", labels="labels")
    run_predict("data", "--output", "out.csv")
    assert mmseq2set.evaluate("out.csv", "data")["micro_f1"] == mmseq2set.evaluate(run.model, "data")["micro_f1"]


def test_oversized_xlsx_cell_is_rejected_before_prediction(run_predict, monkeypatch):
    pd.DataFrame({"id": ["a", "b"], "text": "wow", "history": ["short", "x" * 40_000]}).to_csv("posts.csv", index=False)
    monkeypatch.setattr(LabelSetPipeline, "preprocess", lambda *arguments: pytest.fail("A row was predicted."))
    with pytest.raises(SystemExit, match=r"(?=.*Row b)(?=.*history)(?=.*32,767)"):
        run_predict("posts.csv", "--output", "out.xlsx", "--batch-size", "1")
    assert not list(Path().glob("out.*"))


def test_interrupted_job_resumes_and_recomputes_changed_files(run_predict, transcribed_values, monkeypatch):
    monkeypatch.setattr("mmseq2set.media.transcription.CPU_BATCH_SIZE", 8)
    write_wav("calls/long.wav", create_speech(range(1, 50, 5), 52)[0])
    transcribe_values = Transcriber.__call__
    arguments = ("calls", "--transcribe", "--output")

    def interrupt_in_long_file(self, values):
        if len(transcribed_values) >= 10:
            raise KeyboardInterrupt
        return transcribe_values(self, values)

    with monkeypatch.context() as patch:
        patch.setattr(Transcriber, "__call__", interrupt_in_long_file)
        with pytest.raises(SystemExit, match="130"):
            run_predict(*arguments, "out.csv")
    assert not Path("out.csv").exists()
    shutil.copy("out.csv.partial", "other.csv.partial")
    write_recording("calls/a.wav", 900, seconds=2)

    transcribed_values.clear()
    run_predict(*arguments, "out.csv")
    file_names = [Path(value).name.partition("#")[0] for value in transcribed_values]
    assert file_names == ["a.wav", "long.wav", "long.wav", "c.wav"]

    transcribed_values.clear()
    run_predict(*arguments, "other.csv", "--language", "en")  # A job with other options reuses nothing.
    assert len(transcribed_values) == 13
    assert read_output("out.csv")["labels"].equals(read_output("other.csv")["labels"])
    assert sorted(path.name for path in Path().iterdir()) == ["calls", "other.csv", "out.csv"]


def test_bad_file_stops_job_unless_skipped(run_predict):
    Path("calls/bad.wav").write_text("no audio")
    with pytest.raises(SystemExit, match=r"bad\.wav is damaged"):
        run_predict("calls", "--output", "out.csv")
    run_predict("calls", "--output", "out.csv", "--skip-bad-media")
    table = read_output("out.csv").set_index("file")
    bad_row = table.loc[str(Path("calls/bad.wav"))]
    assert len(table) == 4
    assert bad_row["labels"] == ""
    assert "damaged" in bad_row["skipped"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.csv --output in.csv --overwrite", "is an input"),
        ("in.csv --output link.csv --overwrite", "is an input"),
        ("calls --output in.csv", "exists.*--overwrite"),
        ("calls --to-label 1 --output in.csv", "exists.*--overwrite"),
        ("--text wow --figure in.png", "exists.*--overwrite"),
        ("--image in.png --figure in.png --overwrite", "is an input"),
        ("--text wow --figure figure.docx", "End its name with"),
        ("calls --output text.csv", "text.csv.partial exists and is not"),
        ("calls --output database.csv", "database.csv.partial exists and is not"),
        ("calls --output out.vtt", "for one recording"),
        ("calls --output out.xls", "End its name with"),
        ("calls --output calls", "is a directory"),
        ("calls typo --output out.csv", "typo does not exist"),
        ("empty", "has no table, and no file"),
    ],
)
def test_rejected_command_changes_no_file(run_predict, arguments, message):
    for name in ("in.csv", "in.png", "text.csv.partial"):
        Path(name).write_text("text\nwe won\n")
    with closing(sqlite3.connect("database.csv.partial")) as database:
        database.execute("CREATE TABLE customers (name)")
    Path("link.csv").hardlink_to("in.csv")
    Path("empty").mkdir()
    expected_contents = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(SystemExit, match=message):
        run_predict(*arguments.split())
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == expected_contents


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX file modes")
@pytest.mark.parametrize(
    "arguments",
    [
        "calls --output out.csv",
        "calls --to-label 1 --output out.xlsx",
        "calls/a.wav --output out.vtt",
        "--text wow --figure out.svg",
    ],
)
def test_overwrite_keeps_file_mode(run_predict, transcribed_values, arguments):
    output_path = Path(arguments.split()[-1])
    output_path.touch(mode=0o600)
    run_predict(*arguments.split(), "--overwrite")
    assert output_path.stat().st_size > 0
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


def test_concurrent_job_with_same_output_is_rejected(run_predict):
    with open_journal(Path("out.csv.partial"), ""), pytest.raises(SystemExit, match="Another job is writing"):
        run_predict("calls", "--output", "out.csv")

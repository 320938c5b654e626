"""The files, tables and data sets that `predict` reads."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import load_dataset
from inference.multimodal_run import build_submodel, write_recording
from tiny import WORDS
from tiny_data import train_tiny_model, write_features
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.inference.rows import PRIOR_NOTE

TEXTS = ["We won the secret game today, wow!", "We lost again, and it was unreal!", "Wow, we really won this one!"]


@pytest.fixture(scope="module", name="text_model")
def save_text_model(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("text_model")
    build_submodel(run, "text").save_pretrained(directory)
    return directory


@pytest.fixture(name="predict_file")
def provide_predict_file(text_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def predict_file(*arguments):
        main(["predict", str(text_model), *arguments, "--json"])
        return [json.loads(line)["probabilities"]["happy"] for line in capsys.readouterr().out.splitlines()]

    return predict_file


@pytest.fixture(scope="module", name="expected")
def predict_texts(text_model):
    predictions = pipeline("label-set-prediction", model=text_model)(TEXTS)
    return pytest.approx([prediction["probabilities"]["happy"] for prediction in predictions], abs=1e-4)


def test_text_file_has_one_text_per_line(classify, tmp_path):
    lines = ['"we, won', "wow; wow, wow, wow"]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    assert list(classify(tmp_path / "lines.txt")) == classify(lines)


def test_text_file_can_list_media_files(classify, tmp_path):
    audio_path = write_recording(tmp_path / "a.wav")
    (tmp_path / "calls.txt").write_text("a.wav\n")
    assert list(classify(tmp_path / "calls.txt")) == [classify(audio=audio_path) | {"id": "a.wav"}]


def test_media_list_is_distinguished_from_sentences(classify, tmp_path):
    write_recording(tmp_path / "my talk.wav")
    list_path = tmp_path / "lines.txt"
    for line, expected_modalities in [("my talk.wav", ["audio"]), ("I love song.mp3", ["text"])]:
        list_path.write_text(line)
        assert next(classify(list_path))["modalities"] == expected_modalities


@pytest.mark.parametrize(("file_name", "content"), [("a.txt", "missing.aiff\n"), ("a.csv", "audio\nmissing.aiff\n")])
def test_missing_listed_file_is_rejected_unless_skipped(classify, tmp_path, file_name, content):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(ValueError, match="is not a file"):
        list(classify(tmp_path / file_name))
    assert "missing.aiff" in next(classify(tmp_path / file_name, skip_bad_media=True))["skipped"]


def test_texts_are_repaired_in_every_input_type(classify, tmp_path):
    (tmp_path / "a.csv").write_bytes(b"text\nisn\x92t it\n")
    (tmp_path / "a.txt").write_text("isn\x92t it\n", "utf-8")
    for inputs, encoding in [
        (tmp_path / "a.csv", "cp1252"),
        (tmp_path / "a.txt", None),
        ([{"text": "isn\x92t it", "unrated": [1], "shares": [0.5], "group": "a"}], None),
    ]:
        rows, _ = classify.read_rows(inputs, classify.resolve_options(encoding=encoding))
        assert [row["text"] for row in rows] == ["isn\u2019t it"]
    assert classify("wow \ud83d") == classify("wow \ufffd")


def test_several_files_are_predicted_in_order(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("calls").mkdir()
    write_recording("a.wav")
    write_recording("calls/c.wav")
    Path("b.csv").write_text("id,text\nx,we won\ny,wow\n")
    main(["predict", str(run.model), "--json", "a.wav", "b.csv", "calls"])
    row_ids = [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()]
    assert row_ids == ["a.wav", "b.csv:x", "b.csv:y", str(Path("calls/c.wav"))]


def test_only_sentence_column_is_read(predict_file, expected):
    pd.DataFrame({"Timestamp": ["2026/03/01 10:00"] * 3, "How did it go?": TEXTS}).to_csv("form.csv", index=False)
    assert predict_file("form.csv") == expected


def test_text_column_flag_overrides_default_column(predict_file, expected):
    pd.DataFrame({"text": TEXTS[::-1], "What else?": TEXTS}).to_csv("form.csv", index=False)
    assert predict_file("form.csv", "--text-column", "What else?") == expected
    with pytest.raises(SystemExit, match="Nothing"):
        predict_file("form.csv", "--text-column", "Nothing")


def test_header_rows_flag_skips_question_rows(predict_file, expected):
    table = pd.DataFrame({"Q1": ["What happened?", '{"ImportId":"QID1"}', *TEXTS]})
    table.assign(Q2=["Score", '{"ImportId":"QID2"}', 1, 2, 3]).to_csv("survey.csv", index=False)
    assert predict_file("survey.csv", "--header-rows", "3", "--text-column", "Q1") == expected


def test_no_header_flag_reads_first_row(predict_file, expected):
    pd.Series(TEXTS).to_csv("texts.csv", index=False, header=False)
    assert predict_file("texts.csv", "--no-header") == expected


def test_second_sheet_is_never_dropped(predict_file, expected):
    with pd.ExcelWriter("book.xlsx") as writer:
        pd.DataFrame({"text": ["wow"]}).to_excel(writer, sheet_name="March", index=False)
        pd.DataFrame({"text": TEXTS}).to_excel(writer, sheet_name="April", index=False)
    assert predict_file("book.xlsx", "--sheet", "April") == expected
    with pytest.raises(SystemExit, match=r"March.*April"):
        predict_file("book.xlsx")


def test_encoding_flag_is_used(predict_file, expected):
    pd.DataFrame({"text": TEXTS, "Straße": "Müller"}).to_csv("old.csv", index=False, encoding="cp1252")
    assert predict_file("old.csv", "--encoding", "cp1252") == expected


@pytest.fixture(scope="module", name="probe_run")
def train_probe(tmp_path_factory, text_encoder):
    """Return the data and the run of a probe that trained on every split, with random labels that it memorizes."""
    directory = tmp_path_factory.mktemp("probe")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"text": [" ".join(rng.choice(WORDS, 8)) for _ in range(80)], "labels": rng.choice(["a", "b", "a; b"], 80)}
    )
    mmseq2set.prepare_table(table, directory / "data", text="text", labels="labels")
    mmseq2set.train(directory / "data", output_dir=directory / "run", text_encoder=text_encoder)
    return directory / "data", directory / "run"


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_probe_predictions_score_as_evaluate_does(probe_run, tmp_path, suffix):
    data_path, run_path = probe_run
    output_path = tmp_path / f"predictions{suffix}"
    main(["predict", str(run_path), str(data_path), "--output", str(output_path)])
    model_report = mmseq2set.evaluate(run_path, data_path)
    file_report = mmseq2set.evaluate(output_path, data_path)
    assert file_report["out_of_fold_rows"] == model_report["out_of_fold_rows"] > 0
    assert file_report["micro_f1"] == model_report["micro_f1"]


def test_every_form_of_prepared_split_gets_out_of_fold_predictions(probe_run, tmp_path):
    data_path, run_path = probe_run
    classify = pipeline("label-set-prediction", model=run_path)
    data = mmseq2set.open_dataset(data_path)
    splits = load_dataset(str(data_path), cache_dir=tmp_path)
    saved_probabilities = list(json.loads((run_path / "out_of_fold.json").read_bytes()).values())
    for source in (data_path, data, splits, splits["test"], data.split("test")):
        predictions = list(classify(source))
        assert len(predictions) == len(splits["test"])
        for prediction in predictions:
            assert prediction["out_of_fold"]
            assert pytest.approx(list(prediction["probabilities"].values())) in saved_probabilities
    in_sample = [prediction["probabilities"] for prediction in classify(data, out_of_fold=False)]
    assert in_sample == [prediction["probabilities"] for prediction in classify(list(splits["test"]["text"]))]
    assert in_sample != [prediction["probabilities"] for prediction in predictions]


def test_table_rows_that_probe_trained_on_are_marked(probe_run, tmp_path):
    data_path, run_path = probe_run
    training_text = mmseq2set.open_dataset(data_path).split("test")["text"][0]
    pd.DataFrame({"text": [training_text.upper(), "wow"]}).to_csv(tmp_path / "texts.csv", index=False)
    main(["predict", str(run_path), str(tmp_path / "texts.csv"), "--output", str(tmp_path / "out.csv")])
    assert pd.read_csv(tmp_path / "out.csv")["in_sample"].notna().tolist() == [True, False]


def test_prepared_row_without_input_gets_prior_as_in_evaluate(tmp_path):
    data_path = write_features(
        tmp_path / "data", change=lambda split, row: row | {"x": None} if row["id"] == "r1" else row
    )
    model = train_tiny_model(data_path, tmp_path / "run", max_steps=2).model
    main(["predict", str(tmp_path / "run"), data_path, "--threshold=0.01", "--output", str(tmp_path / "out.jsonl")])
    prediction = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[1])
    assert prediction["notes"] == [PRIOR_NOTE]
    assert prediction["labels"] == ["a", "b", "c"]
    expected_report = mmseq2set.evaluate(model, data_path, threshold=0.01)
    assert mmseq2set.evaluate(tmp_path / "out.jsonl", data_path)["micro_f1"] == expected_report["micro_f1"]

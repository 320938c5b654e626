import csv
import json
from pathlib import Path

import numpy as np
import pytest
from inference.multimodal_run import build_submodel
from inference.spoken import create_speech
from recordings import write_wav
from transformers import pipeline

from mmseq2set.cli import main

CUES = [(1, 4, "Ann <3", "we won"), (5, 8, "Bob", "we lost wow")]


@pytest.fixture(autouse=True)
def assert_whisper_is_unused(transcribed_values):
    yield
    assert not transcribed_values


@pytest.fixture(name="transcript_path")
def write_transcript(tmp_path):
    path = tmp_path / "call.transcript.vtt"
    cues = (f"00:0{start}.000 --> 00:0{end}.000\n{speaker}: {text}\n" for start, end, speaker, text in CUES)
    path.write_text("\n".join(["WEBVTT\n", *cues]))
    return path


@pytest.fixture(name="audio_path")
def write_recording(tmp_path):
    return write_wav(tmp_path / "call.wav", np.c_[create_speech([5], 9, 1)[0], create_speech([1], 9)[0]])


def assert_timeline_matches(prediction, expected_predictions, cues=CUES):
    assert [tuple(map(item.get, ("start", "end", "speaker", "transcript"))) for item in prediction["timeline"]] == cues
    for utterance, expected in zip(prediction["timeline"], expected_predictions, strict=True):
        assert utterance["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-3)


def test_transcript_alone_is_predicted_from_its_words(classify, transcript_path):
    prediction = classify(transcript_path)
    assert_timeline_matches(prediction, classify(["we won", "we lost wow"]))
    assert prediction["modalities"] == ["text"]
    assert prediction["duration"] == 8
    assert [(item["speaker"], item["seconds"]) for item in prediction["speakers"]] == [("Ann <3", 3), ("Bob", 3)]
    whole_prediction = classify(transcript=str(transcript_path), timeline=False)
    assert whole_prediction == classify("we won we lost wow") | {"transcript": prediction["transcript"]}


@pytest.mark.parametrize("suffixes", [("", ""), ("&channel=2", "&channel=1")])
def test_recording_adds_the_voice(classify, transcript_path, audio_path, suffixes):
    prediction = classify(transcript=transcript_path, audio=audio_path, split_channels=any(suffixes))
    rows = [
        {"text": text, "audio": f"{audio_path}#t={start},{end}{suffix}"}
        for (start, end, _, text), suffix in zip(CUES, suffixes, strict=True)
    ]
    assert_timeline_matches(prediction, classify(rows, transcribe=False))
    assert prediction["modalities"] == ["text", "audio"]
    assert prediction["voice"]["probabilities"] != prediction["words"]["probabilities"]


def test_time_range_of_the_recording_selects_cues(classify, transcript_path, audio_path):
    prediction = classify(transcript=transcript_path, audio=f"{audio_path}#t=4.5")
    assert_timeline_matches(prediction, [classify(text="we lost wow", audio=f"{audio_path}#t=5,8")], CUES[1:])


def test_recording_that_ends_early_is_noted_or_rejected(classify, transcript_path, tmp_path):
    samples, _ = create_speech([1], 4.5)
    prediction = classify(transcript=transcript_path, audio=write_wav(tmp_path / "a.wav", samples))
    assert ["voice" in utterance for utterance in prediction["timeline"]] == [True, False]
    assert "after the end of the recording" in prediction["notes"][0]
    with pytest.raises(ValueError, match="before most of its transcript"):
        classify(transcript=transcript_path, audio=write_wav(tmp_path / "b.wav", samples[:8000]))


def test_single_modality_models(run, transcript_path, audio_path):
    classify_text, classify_audio = (
        pipeline("label-set-prediction", model=build_submodel(run, name), device="cpu") for name in ("text", "audio")
    )
    assert "does not listen" in classify_text(transcript=transcript_path, audio=audio_path)["notes"][0]
    expected = classify_audio([{"audio": f"{audio_path}#t={start},{end}"} for start, end, *_ in CUES])
    assert_timeline_matches(classify_audio(transcript=transcript_path, audio=audio_path), expected)
    with pytest.raises(ValueError, match="needs the recording"):
        classify_audio(transcript_path)


def test_empty_and_invalid_transcripts(classify, tmp_path):
    path = tmp_path / "a.vtt"
    path.write_text("WEBVTT\n\n00:01.000 --> 00:02.000\n[music]\n")
    prediction = classify(path)
    assert (prediction["labels"], prediction["timeline"]) == ([], [])
    assert prediction["notes"] == ["The transcript has no speech."]
    path.write_text("Hello")
    with pytest.raises(ValueError, match=r"a\.vtt starts neither"):
        classify(path)
    assert "starts neither" in classify(path, skip_bad_media=True)["skipped"]


def test_command_pairs_transcripts_with_recordings(run, transcript_path, audio_path, tmp_path, capsys):
    command = ["predict", str(run.model)]
    main([*command, str(tmp_path), "--output", str(tmp_path / "out.csv")])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    assert [(item["file"], item["speaker"], "voice" in item) for item in records] == [
        (str(transcript_path), speaker, True) for _, _, speaker, _ in CUES
    ]
    other_path = str(Path(audio_path).rename(tmp_path / "other.wav"))
    for arguments in ([other_path], ["--audio", other_path]):
        main([*command, str(transcript_path), *arguments, "--json"])
        assert json.loads(capsys.readouterr().out)["modalities"] == ["text", "audio"]
    main([*command, str(transcript_path), "--output", str(tmp_path / "out.vtt")])
    main([*command, str(tmp_path / "out.vtt")])
    line = capsys.readouterr().out.splitlines()[-2]
    assert line.startswith("   0:01.0  Ann <3  ")
    assert line.endswith("  we won")


def test_table_column_of_transcript_paths_is_read_as_files(classify, transcript_path, audio_path, tmp_path):
    table_path = tmp_path / "calls.csv"
    table_path.write_text("agent,transcript\nAnn,call.transcript.vtt\n")
    assert list(classify(table_path)) == [classify(transcript_path)]
    table_path.write_text("audio,transcript\ncall.wav,call.transcript.vtt\n")
    assert list(classify(table_path)) == [classify(transcript=transcript_path, audio=audio_path)]


def test_directory_gives_one_row_for_the_copies_of_a_transcript(classify, transcript_path, tmp_path):
    for name in ("call.cc.vtt", "talk.srt", "talk.vtt", "talk.de.vtt"):
        (tmp_path / name).write_bytes(transcript_path.read_bytes())
    names = [Path(prediction["id"]).name for prediction in classify(tmp_path)]
    assert names == ["call.transcript.vtt", "talk.de.vtt", "talk.vtt"]

"""Speakers and past-only context are the same in prepared data, tables, single rows and timelines."""

import numpy as np
import pandas as pd
import pytest
from inference.spoken import create_speech
from recordings import write_wav
from tiny_data import train_tiny_model
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.inference.rows import NO_INPUT_NOTE

TEXTS = ["we won", "we lost", "wow", "so very", "the game"]
SPEAKERS = ["we", "b", "WE", "", "b"]  # The first and third differ only in case, and the fourth is unknown.
INPUT_NAMES = ["text", "context", "own_context", "speaker"]
CONVERSATION_FLAGS = ["--conversation=talk", "--order=turn", "--speaker=who"]


def prepare_conversations(directory, *flags):
    """Prepare a shuffled table of twelve conversations with five turns each."""
    rows = [
        {
            "id": f"{conversation_id}.{turn}",
            "talk": conversation_id,
            "turn": turn,
            "who": speaker,
            "said": text + " !" * conversation_id,
            "joy": int(speaker == "b"),
            "split": "validation" if conversation_id < 3 else "train",
        }
        for conversation_id in range(12)
        for turn, (speaker, text) in enumerate(zip(SPEAKERS, TEXTS, strict=True))
    ]
    table_path = directory / "talks.csv"
    pd.DataFrame(rows).sample(frac=1, random_state=0).to_csv(table_path, index=False)
    main(["prepare", "table", str(table_path), f"--output={directory}/data", "--text=said", "--labels=joy", *flags])
    return mmseq2set.open_dataset(directory / "data")


def get_first_conversation(data, column):
    rows = sorted(data.split("validation").to_list(), key=lambda row: row["id"])
    return [row[column] for row in rows if row["id"].startswith("0.")]


def get_probabilities(predictions):
    return [prediction["probabilities"]["joy"] for prediction in predictions]


def test_prepared_rows_have_speaker_and_context(tmp_path):
    first, second, third, fourth, fifth = TEXTS
    data = prepare_conversations(tmp_path, *CONVERSATION_FLAGS, "--context=3")
    assert get_first_conversation(data, "speaker") == [["we"], ["b"], ["WE"], None, ["b"]]
    assert get_first_conversation(data, "own_context") == [[third], [fifth], [first], None, [second]]
    data = prepare_conversations(tmp_path, *CONVERSATION_FLAGS, "--context=2", "--past-only")
    assert get_first_conversation(data, "context") == [None, [first], [first, second], [second, third], [third, fourth]]
    assert get_first_conversation(data, "own_context") == [None, None, [first], None, None]


@pytest.mark.parametrize(
    ("flags", "expected_names"),
    [(["--speaker=who"], ["text", "speaker"]), ([*CONVERSATION_FLAGS, "--context=1"], ["text", "context", "speaker"])],
)
def test_flags_determine_conversation_modalities(tmp_path, flags, expected_names):
    assert [modality.name for modality in prepare_conversations(tmp_path, *flags).schema.modalities] == expected_names


@pytest.mark.parametrize(
    ("flag", "message"), [("--past-only", "Context needs both"), ("--speaker=joy", "both an input and a label")]
)
def test_inconsistent_conversation_flags_are_rejected(tmp_path, flag, message):
    with pytest.raises(SystemExit, match=message):
        prepare_conversations(tmp_path, flag)


def test_identical_first_turns_do_not_merge_splits(tmp_path):
    table = pd.DataFrame(
        {"talk": conversation_id, "who": speaker, "text": text, "joy": int(speaker == "b")}
        for conversation_id in range(40)
        for speaker, text in [("a", "Hello"), ("b", f"It is {conversation_id}")]
    )
    options = {"text": "text", "labels": "joy", "context": 1, "conversation": "talk"}
    expected_sizes = mmseq2set.prepare_table(table, tmp_path / "data", **options).rows
    assert len(expected_sizes) == 3
    assert (
        mmseq2set.prepare_table(table, tmp_path / "data", past_only=True, speaker="who", **options).rows
        == expected_sizes
    )


@pytest.fixture(scope="module", name="past_only_run")
def train_past_only_model(tmp_path_factory, text_encoder):
    """Return the pipeline, the prepared data and the source table."""
    directory = tmp_path_factory.mktemp("conversations")
    data = prepare_conversations(directory, *CONVERSATION_FLAGS, "--context=2", "--past-only")
    model = train_tiny_model(str(directory / "data"), directory / "run", text_encoder=text_encoder, max_steps=4).model
    return pipeline("label-set-prediction", model=model), data, pd.read_csv(directory / "talks.csv", dtype={"id": str})


def test_table_matches_prepared_rows_and_ignores_later_turns(past_only_run):
    classify, data, table = past_only_run
    expected = {prediction["id"]: prediction for prediction in classify(table)}
    assert expected["0.2"]["modalities"] == INPUT_NAMES
    prepared_rows = data.split("validation").select_columns(["id", *INPUT_NAMES]).to_list()
    first_turns = table[table["turn"] < 3].rename(columns={"who": "Speaker"})
    for source in (prepared_rows, first_turns):
        predictions = list(classify(source))
        expected_probabilities = get_probabilities(expected[prediction["id"]] for prediction in predictions)
        assert get_probabilities(predictions) == pytest.approx(expected_probabilities, abs=1e-4)


def test_speaker_column_is_optional_but_text_is_required(past_only_run):
    classify, _, table = past_only_run
    predictions = classify(table.drop(columns="who"))
    assert {name for prediction in predictions for name in prediction["modalities"]} == {"text", "context"}
    with pytest.raises(ValueError, match="the model reads: text"):
        list(classify(table[["who", "turn"]]))
    assert classify(text="wow", speaker=2) == classify(text="wow", speaker="2")


def test_blank_turn_gets_no_labels_from_its_context(past_only_run):
    classify, _, _ = past_only_run
    prediction = classify(text="", context=["we won"], speaker="we", threshold=0.001)
    assert prediction["labels"] == []
    assert prediction["notes"] == [NO_INPUT_NOTE]


@pytest.mark.parametrize("speaker_names", [None, ["we", "b"]])
def test_channels_are_speakers(past_only_run, tmp_path, monkeypatch, speaker_names):
    def transcribe_values(self, waveforms):
        return [TEXTS[int(waveform.source.start // 5)] for waveform in waveforms]

    monkeypatch.setattr("mmseq2set.media.transcription.Transcriber.__call__", transcribe_values)
    channels = [create_speech([1, 11], 16)[0], create_speech([6], 16, first_index=1)[0]]
    call_path = write_wav(tmp_path / "call.wav", np.stack(channels, axis=1))
    classify, _, _ = past_only_run
    rows = [
        {"text": TEXTS[0]},
        {"text": TEXTS[1], "context": TEXTS[:1]},
        {"text": TEXTS[2], "context": TEXTS[:2], "own_context": TEXTS[:1]},
    ]
    if speaker_names:
        rows = [row | {"speaker": speaker_names[turn % 2]} for turn, row in enumerate(rows)]
    timeline = classify(audio=call_path, speaker=speaker_names, split_channels=True)["timeline"]
    assert get_probabilities(timeline) == pytest.approx(get_probabilities(classify(rows)), abs=1e-4)

import json
import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import av
import numpy as np
import pytest
from inference.multimodal_run import build_submodel, get_multimodal_run
from inference.spoken import create_speech, get_time_ranges
from recordings import (
    SAMPLING_RATE,
    create_gray_frames,
    create_tone,
    write_audio_tracks,
    write_audio_with_gap,
    write_clip,
    write_wav,
)
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.media.recordings import Waveform
from mmseq2set.media.speaker_changes import load_network
from mmseq2set.media.transcription import Transcriber
from mmseq2set.media.voice_activity import VoiceActivityDetector

TASK = "label-set-prediction"
TEXTS = ["we won", "we lost wow", "secret !", "unreal"]


@pytest.fixture(autouse=True)
def transcribed_batches(monkeypatch):
    """Replaces Whisper by a stub whose text depends on the ten seconds in which the speech starts."""
    batches = []

    def transcribe(self, waveforms):
        batches.append(waveforms)
        return [
            TEXTS[int(waveform.source.start // 10 if waveform.source else 0) % 4] if waveform.speech_ranges else None
            for waveform in waveforms
        ]

    monkeypatch.setattr(Transcriber, "__call__", transcribe)
    return batches


@pytest.fixture(autouse=True)
def skip_speaker_changes(monkeypatch):
    monkeypatch.setattr("mmseq2set.media.speaker_changes.load_network", lambda device: None)


def create_pipeline(*modality_names, **config_fields):
    model = build_submodel(get_multimodal_run(), *modality_names)
    model.config.update({"transcribe": True} | config_fields)
    return pipeline(TASK, model=model, device="cpu")


def assert_probabilities_close(prediction, expected, tolerance=1e-4):
    assert prediction["probabilities"] == pytest.approx(expected["probabilities"], abs=tolerance)


@pytest.mark.parametrize("names", [("text",), ("audio",), ("text", "audio"), ("text", "audio", "video")])
def test_utterances_match_predictions_for_their_time_ranges(tmp_path, names):
    samples, expected_ranges = create_speech([1, 12, 23, 31], 36)
    path = write_clip(tmp_path / "talk.mkv", create_gray_frames(36), samples, fps=1, codecs=("libx264", "flac"))
    classify = create_pipeline(*names)
    prediction = classify(video=path)
    np.testing.assert_allclose(get_time_ranges(prediction), expected_ranges, atol=0.5)
    rows = [
        {"video": f"{path}#t={start},{end}", "text": text if "text" in names else None}
        for (start, end), text in zip(get_time_ranges(prediction), TEXTS, strict=True)
    ]
    expected_utterances = classify(rows)
    for utterance, expected, text in zip(prediction["timeline"], expected_utterances, TEXTS, strict=True):
        assert utterance["transcript"] == text
        assert utterance["labels"] == expected["labels"]
        assert "timeline" not in expected
        assert_probabilities_close(utterance, expected, 1e-3)
    assert prediction["modalities"] == list(names)
    assert "notes" not in prediction
    assert set(prediction["labels"]) <= {label for expected in expected_utterances for label in expected["labels"]}
    assert prediction["duration"] == pytest.approx(36, abs=0.1)
    durations = np.diff(get_time_ranges(prediction))[:, 0]
    for label, probability in prediction["probabilities"].items():
        values = [expected["probabilities"][label] for expected in expected_utterances]
        expected_probability = max(values) if label in prediction["labels"] else np.average(values, weights=durations)
        assert probability == pytest.approx(expected_probability, abs=1e-3)
    assert "timeline" not in classify(video=path, timeline=False)
    partial_prediction = classify(video=f"{path}#t=10,28", timeline=True)
    np.testing.assert_allclose(get_time_ranges(partial_prediction), expected_ranges[1:3], atol=0.5)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp3", "mp3"), ("a.ogg", "libopus"), ("a.webm", "libopus"), ("a.ts", "mp2")]
)
def test_times_are_correct_for_compressed_quiet_audio(tmp_path, name, codec):
    samples, expected = create_speech([2, 15, 29], 34)
    path = write_clip(tmp_path / name, samples=samples / 30, codecs=(None, codec))
    np.testing.assert_allclose(get_time_ranges(create_pipeline("text")(audio=path)), expected, atol=0.5)


def test_quick_reply_is_its_own_utterance(tmp_path, monkeypatch):
    monkeypatch.setattr("mmseq2set.media.speaker_changes.load_network", load_network)
    question, question_ranges = create_speech([1], 8)
    reply, reply_ranges = create_speech([question_ranges[0, 1] + 0.1], 8, first_index=3)
    prediction = create_pipeline("text")(audio=write_wav(tmp_path / "a.wav", question + reply), timeline=True)
    np.testing.assert_allclose(get_time_ranges(prediction), [*question_ranges, *reply_ranges], atol=0.3)


def test_times_are_correct_after_timestamp_gap(tmp_path):
    samples, expected = create_speech([2, 21, 29], 34)
    path = write_audio_with_gap(tmp_path / "a.webm", samples, (8, 20))
    np.testing.assert_allclose(get_time_ranges(create_pipeline("text")(audio=path)), expected, atol=0.5)


@pytest.mark.parametrize(
    ("name", "codecs", "split_channels"),
    [("a.wav", None, True), ("a.mp3", (None, "mp3"), False), ("a.mkv", ("libx264", "flac"), False)],
)
def test_timeline_opens_file_twice_and_batches_utterances(
    tmp_path, monkeypatch, transcribed_batches, name, codecs, split_channels
):
    samples, _ = create_speech(range(1, 100, 5), 101)
    if split_channels:
        path = write_wav(tmp_path / name, np.c_[samples, 0 * samples])
    else:
        path = write_clip(tmp_path / name, create_gray_frames(101 if codecs[0] else 0), samples, fps=1, codecs=codecs)
    classify = create_pipeline("text", "audio", "video")
    open_container = Mock(wraps=av.open)
    create_detector = Mock(wraps=VoiceActivityDetector)
    monkeypatch.setattr(av, "open", open_container)
    for module in ("media.voice_activity", "inference.utterances"):
        monkeypatch.setattr(f"mmseq2set.{module}.VoiceActivityDetector", create_detector)
    prediction = classify({"video" if name == "a.mkv" else "audio": path}, split_channels=split_channels)
    assert len(prediction["timeline"]) == 20
    assert ("video" in prediction["modalities"]) == (name == "a.mkv")
    assert open_container.call_count <= 2
    assert create_detector.call_count == (2 if split_channels else 1)
    assert [len(batch) for batch in transcribed_batches] == [16, 4]


def test_short_recording_is_decoded_once(tmp_path, monkeypatch):
    path = write_wav(tmp_path / "a.wav", create_speech([0.5], 4)[0])
    classify = create_pipeline("text", "audio")
    open_container = Mock(wraps=av.open)
    monkeypatch.setattr(av, "open", open_container)
    assert classify(audio=path, timeline=False)["modalities"] == ["text", "audio"]
    assert open_container.call_count == 1


def test_memory_is_independent_of_duration(tmp_path):
    classify = create_pipeline("text")
    samples, _ = create_speech([1, 170], 180)
    path = write_wav(tmp_path / "a.wav", samples)
    classify(audio=f"{path}#t=0,31")
    tracemalloc.start()
    timeline = classify(audio=path)["timeline"]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(timeline) == 2
    assert peak_bytes < samples.nbytes / 5


@pytest.mark.parametrize("timeline", [False, True])
def test_waveform_matches_its_file(tmp_path, timeline):
    samples, _ = create_speech([1, 5], 9)
    path = write_clip(tmp_path / "a.wav", samples=samples, codecs=(None, "pcm_f32le"))
    classify = create_pipeline("text", "audio")
    assert classify(audio=Waveform(samples), timeline=timeline) == classify(audio=path, timeline=timeline)


@pytest.mark.parametrize(("max_recording_seconds", "expected"), [(None, True), (25, True), (35, False), (600, False)])
def test_default_depends_on_training_durations(tmp_path, max_recording_seconds, expected):
    classify = create_pipeline("audio", max_recording_seconds=max_recording_seconds)
    path = write_wav(tmp_path / "a.wav", create_speech([1], 40)[0])
    assert ("timeline" in classify(audio=path)) == expected
    assert "timeline" in classify(audio=path, timeline=True)


def test_context_is_adjacent_transcripts(tmp_path):
    config = build_submodel(get_multimodal_run(), "text").config
    context = replace(config.modalities[0], name="context", kind="context", columns=["said", "talk", "", "1"])
    config.modalities = [*config.modalities, context]
    classify = pipeline(TASK, model=mmseq2set.MMS2SModel(config), device="cpu")
    timeline = classify(audio=write_wav(tmp_path / "a.wav", create_speech([1, 12, 23, 31], 36)[0]))["timeline"]
    assert_probabilities_close(timeline[1], classify(text=TEXTS[1], context=[TEXTS[0], TEXTS[2]]))
    assert_probabilities_close(timeline[3], classify(text=TEXTS[3], context=[TEXTS[2]]))


@pytest.mark.parametrize("crosstalk_gain", [0.1, 0.6])
def test_split_channels_handles_overlap_and_crosstalk(tmp_path, transcribed_batches, crosstalk_gain):
    left, left_ranges = create_speech([1, 10], 20)
    right, right_ranges = create_speech([5, 11 if crosstalk_gain < 0.5 else 15], 20, first_index=1)
    channels = np.c_[left + crosstalk_gain * right, right + crosstalk_gain * left]
    prediction = create_pipeline("audio")(audio=write_wav(tmp_path / "call.wav", channels), split_channels=True)
    assert [utterance["speaker"] for utterance in prediction["timeline"]] in ([1, 2, 1, 2], [1, 2, 2, 1])
    np.testing.assert_allclose(get_time_ranges(prediction)[:2], [left_ranges[0], right_ranges[0]], atol=0.5)
    waveform = transcribed_batches[0][1]
    expected = channels[round(waveform.source.start * SAMPLING_RATE) :, 1][: len(waveform.samples)]
    np.testing.assert_allclose(waveform.samples, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("gains", "message"),
    [([1], "has 1 channel, not two"), ([1, 1], "same audio"), ([0.5, 1], "same audio"), ([1, -1], "same audio")],
)
def test_split_channels_rejects_mono_and_dual_mono(tmp_path, gains, message):
    path = write_wav(tmp_path / "a.wav", np.outer(create_speech([1, 5], 9)[0], gains))
    with pytest.raises(ValueError, match=rf"a\.wav .*{message}"):
        create_pipeline("audio")(audio=path, split_channels=True)


def test_all_audio_tracks_are_read_and_dubs_are_noted(tmp_path):
    tracks = [create_speech([1], 9)[0], create_speech([5], 9, first_index=1)[0]]
    classify = create_pipeline("text")
    path = write_audio_tracks(tmp_path / "call.mp4", tracks, "aac")
    prediction = classify(audio=path, timeline=True)
    assert len(prediction["timeline"]) == 2
    assert "2 audio tracks were mixed" in prediction["notes"][0]
    assert "notes" not in classify(audio=path, split_channels=True)
    assert [utterance["speaker"] for utterance in classify(audio=path, split_channels=True)["timeline"]] == [1, 2]
    dubbed_path = write_audio_tracks(tmp_path / "film.mkv", tracks, languages=["eng", "ger"])
    for timeline in (False, True):
        assert "Audio track 2" in classify(audio=dubbed_path, timeline=timeline)["notes"][0]


@pytest.mark.parametrize("duration", [3, 31])
def test_silence_music_and_noise_get_no_labels(tmp_path, duration):
    classify = create_pipeline("text", "audio")
    frequencies = [200 + 40 * (index % 5) for index in range(2 * duration)]
    chords = np.concatenate([sum(create_tone(0.5, root * ratio) for ratio in (1, 1.25, 1.5)) for root in frequencies])
    for samples in (0 * chords, chords / 2, np.random.default_rng(0).normal(0, 0.1, len(chords))):
        path = write_wav(tmp_path / "a.wav", samples)
        prediction = classify(audio=path)
        assert not prediction["labels"]
        assert not any(prediction["probabilities"].values())
        assert not prediction.get("timeline")
        assert prediction["notes"] == ["No speech was heard in this recording."]
    prediction = classify(text="we won", audio=path)
    assert prediction["probabilities"] == classify("we won")["probabilities"]
    assert prediction["notes"]
    assert create_pipeline("audio", transcribe=False)(audio=path)["modalities"] == ["audio"]  # it may classify music


@pytest.mark.parametrize("arguments", [{}, {"text": "wow"}, {"timeline": True}])
def test_transcriber_overrules_voice_activity_detection_for_short_audio(tmp_path, monkeypatch, arguments):
    monkeypatch.setattr(Transcriber, "__call__", lambda self, waveforms: ["we won"] * len(waveforms))
    path = write_wav(tmp_path / "a.wav", create_tone(2))
    prediction = create_pipeline("text", "audio")(**{"audio": path, **arguments})
    assert prediction["modalities"] == ["text", "audio"]
    assert "notes" not in prediction


def test_transcribe_false_never_calls_transcriber(tmp_path, transcribed_batches):
    classify = create_pipeline("text", "audio")
    assert classify(audio=write_wav(tmp_path / "a.wav", create_tone(2)), transcribe=False)["modalities"] == []
    prediction = classify(audio=write_wav(tmp_path / "b.wav", create_speech([1], 31)[0]), transcribe=False)
    assert [utterance["transcript"] for utterance in prediction["timeline"]] == [""]
    assert not transcribed_batches


def test_words_and_voice_match_single_modality_predictions(tmp_path):
    classify = create_pipeline("text", "audio")
    path = write_wav(tmp_path / "a.wav", create_speech([0.5], 4)[0])
    prediction = classify(audio=path)
    assert prediction["modalities"] == ["text", "audio"]
    assert prediction["transcript"] == "we won"
    ((start, end),) = get_time_ranges(classify(audio=path, timeline=True))
    expected_voice = classify(audio=f"{path}#t={start},{end}", transcribe=False)
    for key, expected in (("words", classify("we won")), ("voice", expected_voice)):
        assert key not in expected
        assert prediction[key]["labels"] == expected["labels"]
        assert_probabilities_close(prediction[key], expected)


@pytest.mark.parametrize("duration", [25, 70])
def test_prediction_is_independent_of_trailing_silence(tmp_path, duration):
    classify = create_pipeline("text", "audio")
    path, padded_path = (write_wav(tmp_path / f"{end}.wav", create_speech([0.5], end)[0]) for end in (4, duration))
    assert classify(audio=padded_path, timeline=False) == classify(audio=path)


def test_unused_recording_gets_note(tmp_path):
    classify = create_pipeline("text", transcribe=False)
    path = write_wav(tmp_path / "a.wav", create_speech([1], 31)[0])
    assert "not used, as there is a text" in classify(text="wow", audio=path)["notes"][0]
    assert "not used, as transcribing is off" in classify(audio=path, transcribe=False)["notes"][0]
    assert "video was not used" in classify(audio=path, video=get_multimodal_run().root / "1.mp4")["notes"][0]
    assert classify(video=get_multimodal_run().root / "0.mp4")["notes"] == ["This video has no sound."]


def test_families_are_on_utterances_and_the_recording(tmp_path):
    labels = create_pipeline("text").model.config.labels
    families = {"first": labels[:1], "rest": labels[1:]}
    classify = create_pipeline("text", "audio", label_families=families)
    path = write_wav(tmp_path / "a.wav", create_speech([1], 5)[0])
    for family, expected_names in ((None, ["first", "rest"]), ("rest", ["rest"])):
        prediction = classify(audio=path, timeline=True, threshold=0.01, family=family)
        for item in (prediction, prediction["voice"], *prediction["timeline"]):
            assert item["labels"]
            assert item["families"] == {
                name: [label for label in item["labels"] if label in families[name]] for name in expected_names
            }


def test_unknown_language_is_rejected():
    with pytest.raises(ValueError, match="no language 'Klingon'"):
        create_pipeline("text")("we won", language="Klingon")


def test_predict_command_prints_plots_and_writes_subtitles(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Transcriber, "__call__", lambda self, values: [f"<b>{self.language}\n\n--> &"] * len(values))
    command = ["predict", str(get_multimodal_run().model), write_wav(tmp_path / "a.wav", create_speech([1, 61], 65)[0])]
    main([*command, "--language", "French", "--figure", str(tmp_path / "a.svg")])
    assert "\n   1:00." in capsys.readouterr().out
    assert "Utterances" in (tmp_path / "a.svg").read_text()
    main([*command, "--json"])
    start, end = get_time_ranges(json.loads(capsys.readouterr().out))[1]
    main([*command, "--language", "fr", "--output", str(tmp_path / "a.vtt")])
    header, _, cue = (tmp_path / "a.vtt").read_text().split("\n\n")
    assert header == "WEBVTT"
    assert cue.startswith(f"00:01:{start - 60:06.3f} --> 00:01:{end - 60:06.3f}\n[")
    assert cue.endswith("] &lt;b&gt;fr  --&gt; &amp;\n")

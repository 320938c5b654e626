from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from inference.spoken import create_speech, read_sentence
from recordings import SAMPLING_RATE, create_gray_frames, create_tone, write_clip, write_wav

from mmseq2set.media import transcription, whisper
from mmseq2set.media.recordings import Waveform
from mmseq2set.media.transcription import Transcriber, get_language_code, load_whisper
from mmseq2set.media.whisper import EncodedWindow, Hypothesis

MODEL_NAME = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def transcriber():
    return Transcriber(MODEL_NAME, "cpu")


@pytest.fixture(scope="module")
def tiny_whisper(transcriber):
    return load_whisper(MODEL_NAME, transcriber.revision, transcriber.device)


def test_audio_in_memory_is_transcribed(transcriber):
    samples = read_sentence(3)
    expected, *transcripts = transcriber([Waveform(samples), {"array": samples, "sampling_rate": SAMPLING_RATE}, []])
    assert expected
    assert transcripts == [expected, None]


def get_token_ids(hypotheses):
    return [hypothesis.token_ids for hypothesis in hypotheses]


@torch.no_grad()
@pytest.mark.parametrize("language", [None, "de"])
def test_fully_padded_window_matches_generate(tiny_whisper, monkeypatch, language):
    monkeypatch.setenv("MMSEQ2SET_PRECISION", "float32")
    monkeypatch.setattr(whisper, "SILENCE_FRAMES", 1500)
    extractor = tiny_whisper.processor.feature_extractor
    inputs = extractor(read_sentence(0), sampling_rate=SAMPLING_RATE, return_tensors="pt")
    expected = tiny_whisper.model.generate(**inputs, language=language, task="transcribe")
    hypotheses = tiny_whisper.decode_windows(tiny_whisper.encode_windows([read_sentence(0)]), [0], language)
    assert get_token_ids(hypotheses) == expected.tolist()


@torch.no_grad()
def test_subsampled_silence_approximates_full_padding(tiny_whisper, monkeypatch):
    (window,) = tiny_whisper.encode_windows([read_sentence(1)])
    monkeypatch.setattr(whisper, "SILENCE_FRAMES", 1500)
    (full_window,) = tiny_whisper.encode_windows([read_sentence(1)])
    assert len(window.hidden_states) < 300
    assert torch.cosine_similarity(window.hidden_states[:120], full_window.hidden_states[:120]).mean() > 0.95


@torch.no_grad()
@pytest.mark.parametrize("duration", [7, 29])
def test_padded_batch_matches_single_windows(tiny_whisper, monkeypatch, duration):
    monkeypatch.setenv("MMSEQ2SET_PRECISION", "float32")
    monkeypatch.setattr(whisper, "MAX_CPU_PADDING_RATIO", np.inf)
    windows = [create_speech([0, 4], duration)[0], read_sentence(1)]
    for window, encoded in zip(windows, tiny_whisper.encode_windows(windows), strict=True):
        (expected,) = tiny_whisper.encode_windows([window])
        torch.testing.assert_close(encoded.hidden_states, expected.hidden_states, atol=5e-3, rtol=0)
    token_ids = get_token_ids(tiny_whisper.transcribe_windows(windows, [0, 1]))
    assert token_ids == [tiny_whisper.transcribe_windows([window], [0])[0].token_ids for window in windows]
    assert all(token_ids)


def test_each_utterance_is_one_window(transcriber, monkeypatch):
    transcribe_windows = Mock(side_effect=lambda windows, *_: [Hypothesis([], "a", None, 0, 0)] * len(windows))
    monkeypatch.setattr(transcription, "load_whisper", lambda *_: Mock(transcribe_windows=transcribe_windows))
    samples, _ = create_speech([1, 8, 27, 31, 100], 110)
    assert transcriber([None, Waveform(samples), Waveform(samples[:SAMPLING_RATE])]) == [None, "a a a a a", None]
    ((windows, _, _),) = [call.args for call in transcribe_windows.call_args_list]
    assert sum(map(len, windows)) < 20 * SAMPLING_RATE
    assert sum(np.square(window).sum() for window in windows) == pytest.approx(np.square(samples).sum(), rel=1e-3)


def test_language_is_detected_for_each_window_with_recording_prior(tiny_whisper):
    english, german, korean = (tiny_whisper.generation_config.lang_to_id[f"<|{code}|>"] for code in ("en", "de", "ko"))
    probabilities = torch.zeros(4, tiny_whisper.model.config.vocab_size)
    ambiguous = [0.4, 0.0, 0.6]
    probabilities[:, [english, german, korean]] = torch.tensor([[1, 0, 0], [0.05, 0.95, 0], ambiguous, ambiguous])
    windows = [EncodedWindow(None, None, frame_count) for frame_count in (500, 100, 50, 50)]
    language_ids = tiny_whisper._detect_languages(probabilities.log(), windows, [0, 0, 0, 1])
    assert language_ids == [english, german, english, korean]


@pytest.mark.parametrize(
    ("no_speech_probability", "mean_log_probability", "expected"),
    [(0.9, -0.3, False), (0.9, -1.5, True), (0.1, -1.5, False)],
)
def test_silence_requires_both_whisper_conditions(no_speech_probability, mean_log_probability, expected):
    assert Hypothesis([1], "Help!", None, mean_log_probability, no_speech_probability).is_silence == expected


def test_repetition_loop_falls_back_to_deterministic_sampling(tiny_whisper, monkeypatch):
    decode_windows = tiny_whisper.decode_windows

    def decode_with_loops(*arguments):
        return [replace(hypothesis, text="no, " * 50) for hypothesis in decode_windows(*arguments)]

    (expected,) = tiny_whisper.transcribe_windows([read_sentence(0)], [0])
    monkeypatch.setattr(tiny_whisper, "decode_windows", decode_with_loops)
    (single,) = tiny_whisper.transcribe_windows([read_sentence(0)], [0])
    _, batched = tiny_whisper.transcribe_windows([read_sentence(1), read_sentence(0)], [0, 1])
    assert single.text == batched.text
    assert single.token_ids[:3] == expected.token_ids[:3]
    assert not single.is_repetition_loop


def test_whisper_overrules_voice_activity_detection_only_for_speech(transcriber):
    noise = np.random.default_rng(0).normal(0, 0.1, 3 * SAMPLING_RATE).astype(np.float32)
    signals = [read_sentence(0), noise, create_tone(3), 0 * noise]
    transcripts = transcriber([Waveform(signal, speech_ranges=()) for signal in signals])
    assert transcripts[0]
    assert transcripts[1:] == [None, None, None]


def test_video_and_end_of_long_file_are_transcribed(transcriber, tmp_path):
    video_path = write_clip(tmp_path / "talk.mkv", create_gray_frames(3), read_sentence(0), codecs=("libx264", "flac"))
    mute_path = write_clip(tmp_path / "mute.mp4", create_gray_frames(3))
    long_path = write_wav(tmp_path / "long.wav", create_speech([65], 70)[0])
    video_transcript, mute_transcript, long_transcript = transcriber([video_path, mute_path, long_path])
    assert "three weeks late" in video_transcript
    assert "three weeks late" in long_transcript
    assert mute_transcript is None


def test_default_model_is_pinned_without_hub_lookup(monkeypatch):
    monkeypatch.delattr(transcription, "resolve_revision")
    assert Transcriber().revision == transcription.DEFAULT_REVISION


def test_language_names_are_normalized():
    assert {get_language_code(name) for name in ("de", "DE", " German", "de-AT", "de_CH")} == {"de"}
    with pytest.raises(ValueError, match="no language 'Klingon'"):
        get_language_code("Klingon")

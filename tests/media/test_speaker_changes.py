import numpy as np
import pytest
import torch
from inference.spoken import read_sentence

from mmseq2set.media import speaker_changes
from mmseq2set.media.recordings import SAMPLING_RATE
from mmseq2set.media.speaker_changes import download_weights, find_change_frames, find_speaker_changes, load_network

CPU = torch.device("cpu")


def test_network_matches_onnx_runtime(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    samples = read_sentence(0)[None]
    (expected,) = onnxruntime.InferenceSession(download_weights()).run(None, {"input_values": samples[None]})
    with torch.no_grad():
        probabilities = load_network(CPU)(torch.from_numpy(samples)).softmax(-1)
    np.testing.assert_allclose(probabilities, np.exp(expected), atol=1e-3)


def test_change_is_found_between_two_voices_only():
    first, other_voice, same_voice = map(read_sentence, (0, 3, 1))
    utterances = [np.r_[first, other_voice], np.r_[first, same_voice], first[:4000]]
    expected = [[pytest.approx(len(first) / SAMPLING_RATE, abs=0.2)], [], []]
    assert find_speaker_changes(utterances, CPU) == expected


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([(1, 30), (0, 10), (1, 30)], []),
        ([(1, 30), (0, 10), (2, 30), (1, 20)], [35, 70]),
        ([(1, 30), (2, 3), (4, 20), (1, 30)], []),
        ([(1, 50), (4, 10), (2, 20)], [60]),
        ([(1, 20), (4, 10), (2, 50)], [20]),
        ([(0, 20)], []),
    ],
)
def test_change_frames(runs, expected):
    assert find_change_frames(np.repeat(*zip(*runs, strict=True))) == expected


def test_failed_download_logs_a_warning(monkeypatch, caplog):
    def raise_error():
        raise OSError("The Hub is unreachable.")

    monkeypatch.setattr(speaker_changes, "download_weights", raise_error)
    monkeypatch.setattr(speaker_changes, "load_network", load_network.__wrapped__)
    assert find_speaker_changes([read_sentence(0)], CPU) == [[]]
    assert "pauses only" in caplog.text

import subprocess
import sys

import numpy as np
from inference.spoken import create_speech

from mmseq2set.media import voice_activity
from mmseq2set.media.recordings import Waveform
from mmseq2set.media.voice_activity import FRAME_SAMPLES, VoiceActivityDetector, detect_voice_activity


def test_probabilities_match_silero():
    samples = create_speech([0, 5], 9)[0][: 280 * FRAME_SAMPLES] * 2
    detector = VoiceActivityDetector()
    for offset in range(0, len(samples), 7000):
        detector.process_block(samples[offset : offset + 7000])
    expected = voice_activity._import_silero().load_silero_vad(sequence=True).audio_forward(samples)
    np.testing.assert_allclose(detector.get_probabilities(), expected, atol=1e-3)


def test_speech_ranges_are_detected_once():
    samples, expected = create_speech([1, 6], 10)
    waveform = detect_voice_activity(Waveform(samples))
    np.testing.assert_allclose(waveform.speech_ranges, expected, atol=0.5)
    assert detect_voice_activity(waveform) is waveform


def test_silero_import_keeps_torch_thread_count():
    code = (
        "import torch; from mmseq2set.media.voice_activity import VoiceActivityDetector; torch.set_num_threads(2); "
        "VoiceActivityDetector().get_utterances(); print(torch.get_num_threads())"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2\n"

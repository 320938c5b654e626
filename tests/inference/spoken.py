"""Audio with speech at known times, cut from the web page's example of synthetic voices."""

from functools import cache
from pathlib import Path

import numpy as np

import mmseq2set
from mmseq2set.media.recordings import SAMPLING_RATE, read_audio

EXAMPLE_CALL_PATH = Path(mmseq2set.__file__).parent / "serving" / "static" / "call.ogg"
SENTENCE_RANGES = [(3.9, 7.0), (12.9, 15.7), (17.0, 19.4), (24.0, 26.0)]


@cache
def read_sentence(index):
    """Return the samples of one sentence without the surrounding silence."""
    start, end = SENTENCE_RANGES[index % len(SENTENCE_RANGES)]
    samples = read_audio(f"{EXAMPLE_CALL_PATH}#t={start},{end}")
    loud_indices = np.flatnonzero(np.abs(samples) > 0.02)
    return samples[loud_indices[0] : loud_indices[-1]].round(4)


def create_speech(start_times, duration, first_index=0):
    """Return samples with a sentence at each of `start_times`, and the sentences' `[start, end]` times."""
    samples = np.zeros(int(duration * SAMPLING_RATE), np.float32)
    time_ranges = []
    for index, start in enumerate(start_times, first_index):
        sentence_samples = read_sentence(index)
        offset = int(start * SAMPLING_RATE)
        samples[offset : offset + len(sentence_samples)] += sentence_samples
        time_ranges.append([start, start + len(sentence_samples) / SAMPLING_RATE])
    return samples, np.array(time_ranges)


def get_time_ranges(prediction):
    return np.array([[utterance["start"], utterance["end"]] for utterance in prediction["timeline"]])

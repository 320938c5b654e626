"""Divides a recording into utterances, and reads their waveforms and frames.

The audio is decoded once. That pass feeds voice activity detection and an anonymous temporary file, from which batches
of utterances are read as waveforms, so memory does not grow with the recording.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from ..media.container import Recording, open_container
from ..media.recordings import (
    SAMPLING_RATE,
    AudioInput,
    TimeRange,
    Waveform,
    get_channel_count,
    get_duration,
    get_source,
    stream_audio,
)
from ..media.speaker_changes import find_speaker_changes
from ..media.voice_activity import VoiceActivityDetector
from ..model.configuration_mms2s import MMS2SConfig
from ..model.segments import buffer_by_size
from . import speech
from .rows import Row

type ProgressCallback = Callable[[str, float, float], None]  # the step's name, the completed amount and the total

MAX_FALLBACK_SECONDS = 30  # one Whisper window
MIN_AUDIO_SECONDS = 0.1  # a transcript's cue can be shorter, or lie after the end of the audio
MAX_BATCH_SECONDS = {"cpu": 60, "accelerator": 1200}  # of speech in which speaker changes are found at a time

# These compare the loudness of two channels over time.
CROSSTALK_CORRELATION = 0.9  # within one utterance
DUAL_MONO_CORRELATION = 0.98  # within the whole recording
MAX_DUAL_MONO_GAIN = 4  # a quieter copy is crosstalk into the channel of a speaker who says nothing


class Utterance(NamedTuple):
    """A time range in seconds from the start of the decoded audio."""

    start: float
    end: float
    channel: int | None  # counted from 1, if the channels are split
    has_voice_activity: bool = True
    speaker: int | str | None = None  # the name in a transcript, or else the channel
    text: str | None = None

    @property
    def duration(self) -> float:
        return self.end - self.start

    def get_position(self, start_time: float) -> dict[str, Any]:
        """Return `start` and `end` in a file whose decoded audio starts at `start_time`, and any `speaker`."""
        position = {"start": round(start_time + self.start, 3), "end": round(start_time + self.end, 3)}
        return position | ({"speaker": self.speaker} if self.speaker else {})


class DecodedRecording:
    """A row's recording, whose files stay open until `stack` is closed."""

    def __init__(self, row: Row, config: MMS2SConfig, split_channels: bool, stack: ExitStack) -> None:
        self.recordings = speech.get_recordings(row)
        self.reads_audio = config.has_raw_modality("audio")
        audio_input = speech.get_audio_input(row)
        self.duration = get_duration(audio_input)
        self.source = get_source(audio_input)
        self.start_time = self.source.start if self.source else 0.0
        self.audio: AudioInput = stack.enter_context(speech.open_audio_input(audio_input))
        self.track_info = speech.get_track_info(self.audio)
        self.channels = (1, 2) if split_channels else ()
        if split_channels:
            self._validate_channel_count()
        self.sample_file: IO[bytes] = stack.enter_context(TemporaryFile())  # noqa: SIM115
        self.sample_count = 0

        self.video: Recording | None = None
        self.video_duration = 0.0
        video_input = self.recordings.get("video")
        if config.has_raw_modality("video") and video_input and not isinstance(video_input, Waveform):
            self.video_duration = get_duration(video_input)
            is_same_file = isinstance(self.audio, Recording) and str(video_input) == str(audio_input)
            self.video = stack.enter_context(open_container(self.audio if is_same_file else video_input))  # type: ignore[arg-type]

    def detect_utterances(self, progress: ProgressCallback, device: torch.device) -> list[Utterance]:
        """Decode the audio, and return its utterances in order of time. Speaker changes are found on `device`."""
        detectors = self._decode_audio(progress, detect_speech=True)
        utterances = sorted(
            Utterance(start, end, channel, speaker=channel)
            for channel, detector in detectors.items()
            for start, end in detector.get_utterances()
        )
        if not self.channels:
            return list(self._split_at_speaker_changes(utterances, progress, device))
        if utterances:
            self._validate_distinct_channels(*detectors.values())
        return [utterance for utterance in utterances if not _is_crosstalk(utterance, *detectors.values())]

    def align_utterances(self, utterances: Sequence[Utterance], progress: ProgressCallback) -> list[Utterance]:
        """Decode the audio, and return those of a transcript's utterances that are in its time range.

        With split channels, each speaker gets the channel that is louder while they speak.

        Raises:
            ValueError: If most utterances start after the end of the recording.
        """
        end_time = self.source.end if self.source else math.inf
        utterances = [
            item._replace(start=max(0, item.start - self.start_time), end=item.end - self.start_time)
            for item in utterances
            if self.start_time <= (item.start + item.end) / 2 <= end_time
        ]
        if self.track_info.has_audio and 2 * sum(item.start >= self.duration for item in utterances) > len(utterances):
            raise ValueError(
                f"{self.source or 'the recording'} ends at {self.start_time + self.duration:.0f} s, before most of its "
                "transcript. Give the recording that the transcript was made from, or the transcript alone."
            )
        if not (self.reads_audio or self.channels):
            return utterances
        detectors = self._decode_audio(progress, detect_speech=bool(self.channels))
        if not self.channels:
            return utterances
        left, right = detectors.values()
        self._validate_distinct_channels(left, right)
        speaker_keys = [utterance.speaker or index for index, utterance in enumerate(utterances)]
        level_differences: defaultdict[object, float] = defaultdict(float)
        for key, utterance in zip(speaker_keys, utterances, strict=True):
            time_range = TimeRange(utterance.start, utterance.end)
            level_differences[key] += left.get_loudness(time_range).sum() - right.get_loudness(time_range).sum()
        channels = [1 if level_differences[key] >= 0 else 2 for key in speaker_keys]
        return [
            utterance._replace(channel=channel, speaker=utterance.speaker or channel)
            for utterance, channel in zip(utterances, channels, strict=True)
        ]

    def get_fallback_utterances(self) -> list[Utterance]:
        """Return a short recording as one utterance, in which the transcriber may find speech that was missed."""
        if not self.track_info.has_audio or self.duration > MAX_FALLBACK_SECONDS:
            return []
        return [Utterance(0.0, round(self.duration, 3), None, has_voice_activity=False)]

    def read_waveform(self, utterance: Utterance) -> Waveform:
        channel_count = len(self.channels) or 1
        frame_size = channel_count * np.dtype(np.float32).itemsize
        start_index = round(utterance.start * SAMPLING_RATE)
        end_index = min(round(utterance.end * SAMPLING_RATE), self.sample_count)
        self.sample_file.seek(start_index * frame_size)
        content = self.sample_file.read(max(0, end_index - start_index) * frame_size)
        samples = np.frombuffer(content, np.float32)[(utterance.channel or 1) - 1 :: channel_count].copy()
        source = None
        if self.source:
            position = utterance.get_position(self.start_time)
            channel = utterance.channel or self.source.channel
            source = replace(self.source, start=position["start"], end=position["end"], channel=channel)
        speech_ranges = (TimeRange(0.0, utterance.duration),) if utterance.has_voice_activity else ()
        return Waveform(samples, SAMPLING_RATE, source, speech_ranges)

    def get_media_inputs(self, utterance: Utterance) -> Row:
        """Return the utterance's `audio` and `video`, as far as the model reads them."""
        inputs: Row = {}
        if self.reads_audio:
            waveform = self.read_waveform(utterance)
            if waveform.duration >= MIN_AUDIO_SECONDS:
                inputs["audio"] = waveform
        if self.video and utterance.start < min(utterance.end, self.video_duration):
            video_start = self.video.fragment.start
            end = min(video_start + utterance.end, self.video.fragment.end)
            inputs["video"] = self.video.select_time_range(video_start + utterance.start, end)
        return inputs

    def _decode_audio(self, progress: ProgressCallback, detect_speech: bool) -> dict[int | None, VoiceActivityDetector]:
        """Fill `sample_file`, and return each channel's detector, which has seen the audio if `detect_speech`."""
        detectors = {channel: VoiceActivityDetector() for channel in self.channels or [None]}
        step = "Finding speech" if detect_speech else "Decoding"
        for block in stream_audio(self.audio, channels=self.channels):
            progress(step, self.sample_count // SAMPLING_RATE, int(self.duration))
            self.sample_count += len(block)
            self.sample_file.write(block.tobytes())
            if detect_speech:
                for detector, samples in zip(detectors.values(), block.T, strict=True):
                    detector.process_block(samples)
        return detectors

    def _split_at_speaker_changes(
        self, utterances: Sequence[Utterance], progress: ProgressCallback, device: torch.device
    ) -> Iterator[Utterance]:
        max_seconds = MAX_BATCH_SECONDS["cpu" if device.type == "cpu" else "accelerator"]
        for batch in buffer_by_size(utterances, lambda utterance: utterance.duration, max_seconds):
            progress("Finding speaker changes", int(batch[0].start), int(self.duration))
            changes = find_speaker_changes([self.read_waveform(utterance).samples for utterance in batch], device)
            for utterance, offsets in zip(batch, changes, strict=True):
                times = [utterance.start, *(round(utterance.start + offset, 3) for offset in offsets), utterance.end]
                yield from (utterance._replace(start=start, end=end) for start, end in pairwise(times))

    def _validate_distinct_channels(self, left: VoiceActivityDetector, right: VoiceActivityDetector) -> None:
        if _is_dual_mono(np.array(left.loudness), np.array(right.loudness)):
            raise ValueError(
                f"both channels of {self.source} hold the same audio, so speakers cannot be told apart. "
                "Leave out the option split_channels."
            )

    def _validate_channel_count(self) -> None:
        channel_count = get_channel_count(self.audio)
        if channel_count not in (0, 2):
            name = self.source.path if self.source else self.audio
            noun = "channel" if channel_count == 1 else "channels"
            raise ValueError(f"{name} has {channel_count} {noun}, not two. Leave out the option split_channels.")


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    with np.errstate(all="ignore"):  # NaN for a silent channel, which fails every comparison
        return float(np.corrcoef(first, second)[0, 1])


def _is_dual_mono(left_loudness: np.ndarray, right_loudness: np.ndarray) -> bool:
    lower_level, higher_level = sorted([left_loudness.sum(), right_loudness.sum()])
    has_similar_levels = higher_level < MAX_DUAL_MONO_GAIN * lower_level
    return has_similar_levels and _compute_correlation(left_loudness, right_loudness) > DUAL_MONO_CORRELATION


def _is_crosstalk(utterance: Utterance, left: VoiceActivityDetector, right: VoiceActivityDetector) -> bool:
    """Return whether the other channel has the same speech at a higher level. The left channel wins a tie."""
    time_range = TimeRange(utterance.start, utterance.end)
    left_loudness = left.get_loudness(time_range)
    right_loudness = right.get_loudness(time_range)
    louder_channel = 1 if left_loudness.sum() >= right_loudness.sum() else 2
    is_same_speech = _compute_correlation(left_loudness, right_loudness) > CROSSTALK_CORRELATION
    return is_same_speech and utterance.channel != louder_channel

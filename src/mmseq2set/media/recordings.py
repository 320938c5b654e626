"""Waveforms and video frames from recordings. An unreadable file raises a ValueError that names it.

An audio value is a path, which may end in `#t=START,END&channel=N`, or a `Waveform` that is already decoded.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import av
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from .container import measure_file_duration, open_recording, validate_samples
from .files import MediaFragment, MediaPath, compute_file_digest, parse_fragment

SAMPLING_RATE = 16_000  # that of Silero VAD, Whisper and wav2vec 2.0
LARGE_FILE_BYTES = 32 << 20
MIN_STEPS_PER_SECOND = 0.04


class TimeRange(NamedTuple):
    start: float
    end: float


@dataclass(frozen=True, eq=False)
class Waveform:
    """Decoded mono audio, which is accepted wherever an audio path is.

    Attributes:
        samples: A float32 array of shape `[samples]`.
        sampling_rate: In hertz.
        source: The fragment that was decoded, if the samples come from a file.
        speech_ranges: The utterances in seconds from the first sample, or None before voice activity detection.
    """

    samples: np.ndarray = field(repr=False)
    sampling_rate: int = SAMPLING_RATE
    source: MediaFragment | None = None
    speech_ranges: tuple[TimeRange, ...] | None = None

    @classmethod
    def from_array(cls, array: ArrayLike, sampling_rate: int) -> Self:
        """Validate an array of shape `[samples]`, `[channels, samples]` or `[samples, channels]` and mix it to mono.

        Signed integers are scaled as PCM, so that their type's range becomes [-1, 1].

        Raises:
            ValueError: If the shape, the type, a sample or `sampling_rate` is invalid.
        """
        if not isinstance(sampling_rate, int | np.integer) or not 1_000 <= sampling_rate <= 768_000:
            raise ValueError(f"sampling_rate must be an integer from 1,000 to 768,000, not {sampling_rate!r}.")
        samples = np.asarray(array)
        if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)):
            raise ValueError(
                "an audio array must have 1 or 2 dimensions and a float, int16 or int32 dtype; "
                f"got shape {samples.shape} and dtype {samples.dtype}."
            )
        if samples.dtype.kind == "i":
            samples = samples / -np.iinfo(samples.dtype).min
        validate_samples(samples, "the array")
        if samples.ndim == 2:
            samples = samples.mean(int(np.argmin(samples.shape))) if samples.size else samples.ravel()
        return cls(samples.astype(np.float32), int(sampling_rate))

    @property
    def duration(self) -> float:
        return len(self.samples) / self.sampling_rate

    def crop(self, start: float, end: float) -> "Waveform":
        """Return a view from `start` to `end`, in seconds from the first sample."""
        samples = self.samples[round(start * self.sampling_rate) : round(end * self.sampling_rate)]
        source = self.source and replace(self.source, start=self.source.start + start, end=self.source.start + end)
        return Waveform(samples, self.sampling_rate, source)

    def __str__(self) -> str:
        return str(self.source or "the waveform")


type AudioInput = MediaPath | Waveform


def read_audio(value: AudioInput, sampling_rate: int = SAMPLING_RATE) -> np.ndarray:
    """Return the mono float32 samples of `value` at `sampling_rate`. A file without an audio track has none."""
    if isinstance(value, Waveform) and value.sampling_rate == sampling_rate:
        return value.samples
    return np.concatenate([np.zeros(0, np.float32), *(block[:, 0] for block in stream_audio(value, sampling_rate))])


def read_waveform(value: AudioInput) -> Waveform:
    """Return `value` as a waveform at `SAMPLING_RATE`."""
    if isinstance(value, Waveform):
        return Waveform(read_audio(value), SAMPLING_RATE, value.source, value.speech_ranges)
    return Waveform(read_audio(value), SAMPLING_RATE, parse_fragment(value))


def stream_audio(
    value: AudioInput, sampling_rate: int = SAMPLING_RATE, *, channels: tuple[int, ...] = ()
) -> Iterator[np.ndarray]:
    """Yield the samples of `read_audio` in contiguous blocks of at most half a second.

    Args:
        value: A path or a waveform.
        sampling_rate: The rate to resample to.
        channels: The channels of a file to keep separate, counted from 1.

    Yields:
        Arrays of shape `[samples, max(1, len(channels))]`.
    """
    if isinstance(value, Waveform):
        yield from _resample_waveform(value, sampling_rate)
        return
    with open_recording(value) as recording:
        if recording.fragment.channel and not channels:
            channels = (recording.fragment.channel,)
        yield from recording.stream_audio(sampling_rate, channels)


def read_frames(value: MediaPath, frame_rate: float = 1.0) -> Iterator[Image.Image]:
    """Yield the upright frame in the middle of each `1 / frame_rate` seconds, or a shorter clip's last frame."""
    with open_recording(value) as recording:
        frame_count = 0
        for frame, end_time, is_last in recording.stream_video():
            target_count = max(math.ceil(end_time * frame_rate - 0.5 - 1e-6), int(is_last))
            if target_count > frame_count:
                yield from [convert_frame_to_image(frame)] * (target_count - frame_count)
                frame_count = target_count


def convert_frame_to_image(frame: av.VideoFrame) -> Image.Image:
    """Return a video frame as an RGB or RGBA image, rotated as its metadata specifies."""
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    image = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24"))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def has_audio_track(value: AudioInput) -> bool:
    """Return whether `value` is a waveform or a file with an audio track."""
    return get_channel_count(value) > 0


def has_video_track(value: MediaPath) -> bool:
    """Return whether the file has a video track other than cover art."""
    with open_recording(value) as recording:
        return bool(recording.get_tracks("video"))


def get_channel_count(value: AudioInput) -> int:
    """Return the number of audio channels. In a file with several audio tracks, each track is one channel."""
    if isinstance(value, Waveform):
        return 1
    with open_recording(value) as recording:
        return recording.get_channel_count()


def describe_audio_tracks(value: AudioInput) -> list[str]:
    """Return notes on the audio tracks that `read_audio` mixes, and on those that it omits because they are dubs."""
    if isinstance(value, Waveform):
        return []
    with open_recording(value) as recording:
        tracks = recording.get_tracks("audio")
        if recording.fragment.channel or len(tracks) < 2:
            return []
        mixed_tracks = recording.get_mixed_tracks()
    notes = [
        f"Audio track {channel} is in another language and was not read. Select it with FILE#t=0&channel={channel}."
        for channel, track in enumerate(tracks, 1)
        if track not in mixed_tracks
    ]
    if len(mixed_tracks) > 1:
        notes.append(f"{len(mixed_tracks)} audio tracks were mixed into one. Select track N with FILE#t=0&channel=N.")
    return notes


def get_duration(value: AudioInput) -> float:
    """Return the seconds in a waveform, a file or a file's time range, without decoding."""
    if isinstance(value, Waveform):
        return value.duration
    fragment = parse_fragment(value)
    return min(measure_file_duration(fragment), fragment.end) - fragment.start


def get_source(value: AudioInput) -> MediaFragment | None:
    """Return the fragment that `value` refers to or was decoded from, if any."""
    return value.source if isinstance(value, Waveform) else parse_fragment(value)


def compute_recording_key(value: AudioInput) -> bytes:
    """Return a cache key that depends on the content, time range and channel of `value`, and not on its name."""
    if not isinstance(value, Waveform):
        fragment = parse_fragment(value)
        if fragment.path.stat().st_size > LARGE_FILE_BYTES:  # reject an overlong file before hashing all of it
            with open_recording(value) as recording:
                recording.validate_duration()
    elif value.source is not None:
        fragment = value.source
    else:
        return hashlib.sha256(value.samples.tobytes()).digest() + repr(value.sampling_rate).encode()
    time_range = repr((fragment.start, fragment.end)).encode()
    return compute_file_digest(fragment.path) + time_range + bytes(fragment.channel or 0)


def validate_steps_per_second(value: object, maximum: int) -> float:
    """Return the encoder setting `steps_per_second` as a float, so that 2 and 2.0 share a cache.

    Raises:
        ValueError: If `value` is not a number from `MIN_STEPS_PER_SECOND` to `maximum`.
    """
    if isinstance(value, bool) or not isinstance(value, int | float) or not MIN_STEPS_PER_SECOND <= value <= maximum:
        raise ValueError(f"steps_per_second must be a number from {MIN_STEPS_PER_SECOND} to {maximum}, not {value!r}.")
    return float(value)


def format_time_ranges(value: AudioInput, step_count: int, step_seconds: float) -> list[str]:
    """Return the time range in the file of each of `step_count` encoder steps, such as "1.5-2 s"."""
    source = get_source(value)
    start = source.start if source else 0.0
    boundaries = [round(start + step * step_seconds, 2) for step in range(step_count + 1)]
    return [f"{boundaries[step]:g}-{boundaries[step + 1]:g} s" for step in range(step_count)]


def _resample_waveform(waveform: Waveform, sampling_rate: int) -> Iterator[np.ndarray]:
    if not len(waveform.samples):
        return
    resampler = av.AudioResampler("flt", rate=sampling_rate, frame_size=sampling_rate // 2)
    for offset in range(0, len(waveform.samples), waveform.sampling_rate):
        samples = np.ascontiguousarray(waveform.samples[None, offset : offset + waveform.sampling_rate], np.float32)
        frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
        frame.sample_rate = waveform.sampling_rate
        yield from (block.to_ndarray().T for block in resampler.resample(frame))
    yield from (block.to_ndarray().T for block in resampler.resample(None))

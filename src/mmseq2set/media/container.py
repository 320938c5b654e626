"""Demuxing and decoding through PyAV. `recordings` is the interface for the rest of the package.

All times are seconds from the start of the file, as a player shows them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from itertools import chain, groupby, tee, zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from .files import FileVersion, MediaFragment, MediaPath, create_decode_error, get_file_version, parse_fragment

type TrackKind = Literal["audio", "video"]
type Track = Any  # an `av.AudioStream` or an `av.VideoStream`, depending on a `TrackKind`
type Frame = Any  # the corresponding `av.AudioFrame` or `av.VideoFrame`

MAX_DURATION_SECONDS = 3600
MAX_FRAME_PIXELS = 8192 * 8192
PREROLL_SECONDS = 0.5  # a lossy decoder needs this much input after a seek before its output is correct
MIN_GAP_SECONDS = 0.1  # a smaller jump in the audio timestamps is jitter
MAX_MP3_INVALID_PACKETS = 8  # tags and padding arrive as invalid packets
ANTIPHASE_CORRELATION = -0.8  # below this, the mean of two channels has under a tenth of their power

# FFmpeg also reads playlists and scripts, which refer to other files and URLs. These formats are self-contained.
_FORMATS = "aac,ac3,aiff,amr,asf,au,avi,caf,flac,flv,gif,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav"
_DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
_CONTAINER_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"} | _DECODER_OPTIONS
_ESTIMATED_DURATION_FORMATS = ("aac", "ac3", "amr", "mp3")  # estimated from the bit rate, which may vary


class TimedFrame(NamedTuple):
    time: float
    frame: Frame


class DisplayedFrame(NamedTuple):
    frame: av.VideoFrame
    end_time: float  # when the next frame replaces it, relative to the start of the fragment
    is_last: bool


class Recording:
    """A fragment of an open audio or video file.

    It is path-like, and `open_recording` returns it unchanged, so it can replace a path to avoid reopening the file.
    It can be decoded once. `select_time_range` returns a recording that seeks in the same container.
    """

    def __init__(self, container: InputContainer, fragment: MediaFragment, *, is_shared: bool = False) -> None:
        self.container = container
        self.fragment = fragment
        self.is_shared = is_shared
        self.time_offset = (container.start_time or 0) / av.time_base
        self.declared_duration: float | None = None
        if container.duration and container.format.name not in _ESTIMATED_DURATION_FORMATS:
            self.declared_duration = container.duration / av.time_base
        self.last_packet_end = 0.0
        self.invalid_packet_count = 0

    def __fspath__(self) -> str:
        return str(self.fragment)

    def __str__(self) -> str:
        return str(self.fragment)

    def select_time_range(self, start: float, end: float) -> "Recording":
        """Return a time range of the same file. Only one such recording may be decoded at a time."""
        return Recording(self.container, MediaFragment(self.fragment.path, start, end), is_shared=True)

    def get_tracks(self, kind: TrackKind) -> list[Track]:
        """Return the decodable tracks of `kind` in file order. Cover art is not a video track."""
        tracks = [
            stream
            for stream in self.container.streams
            if stream.type == kind and not stream.disposition & Disposition.attached_pic
        ]
        decodable_tracks = [track for track in tracks if track.codec_context is not None]
        if tracks and not decodable_tracks:
            raise ValueError(f"the {kind} in {self.fragment.path} has an unknown codec. Convert the file to MP4.")
        if not tracks and not self.is_shared and not self._has_packets:
            raise _create_truncation_error(self.fragment.path)  # a truncated header lists only some tracks
        return decodable_tracks

    def get_default_track(self, kind: TrackKind) -> Track | None:
        return max(self.get_tracks(kind), key=lambda track: bool(track.disposition & Disposition.default), default=None)

    def get_mixed_tracks(self) -> list[Track]:
        """Return the audio tracks that are mixed by default: all except the dubs of the default track."""
        default_track = self.get_default_track("audio")
        return [track for track in self.get_tracks("audio") if not _is_dub(track, default_track)]

    def get_channel_count(self) -> int:
        """Return the number of audio channels. In a file with several audio tracks, each track is one channel."""
        tracks = self.get_tracks("audio")
        return tracks[0].codec_context.layout.nb_channels if len(tracks) == 1 else len(tracks)

    def get_file_duration(self) -> float:
        return self.declared_duration or measure_file_duration(self.fragment)

    def validate_duration(self) -> None:
        """Raise a ValueError if the fragment exceeds `MAX_DURATION_SECONDS` or starts after the end of the file."""
        path = self.fragment.path
        start = self.fragment.start
        end = self.fragment.end
        if self.declared_duration is None and end - start <= MAX_DURATION_SECONDS:
            return
        duration = self.get_file_duration()
        if start and start >= duration:
            raise ValueError(f"{path} ends at {duration:.2f} s, before #t={start:g}. Correct the time range.")
        self._validate_position(min(end, duration) - start)

    def stream_audio(self, sampling_rate: int, channels: Sequence[int] = ()) -> Iterator[np.ndarray]:
        """Yield the fragment's audio as contiguous float32 blocks of at most half a second.

        Args:
            sampling_rate: The rate to resample to.
            channels: The channels to read, counted from 1. By default, all are mixed into one.

        Yields:
            Arrays of shape `[samples, max(1, len(channels))]`.
        """
        tracks = self.get_tracks("audio")
        if not tracks:
            return
        self.validate_duration()
        if len(tracks) == 1:
            yield from self._resample_track(self.decode_tracks(tracks)[0], sampling_rate, channels)
            return
        _validate_channels(self.fragment.path, channels, len(tracks))
        tracks = [tracks[channel - 1] for channel in channels] or self.get_mixed_tracks()
        streams = [self._resample_track(frames, sampling_rate, ()) for frames in self.decode_tracks(tracks)]
        for block in _stack_streams(streams, block_size=sampling_rate // 2):
            yield block if channels else block.mean(1, keepdims=True)

    def stream_video(self) -> Iterator[DisplayedFrame]:
        """Yield the default video track's frames, from shortly before the fragment to its end."""
        track = self.get_default_track("video")
        if track is None:
            return
        self.validate_duration()
        start = self.fragment.start
        end = self.fragment.end
        previous_frame = None
        previous_end = 0.0
        for time, frame in chain(self.decode_tracks([track])[0], [TimedFrame(math.inf, None)]):
            if previous_frame is not None:
                end_time = min(previous_end if frame is None else time, end) - start
                self._validate_position(end_time)
                yield DisplayedFrame(previous_frame, end_time, is_last=time >= end)
                if time >= end:
                    return
            if frame is not None:
                previous_frame = frame
                previous_end = time + float((frame.duration or 0) * (frame.time_base or 0))

    def decode_tracks(self, tracks: Sequence[Track]) -> list[Iterator[TimedFrame]]:
        """Return an iterator for each track, from shortly before the fragment to the end of the file."""
        for track in tracks:
            if not track.codec_context.is_open:
                track.codec_context.options = dict(_DECODER_OPTIONS)
                if track.type == "video":
                    track.codec_context.thread_type = "AUTO"
        self._seek_to_start(tracks[0])
        allow_empty = len(tracks) > 1 or self.fragment.start > 0
        packet_iterators = tee(self._demux_packets(tracks), len(tracks))
        return [
            self._decode_packets(track, packets, allow_empty)
            for track, packets in zip(tracks, packet_iterators, strict=True)
        ]

    @cached_property
    def _has_packets(self) -> bool:
        return any(packet.size for packet in self.container.demux())

    def _seek_to_start(self, track: Track) -> None:
        preroll = PREROLL_SECONDS
        if self.container.format.name.startswith("mpeg"):
            # MPEG streams have no index, so a seek is approximate and may miss the key frame that video needs.
            preroll = 10 * PREROLL_SECONDS if track.type == "audio" else math.inf
        if self.fragment.start > preroll:
            self.container.seek(int((self.time_offset + self.fragment.start - preroll) / track.time_base), stream=track)
        elif self.is_shared:
            self.container.seek(0, stream=track)

    def _demux_packets(self, tracks: Sequence[Track]) -> Iterator[av.Packet]:
        path = self.fragment.path
        start = self.fragment.start
        for packet in self.container.demux():
            self.last_packet_end = max(self.last_packet_end, _get_packet_end(packet))
            if packet.stream in tracks:
                yield packet
        if self.declared_duration is not None:
            if self.last_packet_end < 0.95 * self.declared_duration - 0.5:
                raise _create_truncation_error(path)
        elif start and self.last_packet_end - self.time_offset <= start:
            raise ValueError(f"{path} ends before #t={start:g}. Correct the time range.")

    def _decode_packets(self, track: Track, packets: Iterable[av.Packet], allow_empty: bool) -> Iterator[TimedFrame]:
        time = 0.0
        is_empty = True
        for packet in packets:
            if packet.stream is not track:
                continue
            try:
                frames: list[Frame] = packet.decode()
            except av.InvalidDataError:
                self.invalid_packet_count += 1
                if self.container.format.name != "mp3" or self.invalid_packet_count > MAX_MP3_INVALID_PACKETS:
                    raise
                continue
            for frame in frames:
                is_empty = False
                if frame.time is not None:
                    time = frame.time - self.time_offset
                yield TimedFrame(time, frame)
        if is_empty and not allow_empty:
            raise _create_truncation_error(self.fragment.path)

    def _resample_track(
        self, frames: Iterable[TimedFrame], sampling_rate: int, channels: Sequence[int]
    ) -> Iterator[np.ndarray]:
        """Yield the fragment's samples. Timestamp gaps become silence, so a sample's index determines its time."""
        path = self.fragment.path
        start = self.fragment.start
        end = self.fragment.end
        end_index = round(min(end - start, 2 * MAX_DURATION_SECONDS) * sampling_rate)
        position = None  # the index of the next sample, which is negative during the preroll
        for time, run in _split_contiguous_runs(frames):
            run_position = round((time - start) * sampling_rate)
            if position is None:
                position = min(0, run_position) if self.fragment.has_time_range else 0
            blocks = _resample_frames(run, sampling_rate, channels, path)
            if run_position - position > MIN_GAP_SECONDS * sampling_rate:
                blocks = chain(_generate_silence(run_position - position, len(channels), sampling_rate // 2), blocks)
            for block in blocks:
                samples = block[max(0, -position) : end_index - position]
                position += len(block)
                self._validate_position(min(position, end_index) / sampling_rate)
                if len(samples):
                    validate_samples(samples, path)
                    yield samples
                if position >= end_index:
                    return

    def _validate_position(self, seconds: float) -> None:
        if seconds > MAX_DURATION_SECONDS + 1:
            raise ValueError(
                f"{self.fragment.path} exceeds the limit of {MAX_DURATION_SECONDS // 60} minutes. "
                "Select a time range, as in FILE#t=0,600, or split the file."
            )


@contextmanager
def open_recording(value: MediaPath) -> Iterator[Recording]:
    """Open a media path for decoding. FFmpeg and I/O errors in the `with` block become a ValueError that names it."""
    with open_container(value) as recording, _translate_errors(recording.fragment.path):
        yield recording


@contextmanager
def open_container(value: MediaPath) -> Iterator[Recording]:
    """Open a media path like `open_recording`, but leave errors in the `with` block unchanged."""
    if isinstance(value, Recording):
        yield value
        return
    fragment = parse_fragment(value)
    with ExitStack() as stack:
        file = stack.enter_context(fragment.path.open("rb"))  # FFmpeg could interpret a file name as a URL
        if _is_truncated_wav(file.peek(8), fragment.path.stat().st_size):
            raise _create_truncation_error(fragment.path)
        with _translate_errors(fragment.path):
            container = stack.enter_context(av.open(file, "r", options=_CONTAINER_OPTIONS))
        yield Recording(container, fragment)


def measure_file_duration(fragment: MediaFragment) -> float:
    """Return the file's duration without decoding. It may be a lower bound where the file exceeds the limit."""
    max_seconds = (fragment.start // MAX_DURATION_SECONDS + 2) * MAX_DURATION_SECONDS + 1  # shared by most fragments
    return _measure_file_duration(fragment.path.absolute(), get_file_version(fragment.path), max_seconds)


@lru_cache(1 << 12)
def _measure_file_duration(path: Path, version: FileVersion, max_seconds: float) -> float:
    with open_recording(path) as recording:
        if recording.declared_duration is not None:
            return recording.declared_duration
        duration = 0.0
        for packet in recording.container.demux():
            duration = max(duration, _get_packet_end(packet) - recording.time_offset)
            if duration > max_seconds:
                break
        return duration


def validate_samples(samples: np.ndarray, name: object) -> None:
    """Raise a ValueError that contains `name` if any sample is NaN or infinite."""
    if not np.abs(samples).max(initial=0) < 1e10:
        raise ValueError(f"the audio in {name} holds NaN or infinity. Export it again.")


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        cause = (
            "is damaged or cut short, or is not audio or video of a supported format and size. "
            "Export it again, as WAV or MP4."
        )
        raise create_decode_error(path, cause) from error


def _create_truncation_error(path: Path) -> ValueError:
    return ValueError(f"{path} is empty or cut short. Copy or export it again.")


def _is_truncated_wav(header: bytes, file_size: int) -> bool:
    # FFmpeg derives a WAV's duration from the file size. A streamed WAV declares a huge placeholder size.
    return header[:4] == b"RIFF" and 1.05 * file_size < int.from_bytes(header[4:8], "little") < 0x7F << 24


def _is_dub(track: Track, default_track: Track) -> bool:
    return len({track.language, default_track.language} - {None, "und"}) > 1


def _get_packet_end(packet: av.Packet) -> float:
    if packet.pts is None or packet.time_base is None:
        return 0.0
    return float((packet.pts + (packet.duration or 0)) * packet.time_base)


def _validate_channels(path: Path, channels: Sequence[int], channel_count: int) -> None:
    if max(channels, default=0) > channel_count:
        raise ValueError(f"{path} has no channel {max(channels)}. Select one from 1 to {channel_count}.")


def _split_contiguous_runs(frames: Iterable[TimedFrame]) -> Iterator[tuple[float, Iterator[av.AudioFrame]]]:
    """Yield the start time and the frames of each run that has one sample format and no timestamp gap."""
    gap_count = 0
    expected_time = -math.inf

    def get_run_key(timed_frame: TimedFrame) -> tuple[int, str, str, int]:
        nonlocal gap_count, expected_time
        time, frame = timed_frame
        if time - expected_time > MIN_GAP_SECONDS:
            gap_count += 1
            expected_time = time
        expected_time += frame.samples / frame.sample_rate
        return gap_count, frame.format.name, frame.layout.name, frame.sample_rate

    for _, run in groupby(frames, get_run_key):
        time, first_frame = next(run)
        yield time, chain([first_frame], (frame for _, frame in run))  # noqa: B031


def _resample_frames(
    frames: Iterable[av.AudioFrame], sampling_rate: int, channels: Sequence[int], path: Path
) -> Iterator[np.ndarray]:
    # The layout is kept, because FFmpeg's downmix makes stereo 3 dB louder than the same signal in mono.
    resampler = av.AudioResampler("flt", rate=sampling_rate, frame_size=sampling_rate // 2)
    polarities = np.ones(1, np.float32)
    for frame in chain(frames, [None]):
        for block in resampler.resample(frame):
            samples = block.to_ndarray().reshape(block.samples, -1)
            if channels:
                _validate_channels(path, channels, samples.shape[1])
                yield samples[:, [channel - 1 for channel in channels]]
                continue
            if samples.shape[1] > 1 and block.samples > sampling_rate // 50:  # fewer give no reliable correlation
                polarities = _estimate_polarities(samples)
            yield (samples * polarities).mean(1, keepdims=True)


def _estimate_polarities(samples: np.ndarray) -> np.ndarray:
    """Return -1 for each channel that is in antiphase with an earlier one, as with a miswired cable, and else 1."""
    with np.errstate(all="ignore"):  # the correlation with a silent channel is NaN
        is_antiphase = np.corrcoef(samples.T) < ANTIPHASE_CORRELATION
    polarities = np.ones(len(is_antiphase), np.float32)
    for channel in range(1, len(polarities)):
        if (is_antiphase[channel, :channel] & (polarities[:channel] > 0)).any():
            polarities[channel] = -1
    return polarities


def _generate_silence(sample_count: int, channel_count: int, block_size: int) -> Iterator[np.ndarray]:
    for offset in range(0, sample_count, block_size):
        yield np.zeros((min(block_size, sample_count - offset), max(1, channel_count)), np.float32)


def _stack_streams(streams: Sequence[Iterator[np.ndarray]], block_size: int) -> Iterator[np.ndarray]:
    """Yield `[samples, len(streams)]` blocks from mono streams. A shorter stream is padded with silence."""
    resized_streams = [_resize_blocks(stream, block_size) for stream in streams]
    for blocks in zip_longest(*resized_streams, fillvalue=np.zeros((0, 1), np.float32)):
        sample_count = max(map(len, blocks))
        yield np.hstack([np.pad(block, ((0, sample_count - len(block)), (0, 0))) for block in blocks])


def _resize_blocks(blocks: Iterable[np.ndarray], block_size: int) -> Iterator[np.ndarray]:
    buffer = np.zeros((0, 1), np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        while len(buffer) >= block_size:
            yield buffer[:block_size]
            buffer = buffer[block_size:]
    if len(buffer):
        yield buffer

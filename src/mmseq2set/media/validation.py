"""Finds unreadable media files in much less time than it takes to read them."""

import math
import os
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from .container import MAX_DURATION_SECONDS, TrackKind, open_recording, validate_samples
from .files import FileVersion, MediaPath, get_file_version, parse_fragment, split_fragment
from .images import read_image
from .recordings import AudioInput, Waveform, read_frames, stream_audio

MAX_THREADS = 8


def find_media_error(value: AudioInput, kind: str) -> str | None:
    """Return why a file cannot be read, or None. A file that only lacks a track of `kind` is valid.

    Args:
        value: A media path. A waveform is always valid.
        kind: "audio", "image" or "video".

    >>> find_media_error("missing.wav", "audio")
    'there is no file missing.wav. Give the path of a local file.'
    """
    if isinstance(value, Waveform):
        return None
    try:
        if kind == "image":
            read_image(value, draft=True)
        else:
            _validate_recording(value, "audio" if kind == "audio" else "video")
    except ValueError as error:
        return str(error)
    except PermissionError:
        return f"you have no permission to read {value}. Change the file's permissions."
    return None


def find_media_errors[Value: AudioInput](values: Iterable[Value], kind: str) -> dict[Value, str]:
    """Run `find_media_error` on several threads.

    Returns:
        The error message of each invalid value, in the order of `values`.
    """
    distinct_values = dict.fromkeys(values)
    values_by_file = defaultdict(list)  # one thread handles all time ranges of a file, so the file is scanned once
    for value in distinct_values:
        file_name, _ = split_fragment(value)
        values_by_file[file_name].append(value)

    def validate_file(file_values: list[Value]) -> dict[Value, str | None]:
        return {value: find_media_error(value, kind) for value in file_values}

    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as executor:
        for errors in executor.map(validate_file, values_by_file.values()):
            distinct_values.update(errors)
    return {value: error for value, error in distinct_values.items() if error}


def _validate_recording(value: MediaPath, kind: TrackKind) -> None:
    fragment = parse_fragment(value)
    if fragment.end - fragment.start > MAX_DURATION_SECONDS:  # reject an overlong file before scanning it
        with open_recording(value) as recording:
            recording.validate_duration()
    duration = _get_valid_duration(fragment.path.absolute(), kind, get_file_version(fragment.path))
    if 0 < min(fragment.end, duration) - fragment.start <= MAX_DURATION_SECONDS and not fragment.channel:
        return
    # The corruption may be outside the time range, so only decoding the fragment is conclusive.
    deque(stream_audio(value) if kind == "audio" else read_frames(value), maxlen=0)


@lru_cache(1 << 16)
def _get_valid_duration(path: Path, kind: TrackKind, version: FileVersion) -> float:
    try:
        return _scan_file(path, kind)
    except ValueError:
        return 0.0


def _scan_file(path: Path, kind: TrackKind) -> float:
    """Decode all audio frames or video key frames of a file of any length, and return its duration."""
    with open_recording(path) as recording:
        default_track = recording.get_default_track(kind)
        if default_track is None:
            return recording.declared_duration or MAX_DURATION_SECONDS
        if kind == "video":
            default_track.codec_context.skip_frame = "NONKEY"
        tracks = recording.get_mixed_tracks() if kind == "audio" else [default_track]
        for track, frames in zip(tracks, recording.decode_tracks(tracks), strict=True):
            has_float_samples = track.codec_context.name.startswith("pcm_f")
            for _, frame in frames:
                if has_float_samples:
                    validate_samples(frame.to_ndarray(), path)
        return min(recording.last_packet_end - recording.time_offset, recording.declared_duration or math.inf)

"""Publishable copies of media files, which contain only the selected time range and no metadata.

A copy is built from the samples and pixels, so nothing is included by accident. Compressed packets are copied where
they decode to the same result, since re-encoding would cost quality or space.
"""

import heapq
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, zip_longest
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from PIL import ExifTags, Image

from .container import Track, TrackKind, open_recording
from .files import MediaFragment, MediaPath, resolve_file_path
from .images import read_image
from .recordings import convert_frame_to_image, read_audio, read_frames

MAX_LOSSLESS_PIXELS = 320 * 240  # a vision encoder downscales a larger frame, which averages out compression errors
CONSTANT_RATE_FACTOR = 15
MAX_AUDIO_PRIMING_SECONDS = 0.2

# The codecs whose packets can be copied. The filters drop SEI units, in which cameras store positions and dates.
_VIDEO_FILTERS = {"h264": "filter_units=pass_types=1-5|7-9", "hevc": "filter_units=pass_types=0-37", "vp9": "null"}
_AUDIO_SUFFIXES = {"aac": ".m4a", "mp3": ".mp3", "opus": ".ogg"}
_TIME_BASE = Fraction(1, 90_000)

_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_END_OF_IMAGE = b"\xd9"
_START_OF_SCAN = b"\xda"
_FIRST_APPLICATION_SEGMENT = b"\xe0"
_ADOBE_SEGMENT = b"\xee"  # the only application segment that affects decoding


def write_excerpt(value: MediaPath, kind: str, output_directory: Path) -> Path | None:
    """Write a copy of a media file or fragment without metadata.

    Args:
        value: The media path.
        kind: "image", "audio" (keeps only the audio) or "video" (keeps the video and the audio).
        output_directory: An empty directory.

    Returns:
        The path of the copy, or None if the file has no content of `kind`.

    Raises:
        ValueError: If the file cannot be read.
    """
    if kind == "image":
        return _write_image(resolve_file_path(value), output_directory)
    track_kinds: list[TrackKind] = ["video", "audio"] if kind == "video" else ["audio"]
    codecs: dict[TrackKind, str] = {}
    with open_recording(value) as recording:
        for track_kind in track_kinds:
            track = recording.get_default_track(track_kind)
            if track is not None:
                codecs[track_kind] = track.codec_context.codec.canonical_name
        is_entire_file = recording.fragment == MediaFragment(recording.fragment.path)
    if not codecs:
        return None
    copyable_codecs = _VIDEO_FILTERS | _AUDIO_SUFFIXES if is_entire_file else {}
    copied_kinds = [track_kind for track_kind, codec in codecs.items() if codec in copyable_codecs]
    while copied_kinds:
        with suppress(ValueError, av.FFmpegError):
            path = _write_recording(value, output_directory, codecs, copied_kinds)
            if path and _has_same_content(value, path, copied_kinds):
                return path
        copied_kinds.pop()
    return _write_recording(value, output_directory, codecs, [])


def _write_image(source_path: Path, output_directory: Path) -> Path:
    pixels = np.asarray(read_image(source_path))
    with Image.open(source_path) as image, suppress(ValueError):
        if image.format in ("JPEG", "MPO"):
            exif = Image.Exif()
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            if orientation in range(2, 9):
                exif[ExifTags.Base.Orientation] = orientation
            path = output_directory / "copy.jpg"
            path.write_bytes(b"".join(_filter_jpeg_segments(source_path.read_bytes(), exif.tobytes())))
            if np.array_equal(np.asarray(read_image(path)), pixels):
                return path
    path = output_directory / "copy.png"
    Image.fromarray(pixels).save(path)  # a new image has an empty `info`, which Pillow would otherwise write
    return path


def _filter_jpeg_segments(content: bytes, exif: bytes) -> Iterator[bytes]:
    """Yield the first image of a JPEG file with `exif` as its only metadata. Phones append more images and videos."""
    yield b"\xff\xd8\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif
    marker = _JPEG_MARKER.search(content, 2)
    while marker and marker[1] != _END_OF_IMAGE:
        segment_end = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        next_marker = _JPEG_MARKER.search(content, segment_end)
        if marker[1] == _START_OF_SCAN and next_marker:
            segment_end = next_marker.start()  # the entropy-coded data follows the scan header
        if marker[1] < _FIRST_APPLICATION_SEGMENT or marker[1] == _ADOBE_SEGMENT:
            yield content[marker.start() : segment_end]
        marker = next_marker
    yield b"\xff" + _END_OF_IMAGE


def _write_recording(
    value: MediaPath, output_directory: Path, codecs: dict[TrackKind, str], copied_kinds: list[TrackKind]
) -> Path | None:
    """Write the tracks in `codecs`. Those in `copied_kinds` keep their packets, and the others are re-encoded."""
    samples = np.zeros(0, np.float32)
    sampling_rate = 0
    if "audio" in codecs and "audio" not in copied_kinds:
        with open_recording(value) as recording:
            sampling_rate = max(track.codec_context.sample_rate for track in recording.get_mixed_tracks())
            samples = read_audio(recording, sampling_rate)
        if not len(samples) and "video" not in codecs:  # the audio ends before the time range
            return None
    needs_float = np.abs(samples).max(initial=0) > 1  # lossy audio can exceed full scale, and FLAC would clip it
    if "video" in codecs:
        suffix = ".mp4"
    elif copied_kinds:
        suffix = _AUDIO_SUFFIXES[codecs["audio"]]
    else:
        suffix = ".wav" if needs_float else ".flac"
    path = output_directory / f"copy{suffix}"
    # "bitexact" omits version numbers and random ids, so equal content gives equal files.
    with av.open(path, "w", options={"fflags": "+bitexact"}) as output:
        tracks = [_copy_packets(value, kind, output) for kind in copied_kinds]
        if "video" in codecs and "video" not in copied_kinds:
            tracks.append(_encode_video(value, output))
        if len(samples):
            tracks.append(_encode_audio(samples, sampling_rate, "pcm_f32le" if needs_float else "flac", output))
        # `merge` starts every generator, and so adds every stream, before the first packet is written.
        for packet in heapq.merge(*tracks, key=lambda packet: (packet.dts or 0) * (packet.time_base or 0)):
            output.mux(packet)
    return path


def _has_same_content(value: MediaPath, copy_path: Path, kinds: list[TrackKind]) -> bool:
    if "audio" in kinds and not np.array_equal(read_audio(value), read_audio(copy_path)):
        return False
    frame_pairs = zip_longest(read_frames(value, 2), read_frames(copy_path, 2))
    return "video" not in kinds or all(original == copy for original, copy in frame_pairs)


def _copy_packets(value: MediaPath, kind: TrackKind, output: OutputContainer) -> Iterator[av.Packet]:
    with open_recording(value) as recording:
        source: Track = recording.get_default_track(kind)
        target = output.add_stream_from_template(source, opaque=True)
        filter_description = _VIDEO_FILTERS.get(source.codec_context.codec.canonical_name, "null")
        bitstream_filter = av.BitStreamFilterContext(filter_description, source, target)
        for packet in recording.container.demux(source):
            # An edit list hides packets without removing them. For audio, it also hides the codec's priming samples.
            is_priming = kind == "audio" and abs((packet.pts or 0) * source.time_base) <= MAX_AUDIO_PRIMING_SECONDS
            if packet.is_discard and not is_priming:
                raise ValueError("The track has packets that its edit list hides.")
            if not packet.size:
                continue
            for filtered_packet in bitstream_filter.filter(packet):
                filtered_packet.stream = target
                filtered_packet.time_base = source.time_base
                yield filtered_packet


def _encode_audio(samples: np.ndarray, sampling_rate: int, codec: str, output: OutputContainer) -> Iterator[av.Packet]:
    sample_format = "s32" if codec == "flac" else "flt"
    stream: Track = output.add_stream(codec, rate=sampling_rate, layout="mono", format=sample_format)
    for offset in range(0, len(samples), sampling_rate):
        frame = av.AudioFrame.from_ndarray(samples[None, offset : offset + sampling_rate], "flt", "mono")
        frame.sample_rate = sampling_rate
        frame.pts = offset
        frame.time_base = Fraction(1, sampling_rate)
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _encode_video(value: MediaPath, output: OutputContainer) -> Iterator[av.Packet]:
    frames = _read_timed_frames(value)
    first_start, first_end, first_frame = next(frames)
    stream = _add_video_stream(first_frame, output)
    pixel_format = stream.codec_context.pix_fmt
    durations: dict[int, int] = {}

    def encode_frame(frame: av.VideoFrame | None) -> Iterator[av.Packet]:
        for packet in stream.encode(frame):
            packet.duration = durations.pop(packet.pts)
            yield packet

    for start, end, frame in chain([(first_start, first_end, first_frame)], frames):
        if pixel_format == "yuv420p":
            pixels = frame.to_ndarray(format=pixel_format)
        else:
            pixels = np.asarray(read_image(convert_frame_to_image(frame)))
        new_frame = av.VideoFrame.from_ndarray(pixels, pixel_format)  # without side data, which x264 would write
        new_frame.pts = start
        new_frame.time_base = _TIME_BASE
        durations[start] = end - start
        yield from encode_frame(new_frame)
    yield from encode_frame(None)


def _add_video_stream(frame: av.VideoFrame, output: OutputContainer) -> Track:
    """Add an H.264 stream for frames like `frame`: in yuv420p if they are, and otherwise in upright RGB."""
    is_yuv = frame.format.name == "yuv420p" and frame.width % 2 == 0 and frame.height % 2 == 0
    rate_factor = 0 if frame.width * frame.height <= MAX_LOSSLESS_PIXELS else CONSTANT_RATE_FACTOR
    options = {"crf": str(rate_factor), "preset": "veryfast", "bf": "0", "threads": "1"}
    stream: Track = output.add_stream("libx264" if is_yuv else "libx264rgb", options=options, time_base=_TIME_BASE)
    codec = stream.codec_context
    codec.pix_fmt = "yuv420p" if is_yuv else "rgb24"
    codec.time_base = _TIME_BASE
    codec.width, codec.height = (frame.width, frame.height) if is_yuv else convert_frame_to_image(frame).size
    if is_yuv:
        for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(codec, name, getattr(frame, name))
        if frame.rotation:
            stream.set_display_rotation(frame.rotation)
    return stream


def _read_timed_frames(value: MediaPath) -> Iterator[tuple[int, int, av.VideoFrame]]:
    """Yield `(start, end, frame)` for each frame of the fragment, in units of `_TIME_BASE` from its start."""
    with open_recording(value) as recording:
        start = 0
        for frame, end_time, is_last in recording.stream_video():
            end = round(end_time / _TIME_BASE)
            if end > start or is_last:
                yield start, max(end, start + 1), frame
                start = end

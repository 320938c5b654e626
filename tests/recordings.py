"""Writes small audio and video files with known content."""

import wave
from fractions import Fraction

import av
import numpy as np

SAMPLING_RATE = 16_000


def create_tone(seconds, frequency=440, sampling_rate=SAMPLING_RATE):
    times = np.arange(round(seconds * sampling_rate)) / sampling_rate
    return (0.3 * np.sin(2 * np.pi * frequency * times)).astype(np.float32)


def create_gray_frames(frame_count):
    """Return frames whose pixel value is five times their index."""
    return [np.full((32, 48, 3), 5 * index % 256, np.uint8) for index in range(frame_count)]


def write_wav(path, samples, sampling_rate=SAMPLING_RATE):
    """Write `samples` of shape `[samples]` or `[samples, channels]`."""
    samples = np.asarray(samples).reshape(len(samples), -1) if len(samples) else np.zeros((0, 1))
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, sampling_rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).round().astype("<i2").tobytes())
    return str(path)


def write_clip(
    path, frames=(), samples=None, *, fps=10, rate=SAMPLING_RATE, codecs=("libx264", "aac"), rotation=0, **options
):
    """Write a video track, an audio track or both. `options` go to the muxer."""
    video_codec, audio_codec = codecs
    with av.open(str(path), "w", options=options) as container:
        tracks = []
        if len(frames):
            stream = container.add_stream(video_codec, rate=Fraction(fps))
            stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
            stream.codec_context.gop_size = 8
            if rotation:
                stream.set_display_rotation(rotation)
            tracks.append((stream, [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames]))
        if samples is not None:
            stream = container.add_stream(audio_codec, rate=rate, layout="mono")
            tracks.append((stream, [_create_audio_frame(samples, rate)]))
        _encode_tracks(container, tracks)
    return str(path)


def write_audio_tracks(path, tracks, codec="flac", languages=None):
    """Write a mono track for each array in `tracks`. FFmpeg's AAC encoder can hang at its default bit rate."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, rate=SAMPLING_RATE, layout="mono", bit_rate=32_000) for _ in tracks]
        for stream, language in zip(streams, languages or (), strict=False):
            stream.metadata["language"] = language
        frames = [[_create_audio_frame(samples, SAMPLING_RATE)] for samples in tracks]
        _encode_tracks(container, zip(streams, frames, strict=True))
    return str(path)


def write_audio_with_gap(path, samples, gap, codec="libopus"):
    """Write `samples` without the packets in the time range `gap`, as a muted browser recording does."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=SAMPLING_RATE, layout="mono")
        for packet in [*stream.encode(_create_audio_frame(samples, SAMPLING_RATE)), *stream.encode(None)]:
            if not gap[0] <= (packet.pts or 0) * packet.time_base < gap[1]:
                container.mux(packet)
    return str(path)


def _create_audio_frame(samples, sampling_rate):
    frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
    frame.sample_rate = sampling_rate
    frame.pts = 0
    return frame


def _encode_tracks(container, tracks):
    for stream, frames in tracks:
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))

from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from recordings import create_gray_frames, create_tone, write_audio_tracks, write_audio_with_gap, write_clip, write_wav

from mmseq2set.media.excerpts import write_excerpt
from mmseq2set.media.images import read_image
from mmseq2set.media.recordings import has_video_track, read_audio, read_frames

SECRET = b"52.5200+013.4050"


@pytest.fixture
def create_excerpt(tmp_path_factory):
    """`write_excerpt` with the assertions that its output is deterministic and does not contain `SECRET`."""

    def write_checked_excerpt(value, kind):
        path, second_path = (write_excerpt(value, kind, tmp_path_factory.mktemp("excerpt")) for _ in range(2))
        assert path.read_bytes() == second_path.read_bytes()
        assert SECRET not in path.read_bytes()
        return path

    return write_checked_excerpt


def add_secret_tags(path):
    tagged_path = Path(path).with_stem("tagged")
    with av.open(path) as source, av.open(tagged_path, "w") as output:
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for target in (output, *streams):
            target.metadata.update(dict.fromkeys(("title", "comment", "location"), SECRET.decode()))
        for packet in source.demux():
            if packet.size:
                packet.stream = streams[packet.stream.index]
                output.mux(packet)
    assert SECRET in tagged_path.read_bytes()
    return tagged_path


def read_pixels(value, frame_rate):
    return np.array([np.asarray(read_image(frame)) for frame in read_frames(value, frame_rate)], int)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic", "avif", "tiff"])
def test_image_keeps_only_pixels_and_orientation(tmp_path, create_excerpt, suffix):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = SECRET.decode()
    exif[ExifTags.Base.GPSInfo] = {1: "N", 2: (52.0, 31.0, 12.0)}
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Location", SECRET.decode())
    options = {"jpg": {"comment": SECRET, "xmp": SECRET, "progressive": True}, "png": {"pnginfo": png_info}}
    path = tmp_path / f"a.{suffix}"
    image.save(path, exif=exif.tobytes(), **options.get(suffix, {}))
    if suffix == "jpg":  # phones append a video
        path.write_bytes(path.read_bytes() + b"\xff\xd8\xff\xdb\x00\x20" + SECRET)
    excerpt_path = create_excerpt(path, "image")
    assert excerpt_path.suffix == (".jpg" if suffix == "jpg" else ".png")
    with Image.open(excerpt_path) as excerpt:
        assert set(excerpt.getexif()) <= {ExifTags.Base.Orientation}
        assert ImageOps.exif_transpose(excerpt).size == (64, 96)
    np.testing.assert_array_equal(read_image(excerpt_path), read_image(path))


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 44_100),
        ("flac", "flac", 16_000),
        ("m4a", "aac", 44_100),
        ("mp3", "libmp3lame", 22_050),
        ("ogg", "libopus", 48_000),
        ("webm", "libopus", 48_000),
    ],
)
def test_audio_keeps_samples(tmp_path, create_excerpt, suffix, codec, rate):
    signal = np.concatenate([create_tone(1, frequency, rate) for frequency in (300, 500, 700)])
    path = add_secret_tags(write_clip(tmp_path / f"a.{suffix}", samples=signal, rate=rate, codecs=(None, codec)))
    np.testing.assert_allclose(read_audio(create_excerpt(path, "audio")), read_audio(path), atol=1e-4)
    samples = read_audio(create_excerpt(f"{path}#t=1.2,1.7", "audio"))
    expected = read_audio(f"{path}#t=1.2,1.7")
    assert len(samples) == pytest.approx(len(expected), abs=1)
    np.testing.assert_allclose(samples[50:7900], expected[50:7900], atol=0.03)  # the cut may be between two samples


def test_audio_after_timestamp_gap_is_not_published(tmp_path, create_excerpt):
    signal = np.concatenate([create_tone(7, 300), create_tone(3, 900)])
    path = write_audio_with_gap(tmp_path / "a.webm", signal, (3, 6))
    samples = read_audio(create_excerpt(f"{path}#t=1,6.9", "audio"))
    spectrum = np.abs(np.fft.rfft(samples[-8000:], 16_000))
    assert spectrum[900] < spectrum[300] / 100


def test_all_mixed_audio_tracks_are_published(tmp_path, create_excerpt):
    path = write_audio_tracks(tmp_path / "a.mp4", [create_tone(1, 300), create_tone(1, 700)], "aac")
    np.testing.assert_allclose(read_audio(create_excerpt(path, "audio")), read_audio(path), atol=1e-4)


def test_audio_above_full_scale_is_not_clipped(tmp_path, create_excerpt):
    path = write_clip(tmp_path / "a.wav", samples=create_tone(1) * 9, codecs=(None, "pcm_f32le"))
    np.testing.assert_array_equal(read_audio(create_excerpt(path, "audio")), create_tone(1) * 9)


def test_kind_selects_tracks(tmp_path, create_excerpt):
    video_path = write_clip(tmp_path / "a.mp4", create_gray_frames(10), create_tone(1))
    assert not has_video_track(create_excerpt(video_path, "audio"))
    assert write_excerpt(write_clip(tmp_path / "mute.mp4", create_gray_frames(3)), "audio", tmp_path) is None
    assert len(read_audio(create_excerpt(write_wav(tmp_path / "b.wav", create_tone(1)), "video"))) == 16_000


@pytest.mark.parametrize(
    ("suffix", "codecs", "rotation"),
    [
        ("mov", ("libx264", "aac"), -90),
        ("mkv", ("libx264", "flac"), 0),
        ("ts", ("libx264", "aac"), 0),
        ("avi", ("mpeg4", "pcm_s16le"), 0),
        ("webm", ("libvpx-vp9", "libopus"), 0),
    ],
)
def test_video_keeps_frames_audio_and_rotation(tmp_path, create_excerpt, suffix, codecs, rotation):
    frames = np.random.default_rng(0).integers(256, size=(40, 32, 48, 3), dtype=np.uint8)
    path = write_clip(tmp_path / f"a.{suffix}", frames, create_tone(4), codecs=codecs, rotation=rotation)
    if suffix not in ("ts", "avi"):
        path = add_secret_tags(path)
    for value in (path, f"{path}#t=1.72,3.6", f"{path}#t=2,2.04", f"{path}#t=3.5"):
        excerpt_path = create_excerpt(value, "video")
        for frame_rate in (1, 5):
            np.testing.assert_array_equal(read_pixels(excerpt_path, frame_rate), read_pixels(value, frame_rate))
        assert len(read_audio(excerpt_path)) == pytest.approx(len(read_audio(value)), abs=1)
    with av.open(create_excerpt(f"{path}#t=1.72,2.5", "video")) as excerpt:
        assert excerpt.duration / av.time_base == pytest.approx(0.78, abs=0.01)
        assert len(list(excerpt.decode(video=0))) <= 9


def test_sei_units_are_removed(tmp_path, create_excerpt):
    path = Path(write_clip(tmp_path / "a.mp4", create_gray_frames(20)))
    content = path.read_bytes()
    assert b"www.videolan.org" in content  # x264 writes its version in an SEI unit
    path.write_bytes(content.replace(b"www.videolan.org", SECRET))
    assert b"x264 - core" not in create_excerpt(path, "video").read_bytes()  # so the packets were copied
    assert SECRET not in create_excerpt(f"{path}#t=0,1", "video").read_bytes()


def test_frames_hidden_by_edit_list_are_not_copied(tmp_path, create_excerpt):
    source_path = write_clip(tmp_path / "a.mp4", create_gray_frames(20))
    with av.open(source_path) as source, av.open(tmp_path / "trimmed.mp4", "w") as output:
        stream = output.add_stream_from_template(source.streams[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                packet.pts -= 5 * packet.duration
                packet.dts -= 5 * packet.duration
                output.mux(packet)
    with av.open(create_excerpt(tmp_path / "trimmed.mp4", "video"), options={"ignore_editlist": "1"}) as excerpt:
        assert [round(frame.to_ndarray(format="rgb24").mean() / 5) for frame in excerpt.decode()] == [*range(5, 20)]


def test_gif_with_odd_dimensions_keeps_pixels(tmp_path, create_excerpt):
    frames = [Image.new("RGB", (33, 21), (40 * index, 0, 200)) for index in range(6)]
    path = tmp_path / "a.gif"
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=400)
    np.testing.assert_array_equal(read_pixels(create_excerpt(path, "video"), 2), read_pixels(path, 2))

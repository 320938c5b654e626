from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from recordings import create_gray_frames, create_tone, write_clip, write_wav

from mmseq2set.media import validation
from mmseq2set.media.images import read_image
from mmseq2set.media.recordings import read_audio, read_frames
from mmseq2set.media.validation import find_media_error, find_media_errors

READERS = {"audio": read_audio, "video": lambda value: list(read_frames(value)), "image": read_image}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def get_reader_error(value, kind):
    try:
        READERS[kind](value)
    except ValueError as error:
        return str(error)
    return None


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("suffix", ["wav", "mp3", "mp4", "jpg"])
def test_error_names_cause(tmp_path, kind, suffix):
    path = tmp_path / f"a.{suffix}"
    assert "no file" in find_media_error(path, kind)
    for content, cause in ((LFS_POINTER, "Git LFS pointer"), (b"", "is empty"), (b"<html>" * 99, "damaged")):
        path.write_bytes(content)
        assert cause in find_media_error(path, kind)
        assert cause in get_reader_error(path, kind)


def test_absent_track_is_valid(tmp_path):
    assert find_media_error(write_clip(tmp_path / "mute.mp4", create_gray_frames(5)), "audio") is None
    assert find_media_error(write_wav(tmp_path / "a.wav", create_tone(1)), "video") is None


@pytest.mark.parametrize(("suffix", "options"), [("mp4", {"movflags": "faststart"}), ("mkv", {}), ("ts", {})])
def test_validation_matches_readers_on_corrupt_files(tmp_path, suffix, options):
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(60, 32, 48, 3), dtype=np.uint8)
    content = Path(write_clip(tmp_path / f"a.{suffix}", frames, create_tone(6), **options)).read_bytes()
    errors = []
    for index, offset in enumerate(rng.integers(len(content), size=8)):
        remainder = bytes(3000) + content[offset + 3000 :] if index % 2 else b""
        path = tmp_path / f"{index}.{suffix}"
        path.write_bytes(content[:offset] + remainder)
        for value in (path, f"{path}#t=0,1", f"{path}#t=4,5"):
            for kind in ("audio", "video"):
                errors.append(find_media_error(value, kind))
                assert errors[-1] == get_reader_error(value, kind)
    assert {error is None for error in errors} == {True, False}


@pytest.mark.parametrize(("suffix", "codec"), [("wav", "pcm_s16le"), ("mp3", "libmp3lame"), ("aac", "aac")])
def test_invalid_fragment_is_reported(tmp_path, suffix, codec):
    path = write_clip(tmp_path / f"a.{suffix}", samples=create_tone(2), codecs=(None, codec))
    assert find_media_error(f"{path}#t=1,9", "audio") is None
    assert "before #t=5" in find_media_error(f"{path}#t=5,6", "audio")
    assert "START first" in find_media_error(f"{path}#t=2,1", "audio")
    assert "no channel 2" in find_media_error(f"{path}#t=0,1&channel=2", "audio")


def test_overlong_file_is_reported(tmp_path):
    path = write_clip(tmp_path / "long.mp4", create_gray_frames(180), fps=Fraction(1, 60))
    assert "limit of 60 minutes" in find_media_error(path, "video")
    assert find_media_error(f"{path}#t=7000,7010", "video") is None


def test_nan_samples_are_reported(tmp_path):
    path = write_clip(tmp_path / "nan.wav", samples=create_tone(1) * np.nan, codecs=(None, "pcm_f32le"))
    assert "NaN" in find_media_error(path, "audio")


def test_truncated_jpeg_is_reported(tmp_path):
    path = tmp_path / "a.jpg"
    Image.effect_noise((256, 256), 50).save(path)
    assert find_media_error(path, "image") is None
    path.write_bytes(path.read_bytes()[:5000])
    assert "damaged" in find_media_error(path, "image")


def test_time_ranges_of_one_file_share_one_scan(tmp_path, monkeypatch):
    path = write_wav(tmp_path / "a.wav", create_tone(50))
    scan_file = Mock(wraps=validation._scan_file)
    monkeypatch.setattr(validation, "_scan_file", scan_file)
    values = ["missing.wav", *(f"{path}#t={second},{second + 1}" for second in range(51)), "missing.wav"]
    assert list(find_media_errors(values, "audio")) == ["missing.wav", f"{path}#t=50,51"]
    assert scan_file.call_count == 1

"""The bytes of tiny valid media files."""

import io
from fractions import Fraction
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from recordings import create_gray_frames, write_clip


@cache
def encode_video(*, has_audio=True):
    """Return an MP4 file of 100 seconds."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "video.mp4")
        waveform = np.zeros(800_000) if has_audio else None
        write_clip(path, create_gray_frames(50), waveform, fps=Fraction(1, 2), rate=8000)
        return path.read_bytes()


def encode_image():
    """Return a black PNG file."""
    buffer = io.BytesIO()
    Image.new("L", (4, 4)).save(buffer, "PNG")
    return buffer.getvalue()

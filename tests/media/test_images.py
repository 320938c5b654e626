import numpy as np
import pytest
from PIL import ExifTags, Image

from mmseq2set.media.images import read_image


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic", "avif"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    image = Image.new("RGB", (96, 64))
    image.paste("white", (0, 0, 32, 64))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a clockwise quarter turn
    path = tmp_path / f"a.{suffix}"
    image.save(path, exif=exif.tobytes())
    pixels = np.asarray(read_image(path))
    assert pixels.shape == (96, 64, 3)
    assert pixels[:24].min() > 200
    assert pixels[40:].max() < 50


@pytest.mark.parametrize(
    ("mode", "color", "suffix", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("I;16", 0x4000, "png", (64, 64, 64)),
        ("I;16", 0x4000, "ppm", (64, 64, 64)),
        ("CMYK", (0, 255, 255, 0), "tiff", (255, 0, 0)),
        ("1", 1, "bmp", (255, 255, 255)),
    ],
)
def test_modes_are_converted_to_rgb(tmp_path, mode, color, suffix, expected):
    image = Image.new(mode, (4, 4), color)
    path = tmp_path / f"a.{suffix}"
    image.save(path)
    assert read_image(path).getpixel((0, 0)) == read_image(image).getpixel((0, 0)) == expected


@pytest.mark.parametrize(
    ("dtype", "black_level", "white_level"),
    [
        (np.float32, 0, 1),
        (np.float32, 0, 1.5),
        (np.float32, 0, 1e-4),
        (np.float32, 0, 255),
        (np.float32, -1, 1),
        (np.int32, 0, 255),
        (np.int32, 0, 4095),
        (np.int32, 0, 65_535),
        (np.int32, 0, 2**31 - 1),
    ],
)
def test_32_bit_tiff_is_scaled(tmp_path, dtype, black_level, white_level):
    pixels = np.linspace(black_level, white_level, 256).astype(dtype).reshape(16, 16)
    Image.fromarray(pixels).save(tmp_path / "a.tiff")
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / "a.tiff"))[..., 0].ravel(), np.arange(256), atol=1)


def test_unsigned_32_bit_tiff_is_scaled(tmp_path):
    path = tmp_path / "a.tiff"
    Image.fromarray(np.array([[0, 2**31, 2**32 - 1]], np.uint32).view(np.int32)).save(path)
    sample_format_entry = b"\x53\x01\x03\x00\x01\x00\x00\x00"  # Pillow writes only signed samples
    path.write_bytes(path.read_bytes().replace(sample_format_entry + b"\x02", sample_format_entry + b"\x01"))
    assert np.asarray(read_image(path))[0, :, 0].tolist() == [0, 128, 255]


def test_nan_pixels_are_black_and_brightness_is_kept():
    image = Image.fromarray(np.float32([[np.nan, 0.2, 0.4]]))
    assert np.asarray(read_image(image))[0, :, 0].tolist() == [0, 51, 102]


def test_corrupt_and_executable_images_are_rejected(tmp_path):
    truncated_path = tmp_path / "truncated.png"
    Image.effect_noise((64, 64), 50).save(truncated_path)
    truncated_path.write_bytes(truncated_path.read_bytes()[:500])
    postscript_path = tmp_path / "postscript.png"
    Image.new("RGB", (4, 4)).save(postscript_path, "EPS")
    for path in (truncated_path, postscript_path):
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            read_image(path)


@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_oversized_image_is_rejected_by_its_header(tmp_path, monkeypatch, pillow_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    (tmp_path / "huge.ppm").write_bytes(b"P6 50000 50000 255 ")
    with pytest.raises(ValueError, match=r"huge\.ppm has over 178,956,970 pixels"):
        read_image(tmp_path / "huge.ppm")

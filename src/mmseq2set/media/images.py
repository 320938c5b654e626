"""Upright RGB images through Pillow. An unreadable file raises a ValueError that names it."""

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile
from pillow_heif import register_heif_opener

from .files import MediaPath, create_decode_error, resolve_file_path

MAX_PIXELS = 178_956_970  # Pillow's default limit, which a program can disable for the whole process
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")  # not EPS, which is executable
CONVENTIONAL_WHITE_LEVELS = (1, 255, 65_535, 2**31 - 1, 2**32 - 1)

register_heif_opener(thumbnails=False)


def read_image(value: MediaPath | Image.Image, *, draft: bool = False) -> Image.Image:
    """Return an image as a viewer displays it: in RGB, rotated by its EXIF orientation and composited on white.

    Args:
        value: A path or a PIL image.
        draft: Whether to decode a JPEG file at an eighth of its size, which is faster.

    Raises:
        ValueError: If the file is missing, corrupt, unsupported or larger than `MAX_PIXELS`.
    """
    path = None
    try:
        if isinstance(value, Image.Image):
            return _convert_to_rgb(value, draft=False)
        path = resolve_file_path(value)
        with Image.open(path, formats=FORMATS) as image:
            return _convert_to_rgb(image, draft)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path or 'the image'} has over {MAX_PIXELS:,} pixels, the limit. Scale it down.") from error
    except PermissionError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        cause = "is damaged, or is not an image of a supported format. Save it as JPEG or PNG."
        if isinstance(value, Image.Image):
            raise ValueError(f"the image {cause}") from error
        if path is None:
            raise
        raise create_decode_error(path, cause) from error


def _convert_to_rgb(image: Image.Image, draft: bool) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if draft:
        image.draft(None, (1, 1))
    is_unsigned = isinstance(image, TiffImageFile) and image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1
    image = ImageOps.exif_transpose(image)
    # `Image.convert` clips the following modes to [0, 255] without scaling.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "I" and is_unsigned:
        image = _scale_to_8_bits(np.asarray(image).view(np.uint32))  # Pillow reads uint32 as int32
    elif image.mode in ("I", "F"):
        image = _scale_to_8_bits(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_8_bits(pixels: np.ndarray) -> Image.Image:
    """Scale 32-bit pixels, whose format defines no white level.

    White is the conventional level just above the brightest pixel, or that pixel if the image would be nearly black.
    """
    is_finite = np.isfinite(pixels)
    black_level = float(pixels.min(initial=0, where=is_finite))
    maximum = float(pixels.max(initial=0, where=is_finite))
    white_level = next((level for level in CONVENTIONAL_WHITE_LEVELS if level / 8 < maximum <= level), maximum)
    scaled = (pixels.astype(np.float32) - black_level) / ((white_level - black_level) or 1)
    return Image.fromarray((np.nan_to_num(scaled).clip(0, 1) * 255).round().astype(np.uint8))

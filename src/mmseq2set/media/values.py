"""Converts media in memory, in the forms of transformers' pipelines and of `datasets`, to what the encoders read.

| kind    | accepted besides a path                                                                              |
|---------|------------------------------------------------------------------------------------------------------|
| any     | the bytes of a file, `{"bytes", "path"}`, or the torchcodec decoder in a row of a `Dataset`          |
| `audio` | an array or tensor, `{"array" or "raw", "sampling_rate"}`, or any torchcodec `AudioDecoder`          |
| `image` | a PIL image, an array or tensor with its channels first or last, or a list of images                 |

The decoders are imported on first use, since every prediction imports this module.
"""

import os
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    from PIL import Image

    from .recordings import Waveform

MIN_INFERRED_SAMPLES = 8000  # a shorter vector may be features; openSMILE's largest set has 6,373
_SAMPLE_KEYS = ("array", "raw")


class TemporaryFilePath(str):
    """The path of a private temporary file, which is deleted together with this object."""

    @classmethod
    def from_bytes(cls, content: bytes, suffix: str = "") -> Self:
        """Write `content` to a new file whose name ends in `suffix`."""
        descriptor, name = tempfile.mkstemp(suffix, "mmseq2set-bytes-")
        path = cls(name)
        weakref.finalize(path, Path(name).unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        return path


def is_array(value: object) -> bool:
    """Return whether `value` is a numeric NumPy array or a tensor."""
    return value.dtype.kind in "biuf" if isinstance(value, np.ndarray) else hasattr(value, "is_floating_point")


def is_media_mapping(value: object) -> bool:
    """Return whether `value` is a dict that holds one waveform or file, as opposed to a row."""
    return isinstance(value, Mapping) and ({"bytes", "path"} == value.keys() or detect_media_kind(value) is not None)


def detect_media_kind(value: object) -> str | None:
    """Return "audio", "image" or "video" if the type of `value` implies it, and None for a path, bytes or an array."""
    if isinstance(value, Mapping):
        return "audio" if any(name in value for name in _SAMPLE_KEYS) else None
    if hasattr(value, "columns"):  # a data frame has an attribute for each of its columns
        return None
    if hasattr(value, "getpixel"):
        return "image"
    if hasattr(value, "get_frames_at"):
        return "video"
    return "audio" if hasattr(value, "sampling_rate") or hasattr(value, "get_all_samples") else None


def infer_array_kind(array: Any) -> str | None:
    """Return "audio" or "image" if the shape and dtype of `array` are unlike those of features, and otherwise None."""
    if str(array.dtype).endswith("uint8") and array.ndim in (2, 3):
        return "image"
    is_waveform = array.ndim == 1 or (array.ndim == 2 and min(array.shape) <= 2)
    return "audio" if is_waveform and max(array.shape) >= MIN_INFERRED_SAMPLES else None


def detect_file_kind(path: str) -> str:
    """Return the media kind of a file, according to its content."""
    from .recordings import has_video_track
    from .validation import find_media_error

    if find_media_error(path, "image") is None:
        return "image"
    return "video" if has_video_track(path) else "audio"


def get_file_content(value: Any) -> tuple[bytes, str] | None:
    """Return the bytes and the suffix of the file that `value` embeds, or None if it embeds none."""
    value = getattr(value, "_hf_encoded", value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), ""
    if isinstance(value, Mapping) and value.get("bytes"):
        return value["bytes"], Path(value.get("path") or "").suffix[:8]
    return None


def list_media_items(value: Any) -> list[Any]:
    """Return the items of a list of files or images, or else `[value]`. A list of numbers is one waveform."""
    if not isinstance(value, list | tuple | np.ndarray):
        return [value]
    if is_array(value):
        return list(value) if np.ndim(value) == 4 else [value]
    return [np.asarray(value)] if len(value) and isinstance(value[0], float) else list(value)


def convert_media_value(value: Any, kind: str, sampling_rate: int | None = None) -> Any:
    """Return `value` as a path, a `Waveform`, a PIL image, or a list of those.

    Args:
        value: A path, or any form in this module's table.
        kind: "audio", "image" or "video".
        sampling_rate: The rate of an audio array that states none. The default is 16 kHz, as in transformers.

    Returns:
        The converted value, or None if it is empty.

    Raises:
        ValueError: If `value` is no media of this kind.
    """
    items = [_convert_item(item, kind, sampling_rate) for item in list_media_items(value)]
    items = [item for item in items if item is not None]
    if len(items) > 1 and kind != "image":
        raise ValueError(f"{kind} must be one recording; got a list of {len(items)}.")
    if not items:
        return None
    return items if len(items) > 1 else items[0]


def _convert_item(
    value: Any, kind: str, sampling_rate: int | None
) -> "str | os.PathLike | Waveform | Image.Image | None":
    if value is None or isinstance(value, str | os.PathLike):
        return value
    content = get_file_content(value)
    if content:
        return TemporaryFilePath.from_bytes(*content)
    value = getattr(value, "_hf_encoded", value)
    detected_kind = detect_media_kind(value)
    if detected_kind is None and isinstance(value, Mapping) and "path" in value:
        return value["path"]
    if kind == "audio" and (detected_kind == kind or is_array(value)):
        return _convert_audio(value, sampling_rate)
    if kind == "image" and (detected_kind == kind or is_array(value)):
        return _convert_image_array(_to_numpy(value)) if is_array(value) else value
    forms = {"audio": ', an array or {"array", "sampling_rate"}', "image": ", a PIL image or an array"}.get(kind, "")
    raise ValueError(f"{kind} must be the path or the bytes of a file{forms}; got the type {type(value).__name__}.")


def _convert_audio(value: Any, sampling_rate: int | None) -> "Waveform":
    from .recordings import SAMPLING_RATE, Waveform

    if isinstance(value, Waveform):
        return value
    samples = value
    if hasattr(value, "get_all_samples"):
        decoded = value.get_all_samples()
        samples = decoded.data
        sampling_rate = decoded.sample_rate
    elif isinstance(value, Mapping):
        samples = next(value[name] for name in _SAMPLE_KEYS if name in value)
        sampling_rate = value.get("sampling_rate", sampling_rate)
        if sampling_rate is None:
            raise ValueError('the audio dict has no "sampling_rate". Add that key.')
    sampling_rate = SAMPLING_RATE if sampling_rate is None else sampling_rate
    if is_array(sampling_rate) or isinstance(sampling_rate, float):  # a formatted `Dataset`, or a column with gaps
        sampling_rate = round(float(sampling_rate))
    return Waveform.from_array(_to_numpy(samples), sampling_rate)


def _convert_image_array(pixels: np.ndarray) -> "Image.Image":
    """Floats from 0 to 1 are scaled to 8 bits, as in transformers. Other values must be from 0 to 255."""
    from PIL import Image

    shape = pixels.shape
    if pixels.ndim == 3 and shape[2] not in (1, 3, 4) and shape[0] in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))):
        raise ValueError(f"an image array must be [height, width], with 1, 3 or 4 channels first or last; got {shape}.")
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255.0
    if not 0 <= pixels.min() <= pixels.max() <= 255:
        raise ValueError("an image array must have values from 0 to 1 or from 0 to 255. Pass it before normalization.")
    pixels = pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels
    return Image.fromarray(pixels.round().astype(np.uint8))


def _to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "is_floating_point"):
        return (array.float() if array.is_floating_point() else array).numpy(force=True)
    array = np.asarray(array)
    return np.stack(list(array)) if array.dtype == object and array.ndim else array  # Arrow nests object arrays

"""Reads the CMU Multimodal SDK's computational sequences, which are plain HDF5."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike

SEGMENT_ID_PATTERN = re.compile(r"(.+)\[(\d+)\]")  # <video>[<index>]

_ROLE_BY_ROOT = {"glove": "text", "covarep": "audio", "coavarep": "audio", "facet": "video", "openface": "video"}
_ROLE_BY_WIDTH = {300: "text", 74: "audio", 35: "video", 713: "video", 7: "emotions", 6: "emotions", 1: "sentiment"}
_PHONE_PATTERN = re.compile(r"[A-Za-z]{1,2}[012]?|sil")


class CsdFile:
    """One `.csd` file. Each key has `features` [frame_count, width] and `intervals` [frame_count, 2] in seconds.

    Attributes:
        role: `emotions`, `sentiment`, `words`, `phones`, `text`, `audio`, `video` or `unknown`.
        is_keyed_by_segment: Whether the keys are segment ids, as the SDK saves them after alignment, or video ids.

    Raises:
        ValueError: If the file is damaged, or has another layout.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        with self._translate_errors(), h5py.File(path) as file:
            self.root: str = next(iter(file))
            data = file[self.root]["data"]
            self.keys = dict.fromkeys(data)
            metadata = file[self.root].get("metadata", {})
            self.metadata = {name: _decode_metadata(value) for name, value in metadata.items()}
            features = next(entry["features"] for entry in data.values() if entry["features"].size)
            self.width: int = features[0].size
            self.dtype: np.dtype = features.dtype
            self.role = self._infer_role(data)
        self.is_keyed_by_segment = all(map(SEGMENT_ID_PATTERN.fullmatch, self.keys))
        self._data: h5py.Group | None = None

    def read_entry(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and intervals of `key`. Both are empty if the file lacks it."""
        if key not in self.keys:
            return np.empty((0, self.width), self.dtype), np.empty((0, 2))
        with self._translate_errors(key):
            if self._data is None:
                self._data = h5py.File(self.path)[self.root]["data"]
            entry = self._data[key]
            intervals = entry["intervals"][()].astype(float, copy=False).reshape(-1, 2)
            return entry["features"][()].reshape(len(intervals), self.width), intervals

    def close(self) -> None:
        """Close the file until the next `read_entry`. An open file cannot be sent to another process."""
        if self._data is not None:
            self._data.file.close()
        self._data = None

    def _infer_role(self, data: h5py.Group) -> str:
        root = re.sub(r"[\W_]", "", self.root.lower())
        if self.dtype.kind not in "SO":
            default_role = _ROLE_BY_WIDTH.get(self.width, "unknown")
            return next((role for name, role in _ROLE_BY_ROOT.items() if name in root), default_role)
        tokens = (token for entry in islice(data.values(), 3) for token in decode_strings(entry["features"][()]))
        is_phonetic = "phone" in root or ("word" not in root and all(map(_PHONE_PATTERN.fullmatch, tokens)))
        return "phones" if is_phonetic else "words"

    @contextmanager
    def _translate_errors(self, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError, StopIteration) as error:
            location = f"{self.name}, entry {key!r}," if key else self.name
            raise ValueError(
                f"{location} is damaged, or is not a file of the SDK ({error!r}). Download it again."
            ) from error


def get_video_id(key: str) -> str:
    """Return the video of a segment id. Any other `key` is returned unchanged."""
    return SEGMENT_ID_PATTERN.sub(r"\1", key)


def decode_strings(values: ArrayLike) -> list[str]:
    """Return byte or Unicode strings, in any shape, as a flat list."""
    items = np.asarray(values, object).ravel()
    return [item.decode("utf-8", "replace") if isinstance(item, bytes) else str(item) for item in items]


def _decode_metadata(dataset: h5py.Dataset) -> object:
    texts = decode_strings(dataset[()])
    with suppress(ValueError, IndexError):
        return json.loads(texts[0])
    return texts[0] if len(texts) == 1 else texts

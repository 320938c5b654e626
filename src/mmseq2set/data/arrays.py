"""Feature sequences as [length, size] arrays: parsing, unpadding, and conversion to and from Arrow."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike


def to_feature_matrix(value: ArrayLike) -> np.ndarray | None:
    """Return a vector or matrix as a [length, size] float32 array, or None if it is empty or all NaN.

    Raises:
        ValueError: If `value` has more than two dimensions.
    """
    if isinstance(value, np.ndarray) and value.dtype == object:  # Arrow's form of a list of lists
        value = list(value)
    with np.errstate(over="ignore"):
        matrix = np.array(value, np.float32, ndmin=2)
    if matrix.ndim != 2:
        raise ValueError(f"Features of shape {matrix.shape} are neither a vector nor a [steps, size] array.")
    return None if np.isnan(matrix).all() else matrix


def parse_array(text: str) -> list[float] | list[list[float]]:
    """Parse a JSON array, or one vector such as `[1. 2.]` or `1 2`.

    Raises:
        ValueError: If `text` is malformed, or its commas may be decimal commas.
    """
    if text.startswith("[") and ("," in text or "[" in text[1:]):
        return list(json.loads(text))
    if re.search(r"\d,\d", text) and re.search(r"\d[;\s]", text):
        raise ValueError("The commas may be decimal commas.")
    return [float(token) for token in re.findall(r"[^\s,;]+", text.removeprefix("[").removesuffix("]"))]


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an `.npz` file by name, or the memory-mapped array of an `.npy` file under the file's stem.

    Raises:
        ValueError: If the file is damaged or holds pickled objects.
    """
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {path.stem: content}
        with content:
            return {name: np.asarray(array) for name, array in content.items()}
    except (ValueError, EOFError, BadZipFile):
        raise ValueError(
            f"{path} is damaged or holds Python objects, which could run code. Save plain arrays of numbers or strings."
        ) from None


def find_unpadded_range(sequence: np.ndarray) -> tuple[int, int]:
    """Return the start and stop of a [length, size] `sequence` without its leading and trailing zero vectors."""
    positions = np.flatnonzero((sequence != 0).any(axis=1))
    return (int(positions[0]), int(positions[-1]) + 1) if len(positions) else (0, 0)


def discard_placeholder(sequence: np.ndarray) -> np.ndarray | None:
    """Return `sequence`, or None if it holds only the zeros or non-finite values that stand for an absent modality."""
    return sequence if (np.isfinite(sequence) & (sequence != 0)).any() else None


def remove_padding(sequence: np.ndarray) -> np.ndarray | None:
    """Return `sequence` without its leading and trailing zero vectors, or None if it is a placeholder."""
    start, stop = find_unpadded_range(sequence)
    return discard_placeholder(sequence[start:stop])


def to_arrow_sequences(sequences: Sequence[np.ndarray | None], size: int) -> pa.ListArray:
    """Return [length, `size`] float32 arrays as an Arrow column, without a Python loop over their elements."""
    values = [np.empty(0, np.float32), *(sequence.ravel() for sequence in sequences if sequence is not None)]
    lengths = [0 if sequence is None else len(sequence) for sequence in sequences]
    return pa.ListArray.from_arrays(
        np.cumsum([0, *lengths], dtype=np.int32),
        pa.FixedSizeListArray.from_arrays(np.concatenate(values), size),
        mask=pa.array([sequence is None for sequence in sequences]),
    )


@dataclass
class RaggedArray:
    """A column of [length, size] arrays that are views of a few large blocks, such as memory-mapped Arrow chunks.

    Attributes:
        blocks: [position_count, size] arrays.
        spans: [row_count, 3]. Row i is `blocks[block][start:end]` for `block, start, end = spans[i]`. An absent row
            has length 0.
    """

    blocks: list[np.ndarray]
    spans: np.ndarray

    @classmethod
    def from_arrow(cls, chunks: Iterable[pa.Array], size: int) -> Self:
        """Return a view of Arrow chunks whose rows are lists of vectors, or single vectors.

        Raises:
            ValueError: If a vector does not have `size` elements.
        """
        blocks = [np.zeros((0, size), np.float16)]  # the span (0, 0, 0) is an absent row
        spans = [np.zeros((0, 3), np.int64)]
        for chunk in chunks:
            chunk = getattr(chunk, "storage", chunk)
            if pa.types.is_floating(chunk.type.value_type):
                vectors = chunk.drop_null()
                lengths = chunk.is_valid().cast("int64").to_numpy()
            else:
                vectors = chunk.flatten()
                lengths = pc.list_value_length(chunk).fill_null(0).to_numpy().astype(np.int64)
            ends = lengths.cumsum()
            sizes = pc.list_value_length(vectors).fill_null(0).to_numpy()
            if (sizes != size).any():
                position = np.argmax(sizes != size)
                row_number = sum(map(len, spans)) + np.searchsorted(ends, position, "right") + 1
                raise ValueError(f"Row number {row_number} has features of width {sizes[position]}, not {size}.")
            spans.append(np.stack([np.full(len(ends), len(blocks)), ends - lengths, ends], 1))
            blocks.append(vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, size))
        return cls(blocks, np.concatenate(spans))

    @property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 2] - self.spans[:, 1]

    def get_rows(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return a [length, size] view of each row in `indices`."""
        return [self.blocks[block][start:end] for block, start, end in self.spans[indices].tolist()]

    def select(self, indices: np.ndarray) -> Self:
        """Return the column of the rows in `indices`. The index -1 gives an absent row."""
        return replace(self, spans=np.concatenate([self.spans, [[0, 0, 0]]])[indices])

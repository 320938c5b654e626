"""Padded batches: a [rows, length, ...] tensor, and a [rows, length] mask that is True at the real positions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

type MaskedTensor = tuple[Tensor, Tensor]
# One row of a modality: an array whose first axis is the length, a list of those for context, or None if absent.
type RowArray = np.ndarray | list[np.ndarray] | None


def pad_arrays(rows: Sequence[RowArray], size: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return arrays of any lengths as one zero-padded array, and its mask.

    Rows that are lists of arrays give one more dimension. If every row is absent, the shape is [rows, 1, size].
    """
    if any(isinstance(row, list) for row in rows):
        lists = [[] if row is None else list(row) for row in rows]
        width = max(1, *map(len, lists))
        padded, mask = pad_arrays([item for items in lists for item in items + [None] * (width - len(items))], size)
        return padded.reshape(len(rows), width, *padded.shape[1:]), mask.reshape(len(rows), width, -1)

    arrays = {index: row for index, row in enumerate(rows) if isinstance(row, np.ndarray) and len(row)}
    lengths = np.zeros(len(rows), np.int64)
    lengths[list(arrays)] = [len(array) for array in arrays.values()]
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    if not arrays:
        return np.zeros((*mask.shape, size), np.float32), mask
    dtype = np.result_type(*{array.dtype for array in arrays.values()})
    # The system allocates zeroed pages lazily, so the padding beside one very long row takes no memory.
    shape = (*mask.shape, *next(iter(arrays.values())).shape[1:])
    padded = np.zeros(shape, np.float32 if dtype == np.float64 else dtype)
    for index, array in arrays.items():
        padded[index, : len(array)] = array
    return padded, mask


def is_eager_cpu_tensor(tensor: Tensor) -> bool:
    """Return whether Python can branch on the tensor's values without waiting for a device or breaking a trace."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def align_left(values: Tensor, mask: Tensor) -> MaskedTensor:
    """Move each row's real positions to its start, in their order."""
    if is_eager_cpu_tensor(mask) and not (mask[:, 1:] > mask[:, :-1]).any():
        return values, mask
    length = mask.shape[1]
    positions = torch.arange(length, device=mask.device)
    order = torch.where(mask, positions, positions + length).argsort(1)
    index = order.to(values.device).reshape(*order.shape, *[1] * (values.dim() - 2))
    return values.gather(1, index.expand_as(values)), mask.gather(1, order)

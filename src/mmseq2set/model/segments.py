"""Runs a function over the segments of many rows, in batches of similar length."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .layers import to_device
from .padding import MaskedTensor, pad_arrays

# `(row_index, segment)` pairs, in the order of the rows and of each row's segments.
type Segments = Iterable[tuple[int, np.ndarray]]
# From [segments, length, ...] values and their mask to [segments, steps, size] outputs and their mask.
type SegmentFunction = Callable[[Tensor, Tensor], MaskedTensor]

MAX_BUFFERED_ELEMENTS = 1 << 24  # a stream of segments is sorted by length in buffers of this many array elements


@dataclass(frozen=True)
class SegmentBatcher:
    """Applies `function` to batches of segments. A batch that exceeds the device's memory is halved.

    Attributes:
        function: What to compute for a padded batch on `device`.
        device: Where the batches go.
        max_batch_length: The maximum of a batch's size times its padded length.
        get_padded_length: The length that `function` pads a segment of some length to.
        get_min_length: From the length of a batch's longest segment to that of the shortest that it may have.
    """

    function: SegmentFunction
    device: torch.device
    max_batch_length: int
    get_padded_length: Callable[[int], int]
    get_min_length: Callable[[int], float]

    def map_rows(self, values: Tensor, mask: Tensor, segment_length: int, output_size: int) -> MaskedTensor:
        """Split each row of a left-aligned padded batch into segments, and return each row's outputs end to end."""
        row_count, length = mask.shape
        fits_one_batch = (
            length <= segment_length and row_count * self.get_padded_length(length) <= self.max_batch_length
        )
        if fits_one_batch and self.device.type != "cpu" and not self.get_min_length(length):
            return self._run_batch(values, mask)  # without reading the mask, which may be on the device

        if length > segment_length:
            padding = -length % segment_length
            values = F.pad(values, (0, 0) * (values.dim() - 2) + (0, padding))
            values = values.reshape(-1, segment_length, *values.shape[2:])
            mask = F.pad(mask, (0, padding)).reshape(-1, segment_length)
        lengths = mask.sum(1).cpu().numpy()

        def select_batch(indices: np.ndarray) -> MaskedTensor:
            longest = lengths[indices[0]]
            batch_values = values[:, :longest].index_select(0, to_device(indices, values.device))
            return batch_values, mask[:, :longest].index_select(0, to_device(indices, mask.device))

        batches = list(self._run_batches(select_batch, lengths))
        step_count = max((batch_mask.shape[1] for _, (_, batch_mask) in batches), default=1)
        dtype = next((batch_outputs.dtype for _, (batch_outputs, _) in batches), torch.float32)
        outputs = torch.zeros(len(lengths), step_count, output_size, dtype=dtype, device=self.device)
        output_mask = torch.zeros(len(lengths), step_count, dtype=torch.bool, device=self.device)
        for indices, (batch_outputs, batch_mask) in batches:
            index = to_device(indices, self.device)
            outputs[index, : batch_mask.shape[1]] = batch_outputs
            output_mask[index, : batch_mask.shape[1]] = batch_mask
        return outputs.reshape(row_count, -1, output_size), output_mask.reshape(row_count, -1)

    def map_stream(self, segments: Segments) -> Segments:
        """Yield `(row_index, output)` for each segment, in order and on the host. Its memory is bounded."""
        for buffer in buffer_by_size(segments, lambda pair: pair[1].size, MAX_BUFFERED_ELEMENTS):
            row_indices, arrays = zip(*buffer, strict=True)
            yield from zip(row_indices, self._map_arrays(arrays), strict=True)

    def _map_arrays(self, arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        def select_batch(indices: np.ndarray) -> MaskedTensor:
            values, mask = pad_arrays([arrays[index] for index in indices])
            return torch.from_numpy(values), torch.from_numpy(mask)

        outputs = {}
        lengths = np.array([len(array) for array in arrays])
        for indices, (batch_outputs, batch_mask) in self._run_batches(select_batch, lengths):
            step_counts = batch_mask.sum(1).tolist()
            for index, steps, step_count in zip(indices, batch_outputs.cpu().numpy(), step_counts, strict=True):
                outputs[index] = steps[:step_count]
        return [outputs[index] for index in range(len(arrays))]

    def _run_batches(
        self, select_batch: Callable[[np.ndarray], MaskedTensor], lengths: np.ndarray
    ) -> Iterator[tuple[np.ndarray, MaskedTensor]]:
        """Yield the indices and the output of each batch of non-empty segments, longest first."""
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        max_batch_length = self.max_batch_length
        while len(order):
            longest = int(lengths[order[0]])
            padded_length = self.get_padded_length(longest)
            indices = order[: max(1, max_batch_length // padded_length)]
            indices = indices[lengths[indices] >= self.get_min_length(longest)]
            try:
                output = self._run_batch(*select_batch(indices))
            except torch.OutOfMemoryError:
                if len(indices) == 1:
                    raise
                max_batch_length = padded_length * len(indices) // 2
                continue
            order = order[len(indices) :]
            yield indices, output

    def _run_batch(self, values: Tensor, mask: Tensor) -> MaskedTensor:
        return self.function(to_device(values, self.device), to_device(mask, self.device))


def buffer_by_size[T](items: Iterable[T], get_size: Callable[[T], float], target_size: float) -> Iterator[list[T]]:
    """Yield lists of consecutive items. Each list ends with the item that brings its total size to `target_size`."""
    buffer = []
    total_size = 0.0
    for item in items:
        buffer.append(item)
        total_size += get_size(item)
        if total_size >= target_size:
            yield buffer
            buffer = []
            total_size = 0.0
    if buffer:
        yield buffer

"""Layers that the fusion, the heads and the baselines share, and the layout of variable-length sequences in them.

A batch is `[rows, positions, size]` states with a `[rows, positions]` mask. Position-wise layers run on its flat form,
`[elements, size]`, which a `SequenceLayout` converts to and from. A GPU pays for each operator call and each
synchronization, so there the flat form includes the padding. A CPU pays for arithmetic, so there it does not, and
attention runs in buckets of rows of similar length.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

CPU_DEVICE = torch.device("cpu")  # named explicitly, since the caller may have set another default device

BUCKET_OVERHEAD = 5_000  # the cost of one more attention call, in query-key pairs
PADDING_OVERHEAD = 4  # the cost of copying one query or key into a bucket, in query-key pairs


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. A copy to CUDA uses pinned memory and does not block the host."""
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Average `[rows, positions, size]` states over the unmasked positions. A fully masked row gives zeros."""
    return states.where(mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)


def masked_max(states: Tensor, mask: Tensor) -> Tensor:
    """Take the maximum of `[rows, positions, size]` states over the unmasked positions, or zeros if there is none."""
    return states.masked_fill(~mask[..., None], -torch.inf).amax(1).where(mask.any(1, keepdim=True), 0)


def compute_sinusoidal_positions(position_count: int, hidden_size: int, device: torch.device) -> Tensor:
    """Return the Transformer's `[position_count, hidden_size]` position embeddings."""
    frequencies = torch.exp(torch.arange(0, hidden_size, 2, device=device) * (-math.log(1e4) / hidden_size))
    angles = torch.arange(position_count, device=device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class FeedForward(nn.Module):
    """Eq. 3 and 13 of the paper: LayerNorm(FFN(x) + x)."""

    def __init__(self, hidden_size: int, intermediate_size: int, dropout: float) -> None:
        super().__init__()
        self.widen = nn.Linear(hidden_size, intermediate_size)
        self.narrow = nn.Linear(intermediate_size, hidden_size)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(hidden_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.norm(hidden_states + self.dropout(self.narrow(self.widen(hidden_states).relu_())))


def disable_cudnn_attention() -> AbstractContextManager[None]:
    """Return a context without cuDNN's attention, which builds a plan for each new shape. Ours change every batch."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _split_heads(states: Tensor, head_count: int) -> Tensor:
    """Reshape `[rows, positions, size]` to `[rows, head_count, positions, size / head_count]`."""
    return states.reshape(states.shape[0], states.shape[1], head_count, -1).transpose(1, 2)


def compute_attention(
    queries: Tensor, key_values: Tensor, head_count: int, attention_mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    """Run fused multi-head attention.

    Args:
        queries: `[rows, queries, size]`.
        key_values: `[rows, keys, 2 * size]`, the keys and then the values.
        head_count: The number of attention heads.
        attention_mask: `[rows, 1, 1, keys]`, boolean or additive. Each row needs at least one key to attend to.
        is_causal: Whether a query attends only to the keys up to its own position.

    Returns:
        `[rows, queries, size]`.
    """
    if torch.compiler.is_exporting():
        torch._check(key_values.shape[1] != 0)  # torch 2.11 cannot infer it for a dynamic size
    keys, values = _split_heads(key_values, 2 * head_count).chunk(2, 1)
    with nullcontext() if queries.is_cpu else disable_cudnn_attention():
        output = F.scaled_dot_product_attention(
            _split_heads(queries, head_count), keys, values, attention_mask, is_causal=is_causal
        )
    return output.transpose(1, 2).flatten(2)


class SequenceLayout:
    """Converts between padded `[rows, positions, ...]` tensors and their flat `[elements, ...]` form.

    If `mask` is on the host, the flat form is packed: it omits the masked positions. If `mask` is on an accelerator or
    is being traced, its values are never read, and the flat form has all `rows * positions` elements.

    Args:
        mask: `[rows, positions]` booleans.
        device: The device of the tensors to convert. The default is that of `mask`.
    """

    def __init__(self, mask: Tensor, device: torch.device | None = None) -> None:
        self.mask = mask
        self.device = device or mask.device
        self.is_packed = mask.is_cpu and not torch.jit.is_tracing() and not torch.compiler.is_compiling()
        self.flat_indices = None  # of the unmasked positions, if the flat form omits any position
        if self.is_packed and not mask.numpy().all():
            self.flat_indices = to_device(np.flatnonzero(mask.numpy()), self.device)
        self._attention_masks: dict[torch.dtype, Tensor] = {}

    @classmethod
    def from_row_indices(cls, row_indices: Tensor, row_count: int, device: torch.device) -> "SequenceLayout":
        """Create the layout of elements whose rows are `row_indices`, which are sorted and on the host."""
        lengths = np.bincount(row_indices.numpy(), minlength=row_count)
        return cls(torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]), device)

    @property
    def is_empty(self) -> bool:
        """Whether the flat form has no element."""
        return self.flat_indices is not None and not len(self.flat_indices)

    @cached_property
    def lengths(self) -> np.ndarray:
        """`[rows]`: the number of unmasked positions. Only a packed layout has it."""
        return self.mask.numpy().sum(1)

    @cached_property
    def row_indices(self) -> Tensor:
        """`[elements]`: the row of each element."""
        return self.pack(torch.arange(self.mask.shape[0], device=self.device)[:, None].expand(self.mask.shape))

    @cached_property
    def nonempty_rows(self) -> Tensor:
        """`[rows]`: true where a row has an unmasked position."""
        return self.mask.any(1)

    def get_attention_mask(self, dtype: torch.dtype) -> Tensor:
        """Return `mask` in additive form, `[rows, 1, 1, positions]`. An empty row is unmasked, so as to stay finite."""
        if dtype not in self._attention_masks:
            is_masked = (~self.mask & self.nonempty_rows[:, None])[:, None, None]
            self._attention_masks[dtype] = torch.zeros_like(is_masked, dtype=dtype).masked_fill(is_masked, -torch.inf)
        return self._attention_masks[dtype]

    def pack(self, padded: Tensor) -> Tensor:
        """Convert `[rows, positions, ...]` to `[elements, ...]`."""
        flat = padded.flatten(0, 1)
        return flat if self.flat_indices is None else flat.index_select(0, self.flat_indices)

    def unpack(self, flat: Tensor) -> Tensor:
        """Convert `[elements, ...]` to `[rows, positions, ...]`, with zeros at the positions that `pack` omits."""
        if self.flat_indices is not None:
            flat = flat.new_zeros(self.mask.numel(), *flat.shape[1:]).index_copy_(0, self.flat_indices, flat)
        return flat.reshape(*self.mask.shape, *flat.shape[1:])


class AttentionLayout:
    """Attention of each flat query to the flat keys of its own row.

    The output for a row without keys is finite and meaningless, so the caller must mask it.
    """

    def __init__(self, query_layout: SequenceLayout, key_layout: SequenceLayout) -> None:
        self.query_layout = query_layout
        self.key_layout = key_layout
        has_padding = query_layout.flat_indices is not None or key_layout.flat_indices is not None
        self.buckets = _LengthBuckets(query_layout, key_layout) if key_layout.is_packed and has_padding else None

    def compute_attention(self, queries: Tensor, key_values: Tensor, head_count: int) -> Tensor:
        """Return `[queries, size]` outputs for `[queries, size]` queries and `[keys, 2 * size]` keys and values."""
        if self.buckets:
            return self.buckets.compute_attention(queries, key_values, head_count)
        mask = None if self.key_layout.is_packed else self.key_layout.get_attention_mask(queries.dtype)
        output = compute_attention(
            self.query_layout.unpack(queries), self.key_layout.unpack(key_values), head_count, mask
        )
        return self.query_layout.pack(output)

    def compute_weights(self, queries: Tensor, key_values: Tensor, head_count: int) -> Tensor:
        """Return the `[queries, key positions]` attention weights, averaged over the heads."""
        keys = _split_heads(self.key_layout.unpack(key_values), 2 * head_count)[:, :head_count]
        scores = _split_heads(self.query_layout.unpack(queries), head_count) @ keys.mT * keys.shape[-1] ** -0.5
        weights = (scores + self.key_layout.get_attention_mask(scores.dtype)).softmax(-1).mean(1)
        return self.query_layout.pack(weights * self.key_layout.mask[:, None])


class _LengthBuckets:
    """The CPU kernel of `AttentionLayout`: one attention call for each bucket of rows with similar lengths."""

    def __init__(self, query_layout: SequenceLayout, key_layout: SequenceLayout) -> None:
        lengths = np.stack([query_layout.lengths, key_layout.lengths], 1)
        offsets = lengths.cumsum(0) - lengths
        attending_rows = np.flatnonzero(lengths.all(1))
        self.query_masks: list[np.ndarray] = []
        self.key_masks: list[np.ndarray] = []
        if not len(attending_rows):
            return
        query_indices: list[np.ndarray] = []
        key_indices: list[np.ndarray] = []
        for rows in _split_into_buckets(attending_rows, lengths + PADDING_OVERHEAD):
            for axis, masks, indices in ((0, self.query_masks, query_indices), (1, self.key_masks, key_indices)):
                row_lengths = lengths[rows, axis, None]
                positions = np.arange(row_lengths.max())
                masks.append(positions < row_lengths)
                # The padding repeats the last element of the row.
                indices.append((offsets[rows, axis, None] + np.minimum(positions, row_lengths - 1)).ravel())
        self.query_indices = torch.from_numpy(np.concatenate(query_indices))
        self.key_indices = torch.from_numpy(np.concatenate(key_indices))
        unpadded_indices = np.flatnonzero(np.concatenate([mask.ravel() for mask in self.query_masks]))
        output_indices = np.zeros(lengths[:, 0].sum(), np.int64)
        output_indices[self.query_indices.numpy()[unpadded_indices]] = unpadded_indices
        self.output_indices = torch.from_numpy(output_indices)

    def compute_attention(self, queries: Tensor, key_values: Tensor, head_count: int) -> Tensor:
        if not self.key_masks:  # DistributedDataParallel needs every weight in the graph
            return queries + key_values.sum()
        bucket_queries = self._gather_buckets(queries, self.query_indices, self.query_masks)
        bucket_key_values = self._gather_buckets(key_values, self.key_indices, self.key_masks)
        outputs = [
            compute_attention(
                query, key_value, head_count, None if mask.all() else torch.from_numpy(mask[:, None, None])
            )
            for query, key_value, mask in zip(bucket_queries, bucket_key_values, self.key_masks, strict=True)
        ]
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self.output_indices)

    @staticmethod
    def _gather_buckets(flat: Tensor, indices: Tensor, masks: list[np.ndarray]) -> list[Tensor]:
        buckets = flat.index_select(0, indices).split_with_sizes([mask.size for mask in masks])
        return [bucket.view(*mask.shape, -1) for bucket, mask in zip(buckets, masks, strict=True)]


def _split_into_buckets(rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Split `rows` in two by query or key length, recursively, while that saves more than `BUCKET_OVERHEAD`.

    `lengths` is `[all rows, 2]`. A bucket costs its row count times its largest query length and largest key length.
    """
    best_cost = len(rows) * lengths[rows].max(0).prod() - BUCKET_OVERHEAD
    if best_cost <= lengths[rows].prod(1).sum():
        return [rows]
    best_split = None
    row_counts = np.arange(1, len(rows))
    for axis in (0, 1):
        sorted_rows = rows[lengths[rows, axis].argsort(kind="stable")]
        prefix_costs = np.maximum.accumulate(lengths[sorted_rows[:-1]]).prod(1) * row_counts
        suffix_costs = np.maximum.accumulate(lengths[sorted_rows[:0:-1]]).prod(1) * row_counts
        costs = prefix_costs + suffix_costs[::-1]
        if costs.min() < best_cost:
            best_cost = costs.min()
            best_split = np.split(sorted_rows, [costs.argmin() + 1])
    if best_split is None:
        return [rows]
    return [bucket for half in best_split for bucket in _split_into_buckets(half, lengths)]

"""Layers that several baselines share. The unmasked positions of a row come first, and padding never affects them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.configuration_mms2s import MMS2SConfig
from ..model.fusion import ModalityStates
from ..model.layers import compute_attention, compute_sinusoidal_positions

FUSED_NAME = "fused"  # the key of the only output of a baseline's fusion


class LSTM(nn.LSTM):
    """One forward layer that returns only its outputs. It disables autocast, under which cuDNN would use float16."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, batch_first=True)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.flatten_parameters()  # the weights of a copy are no longer contiguous, which cuDNN requires

    def forward(self, states: Tensor) -> Tensor:  # type: ignore[override]
        with torch.autocast(states.device.type, enabled=False):
            return super().forward(states.to(next(self.parameters()).dtype))[0]


class BiLSTM(nn.Module):
    """Returns `[rows, positions, 2 * hidden_size]`. The backward half starts at the last unmasked position."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.forwards = LSTM(input_size, hidden_size)
        self.backwards = LSTM(input_size, hidden_size)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        reversed_indices = (mask.sum(1, keepdim=True) - 1 - get_position_indices(mask)) % mask.shape[1]
        backward_states = self.backwards(gather_positions(states, reversed_indices))
        return torch.cat([self.forwards(states), gather_positions(backward_states, reversed_indices)], -1)


class Convolution(nn.Linear):
    """A 1-D convolution that keeps the length. As a matrix product, it needs no new plan for each sequence length."""

    def __init__(self, input_size: int, output_size: int, kernel_size: int) -> None:
        super().__init__(input_size * kernel_size, output_size)
        self.kernel_size = kernel_size

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        padded = F.pad(states * mask[..., None], (0, 0, (self.kernel_size - 1) // 2, self.kernel_size // 2))
        shifted = [padded[:, offset : offset + states.shape[1]] for offset in range(self.kernel_size)]
        return super().forward(torch.cat(shifted, -1))


class TransformerLayer(nn.Module):
    """A pre-norm Transformer layer, with self-attention or with cross-attention to `source`."""

    def __init__(self, config: MMS2SConfig, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.head_count = config.num_attention_heads
        self.norm = nn.LayerNorm(hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.query = nn.Linear(hidden_size, hidden_size)
        self.key_value = nn.Linear(hidden_size, 2 * hidden_size)
        self.output = nn.Linear(hidden_size, hidden_size)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden_size), *create_mlp(hidden_size, intermediate_size, hidden_size)
        )

    def forward(self, states: Tensor, key_mask: Tensor, source: Tensor | None = None) -> Tensor:
        """A row whose `key_mask` is all false gets nothing from the attention."""
        normalized = self.norm(states)
        has_keys = key_mask.any(1, keepdim=True)
        key_values = self.key_value(normalized if source is None else self.norm(source))
        attention_mask = (key_mask | ~has_keys)[:, None, None]
        attended = compute_attention(self.query(normalized), key_values, self.head_count, attention_mask)
        states = states + self.dropout(self.output(attended)) * has_keys[..., None]
        return states + self.dropout(self.feed_forward(states))


def create_mlp(input_size: int, intermediate_size: int, output_size: int, dropout: float = 0.0) -> nn.Sequential:
    """Return two linear layers with a ReLU and dropout between them."""
    return nn.Sequential(
        nn.Linear(input_size, intermediate_size),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(intermediate_size, output_size),
    )


def add_position_embeddings(states: Tensor) -> Tensor:
    """Add sinusoidal position embeddings to `[rows, positions, size]` states."""
    _, position_count, size = states.shape
    return states + compute_sinusoidal_positions(position_count, int(size), states.device).to(states.dtype)


def get_position_indices(mask: Tensor) -> Tensor:
    """Return `arange(positions)` for a `[rows, positions]` mask."""
    return torch.arange(mask.shape[1], device=mask.device)


def gather_positions(states: Tensor, indices: Tensor) -> Tensor:
    """Select the `[rows, n]` positions `indices` from `[rows, positions, size]` states."""
    return states.gather(1, indices[..., None].expand(-1, -1, states.shape[-1]))


def select_last_position(states: Tensor, mask: Tensor) -> Tensor:
    """Return the `[rows, size]` state at the last unmasked position. A fully masked row gives zeros."""
    lengths = mask.sum(1, keepdim=True)
    return gather_positions(states, (lengths - 1).clamp_min(0))[:, 0] * (lengths > 0)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Normalize `[rows, n, positions]` scores over the unmasked positions. A fully masked row gives zeros."""
    return scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min).softmax(-1) * mask[:, None]


def get_modality_mask(inputs: ModalityStates) -> Tensor:
    """Return `[rows, modalities]`, true where a row has a modality."""
    return torch.stack([mask.any(1) for _, mask in inputs.values()], 1)


def concatenate_sequences(inputs: ModalityStates) -> tuple[Tensor, Tensor]:
    """Return the states and the mask of all modalities as one sequence, with the unmasked positions first."""
    states = torch.cat([states for states, _ in inputs.values()], 1)
    mask = torch.cat([mask for _, mask in inputs.values()], 1)
    order = (get_position_indices(mask) + ~mask * mask.shape[1]).argsort(1)
    return gather_positions(states, order), mask.gather(1, order)


def create_pooled_output(vectors: Tensor, inputs: ModalityStates) -> ModalityStates:
    """Return `[rows, hidden_size]` vectors as the output of a fusion of `inputs`, with one position."""
    return {FUSED_NAME: (vectors[:, None], get_modality_mask(inputs).any(1, keepdim=True))}

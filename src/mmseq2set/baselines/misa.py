"""MISA: Modality-Invariant and -Specific Representations (Hazarika et al., ACM Multimedia 2020)."""

from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.configuration_mms2s import MMS2SConfig
from ..model.fusion import ModalityStates
from ..model.layers import masked_mean
from ..model.registry import register_fusion
from .layers import FUSED_NAME, BiLSTM, TransformerLayer, create_pooled_output, get_modality_mask, select_last_position

MOMENT_COUNT = 5


class UtteranceEncoder(nn.Module):
    """Projects the final states of two stacked BiLSTMs, or the mean token state of a pretrained text encoder."""

    def __init__(self, hidden_size: int, is_pretrained_text: bool) -> None:
        super().__init__()
        lstm_count = 0 if is_pretrained_text else 2
        self.lstms = nn.ModuleList(BiLSTM(hidden_size, hidden_size // 2) for _ in range(lstm_count))
        self.norm = nn.LayerNorm(hidden_size, elementwise_affine=False)
        self.project = nn.Sequential(
            nn.Linear(max(1, lstm_count) * hidden_size, hidden_size), nn.LeakyReLU(), nn.LayerNorm(hidden_size)
        )

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        final_states = []
        for lstm in self.lstms:
            states = lstm(states, mask)
            forward_states, backward_states = states.chunk(2, -1)
            final_states += [select_last_position(forward_states, mask), backward_states[:, 0]]
            states = self.norm(states)
        return self.project(torch.cat(final_states, -1) if final_states else masked_mean(states, mask))


def compute_moment_discrepancy(first: Tensor, second: Tensor, row_mask: Tensor) -> Tensor:
    """Return the central moment discrepancy of two `[rows, size]` samples, over the rows of `[rows, 1]` `row_mask`."""
    pair = torch.stack([first, second]).float()
    row_weights = row_mask / row_mask.sum().clamp_min(1)
    means = (pair * row_weights).sum(1, keepdim=True)
    central_moments = [
        ((pair - means) ** order * row_weights).sum(1, keepdim=True) for order in range(2, MOMENT_COUNT + 1)
    ]
    moments = torch.cat([means, *central_moments], 1)
    return (moments[0] - moments[1]).norm(dim=-1).sum()


def compute_orthogonality_loss(first: Tensor, second: Tensor, row_mask: Tensor) -> Tensor:
    """Return the mean squared correlation of two `[rows, size]` samples, over the rows of `[rows, 1]` `row_mask`."""
    pair = torch.stack([first, second]).float()
    row_weights = row_mask / row_mask.sum().clamp_min(1)
    pair = F.normalize(pair - (pair * row_weights).sum(1, keepdim=True), dim=-1, eps=1e-6) * row_mask
    return (pair[0].T @ pair[1]).float().square().mean()


@register_fusion("misa")
class MISA(nn.Module):
    """Splits each modality into a shared and a private representation. The options weight the three losses."""

    output_names = (FUSED_NAME,)

    def __init__(
        self, config: MMS2SConfig, similarity: float = 0.7, difference: float = 0.3, reconstruction: float = 0.7
    ) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        modality_count = len(config.modalities)
        self.similarity_weight = similarity
        self.difference_weight = difference
        self.reconstruction_weight = reconstruction
        self.encoders = nn.ModuleList(
            UtteranceEncoder(hidden_size, modality.kind == "text") for modality in config.modalities
        )
        self.shared = nn.Linear(hidden_size, hidden_size)
        self.decoder = nn.Linear(hidden_size, hidden_size)
        self.private = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(modality_count))
        self.attention = TransformerLayer(config, hidden_size, config.intermediate_size)
        self.norm = nn.LayerNorm(hidden_size)
        self.output = nn.Sequential(
            nn.Linear(2 * modality_count * hidden_size, hidden_size), nn.Dropout(config.dropout), nn.LeakyReLU()
        )

    def forward(self, inputs: ModalityStates) -> tuple[ModalityStates, Tensor | float]:
        vectors = [
            encoder(states, mask) for encoder, (states, mask) in zip(self.encoders, inputs.values(), strict=True)
        ]
        shared = [self.shared(vector).sigmoid() for vector in vectors]
        private = [layer(vector).sigmoid() for layer, vector in zip(self.private, vectors, strict=True)]
        modality_mask = get_modality_mask(inputs)
        mask = modality_mask.repeat(1, 2)
        joint = self.norm(self.attention(torch.stack(shared + private, 1), mask)) * mask[..., None]
        loss = self.compute_loss(vectors, shared, private, modality_mask) if self.training else 0.0
        return create_pooled_output(self.output(joint.flatten(1)), inputs), loss

    def compute_loss(
        self, vectors: list[Tensor], shared: list[Tensor], private: list[Tensor], modality_mask: Tensor
    ) -> Tensor:
        """Return the weighted sum of the three losses. Each list has a `[rows, hidden_size]` tensor by modality."""
        row_masks = modality_mask.T[..., None]
        pairs = list(combinations(range(len(vectors)), 2))
        similarity: Tensor | float = 0.0
        difference = sum(map(compute_orthogonality_loss, shared, private, row_masks))
        for first, second in pairs:
            row_mask = row_masks[first] & row_masks[second]
            similarity = similarity + compute_moment_discrepancy(shared[first], shared[second], row_mask) / len(pairs)
            difference = difference + compute_orthogonality_loss(private[first], private[second], row_mask)
        errors = (self.decoder(torch.stack(shared) + torch.stack(private)) - torch.stack(vectors)).float().square()
        reconstruction = (errors * row_masks).mean(-1).sum() / row_masks.sum().clamp_min(1)
        return (
            self.reconstruction_weight * reconstruction
            + self.similarity_weight * similarity
            + self.difference_weight * difference
        )

"""MulT: Multimodal Transformer for Unaligned Multimodal Language Sequences (Tsai et al., ACL 2019)."""

import torch
from torch import Tensor, nn

from ..model.configuration_mms2s import MMS2SConfig
from ..model.fusion import ModalityStates
from ..model.registry import register_fusion
from .layers import (
    FUSED_NAME,
    Convolution,
    TransformerLayer,
    add_position_embeddings,
    create_mlp,
    create_pooled_output,
    select_last_position,
)


class Transformer(nn.Module):
    def __init__(self, config: MMS2SConfig, hidden_size: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            TransformerLayer(config, hidden_size, 4 * hidden_size) for _ in range(config.encoder_layers)
        )
        self.norm = nn.LayerNorm(hidden_size)

    def forward(self, states: Tensor, key_mask: Tensor, source: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            states = layer(states, key_mask, source)  # every layer attends to the low-level features of the source
        return self.norm(states)


@register_fusion("mult")
class MulT(nn.Module):
    """A crossmodal Transformer for each ordered pair of modalities, then a temporal one for each target modality."""

    output_names = (FUSED_NAME,)

    def __init__(self, config: MMS2SConfig, kernel: int = 3, text_kernel: int = 1) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        modality_count = len(config.modalities)
        temporal_size = max(1, modality_count - 1) * hidden_size
        pooled_size = modality_count * temporal_size
        self.convolutions = nn.ModuleList(
            Convolution(hidden_size, hidden_size, text_kernel if name == "text" else kernel)
            for name in config.modality_names
        )
        self.crossmodal = nn.ModuleList(
            Transformer(config, hidden_size) for _ in range(modality_count * (modality_count - 1))
        )
        self.temporal = nn.ModuleList(Transformer(config, temporal_size) for _ in range(modality_count))
        self.residual = create_mlp(pooled_size, pooled_size, pooled_size, config.dropout)
        self.output = nn.Linear(pooled_size, hidden_size)

    def forward(self, inputs: ModalityStates) -> ModalityStates:
        embedded = [
            (add_position_embeddings(convolution(states, mask)), mask)
            for convolution, (states, mask) in zip(self.convolutions, inputs.values(), strict=True)
        ]
        crossmodal = iter(self.crossmodal)
        last_states = []
        for index, ((target, mask), temporal) in enumerate(zip(embedded, self.temporal, strict=True)):
            sources = embedded[:index] + embedded[index + 1 :]
            adapted = [next(crossmodal)(target, source_mask, source) for source, source_mask in sources]
            last_states.append(select_last_position(temporal(torch.cat(adapted or [target], -1), mask), mask))
        pooled = torch.cat(last_states, -1)
        return create_pooled_output(self.output(pooled + self.residual(pooled)), inputs)

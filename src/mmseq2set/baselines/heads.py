"""Baseline heads that return independent logits: a linear layer, AC and LSAN."""

import torch
from torch import Tensor, nn

from ..model.configuration_mms2s import MMS2SConfig
from ..model.fusion import ModalityStates
from ..model.layers import masked_max, masked_mean
from ..model.registry import register_head
from .layers import (
    BiLSTM,
    Convolution,
    TransformerLayer,
    add_position_embeddings,
    concatenate_sequences,
    masked_softmax,
)


@register_head("linear")
class LinearHead(nn.Linear):
    """A linear layer on the mean state: the output layer of the multi-modal baselines in Zhang et al. 2020, 5.2."""

    def __init__(self, config: MMS2SConfig) -> None:
        super().__init__(config.hidden_size, len(config.labels))

    def forward(self, inputs: ModalityStates) -> Tensor:  # type: ignore[override]
        return super().forward(masked_mean(*concatenate_sequences(inputs)))


@register_head("ac")
class AttentionConvolution(nn.Module):
    """AC: AttnConvnet at SemEval-2018 Task 1 (Kim et al. 2018).

    Self-attention encodes the sequence. Each label then has its own `filters` convolution filters of width `kernel`.
    """

    def __init__(self, config: MMS2SConfig, kernel: int = 10, filters: int = 30) -> None:
        super().__init__()
        label_count = len(config.labels)
        self.layers = nn.ModuleList(
            TransformerLayer(config, config.hidden_size, config.intermediate_size) for _ in range(config.encoder_layers)
        )
        self.norm = nn.LayerNorm(config.hidden_size)
        self.convolution = Convolution(config.hidden_size, label_count * filters, kernel)
        self.output = nn.Linear(filters, label_count)

    def forward(self, inputs: ModalityStates) -> Tensor:
        states, mask = concatenate_sequences(inputs)
        states = add_position_embeddings(states)
        for layer in self.layers:
            states = layer(states, mask)
        features = masked_max(self.convolution(self.norm(states), mask), mask).relu()
        return _compute_label_logits(features.view(-1, *self.output.weight.shape), self.output)


@register_head("lsan")
class LSAN(nn.Module):
    """LSAN: Label-Specific Document Representation for Multi-Label Text Classification (Xiao et al., EMNLP 2019).

    Each label pools the states of a BiLSTM twice, by self-attention and by its embedding, and gates the two results.
    """

    def __init__(self, config: MMS2SConfig, attention_size: int = 200) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        label_count = len(config.labels)
        self.lstm = BiLSTM(hidden_size, hidden_size)
        self.self_attention = nn.Sequential(
            nn.Linear(2 * hidden_size, attention_size), nn.Tanh(), nn.Linear(attention_size, label_count, bias=False)
        )
        self.label_embeddings = nn.Linear(hidden_size, label_count, bias=False)
        self.self_gate = nn.Linear(2 * hidden_size, 1)
        self.label_gate = nn.Linear(2 * hidden_size, 1)
        self.hidden = nn.Linear(2 * hidden_size, config.intermediate_size)
        self.output = nn.Linear(config.intermediate_size, label_count)

    def compute_label_features(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return the `[rows, labels, 2 * hidden_size]` label-specific representations."""
        states = self.lstm(states, mask) * mask[..., None]
        by_content = masked_softmax(self.self_attention(states).mT, mask) @ states
        by_label = torch.cat([self.label_embeddings(half).mT @ half for half in states.chunk(2, -1)], -1)
        by_label = by_label / mask.sum(1).clamp_min(1)[:, None, None]  # the paper's sum would grow with the length
        content_gate = self.self_gate(by_content).sigmoid()
        label_gate = self.label_gate(by_label).sigmoid()
        return (content_gate * by_content + label_gate * by_label) / (content_gate + label_gate + 1e-6)

    def forward(self, inputs: ModalityStates) -> Tensor:
        features = self.compute_label_features(*concatenate_sequences(inputs))
        return _compute_label_logits(self.hidden(features).relu(), self.output)


def _compute_label_logits(features: Tensor, output: nn.Linear) -> Tensor:
    """Apply each label's row of `output` to that label's `[rows, labels, size]` features.

    That is the diagonal of `output(features)`, at a fraction of its cost. The weight is recovered by calling the
    module, so that an adapter around it takes effect.
    """
    size = int(features.shape[-1])
    bias = output(features.new_zeros(1, size))
    weight = (output(torch.eye(size, dtype=features.dtype, device=features.device)) - bias).T
    return (features * weight).sum(-1) + bias

"""The fusion of MMS2S: one Transformer encoder for each modality (Eq. 2, 3 and 7). The head then mixes them."""

from torch import Tensor, nn

from .configuration_mms2s import MMS2SConfig
from .layers import AttentionLayout, FeedForward, SequenceLayout, compute_sinusoidal_positions

# The output of the backbones, and the input and output of a fusion. For each modality's name, it holds
# `[rows, positions, hidden_size]` states and a `[rows, positions]` mask that is false at the padding.
ModalityStates = dict[str, tuple[Tensor, Tensor]]


class EncoderLayer(nn.Module):
    """Eq. 2 and 3: self-attention and a feed-forward network, on flat `[elements, hidden_size]` states."""

    def __init__(self, config: MMS2SConfig) -> None:
        super().__init__()
        self.hidden_size = config.hidden_size
        self.head_count = config.num_attention_heads
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(config.hidden_size)
        self.feed_forward = FeedForward(config.hidden_size, config.intermediate_size, config.dropout)

    def forward(self, hidden_states: Tensor, attention_layout: AttentionLayout) -> Tensor:
        queries, key_values = self.qkv(hidden_states).split([self.hidden_size, 2 * self.hidden_size], -1)
        attended = attention_layout.compute_attention(queries, key_values, self.head_count)
        return self.feed_forward(self.norm(hidden_states + self.dropout(self.out(attended))))


class Encoder(nn.ModuleList):
    """Eq. 7: position embeddings and a stack of `EncoderLayer`, for one modality."""

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return new `[rows, positions, hidden_size]` states, with zeros at the padding."""
        layout = SequenceLayout(mask)
        if layout.is_empty and not states.requires_grad and not self.training:
            return states
        positions = compute_sinusoidal_positions(states.shape[1], int(states.shape[2]), states.device)
        hidden_states = layout.pack(states + positions.to(states.dtype))
        attention_layout = AttentionLayout(layout, layout)
        for layer in self:
            hidden_states = layer(hidden_states, attention_layout)
        output = layout.unpack(hidden_states)
        return output if layout.is_packed else output.where(mask[..., None], 0)


class TransformerFusion(nn.Module):
    """Encodes each modality separately. The unmasked positions of each row must come first."""

    def __init__(self, config: MMS2SConfig) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(
            Encoder(EncoderLayer(config) for _ in range(config.encoder_layers)) for _ in config.modalities
        )

    def forward(self, inputs: ModalityStates) -> ModalityStates:
        return {
            name: (encoder(states, mask), mask)
            for (name, (states, mask)), encoder in zip(inputs.items(), self.encoders, strict=True)
        }

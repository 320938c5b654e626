"""MMIN: Missing Modality Imagination Network (Zhao et al., ACL 2021)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..model.configuration_mms2s import MMS2SConfig
from ..model.fusion import ModalityStates
from ..model.layers import masked_max
from ..model.registry import register_fusion
from .layers import FUSED_NAME, LSTM, Convolution, create_mlp, create_pooled_output, get_modality_mask


class TextCNN(nn.Module):
    def __init__(self, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(Convolution(hidden_size, hidden_size, size) for size in (3, 4, 5))
        self.output = nn.Sequential(nn.ReLU(), nn.Dropout(dropout), nn.Linear(3 * hidden_size, hidden_size), nn.ReLU())

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.output(torch.cat([masked_max(layer(states, mask), mask) for layer in self.convolutions], -1))


class PooledLSTM(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.lstm = LSTM(hidden_size, hidden_size)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return masked_max(self.lstm(states), mask)


class CascadedResidualAutoencoder(nn.Module):
    """The input of each autoencoder is the input of the cascade plus the outputs of the earlier ones."""

    def __init__(self, sizes: Sequence[int], block_count: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(_create_linear_stack(sizes) for _ in range(block_count))
        self.decoders = nn.ModuleList(_create_linear_stack(sizes[::-1]) for _ in range(block_count))

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output of the last autoencoder, and the concatenated latent vectors of all."""
        imagined = torch.zeros_like(vectors)
        latents = []
        for encoder, decoder in zip(self.encoders, self.decoders, strict=True):
            vectors = vectors + imagined
            latents.append(encoder(vectors))
            imagined = decoder(latents[-1])
        return imagined, torch.cat(latents, -1)


def _create_linear_stack(sizes: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(sizes):
        layers += [nn.Linear(input_size, output_size), nn.LeakyReLU()]
    return nn.Sequential(*layers[:-1])


@register_fusion("mmin")
class MMIN(nn.Module):
    """Learns to reconstruct randomly dropped modalities from the others, and those back from the reconstruction.

    `layers` are the sizes within each of the `blocks` autoencoders. `imagination` and `cycle` weight the two losses.
    """

    output_names = (FUSED_NAME,)

    def __init__(
        self,
        config: MMS2SConfig,
        layers: Sequence[int] = (256, 128, 64),
        blocks: int = 5,
        imagination: float = 4.0,
        cycle: float = 2.0,
    ) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.imagination_weight = imagination
        self.cycle_weight = cycle
        self.encoders = nn.ModuleList(
            TextCNN(hidden_size, config.dropout) if name == "text" else PooledLSTM(hidden_size)
            for name in config.modality_names
        )
        sizes = [len(config.modalities) * hidden_size, *layers]
        self.forwards = CascadedResidualAutoencoder(sizes, blocks)
        self.backwards = CascadedResidualAutoencoder(sizes, blocks)
        self.output = nn.Sequential(
            *create_mlp(blocks * layers[-1], hidden_size, hidden_size, config.dropout), nn.ReLU()
        )
        # With torch's default initialization, the activations would vanish in so many layers.
        for layer in [*self.forwards.encoders.modules(), *self.output]:
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, inputs: ModalityStates) -> tuple[ModalityStates, Tensor | float]:
        pairs = zip(self.encoders, inputs.values(), strict=True)
        vectors = torch.stack([encoder(states, mask) for encoder, (states, mask) in pairs], 1)
        modality_mask = get_modality_mask(inputs)
        dropped_mask = _sample_dropped_modalities(modality_mask) if self.training else torch.zeros_like(modality_mask)
        available = (vectors * (modality_mask & ~dropped_mask)[..., None]).flatten(1)
        imagined, joint = self.forwards(available)
        outputs = create_pooled_output(self.output(joint), inputs)
        if not self.training:
            return outputs, 0.0
        dropped = vectors.detach() * dropped_mask[..., None]
        # A modality that a row does not have gives no target.
        imagination_errors = (imagined.view_as(vectors) - dropped).float().square() * modality_mask[..., None]
        cycle_errors = (self.backwards(imagined)[0] - available.detach()).float().square()
        return outputs, self.imagination_weight * imagination_errors.mean() + self.cycle_weight * cycle_errors.mean()


def _sample_dropped_modalities(modality_mask: Tensor) -> Tensor:
    """Return a random subset of each row's modalities, never all of them."""
    noise = torch.rand(modality_mask.shape, device=modality_mask.device) * modality_mask
    return modality_mask & (noise < 0.5) & (noise < noise.amax(1, keepdim=True))

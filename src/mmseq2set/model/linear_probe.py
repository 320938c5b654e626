"""The `probe` head, for few training rows: a linear probe on the standardized features of the backbones."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_mms2s import MMS2SConfig
from .fusion import ModalityStates, TransformerFusion
from .head import EncoderOutput, Head, cache_per_batch
from .layers import masked_max, masked_mean
from .set_decoders import SigmoidDecoder

KEYWORDS_PER_LABEL = 8  # the embedding of the label's whole name, then those of its tokens


def pool_features(states: Tensor, mask: Tensor) -> Tensor:
    """Return `[rows, 2 * size]`: the L2-normalized mean over the unmasked positions, then the maximum."""
    return torch.cat([F.normalize((states * mask[..., None]).sum(1), dim=1), masked_max(states, mask)], 1)


class HiddenLayer(nn.Module):
    """Projects each step of the modality `modality_name`, applies a GELU, and averages over the steps."""

    def __init__(self, config: MMS2SConfig, modality_name: str, size: int) -> None:
        super().__init__()
        _check_modality(config, modality_name)
        self.projection = nn.Linear(config.get_modality(modality_name).size, size)
        self.modality_name = modality_name

    def forward(self, inputs: ModalityStates) -> tuple[Tensor, Tensor]:
        """Return the `[rows, size]` mean activations, and the `[rows]` mask of the rows that have the modality."""
        states, mask = inputs[self.modality_name]
        return masked_mean(F.gelu(self.projection(states)), mask), mask.any(1)


def _check_modality(config: MMS2SConfig, name: str) -> None:
    if name not in config.modality_names:
        raise ValueError(f"This linear probe needs the modality {name}. Train without init_from.")


class ParentNetwork(nn.Module):
    """The projections, fusion and decoder of a parent checkpoint, which reads the modalities `modality_names`."""

    def __init__(self, config: MMS2SConfig, modality_names: list[str]) -> None:
        super().__init__()
        for name in modality_names:
            _check_modality(config, name)
        parent_config = copy.copy(config)
        parent_config.modalities = [config.get_modality(name) for name in modality_names]
        self.modality_names = modality_names
        self.projections = nn.ModuleList(
            nn.Linear(modality.size, config.hidden_size) for modality in parent_config.modalities
        )
        self.fusion = TransformerFusion(parent_config)
        self.decoder = SigmoidDecoder(parent_config, len(modality_names))

    def forward(self, inputs: ModalityStates) -> EncoderOutput:
        """Return the input of `decoder`."""
        projected = {}
        for name, projection in zip(self.modality_names, self.projections, strict=True):
            states, mask = inputs[name]
            projected[name] = (projection(states), mask)
        modality_mask = torch.stack([mask.any(1) for _, mask in projected.values()], 1)
        return EncoderOutput(self.fusion(projected), modality_mask)


class LinearProbeHead(Head):
    """The logit of a label is `bias` plus up to four terms, each of which is 0 where its input is absent.

    - `readouts`: for each modality, a linear function of `pool_features`.
    - `keyword_weights`: a linear function of `compute_keyword_similarities`.
    - `out`: a linear function of each of `hidden_layers`, which are random, trained, or those of a `union` parent such
      as the starter. `config.head_options["hidden_layers"]` lists the `modality_name` and the `size` of each.
    - `network`: a linear function of the decoder state of a parent checkpoint.
      `config.head_options["network"]` lists the modalities that it reads.
    """

    keywords: Tensor
    prior_logits: Tensor

    def __init__(self, config: MMS2SConfig, modality_count: int) -> None:
        super().__init__(config)
        label_count = len(config.labels)
        self.readouts = nn.ModuleList(nn.Linear(2 * modality.size, label_count) for modality in config.modalities)
        self.bias = nn.Parameter(torch.zeros(label_count))
        self.register_buffer("prior_logits", torch.zeros(label_count))
        text_modality = next((modality for modality in config.modalities if modality.kind == "text"), None)
        self.text_name = text_modality.name if text_modality else None
        if text_modality:
            self.register_buffer("keywords", torch.zeros(label_count, KEYWORDS_PER_LABEL, text_modality.size))
            self.keyword_weights = nn.Parameter(torch.zeros(label_count, 2))
        layer_options = config.head_options.get("hidden_layers", [])
        self.hidden_layers = nn.ModuleList(HiddenLayer(config, **options) for options in layer_options)
        self.out = nn.ModuleList(nn.Linear(options["size"], label_count) for options in layer_options)
        parent_modality_names = config.head_options.get("network")
        self.network = ParentNetwork(config, parent_modality_names) if parent_modality_names else None

    def compute_keyword_similarities(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return `[rows, labels, 2]`: the highest cosine of a text token with a label's name, and with its tokens."""
        cosines = F.normalize(states, dim=-1) @ self.keywords.flatten(0, 1).T
        best_cosines = masked_max(cosines, mask).reshape(states.shape[0], -1, KEYWORDS_PER_LABEL)
        return torch.stack([best_cosines[..., 0], best_cosines[..., 1:].amax(-1)], -1)

    def compute_pooled_output(self, encoder_output: EncoderOutput) -> Tensor:
        return torch.cat([pool_features(states, mask) for states, mask in encoder_output.states.values()], 1)

    @cache_per_batch
    def compute_logits(self, encoder_output: EncoderOutput) -> Tensor:
        logits: Tensor = self.bias
        inputs = {name: (states.to(logits.dtype), mask) for name, (states, mask) in encoder_output.states.items()}
        with torch.autocast(logits.device.type, enabled=False):
            for readout, (states, mask) in zip(self.readouts, inputs.values(), strict=True):
                logits = logits + readout(pool_features(states, mask)) * mask.any(1, keepdim=True)
            if self.text_name:
                similarities = self.compute_keyword_similarities(*inputs[self.text_name])
                logits = logits + (similarities * self.keyword_weights).sum(-1)
            for hidden_layer, output_layer in zip(self.hidden_layers, self.out, strict=True):
                activations, is_present = hidden_layer(inputs)
                logits = logits + output_layer(activations) * is_present[:, None]
            if self.network:
                logits = logits + self.network.decoder.compute_logits(self.network(inputs))
        return logits.float().where(~encoder_output.no_input[:, None], self.prior_logits)

"""The `union` head, which reads each modality on its own, so that each can be trained on data without the others."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_mms2s import MMS2SConfig
from .head import EncoderOutput, Head, cache_per_batch, find_independent_sets
from .labels import SetDistribution, find_neutral_label
from .layers import masked_mean

ABSENT_LOGIT = -1e4  # a probability of 0, with finite gradients


class UnionHead(Head):
    """A label is true if any modality expresses it (a noisy OR), and the label `neutral` only if all of them do.

    A modality's logits are a linear function of the mean of its projected steps after a GELU.
    """

    prior_logits: Tensor

    def __init__(self, config: MMS2SConfig, modality_count: int) -> None:
        super().__init__(config)
        label_count = len(config.labels)
        self.readouts = nn.ModuleList(nn.Linear(config.hidden_size, label_count) for _ in range(modality_count))
        self.register_buffer("prior_logits", torch.zeros(label_count))

    @cache_per_batch
    def pool_modalities(self, encoder_output: EncoderOutput) -> list[Tensor]:
        """Return the `[rows, hidden_size]` input of each modality's readout, which is zero where it is absent."""
        return [masked_mean(F.gelu(states), mask) for states, mask in encoder_output.states.values()]

    def compute_pooled_output(self, encoder_output: EncoderOutput) -> Tensor:
        return torch.stack(self.pool_modalities(encoder_output)).sum(0)

    @cache_per_batch
    def compute_logits(self, encoder_output: EncoderOutput) -> Tensor:
        device = self.prior_logits.device
        labels = self.config.labels
        neutral_label = find_neutral_label(labels)
        neutral_id = labels.index(neutral_label) if neutral_label else -1
        signs = 1 - 2 * torch.arange(len(self.prior_logits), device=device).eq(neutral_id).float()
        modality_logits = []
        with torch.autocast(device.type, enabled=False):
            for readout, pooled, (_, mask) in zip(
                self.readouts, self.pool_modalities(encoder_output), encoder_output.states.values(), strict=True
            ):
                logits = readout(pooled.to(self.prior_logits.dtype)).float() * signs
                modality_logits.append(logits.where(mask.any(1, keepdim=True), ABSENT_LOGIT))
        union = modality_logits[0]
        for logits in modality_logits[1:]:
            # The odds of "a or b" are odds(a) + odds(b) + odds(a) * odds(b).
            union = torch.stack([union, logits, union + logits]).logsumexp(0)
        return (union * signs).where(~encoder_output.no_input[:, None], self.prior_logits)

    def find_top_sets(self, encoder_output: EncoderOutput, top_k: int) -> SetDistribution:
        return find_independent_sets(self.compute_calibrated_logits(encoder_output), self.label_space, top_k)

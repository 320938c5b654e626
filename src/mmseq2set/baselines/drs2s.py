"""DRS2S: A Deep Reinforced Sequence-to-Set Model for Multi-Label Classification (Yang et al., ACL 2019)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.configuration_mms2s import MMS2SConfig
from ..model.head import EncoderOutput, Head, cache_per_batch
from ..model.labels import SetDistribution, Targets, get_label_space
from ..model.layers import CPU_DEVICE, masked_mean, to_device
from ..model.registry import register_head
from ..model.set_search import SequenceStep, compute_beam_distribution, search_orders
from .layers import BiLSTM, concatenate_sequences, masked_softmax

MAX_EXACT_SET_SIZE = 4  # the log probability sums all orders of a set this large, and as many of a larger one


@register_head("drs2s")
class DRS2S(Head):
    """An LSTM emits the labels one at a time, with attention to the states of a BiLSTM.

    The objective has two terms. `likelihood` weights the log-likelihood of the labels in one order: by descending
    frequency if `by_frequency` is true, else by label id. `reward` weights a self-critical policy gradient on the F1 of
    sampled sets, which does not depend on the order. A row with no modality gets the independent `prior_logits`.
    """

    prior_logits: Tensor

    def __init__(
        self, config: MMS2SConfig, likelihood: float = 1.0, reward: float = 1.0, by_frequency: bool = True
    ) -> None:
        super().__init__(config)
        self.likelihood_weight = likelihood
        self.reward_weight = reward
        self.by_frequency = by_frequency
        hidden_size = config.hidden_size
        label_count = len(config.labels)
        input_sizes = [hidden_size] + [2 * hidden_size] * (config.decoder_layers - 1)
        self.lstms = nn.ModuleList(BiLSTM(input_size, hidden_size) for input_size in input_sizes)
        self.embed = nn.Embedding(label_count + 1, hidden_size)  # the last entry is the start token
        self.dropout = nn.Dropout(config.dropout)
        self.cells = nn.ModuleList(nn.LSTMCell(input_size, 2 * hidden_size) for input_size in input_sizes)
        self.query = nn.Linear(2 * hidden_size, 2 * hidden_size)
        self.merge = nn.Linear(4 * hidden_size, 2 * hidden_size)
        self.out = nn.Linear(2 * hidden_size, label_count + 1)  # the last output is the stop token
        self.register_buffer("prior_logits", torch.zeros(label_count))

    @property
    def exact_labels(self) -> float:
        return MAX_EXACT_SET_SIZE

    @property
    def has_direct_marginals(self) -> bool:
        return False

    @cache_per_batch
    def encode_sequence(self, encoder_output: EncoderOutput) -> tuple[Tensor, Tensor]:
        """Return the states of the BiLSTM, and their mask."""
        states, mask = concatenate_sequences(encoder_output.states)
        for layer_index, lstm in enumerate(self.lstms):
            states = lstm(self.dropout(states) if layer_index else states, mask)
        return states, mask

    def decode_step(
        self, states: Tensor, mask: Tensor, last_label_ids: Tensor, cache: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return `[n, labels + 1]` logits, and the new cache: the hidden state and the cell state of each layer."""
        with torch.autocast(states.device.type, enabled=False):
            cache = cache or [masked_mean(states, mask)] * (2 * len(self.cells))
            hidden_state = self.embed(last_label_ids)
            new_cache = []
            for cell, previous_state in zip(self.cells, zip(cache[::2], cache[1::2], strict=True), strict=True):
                hidden_state, cell_state = cell(self.dropout(hidden_state), previous_state)
                new_cache += [hidden_state, cell_state]
            context = masked_softmax(self.query(hidden_state)[:, None] @ states.mT, mask) @ states
            return self.out(self.merge(torch.cat([hidden_state, context[:, 0]], -1)).tanh()), new_cache

    def create_target_sequences(self, sets: Tensor, step_count: int) -> Tensor:
        """Return `[rows, step_count]`: the labels of each set in the training order, padded with the stop token."""
        stop_id = sets.shape[1]
        frequencies = self.prior_logits.sigmoid().where(self.label_space.multi_label_mask, self.prior_logits.exp())
        priorities = frequencies if self.by_frequency else torch.zeros_like(frequencies)
        label_order = priorities.argsort(descending=True, stable=True)
        is_absent = ~sets[:, label_order]
        ranks = is_absent.byte().argsort(dim=1, stable=True)
        sequences = label_order[ranks].masked_fill(is_absent.gather(1, ranks), stop_id)
        return F.pad(sequences, (0, step_count - stop_id), value=stop_id)

    def compute_objective(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        label_space = self.label_space
        stop_id = label_space.label_count
        device = self.prior_logits.device
        host_sets = targets.sample_sets(get_label_space(self.config), self.training)
        target_sets = to_device(host_sets, device)
        target_sequences = self.create_target_sequences(target_sets, int(host_sets.sum(1).max()) + 2)

        # Each row is decoded three times in one batch: by teacher forcing, by sampling, and greedily as the baseline.
        states, mask = (torch.cat([tensor] * 3) for tensor in self.encode_sequence(encoder_output))
        ignore_mask = targets.get_ignore_mask(device)
        ignore_mask = None if ignore_mask is None else ignore_mask.repeat(3, 1)
        label_ids = torch.full((len(states),), stop_id, device=device)
        selected = target_sets.new_zeros(len(states), stop_id)
        is_active = target_sets.new_ones(len(states))
        scores = torch.zeros(len(states), device=device)
        cache: list[Tensor] = []
        for target_ids in target_sequences.unbind(1):
            logits, cache = self.decode_step(states, mask, label_ids, cache)
            log_probs = label_space.compute_next_log_probs(logits, selected, ignore_mask)
            _, sampling_log_probs, greedy_log_probs = log_probs.detach().chunk(3)
            gumbel_noise = -torch.empty_like(sampling_log_probs).exponential_().clamp_min(1e-20).log()
            sampled_ids = (sampling_log_probs + gumbel_noise).argmax(1)
            label_ids = torch.cat([target_ids, sampled_ids, greedy_log_probs.argmax(1)]).where(is_active, stop_id)
            scores = scores + log_probs.gather(1, label_ids[:, None])[:, 0].where(is_active, 0)
            is_active = label_ids != stop_id
            selected = selected | (label_ids[:, None] == torch.arange(stop_id, device=device))

        target_scores, sampled_scores, _ = scores.chunk(3)
        _, sampled_sets, greedy_sets = selected.chunk(3)
        objective = self.likelihood_weight * target_scores
        if not self.training:
            return objective
        advantage = compute_set_f1(sampled_sets, target_sets) - compute_set_f1(greedy_sets, target_sets)
        return objective + self.reward_weight * advantage * sampled_scores

    def create_step(self, encoder_output: EncoderOutput, targets: Targets | None = None) -> SequenceStep:
        """Return the step function of the beam search. It leaves out the labels that `targets` ignores."""
        device = self.prior_logits.device
        states, mask = self.encode_sequence(encoder_output)
        ignore_mask = None if targets is None else targets.get_ignore_mask(device)

        def compute_step(
            row_indices: Tensor, selected: Tensor, last_label_ids: Tensor, cache: list[Tensor]
        ) -> tuple[Tensor, list[Tensor]]:
            row_indices = to_device(row_indices, device)
            logits, cache = self.decode_step(states[row_indices], mask[row_indices], last_label_ids, cache)
            logits = self.calibrate_step_logits(logits, encoder_output.no_input[row_indices])
            step_ignore_mask = None if ignore_mask is None else ignore_mask[row_indices]
            return self.label_space.compute_next_log_probs(logits, selected, step_ignore_mask), cache

        return compute_step

    def compute_logits(self, encoder_output: EncoderOutput) -> Tensor:
        states, mask = self.encode_sequence(encoder_output)
        start_ids = torch.full((len(mask),), len(self.prior_logits), device=mask.device)
        logits, _ = self.decode_step(states, mask, start_ids, [])
        return _select_prior(encoder_output, logits[:, :-1] - logits[:, -1:], self.prior_logits)

    def compute_set_log_prob(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        sets = targets.sample_sets(get_label_space(self.config), training=False)
        step = self.create_step(encoder_output, targets)
        row_indices = torch.arange(len(sets), device=CPU_DEVICE)
        beams, _ = search_orders(step, row_indices, sets, self.label_space, math.factorial(MAX_EXACT_SET_SIZE))
        return _select_prior(
            encoder_output, beams.scores.logsumexp(1), super().compute_set_log_prob(encoder_output, targets)
        )

    def compute_distribution(self, encoder_output: EncoderOutput) -> SetDistribution:
        step = self.create_step(encoder_output)
        distribution = compute_beam_distribution(
            step, encoder_output.row_count, self.label_space, self.config.beam_size
        )
        if not encoder_output.no_input.any():
            return distribution
        prior = super().compute_distribution(encoder_output)
        set_count = max(distribution.sets.shape[1], prior.sets.shape[1])
        fields = zip(_pad_distribution(distribution, set_count), _pad_distribution(prior, set_count), strict=True)
        return SetDistribution(
            *(_select_prior(encoder_output, values, prior_values) for values, prior_values in fields)
        )


def compute_set_f1(sets: Tensor, target_sets: Tensor) -> Tensor:
    """Return the `[rows]` F1 of `[rows, labels]` booleans. Two empty sets score 1."""
    size_sums = sets.sum(1) + target_sets.sum(1)
    return (2 * (sets & target_sets).sum(1) / size_sums).where(size_sums > 0, 1)


def _select_prior(encoder_output: EncoderOutput, values: Tensor, prior_values: Tensor) -> Tensor:
    """Return `[rows, ...]` values, with `prior_values` in the rows that have no modality."""
    return values.where(~encoder_output.no_input.view(-1, *[1] * (values.dim() - 1)), prior_values)


def _pad_distribution(distribution: SetDistribution, set_count: int) -> SetDistribution:
    padding = set_count - distribution.sets.shape[1]
    return distribution._replace(
        sets=F.pad(distribution.sets, (0, 0, 0, padding)), probabilities=F.pad(distribution.probabilities, (0, padding))
    )

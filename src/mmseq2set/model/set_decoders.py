"""The `set`, `sequence` and `sigmoid` decoders. They share one network: Eq. 8 to 13 of the paper.

A decoder state is a row and the labels that were emitted so far. A row can have any number of states. They are flat,
`[states, hidden_size]`, and sorted by row, and a `SequenceLayout` says which row each belongs to.
"""

import math
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_mms2s import MMS2SConfig
from .head import EncoderOutput, Head, cache_per_batch
from .labels import SetDistribution, Targets, get_label_space
from .layers import (
    CPU_DEVICE,
    AttentionLayout,
    FeedForward,
    SequenceLayout,
    compute_attention,
    compute_sinusoidal_positions,
    to_device,
)
from .set_search import (
    SequenceStep,
    SetStep,
    compute_beam_distribution,
    compute_log_prob_bounds,
    compute_set_log_probs,
    enumerate_distribution,
    search_orders,
    search_sets,
)

MAX_ENUMERATED_LABELS = 6  # up to this many labels, the `set` decoder enumerates every set
MIN_SEARCHED_TOP_K = 5  # every `top_k` up to this runs the same search, and so lists the same probabilities
MIN_SETS_PER_TOP_SET = 8  # with fewer possible sets for each of the top k, pruning saves nothing
MAX_EXACT_SEQUENCE_SIZE = 6  # the `sequence` decoder's log probability sums all 720 orders of a set this large
BOUND_BEAM_SIZE = 64  # and this many orders of a larger set


class ModalityMemory(NamedTuple):
    """What the decoder states attend to in one modality. It is projected once for each batch."""

    modality_index: int
    layout: SequenceLayout
    key_values: list[Tensor]  # for each decoder layer, [elements, 2 * hidden_size]


class AttentionWeights(NamedTuple):
    """The attention of one decoder layer, averaged over its heads."""

    by_modality: Tensor  # [states, modalities], the fraction that each modality receives in Eq. 10
    by_position: list[Tensor]  # for each modality, the [states, positions] weights of Eq. 9


class CrossAttentionInputs:
    """The modalities that one pass of the decoder attends to, laid out for its states.

    Attributes:
        memories: The modalities.
        layouts: The `AttentionLayout` of the states and each of `memories`.
        modality_mask: `[states, len(memories)]`, true where the row of a state has a modality.
        attention_weights: If this is a list, each layer appends its `AttentionWeights`.
    """

    def __init__(
        self,
        memories: list[ModalityMemory],
        state_layout: SequenceLayout,
        attention_weights: list[AttentionWeights] | None = None,
    ) -> None:
        self.memories = memories
        self.layouts = [AttentionLayout(state_layout, memory.layout) for memory in memories]
        row_mask = torch.stack([memory.layout.nonempty_rows for memory in memories], 1)
        self.modality_mask = row_mask.index_select(0, state_layout.row_indices)
        self.attention_weights = attention_weights


class DecoderLayer(nn.Module):
    """The LayerNorm of Eq. 8, then Eq. 9 to 13."""

    def __init__(self, config: MMS2SConfig, modality_count: int, layer_index: int) -> None:
        super().__init__()
        hidden_size = config.hidden_size

        def create_projections(output_size: int, bias: bool = True) -> nn.ModuleList:
            return nn.ModuleList(nn.Linear(hidden_size, output_size, bias) for _ in range(modality_count))

        self.layer_index = layer_index
        self.head_count = config.num_attention_heads
        self.state_norm = nn.LayerNorm(hidden_size)
        self.queries = create_projections(hidden_size)
        self.keys_values = create_projections(2 * hidden_size)
        self.outputs = create_projections(hidden_size)
        self.has_modality_attention = config.fusion != "concatenation"
        if self.has_modality_attention:
            self.modality_qkv = nn.Linear(hidden_size, 3 * hidden_size)
            self.modality_out = nn.Linear(hidden_size, hidden_size)
        self.merge = create_projections(hidden_size, bias=False)  # W_s of Eq. 11, one block for each modality
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(hidden_size)
        self.feed_forward = FeedForward(hidden_size, config.intermediate_size, config.dropout)

    def forward(self, hidden_states: Tensor, inputs: CrossAttentionInputs) -> Tensor:
        hidden_states = self.state_norm(hidden_states)
        outputs = []
        position_weights = []
        for memory, layout in zip(inputs.memories, inputs.layouts, strict=True):  # Eq. 9
            queries = self.queries[memory.modality_index](hidden_states)
            key_values = memory.key_values[self.layer_index]
            attended = layout.compute_attention(queries, key_values, self.head_count)
            outputs.append(self.outputs[memory.modality_index](attended))
            if inputs.attention_weights is not None:
                position_weights.append(layout.compute_weights(queries, key_values, self.head_count))

        modality_states = torch.stack(outputs)  # [modalities, states, hidden_size]
        mask = inputs.modality_mask.T[..., None]
        modality_weights = None
        if self.has_modality_attention:
            modality_states, modality_weights = self.apply_modality_attention(modality_states, mask)
        if inputs.attention_weights is not None:
            received = mask if modality_weights is None else (modality_weights * mask[:, None]).sum(0)
            fractions = (received.float().mean(-1) * mask[..., 0] / mask[..., 0].sum(0).clamp_min(1)).T
            inputs.attention_weights.append(AttentionWeights(fractions, position_weights))

        blocks = zip(inputs.memories, modality_states * mask, strict=True)
        merged, *other_terms = (self.merge[memory.modality_index](states) for memory, states in blocks)  # Eq. 11
        # Eq. 12 and 13. The paper prints C in Eq. 13 where D is meant.
        return self.feed_forward(self.norm(hidden_states + self.dropout(sum(other_terms, merged))))

    def apply_modality_attention(self, modality_states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 10: self-attention across modalities. With so few keys, broadcasting is faster than the fused kernel.

        Args:
            modality_states: `[modalities, states, hidden_size]`.
            mask: `[modalities, states, 1]`, true at the present modalities.

        Returns:
            The new states, and the `[query modalities, key modalities, states, heads]` weights.
        """
        modality_count, state_count, _ = modality_states.shape
        projected = self.modality_qkv(modality_states).reshape(modality_count, state_count, 3 * self.head_count, -1)
        queries, keys, values = projected.chunk(3, 2)
        scores = (queries[:, None] * keys).sum(-1) * int(keys.shape[-1]) ** -0.5
        weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(1)
        attended = (weights[..., None] * values).sum(1)
        return self.modality_out(attended.flatten(2)), weights


class Decoder(Head):
    """The layers and the output projection that the three decoders share.

    The input embedding has one more entry than there are labels, the start token. So has the output, the stop token.
    """

    def __init__(self, config: MMS2SConfig, modality_count: int) -> None:
        super().__init__(config)
        self.label_count = len(config.labels)
        self.embed = nn.Embedding(self.label_count + 1, config.hidden_size)
        self.layers = nn.ModuleList(
            DecoderLayer(config, modality_count, layer_index) for layer_index in range(config.decoder_layers)
        )
        self.out = nn.Linear(config.hidden_size, self.label_count + 1)
        self.prior = nn.Linear(self.label_count, self.label_count + 1)  # for a row with no modality

    @property
    def device(self) -> torch.device:
        return self.out.weight.device

    @cache_per_batch
    def project_memories(self, encoder_output: EncoderOutput) -> list[ModalityMemory]:
        """Return the keys and values of each modality. Without gradients, one that no row has may be left out."""
        memories: list[ModalityMemory] = []
        for modality_index, (states, mask) in enumerate(encoder_output.states.values()):
            layout = SequenceLayout(mask)
            is_last_resort = not memories and modality_index == len(encoder_output.states) - 1
            if layout.is_empty and not torch.is_grad_enabled() and not is_last_resort:
                continue
            flat_states = layout.pack(states)
            key_values = [cast(DecoderLayer, layer).keys_values[modality_index](flat_states) for layer in self.layers]
            memories.append(ModalityMemory(modality_index, layout, key_values))
        return memories

    def compute_states(self, inputs: CrossAttentionInputs, selected: Tensor) -> Tensor:
        """Return `[states, hidden_size]` for the `[states, labels]` selected labels, which are seen as a set."""
        embeddings = self.embed(torch.arange(self.label_count + 1, device=selected.device))
        hidden_states = torch.addmm(embeddings[-1], selected.to(embeddings.dtype), embeddings[:-1])
        for layer in self.layers:
            hidden_states = layer(hidden_states, inputs)
        return hidden_states

    def compute_first_states(self, inputs: CrossAttentionInputs) -> Tensor:
        """Return `[rows, hidden_size]` for one state in each row, with no label selected."""
        return self.compute_states(inputs, self._create_empty_sets(inputs.modality_mask))

    def _create_empty_sets(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(rows.shape[0], self.label_count, dtype=torch.bool)

    @cache_per_batch
    def compute_pooled_output(self, encoder_output: EncoderOutput) -> Tensor:
        """Return the state of each row before any label is selected."""
        layout = SequenceLayout(torch.ones_like(encoder_output.no_input)[:, None])
        return self.compute_first_states(CrossAttentionInputs(self.project_memories(encoder_output), layout))

    def compute_step_logits(self, hidden_states: Tensor, selected: Tensor, no_input: Tensor) -> Tensor:
        """Return `[states, labels + 1]` logits, from `prior` where `[states]` `no_input` is true.

        They keep the precision of the weights under autocast, since rounding would change close decisions.
        """
        dtype = self.out.weight.dtype
        prior_layout = SequenceLayout(no_input[:, None])
        with torch.autocast(hidden_states.device.type, enabled=False):
            logits = self.out(hidden_states.to(dtype))
            if prior_layout.is_empty and not torch.is_grad_enabled():  # training needs every weight in the graph
                return logits
            prior_logits = self.prior(prior_layout.pack(selected[:, None]).to(dtype))
        return prior_layout.unpack(prior_logits)[:, 0].where(no_input[:, None], logits)

    def compute_first_logits(self, encoder_output: EncoderOutput) -> Tensor:
        """Return the `[rows, labels + 1]` logits of the first step."""
        no_input = encoder_output.no_input
        hidden_states = self.compute_pooled_output(encoder_output)
        return self.compute_step_logits(hidden_states, self._create_empty_sets(no_input), no_input)

    def compute_prior_objective(self, targets: Targets) -> Tensor:
        """Return `compute_objective` for rows with no modality, without running the layers."""
        raise NotImplementedError

    @torch.no_grad()
    def compute_attention_weights(
        self, encoder_output: EncoderOutput, selected: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Compute the attention of decoder states, averaged over heads and layers.

        Args:
            encoder_output: The output of the fusion.
            selected: `[rows, n, labels]`, the labels that were already emitted in each of n states of a row. The
                default is one state with no label.

        Returns:
            The `[rows, n, modalities]` fractions of Eq. 10, which are equal without modality attention, and for each
            modality the `[rows, n, positions]` weights of Eq. 9.
        """
        if selected is None:
            selected = self._create_empty_sets(encoder_output.no_input)[:, None]
        row_count, state_count, _ = selected.shape
        memories = self.project_memories(encoder_output)
        layers: list[AttentionWeights] = []
        state_indices = self._record_attention(memories, selected, layers)

        def average_layers(weights: list[Tensor]) -> Tensor:
            return torch.stack(weights).float().mean(0)[state_indices].view(row_count, state_count, -1)

        masks = [mask for _, mask in encoder_output.states.values()]
        by_position = [torch.zeros(row_count, state_count, mask.shape[1], device=self.device) for mask in masks]
        by_modality = torch.zeros(row_count, state_count, len(masks), device=self.device)
        fractions = average_layers([layer.by_modality for layer in layers])
        for memory_index, memory in enumerate(memories):
            by_modality[..., memory.modality_index] = fractions[..., memory_index]
            by_position[memory.modality_index] = average_layers([layer.by_position[memory_index] for layer in layers])
        return by_modality, by_position

    def _record_attention(
        self, memories: list[ModalityMemory], selected: Tensor, attention_weights: list[AttentionWeights]
    ) -> Tensor | slice:
        """Run the `[rows, n, labels]` states, and return their indices in what `attention_weights` receives."""
        layout = SequenceLayout(selected.new_ones(selected.shape[:2]))
        self.compute_states(CrossAttentionInputs(memories, layout, attention_weights), layout.pack(selected))
        return slice(None)


class SigmoidDecoder(Decoder):
    """The paper's "w/o L": one step, after which labels and groups are independent."""

    def compute_logits(self, encoder_output: EncoderOutput) -> Tensor:
        return self.compute_first_logits(encoder_output)[:, :-1]

    def compute_prior_objective(self, targets: Targets) -> Tensor:
        logits = self.prior(self.prior.weight.new_zeros(1, self.label_count))[:, :-1]
        return self.label_space.compute_log_likelihood(logits.expand(len(targets.soft_labels), -1), targets)

    def _record_attention(
        self, memories: list[ModalityMemory], selected: Tensor, attention_weights: list[AttentionWeights]
    ) -> Tensor | slice:
        return super()._record_attention(memories, torch.zeros_like(selected), attention_weights)


class StepwiseDecoder(Decoder):
    """The base of the `set` and `sequence` decoders, which emit one label at a time until the stop token.

    An ignored label is left out of the softmax of each step. That marginalizes it exactly if it affects no other label.

    With `config.marginal_head`, a linear layer on the first state is trained too, and gives the marginals without a
    search.
    """

    prior_logits: Tensor

    def __init__(self, config: MMS2SConfig, modality_count: int) -> None:
        super().__init__(config, modality_count)
        if config.marginal_head:
            self.marginal = nn.Linear(config.hidden_size, self.label_count)
            self.register_buffer("prior_logits", torch.zeros(self.label_count))

    @property
    def has_direct_marginals(self) -> bool:
        return self.config.marginal_head

    def compute_logits(self, encoder_output: EncoderOutput) -> Tensor:
        if not self.config.marginal_head:
            # If later steps rank the labels as the first does, these are the odds that a label precedes the stop token.
            first_logits = self.compute_first_logits(encoder_output)
            return first_logits[:, :-1] - first_logits[:, -1:]
        hidden_states = self.compute_pooled_output(encoder_output)
        with torch.autocast(hidden_states.device.type, enabled=False):
            logits = self.marginal(hidden_states.to(self.marginal.weight.dtype))
        return logits.where(~encoder_output.no_input[:, None], self.prior_logits)

    def compute_objective(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        objective = self.compute_stepwise_objective(encoder_output, targets)
        if self.config.marginal_head:
            objective = objective + super().compute_objective(encoder_output, targets)
        return objective

    def compute_stepwise_objective(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        """Return `compute_objective` without the term of the marginal head."""
        raise NotImplementedError

    def compute_prior_objective(self, targets: Targets) -> Tensor:
        ignore_mask = targets.get_ignore_mask(self.device)

        def compute_prior_step(row_indices: Tensor, selected: Tensor) -> Tensor:
            selected = to_device(selected, self.device)
            step_ignore_mask = None if ignore_mask is None else ignore_mask[to_device(row_indices, self.device)]
            logits = self.prior(selected.to(self.prior.weight.dtype))
            return self.label_space.compute_next_log_probs(logits, selected, step_ignore_mask)

        sets = targets.sample_sets(get_label_space(self.config), training=True)
        priorities = torch.rand(sets.shape, device=CPU_DEVICE)
        return compute_set_log_probs(compute_prior_step, sets, self.config.exact_labels, priorities)

    def compute_step_log_probs(
        self,
        encoder_output: EncoderOutput,
        layout: SequenceLayout,
        hidden_states: Tensor,
        selected: Tensor,
        ignore_mask: Tensor | None,
    ) -> Tensor:
        """Return `[states, labels + 1]` log probabilities of the next token. `ignore_mask` is `[rows, labels]`."""
        if layout.lengths.all():
            # In the first pass that covers every row, each row starts with its empty set. That saves another pass.
            first_indices = layout.lengths.cumsum() - layout.lengths
            encoder_output.get_cached(
                self,
                "compute_pooled_output",
                lambda: hidden_states.index_select(0, to_device(first_indices, self.device)),
            )
        no_input = encoder_output.no_input.index_select(0, layout.row_indices)
        logits = self.calibrate_step_logits(self.compute_step_logits(hidden_states, selected, no_input), no_input)
        step_ignore_mask = None if ignore_mask is None else ignore_mask.index_select(0, layout.row_indices)
        return self.label_space.compute_next_log_probs(logits, selected, step_ignore_mask)

    def replace_marginals(self, encoder_output: EncoderOutput, distribution: SetDistribution) -> SetDistribution:
        """Return `distribution` with the marginals of the marginal head, if there is one."""
        if not self.config.marginal_head:
            return distribution
        return distribution._replace(marginals=self.compute_marginals(encoder_output))


class SetDecoder(StepwiseDecoder):
    """The default decoder. Its step sees the emitted labels as a set, so the sum over their orders is exact."""

    @property
    def exact_labels(self) -> float:
        return self.config.exact_labels

    def create_step(self, encoder_output: EncoderOutput, targets: Targets | None = None) -> SetStep:
        """Return the step function for a batch. It leaves out the labels that `targets` ignores."""
        memories = self.project_memories(encoder_output)
        ignore_mask = None if targets is None else targets.get_ignore_mask(self.device)

        def compute_step(row_indices: Tensor, selected: Tensor) -> Tensor:
            selected = to_device(selected, self.device)
            layout = SequenceLayout.from_row_indices(row_indices, encoder_output.row_count, self.device)
            hidden_states = self.compute_states(CrossAttentionInputs(memories, layout), selected)
            return self.compute_step_log_probs(encoder_output, layout, hidden_states, selected, ignore_mask)

        return compute_step

    def compute_stepwise_objective(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        host_space = get_label_space(self.config)
        sets = targets.sample_sets(host_space, self.training)
        priorities = torch.rand(sets.shape, device=CPU_DEVICE) if self.training else host_space.hash_keys
        step = self.create_step(encoder_output, targets)
        return compute_set_log_probs(step, sets, self.config.exact_labels, priorities)

    def compute_set_log_prob(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        config = self.config
        host_space = get_label_space(config)
        sets = targets.sample_sets(host_space, training=False)
        step = self.create_step(encoder_output, targets)
        is_large = sets.sum(1) > config.exact_labels
        log_probs = compute_set_log_probs(step, sets & ~is_large[:, None], config.exact_labels, host_space.hash_keys)
        if not is_large.any():
            return log_probs
        row_indices = is_large.nonzero()[:, 0]
        large_sets = to_device(sets[row_indices], self.device)
        bounds = compute_log_prob_bounds(step, row_indices, large_sets, self.label_space, config.search_width)
        return log_probs.index_copy(0, to_device(row_indices, self.device), bounds)

    def compute_distribution(self, encoder_output: EncoderOutput) -> SetDistribution:
        label_count = self.label_count
        if label_count > MAX_ENUMERATED_LABELS or 2**label_count > self.config.search_width:
            return self._search_sets(encoder_output)
        distribution = enumerate_distribution(self.create_step(encoder_output), encoder_output.row_count, label_count)
        return self.replace_marginals(encoder_output, distribution)

    def find_top_sets(self, encoder_output: EncoderOutput, top_k: int) -> SetDistribution:
        top_k = max(top_k, MIN_SEARCHED_TOP_K)
        if not self.config.marginal_head or 2**self.label_count <= MIN_SETS_PER_TOP_SET * top_k:
            return self.compute_distribution(encoder_output)
        return self._search_sets(encoder_output, top_k)

    def _search_sets(self, encoder_output: EncoderOutput, top_k: int | None = None) -> SetDistribution:
        config = self.config
        step = self.create_step(encoder_output)
        distribution = search_sets(
            step, encoder_output.row_count, self.label_space, config.search_width, config.search_floor, top_k
        )
        return self.replace_marginals(encoder_output, distribution)


class LabelAttention(nn.Module):
    """Eq. 8 without its LayerNorm: x + SelfAttention(x), causal over the emitted labels."""

    def __init__(self, config: MMS2SConfig) -> None:
        super().__init__()
        self.hidden_size = config.hidden_size
        self.head_count = config.num_attention_heads
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, hidden_states: Tensor, layout: SequenceLayout, past_key_values: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Attend within whole sequences, or extend each cached sequence by one step.

        Args:
            hidden_states: `[states, hidden_size]`.
            layout: The states as `[sequences, steps]`.
            past_key_values: `[sequences, earlier steps, 2 * hidden_size]`, if there is one new step.

        Returns:
            The new states, and the keys and values of all steps.
        """
        projected = layout.unpack(self.qkv(hidden_states))
        queries, key_values = projected.split([self.hidden_size, 2 * self.hidden_size], -1)
        if past_key_values is not None:
            key_values = torch.cat([past_key_values, key_values], 1)
        attended = compute_attention(queries, key_values, self.head_count, is_causal=past_key_values is None)
        return hidden_states + self.dropout(self.out(layout.pack(attended))), key_values


class SequenceDecoder(StepwiseDecoder):
    """The paper's decoder. Its step sees the order of the emitted labels, so it sums the orders of a beam search."""

    def __init__(self, config: MMS2SConfig, modality_count: int) -> None:
        super().__init__(config, modality_count)
        self.over_labels = nn.ModuleList(LabelAttention(config) for _ in self.layers)

    @property
    def exact_labels(self) -> float:
        return MAX_EXACT_SEQUENCE_SIZE

    def run_layers(
        self, inputs: CrossAttentionInputs, input_ids: Tensor, layout: SequenceLayout, cache: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Run `[sequences, steps]` tokens, which follow the steps in `cache`. Return their states and the new cache."""
        past_length = cache[0].shape[1] if cache else 0
        embeddings = self.embed(input_ids)
        positions = compute_sinusoidal_positions(past_length + input_ids.shape[1], self.config.hidden_size, self.device)
        hidden_states = layout.pack(embeddings + positions[past_length:].to(embeddings.dtype))
        new_cache = []
        for layer_index, (label_attention, layer) in enumerate(zip(self.over_labels, self.layers, strict=True)):
            hidden_states, key_values = label_attention(hidden_states, layout, cache[layer_index] if cache else None)
            hidden_states = layer(hidden_states, inputs)
            new_cache.append(key_values)
        return hidden_states, new_cache

    def compute_first_states(self, inputs: CrossAttentionInputs) -> Tensor:
        mask = torch.ones_like(inputs.modality_mask[:, :1])
        return self.run_layers(inputs, mask.long() * self.label_count, SequenceLayout(mask), [])[0]

    def create_step(self, encoder_output: EncoderOutput, targets: Targets | None = None) -> SequenceStep:
        """Return the step function for a batch. It leaves out the labels that `targets` ignores."""
        memories = self.project_memories(encoder_output)
        ignore_mask = None if targets is None else targets.get_ignore_mask(self.device)

        def compute_step(
            row_indices: Tensor, selected: Tensor, last_label_ids: Tensor, cache: list[Tensor]
        ) -> tuple[Tensor, list[Tensor]]:
            layout = SequenceLayout.from_row_indices(row_indices, encoder_output.row_count, self.device)
            step_layout = SequenceLayout(row_indices.new_ones(len(row_indices), 1, dtype=torch.bool), self.device)
            inputs = CrossAttentionInputs(memories, layout)
            hidden_states, cache = self.run_layers(inputs, last_label_ids[:, None], step_layout, cache)
            return self.compute_step_log_probs(encoder_output, layout, hidden_states, selected, ignore_mask), cache

        return compute_step

    def _run_sequences(
        self,
        memories: list[ModalityMemory],
        row_indices: Tensor,
        sequences: Tensor,
        set_sizes: Tensor,
        attention_weights: list[AttentionWeights] | None = None,
    ) -> tuple[Tensor, SequenceLayout, SequenceLayout]:
        """Run every prefix of `[n, steps]` sequences in one pass. `row_indices` and `set_sizes` are on the host.

        Returns:
            The states, their layout by row, and their layout by sequence.
        """
        step_mask = torch.arange(sequences.shape[1], device=CPU_DEVICE) <= set_sizes[:, None]
        step_layout = SequenceLayout(step_mask, self.device)
        row_count = len(memories[0].layout.mask)
        layout = SequenceLayout.from_row_indices(row_indices.repeat_interleave(set_sizes + 1), row_count, self.device)
        input_ids = F.pad(sequences, (1, -1), value=self.label_count)
        inputs = CrossAttentionInputs(memories, layout, attention_weights)
        return self.run_layers(inputs, input_ids, step_layout, [])[0], layout, step_layout

    def score_sequences(
        self,
        encoder_output: EncoderOutput,
        row_indices: Tensor,
        sequences: Tensor,
        set_sizes: Tensor,
        ignore_mask: Tensor | None = None,
    ) -> Tensor:
        """Compute the log probabilities of sequences by teacher forcing, in one pass.

        Args:
            encoder_output: The output of the fusion.
            row_indices: The sorted `[n]` rows of the sequences, on the host.
            sequences: `[n, steps]` label ids, each followed by at least one stop token.
            set_sizes: The `[n]` numbers of labels in the sequences, on the host.
            ignore_mask: `[rows, labels]`, true at the labels to leave out.

        Returns:
            `[n]` log probabilities.
        """
        memories = self.project_memories(encoder_output)
        hidden_states, layout, step_layout = self._run_sequences(memories, row_indices, sequences, set_sizes)
        step_count = sequences.shape[1]
        step_indices = torch.arange(step_count, device=self.device).expand_as(sequences)
        emission_steps = sequences.new_full((len(sequences), self.label_count + 1), step_count)
        emission_steps = emission_steps.scatter(1, sequences, step_indices)[:, :-1]
        selected = emission_steps.index_select(0, step_layout.row_indices) < step_layout.pack(step_indices)[:, None]
        log_probs = self.compute_step_log_probs(encoder_output, layout, hidden_states, selected, ignore_mask)
        return step_layout.unpack(log_probs.gather(1, step_layout.pack(sequences)[:, None])[:, 0]).sum(1)

    def _sum_best_orders(
        self, encoder_output: EncoderOutput, targets: Targets, sets: Tensor, beam_sizes: Tensor | int
    ) -> Tensor:
        """Return the `[rows]` log of the summed probability of the best `beam_sizes` orders of each of `sets`."""
        row_indices = torch.arange(len(sets), device=CPU_DEVICE)
        step = self.create_step(encoder_output, targets)
        search = partial(search_orders, step, row_indices, sets, self.label_space, beam_sizes)
        if not torch.is_grad_enabled():
            return search()[0].scores.logsumexp(1)
        with torch.no_grad():
            beams, beam_mask = search(compute_scores=False)
        torch.clear_autocast_cache()  # the weights that were cast during the search have no gradient
        beam_layout = SequenceLayout(beam_mask, self.device)
        beam_rows = beam_mask.nonzero()[:, 0]
        scores = self.score_sequences(
            encoder_output,
            beam_rows,
            beam_layout.pack(beams.sequences),
            sets.sum(1)[beam_rows],
            targets.get_ignore_mask(self.device),
        )
        return beam_layout.unpack(scores).where(to_device(beam_mask, self.device), -torch.inf).logsumexp(1)

    def compute_stepwise_objective(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        """Algorithm 1."""
        sets = targets.sample_sets(get_label_space(self.config), self.training)
        return self._sum_best_orders(encoder_output, targets, sets, self.config.beam_size)

    def compute_set_log_prob(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        sets = targets.sample_sets(get_label_space(self.config), training=False)
        is_exact = sets.sum(1) <= MAX_EXACT_SEQUENCE_SIZE
        beam_sizes = torch.from_numpy(np.where(is_exact, math.factorial(MAX_EXACT_SEQUENCE_SIZE), BOUND_BEAM_SIZE))
        return self._sum_best_orders(encoder_output, targets, sets, beam_sizes.clamp_min(self.config.beam_size))

    def compute_distribution(self, encoder_output: EncoderOutput) -> SetDistribution:
        step = self.create_step(encoder_output)
        distribution = compute_beam_distribution(
            step, encoder_output.row_count, self.label_space, self.config.beam_size
        )
        return self.replace_marginals(encoder_output, distribution)

    def _record_attention(
        self, memories: list[ModalityMemory], selected: Tensor, attention_weights: list[AttentionWeights]
    ) -> Tensor | slice:
        """The selected labels are emitted in the order of their ids."""
        row_count, state_count, stop_id = selected.shape
        sets = selected.flatten(0, 1).cpu()
        set_sizes = sets.sum(1)
        label_ids = torch.arange(stop_id, device=CPU_DEVICE).where(sets, stop_id).sort(1).values
        sequences = F.pad(label_ids[:, : int(set_sizes.max())], (0, 1), value=stop_id)
        row_indices = torch.arange(row_count, device=CPU_DEVICE).repeat_interleave(state_count)
        self._run_sequences(memories, row_indices, to_device(sequences, self.device), set_sizes, attention_weights)
        return to_device((set_sizes + 1).cumsum(0) - 1, self.device)

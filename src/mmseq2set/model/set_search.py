"""Sums and searches over label sets. They know a decoder only through its step function.

A stepwise decoder emits one label at a time and then a stop token, whose id is `label_count`. The probability of a set
is the sum over its orders (Eq. 1). If a step sees the emitted labels as a set, that sum is a recursion over subsets:

    reach({}) = 1,    reach(S) = sum over l in S of reach(S - l) p(l | S - l),    P(S) = reach(S) p(stop | S)

So P({x, y}) = [p(x | {}) p(y | {x}) + p(y | {}) p(x | {y})] p(stop | {x, y}): four decoder states, in one pass. If a
step sees the order, beam search finds the most probable orders instead.

Every function handles all rows at once. Those that score given sets take them on the host and plan the decoder states
there, so training never waits for the device. Those that search for sets wait a few times for each set size.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .labels import LabelSpace, SetDistribution, hash_to_uniform
from .layers import CPU_DEVICE, SequenceLayout, to_device

# Takes the sorted `[states]` row indices on the host, and the `[states, labels]` selected labels. Returns
# `[states, labels + 1]` log probabilities of the next label or the stop token.
SetStep = Callable[[Tensor, Tensor], Tensor]
# Also takes the `[states]` last label ids and the cache that the previous step returned: a list of `[states, ...]`
# tensors, which is empty at the first step. Also returns the new cache.
SequenceStep = Callable[[Tensor, Tensor, Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]

BLOCK_SIZE = 3  # labels in each block of a set that is too large for the exact sum
MAX_EXACT_SET_SIZE = 6  # up to this size, the search reports only the exact part of a set's probability
EDGES_PER_SET = 8  # edges into the next level that the search merges, for each set that it may keep
TOP_K_FLOOR_FRACTION = 0.25  # a top-k search samples the states below this fraction of the k-th best probability


def gather_sets(sets: Tensor, indices: Tensor) -> Tensor:
    """Select `[rows, n]` indices from `[rows, set_count, labels]` sets."""
    return sets.gather(1, indices[..., None].expand(-1, -1, sets.shape[2]))


# The exact sum over subsets. A subset of k labels is a k-bit integer.


def compute_set_log_probs(step: SetStep, sets: Tensor, max_exact_size: int, priorities: Tensor) -> Tensor:
    """Compute log P(set) for each row, in one call of `step`.

    A set above `max_exact_size` has too many subsets. Its labels are sorted by `priorities` and split into blocks. The
    orders that keep the blocks in sequence are summed exactly and divided by their fraction of all orders. With random
    `priorities` that is an unbiased estimate of P, so its logarithm is a lower bound in expectation.

    Args:
        step: The decoder step.
        sets: `[rows, labels]` booleans on the host.
        max_exact_size: The largest set whose probability is exact.
        priorities: Non-negative `[rows, labels]` or `[labels]` values on the host.

    Returns:
        `[rows]` log probabilities.
    """
    set_sizes = sets.sum(1)
    full_block_sizes = torch.where(set_sizes <= max_exact_size, set_sizes.clamp_min(1), BLOCK_SIZE)
    block_counts = ((set_sizes + full_block_sizes - 1) // full_block_sizes).clamp_min(1)
    # These have one element for each block.
    row_indices = torch.repeat_interleave(block_counts)
    first_block_indices = (block_counts.cumsum(0) - block_counts)[row_indices]
    starts = (torch.arange(len(row_indices), device=CPU_DEVICE) - first_block_indices) * full_block_sizes[row_indices]
    block_sizes = torch.minimum(full_block_sizes[row_indices], set_sizes[row_indices] - starts)
    is_last_block = starts + block_sizes == set_sizes[row_indices]

    sorted_label_ids = torch.where(sets, priorities, -1).argsort(dim=1, descending=True, stable=True)
    ranks = starts[:, None] + torch.arange(int(block_sizes.max()), device=CPU_DEVICE)
    block_label_ids = sorted_label_ids[row_indices[:, None], ranks.clamp_max(sets.shape[1] - 1)]
    earlier_labels = sorted_label_ids.argsort(1)[row_indices] < starts[:, None]
    edge_log_probs = _compute_block_edges(step, row_indices, earlier_labels, block_label_ids, block_sizes)

    device = edge_log_probs.device
    full_subsets = to_device(2 ** block_sizes[:, None] - 1, device)
    log_reach = _compute_log_reach(edge_log_probs).gather(1, full_subsets)[:, 0]
    log_stop = edge_log_probs[..., -1].gather(1, full_subsets)[:, 0].where(to_device(is_last_block, device), 0)
    log_order_ratios = (set_sizes + 1.0).lgamma().index_add(0, row_indices, -(block_sizes + 1.0).lgamma())
    return to_device(log_order_ratios, device).index_add(0, to_device(row_indices, device), log_reach + log_stop)


def enumerate_distribution(step: SetStep, row_count: int, label_count: int) -> SetDistribution:
    """Compute the whole distribution of each row, in one call of `step` on all `2 ** label_count` sets."""
    row_indices = torch.arange(row_count, device=CPU_DEVICE).repeat_interleave(2**label_count)
    all_sets = _get_subset_tables(label_count, CPU_DEVICE).bits
    edge_log_probs = step(row_indices, all_sets.repeat(row_count, 1)).view(row_count, 2**label_count, label_count + 1)
    log_probs = _compute_log_reach(edge_log_probs) + edge_log_probs[..., -1]
    probabilities, order = log_probs.exp().sort(dim=1, descending=True, stable=True)
    sets = _get_subset_tables(label_count, order.device).bits[order]
    marginals = (probabilities[..., None] * sets).sum(1).clamp_max(1)
    return SetDistribution(sets, probabilities, marginals, probabilities.sum(1).clamp_max(1))


def _compute_block_edges(
    step: SetStep, row_indices: Tensor, earlier_labels: Tensor, block_label_ids: Tensor, block_sizes: Tensor
) -> Tensor:
    """Return `[blocks, 2 ** k, k + 1]`: for each subset of a block, the log probability of each label and of stop.

    `block_label_ids` is `[blocks, k]`, of which the first `block_sizes` count. `earlier_labels` is `[blocks, labels]`.
    """
    max_block_size = block_label_ids.shape[1]
    stop_id = earlier_labels.shape[1]
    subset_count = 2**max_block_size
    subset_mask = torch.arange(subset_count, device=CPU_DEVICE) < 2 ** block_sizes[:, None]
    block_indices, subsets = subset_mask.nonzero(as_tuple=True)
    bits = _get_subset_tables(max_block_size, CPU_DEVICE).bits[subsets]
    subset_label_ids = block_label_ids[block_indices].where(bits, stop_id)
    selected = F.pad(earlier_labels[block_indices], (0, 1)).scatter(1, subset_label_ids, True)[:, :stop_id]
    log_probs = step(row_indices[block_indices], selected)

    next_label_ids = F.pad(block_label_ids, (0, 1), value=stop_id)[block_indices]
    # The padding of a block can repeat a selected label, whose -inf would make the gradient of logsumexp NaN.
    is_padding = F.pad(torch.arange(max_block_size, device=CPU_DEVICE) >= block_sizes[:, None], (0, 1))[block_indices]
    edge_log_probs = log_probs.gather(1, to_device(next_label_ids, log_probs.device))
    edge_log_probs = edge_log_probs.masked_fill(to_device(is_padding, log_probs.device), 0)
    return SequenceLayout(subset_mask, log_probs.device).unpack(edge_log_probs)


def _compute_log_reach(edge_log_probs: Tensor) -> Tensor:
    """Return `[n, 2 ** k]` log reach(S), from `[n, 2 ** k, k + 1]` log probabilities of each next label and of stop."""
    tables = _get_subset_tables(edge_log_probs.shape[2] - 1, edge_log_probs.device)
    flat_log_probs = edge_log_probs.flatten(1)
    levels = [flat_log_probs.new_zeros(len(flat_log_probs), 1)]
    for parent_indices, edge_indices in tables.levels:
        levels.append((levels[-1][:, parent_indices] + flat_log_probs[:, edge_indices]).logsumexp(-1))
    return torch.cat(levels, 1)[:, tables.size_ranks]


class _SubsetTables(NamedTuple):
    bits: Tensor  # [2 ** k, k] booleans
    levels: list[tuple[Tensor, Tensor]]  # for each size from 1, its [subsets, size] parents and the edges from them
    size_ranks: Tensor  # [2 ** k], the index of each subset when they are sorted by size


@lru_cache
@torch.inference_mode(False)  # the cached tensors are also used in training
def _get_subset_tables(label_count: int, device: torch.device) -> _SubsetTables:
    subsets = torch.arange(2**label_count, device=CPU_DEVICE)
    bits = (subsets[:, None] >> torch.arange(label_count, device=CPU_DEVICE) & 1).bool()
    subsets_by_size = [subsets[bits.sum(1) == size] for size in range(label_count + 1)]
    levels = []
    for size in range(1, label_count + 1):
        members = bits[subsets_by_size[size]].nonzero()[:, 1].view(-1, size)
        parents = subsets_by_size[size][:, None] - 2**members
        parent_indices = torch.searchsorted(subsets_by_size[size - 1], parents)
        levels.append((to_device(parent_indices, device), to_device(parents * (label_count + 1) + members, device)))
    return _SubsetTables(to_device(bits, device), levels, to_device(torch.cat(subsets_by_size).argsort(), device))


# The pruned search over subsets. Level n holds sets of n labels. An edge adds one label to one set of a level, and its
# index is `set_index * label_count + label_id`.


def search_sets(
    step: SetStep, row_count: int, label_space: LabelSpace, width: int, floor: float, top_k: int | None = None
) -> SetDistribution:
    """Search the distribution of each row level by level, where it is too large to enumerate.

    Sets with a high reach are always kept. The others are sampled and carry the mass of those that are dropped
    (priority sampling), so improbable branches still count towards the marginals. The sampling noise is a hash of the
    set, so the result of a row does not depend on its batch.

    Args:
        step: The decoder step.
        row_count: The number of rows.
        label_space: The label space, on the device of the decoder.
        width: The maximum number of sets in a level, and in the result.
        floor: Sets with a lower reach are only sampled.
        top_k: If given, branches that hardly affect the `top_k` most probable sets are sampled or dropped too. The
            marginals are then not valid.
    """
    label_count = label_space.label_count
    row_indices = torch.arange(row_count, device=CPU_DEVICE)
    selected, hashes, reach = _create_first_level(row_count, label_space)
    exact_reach = reach  # the part of `reach` that arrived without sampling
    floors = torch.full_like(reach, floor)
    label_noise = hash_to_uniform(label_space.hash_keys * 3)
    best_sets = selected[:, :0]
    best_probabilities = reach[:, :0]
    label_inflow = reach.new_zeros(row_count, label_count)
    label_mass = reach.new_zeros(row_count, label_count)
    total_mass = reach.new_zeros(row_count)
    coverage = reach.new_zeros(row_count)
    for set_size in range(label_count + 1):
        next_probabilities = _compute_next_probabilities(step, row_indices, selected, reach)
        label_probabilities = next_probabilities[..., :-1]
        flow = reach[..., None] * label_probabilities
        set_mass = reach * next_probabilities[..., -1]
        exact_set_mass = exact_reach * next_probabilities[..., -1]
        label_inflow += flow.sum(1)
        label_mass += (set_mass[..., None] * selected).sum(1)
        total_mass += set_mass.sum(1)
        coverage += exact_set_mass.sum(1)
        # A sampled set carries the mass of others, but a large set has too many orders for its exact part to be useful.
        candidates = torch.cat([best_probabilities, exact_set_mass if set_size <= MAX_EXACT_SET_SIZE else set_mass], 1)
        best_probabilities, best_indices = candidates.topk(min(width, candidates.shape[1]))
        best_sets = gather_sets(torch.cat([best_sets, selected], 1), best_indices)

        flow = flow.flatten(1)
        if top_k is not None and top_k <= best_probabilities.shape[1]:
            kth_probabilities = best_probabilities[:, top_k - 1, None]
            flow = flow * (flow.sum(1, keepdim=True) > kth_probabilities)  # or else no larger set can enter the top k
            floors = (kth_probabilities * TOP_K_FLOOR_FRACTION).clamp_min(floor)
        edge_noise = (hash_to_uniform(hashes)[..., None] + label_noise).frac_().flatten(1)
        edge_flow, edges = _sample_by_priority(flow, edge_noise, width * EDGES_PER_SET, floors / EDGES_PER_SET)
        if not edges.shape[1]:
            break
        exact_flow = (exact_reach[..., None] * label_probabilities).flatten(1).gather(1, edges) * (edge_flow > 0)
        edges, hashes, (reach, exact_reach) = _merge_edges(edges, hashes, label_space, edge_flow, exact_flow)
        reach, indices = _sample_by_priority(reach, hash_to_uniform(hashes + 1), width, floors)
        if not indices.shape[1]:
            break
        hashes = hashes.gather(1, indices)
        exact_reach = exact_reach.gather(1, indices)
        selected = _extend_sets(selected, edges.gather(1, indices))

    marginals = _estimate_marginals(label_inflow, label_mass / total_mass[:, None], label_space)
    return SetDistribution(best_sets, best_probabilities, marginals, coverage.clamp_max(1))


def compute_log_prob_bounds(
    step: SetStep, row_indices: Tensor, sets: Tensor, label_space: LabelSpace, width: int
) -> Tensor:
    """Return `[n]` lower bounds on log P(set), from the `width` subsets of each size with the highest reach.

    Args:
        step: The decoder step.
        row_indices: The sorted `[n]` rows of the sets, on the host.
        sets: `[n, labels]` booleans on the device of the decoder.
        label_space: The label space, on the same device.
        width: The maximum number of subsets in a level.
    """
    set_sizes = sets.sum(1)
    selected, hashes, reach = _create_first_level(len(sets), label_space)
    log_scale = reach.new_zeros(len(sets))
    log_probs = reach.new_full((len(sets),), -torch.inf)
    for set_size in range(label_space.label_count + 1):
        flow = reach[..., None] * _compute_next_probabilities(step, row_indices, selected, reach)
        is_complete = set_sizes == set_size
        log_probs = log_probs.where(~is_complete, log_scale + flow[..., -1].sum(1).where(is_complete, 1).log())
        flow = (flow[..., :-1] * sets[:, None]).flatten(1)
        edge_count = int(flow.count_nonzero(1).max())
        if not edge_count:
            break
        edge_flow, edges = flow.topk(edge_count)
        edges, hashes, (reach,) = _merge_edges(edges, hashes, label_space, edge_flow)
        reach, indices = reach.topk(min(width, edge_count))
        hashes = hashes.gather(1, indices)
        selected = _extend_sets(selected, edges.gather(1, indices))
        scale = reach[:, :1].clamp_min(1e-30)  # without rescaling, twenty steps would underflow
        reach = reach / scale
        log_scale = log_scale + scale[:, 0].log()
    return log_probs


def _create_first_level(row_count: int, label_space: LabelSpace) -> tuple[Tensor, Tensor, Tensor]:
    """Return the empty set of each row, with its hash and its reach."""
    hashes = label_space.hash_keys.new_zeros(row_count, 1)
    selected = hashes.new_zeros(row_count, 1, label_space.label_count, dtype=torch.bool)
    return selected, hashes, torch.ones_like(hashes, dtype=torch.float32)


def _compute_next_probabilities(step: SetStep, row_indices: Tensor, selected: Tensor, reach: Tensor) -> Tensor:
    """Return `[rows, sets, labels + 1]` probabilities. `step` runs only on the sets whose reach is not 0."""
    is_active = (reach != 0).cpu()
    layout = SequenceLayout(is_active, reach.device)
    return layout.unpack(step(row_indices.repeat_interleave(is_active.sum(1)), layout.pack(selected)).exp())


def _sample_by_priority(weights: Tensor, noise: Tensor, width: int, floors: Tensor) -> tuple[Tensor, Tensor]:
    """Keep at most `width` of each row's `[rows, n]` weights, and add the dropped weight to the sampled ones.

    A weight is kept if its priority, `weight / (1 - noise)`, is among the best `width` and above `[rows, 1]` `floors`.

    Returns:
        The new weights, padded with zeros, and their indices in `weights`.
    """
    priorities = weights / (1 - noise)
    count = int((priorities > floors).sum(1).max())
    top_priorities, indices = priorities.topk(min(count, width + 1))
    thresholds = top_priorities[:, width:].maximum(floors) if count > width else floors
    indices = indices[:, :width]
    top_weights = weights.gather(1, indices)
    kept_weights = top_weights * (top_priorities[:, :width] > thresholds)
    dropped_weight = weights.scatter(1, indices, top_weights - kept_weights).sum(1, keepdim=True)
    deficits = ((thresholds - kept_weights).clamp_min(0) + 1e-6 * kept_weights) * (kept_weights > 0)
    return kept_weights + dropped_weight * deficits / deficits.sum(1, keepdim=True).clamp_min(1e-30), indices


def merge_duplicates(hashes: Tensor, *weights: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Sum the `[rows, n]` weights that have equal `hashes`.

    Returns:
        The order that sorts `hashes`, and each of `weights` in that order. The first of equal hashes has their sum,
        and the others have 0.
    """
    sorted_hashes, order = hashes.sort(dim=1)
    is_first = sorted_hashes != F.pad(sorted_hashes, (1, -1))
    first_indices = (torch.arange(hashes.shape[1], device=hashes.device) * is_first).cummax(1).values
    return order, [
        torch.zeros_like(weight).scatter_add(1, first_indices, weight.gather(1, order)) for weight in weights
    ]


def _merge_edges(
    edges: Tensor, parent_hashes: Tensor, label_space: LabelSpace, *flows: Tensor
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Sum the flows of the edges that lead to the same set. Return the edges, the hashes of their sets and the sums."""
    label_count = label_space.label_count
    hashes = parent_hashes.gather(1, edges // label_count) + label_space.hash_keys[edges % label_count]
    order, merged_flows = merge_duplicates(hashes, *flows)
    return edges.gather(1, order), hashes.gather(1, order), merged_flows


def _extend_sets(sets: Tensor, edges: Tensor) -> Tensor:
    """Return the sets that `[rows, n]` edges lead to."""
    label_count = sets.shape[2]
    return gather_sets(sets, edges // label_count).scatter_(2, (edges % label_count)[..., None], True)


def _estimate_marginals(label_inflow: Tensor, label_mass: Tensor, label_space: LabelSpace) -> Tensor:
    """Blend two `[rows, labels]` estimates of the marginals, which cancels most of the sampling noise of both.

    `label_inflow`, the flow into a label from every state, is accurate for rare labels. `label_mass`, the mass of the
    sets that contain a label, is accurate for almost certain ones.
    """
    blend = ((label_inflow + label_mass) / 2).clamp_max(1)
    marginals = (blend * label_mass + (1 - blend) * label_inflow).clamp(0, 1)
    group_sums = label_space.expand_groups(label_space.sum_by_group(marginals))
    return marginals.where(label_space.multi_label_mask, marginals / group_sums)


# Beam search over orders, for a step that sees the order of the emitted labels.


class Beams(NamedTuple):
    sequences: Tensor  # [n, beams, steps] label ids, padded with the stop token
    sets: Tensor  # [n, beams, labels] booleans
    scores: Tensor  # [n, beams] log probabilities, the best first, padded with -inf


class _BeamSearch:
    """The state of a beam search for each of the sorted `[n]` `row_indices`, which are on the host."""

    def __init__(self, step: SequenceStep, row_indices: Tensor, label_space: LabelSpace) -> None:
        self.step = step
        self.row_indices = row_indices
        self.stop_id = label_space.label_count
        self.device = label_space.device
        self.label_ids = torch.arange(self.stop_id, device=self.device)
        self.selected, zeros, _ = _create_first_level(len(row_indices), label_space)
        self.scores = zeros.float()
        self.last_label_ids = zeros + self.stop_id  # the start token has the id of the stop token
        self.sequences = zeros.new_zeros(len(row_indices), 1, 0)
        self.cache: list[Tensor] = []
        self.cache_indices = zeros  # [n, beams], the row of `cache` that each beam continues

    def extend_beams(self, is_scored: Tensor, allowed: Tensor, beam_count: int) -> None:
        """Append one token to each beam, and keep the best `beam_count` results.

        Args:
            is_scored: `[n, beams]` on the host, true where `step` is run. Elsewhere every token has probability 1.
            allowed: `[n, beams, labels + 1]`, true at the tokens that may follow.
            beam_count: The new number of beams.
        """
        scores = self.scores[..., None]
        if is_scored.any():
            layout = SequenceLayout(is_scored, self.device)
            cache_indices = layout.pack(self.cache_indices)
            log_probs, self.cache = self.step(
                self.row_indices.repeat_interleave(is_scored.sum(1)),
                layout.pack(self.selected),
                layout.pack(self.last_label_ids),
                [tensor.index_select(0, cache_indices) for tensor in self.cache],
            )
            self.cache_indices = layout.unpack(torch.arange(len(log_probs), device=self.device))
            scores = scores + layout.unpack(log_probs)
        self.scores, edges = scores.where(allowed, -torch.inf).flatten(1).topk(beam_count)
        parents = edges // (self.stop_id + 1)
        self.last_label_ids = edges % (self.stop_id + 1)
        self.cache_indices = self.cache_indices.gather(1, parents)
        self.selected = gather_sets(self.selected, parents) | (self.last_label_ids[..., None] == self.label_ids)
        self.sequences = torch.cat([gather_sets(self.sequences, parents), self.last_label_ids[..., None]], 2)

    def get_beams(self) -> Beams:
        return Beams(self.sequences, self.selected, self.scores)


def search_sequences(step: SequenceStep, row_count: int, label_space: LabelSpace, beam_size: int) -> Beams:
    """Return the `beam_size` most probable label sequences of each row."""
    search = _BeamSearch(step, torch.arange(row_count, device=CPU_DEVICE), label_space)
    is_active = torch.ones_like(search.scores, dtype=torch.bool)
    is_scored = torch.ones(row_count, 1, dtype=torch.bool, device=CPU_DEVICE)
    while is_scored.any():
        # A finished beam repeats the stop token at no cost, and so keeps its score.
        allowed = F.pad(is_active[..., None] & ~search.selected, (0, 1), value=True)
        search.extend_beams(is_scored, allowed, min(beam_size, allowed[0].numel()))
        is_active = (search.last_label_ids != search.stop_id) & search.scores.isfinite()
        is_scored = is_active.cpu()
    return search.get_beams()


def search_orders(
    step: SequenceStep,
    row_indices: Tensor,
    sets: Tensor,
    label_space: LabelSpace,
    beam_sizes: Tensor | int,
    compute_scores: bool = True,
) -> tuple[Beams, Tensor]:
    """Find the most probable orders of given sets. The step probabilities are not renormalized over a set.

    Args:
        step: The decoder step.
        row_indices: The sorted `[n]` rows of the sets, on the host.
        sets: `[n, labels]` booleans on the host.
        label_space: The label space, on the device of the decoder.
        beam_sizes: The number of orders to keep, for all sets or for each.
        compute_scores: If false, `step` runs only where it affects which orders are kept, and the scores are not valid.

    Returns:
        The beams, and an `[n, beams]` mask on the host that is false at the padding of a set with fewer orders.
    """
    search = _BeamSearch(step, row_indices, label_space)
    set_sizes = sets.sum(1)
    scored_step_counts = set_sizes + 1
    if not compute_scores:
        # A set with at most as many orders as beams keeps them all. No last label or stop token offers a choice.
        has_excess_orders = (set_sizes.double() + 1).lgamma().exp() > beam_sizes + 0.5
        scored_step_counts = (set_sizes - 1) * has_excess_orders
    device_sets = to_device(sets, search.device)[:, None]
    beam_counts = torch.ones_like(set_sizes)
    beam_mask = sets.new_ones(len(sets), 1)
    for step_index in range(int(set_sizes.max()) + 1):
        remaining = device_sets & ~search.selected
        allowed = torch.cat([remaining, ~remaining.any(-1, keepdim=True)], -1)
        beam_counts = (beam_counts * (set_sizes - step_index).clamp_min(1)).clamp_max(beam_sizes)
        beam_count = int(beam_counts.max())
        search.extend_beams(beam_mask & (step_index < scored_step_counts)[:, None], allowed, beam_count)
        beam_mask = torch.arange(beam_count, device=CPU_DEVICE) < beam_counts[:, None]
        search.scores = search.scores.where(to_device(beam_mask, search.device), -torch.inf)
    return search.get_beams(), beam_mask


def compute_beam_distribution(
    step: SequenceStep, row_count: int, label_space: LabelSpace, beam_size: int
) -> SetDistribution:
    """Algorithm 2: find the most probable sequences, then sum the most probable orders of each of their sets.

    The marginals are those of these sets.
    """
    _, sets, scores = search_sequences(step, row_count, label_space, beam_size)
    order, (beam_counts,) = merge_duplicates(label_space.hash_sets(sets), scores.isfinite().float())
    sets = gather_sets(sets, order)
    # A set of at most one label has one order, whose score is already known.
    _, (probabilities,) = merge_duplicates(label_space.hash_sets(sets), scores.gather(1, order).exp())
    log_probs = probabilities.log()
    needs_orders = ((beam_counts > 0) & (sets.sum(-1) > 1)).cpu()
    if needs_orders.any():
        layout = SequenceLayout(needs_orders, sets.device)
        beams, _ = search_orders(step, needs_orders.nonzero()[:, 0], layout.pack(sets).cpu(), label_space, beam_size)
        log_probs = layout.unpack(beams.scores.logsumexp(1)).where(to_device(needs_orders, sets.device), log_probs)
    log_probs, order = log_probs.sort(dim=1, descending=True, stable=True)
    sets = gather_sets(sets, order)
    marginals = (log_probs.softmax(1)[..., None] * sets).sum(1).clamp_max(1)
    return SetDistribution(sets, log_probs.exp(), marginals, log_probs.exp().sum(1).clamp_max(1))


# The exact best sets of independent labels.


def compute_independent_distribution(
    positive_log_probs: Tensor, negative_log_probs: Tensor, label_space: LabelSpace, width: int
) -> SetDistribution:
    """Return the `width` most probable sets where labels and groups are independent.

    Each set is the most probable multi-label choice with some labels toggled. A factor is a sorted list of options: a
    group toggles one of its labels, and a multi-label label is toggled or not. Factors are merged in pairs.

    Args:
        positive_log_probs: `[rows, labels]`, the first result of `LabelSpace.compute_label_log_probs`.
        negative_log_probs: `[rows, labels]`, its second result.
        label_space: The label space, on the same device.
        width: The maximum number of sets.
    """
    row_count, label_count = positive_log_probs.shape
    is_grouped = ~label_space.multi_label_mask
    base_sets = (positive_log_probs > negative_log_probs) & ~is_grouped
    base_scores = positive_log_probs.maximum(negative_log_probs).masked_fill(is_grouped, 0).sum(1, keepdim=True)

    # Only the `width` cheapest labels can be toggled in one of the best `width` sets. `label_count` toggles nothing.
    factor_size = min(width, label_count)
    toggle_scores = (-(positive_log_probs - negative_log_probs).abs()).masked_fill(is_grouped, -torch.inf)
    toggle_scores, label_ids = toggle_scores.topk(factor_size)
    scores = F.pad(toggle_scores[..., None], (1, 0))  # [rows, factors, options]
    toggles = F.pad(label_ids[..., None, None], (0, 0, 1, 0), value=label_count)  # [rows, factors, options, label ids]
    scores, toggles = _merge_factors(scores[:, :, :width], toggles[:, :, :width], label_count, width)
    if label_space.has_groups:
        group_scores, label_ids = (
            positive_log_probs[:, None].where(label_space.group_mask, -torch.inf).topk(factor_size)
        )
        group_scores, group_toggles = _merge_factors(group_scores, label_ids[..., None], label_count, width)
        scores, toggles = _merge_factor_pairs(scores, toggles, group_scores, group_toggles, width)

    toggled = base_sets.new_zeros(row_count, scores.shape[2], label_count + 1).scatter_(2, toggles[:, 0], True)
    probabilities = (base_scores + scores[:, 0]).exp()
    sets = base_sets[:, None] ^ toggled[..., :label_count]
    return SetDistribution(sets, probabilities, positive_log_probs.exp(), probabilities.sum(1).clamp_max(1))


def _merge_factors(scores: Tensor, toggles: Tensor, label_count: int, width: int) -> tuple[Tensor, Tensor]:
    """Merge `[rows, factors, options]` scores and their `[rows, factors, options, n]` label ids into one factor."""
    while scores.shape[1] > 1:
        if scores.shape[1] % 2:  # append a factor whose only option toggles nothing
            scores = F.pad(scores, (0, 0, 0, 1), value=-torch.inf)
            scores[:, -1, 0] = 0
            toggles = F.pad(toggles, (0, 0, 0, 0, 0, 1), value=label_count)
        scores, toggles = _merge_factor_pairs(scores[:, ::2], toggles[:, ::2], scores[:, 1::2], toggles[:, 1::2], width)
    return scores, toggles


def _merge_factor_pairs(
    left_scores: Tensor, left_toggles: Tensor, right_scores: Tensor, right_toggles: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Return the best `width` combinations of a left and a right option, for each pair of factors."""
    left_ranks, right_ranks = _get_rank_pairs(left_scores.shape[2], right_scores.shape[2], width, left_scores.device)
    combined_scores = left_scores.index_select(2, left_ranks) + right_scores.index_select(2, right_ranks)
    scores, indices = combined_scores.topk(min(width, len(left_ranks)))
    left = left_toggles.take_along_dim(left_ranks[indices][..., None], 2)
    right = right_toggles.take_along_dim(right_ranks[indices][..., None], 2)
    return scores, torch.cat([left, right], 3)


@lru_cache
@torch.inference_mode(False)
def _get_rank_pairs(left_count: int, right_count: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the index pairs that can be among the best `width` sums of two sorted lists.

    The pair (i, j) is at most as good as `(i + 1) * (j + 1)` pairs, itself included.
    """
    pair_counts = (width // torch.arange(1, left_count + 1, device=CPU_DEVICE)).clamp_max(right_count)
    left_ranks = torch.repeat_interleave(pair_counts)
    right_ranks = torch.arange(len(left_ranks), device=CPU_DEVICE) - (pair_counts.cumsum(0) - pair_counts)[left_ranks]
    return to_device(left_ranks, device), to_device(right_ranks, device)

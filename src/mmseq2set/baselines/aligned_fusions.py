"""Fusions whose papers assume word-aligned modalities: early fusion, Graph-MFN and RAVEN.

Modalities of different lengths are aligned uniformly: position i of n maps to position `i * m // n` of m.
"""

import logging
from functools import cache
from itertools import combinations
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.configuration_mms2s import MMS2SConfig
from ..model.fusion import ModalityStates
from ..model.registry import register_fusion
from .layers import (
    FUSED_NAME,
    LSTM,
    create_mlp,
    create_pooled_output,
    gather_positions,
    get_modality_mask,
    get_position_indices,
    select_last_position,
)

logger = logging.getLogger(__name__)

MAX_GRAPH_MODALITIES = 6


def align_modalities(inputs: ModalityStates, system_name: str) -> tuple[list[Tensor], Tensor]:
    """Resample each modality to the length of the row's longest. Return their states, and their common mask."""
    lengths = get_lengths(inputs, system_name)
    max_lengths = lengths.amax(1, keepdim=True)
    if lengths.is_cpu:
        position_count = cast(int, max_lengths.max().clamp_min(1))  # an export would treat an int as a constant
    else:
        position_count = max(mask.shape[1] for _, mask in inputs.values())  # this needs no synchronization
    positions = torch.arange(position_count, device=lengths.device)
    mask = positions < max_lengths
    indices = (positions * mask)[:, None] * lengths[..., None] // max_lengths.clamp_min(1)[..., None]
    return [gather_positions(states, indices[:, index]) for index, (states, _) in enumerate(inputs.values())], mask


def get_lengths(inputs: ModalityStates, system_name: str) -> Tensor:
    """Return the `[rows, modalities]` lengths. Warn once if a row has two different lengths above 1."""
    lengths = torch.stack([mask.sum(1) for _, mask in inputs.values()], 1)
    # A training step on an accelerator skips the check, which would synchronize. Validation then runs it.
    should_check = not torch.compiler.is_compiling() and (lengths.is_cpu or not torch.is_grad_enabled())
    if should_check and ((lengths > 1) & (lengths < lengths.amax(1, keepdim=True))).any():
        _warn_unaligned(system_name)
    return lengths


@cache
def _warn_unaligned(system_name: str) -> None:
    logger.warning("%s needs aligned steps. These modalities differ in length, so they are resampled.", system_name)


@register_fusion("early")
class EarlyFusion(nn.Module):
    """Concatenates the modalities at each position. The sum of their projections is a projection of that."""

    output_names = (FUSED_NAME,)

    def __init__(self, config: MMS2SConfig) -> None:
        super().__init__()

    def forward(self, inputs: ModalityStates) -> ModalityStates:
        states, mask = align_modalities(inputs, "Early fusion")
        return {FUSED_NAME: (torch.stack(states).sum(0) * mask[..., None], mask)}


class DynamicFusionGraph(nn.Module):
    """A vertex for each subset of the modalities, with an edge from each of its subsets, and an output vertex.

    The efficacy of every edge is a function of the single modalities at each position.
    """

    def __init__(self, modality_count: int, hidden_size: int) -> None:
        super().__init__()
        subsets = [
            set(subset) for size in range(1, modality_count + 1) for subset in combinations(range(modality_count), size)
        ]
        self.parents = [
            [index for index, parent in enumerate(subsets) if parent < subset] for subset in subsets[modality_count:]
        ]
        self.parents.append(list(range(len(subsets))))
        self.vertices = nn.ModuleList(
            create_mlp(len(parents) * hidden_size, hidden_size, hidden_size) for parents in self.parents
        )
        self.efficacies = create_mlp(modality_count * hidden_size, hidden_size, sum(map(len, self.parents)))

    def forward(self, singletons: list[Tensor]) -> Tensor:
        values = list(singletons)
        efficacies = iter(self.efficacies(torch.cat(singletons, -1)).sigmoid().split(1, -1))
        for parents, vertex in zip(self.parents, self.vertices, strict=True):
            values.append(vertex(torch.cat([values[parent] * next(efficacies) for parent in parents], -1)))
        return values[-1]


def compute_gated_memory(retain: Tensor, update: Tensor, proposal: Tensor, mask: Tensor) -> Tensor:
    """Return the last u of `u = sigmoid(retain) * u + sigmoid(update) * tanh(proposal)`, without a loop."""
    log_retention = F.logsigmoid(retain.float()) * mask[..., None]
    later_log_retention = log_retention.sum(1, keepdim=True) - log_retention.cumsum(1)
    return (later_log_retention.exp() * update.sigmoid() * proposal.tanh() * mask[..., None]).sum(1).to(proposal.dtype)


@register_fusion("gmfn")
class GraphMFN(nn.Module):
    """Graph-MFN, from Multimodal Language Analysis in the Wild (Zadeh et al., ACL 2018).

    An LSTM for each modality, a graph over their consecutive states, and a gated memory of the graph's output.
    """

    output_names = (FUSED_NAME,)

    def __init__(self, config: MMS2SConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        modality_count = len(config.modalities)
        if modality_count > MAX_GRAPH_MODALITIES:
            raise ValueError(
                f"GMFN has a vertex for each subset of modalities. It takes at most {MAX_GRAPH_MODALITIES} modalities, "
                f"not {modality_count}."
            )
        self.lstms = nn.ModuleList(LSTM(hidden_size, hidden_size) for _ in range(modality_count))
        self.singletons = nn.ModuleList(
            create_mlp(2 * hidden_size, hidden_size, hidden_size) for _ in range(modality_count)
        )
        self.graph = DynamicFusionGraph(modality_count, hidden_size)
        self.gates = create_mlp(hidden_size, hidden_size, 3 * hidden_size, config.dropout)
        self.output = nn.Sequential(
            nn.Linear((modality_count + 1) * hidden_size, hidden_size), nn.ReLU(), nn.Dropout(config.dropout)
        )

    def forward(self, inputs: ModalityStates) -> ModalityStates:
        sequences, mask = align_modalities(inputs, "GMFN")
        modality_mask = get_modality_mask(inputs)
        singletons = []
        last_states = []
        for index, (lstm, singleton) in enumerate(zip(self.lstms, self.singletons, strict=True)):
            states = lstm(sequences[index])
            previous_states = F.pad(states, (0, 0, 1, -1))
            is_present = modality_mask[:, index, None]
            singletons.append(singleton(torch.cat([previous_states, states], -1)) * is_present[..., None])
            last_states.append(select_last_position(states, mask & is_present))
        retain, update, proposal = self.gates(self.graph(singletons)).chunk(3, -1)
        memory = compute_gated_memory(retain, update, proposal, mask)
        return create_pooled_output(self.output(torch.cat([*last_states, memory], -1)), inputs)


def split_frames_by_word(frames: Tensor, frame_counts: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Divide the `[rows]` `frame_counts` frames of each row evenly among its words, with at least one for each.

    Returns:
        The `[unmasked words, max frames, size]` frames of each word, and their mask.
    """
    row_indices, word_indices = word_mask.nonzero(as_tuple=True)
    word_counts = word_mask.sum(1)[row_indices]
    frame_counts = frame_counts[row_indices]
    starts = word_indices * frame_counts // word_counts
    ends = ((word_indices + 1) * frame_counts // word_counts).maximum(starts + 1).minimum(frame_counts)
    max_frame_count = cast(int, (ends - starts).max().clamp_min(1))  # an export would treat an int as a constant
    indices = starts[:, None] + torch.arange(max_frame_count, device=frames.device)
    return frames[row_indices[:, None], indices.clamp_max(frames.shape[1] - 1)], indices < ends[:, None]


@register_fusion("raven")
class RAVEN(nn.Module):
    """RAVEN, from Words Can Shift (Wang et al., AAAI 2019).

    The frames of each word shift its embedding by at most `threshold` times its norm, and an LSTM encodes the words.
    The words are the modality `verbal`. The default is `text`, or else the first modality.
    """

    output_names = (FUSED_NAME,)

    def __init__(self, config: MMS2SConfig, threshold: float = 0.2, verbal: str | None = None) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        names = config.modality_names
        self.threshold = threshold
        self.verbal_name = verbal or ("text" if "text" in names else names[0])
        if self.verbal_name not in names:
            raise ValueError(f"RAVEN's verbal modality must be one of {', '.join(names)}, not {verbal!r}.")
        self.subword_lstms = nn.ModuleList(LSTM(hidden_size, hidden_size // 2) for _ in names[1:])
        self.gates = nn.ModuleList(nn.Linear(hidden_size // 2 + hidden_size, 1) for _ in names[1:])
        self.shifts = nn.ModuleList(nn.Linear(hidden_size // 2, hidden_size) for _ in names[1:])
        self.no_word = nn.Parameter(torch.randn(hidden_size) / 2)  # the only word of a row without words
        self.dropout = nn.Dropout(config.dropout)
        self.lstm = LSTM(hidden_size, hidden_size)

    def shift_words(self, inputs: ModalityStates) -> tuple[Tensor, Tensor]:
        """Return the shifted `[rows, positions, hidden_size]` word embeddings, and their mask."""
        lengths = get_lengths(inputs, "RAVEN")
        padded_words, mask = inputs[self.verbal_name]
        padded_words = padded_words.where(mask[..., None], self.no_word)
        mask = mask | (get_position_indices(mask) == 0)
        words = padded_words[mask]
        shift = torch.zeros_like(words)
        nonverbal_modalities = [(index, name) for index, name in enumerate(inputs) if name != self.verbal_name]
        modules = zip(self.subword_lstms, self.gates, self.shifts, strict=True)
        for (index, name), (lstm, gate, projection) in zip(nonverbal_modalities, modules, strict=True):
            frames, frame_mask = split_frames_by_word(inputs[name][0], lengths[:, index], mask)
            nonverbal = select_last_position(lstm(frames), frame_mask)
            influence = gate(torch.cat([nonverbal, words], -1)).sigmoid() * frame_mask.any(1, keepdim=True)
            shift = shift + influence * projection(nonverbal)
        norm_ratio = words.norm(dim=-1, keepdim=True) / (shift.norm(dim=-1, keepdim=True) + 1e-6)
        shifted = (words + (self.threshold * norm_ratio).clamp_max(1) * shift).to(padded_words.dtype)
        return padded_words.masked_scatter(mask[..., None], shifted), mask

    def forward(self, inputs: ModalityStates) -> ModalityStates:
        words, mask = self.shift_words(inputs)
        return create_pooled_output(select_last_position(self.lstm(self.dropout(words)), mask), inputs)

"""Sets of labels as tensors: the label space with its single-label groups, training targets, and set distributions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .errors import RowError, check_choice
from .layers import CPU_DEVICE, to_device

if TYPE_CHECKING:
    from .configuration_mms2s import MMS2SConfig

IGNORE_INDEX = -100
NEUTRAL_LABEL = "neutral"  # it is true of a whole only if it is true of every part
GROUP_SUM_TOLERANCE = 0.05  # soft labels are often rounded, so those of a group may not sum to exactly 1


class SetDistribution(NamedTuple):
    """The most probable label sets of each row, and the marginals of its whole distribution."""

    sets: Tensor  # [rows, set_count, labels] booleans, the most probable first
    probabilities: Tensor  # [rows, set_count], 0 where a row has fewer sets
    marginals: Tensor  # [rows, labels]
    coverage: Tensor  # [rows], the probability mass that the search accounted for exactly


def hash_to_uniform(keys: Tensor) -> Tensor:
    """Return a deterministic pseudo-random number in [0, 1) for each of the int64 `keys`."""
    mixed = (keys + 0x2545F4914F6CDD1D) * 0x5851F42D4C957F2D
    mixed = (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D
    return (mixed >> 40 & 0xFFFFFF) / 2**24


@dataclass(frozen=True)
class LabelSpace:
    """The labels of a model, on one device. A set has exactly one label of each group, and any of the other labels."""

    group_mask: Tensor  # [groups, labels] booleans
    multi_label_mask: Tensor  # [labels], true outside every group

    @classmethod
    @torch.inference_mode(False)  # a label space is cached, and also used in training
    def from_groups(cls, label_count: int, groups: Sequence[Sequence[int]], device: torch.device = CPU_DEVICE) -> Self:
        """Create a label space.

        Args:
            label_count: The number of labels.
            groups: The label ids of each single-label group.
            device: The device of its tensors.
        """
        group_mask = np.zeros((len(groups), label_count), bool)
        for group_index, label_ids in enumerate(groups):
            group_mask[group_index, list(label_ids)] = True
        return cls(to_device(group_mask, device), to_device(~group_mask.any(0), device))

    @property
    def label_count(self) -> int:
        return self.multi_label_mask.shape[0]

    @property
    def device(self) -> torch.device:
        return self.multi_label_mask.device

    @cached_property
    @torch.inference_mode(False)
    def hash_keys(self) -> Tensor:
        """`[labels]` random integers. The hash of a set is the sum of the keys of its labels."""
        generator = torch.Generator().manual_seed(0)
        return to_device(torch.randint(2**62, (self.label_count,), generator=generator, device=CPU_DEVICE), self.device)

    @property
    def has_groups(self) -> bool:
        return self.group_mask.shape[0] > 0

    def select_labels(self, label_mask: Tensor) -> Self:
        """Return the space of the labels in the `[labels]` `label_mask`, with the groups that lie wholly within it."""
        group_mask = self.group_mask[~(self.group_mask & ~label_mask).any(1)][:, label_mask]
        return type(self)(group_mask, ~group_mask.any(0))

    def sum_by_group(self, values: Tensor) -> Tensor:
        """Reduce `[..., labels]` values to the `[..., groups]` sums of each group."""
        return (values[..., None, :] * self.group_mask).sum(-1)

    def expand_groups(self, values: Tensor) -> Tensor:
        """Give each label the value of its group, or 0 if it has none: `[..., groups]` to `[..., labels]`."""
        return (values[..., None] * self.group_mask).sum(-2, dtype=values.dtype)

    def hash_sets(self, sets: Tensor) -> Tensor:
        """Reduce `[..., labels]` booleans to `[...]` integers that identify the sets."""
        return (sets * self.hash_keys).sum(-1)

    def select_best_in_groups(self, sets: Tensor, scores: Tensor) -> Tensor:
        """Return `sets` with exactly one label in each group, the one with the highest score.

        Args:
            sets: `[..., labels]` booleans.
            scores: `[..., labels]`, broadcastable to `sets`.
        """
        if not self.has_groups:
            return sets
        best_label_ids = scores[..., None, :].masked_fill(~self.group_mask, -torch.inf).argmax(-1)
        return (sets & self.multi_label_mask).scatter(-1, best_label_ids.expand(*sets.shape[:-1], -1), True)

    def compute_next_log_probs(self, logits: Tensor, selected: Tensor, ignore_mask: Tensor | None = None) -> Tensor:
        """Eq. 14 and 15: the distribution of the next label of a stepwise decoder.

        A group is unavailable once one of its labels is selected, and the stop token is unavailable until every group
        has a label. Ignored labels are always unavailable, and a group with no other label is not required.

        Args:
            logits: `[states, labels + 1]`. The last column is the stop token.
            selected: `[states, labels]`, true at the labels that were already emitted.
            ignore_mask: `[states, labels]`, true at the ignored labels.

        Returns:
            `[states, labels + 1]` log probabilities in float32.
        """
        unavailable = selected if ignore_mask is None else selected | ignore_mask
        if self.has_groups:
            unavailable = unavailable | self.expand_groups(self.sum_by_group(selected) > 0)
            has_open_group = (~unavailable & ~self.multi_label_mask).any(-1, keepdim=True)
            unavailable = torch.cat([unavailable, has_open_group], -1)
        else:
            unavailable = F.pad(unavailable, (0, 1))
        return logits.float().masked_fill(unavailable, -torch.inf).log_softmax(-1)

    def compute_label_log_probs(self, logits: Tensor, ignore_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Treat `[rows, labels]` logits as independent sigmoids, with one softmax for each group.

        Returns:
            What each label adds to the log probability of a set that contains it, and of a set that does not. The
            second is 0 within a group.
        """
        logits = logits.float()
        positive = F.logsigmoid(logits)
        negative = F.logsigmoid(-logits)
        if not self.has_groups:
            return positive, negative
        if ignore_mask is not None:
            logits = logits.masked_fill(ignore_mask, -1e9)
        by_group = logits[..., None, :].masked_fill(~self.group_mask, -torch.inf).log_softmax(-1)
        grouped = by_group.masked_fill(~self.group_mask, 0).sum(-2)
        return positive.where(self.multi_label_mask, grouped), negative * self.multi_label_mask

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Convert `[rows, labels]` logits to the log-odds of each label. The two differ only within a group."""
        if not self.has_groups:
            return logits.float()
        log_probs = self.compute_label_log_probs(logits)[0].clamp_max(-1e-7)
        return logits.float().where(self.multi_label_mask, log_probs - (-log_probs.expm1()).log())

    def convert_to_logits(self, marginals: Tensor) -> Tensor:
        """Return the logits whose sigmoid, or softmax within a group, gives `[..., labels]` marginals."""
        return marginals.logit().where(self.multi_label_mask, marginals.log())

    def compute_log_likelihood(self, logits: Tensor, targets: "Targets", gamma: float = 0) -> Tensor:
        """Return the `[rows]` log-likelihood of `targets` under `compute_label_log_probs(logits)`.

        A positive `gamma` weights each negative term by `probability ** gamma`, as the baselines of MINE do.
        """
        soft_labels = to_device(targets.soft_labels, logits.device)
        ignore_mask = targets.get_ignore_mask(logits.device)
        positive, negative = self.compute_label_log_probs(logits, ignore_mask)
        if gamma:
            negative = negative * (positive.detach() * gamma).exp()
        terms = soft_labels * positive + (1 - soft_labels) * negative
        return (terms if ignore_mask is None else terms.masked_fill(ignore_mask, 0)).sum(1)


def get_label_space(config: "MMS2SConfig", device: torch.device = CPU_DEVICE) -> LabelSpace:
    """Return the cached label space of `config` on `device`. Its groups are sorted by name."""
    groups = tuple(tuple(members) for _, members in sorted(config.label_groups.items()))
    # The fake tensors of an export must not enter the cache.
    create_label_space = _create_label_space.__wrapped__ if torch.compiler.is_compiling() else _create_label_space
    return create_label_space(tuple(config.labels), groups, device)


@lru_cache(maxsize=32)
def _create_label_space(
    labels: tuple[str, ...], groups: tuple[tuple[str, ...], ...], device: torch.device
) -> LabelSpace:
    label_ids = {label: label_id for label_id, label in enumerate(labels)}
    return LabelSpace.from_groups(len(labels), [[label_ids[label] for label in group] for group in groups], device)


def find_neutral_label(labels: Iterable[str]) -> str | None:
    """Return the first of `labels` that is `NEUTRAL_LABEL` in any letter case."""
    return next((label for label in labels if label.lower() == NEUTRAL_LABEL), None)


def check_family(family: str | None, config: "MMS2SConfig") -> None:
    """Raise a `ValueError` unless `family` is None or one of the model's label families."""
    if family is None:
        return
    if not config.label_families:
        raise ValueError(f"This model's labels have no families; got family={family!r}. Omit it.")
    check_choice("family", family, config.label_families)


def get_family_mask(config: "MMS2SConfig", family: str | None) -> np.ndarray:
    """Return `[labels]` booleans that are true within `family`, or everywhere if it is None."""
    return np.isin(config.labels, config.labels if family is None else config.label_families[family])


def group_by_family(labels: Collection[str], families: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return the `families` of a prediction: those of `labels` that each family has."""
    return {family: [label for label in labels if label in members] for family, members in families.items()}


def build_label_fields(
    sets: np.ndarray, probabilities: np.ndarray, config: "MMS2SConfig", family: str | None = None
) -> list[dict[str, Any]]:
    """Return each row's `labels`, its `probabilities` and, if the model has them, its `families`.

    Args:
        sets: `[rows, labels]` booleans.
        probabilities: `[rows, labels]`.
        config: The model's config.
        family: The only family to include. The default is all labels.
    """
    label_mask = get_family_mask(config, family)
    labels = list(compress(config.labels, label_mask))
    families = config.label_families if family is None else {family: labels}
    rows = []
    for multi_hot, values in zip(sets[:, label_mask].tolist(), probabilities[:, label_mask].tolist(), strict=True):
        fields: dict[str, Any] = {"labels": list(compress(labels, multi_hot))}
        if families:
            fields["families"] = group_by_family(fields["labels"], families)
        fields["probabilities"] = dict(zip(labels, values, strict=True))
        rows.append(fields)
    return rows


class Targets(NamedTuple):
    """Validated training labels. They stay on the host, where the decoder states that they need are planned."""

    soft_labels: Tensor  # [rows, labels] from 0 to 1, and 0 where ignored
    ignore_mask: Tensor | None  # [rows, labels] booleans, or None if no label is ignored
    invalid_groups: Tensor  # [rows, groups], true where a group that is not ignored does not have exactly one label

    @classmethod
    def from_labels(cls, labels: Tensor | np.ndarray, label_space: LabelSpace) -> Self:
        """Validate labels. Every label of a row with an invalid group is ignored.

        Args:
            labels: `[rows, labels]`. Each value is 0, 1, a soft label between them, or `IGNORE_INDEX`. Labels on an
                accelerator cost one synchronization.
            label_space: The label space, on the host.

        Raises:
            ValueError: `labels` has the wrong shape.
            RowError: A value is out of range.
        """
        labels = torch.as_tensor(labels, device=CPU_DEVICE).float()
        if labels.shape[1:] != (label_space.label_count,):
            raise ValueError(
                f"labels must be multi-hot, of shape [rows, {label_space.label_count}], not {list(labels.shape)}."
            )
        ignore_mask = labels == IGNORE_INDEX
        is_valid = ignore_mask | ((labels >= 0) & (labels <= 1))
        if not is_valid.all():
            row_index = int((~is_valid).nonzero()[0, 0])
            raise RowError(row_index, f"labels must be 0 or 1, a soft label between them, or {IGNORE_INDEX}.")
        soft_labels = labels.masked_fill(ignore_mask, 0)
        invalid_groups = ignore_mask[:, :0]
        if label_space.has_groups:
            group_sums = label_space.sum_by_group(soft_labels)
            # If the label of a group is one of its ignored labels, the whole group is ignored.
            ignored_groups = (group_sums == 0) & (label_space.sum_by_group(ignore_mask) > 0)
            invalid_groups = ~ignored_groups & ((group_sums - 1).abs() > GROUP_SUM_TOLERANCE)
            ignore_mask = ignore_mask | label_space.expand_groups(ignored_groups) | invalid_groups.any(1, keepdim=True)
            soft_labels = soft_labels.masked_fill(ignore_mask, 0)
        return cls(soft_labels, ignore_mask if ignore_mask.any() else None, invalid_groups)

    def get_ignore_mask(self, device: torch.device) -> Tensor | None:
        """Return `ignore_mask` on `device`."""
        return None if self.ignore_mask is None else to_device(self.ignore_mask, device)

    def sample_sets(self, label_space: LabelSpace, training: bool) -> Tensor:
        """Return `[rows, labels]` booleans, with each label sampled by its soft label.

        Unless `training` is true, the sample of a row is a function of its soft labels alone.
        """
        soft_labels = self.soft_labels
        if ((soft_labels == 0) | (soft_labels == 1)).all():
            return soft_labels.bool()
        if training:
            noise = torch.rand_like(soft_labels)
        else:
            row_keys = ((soft_labels * 2**24).long() * label_space.hash_keys).sum(1, keepdim=True)
            noise = hash_to_uniform(row_keys + label_space.hash_keys)
        noise = noise.clamp_min(1e-9)
        # Within a group, the argmax of the soft labels over exponential noise is a categorical sample.
        sets = label_space.select_best_in_groups(noise < soft_labels, soft_labels / -noise.log())
        return sets & (soft_labels > 0)

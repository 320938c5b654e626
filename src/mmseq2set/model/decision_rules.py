"""Decision rules: pure functions from the probabilities of a row to one set of labels."""

import math
from collections.abc import Callable, Collection
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .labels import LabelSpace, SetDistribution
from .layers import to_device

if TYPE_CHECKING:
    from .configuration_mms2s import MMS2SConfig

MAX_RANKED_SET_SIZE = 64  # the largest n for which the n most probable labels are a candidate set


class DecisionRule(NamedTuple):
    """A rule has either `get_thresholds` or `select_set`.

    Attributes:
        metric: The metric that the rule optimizes.
        description: The predicted set in words, for a model card. It is formatted with the model's `config`.
        get_thresholds: Maps the config to one threshold on the marginals, or to one for each label.
        select_set: Maps a `SetDistribution` and the label space to `[rows, labels]` booleans.
        recall: The target recall, if this is a recall rule.
    """

    metric: str
    description: str
    get_thresholds: Callable[["MMS2SConfig"], float | list[float]] | None = None
    select_set: Callable[[SetDistribution, LabelSpace], Tensor] | None = None
    recall: float | None = None

    @property
    def thresholds_apply_in_groups(self) -> bool:
        """Whether a group gets every label that reaches the threshold, in addition to its most probable label."""
        return self.recall is not None

    def apply(
        self,
        marginals: Tensor,
        distribution: SetDistribution | None,
        label_space: LabelSpace,
        config: "MMS2SConfig",
        modality_mask: Tensor | None = None,
    ) -> Tensor:
        """Select a set for each row.

        Args:
            marginals: `[rows, labels]` probabilities.
            distribution: The distribution over sets. Only a rule with `select_set` needs it.
            label_space: The label space, on the device of `marginals`.
            config: The config that holds the fitted thresholds.
            modality_mask: `[rows, modalities]`, true at the present modalities. With it, a recall rule uses the
                threshold that was fitted for each row's combination of modalities.

        Returns:
            `[rows, labels]` booleans.

        Raises:
            ValueError: A recall rule has no threshold for the modalities of a row.
        """
        if self.select_set:
            assert distribution is not None
            return self.select_set(distribution, label_space)
        assert self.get_thresholds
        if self.recall is not None and modality_mask is not None and config.recall_thresholds_by_modalities:
            values = _get_row_thresholds(self.recall, config, modality_mask)
        else:
            values = np.array(self.get_thresholds(config))
        thresholds = to_device(torch.from_numpy(values).to(marginals.dtype), marginals.device)
        sets = label_space.select_best_in_groups(marginals > thresholds, marginals)
        return sets | (marginals >= thresholds) if self.thresholds_apply_in_groups else sets


def create_threshold_rule(threshold: float) -> DecisionRule:
    """Return the `threshold` rule with `threshold` in place of the fitted one.

    Raises:
        ValueError: `threshold` is not a number from 0 to 1.
    """
    if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be a probability from 0 to 1, such as 0.2, not {threshold!r}.")
    return DECISIONS["threshold"]._replace(get_thresholds=lambda _: float(threshold))


def create_recall_rule(recall: float, thresholds: list[float] | None) -> DecisionRule:
    """Return the rule whose sets contain, on average, the fraction `recall` of a row's true labels.

    Args:
        recall: The target recall. It is rounded up to a multiple of 0.01.
        thresholds: `config.recall_thresholds`: the thresholds for a recall of 0.01, 0.02 and so on.

    Raises:
        ValueError: `recall` is out of range, or no threshold was fitted for it.
    """
    if not isinstance(recall, Real) or not 0 < recall <= 0.99:
        raise ValueError(f"recall must be a fraction above 0 and at most 0.99, such as 0.9, not {recall!r}.")
    threshold = _lookup_threshold(recall, thresholds)
    description = f"every label whose probability is at least {threshold:g}"
    return DecisionRule("recall", description, get_thresholds=lambda _: threshold, recall=recall)


def get_recall_threshold(recall: float, config: "MMS2SConfig", modality_names: Collection[str]) -> float:
    """Return the threshold that gives `recall` on rows whose present modalities are `modality_names`.

    Raises:
        ValueError: No threshold was fitted for `recall` on this combination of modalities.
    """
    key = "+".join(
        modality.name
        for modality in config.modalities
        if modality.name in modality_names and modality.kind != "context"
    )
    if not key or not config.recall_thresholds_by_modalities:
        return _lookup_threshold(recall, config.recall_thresholds)
    return _lookup_threshold(recall, config.recall_thresholds_by_modalities.get(key), f" with the modalities {key!r}")


def _get_row_thresholds(recall: float, config: "MMS2SConfig", modality_mask: Tensor) -> np.ndarray:
    """Return the `[rows, 1]` recall thresholds for a `[rows, modalities]` mask."""
    combinations, combination_indices = np.unique(modality_mask.cpu().numpy(), axis=0, return_inverse=True)
    modality_names = np.array(config.modality_names)
    thresholds = [get_recall_threshold(recall, config, modality_names[mask].tolist()) for mask in combinations]
    return np.array(thresholds)[combination_indices.reshape(-1, 1)]


def _lookup_threshold(recall: float, thresholds: list[float] | None, row_description: str = "") -> float:
    if thresholds is None:
        raise ValueError(
            f"This model has no thresholds for a recall on rows{row_description}. Fit them on held-out rows with "
            "mmseq2set.fit_decision_rule(model, dataset), or pass `threshold` instead of `recall`."
        )
    percent = max(1, math.ceil(100 * recall - 1e-5))
    if percent > len(thresholds):
        raise ValueError(
            f"A recall of {recall:g} needs at least {math.ceil(percent / (100 - percent))} held-out rows"
            f"{row_description} that have a label. This model had too few for more than {len(thresholds) / 100:g}. "
            "Lower `recall`, or label more rows."
        )
    return thresholds[percent - 1]


def compute_confidence(sets: Tensor, marginals: Tensor) -> Tensor:
    """Return the `[rows]` F1 of each set's expected true positives, or for an empty set P(no label is true).

    Args:
        sets: `[rows, labels]` booleans.
        marginals: `[rows, labels]` probabilities.
    """
    f1 = 2 * (marginals * sets).sum(1) / (sets.sum(1) + marginals.sum(1)).clamp_min(1)
    return f1.where(sets.any(1), (1 - marginals).prod(1)).clamp(0, 1)


def _select_best_expected_set(distribution: SetDistribution, label_space: LabelSpace, jaccard: bool) -> Tensor:
    """Return the candidate with the highest expected F1 or Jaccard index. As in the metrics, two empty sets score 0.

    The candidates are the sets of `distribution` and, for each n, the n most probable labels.
    """
    sets, probabilities, marginals, _ = distribution
    ranking = marginals.masked_fill(~label_space.multi_label_mask, -1).argsort(dim=1, descending=True, stable=True)
    set_sizes = torch.arange(min(label_space.label_count, MAX_RANKED_SET_SIZE) + 1, device=sets.device)
    ranked_sets = ranking.argsort(1)[:, None] < set_sizes[:, None]
    candidates = torch.cat([sets, label_space.select_best_in_groups(ranked_sets, marginals[:, None])], 1)
    is_padding = torch.cat([probabilities <= 0, sets.new_zeros(ranked_sets.shape[:2])], 1)
    with torch.autocast(sets.device.type, enabled=False):
        intersections = candidates.float() @ sets.float().mT  # [rows, candidates, sets]
    size_sums = candidates.sum(-1)[..., None] + sets.sum(-1)[:, None]
    scores = intersections / (size_sums - intersections if jaccard else size_sums / 2).clamp_min(0.5)
    best_indices = (scores * probabilities[:, None]).sum(-1).masked_fill(is_padding, -1).argmax(1)
    return candidates.take_along_dim(best_indices[:, None, None], 1)[:, 0]


DECISIONS = {
    "most_probable": DecisionRule(
        "exact_match",
        "the most probable set",
        select_set=lambda distribution, _: distribution.sets[:, 0],
    ),
    "threshold": DecisionRule(
        "micro_f1",
        "every label whose probability is above {config.threshold:g}",
        get_thresholds=lambda config: config.threshold,
    ),
    "label_thresholds": DecisionRule(
        "macro_f1",
        "every label whose probability is above its own threshold",
        get_thresholds=lambda config: config.label_thresholds or config.threshold,
    ),
    "expected_f1": DecisionRule(
        "samples_f1",
        "the set with the best expected F1",
        select_set=partial(_select_best_expected_set, jaccard=False),
    ),
    "expected_jaccard": DecisionRule(
        "jaccard",
        "the set with the best expected Jaccard index",
        select_set=partial(_select_best_expected_set, jaccard=True),
    ),
    "majority": DecisionRule(
        "hamming_loss",
        "every label whose probability is above one half",
        get_thresholds=lambda _: 0.5,
    ),
}

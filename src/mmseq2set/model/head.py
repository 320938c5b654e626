"""A head maps the output of the fusion to a training objective, marginal probabilities and a distribution over sets."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_mms2s import MMS2SConfig
from .decision_rules import DecisionRule, compute_confidence
from .fusion import ModalityStates
from .labels import LabelSpace, SetDistribution, Targets, get_label_space
from .layers import CPU_DEVICE, masked_mean, to_device
from .set_search import compute_independent_distribution, gather_sets, merge_duplicates


class EncoderOutput:
    """The output of the fusion for one batch, and a cache of what heads have computed from it.

    Attributes:
        states: The states and mask of each output of the fusion.
        modality_mask: `[rows, modalities]`, true where a row has a modality of the config.
        no_input: `[rows]`, true where a row has no modality.
        auxiliary_loss: What the fusion and a registered head add to the loss.
        member_outputs: In an ensemble, the `EncoderOutput` of each member.
    """

    def __init__(
        self,
        states: ModalityStates,
        modality_mask: Tensor,
        auxiliary_loss: Tensor | float = 0.0,
        member_outputs: Sequence["EncoderOutput"] = (),
    ) -> None:
        self.states = states
        self.modality_mask = modality_mask
        self.no_input = ~modality_mask.any(1)
        self.auxiliary_loss = auxiliary_loss
        self.member_outputs = member_outputs
        self._cache: dict[tuple[nn.Module, str, bool], object] = {}

    @property
    def row_count(self) -> int:
        return self.no_input.shape[0]

    def get_cached[T](self, module: nn.Module, name: str, compute: Callable[[], T]) -> T:
        """Return the value that `module` has cached as `name`, and call `compute` if there is none.

        A value that was computed without gradients is not reused with them.
        """
        key = (module, name, torch.is_grad_enabled())
        if key not in self._cache:
            self._cache[key] = compute()
        return cast(T, self._cache[key])


def cache_per_batch[H: nn.Module, T](method: Callable[[H, EncoderOutput], T]) -> Callable[[H, EncoderOutput], T]:
    """Decorate a method of a head so that it runs once for each `EncoderOutput`."""

    @wraps(method)
    def get_result(head: H, encoder_output: EncoderOutput) -> T:
        return encoder_output.get_cached(head, method.__name__, lambda: method(head, encoder_output))

    return get_result


class SetPrediction(NamedTuple):
    """The result of `Head.predict_sets`."""

    probabilities: Tensor  # [rows, labels] marginals
    multi_hot: Tensor  # [rows, labels] booleans, selected by the decision rule
    top_sets: Tensor  # [rows, at most top_k, labels] booleans, the most probable first
    top_set_probabilities: Tensor  # [rows, at most top_k], 0 where a row has fewer sets
    coverage: Tensor  # [rows]
    confidence: Tensor  # [rows]


class Head(nn.Module):
    """The base class of heads. It treats labels, and groups, as independent given `compute_logits`.

    A subclass implements `compute_logits`. One that models dependencies between labels also overrides
    `compute_objective`, `compute_set_log_prob` and `compute_distribution`.
    """

    def __init__(self, config: MMS2SConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def label_space(self) -> LabelSpace:
        """The label space on the device of this head."""
        tensor = next(self.parameters(), next(self.buffers(), None))
        return get_label_space(self.config, CPU_DEVICE if tensor is None else tensor.device)

    @property
    def exact_labels(self) -> float:
        """The size of the largest set whose `compute_log_prob` is exact."""
        return math.inf

    @property
    def has_direct_marginals(self) -> bool:
        """Whether `compute_logits` gives the marginals. If not, it approximates those of `compute_distribution`."""
        return True

    def compute_logits(self, encoder_output: EncoderOutput) -> Tensor:
        """Return `[rows, labels]` logits: the input of a sigmoid, or within a group that of a softmax."""
        raise NotImplementedError(f"{type(self).__name__} must implement compute_logits(encoder_output).")

    def compute_pooled_output(self, encoder_output: EncoderOutput) -> Tensor:
        """Return one `[rows, size]` embedding for each row."""
        states, masks = zip(*encoder_output.states.values(), strict=True)
        return masked_mean(torch.cat(states, 1), torch.cat(masks, 1))

    def compute_objective(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        """Return the `[rows]` values that training maximizes."""
        logits = self.compute_calibrated_logits(encoder_output)
        return self.label_space.compute_log_likelihood(logits, targets, self.config.negative_gamma)

    def compute_set_log_prob(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        """Return the `[rows]` log probabilities of `targets`, or lower bounds above `exact_labels` labels."""
        return self.label_space.compute_log_likelihood(self.compute_calibrated_logits(encoder_output), targets)

    def compute_distribution(self, encoder_output: EncoderOutput) -> SetDistribution:
        """Return the most probable sets and the marginals."""
        label_space = self.label_space
        positive, negative = label_space.compute_label_log_probs(self.compute_calibrated_logits(encoder_output))
        return compute_independent_distribution(positive, negative, label_space, self.config.search_width)

    def find_top_sets(self, encoder_output: EncoderOutput, top_k: int) -> SetDistribution:
        """Like `compute_distribution`, but only the first `top_k` sets and the marginals need to be accurate."""
        return self.compute_distribution(encoder_output)

    def calibrate_logits(self, logits: Tensor, no_input: Tensor) -> Tensor:
        """Apply `config.calibration` to `[n, labels]` logits, except in training and where `[n]` `no_input` is true."""
        calibration = self.config.calibration
        if self.training or not calibration:
            return logits
        scale, bias = to_device(np.array([calibration["scale"], calibration["bias"]], np.float32), logits.device)
        return logits.where(no_input[:, None], logits * scale + bias)

    def calibrate_step_logits(self, logits: Tensor, no_input: Tensor) -> Tensor:
        """Calibrate the log-odds of each label against the stop token, in `[n, labels + 1]` logits of one step."""
        if self.training or not self.config.calibration:
            return logits
        return F.pad(self.calibrate_logits(logits[:, :-1] - logits[:, -1:], no_input), (0, 1))

    def compute_calibrated_logits(self, encoder_output: EncoderOutput) -> Tensor:
        """Return `compute_logits` after the calibration."""
        return self.calibrate_logits(self.compute_logits(encoder_output), encoder_output.no_input)

    def compute_marginals(self, encoder_output: EncoderOutput) -> Tensor:
        """Return the `[rows, labels]` probability of each label."""
        if not self.has_direct_marginals:
            return self.compute_distribution(encoder_output).marginals
        return self.label_space.compute_label_log_probs(self.compute_calibrated_logits(encoder_output))[0].exp()

    def compute_log_prob(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        """Return `compute_set_log_prob`, with -inf for a row that does not have exactly one label in each group."""
        log_probs = self.compute_set_log_prob(encoder_output, targets)
        return log_probs.masked_fill(to_device(targets.invalid_groups.any(1), log_probs.device), -torch.inf)

    def compute_outputs(self, encoder_output: EncoderOutput, search: bool = True) -> tuple[Tensor, Tensor | None]:
        """Compute the `logits` and `probabilities` of the model's `forward`.

        Args:
            encoder_output: The output of the fusion.
            search: Whether a head without direct marginals searches for them, at several times the cost of a step.

        Returns:
            The `[rows, labels]` log-odds and their sigmoid. If a search is needed and skipped, the log-odds are an
            approximation and the probabilities are None.
        """
        log_odds = self.label_space.compute_log_odds(self.compute_calibrated_logits(encoder_output))
        if self.has_direct_marginals:
            return log_odds, log_odds.sigmoid()
        if not search:
            return log_odds, None
        with torch.no_grad():
            marginals = self.compute_marginals(encoder_output)
        # A straight-through estimator: the value of the search with the gradient of the approximation.
        return marginals.logit(1e-7) + (log_odds - log_odds.detach()), marginals

    def predict_sets(self, encoder_output: EncoderOutput, rule: DecisionRule, top_k: int) -> SetPrediction:
        """Select a set for each row, and list the most probable sets. Sets are searched only if something needs them.

        Args:
            encoder_output: The output of the fusion.
            rule: The decision rule.
            top_k: The maximum number of sets to list for each row.

        Raises:
            ValueError: `top_k` is negative.
        """
        if top_k < 0:
            raise ValueError(f"top_k must be 0 or more, not {top_k}.")
        if rule.select_set or not self.has_direct_marginals:
            distribution = self.compute_distribution(encoder_output)
        elif top_k:
            distribution = self.find_top_sets(encoder_output, top_k)
        else:
            marginals = self.compute_marginals(encoder_output)
            no_sets = marginals[:, None][:, :0].bool()
            distribution = SetDistribution(no_sets, marginals[:, :0], marginals, torch.ones_like(marginals[:, 0]))
        marginals = distribution.marginals
        multi_hot = rule.apply(marginals, distribution, self.label_space, self.config, encoder_output.modality_mask)
        top_sets, top_set_probabilities = _select_top_sets(distribution, top_k, rule.metric == "exact_match")
        confidence = compute_confidence(multi_hot, marginals)
        return SetPrediction(marginals, multi_hot, top_sets, top_set_probabilities, distribution.coverage, confidence)


def find_independent_sets(logits: Tensor, label_space: LabelSpace, top_k: int) -> SetDistribution:
    """Return the `top_k` most probable sets of independent labels and groups. The result is exact, so coverage is 1."""
    distribution = compute_independent_distribution(*label_space.compute_label_log_probs(logits), label_space, top_k)
    return distribution._replace(coverage=torch.ones_like(distribution.coverage))


def _select_top_sets(distribution: SetDistribution, top_k: int, keep_first: bool) -> tuple[Tensor, Tensor]:
    """Return the `top_k` sets and their probabilities, scaled down where they contradict the marginals.

    A marginal head and its decoder are separate estimates. After the scaling, the sets that contain a label sum to at
    most its marginal, and the other sets to at most its complement. A consistent distribution is unchanged. With
    `keep_first`, the first set stays first, because the decision rule has selected it.
    """
    sets, probabilities, marginals, _ = distribution
    if not top_k:
        return sets[:, :0], probabilities[:, :0]
    mass_with_label = (probabilities[..., None] * sets).sum(1)
    mass_without_label = probabilities.sum(1, keepdim=True) - mass_with_label
    scale_with_label = marginals / mass_with_label.clamp_min(1e-30)
    scale_without_label = (1 - marginals + 1e-6) / mass_without_label.clamp_min(1e-30)  # 1e-6 covers rounding errors
    scales = torch.where(sets, scale_with_label[:, None], scale_without_label[:, None]).amin(-1).clamp_max(1)
    probabilities = probabilities * scales
    if keep_first:
        probabilities = probabilities.minimum(probabilities[:, :1])
    probabilities, order = probabilities.sort(dim=1, descending=True, stable=True)
    return gather_sets(sets, order[:, :top_k]), probabilities[:, :top_k]


def apply_decision_rule(
    marginals: Tensor, rule: DecisionRule, config: MMS2SConfig, modality_mask: Tensor | None = None
) -> Tensor:
    """Call `rule.apply` on `[rows, labels]` marginals of independent labels and groups."""
    label_space = get_label_space(config, marginals.device)
    distribution = None
    if rule.select_set:
        positive = marginals.log()
        negative = (-marginals).log1p()
        distribution = compute_independent_distribution(positive, negative, label_space, config.search_width)
    return rule.apply(marginals, distribution, label_space, config, modality_mask)


class ModuleHead(Head):
    """Wraps a registered `nn.Module` that returns logits. A row with no modality gets `prior_logits`."""

    prior_logits: Tensor

    def __init__(self, config: MMS2SConfig, module: nn.Module) -> None:
        super().__init__(config)
        self.module = module
        self.register_buffer("prior_logits", torch.zeros(len(config.labels)))

    @cache_per_batch
    def compute_logits(self, encoder_output: EncoderOutput) -> Tensor:
        output = self.module(encoder_output.states)
        logits, loss = output if isinstance(output, tuple) else (output, 0.0)
        expected_shape = [encoder_output.row_count, self.prior_logits.shape[0]]
        if list(logits.shape) != expected_shape:
            raise ValueError(f"The head must return logits of shape {expected_shape}, not {list(logits.shape)}.")
        encoder_output.auxiliary_loss = encoder_output.auxiliary_loss + loss
        return logits.float().where(~encoder_output.no_input[:, None], self.prior_logits)


class EnsembleHead(Head):
    """The mean of the distributions of `members`, which are whole models with the same modalities and labels.

    Runs from different seeds order their hidden units differently, so their weights cannot be averaged.
    """

    def __init__(self, config: MMS2SConfig, members: Sequence[nn.Module]) -> None:
        super().__init__(config)
        self.members = nn.ModuleList(members)

    @property
    def member_heads(self) -> list[Head]:
        return [cast(Head, member.head) for member in self.members]

    @property
    def exact_labels(self) -> float:
        return min(head.exact_labels for head in self.member_heads)

    def combine_outputs(self, member_outputs: Sequence[EncoderOutput]) -> EncoderOutput:
        """Return the ensemble's `EncoderOutput`. Its states, like its pooled output, are those of the first member."""
        return EncoderOutput(member_outputs[0].states, member_outputs[0].modality_mask, member_outputs=member_outputs)

    def iterate_members(self, encoder_output: EncoderOutput) -> Iterator[tuple[Head, EncoderOutput]]:
        """Yield the head and the `EncoderOutput` of each member."""
        return zip(self.member_heads, encoder_output.member_outputs, strict=True)

    def compute_pooled_output(self, encoder_output: EncoderOutput) -> Tensor:
        head, member_output = next(self.iterate_members(encoder_output))
        return head.compute_pooled_output(member_output)

    @cache_per_batch
    def compute_logits(self, encoder_output: EncoderOutput) -> Tensor:
        marginals = [head.compute_marginals(output) for head, output in self.iterate_members(encoder_output)]
        return self._average_marginals(marginals)

    def _average_marginals(self, marginals: Sequence[Tensor]) -> Tensor:
        """Return the logits of the mean of `marginals`."""
        return self.label_space.convert_to_logits(torch.stack(list(marginals)).mean(0).clamp(1e-7, 1 - 1e-7))

    def compute_objective(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        objectives = [head.compute_objective(output, targets) for head, output in self.iterate_members(encoder_output)]
        return torch.stack(objectives).mean(0)

    def compute_set_log_prob(self, encoder_output: EncoderOutput, targets: Targets) -> Tensor:
        log_probs = [
            head.compute_set_log_prob(output, targets) for head, output in self.iterate_members(encoder_output)
        ]
        return torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))

    def compute_distribution(self, encoder_output: EncoderOutput) -> SetDistribution:
        """Return every set that a member finds, with its mean probability."""
        distributions = [head.compute_distribution(output) for head, output in self.iterate_members(encoder_output)]
        member_sets, member_probabilities, member_marginals, coverages = zip(*distributions, strict=True)
        # This fills the cache of `compute_logits`, so that no member searches twice.
        encoder_output.get_cached(self, "compute_logits", lambda: self._average_marginals(member_marginals))
        sets = torch.cat(member_sets, 1)
        probabilities = torch.cat(member_probabilities, 1) / len(distributions)
        hash_order, (probabilities,) = merge_duplicates(self.label_space.hash_sets(sets), probabilities)
        probabilities, order = probabilities.sort(dim=1, descending=True, stable=True)
        sets = gather_sets(sets, hash_order.gather(1, order))
        marginals = self.compute_marginals(encoder_output)
        return SetDistribution(sets, probabilities, marginals, torch.stack(coverages).mean(0))

"""Stacked generalization for few rows: a ridge regression on each view, then a logistic regression on their scores.

The logistic regression sees only scores of rows that the ridge regressions held out, so it learns how reliable each
view is. Its weights have a prior that labels share, so a label without a positive row still gets useful weights. Each
single-label group has a prior of its own, since one group may depend on the text and another on the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional as F

from ..data.schema import IGNORE_INDEX
from ..model.labels import LabelSpace, Targets
from .calibration import minimize_loss

RIDGE_PENALTY = 0.5  # As a fraction of the rows' mean squared norm. It suits the features of pretrained encoders.
RIDGE_PENALTY_CANDIDATES = (0.1, 0.5, 2.5, 12.5, 62.5)
MAX_HELD_OUT_GROUP_SIZE = 2048
MAX_LOGISTIC_CELLS = 150_000  # Rows times labels. Above it, the logistic regression is fitted on a sample.

# The priors of the logistic regression, for scores of unit standard deviation.
SHARED_WEIGHT_MEAN = 0.3
SHARED_WEIGHT_STD = 0.5
LABEL_WEIGHT_STD = 0.3
SHARED_BIAS_STD = 5.0
LABEL_BIAS_STD = 1.0
# A held-out score is anti-correlated with the label when a similar training row has the opposite label. A negative
# weight would reward that and invert the model, and a zero weight would ignore the training labels.
MIN_VIEW_WEIGHT = 0.1

NEAR_DUPLICATE_JACCARD = 0.66  # Of word bigrams. A prefix such as "RT" changes a short text's embedding considerably.
NEAR_DUPLICATE_COSINE = 0.8
NEAR_DUPLICATE_MIN_SIZE = 32  # In fewer dimensions, unrelated rows are that similar by chance.
NEAR_DUPLICATE_NEIGHBOR_COUNT = 10
SIMILARITY_CHUNK_SIZE = 512


class RowFeatures(NamedTuple):
    """One vector per row, undefined where the row lacks the modality that it comes from."""

    values: Tensor  # [rows, size] for a view, [rows, labels] for a score
    is_present: Tensor  # [rows]

    def compute_mean(self, row_indices: Tensor) -> Tensor:
        present_values = self.values[row_indices[self.is_present[row_indices]]]
        return present_values.sum(0) / max(1, len(present_values))

    def center_rows(self, row_indices: Tensor, mean: Tensor) -> Tensor:
        return (self.values[row_indices] - mean) * self.is_present[row_indices, None]


@dataclass
class StackingInputs:
    """The inputs of both stages.

    Attributes:
        views: The features to regress on.
        penalties: The ridge penalty of each view.
        scores: They already have one value per label, and are only weighted.
    """

    views: list[RowFeatures]
    penalties: list[float]
    scores: list[RowFeatures]


class LinearTerm(NamedTuple):
    weight: Tensor  # [size, labels] for a view, [labels] for a score
    mean: Tensor


@dataclass
class StackedModel:
    """Both stages, collapsed into one linear term for each view and each score."""

    views: list[LinearTerm]
    scores: list[LinearTerm]
    bias: Tensor

    def compute_logits(self, inputs: StackingInputs, row_indices: Tensor) -> Tensor:
        logits = self.bias
        for view, term in zip(inputs.views, self.views, strict=True):
            logits = logits + view.center_rows(row_indices, term.mean) @ term.weight
        for score, term in zip(inputs.scores, self.scores, strict=True):
            logits = logits + score.center_rows(row_indices, term.mean) * term.weight
        return logits


def fit_stacked_model(
    inputs: StackingInputs, targets: np.ndarray, group_ids: np.ndarray, label_space: LabelSpace, row_indices: Tensor
) -> StackedModel:
    """Fit both stages on the rows `row_indices`.

    Args:
        inputs: The views and scores of all rows.
        targets: [all rows, labels] hard or soft labels, with `IGNORE_INDEX` where a label is not annotated.
        group_ids: [all rows]. The ridge regressions hold out the rows of a group together.
        label_space: The model's labels and single-label groups.
        row_indices: The training rows.
    """
    targets = targets[row_indices.numpy()]
    group_ids = group_ids[row_indices.numpy()]
    imputed_targets = _impute_targets(targets)

    view_terms = []
    held_out_scores = []
    for view, penalty in zip(inputs.views, inputs.penalties, strict=True):
        mean = view.compute_mean(row_indices)
        ridge_weight, view_scores = fit_ridge(view.center_rows(row_indices, mean), imputed_targets, group_ids, penalty)
        view_terms.append(LinearTerm(ridge_weight, mean))
        held_out_scores.append(view_scores)
    score_means = [score.compute_mean(row_indices) for score in inputs.scores]
    for score, mean in zip(inputs.scores, score_means, strict=True):
        held_out_scores.append(score.center_rows(row_indices, mean))

    weights, bias = _fit_logistic_regression(torch.stack(held_out_scores, -1), len(view_terms), targets, label_space)
    view_weights, score_weights = weights.T.split([len(view_terms), len(score_means)])
    return StackedModel(
        [LinearTerm(term.weight * weight, term.mean) for term, weight in zip(view_terms, view_weights, strict=True)],
        [LinearTerm(weight, mean) for weight, mean in zip(score_weights, score_means, strict=True)],
        bias,
    )


def _impute_targets(targets: np.ndarray) -> Tensor:
    """Replace `IGNORE_INDEX` by the label's mean."""
    is_annotated = targets != IGNORE_INDEX
    label_means = (targets * is_annotated).sum(0) / is_annotated.sum(0).clip(1)
    return torch.from_numpy(np.where(is_annotated, targets, label_means)).float()


def select_ridge_penalty(view: RowFeatures, targets: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the one of `RIDGE_PENALTY_CANDIDATES` whose held-out scores correlate best with `targets`."""
    row_indices = torch.arange(len(targets))
    centered_view = view.center_rows(row_indices, view.compute_mean(row_indices))
    imputed_targets = _impute_targets(targets)

    def compute_correlation(penalty: float) -> float:
        _, scores = fit_ridge(centered_view, imputed_targets, group_ids, penalty)
        return F.cosine_similarity(scores.flatten(), (imputed_targets - imputed_targets.mean(0)).flatten(), 0).item()

    return max(RIDGE_PENALTY_CANDIDATES, key=compute_correlation)


def fit_ridge(view: Tensor, targets: Tensor, group_ids: np.ndarray, relative_penalty: float) -> tuple[Tensor, Tensor]:
    """Fit a ridge regression on the centered [rows, size] `view`, with a penalty relative to its mean squared norm.

    With the hat matrix H and the residuals r, a held-out group's residuals are (I - H)⁻¹ r on its own rows and columns.

    Returns:
        The [size, labels] weights, and the [rows, labels] leave-one-group-out predictions without their intercept.
    """
    row_count, size = view.shape
    penalty = relative_penalty * view.square().sum().item() / max(1, row_count)
    if row_count < 2 or not penalty > 1e-12:
        return torch.zeros(size, targets.shape[1]), torch.zeros_like(targets)
    is_dual = row_count < size
    gram = view @ view.T if is_dual else view.T @ view
    gram.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram.double())).float()
    influence = inverse @ view if is_dual else view @ inverse  # [rows, size]: each row's effect on the weights
    targets = targets - targets.mean(0)
    weights = influence.T @ targets
    residuals = targets - view @ weights

    leverage = 1 / row_count + (view * influence).sum(1, keepdim=True)
    held_out_residuals = residuals / (1 - leverage).clamp_min(1e-4)
    intercepts = -targets / (row_count - 1)  # The mean target of the other rows.
    order = np.argsort(group_ids, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(group_ids[order])) + 1):
        # A larger group would leave too few rows or take too long, so its rows are held out one by one.
        if 1 < len(members) <= min(row_count / 2, MAX_HELD_OUT_GROUP_SIZE):
            hat_matrix = view[members] @ influence[members].T + 1 / row_count
            held_out_residuals[members] = torch.linalg.solve(torch.eye(len(members)) - hat_matrix, residuals[members])
            intercepts[members] = -targets[members].sum(0) / (row_count - len(members))
    return weights, targets - held_out_residuals - intercepts


def _fit_logistic_regression(
    scores: Tensor, view_count: int, targets: np.ndarray, label_space: LabelSpace
) -> tuple[Tensor, Tensor]:
    """Return the non-negative [labels, terms] weights of the [rows, labels, terms] `scores`, and each label's bias.

    The first `view_count` terms come from ridge regressions, and their weights are at least `MIN_VIEW_WEIGHT`.
    """
    _, label_count, term_count = scores.shape
    sample_indices = np.random.default_rng(0).permutation(len(targets))[: max(500, MAX_LOGISTIC_CELLS // label_count)]
    scores = scores[sample_indices.tolist()]
    sample_targets = Targets.from_labels(targets[sample_indices], label_space)
    # [labels, blocks]. A block is a single-label group, or else all the labels outside the groups.
    block_mask = torch.cat([label_space.multi_label_mask[None], label_space.group_mask])
    block_mask = block_mask[block_mask.any(1)].T.float()
    score_std = (block_mask @ (block_mask / block_mask.sum(0)).T @ scores.square().mean(0)).sqrt()
    score_scale = torch.where(score_std > 1e-6, 1 / score_std, 0)
    # The parameters are in units of their prior's standard deviation, which conditions the problem well.
    shared_count = block_mask.shape[1] * term_count
    sizes = [shared_count, label_count * term_count, 1, label_count]

    def unpack_parameters(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights, the biases and the negative log prior."""
        shared_offsets, label_weights, shared_bias, label_biases = parameters.float().split(sizes)
        weights = LABEL_WEIGHT_STD * label_weights.view(label_count, term_count)
        shared_weights = SHARED_WEIGHT_MEAN + SHARED_WEIGHT_STD * block_mask @ shared_offsets.view(-1, term_count)
        label_offsets = (weights - shared_weights) / LABEL_WEIGHT_STD
        penalty = torch.cat([shared_offsets, label_offsets.flatten(), shared_bias, label_biases]).square().sum() / 2
        return weights * score_scale, SHARED_BIAS_STD * shared_bias + LABEL_BIAS_STD * label_biases, penalty

    def compute_loss(parameters: Tensor) -> Tensor:
        weights, bias, penalty = unpack_parameters(parameters)
        logits = (scores * weights).sum(-1) + bias
        return penalty - label_space.compute_log_likelihood(logits, sample_targets).double().sum()

    min_weights = np.where(np.arange(term_count) < view_count, MIN_VIEW_WEIGHT, 0)
    lower_bounds = np.full(sum(sizes), -np.inf)
    lower_bounds[:shared_count] = -SHARED_WEIGHT_MEAN / SHARED_WEIGHT_STD
    weight_slice = slice(shared_count, shared_count + label_count * term_count)
    lower_bounds[weight_slice] = np.tile(min_weights, label_count) / LABEL_WEIGHT_STD
    initial_parameters = np.zeros(sum(sizes))
    initial_parameters[weight_slice] = SHARED_WEIGHT_MEAN / LABEL_WEIGHT_STD
    parameters = minimize_loss(compute_loss, initial_parameters, lower_bounds, np.inf, tolerance=1e-5)
    weights, bias, _ = unpack_parameters(parameters)
    return weights, bias


def assign_folds(group_ids: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Assign each row to one of at most `fold_count` folds of similar size. Only a sole group is split."""
    if not np.ptp(group_ids):
        group_ids = np.arange(len(group_ids))
    _, group_indices, group_sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    shuffled_groups = np.random.default_rng(seed).permutation(len(group_sizes))
    group_folds = np.zeros_like(group_sizes)
    fold_sizes = np.zeros(fold_count)
    for group in shuffled_groups[np.argsort(-group_sizes[shuffled_groups], kind="stable")]:
        group_folds[group] = fold_sizes.argmin()
        fold_sizes[group_folds[group]] += group_sizes[group]
    return group_folds[group_indices]


def merge_near_duplicate_groups(
    group_ids: np.ndarray, views: list[RowFeatures], labels: np.ndarray, words: Sequence[Sequence[str]] = ()
) -> np.ndarray:
    """Merge the groups of rows that have nearly the same `words`, or whose centered `views` are nearly parallel.

    A merge is skipped if it would put more than half, and more than two, of a label's positive rows in one group. Such
    rows are what the label looks like, and holding them out together would leave nothing to learn it from.

    Args:
        group_ids: [rows] group of each row, from 0.
        views: One view for each modality that identifies a row.
        labels: [rows, labels] hard labels.
        words: The words of each row, if text is the only modality that identifies it.

    Returns:
        [rows] group ids.
    """
    group_ids = group_ids.copy()
    positive_counts = np.zeros((group_ids.max() + 1, labels.shape[1]), np.int32)
    np.add.at(positive_counts, group_ids, labels == 1)
    max_counts = np.maximum(2, positive_counts.sum(0) / 2)
    for first_row, second_row in _find_similar_text_pairs(words) + _find_near_duplicate_pairs(views):
        first_group = group_ids[first_row]
        second_group = group_ids[second_row]
        merged_counts = positive_counts[first_group] + positive_counts[second_group]
        is_shared = (positive_counts[first_group] > 0) & (positive_counts[second_group] > 0)
        if first_group != second_group and not (is_shared & (merged_counts > max_counts)).any():
            group_ids[group_ids == second_group] = first_group
            positive_counts[first_group] = merged_counts
    return group_ids


def _find_similar_text_pairs(words: Sequence[Sequence[str]]) -> list[list[int]]:
    """Return the pairs of row indices whose word bigrams have a Jaccard index of at least `NEAR_DUPLICATE_JACCARD`."""
    bigram_ids: dict[tuple[str, str], int] = {}
    id_lists = [[bigram_ids.setdefault(bigram, len(bigram_ids)) for bigram in set(pairwise(row))] for row in words]
    if not bigram_ids:
        return []
    sizes = np.array([len(ids) for ids in id_lists])
    column_indices = [bigram_id for ids in id_lists for bigram_id in ids]
    matrix = csr_array((np.ones(sizes.sum()), column_indices, np.cumsum([0, *sizes])))
    pairs = []
    for start in range(0, len(words), SIMILARITY_CHUNK_SIZE):
        overlaps = (matrix[start : start + SIMILARITY_CHUNK_SIZE] @ matrix.T).tocoo()
        first_rows = overlaps.row + start
        jaccard = overlaps.data / (sizes[first_rows] + sizes[overlaps.col] - overlaps.data)
        is_pair = (jaccard >= NEAR_DUPLICATE_JACCARD) & (first_rows < overlaps.col)
        pairs += np.stack([first_rows[is_pair], overlaps.col[is_pair]], 1).tolist()
    return sorted(pairs)


def _find_near_duplicate_pairs(views: list[RowFeatures]) -> list[list[int]]:
    """Return the pairs of row indices whose mean cosine over the views is high, in order of decreasing cosine."""
    views = [view for view in views if view.values.shape[1] >= NEAR_DUPLICATE_MIN_SIZE]
    if not views:
        return []
    row_indices = torch.arange(len(views[0].values))
    directions = [F.normalize(view.center_rows(row_indices, view.compute_mean(row_indices)), dim=1) for view in views]
    embeddings = F.normalize(torch.cat(directions, 1), dim=1)
    neighbor_count = min(NEAR_DUPLICATE_NEIGHBOR_COUNT, len(row_indices))
    pairs = []
    cosines = []
    for chunk in row_indices.split(SIMILARITY_CHUNK_SIZE):
        chunk_cosines, neighbors = (embeddings[chunk] @ embeddings.T).topk(neighbor_count)
        is_pair = (chunk_cosines > NEAR_DUPLICATE_COSINE) & (neighbors != chunk[:, None])
        pairs.append(torch.stack([chunk[:, None].expand_as(neighbors)[is_pair], neighbors[is_pair]], 1))
        cosines.append(chunk_cosines[is_pair])
    return torch.cat(pairs)[torch.cat(cosines).argsort(descending=True, stable=True)].tolist()

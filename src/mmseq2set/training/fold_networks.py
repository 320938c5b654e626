"""A network with one hidden layer for a table of features, and its cross-validation.

The networks of all folds, and the one on all rows, are trained together in batched matrix products. That takes a
fraction of the time of the training loop for one model, so the probe can afford to weigh the network by its
out-of-fold logits.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.schema import IGNORE_INDEX
from ..model.labels import LabelSpace, Targets
from .calibration import compute_brier_loss, compute_probabilities

HIDDEN_SIZE = 64
BATCH_SIZE = 512
MAX_STEPS = 300
EVAL_STEPS = 10
EARLY_STOPPING_STEPS = 30
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1
INPUT_DROPOUT = 0.1
# The weight of a group lasso on each feature's weights, times the square root of the row count. It removes the columns
# that carry no information, which neither a ridge regression nor weight decay does.
FEATURE_PENALTY = 0.2


class NetworkWeights(NamedTuple):
    """The weights of one network, or of several along a first dimension."""

    hidden_weight: Tensor  # [size, HIDDEN_SIZE]
    hidden_bias: Tensor  # [1, HIDDEN_SIZE]
    output_weight: Tensor  # [HIDDEN_SIZE, labels]
    output_bias: Tensor  # [1, labels]

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the [rows, labels] logits of each network for [rows, size] features."""
        return F.gelu(features @ self.hidden_weight + self.hidden_bias) @ self.output_weight + self.output_bias


def train_fold_networks(
    features: Tensor, targets: np.ndarray, folds: np.ndarray, label_space: LabelSpace, seed: int
) -> tuple[NetworkWeights, Tensor]:
    """Train a network without each fold and one on all rows, for the number of steps that is best out of fold.

    Args:
        features: [rows, size] standardized features.
        targets: [rows, labels] hard or soft labels, with `IGNORE_INDEX` where a label is not annotated.
        folds: [rows] fold of each row, from 0.
        label_space: The model's labels and single-label groups.
        seed: The seed of the initial weights, the batches and the dropout.

    Returns:
        The network that was trained on all rows, and the [rows, labels] out-of-fold logits.
    """
    row_count, size = features.shape
    generator = torch.Generator().manual_seed(seed)
    network_count = int(folds.max()) + 2
    is_training_row = torch.from_numpy(folds != np.arange(network_count)[:, None])  # [networks, rows]
    networks = _initialize_networks(network_count, size, targets, label_space, generator)
    optimizer = torch.optim.AdamW(networks, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    best_loss = np.inf
    best_step = 0
    for step in range(1, MAX_STEPS + 1):
        row_indices = torch.randperm(row_count, generator=generator)[:BATCH_SIZE]
        is_kept = torch.rand(len(row_indices), size, generator=generator) >= INPUT_DROPOUT
        batch_targets = Targets.from_labels(np.tile(targets[row_indices.numpy()], (network_count, 1)), label_space)
        row_weights = F.normalize(is_training_row[:, row_indices].float(), p=1).flatten()
        with torch.enable_grad():
            logits = networks.compute_logits(features[row_indices] * is_kept / (1 - INPUT_DROPOUT))
            log_likelihoods = label_space.compute_log_likelihood(logits.flatten(0, 1), batch_targets)
            penalty = FEATURE_PENALTY * row_count**-0.5 * networks.hidden_weight.norm(dim=2).sum()
            (penalty - log_likelihoods @ row_weights).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % EVAL_STEPS:
            continue

        held_out_logits = torch.zeros(targets.shape)
        for fold in range(network_count - 1):
            is_held_out = ~is_training_row[fold]
            network = _extract_network(networks, fold, label_space)
            held_out_logits[is_held_out] = network.compute_logits(features[is_held_out])
        loss = compute_brier_loss(compute_probabilities(held_out_logits, label_space), targets)
        if loss < best_loss:
            best_loss = loss
            best_step = step
            best_result = (_extract_network(networks, -1, label_space), held_out_logits)
        elif step - best_step >= EARLY_STOPPING_STEPS:
            break
    return best_result


def _initialize_networks(
    network_count: int, size: int, targets: np.ndarray, label_space: LabelSpace, generator: torch.Generator
) -> NetworkWeights:
    """Return identical networks that predict each label's rate. From the same start, their logits stay comparable."""
    is_annotated = targets != IGNORE_INDEX
    label_rates = torch.from_numpy(((targets * is_annotated).sum(0) + 0.5) / (is_annotated.sum(0) + 1)).float()
    weights = (
        torch.randn(size, HIDDEN_SIZE, generator=generator) * 0.5 * size**-0.5,
        torch.randn(1, HIDDEN_SIZE, generator=generator) * 0.3,
        torch.zeros(HIDDEN_SIZE, len(label_rates)),
        label_space.convert_to_logits(label_rates)[None],
    )
    return NetworkWeights(*(weight.repeat(network_count, 1, 1).requires_grad_() for weight in weights))


def _extract_network(networks: NetworkWeights, index: int, label_space: LabelSpace) -> NetworkWeights:
    """Return a copy of one network, whose logits sum to 0 in each single-label group, where their offset is free."""
    hidden_weight, hidden_bias, output_weight, output_bias = (weight[index].detach().clone() for weight in networks)
    for weight in (output_weight, output_bias):
        weight.sub_(label_space.expand_groups(label_space.sum_by_group(weight) / label_space.group_mask.sum(1)))
    return NetworkWeights(hidden_weight, hidden_bias, output_weight, output_bias)

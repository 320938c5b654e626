"""Combines a linear probe with a trained network, and selects one of the three on the validation split.

The two overfit differently, so a weighted mean of their logits is usually better than either.
"""

import copy
import logging
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import nn

from ..data.dataset import PreparedData
from ..data.schema import IGNORE_INDEX
from ..evaluation.out_of_fold import OutOfFoldPredictions
from ..model.configuration_mms2s import MMS2SConfig
from ..model.conversion import transfer_network
from ..model.linear_probe import LinearProbeHead
from ..model.modeling_mms2s import MMS2SModel
from .arguments import TrainingConfig
from .calibration import HeldOutResult, HeldOutSplit, compute_probabilities, fit_calibration
from .linear_probe import LinearProbeTrainer

logger = logging.getLogger(__name__)

NETWORK_WEIGHT_CANDIDATES = (0.25, 0.5, 0.75)
# A combination is calibrated on the validation split alone, whereas a probe has the out-of-fold scores of all rows.
COMBINATION_MIN_VALIDATION_ROWS = 100


class CombinationTrainer(LinearProbeTrainer):
    """Fits a probe without a parent on train and validation, and adds the logits of `network` to its head.

    Only the validation rows are held out from `network`, so only they give the estimate and the calibration.

    Args:
        data: The data set.
        args: The run's settings.
        network: A default network that was trained on the train split of `data`.
        network_validation: Its uncalibrated predictions for the validation split.
    """

    def __init__(
        self, data: PreparedData, args: TrainingConfig, network: MMS2SModel, network_validation: HeldOutSplit
    ) -> None:
        super().__init__(data, ["train", "validation"], replace(args, use_starter=False), config=network.config)
        self.network = network
        self.held_out_indices = np.arange(len(data.split("train")), len(self.dataset))
        label_space = self.probe.label_space
        probe_logits, network_logits = (
            label_space.convert_to_logits(torch.from_numpy(probabilities).double().clamp(1e-30, 1 - 3e-8))
            for probabilities in (self.validation_probabilities, network_validation.probabilities)
        )
        candidates = {
            weight: compute_probabilities(probe_logits.lerp(network_logits, weight), label_space)
            for weight in NETWORK_WEIGHT_CANDIDATES
        }
        targets = network_validation.dataset.targets
        self.network_weight = min(
            candidates, key=lambda weight: _compute_row_losses(network.config, candidates[weight], targets).mean()
        )
        self.combined_probabilities = candidates[self.network_weight]

    def cross_validate(self) -> HeldOutSplit:
        """Return the validation rows, with the probabilities of a combination that is fitted on the train split."""
        return HeldOutSplit(self.build_held_out_dataset(), self.combined_probabilities)

    def summarize_cross_validation(self, split: HeldOutSplit, result: HeldOutResult) -> dict[str, object]:
        return super().summarize_cross_validation(split, result) | {"strategy": "combination"}

    def collect_out_of_fold(self, result: HeldOutResult) -> OutOfFoldPredictions:
        """Return the combination's probabilities for the validation rows, and the probe's own for the train rows."""
        probabilities = self.probe.predict_out_of_fold()
        probabilities[self.held_out_indices] = result.probabilities
        return super().collect_out_of_fold(result._replace(probabilities=probabilities))

    @torch.no_grad()
    def fit_model(self) -> MMS2SModel:
        """Return a probe whose logits are the weighted mean of its own and the network's."""
        probe_model = self.probe.fit_model()
        for weight in self.probe.get_label_weights():
            weight.mul_(1 - self.network_weight)
        config = copy.deepcopy(probe_model.config)
        config.head_options["network"] = config.modality_names
        model = MMS2SModel(config, probe_model.encoders).eval()
        transfer_network(self.network, model)
        model.load_state_dict(probe_model.state_dict(), strict=False)

        network = cast(LinearProbeHead, model.head).network
        assert network is not None
        for module, backbone, source in zip(network.projections, model.backbones, self.network.backbones, strict=True):
            # The network standardizes by the train split, and the probe by both splits.
            projection = cast(nn.Linear, module)
            projection.bias.add_(projection.weight @ ((backbone.mean - source.mean.cpu()) * source.scale.cpu()))
            projection.weight.mul_(torch.where(backbone.scale > 0, source.scale.cpu() / backbone.scale, 0))
        marginal = cast(nn.Linear, self.network.head.marginal)
        network.decoder.out.weight[:-1] = self.network_weight * marginal.weight.cpu()
        network.decoder.out.bias[:-1] = self.network_weight * marginal.bias.cpu()
        return model


def select_probe_trainer(
    data: PreparedData,
    args: TrainingConfig,
    parent: MMS2SModel | None,
    network: MMS2SModel,
    network_validation: HeldOutSplit,
) -> LinearProbeTrainer | None:
    """Compare a network, a probe and their combination on the validation split, each fitted on the train split.

    Args:
        data: The data set.
        args: The run's settings.
        parent: The model of `init_from`.
        network: The trained network.
        network_validation: Its uncalibrated predictions for the validation split.

    Returns:
        The trainer of the probe or of the combination, or None if the network is selected.
    """
    targets = network_validation.dataset.targets
    probe_trainer = LinearProbeTrainer(data, ["train", "validation"], args, parent, network.config)
    trainers: dict[str, LinearProbeTrainer] = {"probe": probe_trainer}
    candidates = {"probe": probe_trainer.validation_probabilities, "network": network_validation.probabilities}
    if not parent and len(targets) >= COMBINATION_MIN_VALIDATION_ROWS:
        combination_trainer = CombinationTrainer(data, args, network, network_validation)
        trainers["combination"] = combination_trainer
        combined = {"combination": combination_trainer.combined_probabilities}
        # The first candidate is the default. The combination lacks the starter, which is worth more than the network.
        candidates = candidates | combined if probe_trainer.parent else combined | candidates

    losses = {name: _compute_row_losses(network.config, values, targets) for name, values in candidates.items()}
    selected_name = select_candidate(losses)
    summary = ", ".join(f"{row_losses.mean():.4f} for the {name}" for name, row_losses in losses.items())
    logger.info("Calibrated validation Brier loss: %s. The %s is selected.", summary, selected_name)
    return trainers.get(selected_name)


def _compute_row_losses(config: MMS2SConfig, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each row's Brier loss after calibration, so that a model does not lose for overconfidence alone."""
    calibrated = fit_calibration(copy.copy(config), probabilities, targets)
    return ((calibrated - targets) ** 2 * (targets != IGNORE_INDEX)).sum(1)


def select_candidate(losses: dict[str, np.ndarray]) -> str:
    """Return the first name in `losses`, unless another's [rows] losses are lower by more than a standard error."""
    reference_losses = next(iter(losses.values()))

    def compute_upper_bound(name: str) -> float:
        differences = losses[name] - reference_losses
        return float(differences.mean() + differences.std() / np.sqrt(len(differences)))

    return min(losses, key=compute_upper_bound)

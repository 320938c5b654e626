"""One system with one choice of tuned settings: its runs, their predictions, and its size and speed."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from ..checkpoints import load_model
from ..data.dataset import DatasetSource, PreparedData
from ..evaluation.model_predictions import SplitPredictor
from ..evaluation.predictions import SplitPredictions
from ..evaluation.scored_split import open_scored_split
from ..features.extraction import encode_split
from ..features.runner import get_precision, predict_dataset
from ..model.modeling_mms2s import MMS2SModel
from ..training.accelerator import create_accelerator
from ..training.arguments import TrainingConfig, expand_dotted_key, merge_settings
from ..training.step import StepRunner
from ..training.trainer import train
from .folds import Fold

logger = logging.getLogger(__name__)

type Settings = dict[str, Any]  # keyword arguments of `train`

MEASUREMENT_SECONDS = 1.0
MAX_MEASURED_ROWS = 512  # in each timed prediction


@dataclass
class Trial:
    """A system with one choice of the tuned settings. It has one run for each seed.

    Attributes:
        system: The system's name.
        tuned_settings: The value of each tuned setting.
        arguments: The arguments of `train`, which include `tuned_settings`.
        directory: The parent directory of the runs.
        predictions_directory: The directory of the prediction files, which all folds of a system share.
        fold: In cross-validation, the fold that it trains for and predicts.
    """

    system: str
    tuned_settings: Settings
    arguments: Settings
    directory: Path
    predictions_directory: Path
    fold: Fold | None = None

    @property
    def training_config(self) -> TrainingConfig:
        """The settings among `arguments`, without those that are Python objects."""
        settings = {
            name: value
            for name, value in self.arguments.items()
            if name not in ("dataset", "loss", "callbacks") and not isinstance(value, MMS2SModel)
        }
        return TrainingConfig.from_recipe(**settings)

    def describe_run(self, seed: int) -> str:
        settings = [f"{name} {value}" for name, value in self.tuned_settings.items()]
        fold = [f"fold {self.fold.fold_number}"] if self.fold else []
        return ", ".join([self.system, *fold, *settings, f"seed {seed}"])

    def get_run_directory(self, seed: int) -> Path:
        return self.directory / f"seed{seed}"

    def get_predictions_path(self, seed: int, split: str) -> Path:
        return self.predictions_directory / f"seed{seed}-{escape_file_name(split)}.jsonl"

    def load_model(self, seed: int) -> MMS2SModel:
        return load_model(self.get_run_directory(seed), "cpu" if self.training_config.use_cpu else None)

    def train_run(self, seed: int) -> dict[str, float]:
        """Return the run's validation scores. A finished run is reused, and an interrupted one is resumed."""
        logger.info("%s", self.describe_run(seed))
        return train(**self.arguments, seed=seed, resume_from_checkpoint=self.get_run_directory(seed)).scores

    def predict_split(
        self, seed: int, dataset: DatasetSource, dataset_config: str | None, split: str
    ) -> SplitPredictions:
        """Train the run if need be, and return its predictions for `split`, or for the rows that its fold holds out."""
        if seed > 1:  # seed 1 has been trained to choose the trial
            self.train_run(seed)
        if self.fold:
            dataset = self.fold.dataset
            split = "test"
        return SplitPredictor(self.load_model(seed), *open_scored_split(dataset, split, dataset_config)).predict_split()


def create_trials(
    system: str, arguments: Settings, grid: Mapping[str, Sequence[object]], root: Path, folds: Sequence[Fold] = ()
) -> list[Trial]:
    """Return a trial of `system` for each fold and combination of the values in `grid`, in directories in `root`."""
    if folds and arguments.keys() & {"dataset", "dataset_config"}:
        raise ValueError(f"{system} has its own `dataset` or `dataset_config`, so it cannot be cross-validated.")
    trials = []
    optional_folds: list[Fold | None] = [*folds] or [None]
    for fold, values in product(optional_folds, product(*grid.values())):
        tuned_settings = dict(zip(grid, values, strict=True))
        overrides = [expand_dotted_key(name, value) for name, value in tuned_settings.items()]
        trial_arguments = reduce(merge_settings, overrides, arguments)
        directory = root
        if fold:
            trial_arguments = trial_arguments | {"dataset": fold.dataset}
            directory /= f"fold{fold.fold_number}"
        directory /= escape_file_name(",".join(f"{name}={value}" for name, value in tuned_settings.items()))
        trials.append(Trial(system, tuned_settings, trial_arguments, directory, root if fold else directory, fold))
    return trials


def escape_file_name(name: str) -> str:
    """Percent-encode `name`, so that it is a single path component and neither `.` nor `..`."""
    return quote(name, " =,+()") if name.strip(".") else name.replace(".", "%2E")


def measure_costs(model: MMS2SModel, dataset: PreparedData, args: TrainingConfig) -> dict[str, float | str | None]:
    """Measure the size and throughput of a trained model, without its frozen encoders. This changes its weights.

    Returns:
        The number of `weights`, `predict_rows_a_second` with its `precision_mode`, and `train_rows_a_second`, which
        is `None` for a linear probe, since that is not trained in steps.
    """
    encoded = encode_split(
        dataset, "train", model.config, encoders=model.encoders, skip_bad_media=args.skip_bad_media, training=True
    )
    row_indices = np.random.default_rng(0).permutation(len(encoded))[:MAX_MEASURED_ROWS]
    pass_rate = _measure_call_rate(lambda _: predict_dataset(model, encoded, row_indices=row_indices), model.device)
    costs: dict[str, float | str | None] = {
        "weights": model.num_parameters(),
        "train_rows_a_second": None,
        "predict_rows_a_second": pass_rate * len(row_indices),
        "precision_mode": get_precision(model),
    }
    if model.config.decoder != "probe":
        runner = StepRunner(model, encoded, args, create_accelerator(args, model.config))
        step_rate = _measure_call_rate(runner.run_step, model.device)
        costs["train_rows_a_second"] = step_rate * len(encoded) / runner.sampler.steps_per_epoch
    return costs


def _measure_call_rate(function: Callable[[int], object], device: torch.device) -> float:
    """Return how many times a second `function(call_index)` completes on `device`, after one warm-up call."""

    def run_call(call_index: int) -> float:
        function(call_index)
        if device.type == getattr(torch.accelerator.current_accelerator(), "type", None):
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start_time = run_call(0)
    call_count = 1
    while (elapsed := run_call(call_count) - start_time) < MEASUREMENT_SECONDS:
        call_count += 1
    return call_count / elapsed

"""Combines several runs into one ensemble checkpoint."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from ..checkpoints import load_model
from ..model.configuration_mms2s import HELD_OUT_FIELDS, SHARED_FIELDS, MMS2SConfig
from ..model.modeling_mms2s import MMS2SModel
from ..utils.files import is_empty_directory, write_directory_atomically
from .checkpointing import Record, write_checkpoint_files


def average(runs: Sequence[str | Path | MMS2SModel], output_dir: str | Path | None = None) -> MMS2SModel:
    """Create an ensemble whose probabilities are the mean of its members'.

    It uses the first run's decision rule, at the mean of the members' thresholds. It has no thresholds for `recall`,
    since the members' guarantee does not hold for their mean: `fit_decision_rule` fits new ones.

    >>> mmseq2set.average(["runs/seed1", "runs/seed2", "runs/seed3"], "runs/average")

    Args:
        runs: Two or more checkpoints or models, with the same labels and encoders. An ensemble adds its members.
        output_dir: A new or empty directory in which to save the ensemble.

    Returns:
        The ensemble.

    Raises:
        ValueError: If there are fewer than two runs, they are incompatible, or `output_dir` is not empty.
    """
    if output_dir is not None and Path(output_dir).exists() and not is_empty_directory(Path(output_dir)):
        raise ValueError(f"{output_dir} is not empty. Choose a new output directory.")
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise ValueError("An ensemble needs at least two runs.")
    models = [load_model(run, "cpu") for run in runs]
    for run_number, model in enumerate(models, 1):
        for name in SHARED_FIELDS:
            if getattr(model.config, name) != getattr(models[0].config, name):
                raise ValueError(
                    f"Runs 1 and {run_number} differ in {name}. Average runs with the same labels and encoders."
                )

    members = [member for model in models for member in _get_members(model)]
    config = _build_ensemble_config(models[0].config, [member.config for member in members])
    records = [record for model in models for record in _get_member_records(model.config.run)]
    config.run = {"members": records, "generated": any(record.get("generated") for record in records)}
    ensemble = MMS2SModel(config).eval()
    for target, source in zip(_get_members(ensemble), members, strict=True):
        target.load_state_dict(source.state_dict())
    if output_dir is not None:
        with write_directory_atomically(output_dir) as staging_directory:
            write_checkpoint_files(ensemble, staging_directory)
    return ensemble


def _get_members(model: MMS2SModel) -> list[MMS2SModel]:
    return list(cast(Iterable[MMS2SModel], model.head.members)) if model.config.members else [model]


def _build_ensemble_config(first_config: MMS2SConfig, member_configs: list[MMS2SConfig]) -> MMS2SConfig:
    config = copy.deepcopy(first_config)
    config.name_or_path = ""  # Else the first run's out-of-fold predictions would count as the ensemble's.
    config.update(HELD_OUT_FIELDS)
    config.members = [member.get_member_fields() for member in member_configs]
    config.threshold = float(np.mean([member.threshold for member in member_configs]))
    label_thresholds = [member.label_thresholds for member in member_configs if member.label_thresholds]
    if label_thresholds:
        config.label_thresholds = np.mean(label_thresholds, 0).tolist()
    config.max_recording_seconds = max(member.max_recording_seconds or 0 for member in member_configs) or None
    return config


def _get_member_records(run: Record | None) -> list[Record]:
    if not run:
        return []
    return run.get("members", [{key: value for key, value in run.items() if key != "history"}])

"""Out-of-fold predictions, with which the rows that a linear probe was trained on can still be scored as held-out."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..data.dataset import PreparedData, get_targets
from ..data.schema import normalize_split_name

if TYPE_CHECKING:
    from ..model.modeling_mms2s import MMS2SModel

OUT_OF_FOLD_FILE_NAME = "out_of_fold.json"


@dataclass
class OutOfFoldPredictions:
    """The predictions of cross-validation. Their file stays in the run's directory and is never pushed.

    Attributes:
        probabilities: Each row's label probabilities, by the hash of the row's inputs.
    """

    probabilities: dict[str, list[float]]

    def save(self, directory: Path) -> None:
        """Write `OUT_OF_FOLD_FILE_NAME` into `directory`."""
        (directory / OUT_OF_FOLD_FILE_NAME).write_text(json.dumps(self.probabilities), "utf-8")

    @classmethod
    def load(cls, directory: str | Path | None) -> Self | None:
        """Return the predictions that are saved in `directory`, or `None` if it has none."""
        if not directory or not Path(directory, OUT_OF_FOLD_FILE_NAME).is_file():
            return None
        return cls(json.loads(Path(directory, OUT_OF_FOLD_FILE_NAME).read_bytes()))


def get_out_of_fold_probabilities(model: "MMS2SModel", dataset: PreparedData, split: str) -> dict[int, list[float]]:
    """Look up the rows of a held-out split that `model` was trained on.

    Args:
        model: Any model. Only a linear probe, or an ensemble that contains one, trains on held-out splits.
        dataset: The dataset that has `split`.
        split: The name of the split. `train` is not held-out, so it has no such rows.

    Returns:
        The out-of-fold probabilities of each such row, by its index in the split.

    Raises:
        ValueError: If `model` was trained on `split`, and its directory has no out-of-fold predictions.
    """
    split = normalize_split_name(split) or split
    run = model.config.run or {}
    probe_runs = [member for member in run.get("members", [run]) if "cross_validation" in member]
    if split == "train" or not probe_runs:
        return {}
    saved = OutOfFoldPredictions.load(model.name_or_path)
    if saved is not None:
        row_keys = enumerate(dataset.compute_duplicate_keys(split))
        return {row_index: saved.probabilities[key] for row_index, key in row_keys if key in saved.probabilities}
    if any(_is_trained_on(probe_run, model.config.labels, dataset, split) for probe_run in probe_runs):
        raise ValueError(
            f"The model was trained on the {split} split of this dataset, so its scores there would be too high. "
            f"Use the directory of its training run, which has {OUT_OF_FOLD_FILE_NAME}, or use other data."
        )
    return {}


def _is_trained_on(run: dict[str, Any], label_names: list[str], dataset: PreparedData, split: str) -> bool:
    """Recognize a probe's training data by its name or, after a rename, by its label counts."""
    training_splits = run["cross_validation"]["splits"]
    if split not in training_splits:
        return False
    if dataset.directory.name == run["dataset"]:
        return True
    if "train" not in dataset.splits or set(training_splits) - {"validation", *dataset.splits}:
        return False
    label_count = len(dataset.schema.labels)
    support = np.sum([(get_targets(dataset.split(name), label_count) == 1).sum(0) for name in training_splits], axis=0)
    recorded_support = dict(zip(label_names, run["support"], strict=True))
    return [recorded_support.get(label) for label in dataset.schema.labels] == list(support)

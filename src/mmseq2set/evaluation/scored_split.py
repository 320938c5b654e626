"""Opens the split that some systems are scored on."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..data.dataset import DatasetSource, PreparedData, open_split
from ..data.strings import normalize_name
from .ground_truth import GroundTruth
from .pooling import POOLED_SPLIT, pool_splits
from .predictions import is_prediction_file


def open_scored_split(
    dataset: DatasetSource, split: str, dataset_config: str | None, systems: Iterable[Any] = ()
) -> tuple[PreparedData, GroundTruth]:
    """Call `open_split`, such that a table in memory that only lists its rows' labels is scored on a model's labels.

    The labels of a family of which the table has no label are not scored.

    Args:
        dataset: See `open_dataset`.
        split: The name of the split, or `POOLED_SPLIT`.
        dataset_config: One of the dataset's configs.
        systems: Models, their directories or Hub ids, and prediction files.

    Returns:
        The data, and the split's ground truth.
    """

    systems = list(systems)
    for system in systems:
        if not (isinstance(system, str | os.PathLike | pd.DataFrame) or hasattr(system, "generate_set")):
            raise ValueError(
                "Give a model, its directory or Hub id, a prediction file, or a DataFrame of predictions; got the type "
                f"{type(system).__name__}. For a pipeline, pass its `model`."
            )

    def get_model_labels(table_labels: Sequence[str]) -> list[str]:
        from ..checkpoints import resolve_checkpoint
        from ..model.configuration_mms2s import MMS2SConfig
        from ..model.labels import NEUTRAL_LABEL
        from .neutral_sentiment import find_polar_sentiments

        table_names = set(map(normalize_name, table_labels))
        labels: list[str] = []
        for system in systems:
            if is_prediction_file(system):
                continue
            is_path = isinstance(system, str | Path)
            config = MMS2SConfig.from_pretrained(resolve_checkpoint(system)) if is_path else system.config
            # If the table's `neutral` is a sentiment, it does not show that the other emotions were rated.
            shared_names = {NEUTRAL_LABEL} if find_polar_sentiments(config.label_families, table_names) else set()
            unscored_labels = {
                label
                for members in config.label_families.values()
                if (table_names - shared_names).isdisjoint(map(normalize_name, members))
                for label in members
                if label not in shared_names
            }
            labels += [label for label in config.labels if label not in unscored_labels]
        return list(dict.fromkeys(labels))

    is_pooled = split == POOLED_SPLIT
    prepared, split = open_split(dataset, "test" if is_pooled else split, dataset_config, get_model_labels)
    if is_pooled:
        prepared = pool_splits(prepared)
        split = POOLED_SPLIT
    return prepared, GroundTruth.from_dataset(prepared, split)

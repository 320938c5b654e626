"""Training and prediction on tables with the columns `split`, `labels`, and `text` or `audio` or both."""

from pathlib import Path

import numpy as np
import pandas as pd

from mmseq2set import MMS2SModel
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset
from mmseq2set.features.extraction import encode_rows
from mmseq2set.features.runner import Predictions, predict_dataset

MODALITY_NAMES = ("text", "audio")


def write_table(table: pd.DataFrame, labels: list[str], output_directory: Path, credit: str = "") -> None:
    """Write `table` as a prepared dataset. Its optional column `soft_labels` becomes the training target."""
    table = table.rename(columns={"soft_labels": "shares"})  # its name in the dataset format
    modalities = [Modality(name, name, columns=[name]) for name in MODALITY_NAMES if name in table]
    schema = Schema(labels, modalities, credit=credit, optional=["shares"] if "shares" in table else [])
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    for row_index, row in enumerate(rows):
        row["id"] = row_index
        row["labels"] = [labels.index(label) for label in row["labels"]]
    write_dataset(output_directory, schema, ((row["split"], row) for row in rows))


def predict_table(model: MMS2SModel, table: pd.DataFrame) -> Predictions:
    """Predict from the modalities in `table`. Unlike the pipeline, this caches features and never transcribes."""
    rows = table.filter(MODALITY_NAMES).to_dict("records")
    return predict_dataset(model, encode_rows(model, rows, cache="write"))


def encode_multi_hot(table: pd.DataFrame, labels: list[str]) -> np.ndarray:
    """Return the column `labels` of `table` as a `[rows, labels]` array of zeros and ones."""
    return np.array([[label in row_labels for label in labels] for row_labels in table["labels"]], np.float32)


def is_neutral(table: pd.DataFrame) -> pd.Series:
    """Return whether each row's only label is `neutral`."""
    return table["labels"].map(tuple) == ("neutral",)

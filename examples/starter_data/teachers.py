"""Teacher models, which are too large to ship or English-only. The starter is distilled from their probabilities."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import mmseq2set

from .tables import predict_table, write_table

TEACHER_ENCODERS = {
    "minilm": {"model": "sentence-transformers/all-MiniLM-L6-v2"},
    "roberta": {"model": "FacebookAI/roberta-base", "layers": [4, 8]},
}
TRAINING_ARGUMENTS = {"num_train_epochs": 10, "learning_rate": 1.5e-3, "eval_strategy": "epoch", "calibrate": False}


def train_teachers(comments: pd.DataFrame, labels: list[str], output_directory: Path) -> list[mmseq2set.MMS2SModel]:
    """Train a GoEmotions model on each of `TEACHER_ENCODERS`. Their ensemble is more accurate than either."""
    dataset_directory = output_directory / "goemotions"
    write_table(comments.query("split != 'test'"), labels, dataset_directory)
    teachers = []
    for name, encoder in TEACHER_ENCODERS.items():
        arguments = TRAINING_ARGUMENTS | {"resume_from_checkpoint": output_directory / name}
        teachers.append(mmseq2set.train(dataset_directory, encoders={"text": encoder}, **arguments).model)
    return teachers


def predict_mean_probabilities(teachers: Sequence[mmseq2set.MMS2SModel], texts: Sequence[str]) -> np.ndarray:
    """Return the teachers' mean probabilities, `[texts, labels]`."""
    table = pd.DataFrame({"text": list(texts)})
    return np.mean([predict_table(teacher, table).probabilities for teacher in teachers], axis=0)

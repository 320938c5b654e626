"""A generated data set with three modalities, whose posterior, and so whose best possible score, is known.

A label set is sampled from a prior with pairwise interactions (label dependence). Each label shifts the mean of each
modality by a different amount (modality dependence), under unit Gaussian noise. The vectors of a row's sequence
average exactly to that noisy mean, so the posterior has a closed form.
"""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from .arrays import to_arrow_sequences
from .schema import Modality, Schema

if TYPE_CHECKING:
    from datasets import Dataset

_FEATURE_SIZES = {"text": 24, "audio": 12, "video": 8}

GENERATED_DATASET_NAME = "generated"
GENERATED_SCHEMA = Schema(
    labels=["happy", "sad", "anger", "surprise", "disgust", "fear"],
    modalities=[Modality(name, "features", size) for name, size in _FEATURE_SIZES.items()],
    credit="Generated data, built into mmseq2set. It describes no real person.",
)
ROW_COUNTS = {"train": 5000, "validation": 1000, "test": 4000}
ABSENCE_PROBABILITY = 0.15  # for audio and for video; text is always present

_BIASES = np.array([-0.6, -1.2, -1.8, -1.8, -1.8, -1.8])
_INTERACTIONS = {
    (0, 1): -2.5,
    (0, 2): -2.0,
    (0, 3): 2.5,
    (1, 5): 3.0,
    (2, 4): 3.5,
    (3, 5): -1.0,
    (0, 4): -1.0,
    (1, 2): -1.5,
}
# The shift of each modality by each label, in standard deviations of the noise.
_EFFECT_SIZES = {"text": [2, 1.8, 0, 0, 0, 0.4], "audio": [0.4, 0, 1.8, 1.4, 0, 0], "video": [0, 0.4, 0, 0, 1.4, 1.4]}

_LABEL_SETS = np.arange(64)[:, None] >> np.arange(6) & 1  # [64, 6]
_LOG_PRIOR = _LABEL_SETS @ _BIASES + sum(
    weight * _LABEL_SETS[:, first] * _LABEL_SETS[:, second] for (first, second), weight in _INTERACTIONS.items()
)


def generate_splits() -> dict[str, "Dataset"]:
    """Return the splits of the generated data set, which are the same in every call."""
    from datasets import Dataset

    rng = np.random.default_rng(0)
    prior = np.exp(_LOG_PRIOR)
    splits = {}
    for split, row_count in ROW_COUNTS.items():
        set_ids = rng.choice(len(_LABEL_SETS), row_count, p=prior / prior.sum())
        columns = {
            "id": [f"{split}-{index}" for index in range(row_count)],
            "labels": [np.flatnonzero(_LABEL_SETS[set_id]) for set_id in set_ids],
        }
        for name, size in _FEATURE_SIZES.items():
            columns[name] = to_arrow_sequences(_sample_sequences(name, set_ids, rng), size)
        table = pa.table(columns, schema=GENERATED_SCHEMA.to_features().arrow_schema)
        splits[split] = Dataset(table, fingerprint=f"{GENERATED_DATASET_NAME}-{split}")
    return splits


def compute_true_marginals(rows: "Dataset") -> np.ndarray:
    """Return the [row_count, 6] posterior probability of each label, for rows of the generated data set."""
    log_posterior = np.tile(_LOG_PRIOR, (len(rows), 1))
    for name in _FEATURE_SIZES:
        set_means = _compute_set_means(name)
        for index, sequence in enumerate(rows[:][name]):
            if sequence is not None:
                log_posterior[index] -= ((np.mean(sequence, 0) - set_means) ** 2).sum(1) / 2
    return softmax(log_posterior, axis=1) @ _LABEL_SETS


def _compute_set_means(modality_name: str) -> np.ndarray:
    """Return the [64, size] mean of a modality for each label set. The labels' directions are a cosine basis."""
    size = _FEATURE_SIZES[modality_name]
    basis = np.cos(np.pi * np.arange(1, 7)[:, None] * (np.arange(size) + 0.5) / size) * (2 / size) ** 0.5
    return (_LABEL_SETS * _EFFECT_SIZES[modality_name]) @ basis


def _sample_sequences(modality_name: str, set_ids: np.ndarray, rng: np.random.Generator) -> list[np.ndarray | None]:
    means = rng.normal(_compute_set_means(modality_name)[set_ids])
    lengths = rng.integers(2, 9, len(set_ids))
    noise = rng.normal(0, 0.5, (lengths.sum(), means.shape[1]))
    offsets = means - np.add.reduceat(noise, lengths.cumsum() - lengths) / lengths[:, None]
    sequences = np.split((noise + offsets.repeat(lengths, 0)).astype(np.float32), lengths.cumsum()[:-1])
    is_absent = (rng.random(len(set_ids)) < ABSENCE_PROBABILITY) & (modality_name != "text")
    return [None if absent else sequence for absent, sequence in zip(is_absent, sequences, strict=True)]

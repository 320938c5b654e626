"""Tiny data sets and quick training runs for tests."""

import numpy as np

import mmseq2set
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset

QUICK = {
    "model": {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24},
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "max_steps": 12,
    "eval_steps": 4,
    "per_device_train_batch_size": 8,
    "use_cpu": True,
}
SPLITS = {"train": 61, "validation": 23, "test": 11}


def write_features(directory, seed=0, labels=("a", "b", "c"), change=lambda split, row: row):
    """Write two feature modalities. The labels are the signs of `x`, and one row in eight has `rare`."""
    rng = np.random.default_rng(seed)

    def generate_row(index):
        is_positive = rng.random(3) < [0.7, 0.4, 0.2]
        sequence = rng.normal(is_positive * 2 - 1, 0.5, (rng.integers(1, 5), 3))
        label_ids = [labels.index(name) for name, positive in zip("abc", is_positive, strict=True) if positive]
        rare = rng.normal(size=2) if index % 8 == 0 else None
        return {"id": f"r{index}", "labels": label_ids, "x": sequence, "rare": rare}

    schema = Schema(list(labels), [Modality("x", "features", 3), Modality("rare", "features", 2)])
    rows = [(split, change(split, generate_row(index))) for split, count in SPLITS.items() for index in range(count)]
    write_dataset(directory, schema, rows)
    return str(directory)


def write_texts(directory, seed=0):
    """Write texts in the vocabulary of the tiny BERT, with the two previous texts as context."""
    rng = np.random.default_rng(seed)
    rows = []
    for split, count in SPLITS.items():
        label_matrix = rng.random((count, 2)) < 0.5
        texts = []
        for index, (is_happy, is_surprised) in enumerate(label_matrix):
            verb = "won" if is_happy else "lost"
            interjection = "wow" if is_surprised else ""
            text = f"we {verb} {'so ' * rng.integers(4)}{interjection}"
            label_ids = np.flatnonzero(label_matrix[index]).tolist()
            rows.append((split, {"id": index, "labels": label_ids, "text": text, "context": texts[-2:]}))
            texts.append(text)
    schema = Schema(["happy", "surprise"], [Modality("text", "text"), Modality("context", "context")])
    write_dataset(directory, schema, rows)
    return str(directory)


def train_tiny_model(dataset, output_dir, **settings):
    model = QUICK["model"] | settings.pop("model", {})
    return mmseq2set.train(dataset, output_dir=output_dir, **QUICK | settings | {"model": model})

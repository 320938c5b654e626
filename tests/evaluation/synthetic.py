"""Generated datasets and reference computations for the tests of evaluation. Labels are named l0, l1 and so on."""

import numpy as np
import pytest
import torch
from tiny import SIZES

from mmseq2set import set_scores
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset

LABEL_GROUPS = {"mood": ["l3", "l4"]}
LABEL_FREQUENCIES = {"train": [0.9, 0.1, 0.1], "validation": [0.1, 0.1, 0.9], "test": [0.2, 0.9, 0.3]}
ROW_COUNT = 48


def generate_rows():
    """Return each split's rows, with three multi-label labels, one group, and modalities that are often absent."""
    generator = np.random.default_rng(0)

    def generate_row(index, frequencies):
        labels = [*np.flatnonzero(generator.random(3) < frequencies).tolist(), 3 + int(generator.random() < 0.3)]
        row = {"id": f"{index:03}", "labels": labels}
        for name, size in SIZES.items():
            is_present = generator.random() < 0.6
            row[name] = generator.normal(size=(generator.integers(1, 4), size)) if is_present else None
        return row

    return {
        split: [generate_row(index, frequencies) for index in range(ROW_COUNT)]
        for split, frequencies in LABEL_FREQUENCIES.items()
    }


def write_feature_dataset(directory, rows):
    modalities = [Modality(name, "features", size) for name, size in SIZES.items()]
    schema = Schema([f"l{label_id}" for label_id in range(5)], modalities, LABEL_GROUPS)
    split_rows = [(split, row) for split in rows for row in rows[split]]
    write_dataset(directory, schema, split_rows, subsets={"mood": ["l4", "l3"]})
    return directory


def write_text_dataset(directory, references, group_ids=None, label_groups=None):
    """Write `references` as both train and test. Every text looks like a spreadsheet formula."""
    labels = [f"l{label_id}" for label_id in range(references.shape[1])]
    schema = Schema(labels, [Modality("text", "text")], label_groups or {}, optional=["unrated", "group"])
    rows = [
        {
            "id": f"{index:03}",
            "text": f"=text {index}",
            "group": None if group_ids is None else group_ids[index],
            "labels": np.flatnonzero(row == 1).tolist(),
            "unrated": np.flatnonzero(row < 0).tolist(),
        }
        for index, row in enumerate(references)
    ]
    write_dataset(
        directory, schema, [(split, row) for split in ("train", "test") for row in rows], subsets={"one": ["l1"]}
    )
    return directory


def generate_partial_annotations(seed, shape=(80, 5)):
    """Return probabilities and references. The first row and the first label have no annotated cell."""
    generator = np.random.default_rng(seed)
    probabilities = generator.random(shape)
    is_ignored = generator.random(shape) < 0.4
    references = np.where(is_ignored, -100, generator.random(shape) < probabilities**2).astype(np.float32)
    references[0] = -100
    references[:, 0] = -100
    return probabilities, references


def build_inputs(row, dropped_modalities=()):
    """Return one row as the model's arguments, with its absent and dropped modalities masked."""
    inputs = {}
    for name, size in SIZES.items():
        is_absent = row[name] is None or name in dropped_modalities
        inputs[name] = torch.zeros(1, 1, size) if is_absent else torch.tensor(row[name][None]).float()
        inputs[f"{name}_mask"] = torch.full(inputs[name].shape[:2], not is_absent)
    return inputs


def predict_row_by_row(model, rows, dropped_modalities=()):
    return np.concatenate([model.generate_set(**build_inputs(row, dropped_modalities)).multi_hot for row in rows])


def assert_scores(section, predictions, references):
    expected = set_scores(predictions=predictions, references=references) | {"rows": len(references)}
    assert {name: section[name] for name in expected} == pytest.approx(expected)

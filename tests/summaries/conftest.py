import copy
from datetime import datetime, timedelta

import numpy as np
import pytest

from mmseq2set import MMS2SConfig
from mmseq2set.inference.outputs import write_predictions

FAMILIES = {"emotion": ["joy", "anger", "fear"], "intention": ["complain", "ask"]}
LABELS = [label for labels in FAMILIES.values() for label in labels]
PRODUCTS = ["Kettle", "Kettle", "kettle ", "KETTLE", "Toaster", "Toaster", " toaster", "Lamp", ""]


def create_fields(labels, probability=0.9):
    return {
        "labels": labels,
        "families": {name: [label for label in labels if label in members] for name, members in FAMILIES.items()},
        "probabilities": {label: probability if label in labels else 0.1 for label in LABELS},
        "confidence": 0.5,
    }


def create_call(name, utterances, recording_labels=()):
    """Return a timeline's prediction from `(start, end, speaker, labels)` tuples."""
    timeline = [
        {"start": start, "end": end, "speaker": speaker, "transcript": f"At {start} in {name}."} | create_fields(labels)
        for start, end, speaker, labels in utterances
    ]
    return {"id": name, "columns": {"file": name}, "timeline": timeline} | create_fields(list(recording_labels))


@pytest.fixture
def reviews():
    """Predictions for 120 generated reviews. None is from March, and none has the label `fear`."""
    generator = np.random.default_rng(0)
    predictions = []
    for index in range(120):
        labels = [label for label in LABELS if label != "fear" and generator.random() < 0.3]
        day = datetime(2025, generator.choice([1, 2, 4]), 1) + timedelta(hours=int(generator.integers(27 * 24)))
        columns = {"product": PRODUCTS[index % len(PRODUCTS)], "date": day, "review": f"This is review {index}."}
        predictions.append({"id": str(index), "columns": columns} | create_fields(labels, 0.5 + index / 250))
    return predictions


@pytest.fixture
def calls():
    return [
        create_call("a.wav", [(0, 10, 1, []), (10, 40, 2, ["anger"]), (41, 51, 2, ["joy", "ask"])], ["anger"]),
        create_call("A.wav", [(0.5, 20.5, 1, ["joy"]), (15, 17.125, 2, ["anger"])]),
    ]


@pytest.fixture
def write_output(tmp_path):
    """A function that writes predictions as `predict --output` does, and returns the path."""

    def write_file(predictions, suffix, labels=LABELS, families=FAMILIES):
        path = tmp_path / f"predictions{suffix}"
        modalities = [{"name": "text", "size": 4}]
        config = MMS2SConfig(id2label=dict(enumerate(labels)), label_families=families, modalities=modalities)
        write_predictions(path, copy.deepcopy(predictions), config, overwrite=True)
        return path

    return write_file

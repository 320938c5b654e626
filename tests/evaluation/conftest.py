import json

import numpy as np
import pytest
from evaluation.synthetic import LABEL_GROUPS, generate_rows, write_feature_dataset
from tiny import create_tiny_model


@pytest.fixture(scope="session")
def rows():
    return generate_rows()


@pytest.fixture(scope="session")
def dataset(rows, tmp_path_factory):
    return write_feature_dataset(tmp_path_factory.mktemp("evaluation") / "dataset", rows)


@pytest.fixture(scope="session")
def references(rows):
    """The `[rows, labels]` booleans of the test split."""
    return np.array([np.isin(range(5), row["labels"]) for row in rows["test"]])


@pytest.fixture(scope="session")
def model():
    return create_tiny_model(
        labels=5, label_groups=LABEL_GROUPS, encoder_layers=1, decoder_layers=1, decision="majority"
    )


@pytest.fixture
def write_prediction_file(tmp_path):
    """Write `[rows, labels]` arrays as JSON Lines, with the rows and the probabilities in reverse order."""

    def write_file(sets, probabilities=None, name="predictions.jsonl"):
        lines = []
        for row_index, row in enumerate(sets):
            record = {"id": f"{row_index:03}", "labels": [f"l{label_id}" for label_id in np.flatnonzero(row)]}
            if probabilities is not None:
                items = reversed(list(enumerate(probabilities[row_index])))
                record["probabilities"] = {f"l{label_id}": float(value) for label_id, value in items}
            lines.append(json.dumps(record))
        (tmp_path / name).write_text("\n".join(reversed(lines)))
        return tmp_path / name

    return write_file

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import Audio, ClassLabel, Dataset, DatasetDict, Image, List
from PIL import Image as PILImage
from scipy.io import wavfile

from mmseq2set import evaluate, open_dataset, prepare_table
from mmseq2set.data.dataset import get_targets, open_split
from mmseq2set.data.schema import Modality

TEXTS = [f"message number {index}" for index in range(30)]
FRAME = pd.DataFrame({"sentence": TEXTS, "emotion": ["joy", "anger", "joy;fear"] * 10})


def get_rows(data):
    return {name: data.split(name).to_list() for name in data.splits}


def create_row_format():
    rows = Dataset.from_dict({"id": list(range(30)), "text": TEXTS, "labels": [[0], [0, 1], []] * 10})
    return rows.cast_column("labels", List(ClassLabel(names=["joy", "fear"])))


@pytest.mark.parametrize("convert", [pd.DataFrame, Dataset.from_pandas, lambda frame: {"train": frame}])
def test_table_equals_its_prepared_file(convert, tmp_path):
    FRAME.to_csv(tmp_path / "train.csv", index=False)
    expected = open_dataset(prepare_table(tmp_path / "train.csv", tmp_path / "data").directory)
    data = open_dataset(convert(FRAME))
    assert data.schema == expected.schema
    assert get_rows(data) == get_rows(expected)


@pytest.mark.parametrize("table", [FRAME, create_row_format()])
def test_single_table_is_the_requested_split_or_is_divided(table):
    data, split = open_split(table, "dev")
    assert (split, len(data.split(split))) == ("validation", 30)
    data = open_dataset(table, split=None)
    assert data.schema.has_drawn_test
    row_ids = [int(row["id"]) for name in ("train", "validation", "test") for row in data.split(name)]
    assert sorted(row_ids) == list(range(30))


@pytest.mark.parametrize("table", [Dataset.from_pandas(FRAME), create_row_format()])
def test_split_column_keeps_test_rows_out_of_train(table):
    data = open_dataset(table.add_column("split", ["train"] * 20 + ["dev"] * 4 + ["test"] * 6))
    assert {name: len(rows) for name, rows in data.splits.items()} == {"train": 20, "validation": 4, "test": 6}


def test_validation_split_keeps_its_name():
    rows = Dataset.from_pandas(FRAME, split="validation")
    assert open_split(rows, "test")[1] == "validation"


def test_listed_labels_are_completed_but_rated_labels_are_not():
    def get_model_labels(labels):
        return ["Joy", "anger", "fear", "surprise"]

    data, _ = open_split(FRAME[:2], "test", None, get_model_labels)
    targets = pd.DataFrame(get_targets(data.split("test"), 4), columns=data.schema.labels)
    assert targets.to_dict("list") == {"Joy": [1, 0], "anger": [0, 1], "fear": [0, 0], "surprise": [0, 0]}
    ratings = pd.DataFrame({"text": TEXTS[:2], "anger": [0, 1], "fear": [1, 0]})
    assert open_split(ratings, "test", None, get_model_labels)[0].schema.labels == ["anger", "fear"]


def test_typed_columns_are_found_under_any_name(caplog):
    files = []
    for index in range(2):
        file = io.BytesIO()
        wavfile.write(file, 8000, np.full(800, index, np.int16))
        files.append(file.getvalue())
    columns = {
        "mood": [1, 0],
        "speech": [{"bytes": content, "path": None} for content in files],
        "photo": [PILImage.new("RGB", (4, 4), "red"), None],
        "face": [[0.5, 1.5], [2.5, 3.5]],
        "age": [31, 45],
    }
    rows = Dataset.from_dict(columns).cast_column("mood", ClassLabel(names=["calm", "angry"]))
    data = open_dataset(DatasetDict(test=rows.cast_column("speech", Audio()).cast_column("photo", Image())))
    assert data.schema.groups == {"mood": ["calm", "angry"]}
    assert data.schema.modalities == [
        Modality("audio", "audio", None, ["speech"]),
        Modality("image", "image", None, ["photo"]),
        Modality("face", "features", 2, ["face"]),
    ]
    assert [Path(path).read_bytes() for path in data.split("test")["audio"]] == files
    assert "Columns not used: 'age'" in caplog.text


@pytest.mark.parametrize("has_rate_column", [False, True])
def test_arrays_are_stored_without_loss(has_rate_column):
    rng = np.random.default_rng(0)
    samples = rng.uniform(-1, 1, 9000).astype(np.float32)
    pixels = rng.integers(256, size=(5, 6, 3), dtype=np.uint8)
    row = {"label": "joy", "image": pixels, "audio": {"array": samples, "sampling_rate": 22_050}}
    if has_rate_column:
        row |= {"audio": samples, "sampling_rate": 22_050}
    (stored,) = open_dataset(pd.DataFrame([row]), split="test").split("test")
    sampling_rate, stored_samples = wavfile.read(stored["audio"])
    assert sampling_rate == 22_050
    np.testing.assert_array_equal(stored_samples, samples)
    np.testing.assert_array_equal(PILImage.open(stored["image"][0]), pixels)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (FRAME.assign(intent="ask"), "`labels=COL,...` or `one_of=COL`.*prepare_table"),
        ([{"text": "a"}], "must be a prepared directory.*got the type list"),
        ({"text": ["a"]}, "a dict from split name"),
        ({}, "no rows"),
    ],
)
def test_errors_name_python_arguments(source, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(source)


def test_lazy_transform_is_rejected():
    for rows in (create_row_format(), Dataset.from_pandas(FRAME)):
        with pytest.raises(ValueError, match=r"with_transform.*Apply it with `map"):
            open_dataset(rows.with_transform(dict))


def test_text_column_of_another_name_is_read_beside_other_inputs():
    rows = create_row_format().rename_column("text", "Sentence").add_column("pitch", [[0.5, 1.5]] * 30)
    schema = open_dataset(rows).schema
    assert [modality.name for modality in schema.modalities] == ["text", "pitch"]
    assert sorted(schema.labels) == ["fear", "joy"]


def test_unlabelled_rows_are_left_out_with_a_warning(caplog):
    rows = Dataset.from_dict({"text": TEXTS, "label": [0, 1, -1] * 10})
    data, split = open_split(rows.cast_column("label", ClassLabel(names=["joy", "fear"])), "test")
    assert len(data.split(split)) == 20
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "Rows of test left out, as no label is rated: 10." in warnings


@pytest.mark.parametrize("table", [Dataset.from_pandas(FRAME), create_row_format()])
def test_float_column_that_may_be_the_labels_is_rejected(table):
    label_count = len(open_dataset(table).schema.labels)
    vectors = np.eye(label_count)[np.arange(30) % label_count]
    with pytest.raises(ValueError, match="'vectors' has a value from 0 to 1 for each"):
        open_dataset(table.add_column("vectors", vectors.tolist()))
    schema = open_dataset(table.add_column("vectors", (vectors - 0.5).tolist())).schema
    assert "vectors" in [modality.name for modality in schema.modalities]


def test_evaluate_names_unsupported_model_type():
    with pytest.raises(ValueError, match="got the type list"):
        evaluate([{"labels": ["joy"]}], FRAME)

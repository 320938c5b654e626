"""From a `DatasetDict` in memory to the Hub and back."""

import numpy as np
import pandas as pd
import torch
from datasets import Audio, ClassLabel, Dataset, DatasetDict, Image, load_dataset
from inference.multimodal_run import get_multimodal_run
from PIL import Image as PILImage
from recordings import create_tone, write_wav
from tiny_data import train_tiny_model
from transformers import pipeline

import mmseq2set

SPLITS = ("train", "validation", "test")
EMOTIONS = ["joy", "sad"]


def write_media_table(directory):
    rng = np.random.default_rng(0)
    rows = []
    for index in range(18):
        write_wav(directory / f"{index}.wav", create_tone(0.5, 200 + 300 * (index % 2) + index))
        PILImage.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8)).save(directory / f"{index}.png")
        rows.append(
            {
                "id": f"r{index}",
                "text": ("we won", "we lost")[index % 2] + " !" * (index // 2),
                "audio": None if index % 5 == 0 else f"{index}.wav",
                "image": None if index % 4 == 1 else f"{index}.png",
                "emotion": EMOTIONS[index % 2],
                "split": SPLITS[index // 6],
            }
        )
    pd.DataFrame(rows).to_csv(directory / "posts.csv", index=False)
    return rows


def create_dataset_dict(rows, directory):
    def embed_file(name):
        return name and {"bytes": (directory / name).read_bytes(), "path": None}

    rows = [row | {name: embed_file(row[name]) for name in ("audio", "image")} for row in rows]
    splits = {split: Dataset.from_list([row for row in rows if row["split"] == split]) for split in SPLITS}
    dataset = DatasetDict(splits).remove_columns("split").cast_column("emotion", ClassLabel(names=EMOTIONS))
    return dataset.cast_column("audio", Audio()).cast_column("image", Image())


def get_probabilities(predictions):
    return [list(prediction["probabilities"].values()) for prediction in predictions]


def test_dataset_dict_trains_evaluates_and_round_trips(hub, tmp_path):
    rows = write_media_table(tmp_path)
    dataset = create_dataset_dict(rows, tmp_path)
    settings = {name: value for name, value in get_multimodal_run().encoders.items() if name != "video_encoder"}
    settings["max_steps"] = 4
    directory = mmseq2set.prepare_table(tmp_path / "posts.csv", tmp_path / "posts", one_of="emotion").directory
    expected_model = train_tiny_model(directory, tmp_path / "from-disk", **settings).model
    model = train_tiny_model(dataset, tmp_path / "from-memory", **settings).model
    assert model.config.modality_names == ["text", "audio", "image"]
    assert model.config.label_groups == {"emotion": EMOTIONS}
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)
    assert model.config.calibration == expected_model.config.calibration

    expected_report = mmseq2set.evaluate(expected_model, directory, resamples=0)
    assert mmseq2set.evaluate(model, dataset, resamples=0)["by_label"] == expected_report["by_label"]
    report = mmseq2set.evaluate(model, dataset["test"], brief=True)
    assert (report["rows"], report["micro_f1"]) == (6, expected_report["micro_f1"])

    mmseq2set.push_model(model, "model", scores={"test": report})
    mmseq2set.push_dataset(dataset, "posts")
    pushed_rows = load_dataset("me/posts")["test"]
    assert (pushed_rows.features["audio"], pushed_rows.features["image"]) == (Audio(), Image())
    assert pushed_rows.select_columns("image")[0]["image"].tobytes() == PILImage.open(tmp_path / "12.png").tobytes()
    expected = get_probabilities(pipeline("label-set-prediction", model=expected_model)(directory))
    classify = pipeline(model="me/model")
    np.testing.assert_allclose(get_probabilities(classify(pushed_rows)), expected, atol=1e-4)
    assert mmseq2set.evaluate("me/model", "me/posts", brief=True)["micro_f1"] == report["micro_f1"]


def test_single_split_keeps_its_name_and_removed_texts_leave_the_context(hub, tmp_path):
    columns = {"text": [f"private {index}" for index in range(6)], "emotion": EMOTIONS * 3, "call": [0, 0, 1, 1, 2, 2]}
    frame = pd.DataFrame(columns).assign(pitch=[[0.5, float(index)] for index in range(6)], split=np.repeat(SPLITS, 2))
    options = {"text": "text", "one_of": "emotion", "features": {"pitch": "pitch"}, "conversation": "call"}
    directory = mmseq2set.prepare_table(frame, tmp_path / "calls", context=1, **options).directory
    rows = load_dataset(str(directory))["test"].remove_columns("text")
    assert "private" in str(rows[:])
    mmseq2set.push_dataset(rows, "calls")
    pushed_splits = mmseq2set.open_dataset("me/calls").splits
    assert {split: len(split_rows) for split, split_rows in pushed_splits.items()} == {"test": 2}
    assert "private" not in str(pushed_splits["test"][:])

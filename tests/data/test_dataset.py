import re
import shutil
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from datasets import (
    Audio,
    ClassLabel,
    Dataset,
    DatasetDict,
    Features,
    Image,
    List,
    concatenate_datasets,
    load_dataset,
    load_from_disk,
)
from datasets import config as datasets_config
from sources.media_files import encode_image

from mmseq2set.data import dataset
from mmseq2set.data.dataset import get_group_ids, get_targets, open_dataset
from mmseq2set.data.schema import IGNORE_INDEX, Modality, Schema
from mmseq2set.data.writer import write_dataset

SCHEMA = Schema(
    labels=["ask", "joy", "anger"],
    modalities=[
        Modality("text", "text", None, ["message"]),
        Modality("context", "context"),
        Modality("audio", "audio", None, ["file"]),
        Modality("face", "features", 2, ["x", "y"]),
    ],
    groups={"emotion": ["joy", "anger"]},
    extras=["transcript"],
    credit='Collected by "us".\n\nFor research only: é.',
    redistributable=False,
    optional=["unrated", "shares", "group"],
    descriptions={"joy": "The writer is glad."},
    has_drawn_test=True,
)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"labels": [0, 1], "shares": [0.75, 1, 0], "group": "a", "face": [[1, 2], [3, 4]], "audio": "/a.wav"},
        {"labels": [2], "unrated": [0], "context": ["hello"]},
        {"labels": [0], "unrated": [1, 2], "group": "a"},
    ]
    pairs = [
        (split, row | {"id": index, "text": f"private {split} text {index}"})
        for split in ("train", "validation", "test")
        for index, row in enumerate(rows)
    ]
    return write_dataset(tmp_path / "posts", SCHEMA, pairs, subsets={"emotion": ["joy", "anger"]}).directory


def test_targets_and_groups_follow_row_selection(directory):
    rows = open_dataset(directory).split("dev").select([2, 1, 0])
    expected = [[1, IGNORE_INDEX, IGNORE_INDEX], [IGNORE_INDEX, 0, 1], [0.75, 1, 0]]
    assert get_targets(rows, 3, soft=True).tolist() == expected
    assert get_targets(rows, 3)[2].tolist() == [1, 1, 0]
    assert get_group_ids(rows).tolist() == [0, 1, 0]


@pytest.mark.parametrize("config", ["default", "emotion"])
def test_load_dataset_carries_schema_through_transforms(directory, config, tmp_path, monkeypatch):
    expected = open_dataset(directory, config).schema
    splits = load_dataset(str(directory), config)
    splits.save_to_disk(tmp_path / "saved")
    shutil.rmtree(directory)
    variants = [
        splits,
        splits.filter(lambda row: row["id"] != "1").shuffle(seed=0),
        splits.map(lambda row: {"text": row["text"].upper()}),
        DatasetDict(splits, train=concatenate_datasets([splits["train"], splits["validation"]])),
        load_from_disk(tmp_path / "saved"),
    ]
    for variant in variants:
        assert open_dataset(variant).schema == expected
    assert open_dataset(splits).name == "posts"


def test_card_without_dataset_info_is_found_by_name(directory, monkeypatch, caplog):
    card = directory / "README.md"
    card.write_text(re.sub(r"(?s)dataset_info:.*?\n(?=mmseq2set:)", "", card.read_text("utf-8")), "utf-8")
    splits = load_dataset("posts").filter(lambda row: True)
    assert not splits["train"].info.description
    assert open_dataset(splits).schema == SCHEMA
    monkeypatch.chdir(directory)
    assert open_dataset(splits).schema.groups == {}
    assert "no single-label groups" in caplog.text


def test_schema_follows_changes_to_rows(directory, caplog):
    splits = load_dataset("posts")
    assert open_dataset(splits.remove_columns("audio")).schema.modalities == [
        modality for modality in SCHEMA.modalities if modality.name != "audio"
    ]
    assert open_dataset(splits["train"].train_test_split(1, seed=0)).schema == replace(SCHEMA, has_drawn_test=False)
    assert open_dataset(splits.map(lambda row: {"labels": [1, 2]})).schema.groups == {}
    assert "'emotion', so it is now multi-label" in caplog.text


def test_media_columns_become_paths_and_other_columns_are_reported(tmp_path, caplog):
    (tmp_path / "a.wav").write_bytes(b"RIFF")
    columns = {
        "labels": [[0], []],
        "speech": [{"bytes": None, "path": str(tmp_path / "a.wav")}, None],
        "image": [None, {"bytes": encode_image(), "path": "b.png"}],
        "embedding": [[0.5, 1.5], None],
        "annotator": ["a", "b"],
    }
    rows = Dataset.from_dict(columns)
    features = {"labels": List(ClassLabel(names=["joy"])), "speech": Audio(), "image": Image()}
    rows = rows.cast(Features(rows.features | features))
    data = open_dataset(DatasetDict(train=rows.select([1, 0])))
    assert data.schema.modalities == [
        Modality("speech", "audio"),
        Modality("image", "image"),
        Modality("embedding", "features", 2),
    ]
    first, second = data.splits["train"]
    assert (first["speech"], second["image"]) == (None, None)
    assert Path(first["image"][0]).read_bytes() == encode_image()
    assert Path(second["speech"]).read_bytes() == b"RIFF"
    assert "Columns not used: 'annotator'" in caplog.text


def test_ambiguous_dataset_dicts_are_rejected(directory):
    rows = load_dataset("posts")["train"]
    with pytest.raises(ValueError, match="several validation splits"):
        open_dataset(DatasetDict(dev=rows, validation=rows))
    reordered = rows.cast_column("labels", List(ClassLabel(names=SCHEMA.labels[::-1])))
    with pytest.raises(ValueError, match="test split have other names"):
        open_dataset(DatasetDict(train=rows, test=reordered))


@pytest.mark.parametrize("max_in_memory_bytes", [0, dataset.MAX_IN_MEMORY_BYTES])
def test_rows_are_not_copied_to_shared_cache(directory, tmp_path, monkeypatch, max_in_memory_bytes):
    monkeypatch.setattr(dataset, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    monkeypatch.setattr(datasets_config, "HF_DATASETS_CACHE", tmp_path / "shared")
    monkeypatch.setenv("MMSEQ2SET_CACHE", str(tmp_path / "cache"))
    rows = open_dataset(directory).split("train")
    assert rows.features == SCHEMA.to_features()
    np.testing.assert_array_equal(rows[0]["face"], [[1, 2], [3, 4]])
    assert not list(tmp_path.glob("shared/**/*.arrow"))
    assert bool(rows.cache_files) == (max_in_memory_bytes == 0)
    for path in tmp_path.glob("cache/*"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o700


@pytest.mark.parametrize(("prefix", "newline"), [("\ufeff", "\n"), ("", "\r\n"), ("\n", "\n")])
def test_card_saved_by_an_editor_is_read(directory, prefix, newline):
    card = directory / "README.md"
    card.write_text(prefix + card.read_text("utf-8"), "utf-8", newline=newline)
    assert open_dataset(directory).schema == SCHEMA


def test_data_modules_import_without_datasets():
    code = "import sys; sys.modules['datasets'] = None; import mmseq2set.data.dataset, mmseq2set.data.writer"
    subprocess.run([sys.executable, "-c", code], check=True)

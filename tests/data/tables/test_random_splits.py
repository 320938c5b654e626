import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, List
from sources import media_files

from mmseq2set.data.dataset import open_dataset
from mmseq2set.data.splits import complete_splits


def create_frame(row_count, **columns):
    texts = [f"row {index}" for index in range(row_count)]
    return pd.DataFrame({"id": range(row_count), "text": texts, "y": "joy"} | columns)


@pytest.fixture
def get_splits(run_prepare):
    """Return each row's split, in the order of the ids."""
    return lambda frame, **options: run_prepare(frame, **{"text": "text", "one_of": "y"} | options).get_column("split")


def assert_units_not_split(units, splits):
    assert len(set(zip(units, splits, strict=True))) == len(set(units))
    assert len(set(splits)) > 1


def test_random_split_has_expected_sizes_and_depends_on_seed(get_splits):
    splits = get_splits(create_frame(2000))
    assert Counter(splits) == pytest.approx({"train": 1600, "validation": 200, "test": 200}, abs=45)
    assert get_splits(create_frame(2000), seed=1) != splits


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"group": "speaker"}, {"text": None, "features": {"x": "x"}}], ids=str)
def test_splits_are_stable_as_table_grows(get_splits, seed, options):
    generator = np.random.default_rng(seed)
    frame = create_frame(400, speaker=generator.integers(150, size=400), x=list(generator.normal(size=(400, 3))))
    full_splits = get_splits(frame, seed=seed, **options)
    for row_count in (100, 250):
        subset = frame.sample(row_count, random_state=seed)
        assert get_splits(subset, seed=seed, **options) == [full_splits[row_id] for row_id in sorted(subset.id)]


@pytest.mark.parametrize("case", ["duplicates across groups", "shared vectors", "empty rows", "equal dominant groups"])
def test_splits_and_groups_do_not_depend_on_row_order(run_prepare, case):
    generator = np.random.default_rng(0)
    frame = create_frame(200)
    options = {"text": "text", "one_of": "y"}
    if case == "duplicates across groups":
        frame["text"] = [f"text {index}" for index in generator.integers(900, size=200)]
        frame["speaker"] = [f"{'sS'[index % 2]}{index // 2}" for index in range(200)]
        options["group"] = "speaker"
    elif case == "shared vectors":
        frame["x"] = list(generator.normal(size=(100, 3))) * 2
        options["features"] = {"x": "x"}
    elif case == "empty rows":
        frame.loc[:80, "text"] = ""
    else:
        frame["speaker"] = ["b"] * 80 + ["c"] * 80 + list(range(40))
        options["group"] = "speaker"
    for seed in range(12 if case == "equal dominant groups" else 1):
        expected_rows = run_prepare(frame, seed=seed, **options).rows
        assert run_prepare(frame[::-1], seed=seed, **options).rows == expected_rows


def test_tiny_table_has_no_empty_split_and_train_rows_stay_in_train():
    generator = random.Random(0)
    for _ in range(200):
        units = [str(generator.random()) for _ in range(30)]
        previous_splits = []
        for row_count in range(3, 30):
            notes = []
            splits = complete_splits([None] * row_count, units[:row_count], 0, notes)
            assert len(set(splits)) == 3
            assert all(new == "train" for old, new in zip(previous_splits, splits, strict=False) if old == "train")
            previous_splits = [] if any("left train empty" in note for note in notes) else splits


@pytest.mark.parametrize("options", [{}, {"group": "author"}])
def test_duplicate_texts_share_a_split(run_prepare, options):
    variants = (str, str.upper, lambda text: text.replace(" ", "  "))
    texts = [variant(f"text number {index}") for variant in variants for index in range(40)]
    frame = create_frame(120, text=texts, author=range(120))
    prepared = run_prepare(frame, one_of="y", **options)
    assert_units_not_split(list(range(40)) * 3, prepared.get_column("split"))
    assert len(set(prepared.get_column("group"))) == (120 if options else 40)
    assert run_prepare(frame[:80], one_of="y", **options).get_column("split") == prepared.get_column("split")[:80]


def test_equal_vectors_share_a_split_unless_equal_by_chance(get_splits):
    vectors = list(np.random.default_rng(0).normal(size=(30, 4))) * 2
    assert_units_not_split(list(range(30)) * 2, get_splits(create_frame(60, x=vectors), features={"x": "x"}))
    assert len(set(get_splits(create_frame(60, x=[[1, 0]] * 60), features={"x": "x"}))) == 3


def test_overlapping_time_ranges_share_a_split_in_any_directory(get_splits, write_file):
    results = []
    for directory in ("first", "second"):
        path = write_file(f"{directory}/talk.mp4", media_files.encode_video())
        starts = [start + offset for start in range(0, 96, 4) for offset in (0, 1, 2)]
        results.append(
            get_splits(create_frame(72, clip=[f"{path}#t={start},{start + 2}" for start in starts]), audio="clip")
        )
    assert results[0] == results[1]
    assert_units_not_split(np.arange(72) // 3, results[0])


def test_group_shares_a_split_and_dominant_group_is_in_train(run_prepare):
    speakers = [f"S{index}" for index in np.random.default_rng(0).geometric(0.6, 100)]
    for seed in range(12):
        prepared = run_prepare(create_frame(100, speaker=speakers), one_of="y", group="speaker", seed=seed)
        assert_units_not_split(speakers, prepared.get_column("split"))
        assert prepared.get_column("split")[speakers.index("S1")] == "train"
    assert prepared.get_column("group") == speakers


def test_validation_comes_from_train_and_matches_open_dataset(get_splits):
    frame = create_frame(120, split=["train"] * 100 + ["test"] * 20, group=np.arange(120) // 2)
    splits = get_splits(frame, group="group")
    assert splits[100:] == ["test"] * 20
    assert_units_not_split(frame.group[:100], splits[:100])
    train = Dataset.from_pandas(frame[:100].assign(labels=[[0]] * 100, x=[[[0.5, 1.0]], None] * 50))
    dataset = open_dataset(DatasetDict(train=train.cast_column("labels", List(ClassLabel(names=["joy"])))))
    for name in ("train", "validation"):
        assert dataset.split(name)["id"] == [index for index, split in enumerate(splits) if split == name]


def test_split_column_is_detected_under_any_name(get_splits):
    usage = ["Training", "PublicTest", "PrivateTest"]
    assert get_splits(create_frame(3, portion=usage)) == ["train", "validation", "test"]
    assert len(set(get_splits(create_frame(3, mode=["train", "bus", "car"])))) == 3
    for columns in (
        {"part": ["train", "test", "extra"]},
        {"use": ["train", "train", "eval"]},
        {"is_test": [0, 0, 1]},
        {"a": usage, "b": usage},
    ):
        with pytest.raises(ValueError, match="`resplit"):
            get_splits(create_frame(3, **columns))
        assert len(set(get_splits(create_frame(3, **columns), resplit=True))) == 3


@pytest.mark.parametrize("resplit", [False, True])
def test_conversation_ids_are_local_to_each_split(run_prepare, resplit):
    frame = create_frame(8, chat=np.arange(8) // 2)
    frames = {
        name: frame.assign(id=name + frame.text, text=f"{name} " + frame.text) for name in ("train", "dev", "test")
    }
    prepared = run_prepare(frames, one_of="y", context=9, conversation="chat", resplit=resplit)
    for row in prepared.rows.values():
        assert [text.split()[0] for text in row["context"]] == row["text"].split()[:1]
    assert "share their input" not in prepared.notes

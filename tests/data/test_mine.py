import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import load_dataset
from sources import mine_files as files
from sources.media_files import encode_image, encode_video
from sources.mosei_files import write_table
from sources.prepared_rows import assert_sequence_equal, read_rows
from tiny_data import train_tiny_model

from mmseq2set.cli import main
from mmseq2set.data.mine import inputs, prepare_mine

COLUMNS = {"id_column": "post", "intention_column": "intents", "emotion_column": "feeling"}


@pytest.fixture(scope="module")
def posts():
    return files.generate_posts(posts=20)


@pytest.fixture
def source(posts, tmp_path):
    return files.write_arrays(tmp_path / "in", posts)


def match_rows(directory, posts, id_field="id"):
    """Assert that the written ids, splits and labels are the expected ones, and return (row, expected) pairs."""
    rows = read_rows(directory)
    expected_rows = sorted(posts, key=lambda post: files.SPLITS.index(post.split))
    assert [(row["id"], row["split"], row["labels"]) for row in rows] == [
        (str(getattr(post, id_field)), post.split.replace("dev", "validation"), post.labels) for post in expected_rows
    ]
    return list(zip(rows, expected_rows, strict=True))


def assert_written(directory, posts, id_field="id"):
    for row, post in match_rows(directory, posts, id_field):
        for modality, sequence in post.features.items():
            assert_sequence_equal(row[modality], sequence)


@pytest.mark.parametrize("container", ["array", "objects", "dict", "pickle"])
def test_feature_containers_give_same_rows(container, posts, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_READS_PER_MAPPING", 7)
    summary = prepare_mine(files.write_arrays(tmp_path / "in", posts, container), tmp_path / "out")
    assert_written(tmp_path / "out", posts)
    assert "posts 20 (20,168), text 19 (20,044)" in str(summary)
    assert "(0 in train = 4 in test): 0 validation and 1 test rows" in str(summary)
    assert summary.schema.groups == {"emotion": [f"emotion_{index}" for index in range(11)]}


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
def test_archive_is_extracted_and_removed(form, source, posts, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "download", form, tmp_path, "in")).rename(tmp_path / "download")
    prepare_mine(archive, tmp_path / "out")
    assert_written(tmp_path / "out", posts)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["download", "in", "out"]


def test_modality_is_inferred_from_shape_and_presence_rate(source, posts, tmp_path):
    for index, path in enumerate(sorted(source.glob("*.npy"))):
        path.rename(source / f"{index}.npy")
    prepare_mine(source, tmp_path / "out")
    assert_written(tmp_path / "out", posts)
    shutil.copy(source / "1.npy", source / "2.npy")
    with pytest.raises(ValueError, match="unclear"):
        prepare_mine(source, tmp_path / "out")


def test_features_keyed_by_post_name(posts, tmp_path):
    source = files.write_pickles(tmp_path / "in", posts)
    with pytest.raises(ValueError, match=r"'intents', 'feeling'.*`id_column"):
        prepare_mine(source, tmp_path / "out")
    prepare_mine(source, tmp_path / "out", **COLUMNS)
    assert_written(tmp_path / "out", posts, "name")
    files.write_annotations(source, posts)
    with pytest.raises(ValueError, match="`id_map"):
        prepare_mine(source, tmp_path / "out")
    prepare_mine(source, tmp_path / "out", id_map=files.write_id_map(tmp_path, posts))
    assert_written(tmp_path / "out", posts)


def test_label_names_and_split_column_in_one_table(source, tmp_path):
    rows = [[0, "Have fun; Agree/Support", "Sad", "train"], [1, "['have fun']", "calm", "Test"], [2, "", "sad", "dev"]]
    table = write_table(tmp_path / "labels.csv", [["id", "goal", "emotion", "split"], *rows])
    summary = prepare_mine([table, source / "text_feats_final.npy"], tmp_path / "out")
    assert summary.schema.labels == ["Agree/Support", "Have fun", "calm", "Sad"]
    assert [row["labels"] for row in read_rows(tmp_path / "out")] == [[0, 1, 3], [3], [1, 2]]


@pytest.mark.parametrize("form", ["table", "object", "lines"])
def test_raw_posts_require_id_map(form, posts, tmp_path):
    source = files.write_posts(tmp_path / "in", posts, encode_image(), encode_video())
    names = [post.name for post in sorted(posts, key=lambda post: post.id)]
    (source / "id.txt").write_text("\n".join(names))
    (tmp_path / "ids.json").write_text(json.dumps(dict(enumerate(names))))
    with pytest.raises(ValueError, match="never guessed"):
        prepare_mine(source, tmp_path / "out")
    shutil.rmtree(source / "posts" / names[7])  # withdrawn
    maps = {"table": files.write_id_map(tmp_path, posts), "object": tmp_path / "ids.json", "lines": source / "id.txt"}
    summary = prepare_mine(source, tmp_path / "out", id_map=maps[form])
    assert "Left out 1 labelled posts" in str(summary)
    for row, post in match_rows(tmp_path / "out", [post for post in posts if post.id != 7]):
        directory = source / "posts" / post.name
        expected = {
            "text": f"Post {post.id}\nsecond line é",
            "image": [str(directory / "1.png"), str(directory / "2.JPG")],
            "video": str(directory / "clip.mp4"),
        }
        for modality, value in expected.items():
            assert row[modality] == (None if post.features[modality] is None else value)
        assert row["audio"] == (str(directory / "clip.wav") if post.id == 0 else row["video"])


def test_label_names_from_paper_or_file(source, tmp_path):
    schema = prepare_mine(source, tmp_path / "out", label_names="paper").schema
    assert [schema.labels[index] for index in (0, 20, 21)] == ["Flaunt", "intention_20", "Surprised"]
    assert "unverified" in schema.credit
    (tmp_path / "names.json").write_text('{"goal": ["Praise"], "emotions": {"10": "Joy"}}')
    labels = prepare_mine(source, tmp_path / "out", label_names=tmp_path / "names.json").schema.labels
    assert [labels[index] for index in (0, 1, 31)] == ["Praise", "intention_1", "Joy"]
    (tmp_path / "names.json").write_text('{"goal": ["Praise"],}')
    with pytest.raises(ValueError, match=r"not valid JSON.*line 1"):
        prepare_mine(source, tmp_path / "out", label_names=tmp_path / "names.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": 20}, "none of the rows 0 to 19"),
        ({"id": -1}, "none of the rows 0 to 19"),
        ({"goal": [21]}, "row 1, column 'goal'"),
        ({"emotion": [1, 2]}, "not one emotion"),
        ({"emotion": None}, "not one emotion"),
    ],
)
def test_invalid_record_is_reported_and_preserves_output(change, message, source, posts, tmp_path):
    prepare_mine(source, tmp_path / "out")
    (source / "test_new_update.json").write_text(json.dumps([{"id": 4, "goal": [1], "emotion": 1} | change]))
    with pytest.raises(ValueError, match=message):
        prepare_mine(source, tmp_path / "out")
    match_rows(tmp_path / "out", posts)


def test_ids_that_restart_in_each_split_are_rejected(source, tmp_path):
    for path in source.glob("*.json"):
        path.write_text(json.dumps([{"id": index, "goal": [], "emotion": 0} for index in range(4)]))
    with pytest.raises(ValueError, match="in train too"):
        prepare_mine(source, tmp_path / "out")


def test_script_output_opens_with_load_dataset(source, posts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, Path(__file__).parents[2] / "datasets_scripts/mine.py", "in"], check=True)
    test = [post for post in posts if post.split == "test"]
    assert list(load_dataset("mine")["test"]["labels"]) == [post.labels for post in test]
    assert list(load_dataset("mine", "intention")["test"]["labels"]) == [post.goal for post in test]
    assert next(iter(load_dataset("mine", "emotion", streaming=True)["test"]))["labels"] == [test[0].emotion]

    np.save(source / "text_feats_final.npy", np.full((20, 768), 2, np.float32))
    main(["prepare", "mine", "."])  # the earlier output is now inside the source
    assert load_dataset("mine")["test"][0]["text"] == [[2] * 768]


def test_damaged_image_is_rejected_or_skipped(posts, tmp_path):
    source = files.write_posts(tmp_path / "in", posts, encode_image(), encode_video())
    id_map = files.write_id_map(tmp_path, posts)
    damaged_path = next(source.rglob("1.png"))
    damaged_path.write_bytes(b"noise")
    with pytest.raises(ValueError, match=f"files: 1.*{damaged_path.parent.name}.*1.png"):
        prepare_mine(source, tmp_path / "out", id_map=id_map)
    assert "absent: 1." in str(prepare_mine(source, tmp_path / "out", id_map=id_map, skip_bad_media=True))
    assert [str(damaged_path.with_name("2.JPG"))] in [row["image"] for row in read_rows(tmp_path / "out")]
    assert str(tmp_path) not in (tmp_path / "out" / "README.md").read_text()


def test_training_on_load_dataset_equals_training_on_directory(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare_mine(source)
    expected = train_tiny_model("mine", "from-directory", max_steps=4).model
    actual = train_tiny_model(load_dataset("mine").filter(lambda row: True), "from-dataset-dict", max_steps=4).model
    assert len(actual.config.label_groups["emotion"]) == 11
    assert actual.config.run["credit"] == expected.config.run["credit"]
    assert "research only" in actual.config.run["credit"]
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)

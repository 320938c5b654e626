import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from datasets import Audio, Video, load_dataset
from hub.loopback_hub import Repo
from PIL import Image
from recordings import create_gray_frames, create_tone, write_clip, write_wav
from scipy.io import wavfile
from sources.mosei_files import write_table
from tiny_data import write_features

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset
from mmseq2set.hub import data, data_tables, repos
from mmseq2set.media.recordings import read_audio, read_frames

GPS_TAG = 0x8825


@pytest.fixture
def posts(tmp_path):
    exif = Image.Exif()
    exif[GPS_TAG] = {1: "N", 2: (52.0, 31.0, 12.0)}
    photo = tmp_path / "home.jpg"
    Image.new("RGB", (8, 8)).save(photo, exif=exif)
    speech = write_wav(
        tmp_path / "talk.wav", np.concatenate([create_tone(1, pitch) for pitch in range(200, 1200, 100)])
    )
    video = write_clip(tmp_path / "a.mp4", create_gray_frames(40), create_tone(4))
    silent_video = write_clip(tmp_path / "b.mp4", create_gray_frames(4))
    rows = [
        {"audio": f"{speech}#t=2,2.5", "image": [str(photo)], "group": "Ada Lovelace"},
        {"audio": f"{video}#t=1,2", "video": f"{video}#t=1,2", "group": "Alan Turing"},
        {"audio": silent_video, "group": "Ada Lovelace"},
        {"audio": f"{speech}#t=7,7.5"},
    ]
    modalities = [Modality(kind, kind) for kind in ("audio", "image", "video")]
    schema = Schema(["a"], modalities, {"one": ["a"]}, credit="- Made by us.", optional=["group"])
    pairs = [("test", {"id": index, "labels": [0]} | row) for index, row in enumerate(rows)]
    write_dataset(tmp_path / "posts", schema, pairs, notes=["Columns not used: 'diagnosis'.", "Ignored 'salary'."])
    return tmp_path / "posts"


def download_split(hub, directory, split="test"):
    for name, content in hub.repos["datasets/me/posts"].files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return mmseq2set.open_dataset(directory).split(split)[:]


def get_dominant_frequency(path):
    return np.abs(np.fft.rfft(read_audio(path), 16_000)).argmax()


def test_only_referenced_media_ranges_are_uploaded(hub, posts, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_FILES_PER_COMMIT", 2)
    main(["push", str(posts), "--original-media"])
    directory = tmp_path / "original"
    rows = download_split(hub, directory)
    assert rows["audio"][0].endswith(".wav#t=2,2.5")
    assert len(read_audio(directory / rows["audio"][0])) == 8000
    assert (directory / rows["image"][0][0]).read_bytes() == (tmp_path / "home.jpg").read_bytes()

    main(["push", str(posts)])
    directory = tmp_path / "excerpts"
    rows = download_split(hub, directory)
    assert not (directory / "media").exists()
    assert [path and len(read_audio(path)) for path in rows["audio"]] == [8000, 16_000, None, 8000]
    features = load_dataset(str(directory))["test"].features
    assert [features[name] for name in ("audio", "image", "video")] == [Audio(), datasets.Image(), Video()]
    assert get_dominant_frequency(directory / rows["audio"][3]) == 900
    assert [round(np.mean(frame) / 5) for frame in read_frames(directory / rows["video"][1], 10)] == [*range(10, 20)]
    np.testing.assert_array_equal(read_audio(rows["audio"][1]), read_audio(rows["video"][1]))
    assert rows["group"] == ["0", "1", "0", None]
    with Image.open(directory / rows["image"][0][0]) as photo:
        assert not photo.getexif().get_ifd(GPS_TAG)
    card = (directory / "README.md").read_text("utf-8")
    assert "diagnosis" not in card and "salary" not in card
    assert card.endswith("- Made by us.\n")
    assert "diagnosis" in (posts / "README.md").read_text("utf-8")

    repo = hub.repos["datasets/me/posts"]
    assert max(repo.commit_sizes) == 2
    expected_files = dict(repo.files)
    hub.blobs.clear()
    main(["push", str(posts)])
    assert repo.files == expected_files
    assert not hub.blobs

    mmseq2set.push_dataset(directory, "posts")  # a downloaded copy, whose media are embedded
    assert download_split(hub, tmp_path / "again")["image"] == rows["image"]


def test_large_table_is_sharded_in_row_order(hub, tmp_path, monkeypatch):
    for module in (data, data_tables):
        monkeypatch.setattr(module, "MAX_SHARD_BYTES", 1)
    monkeypatch.setattr(data_tables, "MAX_ROW_GROUP_BYTES", 1)
    images = [[Image.new("L", (2, 2), index)] * (1 + index % 2) for index in range(20)]
    mmseq2set.push_dataset({"test": pd.DataFrame({"label": "joy", "image": images})}, "posts")
    assert hub.repos["datasets/me/posts"].commit_sizes == [1, 1, 1, 1]
    rows = download_split(hub, tmp_path / "copy")
    assert [len(paths) for paths in rows["image"]] == [1, 2] * 10
    loaded_rows = load_dataset(str(tmp_path / "copy"))["test"]
    assert [images[0].getpixel((0, 0))[0] for images in loaded_rows["image"]] == list(range(20))


@pytest.mark.parametrize("original_media", [False, True])
def test_channel_selection_survives_push(hub, tmp_path, original_media):
    path = tmp_path / "call.wav"
    wavfile.write(path, 16_000, (np.stack([create_tone(2, 300), create_tone(2, 700)], 1) * 20_000).astype(np.int16))
    cells = [f"{path}#t=0.5,1.5&channel=1", f"{path}#t=0,&channel=2"]
    rows = [("test", {"id": index, "labels": [], "audio": cell}) for index, cell in enumerate(cells)]
    write_dataset(tmp_path / "posts", Schema(["a"], [Modality("audio", "audio")]), rows)
    mmseq2set.push_dataset(tmp_path / "posts", "posts", original_media=original_media)
    published_cells = download_split(hub, tmp_path / "copy")["audio"]
    for cell, published_cell in zip(cells, published_cells, strict=True):
        np.testing.assert_allclose(read_audio(tmp_path / "copy" / published_cell), read_audio(cell), atol=1e-4)
    assert [get_dominant_frequency(tmp_path / "copy" / cell) for cell in published_cells] == [300, 700]


def test_speaker_names_and_excluded_rows_are_not_uploaded(hub, tmp_path):
    rows = [["text", "chat", "who", "joy", "anger", "split"]]
    for index in range(12):
        is_rated = index % 3 != 1
        text = f"public {index}" if is_rated else f"withheld {index}"
        ratings = [index % 2, 1 - index % 2] if is_rated else ["", ""]
        split = "train" if index < 9 else "validation"
        rows.append([text, index // 3, "Ada" if index % 2 else "Alan", *ratings, split])
    options = {"text": "text", "labels": "joy,anger", "blank_labels": "unknown"}
    options |= {"context": 2, "conversation": "chat", "speaker": "who"}
    mmseq2set.prepare_table(write_table(tmp_path / "chats.csv", rows), tmp_path / "posts", **options)
    assert mmseq2set.open_dataset(tmp_path / "posts").split("train")[0]["context"] == ["withheld 1", "public 2"]

    main(["push", str(tmp_path / "posts")])
    for name, content in hub.repos["datasets/me/posts"].files.items():
        text = str(pq.read_table(io.BytesIO(content)).to_pylist() if name.endswith(".parquet") else content)
        assert not any(secret in text for secret in ("withheld", "Ada", "Alan")), name
    published_rows = download_split(hub, tmp_path / "copy", "train")
    assert published_rows["context"][:2] == [["public 2"], ["public 0"]]
    assert published_rows["context_window"][0]["speakers"] == [None, "speaker 0"]
    assert published_rows["speaker"][:4] == [["speaker 0"]] * 2 + [["speaker 1"]] * 2

    main(["push", str(tmp_path / "posts"), "--keep-speaker-names"])
    assert download_split(hub, tmp_path / "named", "train")["speaker"][0] == ["Alan"]


def test_unreadable_media_are_reported_before_repo_is_created(hub, posts, tmp_path):
    (tmp_path / "home.jpg").unlink()
    (tmp_path / "b.mp4").write_bytes(b"")
    with pytest.raises(ValueError, match=r"2 in all.*b\.mp4 is empty.*home\.jpg"):
        mmseq2set.push_dataset(posts, "posts")
    assert not hub.repos


def test_notes_are_removed_from_format_1_card(hub, tmp_path):
    source = Path(__file__).parents[1] / "fixtures" / "format-1" / "data"
    card = shutil.copytree(source, tmp_path / "posts") / "README.md"
    card.write_text(card.read_text("utf-8") + "\nMy own words.\n\n- Columns not used\\: 'diagnosis'.\n", "utf-8")
    mmseq2set.push_dataset(tmp_path / "posts", "posts")
    assert download_split(hub, tmp_path / "copy") == mmseq2set.open_dataset(source).split("test")[:]
    assert (tmp_path / "copy" / "README.md").read_text("utf-8").endswith("My own words.\n\n")


def test_public_repo_requires_public_flag_and_earlier_tables_are_removed(hub, tmp_path):
    files = {"LICENSE": b"mine", "README.md": b"---\nlicense: mit\n---\n"}
    repo = hub.repos["datasets/me/data"] = Repo(private=False, files=dict(files))
    with pytest.raises(ValueError, match=r"is public.*--public"):
        mmseq2set.push_dataset(write_features(tmp_path / "data"), "data")
    assert repo.files == files
    for seed in (0, 1):
        main(["push", write_features(tmp_path / "data", seed), "--public"])
    assert set(repo.files) == {*files, *(f"data/{path.name}" for path in tmp_path.glob("data/data/*"))}


def test_research_only_data_is_published_only_with_permission(hub, tmp_path):
    schema = Schema(["a"], [Modality("text", "text")], redistributable=False)
    write_dataset(tmp_path / "mine", schema, [("train", {"id": 0, "labels": [], "text": "a post"})])
    with pytest.raises(SystemExit, match=r"no right to redistribute.*--redistribution-permitted"):
        main(["push", str(tmp_path / "mine"), "--public"])
    assert not hub.repos
    main(["push", str(tmp_path / "mine"), "private"])
    main(["push", str(tmp_path / "mine"), "--public", "--redistribution-permitted"])
    assert [repo.private for repo in hub.repos.values() if repo.files] == [True, False]


@pytest.mark.parametrize("files", [{"README.md": b"# My survey"}, {"train.csv": b"a,b"}, None])
def test_other_dataset_is_replaced_only_with_overwrite(hub, tmp_path, files):
    if files:
        hub.repos["datasets/me/data"] = Repo(private=True, files=dict(files))
    else:
        schema = Schema(["other"], [Modality("text", "text")])
        write_dataset(tmp_path / "other", schema, [("train", {"id": 0, "labels": [], "text": "a post"})])
        mmseq2set.push_dataset(tmp_path / "other", "data")
    repo = hub.repos["datasets/me/data"]
    expected_files = dict(repo.files)
    directory = write_features(tmp_path / "data")
    with pytest.raises(SystemExit, match=r"another data set.*--overwrite"):
        main(["push", directory])
    assert repo.files == expected_files
    main(["push", directory, "--overwrite"])
    assert b"rare" in repo.files["README.md"]


def test_rate_limited_commit_is_retried(hub, tmp_path, monkeypatch):
    delays = []
    monkeypatch.setattr(repos, "time", SimpleNamespace(sleep=delays.append))
    directory = write_features(tmp_path / "posts")
    hub.commit_failures = [(429, {"Retry-After": "7"}), (429, {"RateLimit": '"api";r=0;t=55'}), (429, {})]
    mmseq2set.push_dataset(directory, "posts")
    assert delays == [7, 55, 4 * repos.INITIAL_RETRY_SECONDS]
    assert download_split(hub, tmp_path / "copy") == mmseq2set.open_dataset(directory).split("test")[:]

    hub.commit_failures = [(429, {})] * repos.MAX_COMMIT_ATTEMPTS
    with pytest.raises(OSError, match=r"rate limit.*pushing again"):
        mmseq2set.push_dataset(write_features(tmp_path / "posts", seed=1), "posts")

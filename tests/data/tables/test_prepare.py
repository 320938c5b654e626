import io
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, List, Value
from recordings import create_tone, write_audio_tracks
from sources import media_files

from mmseq2set.cli import main
from mmseq2set.data.dataset import open_dataset
from mmseq2set.data.tables import read_inputs


def encode_png(gray_level):
    buffer = io.BytesIO()
    PIL.Image.new("L", (8, 8), gray_level).save(buffer, "PNG")
    return buffer.getvalue()


def create_frame(row_count=3, **columns):
    texts = [f"row {index}" for index in range(row_count)]
    return pd.DataFrame({"text": texts, "joy": np.arange(row_count) % 2} | columns)


@pytest.mark.parametrize("options", [{}, {"text": 1, "labels": 2, "id": 3}, {"text": "0", "labels": "1"}])
def test_directory_without_headers(write_file, run_prepare, options):
    write_file("in/labels.txt", "joy\nsad\nawe\n")
    write_file("in/train.tsv", "so good\t0\ta1\nso so\t0,1\ta2\nfine too\t0\ta3\n")
    directory = write_file("in/my-dev.tsv", '"a ""big"" sky"\t2\tb1\n').parent
    schema, rows, _ = run_prepare(directory, **options)
    assert schema.labels == ["joy", "sad", "awe"]
    assert rows["a2"] == {"id": "a2", "labels": {"joy", "sad"}, "text": "so so", "split": "train"}
    assert rows["b1"] == {"id": "b1", "labels": {"awe"}, "text": 'a "big" sky', "split": "validation"}


def test_positions_with_ambiguous_first_row_require_header_option(write_file, run_prepare):
    path = write_file("test.csv", "Thanks,gratitude\nso good,joy\nso bad,anger\n")
    with pytest.raises(ValueError, match="`header=True` or `header=False`"):
        run_prepare(path, text=1, labels=2)
    assert len(run_prepare(path, text=1, labels=2, header=False).rows) == 3


def test_split_files_may_differ_in_format_and_column_order(write_file, run_prepare):
    write_file("in/train.csv", "id,text,joy,sad\na,one,1,0\nb,two,0,0\n")
    write_file("in/test.csv", "id,text,joy,sad\nd,hidden,,\n")
    _, rows, notes = run_prepare(
        write_file("in/valid.jsonl", '{"SAD": 1, "Joy": 0, "text": "three", "id": "c"}').parent
    )
    assert {row_id: row["labels"] for row_id, row in rows.items()} == {"a": {"joy"}, "b": set(), "c": {"sad"}}
    assert "test split has no labels" in notes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.csv": "train", "train_old.csv": "train"}, "two tables for train"),
        ({"train_text.txt": "train", "train_labels.txt": "train"}, "parallel files.*join them"),
        ({"a.csv": "train", "b.csv": "test"}, "no tables named train"),
        ({"train.csv": "train", "test.csv": "train"}, "disagrees"),
        ({"all.csv": "holdout"}, "row 2, column 'split': 'holdout'"),
    ],
)
def test_ambiguous_splits_raise(write_file, run_prepare, files, message):
    paths = [write_file(f"in/{name}", f"text,joy,split\nhi,1,{split}\n") for name, split in files.items()]
    with pytest.raises(ValueError, match=message):
        run_prepare(paths[0].parent)


def test_unpaired_surrogate_becomes_replacement_character(write_file, run_prepare):
    line = '{"id": "a\\ud83d", "text": "cut \\ud83d, whole \\ud83d\\ude00", "labels": ["joy\\udc00"]}\n'
    row = run_prepare(write_file("test.jsonl", line * 2)).rows["a\ufffd"]
    assert (row["text"], row["labels"]) == ("cut \ufffd, whole 😀", {"joy\ufffd"})


@pytest.mark.parametrize(
    "order",
    [
        [10, 2, 1, 3, 4, 0],
        ["10:00", "0:59", "0:07", "9:00", "9:30", "0:00"],
        ["0:01:00,5", "0:00:59", "0:00:07", "0:01:00,25", "1:00:00", "0:00:00"],
        ["2025-02-01", "2025-01-02 9:05", "2025-01-02", "2025-01-02T10:00:00", "2025-03-01", "2025-01-01"],
        [
            *("2025-01-01T23:00:00-05:00", "2025-01-02T01:00Z", "2025-01-02 05:00:00+0530"),
            *("2025-01-02 02:00:00.5 UTC", "2025-01-03T00:00:00+01", "2025-01-01T00:00:00Z"),
        ],
        pd.to_datetime([10, 2, 1, 3, 4, 0], unit="h", utc=True),
    ],
)
def test_context_follows_order_and_never_crosses_splits(run_prepare, order):
    frame = create_frame(6, chat=list("aaaaab"), turn=order, split=["train"] * 4 + ["dev", "train"])
    contexts = run_prepare(frame, context=1, conversation="chat", order="turn").get_column("context")
    assert contexts == [["row 3"], ["row 2", "row 3"], ["row 1"], ["row 1", "row 0"], None, None]


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (["2025-01-01T10:00Z", "2025-01-01T10:30"], "row 2.*only one has a time zone"),
        (["2025-01-01", "2025-13-01"], "row 2.*not an ISO 8601 date"),
        (["01/02/2025", "02/01/2025"], "row 1.*not an ISO 8601 date"),
        (["59:00", "1:00:00"], "row 1.*H:MM:SS"),
        (["1:00", "soon"], "row 2.*not a clock time"),
        ([1, None], "row 2.*no position"),
    ],
)
def test_ambiguous_order_raises(run_prepare, order, message):
    with pytest.raises(ValueError, match=message):
        run_prepare(create_frame(2, chat="a", turn=order), labels="joy", context=1, conversation="chat", order="turn")


def test_media_paths_are_resolved(write_file, run_prepare):
    video = str(write_file("in/media/c.mp4", media_files.encode_video()).resolve())
    first_image = str(write_file("in/media/a.png", encode_png(0)).resolve())
    second_image = str(write_file("in/media/b.png", encode_png(9)).resolve())
    content = 'clip,pics,joy\n"media/c.mp4#t=1,2.5",media/a.png; media/b.png,1\nmedia\\c.mp4,,0\n,media/a.png,1\n'
    path = write_file("in/test.csv", content)

    prepared = run_prepare(path, video="clip", image="pics")
    assert prepared.get_column("video") == prepared.get_column("audio") == [f"{video}#t=1,2.5", video, None]
    assert prepared.get_column("image") == [[first_image, second_image], None, [first_image]]
    columns = {modality.name: modality.columns for modality in prepared.schema.modalities}
    assert columns == {"audio": ["clip"], "image": ["pics"], "video": ["clip"]}
    schema = run_prepare(path.parent, video="clip", video_audio=False).schema
    assert [modality.name for modality in schema.modalities] == ["video"]

    Path(second_image).unlink()
    with pytest.raises(ValueError, match=r"files: 1\..*b\.png"):
        run_prepare(path.parent, image="pics")


def test_features_from_columns_cells_and_files(tmp_path, run_prepare):
    matrix = np.arange(6.0).reshape(3, 2)
    np.save(tmp_path / "all.npy", matrix)
    np.savez(tmp_path / "keyed.npz", names=["v2", "v1"], other=matrix[:2] + 9, joined=matrix[:2])
    np.savez(tmp_path / "named.npz", v1=matrix, v9=matrix[0])
    frame = create_frame(
        f1=[1, None, 3],
        f2=[2, None, None],
        cell=["[1, 2]", [[3, 4], [5, 6]], None],
        clip=["v1", "v2", "v3"],
        file=[str(tmp_path / "all.npy"), "", ""],
    )
    features = {"face": "f?", "cell": "cell", "file": "file", "matrix": tmp_path / "all.npy"}
    assert run_prepare(frame, features=features).get_column("matrix") == matrix[:, None].tolist()

    features |= {"joined": tmp_path / "keyed.npz", "named": tmp_path / "named.npz"}
    prepared = run_prepare(frame, features=features, key="clip")
    assert {modality.size for modality in prepared.schema.modalities} == {2}
    assert prepared.get_column("face") == [[[1, 2]], None, [[3, 0]]]
    assert prepared.get_column("cell") == [[[1, 2]], [[3, 4], [5, 6]], None]
    assert prepared.get_column("file") == prepared.get_column("named") == [matrix.tolist(), None, None]
    assert prepared.get_column("joined") == [[[2, 3]], [[0, 1]], None]

    with pytest.raises(ValueError, match="`key"):
        run_prepare(frame, features={"joined": tmp_path / "keyed.npz"})
    with pytest.raises(ValueError, match="3 rows and no keys"):
        run_prepare(create_frame(4), features={"matrix": tmp_path / "all.npy"})


def test_glob_pattern_skips_label_and_id_columns(run_prepare):
    prepared = run_prepare(create_frame(id=[1, 2, 3], a=[1, 2, 3]), text="text", labels="joy", features={"x": "*"})
    assert prepared.schema.modalities[1].columns == ["a"]


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "pickle.npy"])
def test_array_files_never_run_code(tmp_path, run_prepare, name):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    np.save(tmp_path / "objects.npy", np.array([Payload()] * 3))
    np.savez(tmp_path / "objects.npz", x=np.array([Payload()] * 3))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ValueError, match="could run code"):
        run_prepare(create_frame(), features={"x": tmp_path / name})
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("source_type", ["object", "saved", "parquet", "hub"])
def test_datasets_keep_their_label_names(tmp_path, run_prepare, monkeypatch, source_type):
    features = Features({"text": Value("string"), "y": List(ClassLabel(names=["sad", "joy", "awe"]))})
    dataset = Dataset.from_dict({"text": ["a", "b", "c"], "y": [[1], [0, 1], []]}, features)
    splits = DatasetDict(train=dataset.select([2, 1]), dev=dataset.select([0]))
    source = tmp_path / "in"
    if source_type == "object":
        source = splits
    elif source_type == "saved":
        splits.save_to_disk(source)
    elif source_type == "parquet":
        for name, split in splits.items():
            split.to_parquet(source / "data" / f"{name}-00000-of-00001.parquet")
    else:
        source = "someone/feelings"
        monkeypatch.setattr("datasets.load_dataset", lambda *arguments: {(source, "small"): splits}[arguments])
    prepared = run_prepare(source, config="small")
    assert prepared.schema.labels == ["sad", "joy", "awe"]
    assert prepared.get_column("labels") == [set(), {"sad", "joy"}, {"joy"}]


def test_embedded_media_is_extracted_to_files(run_prepare):
    contents = [encode_png(index) for index in range(3)]
    images = [{"bytes": content, "path": "a.png"} for content in contents]
    source = Dataset.from_dict({"image": images, "joy": [0, 1, 0]}).cast_column("image", Image())
    paths = [Path(path) for (path,) in run_prepare(source).get_column("image")]
    assert [(path.read_bytes(), path.suffix) for path in paths] == [(content, ".png") for content in contents]


def test_command_passes_its_flags(tmp_path):
    create_frame(10, a=range(10), mood=list("ab") * 5, size=list("cd") * 5).to_csv(tmp_path / "all.csv", index=False)
    command = ["prepare", "table", str(tmp_path / "all.csv"), "--output", str(tmp_path / "out"), "--labels", "joy"]
    main([*command, "--one-of", "mood", "--one-of", "size", "--features", "x=a", "--credit", "Made by *us*."])
    schema = open_dataset(tmp_path / "out").schema
    assert (schema.labels, list(schema.groups), schema.credit) == (["joy", *"abcd"], ["mood", "size"], "Made by *us*.")
    with pytest.raises(SystemExit, match="needs a name"):
        main([*command, "--features", "a"])
    with pytest.raises(SystemExit, match="OLD=NEW"):
        main([*command, "--rename", "joy"])


@pytest.mark.parametrize(
    ("name", "options", "split_sizes", "label_count"),
    [
        ("goemotions", {}, [43410, 5426, 5427], 28),
        ("brighter", {}, [2764, 115, 2767], 5),
        ("ravdess", {"audio": "audio", "features": {"face": "AU*"}, "one_of": "emotion"}, [840, 240, 360], 8),
    ],
)
def test_real_tables(real_data, run_prepare, name, options, split_sizes, label_count):
    schema, rows, _ = run_prepare(real_data / name, **options)
    counts = Counter(row["split"] for row in rows.values())
    assert [counts[split] for split in ("train", "validation", "test")] == split_sizes
    assert len(schema.labels) == label_count


def test_real_tables_keep_unrated_and_soft_labels(real_data, run_prepare):
    rows = run_prepare(real_data / "meld", text="text", one_of="emotion,act", blank_labels="unknown").rows
    unrated_counts = {(row["split"], len(row["unrated"])) for row in rows.values()}
    assert unrated_counts == {("train", 0), ("validation", 12), ("test", 12)}
    options = {"text": "sentence", "labels": "anger,disgust,neutral", "label_threshold": 0.3, "soft_labels": True}
    row = run_prepare(real_data / "crema_d" / "clips.csv", **options).rows["1001_DFA_ANG_XX"]
    assert (row["labels"], row["shares"]) == ({"anger"}, pytest.approx([0.667, 0.222, 0.111]))


def test_bad_media_are_all_reported_or_skipped(tmp_path, write_file, run_prepare):
    write_file("good.mp4", media_files.encode_video())
    write_file("mute.mp4", media_files.encode_video(has_audio=False))
    write_file("noise.mp4", b"noise")
    write_file("lfs.mp4", b"version https://git-lfs.github.com/spec/v1")
    file_names = [f"{stem}.mp4" for stem in ("good", "mute", "noise", "lfs", "gone, for good")]
    path = write_file("test.csv", create_frame(5, clip=file_names, secret_column=7).to_csv(index=False))
    with pytest.raises(ValueError, match=r"(?s)files: 3\..*noise.mp4 is damaged.*Git LFS.*gone, for good"):
        run_prepare(path, text="text", video="clip")
    with pytest.raises(ValueError, match=r"(?s)files: 4\..*mute.mp4 has no audio track"):
        run_prepare(path, text="text", audio="clip")

    prepared = run_prepare(path, text="text", video="clip", skip_bad_media=True)
    assert [sum(map(bool, prepared.get_column(kind))) for kind in ("text", "video", "audio")] == [5, 2, 1]
    card = (tmp_path / "prepared" / "README.md").read_text()
    assert "treated as absent\\: 3" in card
    for private_text in ("secret_column", "mp4"):
        assert private_text in prepared.notes
        assert private_text not in card.replace("\\", "")


def test_path_template_in_preparation_and_prediction(tmp_path, write_file, run_prepare):
    paths = [str(write_file(f"pics/dia7_utt0{turn}.png", encode_png(turn)).resolve()) for turn in (1, 2)]
    table_path = write_file("test.csv", "dialogue,turn,mood\n7,1,a\n7,2,b\n7,,b\n")
    prepared = run_prepare(table_path, image="pics/dia{dialogue}_utt{turn:02}.png", one_of="mood")
    assert prepared.get_column("image") == [paths[:1], paths[1:], None]
    assert prepared.get_column("image") == [row["image"] for row in read_inputs(table_path, prepared.schema.modalities)]

    prepared = run_prepare(table_path, image=f"{tmp_path}/pics/dia7_utt0{{turn}}.png", one_of="mood")
    assert prepared.rows["0"]["image"] == paths[:1]
    assert tmp_path.name not in (tmp_path / "prepared" / "README.md").read_text()


@pytest.mark.parametrize("marker", ["NONE", "-1", "?"])
def test_unlabeled_test_file_is_dropped(write_file, run_prepare, marker):
    write_file("in/train.csv", create_frame(9, sad=0).to_csv(index=False))
    _, rows, notes = run_prepare(write_file("in/test.csv", f"text,joy,sad\nhidden,{marker},{marker}\n").parent)
    assert len(rows) == 9
    assert "test split has no labels" in notes


def test_conversation_may_span_several_columns(tmp_path, write_file):
    path = write_file("test.csv", create_frame(4, episode=[1, 1, 2, 2], scene=1).to_csv(index=False))
    flags = ["--labels", "joy", "--context", "1", "--conversation", "episode", "--conversation", "scene"]
    main(["prepare", "table", str(path), "--output", str(tmp_path / "out"), *flags])
    dataset = open_dataset(tmp_path / "out")
    expected = [["row 1"], ["row 0"], ["row 3"], ["row 2"]]
    assert dataset.split("test")["context"] == expected
    assert [row["context"] for row in read_inputs(path, dataset.schema.modalities)] == expected


@pytest.mark.parametrize("flags", ["table a --output o --audio", "mosei a --folds", "mine a --id-map"])
def test_single_value_flag_rejects_second_value(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["prepare", *flags.split(), "first", flags.split()[-1], "second"])
    assert "given twice" in capsys.readouterr().err


def test_number_lists_are_features_and_never_text(run_prepare):
    frame = pd.DataFrame({"emotion": list("abab"), "pixels": ["0 11", "[1. 2.]", "3, 4", "5 6"]})
    with pytest.raises(ValueError, match="`features"):
        run_prepare(frame)
    assert run_prepare(frame, features={"x": "pixels"}).get_column("x") == [[[0, 11]], [[1, 2]], [[3, 4]], [[5, 6]]]


def test_dubbed_audio_track_is_noted(tmp_path, run_prepare):
    path = write_audio_tracks(tmp_path / "film.mkv", [create_tone(1), create_tone(1, 880)], languages=["eng", "ger"])
    frame = create_frame(4, clip=[f"{path}#t=0.{start},1" for start in range(4)])
    run_prepare(frame.assign(split=["train", "train", "validation", "test"]), audio="clip")
    assert "Audio track 2 is in another language" in (tmp_path / "prepared" / "README.md").read_text()

import copy
import csv
import hashlib
import json
import pickle
import shutil
import threading
from collections import defaultdict
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from operator import attrgetter

import numpy as np
import pytest
from datasets import load_dataset
from sources import mosei_files as files
from sources.media_files import encode_video
from sources.prepared_rows import assert_sequence_equal, read_rows

from mmseq2set import open_dataset
from mmseq2set.cli import main
from mmseq2set.data.mosei import folds as folds_module
from mmseq2set.data.mosei import prepare_mosei
from mmseq2set.data.mosei.alignment import compute_interval_means
from mmseq2set.data.mosei.folds import read_folds

MODALITIES = ("text", "audio", "video")
get_sdk_id = attrgetter("sdk_id")
get_clip_id = attrgetter("clip_id")


@pytest.fixture(autouse=True)
def disable_download(monkeypatch, tmp_path):
    monkeypatch.setattr(folds_module, "FOLDS_URL", (tmp_path / "absent").as_uri())


@pytest.fixture(scope="module")
def content():
    return files.generate_videos()


@pytest.fixture(scope="module")
def csd(content, tmp_path_factory):
    return files.write_csd(tmp_path_factory.mktemp("csd"), content)


@pytest.fixture
def folds(content, tmp_path):
    return files.write_folds(tmp_path, content)


def match_rows(directory, content, get_id=None):
    """Assert that the written ids, splits and labels are the expected ones, and return (row, expected) pairs."""
    rows = read_rows(directory)
    expected_rows = [utterance for fold in files.FOLDS for utterance in content.get_fold(fold)]
    if get_id:
        rows.sort(key=lambda row: row["id"])
        expected_rows.sort(key=get_id)
        assert [row["id"] for row in rows] == [get_id(utterance) for utterance in expected_rows]
    assert [(row["split"], row["labels"]) for row in rows] == [
        (utterance.split, utterance.labels) for utterance in expected_rows
    ]
    return list(zip(rows, expected_rows, strict=True))


def assert_features(pairs):
    for row, utterance in pairs:
        for modality in MODALITIES:
            assert_sequence_equal(row[modality], utterance.features[modality])


@pytest.mark.parametrize("workers", [1, 2])
def test_csd_is_aligned_to_words(csd, folds, content, tmp_path, workers):
    summary = prepare_mosei(csd, tmp_path / "out", folds=folds, workers=workers)
    pairs = match_rows(tmp_path / "out", content, get_sdk_id)
    assert_features(pairs)
    assert all(row["transcript"] == " ".join(utterance.words) for row, utterance in pairs)
    assert any(row["video"] is None for row, _ in pairs) and any(not row["labels"] for row, _ in pairs)
    assert (
        summary.non_finite["audio"]
        == sum((~np.isfinite(utterance.features["audio"])).sum() for _, utterance in pairs)
        > 0
    )
    assert "Kept 27 of 30 rows" in str(summary) and "3 rows of 1 videos, because their video is in no" in str(summary)
    assert not summary.schema.redistributable


def test_interval_means_match_reference_on_unsorted_intervals():
    rng = np.random.default_rng(0)
    for frame_count in rng.integers(0, 30, 100):
        intervals = np.cumsum(rng.integers(0, [20, 6], (frame_count, 2)), axis=1) / 10
        references = np.cumsum(rng.integers(0, [20, 6], (8, 2)), axis=1) / 10
        features = rng.normal(size=(frame_count, 3))
        groups = [features[files.find_overlaps(intervals, *reference)] for reference in references]
        expected = [group.mean(axis=0) if len(group) else np.zeros(3) for group in groups]
        np.testing.assert_allclose(compute_interval_means(references, features, intervals), expected, atol=1e-6)


def test_csd_unaligned_keeps_frames(csd, folds, content, tmp_path):
    main(["prepare", "mosei", str(csd), "--unaligned", "--folds", str(folds), "--output", str(tmp_path / "out")])
    for row, utterance in match_rows(tmp_path / "out", content, get_sdk_id):
        frames, intervals = content.sequences["audio"][utterance.video]
        assert_sequence_equal(row["audio"], frames[files.find_overlaps(intervals, utterance.start, utterance.end)])
        assert_sequence_equal(row["text"], utterance.features["text"])


def test_pauses_are_removed_without_words_file(folds, content, tmp_path):
    for index, name in enumerate(("labels", *MODALITIES)):
        files.write_sequence(tmp_path / "in" / f"{index}.bin", "root", content.sequences[name])
    summary = prepare_mosei(tmp_path / "in", tmp_path / "out", folds=folds)
    assert_features(match_rows(tmp_path / "out", content, get_sdk_id))
    assert summary.schema.extras == []


def test_csd_prefers_facet_and_reads_labels_by_dimension_name(csd, folds, content, tmp_path):
    source = shutil.copytree(csd, tmp_path / "in")
    video = files.IRREGULAR_IDS[0]
    times = np.array([[0.0, 1.0]])
    files.write_sequence(source / "OpenFace.csd", "OpenFace_2", {video: (np.ones((1, 713)), times)})
    files.write_sequence(source / "sounds.csd", "x", {video: (np.array([[b"AH0"]]), times)})
    reversed_labels = {
        video: (values[:, :0:-1], spans) for video, (values, spans) in content.sequences["labels"].items()
    }
    files.write_sequence(
        source / "labels/CMU_MOSEI_Labels.csd", "Emotion Labels", reversed_labels, files.EMOTIONS[::-1]
    )
    summary = prepare_mosei(source, tmp_path / "out", folds=folds)
    assert_features(match_rows(tmp_path / "out", content, get_sdk_id))
    assert "Not used: OpenFace.csd, sounds.csd" in str(summary)


def test_csd_keyed_by_segment(folds, content, tmp_path):
    prepare_mosei(files.write_sdk_aligned(tmp_path / "in", content), tmp_path / "out", folds=folds)
    for row, utterance in match_rows(tmp_path / "out", content, get_sdk_id):
        assert_sequence_equal(row["text"], utterance.features["text"])
        assert_sequence_equal(
            row["audio"][1:-1], utterance.features["audio"][1:-1]
        )  # the SDK truncates the first and last word


@pytest.mark.parametrize(
    ("write", "get_id"),
    [
        (partial(files.write_tailor, side="right"), None),
        (partial(files.write_tailor, side="left", use_tensors=True), None),
        (partial(files.write_emotion_pickle, side="left"), None),
        (partial(files.write_emotion_pickle, side="right"), None),
        (files.write_mult, get_sdk_id),
    ],
)
def test_word_aligned_pickles_equal_the_csd(write, get_id, content, tmp_path):
    source = write(tmp_path, content).rename(tmp_path / "renamed")
    prepare_mosei(source, tmp_path / "out", labels=get_id and files.write_labels(tmp_path, content))
    assert_features(match_rows(tmp_path / "out", content, get_id))


def remove_zero_vectors(sequence):
    return sequence[sequence.any(axis=1)]


def test_multibench_pickle(content, tmp_path):
    prepare_mosei(files.write_multibench(tmp_path, content), tmp_path / "out")
    for row, utterance in match_rows(tmp_path / "out", content, get_sdk_id):
        for modality in MODALITIES:
            assert_sequence_equal(row[modality], remove_zero_vectors(utterance.features[modality]))


@pytest.mark.parametrize("aligned", [True, False])
def test_mmsa_pickles(content, tmp_path, aligned):
    files.write_labels(tmp_path / "in", content)
    files.write_mmsa(tmp_path / "in", content, aligned)
    prepare_mosei(tmp_path / "in", tmp_path / "out")
    for row, utterance in match_rows(tmp_path / "out", content, attrgetter("mmsa_id")):
        assert_sequence_equal(row["text"][1:-1], utterance.features["text"])
        assert_sequence_equal(row["audio"], utterance.features["audio"])
        assert_sequence_equal(row["video"], remove_zero_vectors(utterance.features["video"]))
        assert row["transcript"] == " ".join(utterance.words)


@pytest.mark.parametrize("write", [files.write_mult, files.write_mmsa, files.write_mmsa_raw])
def test_sentiment_only_source_requires_matching_label_file(write, content, tmp_path):
    source = write(tmp_path / "in", content)
    with pytest.raises(ValueError, match=r"no emotions.*CMU_MOSEI_Labels\.csd"):
        prepare_mosei(source, tmp_path / "out")
    shifted_content = copy.deepcopy(content)
    for values, _ in shifted_content.sequences["labels"].values():
        values[:, 0] += 0.1
    with pytest.raises(ValueError, match="sentiment"):
        prepare_mosei(source, tmp_path / "out", labels=files.write_labels(tmp_path, shifted_content))
    assert not (tmp_path / "out").exists()


def test_join_skips_missing_clip_and_excludes_ambiguous_clip(tmp_path):
    values = np.column_stack([[1, 2, 2, 3], np.eye(6)[:4]])
    labels = files.write_sequence(tmp_path / "l.csd", "x", {"v": (values, np.arange(8.0).reshape(4, 2))})
    rows = [["v", clip, "words", sentiment, "train"] for clip, sentiment in ((10, 3), (2, 1), (9, 2))]
    table = files.write_table(tmp_path / "label.csv", [["video_id", "clip_id", "text", "label", "mode"], *rows])
    summary = prepare_mosei(table, tmp_path / "out", labels=labels)
    assert {row["id"]: row["labels"] for row in read_rows(tmp_path / "out")} == {"v_2": [0], "v_10": [3]}
    assert "several label rows with different emotions fit them (v_9)" in str(summary)


def test_mmsa_raw_clips(content, tmp_path):
    source = files.write_mmsa_raw(tmp_path / "in", content, encode_video())
    labels = files.write_labels(tmp_path, content)
    summary = prepare_mosei(source, tmp_path / "out", labels=labels)
    assert [modality.kind for modality in summary.schema.modalities] == list(MODALITIES)
    for row, utterance in match_rows(tmp_path / "out", content, get_clip_id):
        assert row["audio"] == row["video"] == str(source / "Raw" / utterance.video / f"{utterance.clip_index}.mp4")
        assert row["text"] == " ".join(utterance.words)
    with pytest.raises(ValueError, match="Unpack the archive first"):
        prepare_mosei(shutil.make_archive(tmp_path / "Raw", "zip", source), tmp_path / "out", labels=labels)


@pytest.mark.parametrize("from_raters", [False, True])
def test_cmu_raw_clips(content, folds, tmp_path, from_raters):
    source = files.write_cmu_raw(tmp_path / "in", content, encode_video())
    labels = None if from_raters else files.write_labels(tmp_path, content)
    summary = prepare_mosei(source, tmp_path / "out", labels=labels, folds=folds)
    assert "Kept 27 of 40 rows" in str(summary)
    for row, utterance in match_rows(tmp_path / "out", content, get_clip_id):
        time_range = f"#t={max(utterance.start, 0):.3f},{utterance.end:.3f}"
        video = (
            f"Segmented/Combined/{utterance.video}_9.mp4"
            if utterance.clip_index == 9
            else f"Full/Combined/{utterance.video}.mp4{time_range}"
        )
        audio_path = f"{source}/Raw/Audio/Full/WAV_16000/{utterance.video}.wav{time_range}"
        assert row["video"] == f"{source}/Raw/Videos/{video}"
        assert row["audio"] == (audio_path if utterance.video == files.IRREGULAR_IDS[0] else row["video"])
        assert row["text"] == " ".join(utterance.words)


@pytest.mark.parametrize(
    "write", [files.write_csd, files.write_multibench, files.write_mult, files.write_mmsa, files.write_tailor]
)
def test_sentiment_and_intensities_are_columns_and_not_inputs(write, content, folds, tmp_path):
    (tmp_path / "in").mkdir()
    source = write(tmp_path / "in", content)
    needs_labels = write in (files.write_mult, files.write_mmsa)
    labels = files.write_labels(tmp_path, content) if needs_labels else None
    prepare_mosei(source, tmp_path / "out", folds=folds, labels=labels, workers=1)
    rows = load_dataset(str(tmp_path / "out"))["test"]
    schema = open_dataset(rows).schema
    assert {modality.name for modality in schema.modalities} == set(MODALITIES)
    if write is files.write_tailor:  # it has only 0/1 labels
        assert not schema.numeric_extras
        return
    assert schema.numeric_extras[:2] == ["sentiment", "happy_intensity"]
    actual = rows.select_columns(schema.numeric_extras).to_pandas().to_numpy()
    expected = [utterance.values for utterance in content.get_fold("test")]
    np.testing.assert_allclose(sorted(actual.tolist()), sorted(np.float32(expected).tolist()), atol=1e-6)


def write_full_test_split(path, counts):
    labels = (np.arange(4659)[:, None] < counts).astype(int)
    path.write_bytes(pickle.dumps({"test": {"text": np.ones((4659, 1, 2)), "labels": labels}}))
    return path


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [0, 1, 2, 5, 4, 3], [2, 4, 5, 0, 1, 3]])
def test_emotion_columns_are_reordered_by_test_support(order, tmp_path):
    counts = np.array([2502, 1129, 1071, 441, 805, 385])
    summary = prepare_mosei(write_full_test_split(tmp_path / "a.pkl", counts[order]), tmp_path / "out")
    assert [summary.support["test", name] for name in files.EMOTIONS] == counts.tolist()


def test_nonstandard_test_support_requires_emotion_order(tmp_path):
    source = write_full_test_split(tmp_path / "a.pkl", np.arange(1, 7))
    with pytest.raises(ValueError, match="`emotion_order"):
        prepare_mosei(source, tmp_path / "out")
    summary = prepare_mosei(source, tmp_path / "out", emotion_order=files.EMOTIONS[::-1])
    assert [summary.support["test", name] for name in files.EMOTIONS] == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"src-text": np.ones((1, 2, 2)), "tgt": [[2, 10, 3]]}, "label tokens"),
        ({"src-text": np.ones((2, 2, 2)), "tgt": [[2, 3]]}, "unequal numbers of rows"),
        ({"text": np.ones((1, 2)), "labels": np.ones((1, 6))}, r"not \[steps, size\]"),
        ({"text": np.ones((1, 2, 2)), "labels": -np.ones((1, 6))}, "between 0 and 3"),
    ],
)
def test_malformed_pickle_is_rejected(columns, message, tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"train": columns}))
    with pytest.raises(ValueError, match=message):
        prepare_mosei(tmp_path / "a.pkl", tmp_path / "out")


def test_fold_formats_are_equivalent(content, folds, tmp_path):
    expected = {utterance.video: utterance.split for utterance in content.utterances if utterance.fold} | {
        "7l3BNtSE0xc": "test"
    }
    marker = tmp_path / "ran"
    folds.write_text(f"open({str(marker)!r}, 'w')\n{folds.read_text()}")
    (tmp_path / "f.json").write_text(json.dumps(content.folds))
    table = files.write_table(tmp_path / "f.csv", [["Video_ID", "fold"], *expected.items()])
    assert read_folds(folds) == read_folds(tmp_path / "f.json") == read_folds(table) == expected
    assert not marker.exists()
    (tmp_path / "f.json").write_text('{"train": ["a"], "test": ["a"]}')
    with pytest.raises(ValueError, match="both train and test"):
        read_folds(tmp_path / "f.json")
    with pytest.raises(ValueError, match=r"row 3.*not a video id"):
        read_folds(files.write_table(tmp_path / "f.csv", [["video_id", "split"], ["a", "train"], ["", "test"]]))


def test_folds_are_downloaded_and_verified(csd, content, folds, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(folds_module, "FOLDS_URL", f"http://127.0.0.1:{server.server_port}/{folds.name}")
        with pytest.raises(ValueError, match="checksum"):
            prepare_mosei(csd, tmp_path / "out")
        monkeypatch.setattr(folds_module, "FOLDS_SHA256", hashlib.sha256(folds.read_bytes()).hexdigest())
        prepare_mosei(csd, tmp_path / "out")
        folds.unlink()
        with pytest.raises(OSError, match="`folds"):
            prepare_mosei(csd, tmp_path / "out")
        server.shutdown()
    match_rows(tmp_path / "out", content, get_sdk_id)


def test_load_dataset_is_not_stale_after_second_prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        content = files.generate_videos(videos=4, seed=seed)
        main(["prepare", "mosei", str(files.write_multibench(tmp_path, content))])
        assert list(load_dataset("mosei")["train"]["labels"]) == [
            utterance.labels for utterance in content.get_fold("train")
        ]


@pytest.fixture(scope="module")
def real_labels(real_data, tmp_path_factory):
    videos = defaultdict(list)
    with (real_data / "mosei_extras/label_rows.csv").open() as file:
        for video, _, *values in list(csv.reader(file))[1:]:
            videos[video].append(values)
    entries = {video: np.hsplit(np.array(rows, np.float32), [2])[::-1] for video, rows in videos.items()}
    return files.write_sequence(tmp_path_factory.mktemp("real") / "labels.csd", "All Labels", entries), list(videos)


def test_real_label_rows_give_the_standard_splits(real_data, real_labels, tmp_path):
    labels, videos = real_labels
    words = dict.fromkeys(videos, (np.array([[b"generated"]]), np.array([[0, 1e4]])))
    source = [labels, files.write_sequence(tmp_path / "words.csd", "words", words)]
    summary = prepare_mosei(source, tmp_path / "out", folds=real_data / "mosei_extras/folds.json", workers=1)
    assert summary.rows == {"train": 16327, "validation": 1871, "test": 4662}
    assert "399 rows of 68 videos" in str(summary) and "match the standard test counts" in str(summary)


def test_join_recovers_emotions_of_real_clips(real_data, real_labels, tmp_path):
    """The table has MMSA's clips with their true emotions. The join sees only clip numbers and sentiment."""
    expected_rows = []
    for path in (real_data / "mosei").glob("*.csv"):
        with path.open(encoding="utf-8") as file:
            expected_rows += csv.DictReader(file)
    rows = ([row[name] for name in ("video_id", "clip_id", "text", "sentiment", "split")] for row in expected_rows)
    table = files.write_table(tmp_path / "label.csv", [["video_id", "clip_id", "text", "label", "mode"], *rows])
    prepare_mosei(table, tmp_path / "out", labels=real_labels[0])
    expected = {
        row["id"]: [index for index, name in enumerate(files.EMOTIONS) if float(row[name])] for row in expected_rows
    }
    assert {row["id"]: row["labels"] for row in read_rows(tmp_path / "out")} == expected


def test_real_mosi_files_hold_no_emotions(real_data, tmp_path):
    with pytest.raises(ValueError, match=r"CMU_MOSI_Opinion_Labels\.csd holds sentiment only, no emotions"):
        prepare_mosei(real_data / "csd", tmp_path / "out")


def test_rows_are_grouped_by_video_and_damaged_clips_are_reported(content, tmp_path):
    source = files.write_mmsa_raw(tmp_path / "in", content, encode_video())
    labels = files.write_labels(tmp_path, content)
    for name, data in (("2", b""), ("9", b"noise"), ("10", encode_video(has_audio=False))):
        (source / "Raw" / "1e5" / f"{name}.mp4").write_bytes(data)
    with pytest.raises(ValueError, match=r"(?s)files: 2\.(?=.*2\.mp4 is empty)(?=.*9\.mp4 is damaged)"):
        prepare_mosei(source, tmp_path / "out", labels=labels)
    main(["prepare", "mosei", str(source), f"--labels={labels}", f"--output={tmp_path / 'out'}", "--skip-bad-media"])
    for row, utterance in match_rows(tmp_path / "out", content, get_clip_id):
        assert row["group"] == utterance.video
        assert (row["audio"] is None, row["video"] is None) == (
            utterance.video == "1e5",
            utterance.video == "1e5" and utterance.clip_index != 10,
        )

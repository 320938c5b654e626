"""Generates CMU-MOSEI content, and writes it in every published form with that form's irregularities.

>>> content = generate_videos()
>>> prepare_mosei(write_csd(directory / "csd", content), directory / "mosei", folds=write_folds(directory, content))
"""

import argparse
import csv
import json
import pickle
from dataclasses import dataclass

import h5py
import numpy as np

EMOTIONS = ["happy", "sad", "anger", "surprise", "disgust", "fear"]
FOLDS = ["train", "valid", "test"]
IRREGULAR_IDS = ["-3g5yACwYnA", "081406", "_a_b_", "1e5"]
WORDS = ["the", "movie", "was", "NA", "great", "awful", "naïve", "so", "very", "not", "bad", "good"]
FRAME_SIZES = {"audio": 74, "video": 35}
FRAME_RATES = {"audio": 100, "video": 30}
CSD_FILES = {  # the path and the root name of each sequence
    "words": ("language/CMU_MOSEI_TimestampedWords.csd", "words"),
    "text": ("language/CMU_MOSEI_TimestampedWordVectors.csd", "glove_vectors"),
    "audio": ("acoustic/CMU_MOSEI_COVAREP.csd", "COAVAREP"),
    "video": ("visual/CMU_MOSEI_VisualFacet42.csd", "FACET 4.2"),
}


@dataclass
class Utterance:
    video: str
    row_index: int  # in the label file
    clip_index: int  # in the raw archives
    fold: str | None
    start: float
    end: float
    values: np.ndarray  # sentiment and six emotions
    words: list[str]
    features: dict  # the ground truth by modality: [word_count, size], aligned by plain loops

    @property
    def labels(self):
        return np.flatnonzero(self.values[1:]).tolist()

    @property
    def split(self):
        return self.fold and self.fold.replace("valid", "validation")

    @property
    def sdk_id(self):
        return f"{self.video}[{self.row_index}]"

    @property
    def mmsa_id(self):
        return f"{self.video}$_${self.clip_index}"

    @property
    def clip_id(self):
        return f"{self.video}_{self.clip_index}"


@dataclass
class Content:
    sequences: dict  # name -> video -> (features, intervals)
    utterances: list[Utterance]
    folds: dict

    def get_fold(self, fold):
        return [utterance for utterance in self.utterances if utterance.fold == fold]


def find_overlaps(intervals, start, end):
    return np.flatnonzero(np.minimum(intervals[:, 1], end) - np.maximum(intervals[:, 0], start) > 1e-5)


def generate_videos(videos=10, seed=0):
    """The last video is in no fold, the second has no face track, and the third loses its face halfway."""
    rng = np.random.default_rng(seed)
    word_vectors = {word: rng.normal(size=300) for word in [*WORDS, "sp"]}
    names = [*IRREGULAR_IDS, *(f"video{index:04}" for index in range(videos))][:videos]
    fold_cycle = ["train", "valid", "test", "train", "train"]
    fold_by_video = {name: fold_cycle[index % 5] for index, name in enumerate(names[:-1])}
    sequences = {name: {} for name in ("labels", "words", "text", "audio", "video")}
    utterances = []
    for video_index, video in enumerate(names):
        edges = np.cumsum([0.0125, *rng.uniform(0.1, 0.4, 40)])
        word_intervals = np.column_stack([edges[:-1], edges[1:]])
        words = np.array(["sp" if index % 4 == 1 else rng.choice(WORDS) for index in range(40)])
        sequences["words"][video] = np.char.encode(words)[:, None].astype("S32"), word_intervals
        # This file has one more row, so vectors must be matched by interval.
        vectors = np.array([word_vectors[word] for word in ["sp", *words]])
        sequences["text"][video] = vectors, np.vstack([[0, edges[0]], word_intervals])

        # The segments are shuffled, overlap, start below zero, and leave the end of the video unlabelled.
        order = rng.permutation(3)
        spans = np.round([[-0.3, edges[11] + 0.03], [edges[10] - 0.03, edges[22] + 0.03], edges[[24, 34]] + 0.03], 3)
        emotions = rng.integers(1, 10, (3, 6)) * (rng.random((3, 6)) < 0.3) * (video_index + np.arange(3)[:, None] > 0)
        values = (np.column_stack([rng.permutation(19)[:3] - 9, emotions]) / 3).astype(np.float32)
        sequences["labels"][video] = values[order], spans[order].astype(np.float32)
        for modality in FRAME_SIZES:
            duration = edges[-1] / 2 if (modality, video_index) == ("video", 2) else edges[-1]
            entry = _generate_frames(modality, duration, spans, values, rng)
            if (modality, video_index) != ("video", 1):
                sequences[modality][video] = entry

        for row_index, rank in enumerate(order):
            word_indices = [index for index in find_overlaps(word_intervals, *spans[rank]) if words[index] != "sp"]
            features = {"text": np.array([word_vectors[word] for word in words[word_indices]])}
            for modality, size in FRAME_SIZES.items():
                frames, intervals = sequences[modality].get(video, (np.empty((0, size)), np.empty((0, 2))))
                groups = [frames[find_overlaps(intervals, *word_intervals[index])] for index in word_indices]
                features[modality] = np.array([group.mean(0) if len(group) else np.zeros(size) for group in groups])
            identity = (video, row_index, [2, 9, 10][rank], fold_by_video.get(video))
            utterances.append(Utterance(*identity, *spans[rank], values[rank], words[word_indices].tolist(), features))
    folds = {fold: [name for name in fold_by_video if fold_by_video[name] == fold] for fold in FOLDS}
    folds["test"].append("7l3BNtSE0xc")  # listed, but without labels
    return Content(sequences, utterances, folds)


def _generate_frames(modality, duration, spans, values, rng):
    frame_rate = FRAME_RATES[modality]
    starts = np.arange(int(duration * frame_rate)) / frame_rate
    frames = rng.normal(size=(len(starts), FRAME_SIZES[modality])).astype(np.float32)
    for (start, end), segment_values in zip(spans, values, strict=True):
        frames[(starts >= start) & (starts < end), :6] += segment_values[1:] > 0  # makes the labels learnable
    if modality == "audio":
        frames[5::97, 7] = -np.inf
        frames[50, 8:10] = np.nan, np.inf
    return frames, np.column_stack([starts, starts + 1 / frame_rate])


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


def write_sequence(path, root, entries, dimension_names=None, compression=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"root name": json.dumps(root), "creator": "not JSON"}
    if dimension_names:
        metadata["dimension names"] = json.dumps(dimension_names)
    with h5py.File(path, "w") as file:
        for key, (features, intervals) in entries.items():
            file.create_dataset(f"{root}/data/{key}/features", data=features, compression=compression)
            file[f"{root}/data/{key}/intervals"] = intervals
        for key, value in metadata.items():
            file.create_dataset(f"{root}/metadata/{key}", data=[value], dtype=h5py.string_dtype())
    return path


def write_labels(directory, content):
    path = directory / "CMU_MOSEI_Labels.csd"
    return write_sequence(path, "All Labels", content.sequences["labels"], ["sentiment", *EMOTIONS], "gzip")


def write_csd(directory, content):
    write_labels(directory / "labels", content)
    for name, (path, root) in CSD_FILES.items():
        write_sequence(directory / path, root, content.sequences[name])
    return directory


def write_sdk_aligned(directory, content):
    """Write files as the SDK saves them after alignment to the labels: keyed by segment, and not averaged."""
    roots = {"labels": "All Labels"} | {name: root for name, (_, root) in CSD_FILES.items()}
    for name, root in roots.items():
        entries = {}
        for utterance in content.utterances:
            if utterance.video not in content.sequences[name]:
                continue
            features, intervals = content.sequences[name][utterance.video]
            span = (utterance.start, utterance.end)
            indices = [utterance.row_index] if name == "labels" else find_overlaps(intervals, *span)
            if len(indices):
                entries[utterance.sdk_id] = features[indices], intervals[indices].clip(*span)
        write_sequence(directory / f"{root}.csd", root, entries)
    return directory


def write_folds(directory, content):
    """Write the folds in the form of the SDK's Python file."""
    path = directory / "cmu_mosei_std_folds.py"
    path.write_text("".join(f"standard_{fold}_fold={videos!r}\n\n" for fold, videos in content.folds.items()))
    return path


def _pad_features(utterances, modality, length, side, offset=0):
    batch = np.zeros((len(utterances), length, utterances[0].features[modality].shape[1]), np.float32)
    for row, utterance in zip(batch, utterances, strict=True):
        sequence = utterance.features[modality]
        start = length - len(sequence) if side == "left" else offset
        row[start : start + len(sequence)] = sequence
    return batch


def _pad_modalities(utterances, length, side, keys=("text", "audio", "vision")):
    pairs = zip(keys, ("text", "audio", "video"), strict=True)
    return {key: _pad_features(utterances, modality, length, side) for key, modality in pairs}


def _write_splits(path, content, build_columns, protocol=4):
    return write_file(path, pickle.dumps({fold: build_columns(content.get_fold(fold)) for fold in FOLDS}, protocol))


def write_tailor(directory, content, side="right", use_tensors=False):
    import torch

    # The names of fear and surprise are swapped, as in the lab's other releases.
    token_names = ["<blank>", "<unk>", "<s>", "</s>", "happy", "sad", "anger", "fear", "disgust", "surprise"]
    data = {
        "settings": argparse.Namespace(max_len=60),
        "dict": {"src": {}, "tgt": {name: index for index, name in enumerate(token_names)}},
    }
    for fold in FOLDS:
        utterances = content.get_fold(fold)
        features = _pad_modalities(utterances, 60, side, ("src-text", "src-audio", "src-visual"))
        data[fold] = {key: torch.from_numpy(batch) if use_tensors else list(batch) for key, batch in features.items()}
        data[fold]["tgt"] = [[2, *(label + 4 for label in utterance.labels), 3] for utterance in utterances]
    path = directory / "train_valid_test.pt"
    torch.save(data, path, _use_new_zipfile_serialization=use_tensors)
    return path


def write_emotion_pickle(directory, content, side="left"):
    def build_columns(utterances):
        labels = np.array([utterance.values[1:] > 0 for utterance in utterances], np.int64)
        return _pad_modalities(utterances, 60, side) | {"labels": labels}

    return _write_splits(directory / "mosei_emotion_aligned_60.pkl", content, build_columns, protocol=2)


def write_multibench(directory, content):
    def build_columns(utterances):
        return _pad_modalities(utterances, 50, "left") | {
            "labels": np.array([utterance.values[None] for utterance in utterances]),
            "id": [utterance.sdk_id for utterance in utterances],
        }

    return _write_splits(directory / "mosei_raw.pkl", content, build_columns)


def write_mult(directory, content):
    def build_columns(utterances):
        ids = [[utterance.video, str(utterance.start), str(utterance.end)] for utterance in utterances]
        return _pad_modalities(utterances, 50, "left") | {
            "labels": np.array([utterance.values[None, :1] for utterance in utterances]),
            "id": np.array(ids, "S"),
        }

    return _write_splits(directory / "mosei_senti_data.pkl", content, build_columns, protocol=3)


def write_mmsa(directory, content, aligned=True):
    """Position 0 is BERT's CLS token, where audio and vision are zero. The text is not zero at padding."""

    def build_columns(utterances):
        lengths = np.array([len(utterance.words) for utterance in utterances])
        mask = np.arange(50) < lengths[:, None] + 2
        text = _pad_features(utterances, "text", 50, "right", offset=1)
        text[~text.any(axis=2)] = 0.5
        padding = (50, "right", 1) if aligned else (500, "right", 0)
        columns = {
            "id": np.array([utterance.mmsa_id for utterance in utterances], object),
            "raw_text": np.array([" ".join(utterance.words) for utterance in utterances]),
            "text": text,
            "text_bert": np.stack([mask * 7, mask, mask * 0], axis=1),
            "audio": _pad_features(utterances, "audio", *padding).astype(float),
            "vision": _pad_features(utterances, "video", *padding).astype(float),
            "regression_labels": np.array([utterance.values[0] for utterance in utterances], float),
        }
        if not aligned:
            columns |= dict.fromkeys(("audio_lengths", "vision_lengths"), lengths.tolist())
        return columns

    name = "aligned_50.pkl" if aligned else "unaligned_50.pkl"
    return _write_splits(directory / name, content, build_columns, protocol=5)


def write_mmsa_raw(directory, content, video_bytes=b""):
    """Write MMSA's raw layout. Preparing it needs the `video_bytes` of a valid file."""
    rows = [["video_id", "clip_id", "text", "label", "annotation", "mode"]]
    for utterance in content.utterances:
        if utterance.fold:
            write_file(directory / "Raw" / utterance.video / f"{utterance.clip_index}.mp4", video_bytes)
            text = " ".join(utterance.words)
            sentiment = float(utterance.values[0])
            rows.append([utterance.video, utterance.clip_index, text, sentiment, "Neutral", utterance.fold])
    write_table(directory / "label.csv", rows)
    return directory


def write_cmu_raw(directory, content, video_bytes):
    """Only the first video has an audio file, and only clips numbered 9 have their own file. Clip 11 has no labels."""
    root = directory / "Raw"
    rating_columns = [f"Answer.{name}" for name in ("fear", "disgust", "surprise", "anger", "sadness", "happiness")]
    rows = [["WorkerId", "Input.VIDEO_ID", "Input.CLIP", *rating_columns]]
    for video in content.sequences["labels"]:
        lines = []
        for utterance in content.utterances:
            if utterance.video != video:
                continue
            index = utterance.clip_index
            lines.append(f"{video}___{index}___{utterance.start}___{utterance.end}___{' '.join(utterance.words)}\n")
            rows.append(["A", f"batch/{video}", index, *np.ceil(utterance.values[:0:-1]).astype(int)])
            rows.append(["B", video, index, *[0] * 6])
            rows.append(["C", video, index, *[""] * 6])
        lines.append(f"{video}___11___90.0___95.0___a ____ gap\n")
        write_file(root / "Transcript/Segmented/Combined" / f"{video}.txt", "".join(lines).encode())
        write_file(root / "Videos/Full/Combined" / f"{video}.mp4", video_bytes)
        write_file(root / "Videos/Segmented/Combined" / f"{video}_9.mp4", video_bytes)
    write_file(root / "Audio/Full/WAV_16000" / f"{IRREGULAR_IDS[0]}.wav", video_bytes)
    write_table(root / "Labels/5000_batch_raw.csv", rows[:5])
    write_table(root / "Labels/more.csv", [rows[0], *rows[5:]])
    return directory

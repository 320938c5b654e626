"""Runs an exported mmseq2set model. It needs only numpy and onnxruntime, and tokenizers for text.

Every export contains a copy of this file. From a shell, it prints a prediction for each argument:

    python predict.py "Thank you so much!"
"""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# ONNX Runtime reads this when it is imported, and otherwise sends usage data.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime

MAX_BATCH_POSITIONS = 1024

Row = Mapping[str, Any]
EncodedRow = dict[str, tuple[np.ndarray, np.ndarray]]  # Each modality's tokens or features, and their mask.


class ExportedModel:
    """Predicts rows, each of which is a dict of its present modalities.

    A text is a string, and context is a list of strings. Features are a [steps, size] array. Audio is an array of
    samples from -1 to 1, at the `sampling_rate` in export.json. Images, and the frames of a video, are a list of PIL
    images or of [height, width, 3] uint8 arrays. A model with context windows takes `context` as the preceding turns,
    or a `context_window` with the `texts` and `speakers` of the other turns and the row's `index` among them.

    Args:
        directory: The export's directory.
        **session_options: Arguments of `onnxruntime.InferenceSession`, such as `providers`.
    """

    def __init__(self, directory: str | Path = Path(__file__).parent, **session_options: Any) -> None:
        self.directory = Path(directory)
        self.session_options = session_options
        self.config = json.loads((self.directory / "export.json").read_bytes())
        self.modalities = self.config["modalities"]
        self._sessions: dict[str, onnxruntime.InferenceSession] = {}
        self._tokenizers: dict[str, Any] = {}
        self._emoji_names = {
            name: str.maketrans(modality.get("emoji_names", {})) for name, modality in self.modalities.items()
        }

    def __call__(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Return a dict with `labels` and `probabilities` for each row. A row without input has no labels."""
        labels = self.config["labels"]
        encoded_rows = [self.encode_row(row) for row in rows]
        predictions = []
        for encoded_row, probabilities in zip(encoded_rows, self.compute_probabilities(encoded_rows), strict=True):
            present_names = self._get_present_modalities(encoded_row)
            if present_names:
                label_ids = np.flatnonzero(self.apply_thresholds(probabilities, present_names)).tolist()
            else:
                label_ids = []
                probabilities[:] = 0
            predictions.append(
                {
                    "labels": [labels[label_id] for label_id in label_ids],
                    "probabilities": dict(zip(labels, probabilities.tolist(), strict=True)),
                }
            )
        return predictions

    def apply_thresholds(self, probabilities: np.ndarray, modality_names: Sequence[str] = ()) -> np.ndarray:
        """Return [labels] booleans: the labels above their thresholds, and the most probable label of each group."""
        thresholds = self.config["thresholds"]
        key = "+".join(name for name in modality_names if self.modalities[name]["kind"] != "context")
        if key and "thresholds_by_modalities" in self.config:
            if key not in self.config["thresholds_by_modalities"]:
                raise ValueError(f"No threshold was fitted for this recall on rows with the modalities {key!r}.")
            thresholds = self.config["thresholds_by_modalities"][key]
        thresholds = np.array(thresholds, np.float32)
        selected = probabilities > thresholds
        for group in self.config["groups"].values():
            label_ids = [self.config["labels"].index(label) for label in group]
            selected[label_ids] = np.arange(len(label_ids)) == probabilities[label_ids].argmax()
        if self.config["thresholds_apply_in_groups"]:
            selected |= probabilities >= thresholds
        return selected

    def compute_probabilities(self, encoded_rows: Sequence[EncodedRow]) -> np.ndarray:
        """Return [rows, labels] probabilities. Rows of similar length share a batch."""
        lengths = np.array([sum(max(1, mask.size) for _, mask in row.values()) for row in encoded_rows])
        probabilities = np.zeros((len(encoded_rows), len(self.config["labels"])), np.float32)
        remaining_indices = np.argsort(-lengths)
        while len(remaining_indices):
            batch_size = max(1, MAX_BATCH_POSITIONS // int(lengths[remaining_indices[0]]))
            row_indices, remaining_indices = np.split(remaining_indices, [batch_size])
            inputs = self.collate_rows([encoded_rows[row_index] for row_index in row_indices.tolist()])
            probabilities[row_indices] = self.get_session(self.config["graph"]).run(None, inputs)[0]
        return probabilities

    def collate_rows(self, encoded_rows: Sequence[EncodedRow]) -> dict[str, np.ndarray]:
        """Return the padded inputs of the graph, by name."""
        inputs = {}
        for name, modality in self.modalities.items():
            values_name, mask_name = modality["inputs"]
            inputs[values_name] = pad_arrays([row[name][0] for row in encoded_rows])
            inputs[mask_name] = pad_arrays([row[name][1] for row in encoded_rows])
        return inputs

    def encode_row(self, row: Row) -> EncodedRow:
        """Tokenize a row's texts, and run the encoders of its audio and images."""
        accepted_names = set(self.modalities)
        if "context_window" in self.modalities.get("context", ()):
            accepted_names |= {"context_window", "own_context"}
        if not isinstance(row, Mapping) or not row.keys() <= accepted_names:
            raise ValueError(f"A row must be a dict with any of: {', '.join(self.modalities)}.")
        encoded_row = {}
        for name, modality in self.modalities.items():
            if "context_window" in modality:
                window = row.get("context_window") if name == "context" else None
                encoded_row[name] = self.tokenize_conversation(name, window or row.get(name))
                continue
            encode_value = self.tokenize_texts if "tokenizer" in modality else self._encode_features
            encoded_row[name] = encode_value(name, row.get(name))
        return encoded_row

    def get_session(self, file_name: str) -> onnxruntime.InferenceSession:
        """Return the session of one of the export's graphs, which is loaded on first use."""
        if file_name not in self._sessions:
            path = str(self.directory / file_name)
            self._sessions[file_name] = onnxruntime.InferenceSession(path, **self.session_options)
        return self._sessions[file_name]

    def _get_tokenizer(self, file_name: str) -> Any:
        if file_name not in self._tokenizers:
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(str(self.directory / file_name))
            # From version 1.0 on, a tokenizer must be compiled.
            self._tokenizers[file_name] = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        return self._tokenizers[file_name]

    def _get_present_modalities(self, encoded_row: EncodedRow) -> list[str]:
        return [name for name, (_, mask) in encoded_row.items() if mask.any()]

    def tokenize_texts(self, name: str, value: str | Sequence[str] | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids and the mask of a text, or of a list of context texts."""
        modality = self.modalities[name]
        texts = [value or ""] if value is None or isinstance(value, str) else list(value) or [""]
        if modality["kind"] == "text" and len(texts) > 1:
            raise ValueError(f"{name} must be one string; got {len(texts)}.")
        token_ids = []
        for text in texts:
            valid_text = re.sub(r"[\ud800-\udfff]", "\ufffd", text or "")  # The tokenizer rejects lone surrogates.
            encoding = self._get_tokenizer(modality["tokenizer"]).encode(valid_text.translate(self._emoji_names[name]))
            token_ids.append(np.array([] if all(encoding.special_tokens_mask) else encoding.ids, np.int64))
        mask_dtype = np.int64 if modality["inputs"][1] == "attention_mask" else bool
        tokens = pad_arrays(token_ids)
        mask = pad_arrays([np.ones(len(ids), mask_dtype) for ids in token_ids])
        return (tokens[0], mask[0]) if modality["kind"] == "text" else (tokens, mask)

    def tokenize_conversation(self, name: str, value: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the [1, length] tokens of a speaker, or the [2, length] tokens before and after a row, and a mask."""
        modality = self.modalities[name]
        prefix_length, suffix_length = modality["special_tokens"]

        def tokenize_turn(text: str | None) -> list[int]:
            tokens, mask = self.tokenize_texts(name, text)
            token_ids = tokens[mask].tolist()
            content = token_ids[:-suffix_length][prefix_length : modality["max_length"] - suffix_length]
            return content + token_ids[-suffix_length:]

        def tokenize_speaker(speaker: str | None) -> list[int]:
            return tokenize_turn(f"{speaker.strip()}:")[:-suffix_length] if speaker and speaker.strip() else []

        window = value if isinstance(value, Mapping) else {"texts": value}
        texts = [window["texts"]] if isinstance(window["texts"], str | None) else list(window["texts"]) or [None]
        if name == "speaker":
            parts = [tokenize_speaker(texts[0])]
        else:
            speakers = ("speaker" in self.modalities and window.get("speakers")) or [None] * len(texts)
            turns = [
                tokenize_speaker(speaker) + tokens if tokens else []
                for speaker, tokens in zip(speakers, map(tokenize_turn, texts), strict=True)
            ]
            index = window.get("index", len(turns))
            later_turns = [] if modality["context_window"] == "past" else turns[index:]
            parts = [[token for turn in side for token in turn] for side in (turns[:index], later_turns)]
        input_ids = pad_arrays([np.array(part, np.int64) for part in parts])
        return input_ids, pad_arrays([np.ones(len(part), bool) for part in parts])

    def _encode_features(self, name: str, value: Any) -> tuple[np.ndarray, np.ndarray]:
        modality = self.modalities[name]
        if value is not None and "graph" in modality:
            value = self._run_encoder(modality, value)
        if value is None or not len(value):
            value = np.zeros((0, modality["size"]))
        features = np.array(value, np.float32, ndmin=2)
        if features.shape[1:] != (modality["size"],) or not np.isfinite(features).all():
            raise ValueError(f"{name} must be finite numbers of the shape [steps, {modality['size']}].")
        return features, np.ones(len(features), bool)

    def _run_encoder(self, modality: Mapping[str, Any], value: Any) -> np.ndarray | None:
        """Return the features of a waveform or of images. An encoder's graph takes one window or one image."""
        if modality["kind"] == "audio":
            samples = np.asarray(value)
            if samples.ndim != 1 or samples.dtype.kind != "f":
                raise ValueError("Audio must be one channel of floating-point samples from -1 to 1.")
            window = modality["window"]
            segments = [samples[start : start + window].astype(np.float32) for start in range(0, len(samples), window)]
            input_name = "input_values"
        else:
            images = [value] if hasattr(value, "convert") else value
            segments = [_convert_image(image, modality) for image in images]
            input_name = "pixel_values"
        if not segments:
            return None
        session = self.get_session(modality["graph"])
        features = np.concatenate([session.run(None, {input_name: segment})[0] for segment in segments])
        if modality.get("pooling") == "sum":
            return features.sum(axis=0)
        if modality.get("pooling") == "mean":
            return features.mean(axis=0)
        return features


def _convert_image(image: Any, modality: Mapping[str, Any]) -> np.ndarray:
    if hasattr(image, "convert"):
        image = image.convert("RGB").resize((modality["width"], modality["height"]), modality["resample"])
    return np.asarray(image)


def pad_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays of different shapes, padded with zeros. Every dimension has a size of at least 1."""
    shape = np.max([array.shape for array in arrays], axis=0).clip(1)
    batch = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for padded_array, array in zip(batch, arrays, strict=True):
        padded_array[tuple(map(slice, array.shape))] = array
    return batch


if __name__ == "__main__":
    for prediction in ExportedModel()([{"text": text} for text in sys.argv[1:]]):
        print(json.dumps(prediction))

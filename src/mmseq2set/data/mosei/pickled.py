"""Reads the published pickles of CMU-MOSEI: those of TAILOR and CARAT, MMESGN, MultiBench, MulT and MMSA."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..arrays import discard_placeholder, find_unpadded_range
from ..files import DataFile
from ..schema import Modality, normalize_split_name
from ..writer import Row
from .csd import decode_strings, get_video_id
from .labels import EMOTIONS, LABEL_FILE_DESCRIPTION, Clip, LabelFile, MoseiSource, Segment, find_emotion_columns
from .raw import ClipKey, Transcript

MODALITY_BY_KEY = {
    "text": "text",
    "src-text": "text",
    "audio": "audio",
    "src-audio": "audio",
    "vision": "video",
    "src-visual": "video",
}
START_TOKEN = 2
FIRST_EMOTION_TOKEN = 4  # after padding, unknown, start and end
MMSA_ID_SEPARATOR = "$_$"

_LENGTH_KEYS = {"audio": "audio_lengths", "video": "vision_lengths"}
_ROW_KEYS = (
    *MODALITY_BY_KEY,
    *_LENGTH_KEYS.values(),
    "id",
    "labels",
    "tgt",
    "regression_labels",
    "raw_text",
    "text_bert",
)

_Columns = Mapping[str, Any]  # sequences with one item per row


def get_pickle_splits(file: DataFile) -> dict[str, _Columns]:
    """Return the columns of each split in a pickle with CMU-MOSEI's layout. Any other file has no splits."""
    content = file.content if file.kind == "pickle" else None
    splits: dict[str, _Columns] = {}
    for name, columns in content.items() if isinstance(content, dict) else ():
        split = normalize_split_name(str(name))
        if split and isinstance(columns, dict) and not MODALITY_BY_KEY.keys().isdisjoint(columns):
            splits[split] = columns
    return splits


def read_pickle_source(
    file: DataFile, labels: LabelFile | None, transcripts: Mapping[ClipKey, Transcript]
) -> MoseiSource:
    """Return the segments of a pickle.

    Args:
        file: A file for which `get_pickle_splits` finds splits.
        labels: The label file, which a pickle with only sentiment needs.
        transcripts: CMU's transcripts, whose times make the join of MMSA's clips exact.

    Raises:
        ValueError: If the pickle is malformed, or the emotions are missing.
    """
    splits = [_PickleSplit(columns, name, file.name) for name, columns in get_pickle_splits(file).items()]
    splits = [split for split in splits if split.row_count]
    if not splits:
        raise ValueError(f"{file.name} has no rows. Download it again.")
    first_split = splits[0]
    description = f"the pickle {file.name}"
    notes = []
    # LDDU's copies of MMSA's files took `tgt` by row position, so the label file is more reliable.
    if first_split.read_emotions() is None or (labels and "regression_labels" in first_split.columns):
        if labels is None:
            raise ValueError(
                f"{file.name} holds sentiment only, no emotions. Pass {LABEL_FILE_DESCRIPTION} as --labels."
            )
        clips = (clip for split in splits for clip in split.iterate_clips(transcripts))
        labels.join_clips(clips, use_label_ids=first_split.has_times)
        description += f", joined to {labels.name}"
    else:
        for split in splits:
            emotions = split.read_emotions()
            if emotions is None:
                raise ValueError(f"{split.description} has no emotions. Download the file again.")
            sentiments = split.read_sentiments().tolist()
            has_intensities = not np.isin(emotions, (0, 1)).all()
            for segment, segment_emotions, sentiment in zip(split.segments, emotions, sentiments, strict=True):
                segment.emotions = segment_emotions
                segment.sentiment = sentiment
                segment.has_intensities = has_intensities
        notes = _check_token_names(file.content.get("dict"))
    modalities = [Modality(name, "features", np.shape(values[0])[-1]) for name, values in first_split.features.items()]
    locations = {segment: (split, index) for split in splits for index, segment in enumerate(split.segments)}

    def read_inputs(segments: list[Segment]) -> Iterator[Row]:
        for segment in segments:
            split, index = locations[segment]
            yield split.read_inputs(index)

    return MoseiSource(description, list(locations), modalities, read_inputs, "raw_text" in first_split.columns, notes)


def _check_token_names(vocabularies: object) -> list[str]:
    """Return a note if the file's vocabulary names the emotion tokens in a non-standard order."""
    tokens = vocabularies.get("tgt") if isinstance(vocabularies, dict) else None
    if not isinstance(tokens, dict):
        return []
    names = sorted(tokens, key=lambda name: str(tokens[name]))[FIRST_EMOTION_TOKEN:]
    if find_emotion_columns(names) in (None, list(range(len(EMOTIONS)))):
        return []
    return [f"The file's own token names ({', '.join(names)}) were not used, since published copies misname them."]


class _PickleSplit:
    """One split of a pickle.

    Attributes:
        ids: The parts of each row's id: MulT has (video, start, end), and the others one string.
        ranges: For each modality, the unpadded start and stop of each row.
    """

    def __init__(self, columns: _Columns, name: str, file_name: str) -> None:
        self.columns = columns
        self.name = name
        self.description = f"The {name} split of {file_name}"
        self.features = {modality: columns[key] for key, modality in MODALITY_BY_KEY.items() if key in columns}
        lengths = {
            key: len(columns[key]) if hasattr(columns[key], "__len__") else -1 for key in _ROW_KEYS if key in columns
        }
        self.row_count = max(lengths.values())
        if min(lengths.values()) != max(self.row_count, 0):
            raise ValueError(f"{self.description} has unequal numbers of rows ({lengths}). Download the file again.")
        self.ids = [decode_strings(item) for item in columns.get("id", ())]
        self.has_times = bool(self.ids) and len(self.ids[0]) == 3
        self.segments = [self._create_segment(index) for index in range(self.row_count)]
        self.ranges = {
            modality: [self._find_range(modality, index) for index in range(self.row_count)]
            for modality in self.features
        }
        self.is_word_aligned = self._is_word_aligned()

    def read_emotions(self) -> np.ndarray | None:
        """Return the [row_count, 6] emotions, or None if the split has only sentiment."""
        if "tgt" not in self.columns:
            values = self._read_numbers("labels")
            return values[:, -len(EMOTIONS) :] if values.shape[1] - len(EMOTIONS) in (0, 1) else None
        token_count = FIRST_EMOTION_TOKEN + len(EMOTIONS)
        multi_hot = np.zeros((self.row_count, token_count))
        for index, tokens in enumerate(map(np.asarray, self.columns["tgt"])):
            if not np.isin(tokens, range(token_count)).all() or START_TOKEN not in tokens:
                raise ValueError(
                    f"{self.description} has the label tokens {tokens.tolist()} in row {index}, but CMU-MOSEI's are 2, "
                    "then some of 4 to 9, then 3. Give a file of CMU-MOSEI."
                )
            multi_hot[index, tokens.astype(int)] = 1
        return multi_hot[:, FIRST_EMOTION_TOKEN:]

    def read_sentiments(self) -> np.ndarray:
        """Return the [row_count] sentiments, which are NaN if the split has only emotions."""
        values = self._read_numbers("regression_labels" if "regression_labels" in self.columns else "labels")
        return values[:, 0] if values.shape[1] in (1, len(EMOTIONS) + 1) else np.full(self.row_count, np.nan)

    def iterate_clips(self, transcripts: Mapping[ClipKey, Transcript]) -> Iterator[Clip]:
        sentiments = self._read_numbers("regression_labels" if "regression_labels" in self.columns else "labels")
        if not self.ids or sentiments.shape[1] != 1:
            raise ValueError(
                f"{self.description} lacks the ids and sentiment that the join to the labels needs. Use another form."
            )
        for segment, id_parts, sentiment in zip(self.segments, self.ids, sentiments[:, 0].tolist(), strict=True):
            try:
                if self.has_times:
                    yield Clip(segment, sentiment=sentiment, interval=(float(id_parts[1]), float(id_parts[2])))
                else:
                    video, clip_index = id_parts[0].split(MMSA_ID_SEPARATOR)
                    interval = transcripts.get((video, int(clip_index)), Transcript()).interval
                    yield Clip(segment, int(clip_index), sentiment, interval)
            except ValueError:
                raise ValueError(
                    f"{self.description} has the id {segment.id!r}, which is neither MulT's (video, start, end) nor "
                    "MMSA's video$_$clip, so its labels cannot be found. Use another form."
                ) from None

    def read_inputs(self, index: int) -> Row:
        ranges = {modality: modality_ranges[index] for modality, modality_ranges in self.ranges.items()}
        non_empty_ranges = [(start, stop) for start, stop in ranges.values() if stop]
        if self.is_word_aligned and non_empty_ranges:
            starts, stops = zip(*non_empty_ranges, strict=True)
            ranges = dict.fromkeys(ranges, (min(starts), max(stops)))
        row: Row = {
            modality: discard_placeholder(np.asarray(self.features[modality][index])[start:stop])
            for modality, (start, stop) in ranges.items()
        }
        if "raw_text" in self.columns:
            row["transcript"] = decode_strings(self.columns["raw_text"][index])[0]
        return row

    def _is_word_aligned(self) -> bool:
        """Return whether a position is the same word in all modalities. Then a zero vector may not be padding."""
        is_multibench = self._read_numbers("labels").shape[1] == len(EMOTIONS) + 1  # drops pauses from the text only
        if is_multibench or "text_bert" in self.columns or not self.ranges.keys() >= {"text", "audio"}:
            return False
        match_count = sum(text == audio for text, audio in zip(self.ranges["text"], self.ranges["audio"], strict=True))
        return match_count > self.row_count / 2 and len({len(values[0]) for values in self.features.values()}) == 1

    def _create_segment(self, index: int) -> Segment:
        if not self.ids:
            return Segment(f"{self.name}-{index}", None, split=self.name)
        name = self.ids[index][0]
        video = get_video_id(name).partition(MMSA_ID_SEPARATOR)[0]
        return Segment(" ".join(self.ids[index]), video if self.has_times or video != name else None, split=self.name)

    def _read_numbers(self, key: str) -> np.ndarray:
        """Return a column as [row_count, width] floats. A missing column has width 0."""
        if key not in self.columns or not self.row_count:
            return np.empty((self.row_count, 0))
        try:
            return np.array([np.ravel(item) for item in self.columns[key]], float)
        except (ValueError, TypeError):
            raise ValueError(
                f"{self.description} has {key!r} that are not rows of numbers. Download it again."
            ) from None

    def _find_range(self, modality: str, index: int) -> tuple[int, int]:
        sequence = np.asarray(self.features[modality][index])
        if sequence.ndim != 2 or sequence.dtype.kind not in "fiu":
            raise ValueError(
                f"{self.description} has {modality} of shape {sequence.shape} in row {index}, not [steps, size] "
                "numbers."
            )
        if modality == "text" and "text_bert" in self.columns:  # BERT's output is not zero at padding
            attention_mask = np.asarray(self.columns["text_bert"][index])[1]
            return find_unpadded_range(attention_mask[:, None])
        lengths = self.columns.get(_LENGTH_KEYS.get(modality, ""))
        return find_unpadded_range(sequence if lengths is None else sequence[: int(lengths[index])])

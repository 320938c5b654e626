"""The segments of CMU-MOSEI and their emotions: the order of the emotion columns, and the join to the label file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..schema import Modality
from ..writer import Row
from .csd import CsdFile, get_video_id

EMOTIONS = ("happy", "sad", "anger", "surprise", "disgust", "fear")
# The support of each emotion in the standard test split. Published copies swap fear and surprise, so these counts
# identify the columns, and column names do not.
TEST_SUPPORT = np.array([2502, 1129, 1071, 441, 805, 385])
TEST_ROW_COUNT = 4659
SDK_TEST_ROW_COUNT = 4662
MAX_MISSING_TEST_ROWS = 24  # with more, the two closest counts could be confused

LABEL_FILE_DESCRIPTION = "the SDK's CMU_MOSEI_Labels.csd"
TIME_TOLERANCE = 0.01  # seconds
SENTIMENT_TOLERANCE = 0.01

_EMOTION_ALIASES = {"happiness": "happy", "sadness": "sad", "angry": "anger", "surprised": "surprise"}


@dataclass(eq=False)
class Segment:
    """One utterance.

    Attributes:
        video: The video id, or None if the source has no ids.
        emotions: Six intensities, in the source's column order.
        exclusion_reason: Why the segment is not written, as a clause about several rows.
        sentiment: From -3 to 3, or NaN if the source has none.
        has_intensities: False if `emotions` only tells which are present.
    """

    id: str
    video: str | None
    emotions: np.ndarray | None = None
    split: str | None = None
    exclusion_reason: str | None = None
    sentiment: float = np.nan
    has_intensities: bool = True


@dataclass
class MoseiSource:
    """The common form of every distribution of CMU-MOSEI.

    Attributes:
        read_inputs: Yields the modalities of the given segments in order, with `transcript` if `has_transcripts`.
    """

    description: str
    segments: list[Segment]
    modalities: list[Modality]
    read_inputs: Callable[[list[Segment]], Iterable[Row]]
    has_transcripts: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def needs_folds(self) -> bool:
        return not any(segment.split for segment in self.segments)


class Clip(NamedTuple):
    """A segment without emotions, and the keys by which it is joined to the label file."""

    segment: Segment
    index_in_video: int = 0
    sentiment: float = np.nan
    interval: tuple[float, float] | None = None


class LabelRow(NamedTuple):
    id: str
    start: float
    end: float
    sentiment: float
    emotions: np.ndarray
    has_intensities: bool = True


def find_emotion_columns(names: Sequence[object]) -> list[int] | None:
    """Return the index in `names` of each of `EMOTIONS`, or None unless all six are there."""
    keys = [str(name).strip().lower() for name in names]
    keys = [_EMOTION_ALIASES.get(key, key) for key in keys]
    return [keys.index(emotion) for emotion in EMOTIONS] if set(EMOTIONS) <= set(keys) else None


def infer_emotion_columns(test_emotions: np.ndarray, emotion_order: Sequence[str] | None) -> tuple[list[int], str]:
    """Return the source's column for each of `EMOTIONS`, and a note on how it was determined.

    Args:
        test_emotions: The [row_count, 6] intensities of the test split.
        emotion_order: The user's name for each column, which disables the check against `TEST_SUPPORT`.

    Raises:
        ValueError: If `emotion_order` is invalid, or no order of the columns matches `TEST_SUPPORT`.
    """
    if emotion_order is not None:
        columns = find_emotion_columns(emotion_order)
        if len(emotion_order) != len(EMOTIONS) or columns is None:
            raise ValueError(f"--emotion-order must name each of {','.join(EMOTIONS)} once.")
        return columns, f"The emotion columns were read as {', '.join(emotion_order)}, as requested, without a check."
    row_count = len(test_emotions)
    if not TEST_ROW_COUNT - MAX_MISSING_TEST_ROWS <= row_count <= SDK_TEST_ROW_COUNT:
        return list(range(len(EMOTIONS))), (
            f"The emotion columns are unchecked: their counts are known for the {TEST_ROW_COUNT:,} standard test rows, "
            f"and this source has {row_count:,}. They were read by the label file's names, or else in the SDK's order."
        )
    support = (test_emotions > 0).sum(axis=0)
    tolerance = SDK_TEST_ROW_COUNT - min(row_count, TEST_ROW_COUNT)
    is_match = np.abs(support - TEST_SUPPORT[:, None]) <= tolerance  # [emotion, column]
    if not is_match.any(axis=1).all():
        raise ValueError(
            f"The test rows hold each emotion {support.tolist()} times, where CMU-MOSEI's hold "
            f"{TEST_SUPPORT.tolist()}, so these are not the standard labels. To use them anyway, pass --emotion-order "
            f"{','.join(EMOTIONS)}."
        )
    columns = is_match.argmax(axis=1).tolist()
    moves = [
        f"{EMOTIONS[index]} was in the column of {EMOTIONS[column]}"
        for index, column in enumerate(columns)
        if index != column
    ]
    if moves:
        return columns, f"The emotion columns were reordered by the standard test counts: {', '.join(moves)}."
    return columns, "The emotion columns match the standard test counts."


class LabelFile:
    """The SDK's label file.

    Args:
        file: The file with the emotions.
        sentiment_file: The separate file in which the 2018 release keeps the sentiment.

    Attributes:
        videos: The label rows of each video, in the file's order.
    """

    def __init__(self, file: CsdFile, sentiment_file: CsdFile | None = None) -> None:
        self.name = file.name
        self.is_keyed_by_segment = file.is_keyed_by_segment
        names = file.metadata.get("dimension names")
        columns = find_emotion_columns(names) if isinstance(names, list) and len(names) == file.width else None
        columns = columns or list(range(file.width - len(EMOTIONS), file.width))
        other_columns = [column for column in range(file.width) if column not in columns]
        self.has_sentiment = bool(other_columns or sentiment_file)
        self.videos: dict[str, list[LabelRow]] = defaultdict(list)
        for key in file.keys:
            values, intervals = file.read_entry(key)
            if self.is_keyed_by_segment and len(values) != 1:
                raise ValueError(
                    f"{file.name} has {len(values)} label rows for {key}, not one. Give {LABEL_FILE_DESCRIPTION}."
                )
            if other_columns:
                sentiments = values[:, other_columns[0]]
            else:
                sentiments = _read_sentiments(sentiment_file, key, intervals)
            video = get_video_id(key) if self.is_keyed_by_segment else key
            for index, (start, end) in enumerate(intervals.tolist()):
                row_id = key if self.is_keyed_by_segment else f"{key}[{index}]"
                self.videos[video].append(
                    LabelRow(row_id, start, end, float(sentiments[index]), values[index, columns])
                )
        file.close()
        if sentiment_file:
            sentiment_file.close()

    def join_clips(self, clips: Iterable[Clip], *, use_label_ids: bool = False) -> None:
        """Set the ratings or the `exclusion_reason` of each clip's segment.

        Args:
            use_label_ids: Whether to replace each segment's id by that of its label row.

        Raises:
            ValueError: If most clips with a sentiment match no row, so the label file is of other data.
        """
        clips_by_video: dict[str, list[Clip]] = defaultdict(list)
        for clip in clips:
            clips_by_video[clip.segment.video or ""].append(clip)
        checked_segments = []
        for video, video_clips in clips_by_video.items():
            video_clips.sort(key=lambda clip: clip.index_in_video)
            for clip, match in zip(video_clips, self._match_clips(video, video_clips), strict=True):
                if isinstance(match, str):
                    clip.segment.exclusion_reason = match
                else:
                    clip.segment.emotions = match.emotions
                    clip.segment.has_intensities = match.has_intensities
                    clip.segment.sentiment = clip.sentiment if np.isnan(match.sentiment) else match.sentiment
                    clip.segment.id = match.id if use_label_ids else clip.segment.id
                if not np.isnan(clip.sentiment):
                    checked_segments.append(clip.segment)
        failures = [segment for segment in checked_segments if segment.exclusion_reason]
        if len(failures) > len(checked_segments) / 2:
            raise ValueError(
                f"{len(failures):,} of {len(checked_segments):,} clips, such as {failures[0].id}, match no row in "
                f"{self.name}: {failures[0].exclusion_reason}. Give {LABEL_FILE_DESCRIPTION} as it was published."
            )

    def _match_clips(self, video: str, clips: Sequence[Clip]) -> Sequence[LabelRow | str]:
        """Return the label row or the exclusion reason of each clip of one video."""
        rows = sorted(self.videos.get(video, []), key=lambda row: row.start)
        if not rows:
            return ["the label file lacks their video"] * len(clips)
        if all(clip.interval for clip in clips):
            return [_match_by_time(clip, rows) for clip in clips]
        if not self.has_sentiment:
            raise ValueError(
                f"{self.name} has no sentiment to match clips by. Give {LABEL_FILE_DESCRIPTION}, with 7 columns."
            )
        return _match_by_order(clips, rows)


def _read_sentiments(file: CsdFile | None, key: str, intervals: np.ndarray) -> np.ndarray:
    """Return the sentiment of each interval, or NaN if `file` has other intervals."""
    if file is not None:
        values, file_intervals = file.read_entry(key)
        if file_intervals.shape == intervals.shape and np.allclose(file_intervals, intervals, atol=TIME_TOLERANCE):
            return values[:, 0]
    return np.full(len(intervals), np.nan)


def _has_same_sentiment(clip: Clip, row: LabelRow) -> bool:
    return abs(clip.sentiment - row.sentiment) <= SENTIMENT_TOLERANCE


def _match_by_time(clip: Clip, rows: Sequence[LabelRow]) -> LabelRow | str:
    distances = np.abs(np.subtract([(row.start, row.end) for row in rows], clip.interval or np.nan)).max(axis=1)
    if not distances.min() <= TIME_TOLERANCE:
        return "no label row has their times"
    row = rows[distances.argmin()]
    if np.isnan(clip.sentiment) or np.isnan(row.sentiment) or _has_same_sentiment(clip, row):
        return row
    return "their sentiment differs from the label file's"


def _match_by_order(clips: Sequence[Clip], rows: Sequence[LabelRow]) -> Sequence[LabelRow | str]:
    """Match clips in numeric order to a subsequence of the rows in time order, with equal sentiments.

    A clip's candidates lie between its greedy match from the left and its greedy match from the right.
    """

    def match_greedily(ordered_clips: Iterable[Clip], row_indices: Iterable[int]) -> list[int]:
        remaining = iter(row_indices)
        return [
            next((index for index in remaining if _has_same_sentiment(clip, rows[index])), -1) for clip in ordered_clips
        ]

    first_indices = match_greedily(clips, range(len(rows)))
    last_indices = match_greedily(reversed(clips), reversed(range(len(rows))))[::-1]
    if -1 in first_indices:
        return ["their video's sentiments differ from the label file's"] * len(clips)
    matches: list[LabelRow | str] = []
    for clip, first, last in zip(clips, first_indices, last_indices, strict=True):
        candidates = np.array([row.emotions for row in rows[first : last + 1] if _has_same_sentiment(clip, row)])
        if ((candidates > 0) == (candidates[0] > 0)).all():
            matches.append(rows[first]._replace(has_intensities=bool((candidates == candidates[0]).all())))
        else:
            matches.append("several label rows with different emotions fit them")
    return matches

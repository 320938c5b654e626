"""Reads CMU's and MMSA's raw archives. Rows hold the text and the media paths, which training encodes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..files import DataFile, require_unpacked
from ..schema import Modality, ModalityKind, normalize_split_name
from ..tables.reading import read_table
from ..tables.table import Table
from ..writer import Row
from .labels import LABEL_FILE_DESCRIPTION, Clip, LabelFile, MoseiSource, Segment

CLIP_COLUMNS = ("video_id", "clip_id", "text", "label", "mode")  # of MMSA's label.csv
RATER_COLUMNS = ("Input.VIDEO_ID", "Input.CLIP")  # of CMU's exports, which have a row for each rater
RATING_COLUMNS = tuple(f"Answer.{name}" for name in ("happiness", "sadness", "anger", "surprise", "disgust", "fear"))

_MODALITIES: tuple[ModalityKind, ...] = ("text", "audio", "video")

ClipKey = tuple[str, int]  # the video id and the clip's index in it


class Transcript(NamedTuple):
    text: str = ""
    interval: tuple[float, float] | None = None


def is_transcript(file: DataFile) -> bool:
    """Return whether `file` is a `<video>.txt` with lines of `<video>___<clip>___<start>___<end>___<text>`."""
    if file.path.suffix.lower() != ".txt":
        return False
    with file.path.open(encoding="utf-8-sig", errors="replace") as text_file:
        return text_file.read(256).lstrip().startswith(f"{file.path.stem}___")


def read_transcripts(files: Sequence[DataFile]) -> dict[ClipKey, Transcript]:
    """Return the transcript of each clip in CMU's transcript files.

    Raises:
        ValueError: If a line is malformed.
    """
    transcripts = {}
    for file in filter(is_transcript, files):
        video = file.path.stem
        for line_number, line in enumerate(file.read_text().split("\n"), 1):
            if not line.strip():
                continue
            try:  # a video id may end in an underscore, and a text may hold several
                clip_index, start, end, text = line.strip().removeprefix(f"{video}___").split("___", 3)
                transcripts[video, int(clip_index)] = Transcript(text.strip(), (float(start), float(end)))
            except ValueError:
                raise ValueError(
                    f"{file.name}, line {line_number} is not {video}___CLIP___START___END___TEXT. Correct or remove it."
                ) from None
    return transcripts


def read_raw_source(files: Sequence[DataFile], labels: LabelFile | None) -> MoseiSource | None:
    """Return the clips that `label.csv`, the transcripts or the raters' tables list, or None if there are none.

    Args:
        files: All files of the source.
        labels: The label file. Without it, the emotions come from the raters' tables.

    Raises:
        ValueError: If the emotions are missing, a table is invalid, or the media are still in an archive.
    """
    transcripts = read_transcripts(files)
    clip_tables, rater_tables = _read_tables(files)
    if len(clip_tables) > 1:
        raise ValueError(f"Both {clip_tables[0].source} and {clip_tables[1].source} list the clips. Keep one.")
    ratings = {} if labels else _aggregate_ratings(rater_tables)
    clips: list[Clip] = []
    if clip_tables:
        clips += _read_clip_table(clip_tables[0], transcripts)
    else:
        for video, index in sorted(transcripts.keys() | ratings.keys()):
            interval = transcripts.get((video, index), Transcript()).interval
            clips.append(Clip(Segment(f"{video}_{index}", video), index, interval=interval))
    if not clips:
        return None
    require_unpacked(files)
    if labels:
        labels.join_clips(clips)
    elif not ratings:
        raise ValueError(f"The raw clips come with no emotions. Pass {LABEL_FILE_DESCRIPTION} as --labels.")

    media_paths = {
        (file.kind, name): file.path
        for file in files
        if file.kind in ("audio", "video")
        for name in (file.path.stem, f"{file.path.parent.name}/{file.path.stem}")
    }
    inputs: dict[Segment, Row] = {}
    for clip in clips:
        segment = clip.segment
        key = (segment.video or "", clip.index_in_video)
        if not labels:
            segment.emotions = ratings.get(key)
            segment.sentiment = clip.sentiment
            segment.exclusion_reason = None if key in ratings else "no rater rated them"
        transcript = transcripts.get(key, Transcript())
        video_path = _find_media_path("video", key, transcript, media_paths)
        audio_path = _find_media_path("audio", key, transcript, media_paths)
        inputs[segment] = {"text": transcript.text, "audio": audio_path or video_path, "video": video_path}
        if not any(inputs[segment].values()):
            segment.exclusion_reason = segment.exclusion_reason or "they have neither a text nor a media file"

    modalities = [Modality(kind, kind) for kind in _MODALITIES if any(row[kind] for row in inputs.values())]
    label_source = labels.name if labels else "the raters' tables, which may differ from the benchmark's labels"
    description = f"raw clips, labelled by {label_source}"
    return MoseiSource(description, list(inputs), modalities, lambda segments: map(inputs.__getitem__, segments))


def _read_tables(files: Sequence[DataFile]) -> tuple[list[Table], list[Table]]:
    """Return the tables in the layout of MMSA's `label.csv`, and those in the layout of CMU's exports."""
    tables = [
        read_table(file.path, (*CLIP_COLUMNS, *RATER_COLUMNS, *RATING_COLUMNS))
        for file in files
        if file.kind == "table" and file.path.suffix.lower() not in (".txt", ".json")
    ]
    clip_tables = [
        table for table in tables if table.find_column("label", "mode") and table.find_column("clip_id", "annotation")
    ]
    return clip_tables, [table for table in tables if table.find_column(*RATER_COLUMNS, *RATING_COLUMNS)]


def _read_clip_indices(table: Table, column: str) -> list[int]:
    values = table.get_numbers(column)
    is_invalid = ~np.isfinite(values) | (values != np.round(values))
    if is_invalid.any():
        raise table.make_error(int(is_invalid.argmax()), column, "is not a clip number. Correct it")
    return values.astype(int).tolist()


def _read_clip_table(table: Table, transcripts: dict[ClipKey, Transcript]) -> Iterator[Clip]:
    """Yield the clips of MMSA's `label.csv`, and add their texts to `transcripts`."""
    texts = table.get_texts("text") if table.find_column("text") else [""] * len(table)
    modes = table.get_texts("mode") if table.find_column("mode") else [""] * len(table)
    sentiments = table.get_numbers("label")
    seen_keys = set()
    for row_index, key in enumerate(
        zip(table.get_texts("video_id"), _read_clip_indices(table, "clip_id"), strict=True)
    ):
        video, clip_index = key
        if key in seen_keys:
            raise table.make_error(row_index, "clip_id", f"is listed twice for the video {video!r}. Remove one row")
        seen_keys.add(key)
        split = normalize_split_name(modes[row_index])
        if split is None and any(modes):
            raise table.make_error(row_index, "mode", "is not a split. Write train, valid or test")
        if np.isnan(sentiments[row_index]):
            raise table.make_error(row_index, "label", "is not a sentiment, which the join to the labels needs")
        transcript = transcripts.get(key, Transcript())
        transcripts[key] = Transcript(texts[row_index] or transcript.text, transcript.interval)
        segment = Segment(f"{video}_{clip_index}", video, split=split)
        yield Clip(segment, clip_index, sentiments[row_index], transcript.interval)


def _aggregate_ratings(tables: Sequence[Table]) -> dict[ClipKey, np.ndarray]:
    """Return each clip's mean rating of each emotion, as the SDK's label file has it. Blank rows are ignored."""
    ratings = defaultdict(list)
    video_column, clip_column = RATER_COLUMNS
    for table in tables:
        values = np.column_stack([table.get_numbers(column) for column in RATING_COLUMNS])
        rows = zip(table.get_texts(video_column), _read_clip_indices(table, clip_column), values, strict=True)
        for video, clip_index, row_values in rows:
            if not np.isnan(row_values).all():
                ratings[video.rpartition("/")[2], clip_index].append(np.nan_to_num(row_values))
    return {key: np.mean(clip_ratings, axis=0) for key, clip_ratings in ratings.items()}


def _find_media_path(
    kind: str, key: ClipKey, transcript: Transcript, paths: Mapping[tuple[str, str], Path]
) -> str | None:
    """Return the clip's own file, or else its time range in the file of the full video."""
    video, clip_index = key
    clip_path = paths.get((kind, f"{video}/{clip_index}")) or paths.get((kind, f"{video}_{clip_index}"))
    if clip_path:
        return str(clip_path)
    if transcript.interval and (kind, video) in paths:
        start, end = transcript.interval
        return f"{paths[kind, video]}#t={max(start, 0):.3f},{end:.3f}"  # some clips start below zero
    return None

"""Detects which distribution of CMU-MOSEI a user has, and writes its rows."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...utils.arguments import name_arguments_in_errors
from ..files import DataFile, Sources, collect_files, to_paths
from ..media_files import drop_bad_media
from ..schema import MEDIA_KINDS, Modality, Schema
from ..writer import DatasetSummary, Row, check_output_directory, write_dataset
from .alignment import read_csd_source
from .csd import CsdFile
from .folds import download_folds, read_folds
from .labels import EMOTIONS, LABEL_FILE_DESCRIPTION, LabelFile, MoseiSource, Segment, infer_emotion_columns
from .pickled import get_pickle_splits, read_pickle_source
from .raw import read_raw_source, read_transcripts

logger = logging.getLogger(__name__)

CREDIT = (
    "CMU-MOSEI was collected and labelled for Zadeh et al., *Multimodal Language Analysis in the Wild: CMU-MOSEI "
    "Dataset and Interpretable Dynamic Fusion Graph*, ACL 2018. It states no licence."
)
MAX_INTENSITY = 3.001  # 3, with a tolerance for rounding
INTENSITY_COLUMNS = tuple(f"{emotion}_intensity" for emotion in EMOTIONS)


@name_arguments_in_errors()
def prepare_mosei(
    source: Sources,
    output: str | Path = "mosei",
    *,
    folds: str | Path | None = None,
    labels: str | Path | None = None,
    aligned: bool = True,
    emotion_order: Sequence[str] | None = None,
    workers: int | None = None,
    skip_bad_media: bool = False,
) -> DatasetSummary:
    """Write CMU-MOSEI as a data set with six emotions, each positive where its intensity is above 0.

    The columns `sentiment` and `<emotion>_intensity` keep the ratings, where the source has them.

    >>> prepare_mosei("aligned_50.pkl", labels="CMU_MOSEI_Labels.csd")

    Args:
        source: One or more files, directories or archives.
        output: The directory to write. An earlier prepared data set there is replaced.
        folds: The SDK's fold file, JSON or a table. By default, the SDK's file is downloaded if `source` has no splits.
        labels: The label file, if it is not in `source`.
        aligned: For `.csd` files, whether to keep one vector per word instead of every frame.
        emotion_order: The emotion in each of the source's columns. This disables the check of their counts.
        workers: The number of processes that align `.csd` files.
        skip_bad_media: Whether to treat unreadable media files as absent, instead of raising an error.

    Returns:
        The counts of what was written.

    Raises:
        ValueError: If `source` is incomplete, ambiguous or damaged, or `output` holds other files.
        OSError: If the folds cannot be downloaded.
    """
    check_output_directory(Path(output))
    split_by_video = read_folds(folds) if folds else None
    with collect_files([*to_paths(source), *to_paths(labels or [])], near=Path(output)) as files:
        mosei = detect_source(files, aligned=aligned, workers=workers)
        logger.info("Reading %s.", mosei.description)
        notes = [f"Made from {mosei.description}.", *mosei.notes]
        if split_by_video and any(segment.video is None for segment in mosei.segments):
            notes.append("The folds were not used: the source names no videos, and has its own splits.")
        elif split_by_video or mosei.needs_folds:
            _assign_splits(mosei.segments, split_by_video or download_folds())

        test_emotions = [segment.emotions for segment in _validate_emotions(mosei.segments) if segment.split == "test"]
        emotion_columns, column_note = infer_emotion_columns(np.array(test_emotions), emotion_order)
        notes += [column_note, *_describe_exclusions(mosei.segments)]
        segments = [segment for segment in mosei.segments if not segment.exclusion_reason]
        if not segments:
            raise ValueError(f"No row is left. {notes[-1]} Check that the files and the folds belong together.")

        private_notes: list[str] = []
        inputs = mosei.read_inputs(segments)
        if any(modality.kind in MEDIA_KINDS for modality in mosei.modalities):
            inputs = list(inputs)
            drop_bad_media(inputs, skip_bad_media, notes, private_notes)
        schema = Schema(
            list(EMOTIONS),
            mosei.modalities,
            extras=["transcript"] if mosei.has_transcripts else [],
            credit=CREDIT,
            redistributable=False,
            optional=["group"] if any(segment.video for segment in segments) else [],
            numeric_extras=_list_rating_columns(segments),
        )
        rows = _generate_rows(segments, inputs, mosei.modalities, emotion_columns, notes)
        return write_dataset(output, schema, rows, notes=notes, private_notes=private_notes)


def detect_source(files: Sequence[DataFile], *, aligned: bool = True, workers: int | None = None) -> MoseiSource:
    """Return the one distribution of CMU-MOSEI among `files`. The other arguments are those of `prepare_mosei`.

    Raises:
        ValueError: With what is missing or ambiguous.
    """
    csd_files, unused_names = _select_csd_files([CsdFile(file.path) for file in files if file.kind == "csd"])
    emotion_file = csd_files.pop("emotions", None)
    sentiment_file = csd_files.pop("sentiment", None)
    labels = LabelFile(emotion_file, sentiment_file) if emotion_file else None
    has_csd_features = bool(csd_files.keys() - {"words"})
    # Only `.npy` files are inspected here, since loading any other pickle may take gigabytes.
    pickles = [
        file for file in files if file.kind == "pickle" and (file.path.suffix != ".npy" or get_pickle_splits(file))
    ]
    if len(pickles) + has_csd_features > 1:
        names = ", ".join([file.name for file in pickles] + [file.name for file in csd_files.values()])
        raise ValueError(f"There are several forms of CMU-MOSEI here ({names}). Name the files of one.")
    if pickles:
        if not get_pickle_splits(pickles[0]):
            raise ValueError(f"{pickles[0].name} has no splits with text, audio and vision. Run `mmseq2set inspect`.")
        return read_pickle_source(pickles[0], labels, read_transcripts(files))
    raw_source = None if has_csd_features else read_raw_source(files, labels)
    if raw_source:
        return raw_source
    if labels is None and (csd_files or sentiment_file):
        cause = f"{sentiment_file.name} holds sentiment only" if sentiment_file else "These files hold features only"
        raise ValueError(f"{cause}, no emotions. Add {LABEL_FILE_DESCRIPTION}, or pass it as --labels.")
    if labels is None:
        raise ValueError("No form of CMU-MOSEI was found. Run `mmseq2set inspect` to see what the source holds.")
    if not csd_files:
        raise ValueError(
            f"{labels.name} holds labels only. Add the SDK's feature files, a pickle of MulT or MMSA, or the raw clips "
            "with their transcripts or label.csv."
        )
    source = read_csd_source(csd_files, labels, aligned=aligned, workers=workers)
    if unused_names:
        source.notes.append(f"Not used: {', '.join(unused_names)}. To choose among the files, name them one by one.")
    return source


def _select_csd_files(files: Sequence[CsdFile]) -> tuple[dict[str, CsdFile], list[str]]:
    """Return one file for each role, and the names of the remaining files."""

    def rank_file(file: CsdFile) -> tuple[bool, bool, bool]:
        """Prefer the paper's features to OpenFace, and the SDK's current files to its older ones."""
        root = file.root.lower()
        return file.width == 713 or "openface" in root, "with_sp" in root, file.width == len(EMOTIONS)

    file_by_role: dict[str, CsdFile] = {}
    for file in sorted(files, key=rank_file):
        if file.role in ("phones", "unknown"):
            continue
        selected_file = file_by_role.setdefault(file.role, file)
        if selected_file is not file and rank_file(selected_file) == rank_file(file):
            raise ValueError(f"Both {selected_file.path} and {file.path} hold {file.role}. Name only the files to use.")
    return file_by_role, [file.name for file in files if file not in file_by_role.values()]


def _assign_splits(segments: Iterable[Segment], split_by_video: Mapping[str, str]) -> None:
    for segment in segments:
        segment.split = split_by_video.get(segment.video or "")
        if segment.split is None:
            segment.exclusion_reason = "their video is in no fold"


def _validate_emotions(segments: Iterable[Segment]) -> list[Segment]:
    """Return the segments with valid emotions, and exclude those with a NaN."""
    valid_segments = []
    for segment in segments:
        if segment.emotions is None:
            continue
        if np.isnan(segment.emotions).any():
            segment.exclusion_reason = "one of their emotions is not a number"
        elif segment.emotions.min() >= 0 and segment.emotions.max() <= MAX_INTENSITY:
            valid_segments.append(segment)
        else:
            raise ValueError(
                f"Row {segment.id} has the emotions {segment.emotions.tolist()}, but CMU-MOSEI's lie between 0 and 3. "
                f"Give {LABEL_FILE_DESCRIPTION}."
            )
    return valid_segments


def _describe_exclusions(segments: Sequence[Segment]) -> Iterator[str]:
    segments_by_reason = defaultdict(list)
    for segment in segments:
        segments_by_reason[segment.exclusion_reason].append(segment)
    included = segments_by_reason.pop(None, [])
    empty_count = sum(not np.any(segment.emotions) for segment in included)
    yield f"Kept {len(included):,} of {len(segments):,} rows, {empty_count:,} of them with no emotion."
    for reason, excluded in segments_by_reason.items():
        video_count = len({segment.video for segment in excluded})
        examples = [segment.id for segment in excluded[:3]] + (["..."] if len(excluded) > 3 else [])
        yield f"Left out {len(excluded):,} rows of {video_count:,} videos, because {reason} ({', '.join(examples)})."


def _list_rating_columns(segments: Sequence[Segment]) -> list[str]:
    columns = [] if all(np.isnan(segment.sentiment) for segment in segments) else ["sentiment"]
    if any(segment.has_intensities for segment in segments):
        columns += INTENSITY_COLUMNS
    return columns


def _generate_rows(
    segments: Sequence[Segment],
    inputs: Iterable[Row],
    modalities: Sequence[Modality],
    emotion_columns: list[int],
    notes: list[str],
) -> Iterator[tuple[str, Row]]:
    """Yield `(split, row)` for each segment, then append the count of rows without inputs to `notes`."""
    empty_count = 0
    for segment, row in zip(segments, tqdm(inputs, total=len(segments), unit="row", disable=None), strict=True):
        assert segment.split is not None and segment.emotions is not None
        empty_count += all(row.get(modality.name) is None for modality in modalities)
        label_ids = np.flatnonzero(segment.emotions[emotion_columns]).tolist()
        ratings = {"sentiment": None if np.isnan(segment.sentiment) else float(segment.sentiment)}
        if segment.has_intensities:
            ratings |= zip(INTENSITY_COLUMNS, segment.emotions[emotion_columns].tolist(), strict=True)
        yield segment.split, row | ratings | {"id": segment.id, "labels": label_ids, "group": segment.video}
    if empty_count:
        notes.append(f"{empty_count:,} rows have no modality. They were kept, so that the splits keep their size.")

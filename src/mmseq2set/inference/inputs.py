"""Reads the pipeline's rows from files, directories, tables and data sets."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from ..data.card import read_card_metadata
from ..data.context import CONTEXT_WINDOW
from ..data.dataset import PreparedData, open_dataset
from ..data.duplicates import find_duplicates
from ..data.files import READABLE_SUFFIXES, is_ignored_name
from ..data.media_files import is_existing_file, resolve_media_paths
from ..data.schema import Modality, ModalityKind, normalize_split_name
from ..data.strings import format_cell
from ..data.tables.inputs import iter_input_tables, read_inputs
from ..data.tables.reading import CHUNK_ROWS, ReadOptions, reject_transform
from ..data.tables.table import Table, is_list
from ..evaluation.out_of_fold import OutOfFoldPredictions, get_out_of_fold_probabilities
from ..features.extraction import check_modality_kind, locate_media_value, read_feature_column
from ..hub.card import has_probe
from ..media.subtitles import match_recordings
from ..media.values import detect_media_kind, infer_array_kind, is_array, list_media_items
from ..model.configuration_mms2s import MMS2SConfig
from ..model.errors import check_choice
from ..model.modeling_mms2s import MMS2SModel
from ..utils.arguments import translate_flags
from .rows import (
    COLUMNS_KEY,
    IN_SAMPLE_KEY,
    OUT_OF_FOLD_KEY,
    PREPARED_KEY,
    RECORDING_KEYS,
    Row,
    add_audio_from_video,
    build_rows,
    get_input_kinds,
    get_media_kind,
    is_datasets_object,
    is_single_input,
)

if TYPE_CHECKING:
    from datasets import Dataset

    from .pipeline import PredictionOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputFiles:
    """Files to predict. A media file is one row, and a table contributes its rows.

    Attributes:
        paths: All the files.
        recordings: The recordings of each transcript. They are part of its row, so iteration skips them.
    """

    paths: list[Path]
    recordings: dict[Path, list[Path]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Path]:
        paired_paths = {path for paths in self.recordings.values() for path in paths}
        return (path for path in self.paths if path not in paired_paths)


def read_rows(inputs: Any, model: MMS2SModel, options: "PredictionOptions") -> Iterator[Row]:
    """Read the rows of any input of the pipeline.

    Args:
        inputs: One input, an iterable, a table, a directory, `InputFiles`, a `datasets` object or a prepared data set.
        model: The model that reads the rows.
        options: The call's options, of which those about splits, tables and columns apply here.

    Returns:
        An iterator of rows. With `options.keep_columns`, each has its input cells under `COLUMNS_KEY`.

    Raises:
        ValueError: If the input has nothing that the model reads, or an option does not apply to it.
    """
    config = model.config
    if is_directory_of_files(inputs):
        inputs = find_input_files([Path(inputs)], config)
    if is_prepared_dataset(inputs):
        _check_unused_options(options, "a prepared data set", ["text_column"])
        rows = _read_prepared_split(inputs, model, options)
    elif is_datasets_object(inputs, "DatasetDict", "IterableDatasetDict", "Dataset"):
        rows = _read_datasets_object(inputs, model, options)
    elif isinstance(inputs, InputFiles):
        has_table = not all(map(get_media_kind, inputs))
        _check_unused_options(options, "files", ["split"] if has_table else ["split", "text_column"])
        rows = _mark_in_sample(_read_files(inputs, config, options), model)
    elif _is_table(inputs):
        _check_unused_options(options, "a table", ["split"])
        source = Path(inputs) if isinstance(inputs, os.PathLike) else inputs
        rows = _mark_in_sample(_read_table(source, config, options), model)
    else:
        _check_unused_options(options, "a text or a media file", ["split", "text_column"])
        rows = build_rows([inputs] if is_single_input(inputs) else inputs, config, options.sampling_rate)
    if options.keep_columns:
        return ({COLUMNS_KEY: _get_raw_values(row)} | row for row in rows)
    return rows


def is_prepared_dataset(inputs: object) -> bool:
    """Return whether `inputs` is prepared data, its directory, or a nonexistent path, which may be a Hub id."""
    if not isinstance(inputs, os.PathLike):
        return isinstance(inputs, PreparedData)
    path = Path(inputs)
    if not path.is_dir():
        return not (path.exists() or get_media_kind(path) or path.suffix.lower() in READABLE_SUFFIXES)
    if read_card_metadata(path) is not None:
        return True
    return any(path.rglob("*.parquet")) and not any(map(get_media_kind, _walk_files(path)))


def is_directory_of_files(inputs: object) -> bool:
    """Return whether `inputs` is the path of a directory that is not a prepared data set."""
    return isinstance(inputs, os.PathLike) and Path(inputs).is_dir() and not is_prepared_dataset(inputs)


def find_input_files(paths: Sequence[Path], config: MMS2SConfig) -> InputFiles:
    """Expand directories to the media files that the model accepts or, if they have none, to their tables.

    Args:
        paths: Files and directories.
        config: The model's configuration.

    Returns:
        The distinct files, in the order of `paths` and then by name. A transcript is paired with the recordings of
        its name, or with the only other one of `paths`.

    Raises:
        ValueError: If a path does not exist, is a prepared data set, or is a directory with no usable file.
    """
    input_kinds = get_input_kinds(config)
    file_paths: list[Path] = []
    for path in paths:
        if is_prepared_dataset(path) and path.exists():
            raise ValueError(f"{path} is a prepared data set, which must be the only input.")
        if is_prepared_dataset(path):
            raise ValueError(f"{path} does not exist. Check the path.")
        if not path.is_dir():
            file_paths.append(path)
            continue
        contained_paths = list(_walk_files(path))
        media_paths = [file for file in contained_paths if get_media_kind(file) in input_kinds]
        usable_paths = _drop_duplicate_transcripts(media_paths)
        if not usable_paths:
            usable_paths = [file for file in contained_paths if file.suffix.lower() in READABLE_SUFFIXES]
        if not usable_paths:
            raise ValueError(
                f"{path} has no table, and no file of a kind that this model takes: {', '.join(input_kinds)}."
            )
        ignored_paths = sorted(set(contained_paths).difference(usable_paths))
        if ignored_paths:
            logger.warning(
                "Ignoring %s of the files in %s, such as %s. Pass a file's own path to read it.",
                f"{len(ignored_paths):,}",
                path,
                ignored_paths[0].relative_to(path),
            )
        file_paths += usable_paths
    file_paths = list(dict.fromkeys(file_paths))
    transcripts = [path for path in file_paths if get_media_kind(path) == "transcript"]
    recordings = [path for path in file_paths if get_media_kind(path) in RECORDING_KEYS]
    if len(transcripts) == len(recordings) == 1 and {*transcripts, *recordings} == set(paths):
        return InputFiles(file_paths, {transcripts[0]: recordings})
    return InputFiles(file_paths, match_recordings(transcripts, recordings))


def _drop_duplicate_transcripts(paths: Sequence[Path]) -> list[Path]:
    """Keep one of the transcripts whose names differ only in the format, or in Zoom's `.transcript` and `.cc`.

    Zoom's `.transcript` has the speakers, so it is preferred to its `.cc`. WebVTT is preferred to SRT.
    """
    transcripts = [path for path in paths if get_media_kind(path) == "transcript"]
    transcripts.sort(key=lambda path: (not path.stem.endswith(".cc"), path.suffix.lower() == ".vtt"))
    preferred_paths = {(path.parent, re.sub(r"\.(?:transcript|cc)$", "", path.stem)): path for path in transcripts}
    duplicates = set(transcripts).difference(preferred_paths.values())
    return [path for path in paths if path not in duplicates]


def _walk_files(root: Path) -> Iterator[Path]:
    """Yield the files under `root` by name, except hidden ones. A linked directory is visited once."""

    def raise_error(error: OSError) -> None:
        raise error

    visited_directories = set()
    for directory, subdirectory_names, file_names in os.walk(root, onerror=raise_error, followlinks=True):
        resolved_directory = Path(directory).resolve()
        if resolved_directory in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(resolved_directory)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not is_ignored_name(name))
        yield from (Path(directory, name) for name in sorted(file_names) if not is_ignored_name(name))


def _check_unused_options(options: "PredictionOptions", input_description: str, option_names: list[str]) -> None:
    for name in option_names:
        value = getattr(options, name)
        if value is not None:
            required_input = "a prepared data set has splits" if name == "split" else "a table has columns"
            raise ValueError(f"Only {required_input}, but the input is {input_description}. Omit {name}={value!r}.")


def _get_raw_values(row: Row) -> dict[str, str]:
    return {name: str(value) for name, value in row.items() if name != "id" and isinstance(value, str | os.PathLike)}


def _get_schema_modalities(config: MMS2SConfig) -> list[Modality]:
    return [
        Modality(modality.name, cast(ModalityKind, modality.kind), modality.size, list(modality.columns or []))
        for modality in config.modalities
    ]


def _read_files(files: InputFiles, config: MMS2SConfig, options: "PredictionOptions") -> Iterator[Row]:
    """Yield the rows of `files`. A media file's id is its path, and a table's ids are prefixed with its path."""
    for path in files:
        media_kind = get_media_kind(path)
        if media_kind:
            values = {get_media_kind(file): file for file in (path, *files.recordings.get(path, ()))}
            (row,) = build_rows([{"id": str(path)} | values], config)
            yield row | {COLUMNS_KEY: {"file": str(path)}} if options.keep_columns else row
            continue
        for row in _read_table(path, config, options):
            row["id"] = f"{path}:{row['id']}"
            if options.keep_columns:
                columns = row[COLUMNS_KEY]
                source_column = "table" if "table" not in columns else "table_path"
                row[COLUMNS_KEY] = {source_column: str(path)} | columns
            yield row


def _is_table(inputs: object) -> bool:
    if isinstance(inputs, os.PathLike):
        return not is_single_input(inputs)
    return isinstance(inputs, pd.DataFrame) or is_datasets_object(inputs, "IterableDataset")


def _read_table(source: Any, config: MMS2SConfig, options: "PredictionOptions") -> Iterator[Row]:
    """Read a table, a text file with a text or a path on each line, or an unprepared `datasets` object."""
    with translate_flags(type(options)):
        rows = _open_table(source, config, options)

    def stream_rows() -> Iterator[Row]:
        with translate_flags(type(options)):
            yield from rows

    return stream_rows()


def _open_table(source: Any, config: MMS2SConfig, options: "PredictionOptions") -> Iterator[Row]:
    if options.sampling_rate is not None:
        raise ValueError("A table states the rate of its arrays in a column `sampling_rate`. Omit that option.")
    read_options = ReadOptions(
        encoding=options.encoding, header=options.header, header_rows=options.header_rows, sheet=options.sheet
    )
    modalities = _get_schema_modalities(config)
    input_kinds = get_input_kinds(config)

    def read_chunks() -> Iterator[Table]:
        return iter_input_tables(source, _get_schema_modalities(config), read_options, text_column=options.text_column)

    first_chunk = next(read_chunks())
    if isinstance(source, Path) and source.suffix.lower() == ".txt" and _is_media_list(first_chunk, source):
        rows = _read_media_list(read_chunks(), source, input_kinds, options.skip_bad_media)
    else:
        for modality in config.modalities:
            cell = _get_first_cell(first_chunk, modality.name)
            if modality.encoder and is_list(cell) and _is_feature_array(cell):
                check_modality_kind(Modality(modality.name, "features"), modality)
        for name in RECORDING_KEYS:
            is_substitute = name in input_kinds and name not in config.modality_names
            cell = _get_first_cell(first_chunk, name) if is_substitute else None
            is_media = isinstance(cell, dict | bytes) or (is_array(cell) and infer_array_kind(cell) == name)
            if is_media or get_media_kind(cell):  # A column named `video` often contains ids.
                modalities.append(Modality(name, "audio" if name == "audio" else "video"))
        is_transcript_file = get_media_kind(_get_first_cell(first_chunk, "transcript")) == "transcript"
        if is_transcript_file and input_kinds.get("transcript") == "transcript" and options.text_column is None:
            modalities = [item for item in modalities if item.kind != "text" or first_chunk.find_column(item.name)]
            modalities.append(Modality("transcript", "audio"))  # its paths are resolved like those of recordings
        rows = read_inputs(
            source,
            modalities,
            read_options,
            text_column=options.text_column,
            missing_ok=options.skip_bad_media,
            context_windows=config.has_context_windows,
        )
    rows = (add_audio_from_video(row, input_kinds) for row in rows)
    return _attach_columns(rows, read_chunks()) if options.keep_columns else rows


def _is_feature_array(cell: Any) -> bool:
    """Return whether a list cell holds numbers that are neither a waveform nor pixels."""
    first_item, *_ = list_media_items(cell)
    if is_array(first_item):
        return first_item.ndim < 3 and infer_array_kind(first_item) is None
    return isinstance(first_item, list | tuple | Real)


def _get_first_cell(table: Table, column: str) -> Any:
    cells = table.get_cells(column) if table.find_column(column) else []
    return next((cell for cell in cells if (len(cell) if is_list(cell) else format_cell(cell))), None)


def _attach_columns(rows: Iterator[Row], chunks: Iterable[Table]) -> Iterator[Row]:
    """Add each row's input cells, except those that contain a feature array or the bytes of a file."""
    records = (record for chunk in chunks for record in chunk.frame.to_dict("records"))
    for row, record in zip(rows, records, strict=True):
        yield row | {COLUMNS_KEY: {name: cell for name, cell in record.items() if not _is_binary_cell(cell)}}


def _is_binary_cell(cell: Any) -> bool:
    if is_list(cell):
        return len(cell) > 0 and (is_list(cell[0]) or isinstance(cell[0], float | np.floating))
    return detect_media_kind(cell) is not None or isinstance(
        cell.get("bytes") if isinstance(cell, dict) else cell, bytes
    )


def _is_media_list(lines: Table, path: Path) -> bool:
    """Return whether most lines of a text file are paths of media files rather than sentences."""
    texts = lines.get_texts(lines.columns[0])
    directory = path.absolute().parent
    file_names = [text for text in texts if get_media_kind(text) and "://" not in text]
    path_count = sum(" " not in name or "/" in name or is_existing_file(str(directory / name)) for name in file_names)
    return 2 * path_count > len(texts)


def _read_media_list(
    chunks: Iterable[Table], path: Path, input_kinds: dict[str, str], missing_ok: bool
) -> Iterator[Row]:
    """Yield a row for each line of a list of media files. Its id is the line."""
    directory = path.absolute().parent
    for chunk in chunks:
        column = chunk.columns[0]
        for row_index, line in enumerate(chunk.get_texts(column)):
            media_kind = get_media_kind(line)
            if media_kind is None or media_kind not in input_kinds:
                message = "is not a file that this model reads, though the lines are paths. It takes "
                raise chunk.make_error(row_index, column, message + ", ".join(input_kinds))
            (media_path,) = resolve_media_paths(line, directory, allow_multiple=False)
            if not (missing_ok or is_existing_file(media_path)):
                message = f"is not a file (paths are relative to {directory}). Correct or remove it"
                raise chunk.make_error(row_index, column, message)
            yield {"id": line, media_kind: [media_path] if media_kind == "image" else media_path}


def _get_default_split(split_names: Iterable[str]) -> str:
    first_name, *other_names = split_names
    return "test" if other_names else first_name


def _read_prepared_split(source: Any, model: MMS2SModel, options: "PredictionOptions") -> Iterator[Row]:
    data = open_dataset(source if isinstance(source, PreparedData) else str(source))
    split = options.split or _get_default_split(data.splits)
    rows = _read_prepared_rows(data.split(split), data.schema.modalities, data.directory, model.config)
    rows = (row | {PREPARED_KEY: True} for row in rows)
    return _attach_out_of_fold(rows, model, data, split) if options.out_of_fold else rows


def _read_datasets_object(source: Any, model: MMS2SModel, options: "PredictionOptions") -> Iterator[Row]:
    """Read a `Dataset`, or one split of a `DatasetDict` or an `IterableDatasetDict`."""
    if is_datasets_object(source, "Dataset"):
        _check_unused_options(options, "a single `Dataset`", ["split"])
        split = normalize_split_name(str(source.split)) or "test"
        dataset = source
    else:
        splits = {normalize_split_name(str(name)) or str(name): rows for name, rows in source.items()}
        split = normalize_split_name(options.split or "") or options.split or _get_default_split(splits)
        check_choice("split", split, splits)
        dataset = splits[split]
    reject_transform(dataset)
    is_in_memory = is_datasets_object(dataset, "Dataset")
    if is_in_memory and _has_feature_columns(dataset, model.config):
        rows = _read_prepared_rows(
            dataset.with_format(None), _get_schema_modalities(model.config), Path(), model.config
        )
    else:
        rows = _read_table(dataset, model.config, options)
    # Prepared rows have a list of `ClassLabel` under `labels`.
    label_feature = getattr(dataset.features.get("labels"), "feature", None) if is_in_memory else None
    is_labelled_split = is_datasets_object(label_feature, "ClassLabel")
    if is_labelled_split:
        rows = (row | {PREPARED_KEY: True} for row in rows)
    if not (options.out_of_fold and is_labelled_split and has_probe(model.config)):
        return rows
    try:
        data = open_dataset({split: dataset})
    except ValueError:  # It is not in the prepared row format, so the model did not train on it.
        return rows
    return _attach_out_of_fold(rows, model, data, split)


def _attach_out_of_fold(rows: Iterator[Row], model: MMS2SModel, data: PreparedData, split: str) -> Iterator[Row]:
    """Add the cross-validation probabilities of the rows of a held-out split that the model trained on."""
    probabilities = get_out_of_fold_probabilities(model, data, normalize_split_name(split) or split)
    if not probabilities:
        return rows
    logger.warning(
        "The model trained on %s rows of the %s split, so they get their out-of-fold predictions.",
        f"{len(probabilities):,}",
        split,
    )
    return (row | {OUT_OF_FOLD_KEY: probabilities.get(row_index)} for row_index, row in enumerate(rows))


def _mark_in_sample(rows: Iterator[Row], model: MMS2SModel) -> Iterator[Row]:
    """Mark the rows that a linear probe trained on, so that `evaluate` does not score them as held-out."""
    out_of_fold = OutOfFoldPredictions.load(model.name_or_path) if has_probe(model.config) else None
    modalities = _get_schema_modalities(model.config)
    for row in rows:
        if out_of_fold:
            with suppress(ValueError, OSError):  # The pipeline reports a bad value or file when it reads the row.
                (row_key,) = find_duplicates([(modality, [row.get(modality.name)]) for modality in modalities])
                if row_key in out_of_fold.probabilities:
                    row[IN_SAMPLE_KEY] = True
        yield row


def _has_feature_columns(dataset: "Dataset", config: MMS2SConfig) -> bool:
    """Return whether `dataset` is in the prepared row format and has feature arrays, which are then read in place."""
    column_types = {column.name: str(column.type) for column in dataset.features.arrow_schema}
    for modality in config.modalities:
        column_type = column_types.get(modality.name, "")
        is_float_array = "list<" in column_type and ("float" in column_type or "double" in column_type)
        if not (is_float_array if modality.kind == "features" else "string" in column_type):
            return False
    return any(modality.kind == "features" for modality in config.modalities)


def _read_prepared_rows(
    dataset: "Dataset", available_modalities: list[Modality], directory: Path, config: MMS2SConfig
) -> Iterator[Row]:
    input_kinds = get_input_kinds(config)
    feature_columns = {}
    raw_modalities = []
    for modality in available_modalities:
        if modality.name in config.modality_names:
            check_modality_kind(modality, config.get_modality(modality.name))
        elif input_kinds.get(modality.name) != modality.kind:
            continue
        if modality.kind == "features":
            feature_columns[modality.name] = read_feature_column(
                dataset, modality.name, config.get_modality(modality.name).size
            )
        else:
            raw_modalities.append(modality)
    if not (feature_columns or raw_modalities):
        available_names = ", ".join(modality.name for modality in available_modalities)
        raise ValueError(f"The model takes {', '.join(input_kinds)}, but the data set has only {available_names}.")

    raw_column_names = [modality.name for modality in raw_modalities]
    if config.has_context_windows and CONTEXT_WINDOW in dataset.column_names:
        raw_column_names.append(CONTEXT_WINDOW)
    if "id" in dataset.column_names:
        raw_column_names.append("id")
    raw_columns = dataset.select_columns(raw_column_names)
    for start in range(0, len(dataset), CHUNK_ROWS):
        row_indices = np.arange(start, min(start + CHUNK_ROWS, len(dataset)))
        cells = raw_columns[start : start + CHUNK_ROWS] if raw_column_names else {}
        columns: dict[str, Sequence[object]] = {"id": [str(row_id) for row_id in cells.get("id", row_indices)]}
        for modality in raw_modalities:
            columns[modality.name] = [locate_media_value(value, modality, directory) for value in cells[modality.name]]
        if CONTEXT_WINDOW in cells:
            columns[CONTEXT_WINDOW] = cells[CONTEXT_WINDOW]
        for name, column in feature_columns.items():
            columns[name] = column.get_rows(row_indices)
        yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

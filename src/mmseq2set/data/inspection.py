"""Reports what a file or directory is, what it contains, what is missing and which command comes next."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from ..utils.arguments import keep_flag_names
from ..utils.formatting import format_list, replace_control_characters
from .card import DEFAULT_CONFIG, CardMetadata, read_card_metadata
from .files import MEDIA_KIND_BY_SUFFIX, DataFile, Sources, collect_files, to_paths
from .mine import prepare as mine
from .mine.annotations import AnnotationColumns
from .mine.inputs import MODALITIES, RawPosts
from .mosei import prepare as mosei
from .mosei.csd import CsdFile
from .mosei.pickled import get_pickle_splits
from .mosei.raw import CLIP_COLUMNS, RATER_COLUMNS, is_transcript
from .schema import normalize_split_name
from .strings import normalize_name
from .tables.columns import DEFAULT_EXPECTED_COLUMNS, LABEL_COLUMNS, ColumnSelector
from .tables.prepare import prepare_table
from .tables.reading import DEFAULT_READ_OPTIONS, ReadOptions, read_chunks, read_table
from .tables.sources import open_tables
from .tables.table import Table

MAX_DESCRIBED_FILES = 24
MAX_DESCRIBED_KEYS = 12
MAX_DESCRIBED_DEPTH = 3
SAMPLE_ROWS = 200
MAX_INTENSITY = 5
MIN_FEATURE_COLUMNS = 3

_CSD_ROLE_DESCRIPTIONS = {
    "emotions": "emotion labels",
    "sentiment": "sentiment labels only, no emotions",
    "words": "words, no emotions",
    "phones": "phones, no emotions",
    "unknown": "features of an unknown kind, no emotions",
}


@dataclass
class InspectionReport:
    """The result of `inspect_source`.

    Attributes:
        description: A noun phrase that says what the source is.
        contents: Lines that describe its files.
        missing: What must be supplied before `command` can run, if anything.
        command: The arguments of the next `mmseq2set` command.
    """

    description: str
    contents: list[str] = field(default_factory=list)
    missing: str | None = None
    command: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"This is {self.description}.", "It holds:", *(f"  {line}" for line in self.contents or ["nothing"])]
        lines.append(f"Missing: {self.missing or 'nothing.'}")
        if self.command:
            lines.append(f"{'Then' if self.missing else 'Next'}: mmseq2set {shlex.join(self.command)}")
        return "\n".join(map(replace_control_characters, lines))  # file names may contain terminal escape sequences


def inspect_source(source: Sources, options: ReadOptions = DEFAULT_READ_OPTIONS) -> InspectionReport:
    """Describe files, directories or archives. Nothing is downloaded, and no file that is written is kept.

    Args:
        source: One path or several.
        options: How to read table files. They are repeated in the suggested command.

    Raises:
        FileNotFoundError: If a path does not exist.
    """
    paths = to_paths(source)
    arguments = [f"./{path}" if str(path).startswith("-") else str(path) for path in paths]
    if len(paths) == 1:
        metadata = read_card_metadata(paths[0])
        if metadata:
            return _inspect_prepared_dataset(paths[0], metadata, arguments[0])
        if _is_checkpoint(paths[0]):
            file_names = sorted(path.name for path in paths[0].iterdir())
            missing = "Inputs to predict, such as a table FILE."
            return InspectionReport("a trained model", file_names, missing, ["predict", arguments[0], "FILE"])
    with collect_files(paths) as files:
        report = _inspect_files(files, arguments, options)
        report.contents[:0] = _describe_files(files, options)
    return report


def _inspect_prepared_dataset(directory: Path, metadata: CardMetadata, argument: str) -> InspectionReport:
    report = InspectionReport("a prepared data set", command=["train", "--dataset", argument])
    for split, file_names in metadata.data_files[DEFAULT_CONFIG].items():
        try:
            row_count = sum(pq.read_metadata(directory / name).num_rows for name in file_names)
            report.contents.append(f"{split}: {row_count:,} rows")
        except (OSError, ValueError):
            report.missing = f"The file of the {split} split is absent or damaged. Prepare the data again."
    schema = metadata.schema
    for modality in schema.modalities:
        kind = f"{modality.size} features a step" if modality.kind == "features" else modality.kind
        report.contents.append(f"{modality.name}: {kind}")
    report.contents.append(f"{len(schema.labels)} labels: {format_list(schema.labels, 40)}")
    report.contents += [f"exactly one {group} a row, of {len(labels)}" for group, labels in schema.groups.items()]
    report.contents.append(f"configs: {', '.join(metadata.schemas)}")
    return report


def _is_checkpoint(directory: Path) -> bool:
    config_path = directory / "config.json"
    return config_path.is_file() and bool(re.search(rb'"model_type":\s*"mms2s"', config_path.read_bytes()))


# Detecting the source


def _inspect_files(files: Sequence[DataFile], arguments: list[str], options: ReadOptions) -> InspectionReport:
    tables = []
    for file in list(filter(_is_table_file, files))[:MAX_DESCRIBED_FILES]:
        with suppress(ValueError):  # `_describe_files` reports the error
            tables.append(next(read_chunks(file.path, (*CLIP_COLUMNS, *RATER_COLUMNS, *AnnotationColumns()), options)))

    def has_table_with(columns: Sequence[str]) -> bool:
        return any(_has_columns(table, columns) for table in tables)

    if has_table_with(("file", "index", "label6")):
        missing = "It has only each clip's strongest emotion, and calls none happy. Use CMU_MOSEI_Labels.csd."
        return InspectionReport("s3prl's export of CMU-MOSEI's labels", missing=missing)
    if any(map(_is_mosei_file, files)) or has_table_with(RATER_COLUMNS) or any(map(_is_mosei_clip_table, tables)):
        return _inspect_mosei(files, arguments)
    if has_table_with(AnnotationColumns()) or RawPosts(files).names or any(map(_is_mine_feature_file, files)):
        return _inspect_mine(files, arguments)
    if any(file.kind == "table" for file in files):
        return _inspect_table(files, arguments, options)
    return InspectionReport(
        "no form of CMU-MOSEI or MINE, and no table",
        missing="A table with a row for each example: its labels, and its texts or the paths of its files.",
        command=["prepare", "table", "TABLE", "--output", "prepared"],
    )


def _is_table_file(file: DataFile) -> bool:
    return file.kind == "table" and file.path.suffix.lower() != ".txt"


def _has_columns(table: Table, columns: Sequence[str]) -> bool:
    return set(map(normalize_name, columns)) <= set(map(normalize_name, table.columns))


def _is_mosei_file(file: DataFile) -> bool:
    try:
        return file.kind == "csd" or is_transcript(file) or bool(get_pickle_splits(file))
    except ValueError:  # `_describe_files` reports the error
        return False


def _is_mosei_clip_table(table: Table) -> bool:
    """MMSA gives all its data sets the same columns. Only CMU-MOSEI has both YouTube ids and numbers as video ids."""
    if not _has_columns(table, CLIP_COLUMNS):
        return False
    video_ids = set(table.get_texts("video_id"))
    has_youtube_id = any(re.fullmatch(r"(?!\d+$)[\w-]{11}", video_id) for video_id in video_ids)
    return has_youtube_id and any(map(str.isdecimal, video_ids))


def _is_mine_feature_file(file: DataFile) -> bool:
    """Without MINE's labels beside it, only its name identifies an array."""
    return file.kind == "pickle" and bool(re.match(r"(text|image|video|audio)_feats", file.name))


def _is_source_path(path: Path, arguments: Sequence[str]) -> bool:
    """Return whether `path` is among the user's files, as opposed to being extracted from an archive."""
    return any(path == Path(name).absolute() or path.is_relative_to(Path(name).resolve()) for name in arguments)


@contextmanager
def _record_error(report: InspectionReport) -> Iterator[None]:
    try:
        with keep_flag_names():  # the report suggests a command
            yield
    except (ValueError, OSError) as error:
        report.missing = str(error)


def _inspect_mosei(files: Sequence[DataFile], arguments: list[str]) -> InspectionReport:
    report = InspectionReport("data in a format of CMU-MOSEI", command=["prepare", "mosei", *arguments])
    with _record_error(report):
        source = mosei.detect_source(files)
        report.description = f"CMU-MOSEI as {source.description}"
        usable_count = sum(not segment.exclusion_reason for segment in source.segments)
        report.contents.append(f"{usable_count:,} of {len(source.segments):,} rows have both emotions and inputs.")
        report.contents += source.notes
        fold_paths = [file.path for file in files if "fold" in file.name.lower() and file.kind in ("table", "other")]
        if source.needs_folds and len(fold_paths) == 1 and _is_source_path(fold_paths[0], arguments):
            report.command += ["--folds", str(fold_paths[0])]
        elif source.needs_folds:
            report.contents.append("It has no splits. The SDK's folds will be fetched, unless you pass --folds FILE.")
    if "--labels" in (report.missing or ""):
        report.command += ["--labels", "CMU_MOSEI_Labels.csd"]
    return report


def _inspect_mine(files: Sequence[DataFile], arguments: list[str]) -> InspectionReport:
    report = InspectionReport("data in a format of MINE", command=["prepare", "mine", *arguments])
    with _record_error(report):
        annotations, inputs, _ = mine.detect_source(files)
        report.description = f"MINE as {inputs.description}"
        label_names = [name for task_names in annotations.names.values() for name in task_names]
        support = Counter(label_id for post in annotations.posts for label_id in set(post.labels))
        label_counts = ", ".join(f"{name} {support[label_id]}" for label_id, name in enumerate(label_names))
        modality_names = ", ".join(modality.name for modality in inputs.modalities)
        report.contents = [
            f"{len(annotations.posts):,} labelled posts, with {modality_names}.",
            f"Posts with each label: {label_counts}.",
            *inputs.notes,
        ]
        splits = {post.split for post in annotations.posts}
        missing_parts = [
            f"the {name} labels ({name}_new_update.json)"
            for name in ("train", "dev", "test")
            if normalize_split_name(name) not in splits
        ]
        if not isinstance(inputs, RawPosts):
            missing_modalities = (name for name in MODALITIES if name not in inputs.files)
            missing_parts += [f"the {name} features ({name}_feats_final.npy)" for name in missing_modalities]
        if missing_parts:
            report.missing = f"Part of MINE: {', '.join(missing_parts)}. Add them, or run the command without them."
    for flag in re.findall(r"--id-map|--\w+-column", report.missing or ""):
        report.command += [flag, "FILE" if flag == "--id-map" else "COL"]
    return report


# Suggesting the options of `prepare table`


def _inspect_table(files: Sequence[DataFile], arguments: list[str], read_options: ReadOptions) -> InspectionReport:
    """Run the suggested command into a temporary directory, so that a command that is printed as next does work."""
    source = arguments[0]
    command = ["prepare", "table", source, "--output", _choose_output_name(source)]
    options = {name: value for name, value in asdict(read_options).items() if value is not None}
    report = InspectionReport("a table of your own", command=command + _format_flags(options))
    if len(arguments) > 1 or not any(file.kind == "table" and _is_source_path(file.path, arguments) for file in files):
        report.missing = "`prepare table` takes one table or one directory. Unpack or move the tables into DIRECTORY."
        report.command[2] = "DIRECTORY"
        return report
    with _record_error(report), TemporaryDirectory() as temporary_name:
        options = _suggest_options(open_tables(source, DEFAULT_EXPECTED_COLUMNS, read_options).tables[0]) | options
        report.command = command + _format_flags(options)
        logging.disable(logging.INFO)
        try:
            summary = prepare_table(source, Path(temporary_name, "trial"), **options)
        finally:
            logging.disable(logging.NOTSET)
        summary_lines = str(summary).split("\n")[:-1]  # the last line names the temporary directory
        report.contents = ["Read as the command below reads it:", *(f"  {line}" for line in summary_lines)]
    return report


def _choose_output_name(source: str) -> str:
    """Return the name of an output directory that does not exist."""
    stem = re.sub(r"\W+", "-", Path(source).resolve().stem).strip("-")
    names = (f"{stem}-prepared{index if index > 1 else ''}" for index in count(1))
    return next(name for name in names if not Path(name).exists())


def _suggest_options(table: Table) -> dict[str, Any]:
    """Return options for `prepare_table`. An ambiguous one is omitted, so that `prepare_table` reports it."""
    selector = ColumnSelector(table)
    values_by_column = {}
    for column in table.columns:
        with suppress(ValueError):
            values_by_column[column] = table.get_numbers(column)

    prefix_matches = (re.match(r"([A-Za-z]+_?)\d", column) for column in values_by_column)
    prefix_counts = Counter(match[1] for match in prefix_matches if match)
    features = {
        prefix.rstrip("_").lower(): f"{prefix}[0-9]*"
        for prefix, column_count in prefix_counts.items()
        if column_count >= MIN_FEATURE_COLUMNS and normalize_name(prefix.rstrip("_")) not in LABEL_COLUMNS
    }
    selector.select_columns(list(features.values()))

    options: dict[str, Any] = _suggest_label_option(selector, values_by_column)
    with suppress(ValueError):
        options |= {kind: columns[0] for kind, columns in selector.infer_input_columns().items() if columns}
    if features:
        options["features"] = features
    return options


def _suggest_label_option(selector: ColumnSelector, values_by_column: dict[str, np.ndarray]) -> dict[str, str]:
    measurements = {
        column: values
        for column, values in values_by_column.items()
        if column in selector.unused_columns and not normalize_name(column).endswith("id")
    }
    try:
        label_columns = selector.infer_label_columns()
    except ValueError:
        label_columns = [column for column, values in measurements.items() if _is_intensity(values)]
    signed_columns = [
        column
        for column, values in measurements.items()
        if normalize_name(column) in ("sentiment", "label") and _is_signed_score(values)
    ]
    if signed_columns and set(label_columns) <= set(signed_columns):
        return {"sign_of": selector.mark_used(signed_columns[:1])[0]}
    if not selector.mark_used(label_columns):
        return {}
    texts = selector.table.get_texts(label_columns[0])
    is_single_label = len(label_columns) == 1 and all(re.fullmatch(r"[^\W\d][\w -]*", text) for text in texts)
    return {"one_of" if is_single_label else "labels": ",".join(label_columns)}


def _is_signed_score(values: np.ndarray) -> bool:
    """Return whether there are values such as -0.4 and 1.8. Integers alone may be label ids."""
    return bool((values < 0).any() and (values % 1 > 0).any())


def _is_intensity(values: np.ndarray) -> bool:
    """Return whether `values` are on a small scale, and many of them are 0."""
    return bool(values.min() == 0 < values.max() <= MAX_INTENSITY and (values == 0).mean() > 0.25)


def _format_flags(options: dict[str, Any]) -> list[str]:
    """Convert keyword arguments of `prepare_table` to command-line arguments."""
    arguments = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        texts = map("=".join, value.items()) if isinstance(value, dict) else [str(value)]
        for text in texts:
            arguments += [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]
    return arguments


# Describing the files


def _describe_files(files: Sequence[DataFile], options: ReadOptions) -> Iterator[str]:
    """Yield lines on each data file, and then the counts of all other files by suffix."""
    data_files = [file for file in files if file.kind in ("csd", "pickle") or _is_table_file(file)]
    described_files = data_files[:MAX_DESCRIBED_FILES]
    for file in described_files:
        try:
            lines = list(_describe_file(file, options))
        except ValueError as error:
            lines = [str(error)]
        yield f"{file.name}: {lines[0]}"
        yield from lines[1:]
    suffix_counts = Counter(file.path.suffix.lower() or "no suffix" for file in files if file not in described_files)
    for suffix, file_count in suffix_counts.most_common(MAX_DESCRIBED_KEYS):
        yield f"{file_count:,} {MEDIA_KIND_BY_SUFFIX.get(suffix, 'other')} files ({suffix})"


def _describe_file(file: DataFile, options: ReadOptions) -> Iterator[str]:
    if file.kind == "pickle":
        yield from _describe_value(file.content, depth=1)
        del file.content  # a directory's pickles may not fit in memory together
    elif file.kind == "table":
        table = read_table(file.path, DEFAULT_EXPECTED_COLUMNS, options)
        yield f"a table of {len(table):,} rows, with {table.describe_columns()}"
    else:
        yield from _describe_csd(CsdFile(file.path))


def _describe_csd(csd: CsdFile) -> Iterator[str]:
    role = _CSD_ROLE_DESCRIPTIONS.get(csd.role, f"{csd.role} features, no emotions")
    dataset_name = str(csd.metadata.get("dataset name"))
    origin = f" of {dataset_name}" if dataset_name.startswith("CMU") else ""
    unit = "segments" if csd.is_keyed_by_segment else "videos"
    shape = f"{len(csd.keys):,} {unit}, {csd.width} x {csd.dtype} a row"
    yield f"{role}; an SDK sequence{origin}, root {csd.root!r}, {shape}"
    if csd.role in ("emotions", "sentiment"):
        values = np.concatenate([csd.read_entry(key)[0] for key in csd.keys])
        csd.close()
        yield f"  {len(values):,} rows; above 0 in each column: {(values > 0).sum(axis=0).tolist()}"


def _describe_value(value: object, depth: int) -> Iterator[str]:
    """Yield a line on `value`, and then an indented line for each of its keys."""
    if isinstance(value, np.ndarray) and value.ndim:
        yield f"an array {value.shape} of {_describe_items(value)}"
    elif isinstance(value, list | tuple):
        yield f"a list of {len(value):,}: {_describe_items(value)}"
    elif not isinstance(value, dict) or not value or depth > MAX_DESCRIBED_DEPTH:
        yield type(value).__name__
    elif all(isinstance(item, int | str) for item in value.values()):
        entries = [f"{key}={value[key]}" for key in list(value)[:MAX_DESCRIBED_KEYS]]
        yield f"{len(value):,} entries: {format_list(entries, MAX_DESCRIBED_KEYS)}"
    elif len(value) > MAX_DESCRIBED_KEYS:
        yield f"{len(value):,} entries, such as {format_list(list(value)[:2])}: {_describe_items(list(value.values()))}"
    else:
        yield f"{len(value)} keys"
        for key, item in value.items():
            first_line, *other_lines = _describe_value(item, depth + 1)
            yield f"{'  ' * depth}{key!r:.40}: {first_line}"
            yield from other_lines


def _describe_items(items: Sequence[Any] | np.ndarray) -> str:
    """Return the type of a sequence's items, with their label counts or an estimate of the fraction of zeros."""
    if not len(items):
        return "nothing"
    if all(isinstance(item, list) and len(item) < 64 for item in items):
        counts = Counter(token for item in items for token in item if isinstance(token, int))
        return f"lists, holding {dict(sorted(counts.items())[:MAX_DESCRIBED_KEYS])}"
    sample = [items[index] for index in np.unique(np.linspace(0, len(items) - 1, SAMPLE_ROWS, dtype=int))]
    arrays = [item for item in sample if isinstance(item, np.ndarray | np.number) and item.dtype.kind in "fiub"]
    if not arrays:
        example = sample[0].tolist() if isinstance(sample[0], np.ndarray | np.generic) else sample[0]
        return "dicts" if isinstance(example, dict) else f"values such as {example!r:.60}"

    item_type = str(arrays[0].dtype)
    if isinstance(items, np.ndarray) and items.ndim > 1:
        if arrays[0].size <= 7:  # CMU-MOSEI's sentiment and six emotions
            positive_counts = (items.reshape(len(items), -1) > 0).sum(axis=0).tolist()
            return f"{item_type}; above 0 in each column: {positive_counts}"
    elif arrays[0].ndim:
        item_type += f" {arrays[0].shape}"
    zero_fraction = np.mean([not array.any() for array in arrays])
    non_finite_fraction = np.mean([not np.isfinite(array).all() for array in arrays])
    return (
        f"{item_type}; of {len(arrays)} sampled rows, {zero_fraction:.0%} are all zero and {non_finite_fraction:.0%} "
        "have non-finite values"
    )

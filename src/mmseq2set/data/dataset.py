"""Opens prepared data from a directory, the Hub or memory, and reads its label columns as arrays."""

import glob
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from huggingface_hub import snapshot_download

from ..utils.files import get_cache_directory
from .card import DEFAULT_CONFIG, read_card_metadata
from .columns import (
    convert_media_columns,
    find_optional_columns,
    flatten_lists,
    get_column,
    get_label_names,
    iterate_column,
    normalize_splits,
)
from .duplicates import find_duplicates, get_split_units
from .generated import GENERATED_DATASET_NAME, GENERATED_SCHEMA, generate_splits
from .schema import IGNORE_INDEX, MEDIA_KINDS, SPLITS, Schema, normalize_split_name
from .splits import complete_splits

if TYPE_CHECKING:
    import pandas as pd
    from datasets import Dataset, DatasetDict, IterableDataset

type InMemoryTable = Dataset | IterableDataset | pd.DataFrame
type DatasetSource = str | Path | PreparedData | InMemoryTable | Mapping[str, InMemoryTable]

MAX_IN_MEMORY_BYTES = 256 << 20  # of Parquet. A larger split is converted to Arrow in the cache, and memory-mapped.


@dataclass
class PreparedData:
    """The schema and splits of a data set.

    Attributes:
        directory: The base of relative media paths.
        name: For the result of `load_dataset`, the data set's name.
        has_observed_labels: Whether the labels are only those that the cells of an in-memory table happen to list.
    """

    schema: Schema
    splits: dict[str, "Dataset"]
    directory: Path = Path()
    name: str | None = None
    has_observed_labels: bool = False

    def split(self, name: str) -> "Dataset":
        """Return the rows of a split. Without a validation split, about a tenth of train is held out as one.

        Raises:
            ValueError: If there is no such split.
        """
        name = normalize_split_name(name) or name
        if name in ("train", "validation") and "train" in self.splits and "validation" not in self.splits:
            return self.splits["train"].select(np.flatnonzero(self._train_row_splits == name), keep_in_memory=True)
        if name not in self.splits:
            raise ValueError(f"The data set has no split {name!r}. Choose one of: {', '.join(self.splits)}.")
        return self.splits[name]

    def compute_duplicate_keys(self, split: str) -> list[str]:
        """Return a hash of the inputs of each row of `split`, which is equal for duplicates."""
        return self._hash_inputs(self.split(split))

    def _hash_inputs(self, rows: "Dataset") -> list[str]:
        columns = [(modality, iterate_column(rows, modality)) for modality in self.schema.modalities]
        return find_duplicates(columns, self.directory)

    def iterate_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield `(split, row)` as `write_dataset` takes them, with absolute media paths."""
        media_names = [modality.name for modality in self.schema.modalities if modality.kind in MEDIA_KINDS]
        directory = self.directory.absolute()
        for split, rows in self.splits.items():
            columns = rows.select_columns([name for name in self.schema.column_names if name in rows.column_names])
            for row_id, cells in zip(get_row_ids(rows), columns, strict=True):
                row = {name: cell for name, cell in cells.items() if cell is not None} | {"id": row_id}
                for name in filter(row.get, media_names):
                    is_list = isinstance(row[name], list)
                    paths = [str(directory / path) for path in (row[name] if is_list else [row[name]])]
                    row[name] = paths if is_list else paths[0]
                yield split, row

    def draw_splits(self) -> Self:
        """Return the train rows in the three random splits that `prepare table` would give them."""
        rows = self.splits["train"]
        row_splits = self._draw_row_splits(None)
        splits = {name: rows.select(np.flatnonzero(row_splits == name), keep_in_memory=True) for name in SPLITS}
        return replace(self, schema=replace(self.schema, has_drawn_test=True), splits=splits)

    @cached_property
    def _train_row_splits(self) -> np.ndarray:
        return self._draw_row_splits("train")

    def _draw_row_splits(self, source_split: str | None) -> np.ndarray:
        """Return the split of each train row as `prepare table` samples it: groups and duplicates stay together."""
        rows = self.splits["train"]
        units = get_split_units(self._hash_inputs(rows), _get_group_names(rows))
        return np.array(complete_splits([source_split] * len(rows), units, 0, []))


def open_dataset(source: DatasetSource, config: str | None = None, *, split: str | None = "train") -> PreparedData:
    """Open a data set in the row format.

    >>> open_dataset("mine", "emotion").split("test")

    Args:
        source: A prepared directory, a Hub id, "generated" for the built-in data set, a `Dataset`, a `DataFrame`, or
            a `DatasetDict` or dict of those. The columns of a table in memory are inferred as in `prepare_table`.
        config: One of the configs of a directory or Hub id.
        split: The split that a single `Dataset` or `DataFrame` is, unless a column states its splits. None divides it
            at random into train, validation and test.

    Returns:
        The schema and the non-empty splits.

    Raises:
        ValueError: If `source` is not such a data set, is damaged, or has ambiguous columns.
    """
    if isinstance(source, PreparedData):
        return source
    if not isinstance(source, str | Path):
        if config is not None:
            raise ValueError(f"Data in memory has no configs; got {config!r}. Pass that name to `load_dataset`.")
        return _open_tables(source, split)
    if source == GENERATED_DATASET_NAME and not Path(source).exists():
        return PreparedData(GENERATED_SCHEMA, generate_splits())

    directory = _resolve_directory(str(source))
    metadata = read_card_metadata(directory)
    if metadata is None:
        if not any(directory.rglob("*.parquet")):
            raise ValueError(
                f"{source} is not a prepared data set. Run `mmseq2set inspect {source}` for the next step."
            )
        from .in_memory import convert_row_format

        return PreparedData(*convert_row_format(_load_parquet_directory(directory, config), directory))

    config = config or DEFAULT_CONFIG
    if config not in metadata.data_files:
        raise ValueError(f"{source} has no config {config!r}. Choose one of: {', '.join(metadata.data_files)}.")
    schema = metadata.schemas[config]
    splits = {
        split: _read_split([directory / name for name in names]) for split, names in metadata.data_files[config].items()
    }
    for rows in splits.values():
        if set(schema.column_names) - set(rows.column_names) or get_label_names(rows) != schema.labels:
            raise ValueError(f"The card of {source} names other labels or columns than its rows. Prepare it again.")
    splits = {split: convert_media_columns(rows, schema.modalities, directory) for split, rows in splits.items()}
    return PreparedData(schema, normalize_splits(splits), directory)


def open_split(
    source: DatasetSource,
    split: str,
    config: str | None = None,
    get_model_labels: Callable[[Sequence[str]], Sequence[str]] | None = None,
) -> tuple[PreparedData, str]:
    """Open a data set in order to score one split. A single `Dataset` or `DataFrame` is that split.

    Args:
        source: See `open_dataset`.
        split: The name of the split.
        config: See `open_dataset`.
        get_model_labels: Given the labels that a table in memory lists, returns all that are to be scored.

    Returns:
        The data, and the split's name. `dataset["validation"]` keeps its own name, in place of the default "test".
    """
    split = normalize_split_name(split) or split
    if split == "test" and normalize_split_name(str(getattr(source, "split", ""))) == "validation":
        split = "validation"
    data = open_dataset(source, config, split=split)
    if get_model_labels and data.has_observed_labels:
        from .in_memory import complete_labels

        data = PreparedData(*complete_labels(data.schema, data.splits, get_model_labels(data.schema.labels)))
    return data, split


def get_row_ids(rows: "Dataset") -> list[str]:
    """Return the `id` column as strings, or the row indices if there is none."""
    row_ids = get_column(rows, "id").to_pylist() if "id" in rows.column_names else range(len(rows))
    return [str(row_id) for row_id in row_ids]


def get_label_matrix(rows: "Dataset", label_count: int) -> np.ndarray:
    """Return the `labels` column as a boolean [row_count, `label_count`] array.

    Raises:
        ValueError: If a row has no ground truth.
    """
    column = get_column(rows, "labels")
    row_indices, label_ids = flatten_lists(column)
    unlabelled_indices = [*pc.indices_nonzero(column.is_null()).to_pylist(), *row_indices[label_ids < 0]]
    if unlabelled_indices:
        row_id = get_row_ids(rows)[unlabelled_indices[0]]
        raise ValueError(f"Row {row_id} has no ground-truth labels. Choose a labelled split.")
    matrix = np.zeros((len(rows), label_count), bool)
    matrix[row_indices, label_ids] = True
    return matrix


def get_targets(rows: "Dataset", label_count: int, *, soft: bool = False) -> np.ndarray:
    """Return float32 [row_count, `label_count`] targets: 1, 0 or `IGNORE_INDEX`.

    Args:
        soft: Whether to return the soft labels instead of 1 and 0, if the rows have them.

    Raises:
        ValueError: If a row has no ground truth.
    """
    targets = get_label_matrix(rows, label_count).astype(np.float32)
    optional_columns = find_optional_columns(rows)
    if soft and "shares" in optional_columns:
        targets[:] = get_column(rows, "shares").flatten().to_numpy().reshape(targets.shape)
    if "unrated" in optional_columns:
        targets[flatten_lists(get_column(rows, "unrated"))] = IGNORE_INDEX
    return targets


def get_group_ids(rows: "Dataset") -> np.ndarray:
    """Return each row's group id, counted from 0. A row without a `group` has an id of its own."""
    group_ids: dict[str | int, int] = {}
    return np.array(
        [group_ids.setdefault(name or index, len(group_ids)) for index, name in enumerate(_get_group_names(rows))]
    )


def _get_group_names(rows: "Dataset") -> list[str]:
    if "group" not in find_optional_columns(rows):
        return [""] * len(rows)
    return ["" if name is None else str(name) for name in get_column(rows, "group").to_pylist()]


def _open_tables(source: Any, split: str | None) -> PreparedData:
    from .in_memory import check_no_label_vectors, check_tables, convert_row_format, has_row_format, prepare_tables

    is_single_table = not isinstance(source, Mapping)
    needs_splits = is_single_table and split is None
    tables = {split or "train": source} if is_single_table else source
    check_tables(tables)
    if all(has_row_format(table, is_single_table) for table in tables.values()):
        data = PreparedData(*convert_row_format(tables, Path()))
        return data.draw_splits() if needs_splits else data
    with TemporaryDirectory(dir=get_cache_directory("tables")) as directory:
        has_observed_labels = prepare_tables(source if needs_splits else tables, directory)
        data = open_dataset(directory)
        check_no_label_vectors(data.schema.modalities, len(data.schema.labels), next(iter(data.splits.values())))
        return replace(data, directory=Path(), has_observed_labels=has_observed_labels)


def _resolve_directory(source: str) -> Path:
    advice = "Give a directory that `mmseq2set prepare` wrote, or a Hub id."
    if not source:
        raise ValueError(f"The data set's name is empty. {advice}")
    path = Path(source)
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise ValueError(f"{source} is a file, not a prepared data set. Run `mmseq2set prepare` on it first.")
    if source.count("/") != 1 or path.parent.exists():
        raise ValueError(f"There is no directory {source}. {advice}")
    return Path(snapshot_download(source, repo_type="dataset"))


def _read_split(paths: Sequence[Path]) -> "Dataset":
    """Read Parquet files without the cache of `datasets`, which other users of the machine can read."""
    from datasets import Dataset
    from datasets.exceptions import DatasetsError

    try:
        if sum(path.stat().st_size for path in paths) > MAX_IN_MEMORY_BYTES:
            patterns = [glob.escape(str(path)) for path in paths]
            return Dataset.from_parquet(patterns, cache_dir=str(get_cache_directory("datasets")))
        table = pa.concat_tables(pq.ParquetFile(path).read() for path in paths)
    except (DatasetsError, FileNotFoundError, pa.ArrowInvalid) as error:
        raise ValueError(f"The data set cannot be read ({error.__cause__ or error}). Prepare it again.") from error
    # The names hold a content hash. Without a fingerprint, `Dataset` would hash the whole table.
    return Dataset(table, fingerprint=hashlib.sha256(repr([path.name for path in paths]).encode()).hexdigest())


def _load_parquet_directory(directory: Path, config: str | None) -> "DatasetDict":
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError

    try:
        return load_dataset(str(directory), config, cache_dir=str(get_cache_directory("datasets")))
    except (DatasetsError, FileNotFoundError) as error:
        raise ValueError(f"The data set cannot be read ({error.__cause__ or error}). Prepare it again.") from error

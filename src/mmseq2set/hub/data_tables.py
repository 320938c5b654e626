"""Rewrites the Parquet files of a prepared data set for the Hub, with names replaced and media embedded."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..data.schema import MEDIA_KINDS, Schema
from ..data.writer import MAX_ROW_GROUP_BYTES
from ..media.excerpts import write_excerpt
from ..media.files import compute_file_digest

if TYPE_CHECKING:
    from datasets import Features

MAX_SHARD_BYTES = 500 << 20  # as in `Dataset.push_to_hub`
MEDIA_BATCH_ROWS = 8

# Maps a string or a context window of a column to its published form. None removes it.
type Replacement = Callable[[Any], Any]


def resolve_cell(directory: Path, cell: str) -> str:
    """Return the path that a media cell of the data set in `directory` refers to."""
    return str(directory / os.path.expanduser(cell))  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)


def iterate_cells(table_paths: Sequence[Path], column: str) -> Iterator[list[str]]:
    """Yield the strings of each non-empty cell in a column of strings or of lists of strings."""
    for path in table_paths:
        for cell in pq.ParquetFile(path).read([column])[column].to_pylist():
            if cell:
                yield [cell] if isinstance(cell, str) else cell


def get_media_features(schema: Schema, table_paths: Sequence[Path]) -> dict[str, Any]:
    """Return the `datasets` feature of each media column. Images are a list only if some row has several."""
    from datasets import Audio, Image, List, Video

    features = {}
    for modality in schema.modalities:
        if modality.kind in MEDIA_KINDS:
            feature = {"audio": Audio, "image": Image, "video": Video}[modality.kind]()
            has_lists = any(len(cell) > 1 for cell in iterate_cells(table_paths, modality.name))
            features[modality.name] = List(feature) if has_lists else feature
    return features


def create_embedder(directory: Path, kind: str) -> Replacement:
    """Return a function from a media cell to its `write_excerpt` copy, in the form that `datasets` stores."""

    def embed_file(cell: str) -> dict[str, object] | None:
        with TemporaryDirectory() as staging_directory:
            path = write_excerpt(resolve_cell(directory, cell), kind, Path(staging_directory))
            if path is None:
                return None
            return {"bytes": path.read_bytes(), "path": compute_file_digest(path).hex()[:32] + path.suffix}

    return embed_file


def write_shards(
    source_path: Path, directory: Path, replacements: Mapping[str, Replacement], media_features: Mapping[str, Any]
) -> Iterator[Path]:
    """Copy a Parquet file into files of about `MAX_SHARD_BYTES` at most, and yield each when it is complete.

    Args:
        source_path: The file.
        directory: Receives the shards.
        replacements: The replacement of each column that changes.
        media_features: The new feature of each column whose replacement embeds files.
    """
    from datasets import Features

    with pq.ParquetFile(source_path) as source:
        features = Features(Features.from_arrow_schema(source.schema_arrow) | media_features)
        batches = source.iter_batches(MEDIA_BATCH_ROWS if media_features else 256)
        row_groups = _merge_tables(_replace_columns(batches, features, replacements))
        for shard_index, first_row_group in zip(count(), row_groups):
            path = directory / f"{source_path.stem}-{shard_index}"
            with pq.ParquetWriter(path, features.arrow_schema) as writer:
                for row_group in chain([first_row_group], row_groups):
                    writer.write_table(row_group)
                    if path.stat().st_size >= MAX_SHARD_BYTES:
                        break
            yield path


def _replace_columns(
    batches: Iterator[pa.RecordBatch], features: "Features", replacements: Mapping[str, Replacement]
) -> Iterator[pa.Table]:
    schema = features.arrow_schema

    def replace_cell(name: str, cell: Any) -> Any:
        if not cell:
            return None if isinstance(cell, list) else cell
        items = list(filter(None, map(replacements[name], cell if isinstance(cell, list) else [cell])))
        if not items:
            return None
        return items if pa.types.is_list(schema.field(name).type) else items[0]

    with ThreadPoolExecutor(min(MEDIA_BATCH_ROWS, os.cpu_count() or 1)) as pool:
        for batch in batches:
            columns = {name: batch[name] for name in schema.names}
            for name in replacements:
                # Pseudonyms are numbered in row order, so only files are processed on threads.
                map_cells: Any = map if batch.schema.field(name).type == schema.field(name).type else pool.map
                cells = list(map_cells(replace_cell, [name] * len(batch), batch[name].to_pylist()))
                columns[name] = pa.array(cells, schema.field(name).type)
            yield pa.table(columns, schema=schema)


def _merge_tables(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Concatenate consecutive tables up to `MAX_ROW_GROUP_BYTES`."""
    buffer = []
    byte_count = 0
    for table in tables:
        buffer.append(table)
        byte_count += table.nbytes
        if byte_count >= MAX_ROW_GROUP_BYTES:
            yield pa.concat_tables(buffer)
            buffer = []
            byte_count = 0
    if buffer:
        yield pa.concat_tables(buffer)

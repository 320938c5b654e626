"""Fills in the `text` modality of a data set from its speech."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import pyarrow as pa
from tqdm.auto import tqdm

from ..data.dataset import PreparedData, get_row_ids, open_dataset
from ..data.schema import Modality
from ..features.cache import compute_digest, get_keyed_cache_directory
from ..model.errors import remap_row_errors
from ..utils.files import write_atomically
from .reading import attribute_errors_to_row
from .recordings import compute_recording_key
from .transcription import Transcriber

CACHE_VERSION = 2  # increment it when the same model may transcribe a file differently
CHUNK_SIZE = 32  # recordings between cache writes, which is the most that a killed job loses


def with_transcripts(dataset: str | Path | PreparedData, transcriber: Transcriber | None = None) -> PreparedData:
    """Add a transcript as the `text` of each row that has speech and no text. Transcripts are cached on disk.

    >>> mmseq2set.train(with_transcripts("calls"))

    Args:
        dataset: A prepared data set, or its directory or Hub id. It is not modified.
        transcriber: By default, `Transcriber()`.

    Returns:
        The data set with a raw `text` modality.

    Raises:
        ValueError: If the data set has no raw audio or video, if its `text` is not raw, or if a file is unreadable.
    """
    data = open_dataset(dataset)
    kinds = {modality.name: modality.kind for modality in data.schema.modalities}
    recording_columns = [name for kind in ("audio", "video") for name in kinds if kinds[name] == kind]
    if not recording_columns or kinds.get("text", "text") != "text" or "text" in data.schema.extras:
        raise ValueError("Transcribing needs raw audio or video, and `text` raw or absent. Prepare the data that way.")
    transcriber = transcriber or Transcriber()
    splits = {}
    for split, rows in data.splits.items():
        texts = list(rows["text"]) if "text" in kinds else [None] * len(rows)
        for column in recording_columns:
            paths = [
                str(data.directory / path) if path and not text else None
                for path, text in zip(rows[column], texts, strict=True)
            ]
            with remap_row_errors(get_row_ids(rows)):
                transcripts = _transcribe_with_cache(transcriber, paths)
            texts = [text or transcript or None for text, transcript in zip(texts, transcripts, strict=True)]
        other_columns = rows.select_columns([name for name in rows.column_names if name != "text"])
        splits[split] = other_columns.add_column("text", pa.array(texts, pa.string()))
    modalities = data.schema.modalities if "text" in kinds else [Modality("text", "text"), *data.schema.modalities]
    return replace(data, schema=replace(data.schema, modalities=modalities), splits=splits)


def _transcribe_with_cache(transcriber: Transcriber, paths: Sequence[str | None]) -> list[str | None]:
    """Return the transcript of each path that is not None. The cache has one text file for each recording."""
    cache_directory = get_keyed_cache_directory(
        "transcripts", CACHE_VERSION, transcriber.name, transcriber.revision, transcriber.language
    )
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    cache_paths: dict[int, Path] = {}
    for row_index, path in enumerate(paths):
        if path:
            with attribute_errors_to_row(row_index):
                cache_paths[row_index] = cache_directory / f"{compute_digest(compute_recording_key(path)).hex()}.txt"
    uncached_rows = {cache_path: row_index for row_index, cache_path in cache_paths.items() if not cache_path.exists()}
    chunks = list(batched(uncached_rows.values(), CHUNK_SIZE))
    for row_indices in tqdm(chunks, "Transcribing", disable=None if chunks else True, leave=False):
        with remap_row_errors(row_indices):
            transcripts = transcriber([paths[row_index] for row_index in row_indices])
        for row_index, transcript in zip(row_indices, transcripts, strict=True):
            with write_atomically(cache_paths[row_index], overwrite=True) as temporary_path:
                temporary_path.write_text(transcript or "", "utf-8")
    return [cache_paths[index].read_text("utf-8") if path else None for index, path in enumerate(paths)]

"""The output of frozen encoders on disk, keyed by the content of the encoded values.

Each encoder setting has a directory of shards. A shard is written atomically and never changes, so jobs can share a
cache or be killed at any time. Its name is its checksum, so damage is detected and its rows are encoded again.
"""

import hashlib
import json
import logging
import math
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from tqdm.auto import tqdm

from ..data.arrays import RaggedArray
from ..model.encoders import PretrainedEncoder
from ..model.errors import RowError, remap_row_errors
from ..utils.files import get_cache_directory, write_atomically
from .dataset import Column

if TYPE_CHECKING:
    from accelerate import Accelerator

logger = logging.getLogger(__name__)

# Increment this when a change in decoding or tokenization gives the same value other features or another transcript.
CACHE_VERSION = 2
QUANTIZATION_BLOCK_SIZE = 64
QUANTIZATION_MIDPOINT = 7.5  # the levels are 0 to 15


def compute_digest(content: bytes) -> bytes:
    """Return a 16-byte digest of `content`."""
    return hashlib.blake2b(content, digest_size=16).digest()


def get_keyed_cache_directory(*identity: object) -> Path:
    """Return the cache directory for results that depend on `identity`, which must be serializable as JSON."""
    return get_cache_directory(compute_digest(json.dumps([CACHE_VERSION, *identity], sort_keys=True).encode()).hex())


class FeatureCache:
    """The cached output of one encoder's frozen part.

    Args:
        encoder: The encoder.
        is_quantized: Whether each feature is stored in 4 bits. Such features are only for training on.
    """

    def __init__(self, encoder: PretrainedEncoder, is_quantized: bool = False) -> None:
        self.encoder = encoder
        self.is_quantized = is_quantized
        identity = [type(encoder).__name__, encoder.cache_identity]
        self.directory = get_keyed_cache_directory(*identity, *(["4 bits"] if is_quantized else []))
        self.stored_size = get_quantized_size(encoder.size) if is_quantized else encoder.size

    def encode_values(self, values: Sequence[Any], accelerator: "Accelerator | None" = None) -> Column:
        """Encode and store the values that are not cached yet, and return a memory-mapped column of all."""
        keys = self._compute_keys(values)
        if accelerator and accelerator.num_processes > 1:
            with suppress(RowError):  # every process raises it below, so that none is left waiting for another
                self._fill_shards(values, keys, accelerator.process_index, accelerator.num_processes)
            accelerator.wait_for_everyone()
        self._fill_shards(values, keys)  # machines that share no cache each encode the remainder
        index_by_key, features = self._read_shards(set(keys))
        features = features.select(np.array([-1 if key is None else index_by_key[key] for key in keys], np.int64))

        def get_dequantized_rows(indices: np.ndarray) -> list[np.ndarray]:
            if not len(indices):
                return []
            steps = dequantize_features(np.concatenate(features.get_rows(indices)), self.encoder.size)
            return np.split(steps, lengths[indices].cumsum()[:-1])

        lengths = features.lengths
        return Column(lengths, get_dequantized_rows if self.is_quantized else features.get_rows)

    def find_features(self, values: Sequence[Any]) -> dict[int, np.ndarray]:
        """Return the features of the cached values by their index. It adds nothing to the cache."""
        keys = self._compute_keys(values) if any(self.directory.glob("*.arrow")) else []
        index_by_key, features = self._read_shards(set(keys))
        indices = {row_index: index_by_key[key] for row_index, key in enumerate(keys) if key in index_by_key}
        return dict(zip(indices, features.get_rows(np.array(list(indices.values()), np.int64)), strict=True))

    def _compute_keys(self, values: Sequence[Any]) -> list[bytes | None]:
        keys = []
        for row_index, value in enumerate(values):
            with remap_row_errors([row_index]):
                keys.append(None if value is None else compute_digest(self.encoder.compute_cache_key(value)))
        return keys

    def _fill_shards(
        self, values: Sequence[Any], keys: Sequence[bytes | None], process_index: int = 0, process_count: int = 1
    ) -> None:
        """Encode this process's part of the values that are not cached."""
        stored_keys, _ = self._read_shards(set(keys))
        row_by_key = {
            key: row_index
            for row_index, key in enumerate(keys)
            if key and key not in stored_keys and key[0] % process_count == process_index
        }
        if not row_by_key:
            return
        # Texts of similar length batch well, and a text over the limit fails first.
        row_indices = sorted(row_by_key.values(), key=lambda i: -len(values[i]) if isinstance(values[i], str) else 0)
        self._check_disk_space([values[row_index] for row_index in row_indices], process_count)
        chunk_size = self.encoder.cache_chunk_size
        with tqdm(total=len(row_indices), desc="Encoding", disable=True if process_index else None, leave=False) as bar:
            for start in range(0, len(row_indices), chunk_size):
                chunk = row_indices[start : start + chunk_size]
                with remap_row_errors(chunk):
                    features = self.encoder([values[row_index] for row_index in chunk])
                self._write_shard([keys[row_index] for row_index in chunk], features)
                bar.update(len(chunk))

    def _check_disk_space(self, values: Sequence[Any], process_count: int) -> None:
        """Estimate the size of the features from an even sample, log it, and raise an `OSError` if it does not fit."""
        sample_size = min(len(values) // 16, self.encoder.cache_chunk_size // 8)
        if not sample_size:
            return
        sample = [values[(2 * index + 1) * len(values) // (2 * sample_size)] for index in range(sample_size)]
        try:
            step_count = self.encoder.count_cached_steps(sample) * len(values) * process_count / sample_size
        except RowError:  # it is raised again, with the right row, when that row is encoded
            return
        required_bytes = 2 * self.stored_size * step_count
        free_bytes = shutil.disk_usage(self.directory).free
        required_size = tqdm.format_sizeof(required_bytes, "B")
        job = f"{len(values) * process_count:,} inputs with {self.encoder.settings.model}"
        if required_bytes > free_bytes:
            raise OSError(
                f"Encoding {job} needs about {required_size} in {self.directory.parent}, which has "
                f"{tqdm.format_sizeof(free_bytes, 'B')} free. Free space, or set MMSEQ2SET_CACHE."
            )
        logger.info("Encoding %s, once. The cache grows by about %s.", job, required_size)

    def _read_shards(self, requested_keys: Collection[bytes | None]) -> tuple[dict[bytes, int], RaggedArray]:
        """Return each key's row index, and the rows, of the intact shards that hold any of `requested_keys`."""
        keys = []
        chunks = []
        for path in sorted(self.directory.glob("*.arrow")):
            table = _read_shard(path, requested_keys)
            if table is not None:
                keys += table["key"].to_pylist()
                chunks += table["features"].chunks
        return {key: index for index, key in enumerate(keys)}, RaggedArray.from_arrow(chunks, self.stored_size)

    def _write_shard(self, keys: list[bytes | None], features: list[np.ndarray]) -> None:
        steps = np.concatenate(features)
        if self.is_quantized:
            steps = quantize_features(steps)
        vectors = pa.FixedSizeListArray.from_arrays(steps.ravel(), self.stored_size)
        offsets = np.cumsum([0, *map(len, features)])
        table = pa.table({"key": keys, "features": pa.LargeListArray.from_arrays(offsets, vectors)})
        stream = pa.BufferOutputStream()
        with pa.ipc.new_file(stream, table.schema) as writer:
            writer.write_table(table)
        content = stream.getvalue()
        try:
            with write_atomically(
                self.directory / f"{xxhash.xxh3_128_hexdigest(content)}.arrow", overwrite=True
            ) as path:
                path.write_bytes(content)
        except OSError as error:
            raise OSError(
                f"Cannot write the cache {self.directory} ({error}). Free space, or set MMSEQ2SET_CACHE."
            ) from error


def _read_shard(path: Path, requested_keys: Collection[bytes | None]) -> pa.Table | None:
    """Return a shard that holds any of `requested_keys`. Only a wrong checksum, never a read error, deletes it."""
    try:
        table = None
        with suppress(pa.ArrowException, OSError, KeyError):
            candidate = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
            candidate["key"].validate(full=True)
            if not any(key in requested_keys for key in candidate["key"].to_pylist()):
                return None
            table = candidate
        status = path.stat()
        is_intact = _compute_checksum(path, status.st_mtime_ns, status.st_ctime_ns) == path.stem
    except FileNotFoundError:  # another job has deleted it
        return None
    if is_intact:
        return table if table is not None else pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    logger.warning("The cache file %s is damaged or outdated, so its inputs are encoded again.", path)
    candidate = table = None  # Windows cannot delete a file that is mapped
    with suppress(OSError):
        path.unlink()
    return None


@lru_cache(1 << 16)
def _compute_checksum(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def get_quantized_size(size: int) -> int:
    """Return the number of float16 slots that hold one quantized step of `size` features: its levels and its scales."""
    return size // 4 + size // math.gcd(size, QUANTIZATION_BLOCK_SIZE)


def quantize_features(steps: np.ndarray) -> np.ndarray:
    """Store [steps, size] features in 4 bits each, as [steps, get_quantized_size(size)]. `size` is a multiple of 4.

    Each block of features has its own scale, so a token's code depends on no other token. The error is about a tenth of
    the features' standard deviation, far less than the noise of dropout.
    """
    blocks = torch.from_numpy(steps).float().unflatten(1, (-1, math.gcd(steps.shape[1], QUANTIZATION_BLOCK_SIZE)))
    scales = blocks.abs().amax(2, keepdim=True).clamp_min(1e-4)
    levels = blocks.mul_(QUANTIZATION_MIDPOINT / scales).add_(QUANTIZATION_MIDPOINT).round_().int().byte()
    low_nibbles, high_nibbles = levels.flatten(1).chunk(2, 1)
    packed_levels = (low_nibbles + 16 * high_nibbles).numpy().view(np.float16)
    return np.concatenate([packed_levels, scales[..., 0].half().numpy()], 1)


def dequantize_features(codes: np.ndarray, size: int) -> np.ndarray:
    """Invert `quantize_features`, up to its rounding."""
    packed_levels = torch.from_numpy(codes[:, : size // 4].view(np.uint8))
    scales = torch.from_numpy(codes[:, size // 4 :]).float()[..., None]
    levels = torch.cat([packed_levels & 15, packed_levels >> 4], 1).float().unflatten(1, (scales.shape[1], -1))
    return levels.sub_(QUANTIZATION_MIDPOINT).mul_(scales / QUANTIZATION_MIDPOINT).flatten(1).half().numpy()

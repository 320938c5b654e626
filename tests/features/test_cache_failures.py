"""The feature cache on a full disk, with corrupted shards, and under concurrent writers."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import psutil
import pytest
from resource_limits import simulate_full_disk
from tiny import create_tiny_model

from mmseq2set.features.cache import FeatureCache

TEXTS = ["we won" + " so" * count for count in range(12)]


@pytest.fixture
def create_cache(text_encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("MMSEQ2SET_CACHE", str(tmp_path / "cache"))

    def create_text_cache():
        encoder = create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder}}]).encoders["text"]
        encoder.cache_chunk_size = 2
        encoder(["wow"])  # loads the weights
        return FeatureCache(encoder)

    return create_text_cache


def assert_cached_features_match(cache, texts):
    features = cache.encode_values(texts).get_rows(np.arange(len(texts)))
    for actual, expected in zip(features, cache.encoder(texts), strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_full_disk_keeps_finished_shards(create_cache):
    cache = create_cache()
    cache.encode_values(TEXTS[:4])
    shards = set(cache.directory.iterdir())
    with simulate_full_disk(), pytest.raises(OSError, match="MMSEQ2SET_CACHE"):
        cache.encode_values(TEXTS)
    assert set(cache.directory.iterdir()) == shards
    assert_cached_features_match(cache, TEXTS)


def test_truncated_shard_is_encoded_again(create_cache):
    cache = create_cache()
    cache.encode_values(TEXTS)
    os.truncate(next(cache.directory.iterdir()), 100)
    assert_cached_features_match(cache, TEXTS)


def test_zeroed_bytes_in_a_shard_are_detected(create_cache):
    cache = create_cache()
    cache.encode_values(TEXTS)
    for shard in cache.directory.iterdir():
        with shard.open("r+b") as file:
            file.seek(shard.stat().st_size // 2)
            file.write(bytes(64))
    assert_cached_features_match(cache, TEXTS)


def test_no_open_file_is_renamed(create_cache, monkeypatch):
    """Windows does not allow that."""
    renamed_paths = []

    def wrap_rename(rename):
        def rename_closed_file(path, target):
            assert str(path) not in [file.path for file in psutil.Process().open_files()]
            renamed_paths.append(path)
            return rename(path, target)

        return rename_closed_file

    cache = create_cache()
    monkeypatch.setattr(Path, "rename", wrap_rename(Path.rename))
    monkeypatch.setattr(Path, "replace", wrap_rename(Path.replace))
    assert_cached_features_match(cache, TEXTS)
    assert renamed_paths


def test_concurrent_writers_share_one_cache(create_cache, monkeypatch):
    caches = [create_cache(), create_cache()]
    barrier = Barrier(2, timeout=60)
    write_shard = FeatureCache._write_shard

    def write_shard_simultaneously(*arguments):
        barrier.wait()
        write_shard(*arguments)

    monkeypatch.setattr(FeatureCache, "_write_shard", write_shard_simultaneously)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_cached_features_match, caches, [TEXTS[:8], TEXTS[:3:-1]]))

"""The feature cache: its size, its 4-bit form, and its handling of damaged and unreadable files."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tiny import create_tiny_model
from tiny_data import write_texts

import mmseq2set
from mmseq2set.features import cache, extraction
from mmseq2set.features.extraction import encode_column, encode_split
from mmseq2set.inference.pipeline import LabelSetPipeline
from mmseq2set.model.text_encoder import TextEncoder

TEXTS = ["we won", "we lost the game"]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MMSEQ2SET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    return mmseq2set.open_dataset(write_texts(tmp_path / "data"))


@pytest.fixture
def model(text_encoder):
    modalities = [{"name": name, "encoder": {"model": text_encoder, "int8": True}} for name in ("text", "context")]
    model = create_tiny_model("sigmoid", 2, modalities=modalities, decision="threshold")
    model.config.id2label = {0: "happy", 1: "surprise"}
    return model


def encode_texts(model):
    return np.concatenate(encode_column(model.encoders["text"], "text", TEXTS, "write").get_rows(np.arange(2)))


def test_quantization_takes_under_a_third_of_the_space_and_confines_an_outlier_to_its_block():
    steps = np.random.default_rng(0).normal(size=(9, 1152)).astype(np.float16)
    steps[0] = 0
    steps[1, 0] = 60_000
    codes = cache.quantize_features(steps)
    errors = np.float32(cache.dequantize_features(codes, 1152)) - steps
    assert codes.nbytes == 9 * 612
    assert np.abs(errors[0]).max() < 1e-4
    assert errors[:, 64:].std() < 0.11


def test_only_large_training_splits_are_quantized(data, model, monkeypatch):
    def load_features(**options):
        dataset = encode_split(data, "train", model.config, encoders=model.encoders, **options)
        inputs = dataset.collate(np.arange(9))
        return np.concatenate([inputs[name][inputs[f"{name}_mask"]] for name in ("text", "context")])

    expected = load_features()
    assert np.array_equal(load_features(training=True), expected)
    monkeypatch.setattr(extraction, "MIN_QUANTIZED_ROWS", 10)
    assert 0 < np.abs(load_features(training=True) - expected).mean() < 0.1 * expected.std()
    assert np.array_equal(load_features(), expected)


def test_size_is_logged_and_checked_before_encoding(model, cache_directory, monkeypatch, caplog):
    encoder = model.encoders["text"]
    texts = ["we won" + " " * space_count + " so" for space_count in range(40)]
    size = f"{40 * 5 * 2 * encoder.size / 1000:.1f}kB"
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"needs about {size} in .* 900B free"):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=900))
        encode_column(encoder, "text", texts, "write")
    assert not any(cache_directory.rglob("*.arrow"))
    with caplog.at_level("INFO", "mmseq2set"):
        encode_column(encoder, "text", texts, "write")
    assert f"grows by about {size}" in caplog.text


def test_prediction_on_prepared_data_reads_the_cache_and_adds_nothing(data, model, cache_directory, monkeypatch):
    classify = LabelSetPipeline(model, device="cpu")
    expected = [pytest.approx(prediction["probabilities"], abs=1e-3) for prediction in classify(data)]
    assert not any(cache_directory.rglob("*.arrow"))
    encode_split(data, "test", model.config, encoders=model.encoders)
    monkeypatch.setattr(TextEncoder, "compute_states", None)
    assert [prediction["probabilities"] for prediction in classify(data)] == expected


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty"])
def test_damaged_shard_is_encoded_again(model, cache_directory, damage, caplog):
    expected = encode_texts(model)
    (path,) = cache_directory.rglob("*.arrow")
    content = path.read_bytes()
    middle = len(content) // 2
    damaged_contents = {
        "truncated": content[:middle],
        "flipped": content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :],
        "empty": b"",
    }
    path.unlink()
    path.write_bytes(damaged_contents[damage])
    np.testing.assert_array_equal(encode_texts(model), expected)
    assert "is damaged" in caplog.text
    assert path.read_bytes() == content


@pytest.mark.parametrize("target", [(cache.pa, "memory_map"), (Path, "open")])
def test_transient_read_error_deletes_no_shard(model, cache_directory, target, monkeypatch):
    def raise_os_error(*args, **kwargs):
        raise OSError(24, "Too many open files")

    encode_texts(model)
    (path,) = cache_directory.rglob("*.arrow")
    cache._compute_checksum.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Too many open files"):
        patch.setattr(*target, raise_os_error)
        encode_texts(model)
    assert path.exists()

"""`download` fills an empty cache from a loopback Hub, after which every kind of input is predicted without one."""

from pathlib import Path

import numpy as np
import pytest
import transformers
from hub.loopback_hub import Repo
from huggingface_hub import constants
from inference.spoken import create_speech
from PIL import Image
from recordings import write_wav
from tiny import create_tiny_model
from tiny_encoders import WHISPER, get_tiny_encoder

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.media import speaker_changes
from mmseq2set.media.transcription import load_whisper

ENCODER_FAMILIES = {"text": "bert", "audio": "wav2vec2", "image": "vit"}


def publish_directory(hub, name, directory):
    files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
    hub.repos[name] = Repo(private=False, files=files | {"unused/weights.onnx": b"never read"})
    return name


def save_tiny_whisper(directory):
    special_tokens = ["<|endoftext|>", "<|startoftranscript|>", "<|nospeech|>", "<|notimestamps|>"]
    vocabulary = {token: index for index, token in enumerate(["a", "b", *special_tokens])}
    token_ids = {"pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(vocab_size=len(vocabulary), max_target_positions=8, **WHISPER, **token_ids)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **token_ids, no_timestamps_token_id=5, is_multilingual=False, suppress_tokens=[], begin_suppress_tokens=[2]
    )
    model.save_pretrained(directory)
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], additional_special_tokens=special_tokens)
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(directory)
    return directory


def list_cached_repos(cache_directory):
    return {path.name.removeprefix("models--").replace("--", "/") for path in cache_directory.glob("models--*")}


@pytest.fixture
def cache_directory(hub, tmp_path, monkeypatch):
    """An empty Hub cache. The Hub has `me/model`, its three encoders, a transcriber and the speaker model."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "author-cache"))
    modalities = []
    for kind, family in ENCODER_FAMILIES.items():
        encoder = {"model": publish_directory(hub, f"others/{family}", get_tiny_encoder(family))}
        modalities.append({"name": kind, "kind": kind, "encoder": encoder})
    model = create_tiny_model("sigmoid", modalities=modalities, transcribe=True)
    model.save_pretrained(tmp_path / "model")
    model.processor.save_pretrained(tmp_path / "model")
    publish_directory(hub, "me/model", tmp_path / "model")
    publish_directory(hub, "others/whisper", save_tiny_whisper(tmp_path / "whisper"))
    hub.repos["others/speakers"] = Repo(private=False, files={"onnx/model.onnx": b"weights"})
    monkeypatch.setattr(speaker_changes, "MODEL_NAME", "others/speakers")
    monkeypatch.setattr(speaker_changes, "MODEL_REVISION", hub.repos["others/speakers"].sha)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_downloaded_model_predicts_offline(hub, cache_directory, tmp_path, monkeypatch, capsys):
    audio_path = write_wav(tmp_path / "call.wav", create_speech([0.3], 3, first_index=3)[0])
    Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save(tmp_path / "photo.png")
    command = ["predict", "me/model", "--transcriber", "others/whisper", "--json"]
    command += ["--audio", str(audio_path), "--image", str(tmp_path / "photo.png")]

    assert mmseq2set.download_model("me/model", text_only=True) == ["me/model", "others/bert"]
    assert list_cached_repos(cache_directory) == {"me/model", "others/bert"}
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(SystemExit, match="is not in the Hub cache"):
            main(command)

    main(["download", "me/model", "--transcriber", "others/whisper"])
    assert list_cached_repos(cache_directory) == hub.repos.keys()
    assert not list(cache_directory.glob("models--others--*/snapshots/*/unused"))

    hub.repos.clear()
    load_whisper.cache_clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # The client reads the variable once, when it is imported.
    main(command)
    output = capsys.readouterr().out
    assert '"transcript"' in output
    assert '"audio", "image"]' in output
    assert transformers.pipeline("label-set-prediction", model="me/model")("we won")["modalities"] == ["text"]
    assert Path(speaker_changes.download_weights()).read_bytes() == b"weights"


def test_missing_model_is_named(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with pytest.raises(SystemExit, match="me/missing"):
        main(["download", "me/missing"])
    with pytest.raises(ValueError, match="`text_only=True` downloads no transcriber"):
        mmseq2set.download_model("starter", transcriber="others/whisper", text_only=True)

import numpy as np
import pytest
import torch
from recordings import create_gray_frames, write_clip, write_wav
from tiny_encoders import get_tiny_encoder
from transformers import AutoFeatureExtractor, AutoModel, WhisperFeatureExtractor

from mmseq2set.media.audio_encoder import AudioEncoder, compute_log_mel
from mmseq2set.media.recordings import read_audio
from mmseq2set.model.configuration_mms2s import EncoderConfig
from mmseq2set.model.errors import RowError


def create_encoder(family, **settings):
    return AudioEncoder(AudioEncoder.resolve_settings(EncoderConfig(get_tiny_encoder(family), **settings)), "cpu")


def assert_features_close(features, expected):
    np.testing.assert_allclose(features, expected, rtol=2e-3, atol=2e-3)


def write_noise(path, seconds, seed=0):
    return write_wav(path, np.random.default_rng(seed).normal(0, 0.1, round(seconds * 16_000)))


def test_batched_log_mel_matches_the_feature_extractor_on_each_row():
    feature_extractor = WhisperFeatureExtractor()
    lengths = torch.tensor([16_000, 8000])
    generator = torch.Generator().manual_seed(0)
    waveforms = torch.randn(2, 16_000, generator=generator) * torch.tensor([[0.5], [0.001]])
    log_mel, mask = compute_log_mel(waveforms, lengths, feature_extractor)
    for row, length in enumerate(lengths.tolist()):
        expected = feature_extractor(waveforms[row, :length].numpy(), sampling_rate=16_000, max_length=length)
        np.testing.assert_allclose(log_mel[row][:, mask[row]], expected["input_features"][0], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "layers"), [("whisper", [1]), ("whisper", [0, 3]), ("wav2vec2", [1, 2]), ("hubert", [2])]
)
@torch.no_grad()
def test_untrimmed_features_are_the_pooled_states_of_transformers(tmp_path, family, layers):
    path = write_noise(tmp_path / "noise.wav", 1.2)
    model = AutoModel.from_pretrained(get_tiny_encoder(family))
    feature_extractor = AutoFeatureExtractor.from_pretrained(get_tiny_encoder(family))
    inputs = feature_extractor(read_audio(path), sampling_rate=16_000, return_tensors="pt")
    states = (model.encoder if family == "whisper" else model)(**inputs, output_hidden_states=True).hidden_states
    frames = torch.cat([states[layer][0, :60] for layer in layers], -1)
    (features,) = create_encoder(family, layers=layers, trim=False, steps_per_second=2)([path])
    assert_features_close(features, torch.stack([chunk.mean(0) for chunk in frames.split(25)]))


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
def test_features_do_not_depend_on_the_batch(tmp_path, family):
    encoder = create_encoder(family, steps_per_second=2)
    durations = [1.1, 0.001, 1.4, 2.0, 1.1]
    paths = [write_noise(tmp_path / f"{seed}.wav", seconds, seed) for seed, seconds in enumerate(durations)]
    paths.insert(2, write_clip(tmp_path / "mute.mp4", create_gray_frames(3)))
    batch_features = encoder(paths)
    assert [features.shape for features in batch_features] == [(step_count, 16) for step_count in (3, 1, 0, 3, 4, 3)]
    for path, features in zip(paths, batch_features, strict=True):
        assert_features_close(features, encoder([path])[0])
    assert encoder.get_step_names(f"{paths[0]}#t=0.25,1", 2) == ["0.25-0.75 s", "0.75-1.25 s"]


def test_long_audio_is_read_to_its_end(tmp_path):
    path = write_noise(tmp_path / "noise.wav", 33)
    features, tail_features = create_encoder("whisper", steps_per_second=2)([path, f"{path}#t=30"])
    assert len(features) == 66
    assert_features_close(features[60:], tail_features)


def test_invalid_value_error_names_its_row(tmp_path):
    valid_path = write_noise(tmp_path / "noise.wav", 0.3)
    (tmp_path / "bad.dat").write_text("not media")
    encoder = create_encoder("whisper")
    for value, message in [(tmp_path / "bad.dat", "bad.dat"), ("gone.mp4", "no file gone.mp4"), (3, "int")]:
        with pytest.raises(RowError, match=f"Row 1: .*{message}"):
            encoder([valid_path, value, valid_path])


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("vit", {}, "cannot encode audio"),
        ("whisper", {"steps_per_second": 0}, "steps_per_second must"),
        ("whisper", {"trim": "perhaps"}, "true or false"),
        ("whisper", {"grid": 2}, "Unknown encoder setting 'grid'"),
    ],
)
def test_invalid_settings_are_rejected(family, settings, message):
    with pytest.raises(ValueError, match=message):
        create_encoder(family, **settings)

import numpy as np
import pytest
import torch
from PIL import Image
from recordings import create_gray_frames, create_tone, write_clip, write_wav
from tiny_encoders import get_tiny_encoder
from transformers import AutoModel
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from mmseq2set.media.recordings import read_frames
from mmseq2set.media.vision_encoder import ImageEncoder, VideoEncoder
from mmseq2set.model.configuration_mms2s import EncoderConfig
from mmseq2set.model.errors import RowError


def create_encoder(encoder_class, family, **settings):
    return encoder_class(encoder_class.resolve_settings(EncoderConfig(get_tiny_encoder(family), **settings)), "cpu")


def assert_features_close(features, expected):
    np.testing.assert_allclose(features, expected, rtol=2e-3, atol=2e-3)


def generate_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 60, 3), np.uint8))


@torch.no_grad()
def compute_reference_tokens(family, images):
    model = AutoModel.from_pretrained(get_tiny_encoder(family))
    inputs = AutoImageProcessor.from_pretrained(get_tiny_encoder(family))(images, return_tensors="pt")
    return getattr(model, "vision_model", model)(**inputs).last_hidden_state


@pytest.mark.parametrize("family", ["vit", "dinov2", "swin", "clip"])
def test_image_features_match_transformers(tmp_path, family):
    images = [generate_image(seed) for seed in range(6)]
    tokens = compute_reference_tokens(family, images)
    expected = tokens.mean(1) if family == "swin" else tokens[:, 0]
    images[0].save(tmp_path / "image.png")
    values = [tmp_path / "image.png", [], images[1], images[2:]]
    features = create_encoder(ImageEncoder, family)(values)
    assert list(map(len, features)) == [1, 0, 1, 4]
    assert_features_close(np.concatenate(features), expected)
    summed_features = create_encoder(ImageEncoder, family, pooling="sum")(values)
    assert list(map(len, summed_features)) == [1, 0, 1, 1]
    assert_features_close(summed_features[3][0], expected[2:].sum(0))


@pytest.mark.parametrize("family", ["vit", "swin"])
def test_grid_adds_the_mean_patch_of_each_region(family):
    (tokens,) = compute_reference_tokens(family, [generate_image(0)])
    patches = tokens[1:] if family == "vit" else tokens
    quadrants = patches.unflatten(0, (2, round(len(patches) ** 0.5) // 2, 2, -1))
    encoder = create_encoder(ImageEncoder, family, grid=2)
    (features,) = encoder([[generate_image(0), generate_image(1)]])
    assert_features_close(features[0], tokens[0] if family == "vit" else tokens.mean(0))
    assert_features_close(features[1:5], quadrants.mean((1, 3)).flatten(0, 1))
    names = encoder.get_step_names(["a.png", "b.png"], len(features))
    assert len(names) == len(features) == 10
    assert names[3:6] == ["a.png, row 2, column 1", "a.png, row 2, column 2", "b.png"]


def test_video_features_are_those_of_its_frames(tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", create_gray_frames(30))
    audio = write_wav(tmp_path / "tone.wav", create_tone(1))
    audio_features, features = create_encoder(VideoEncoder, "vit", steps_per_second=2)([audio, clip])
    assert audio_features.shape == (0, 16)
    assert features.shape == (6, 16)
    assert_features_close(features, create_encoder(ImageEncoder, "vit")([list(read_frames(clip, 2))])[0])


@pytest.mark.parametrize("encoder_class", [ImageEncoder, VideoEncoder])
def test_invalid_value_error_names_its_row(tmp_path, encoder_class):
    clip = write_clip(tmp_path / "clip.mp4", create_gray_frames(3))
    valid_value = generate_image(0) if encoder_class is ImageEncoder else clip
    (tmp_path / "bad.dat").write_text("not media")
    encoder = create_encoder(encoder_class, "vit")
    for value, message in [(tmp_path / "bad.dat", "bad.dat"), ("gone.mp4", "no file gone.mp4"), (3, "int")]:
        with pytest.raises(RowError, match=f"Row 1: .*{message}"):
            encoder([valid_value, value, valid_value])


@pytest.mark.parametrize(
    ("encoder_class", "family", "settings", "message"),
    [
        (ImageEncoder, "whisper", {}, "cannot encode images"),
        (ImageEncoder, "vit", {"grid": 17}, "grid must be"),
        (ImageEncoder, "vit", {"grid": 2, "pooling": "sum"}, "grid needs"),
        (VideoEncoder, "swin", {"layers": [1]}, "Only the last layer"),
        (VideoEncoder, "swin", {"token": "cls"}, "no CLS token"),
    ],
)
def test_invalid_settings_are_rejected(encoder_class, family, settings, message):
    with pytest.raises(ValueError, match=message):
        create_encoder(encoder_class, family, **settings)

"""Predictions depend on neither the batch nor the device, and a GPU's work does not grow with the number of rows."""

import copy

import numpy as np
import pytest
import torch
from mock_gpu import DEVICE, use_mock_accelerator
from PIL import Image
from recordings import write_wav
from tiny import WORDS, create_tiny_model
from tiny_encoders import FAMILIES, get_tiny_encoder

from mmseq2set.features.extraction import encode_rows
from mmseq2set.features.runner import get_precision, predict_dataset


def create_model(family, **settings):
    modality = {"name": FAMILIES[family][0], "encoder": {"model": get_tiny_encoder(family)} | settings}
    return create_tiny_model(modalities=[modality], labels=12, sharpen=1, marginal_head=True, decision="threshold")


def generate_text_rows(count):
    rng = np.random.default_rng(0)
    return [{"text": " ".join(rng.choice(WORDS, rng.integers(1, 25)))} for _ in range(count)]


def predict_rows(model, rows, **options):
    return predict_dataset(model, encode_rows(model, rows), **options)


def test_wide_model_predicts_in_float32_on_a_cpu_at_every_batch_size():
    model = create_tiny_model("sigmoid", hidden_size=512, encoder_layers=1, decoder_layers=1)
    rows = [{"text": steps} for steps in np.random.default_rng(0).normal(size=(40, 3, 7))]
    assert get_precision(model) == "float32"
    expected = predict_rows(model, rows, batch_size=1).probabilities
    np.testing.assert_allclose(predict_rows(model, rows).probabilities, expected, atol=1e-4)


def test_rows_keep_their_order_and_empty_rows_get_the_prior():
    model = create_model("bert")
    rows = [{}, *generate_text_rows(5), {"text": " "}]
    row_indices = np.array([6, 3, 0, 3, 1])
    expected = model.generate_set(**model.processor(rows)).probabilities[row_indices]
    predictions = predict_rows(model, rows, row_indices=row_indices, batch_size=2)
    np.testing.assert_allclose(predictions.probabilities, expected, atol=1e-3)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("settings", [{}, {"tuned_layers": 1}, {"tuned_layers": "all"}], ids=str)
@pytest.mark.parametrize("family", ["bert", "modernbert", "whisper", "wav2vec2", "vit"])
def test_accelerator_gives_the_probabilities_of_the_cpu(family, settings, bfloat16, tmp_path):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8)) for _ in range(3)]
    values = {
        "text": ["we won", "the game today " * 15, None, "wow"],
        "audio": [write_wav(tmp_path / f"{n}.wav", rng.normal(0, 0.1, n)) for n in (8000, 23_990, 5000)] + [None],
        "image": [images[0], None, images[1:]],
    }
    kind = FAMILIES[family][0]
    model = create_model(family, **settings)
    for rows in ([{kind: value} for value in values[kind]], [{kind: values[kind][0]}, {}]):
        expected = predict_rows(model, rows).probabilities
        with use_mock_accelerator(bfloat16):
            device_model = copy.deepcopy(model).to(DEVICE)
            assert get_precision(device_model) == ("bfloat16" if bfloat16 else "float32")
            probabilities = predict_rows(device_model, rows).probabilities
            with torch.no_grad():
                inputs = device_model.processor(rows).to(DEVICE)
                direct_probabilities = device_model(**inputs).probabilities.cpu()
        np.testing.assert_allclose(probabilities, expected, atol=0.04 if bfloat16 else 1e-3)
        np.testing.assert_allclose(direct_probabilities, expected, atol=0.04 if bfloat16 else 1e-3)


@pytest.mark.parametrize("top_k", [0, 5])
def test_sixteen_times_the_texts_take_at_most_twice_the_calls_and_waits(top_k):
    with use_mock_accelerator() as gpu:
        model = create_model("bert").to(DEVICE)
        predict_rows(model, generate_text_rows(1), top_k=top_k)
        counts = []
        for row_count in (64, 1024):
            gpu.reset_counts()
            predict_rows(model, generate_text_rows(row_count), top_k=top_k)
            counts.append(np.array([len(gpu.operator_calls), len(gpu.waits)]))
    assert (counts[1] <= 2 * counts[0]).all()


def test_skipping_bad_media_drops_only_the_undecodable_image(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))
    image.save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:5000])
    model = create_model("vit")
    skipped = {}
    rows = [{"image": [tmp_path / "cut.png", image, tmp_path / "good.png"]}, {"image": tmp_path / "missing.png"}]
    assert encode_rows(model, rows, skipped=skipped).lengths.tolist() == [[2], [0]]
    assert "cut.png" in skipped[0]
    assert "missing.png" in skipped[1]

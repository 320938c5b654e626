"""The CPU kernels compute what transformers computes, in any batch."""

import numpy as np
import pytest
import torch
from tiny import WORDS
from tiny_encoders import get_tiny_encoder
from transformers import AutoModel

from mmseq2set.model import cpu_kernels
from mmseq2set.model.configuration_mms2s import EncoderConfig
from mmseq2set.model.padding import pad_arrays
from mmseq2set.model.text_encoder import TextEncoder

requires_int8 = pytest.mark.skipif(not cpu_kernels.supports_onednn(int8=True), reason="needs a CPU with AVX2")


def generate_texts(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, rng.integers(1, 25))) for _ in range(count)]


def create_encoder(family, **settings):
    return TextEncoder(TextEncoder.resolve_settings(EncoderConfig(get_tiny_encoder(family), **settings)), "cpu")


@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_cpu_linear_follows_updates_of_a_trained_weight(bias):
    layer = torch.nn.Linear(24, 10, bias)
    inputs = torch.randn(50, 4, 24).transpose(0, 1)
    cpu_kernels.enable_cpu_kernels(layer, is_frozen=False)
    for _ in range(2):
        torch.testing.assert_close(layer(inputs), torch.nn.functional.linear(inputs, layer.weight, layer.bias))
        layer.weight.normal_()


def test_missing_onednn_operators_fall_back_to_torch(monkeypatch):
    def raise_missing_operator(*args):
        raise AttributeError("no such operator")

    expected = create_encoder("bert")(["we won"])
    monkeypatch.setattr(cpu_kernels, "MIN_INT8_WIDTH", 1)
    monkeypatch.setattr(cpu_kernels, "_multiply_with_onednn", raise_missing_operator)
    monkeypatch.setattr(cpu_kernels.Int8Matrix, "multiply", raise_missing_operator)
    monkeypatch.setattr(cpu_kernels, "supports_onednn", cpu_kernels.supports_onednn.__wrapped__)
    encoder = create_encoder("bert", int8=True)
    assert encoder.precision == "float32"
    np.testing.assert_allclose(encoder(["we won"]), expected, atol=2e-3)


@pytest.mark.parametrize("family", ["bert", "roberta"])
@torch.no_grad()
def test_packed_frozen_layers_match_transformers(family):
    encoder = create_encoder(family, layers=[0, 2, 3])
    reference = AutoModel.from_pretrained(get_tiny_encoder(family))
    texts = generate_texts(40)
    assert encoder.uses_packed_kernel
    for text, features in zip(texts, encoder(texts), strict=True):
        states = reference(**encoder.tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        np.testing.assert_allclose(features, torch.cat([states[layer][0] for layer in (0, 2, 3)], 1), atol=3e-3)


@pytest.mark.parametrize("tuned_layers", [2, "all"])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_packed_tuned_layers_match_the_states_and_gradients_of_transformers(family, tuned_layers):
    encoder = create_encoder(family, tuned_layers=tuned_layers)
    tuned = encoder.create_tuned_model()
    input_ids, mask = map(torch.from_numpy, pad_arrays(encoder.preprocess_rows(generate_texts(9))))
    results = []
    for uses_kernel in (True, False):
        encoder._is_plain_bert = uses_kernel
        states, step_mask = encoder.encode(input_ids, mask, tuned)
        states = states[step_mask]
        results.append([states, *torch.autograd.grad(states.sin().mean(), list(tuned.parameters()))])
        states_with_dropout, _ = encoder.encode(input_ids, mask, tuned.train())
        assert not torch.allclose(states, states_with_dropout[step_mask], atol=1e-2)
        tuned.eval()
    torch.testing.assert_close(*results, atol=3e-3, rtol=1e-4)


@requires_int8
def test_extreme_weights_and_inputs_do_not_overflow_in_int8():
    weight = torch.tensor([[1.0] * 301, [-1.0] * 301])
    inputs = torch.tensor([[0.0] + [1.0] * 300, [2.0] * 301])
    output = cpu_kernels.Int8Matrix(weight, None).multiply(inputs)
    torch.testing.assert_close(output, inputs @ weight.T, rtol=0.01, atol=0)


@requires_int8
def test_int8_is_close_to_float32_independent_of_the_batch_and_cached_separately(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "MIN_INT8_WIDTH", 1)
    float_encoder = create_encoder("bert")
    int8_encoder = create_encoder("bert", int8=True)
    texts = generate_texts(40)
    features = np.concatenate(int8_encoder(texts))
    assert 0 < np.abs(features - np.concatenate(float_encoder(texts))).max() < 0.1
    np.testing.assert_allclose(features, np.concatenate([int8_encoder([text])[0] for text in texts]), atol=2e-3)
    assert int8_encoder.cache_identity != float_encoder.cache_identity

    monkeypatch.setenv("MMSEQ2SET_PRECISION", "float32")
    assert int8_encoder.cache_identity == float_encoder.cache_identity
    assert np.array_equal(*int8_encoder(["we won"]), *float_encoder(["we won"]))

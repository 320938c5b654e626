import shutil
import warnings

import numpy as np
import pytest
import torch
from tiny import WORDS, create_tiny_model, save_tiny_bert
from transformers import AutoModel, AutoTokenizer

from mmseq2set.model.configuration_mms2s import EncoderConfig
from mmseq2set.model.text_encoder import MAX_CHARACTERS, TextEncoder

TEXTS = ["we won the game today !", "wow", "so " * 20, "we lost"]


def create_encoder(directory, **settings):
    return TextEncoder(TextEncoder.resolve_settings(EncoderConfig(str(directory), **settings)), "cpu")


@pytest.mark.parametrize("pooling", ["none", "mean", "cls", "last"])
@torch.no_grad()
def test_features_match_transformers(text_encoder, pooling):
    features = create_encoder(text_encoder, layers=[1, 2], pooling=pooling)(TEXTS)
    model = AutoModel.from_pretrained(text_encoder)
    tokenizer = AutoTokenizer.from_pretrained(text_encoder)
    for text, steps in zip(TEXTS, features, strict=True):
        hidden_states = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        states = torch.cat(hidden_states[1:3], -1)[0]
        expected = {"none": states, "mean": states.mean(0, keepdim=True), "cls": states[:1], "last": states[-1:]}
        np.testing.assert_allclose(steps, expected[pooling], atol=3e-3)


@pytest.mark.parametrize("word_count", [30, 31, 60, 61, 500])
def test_windows_hold_every_token_of_a_long_text(text_encoder, word_count):
    encoder = create_encoder(text_encoder)
    words = np.random.default_rng(0).choice(WORDS, word_count).tolist()
    text = " ".join(words)
    encoder.tokenizer(text, truncation=True, max_length=8)  # leaves truncation enabled in the backend
    windows = [encoder.tokenizer.convert_ids_to_tokens(window.tolist()) for _, window in encoder.preprocess([text])]
    assert windows == [["[CLS]", *words[start : start + 30], "[SEP]"] for start in range(0, word_count, 30)]

    (steps,) = encoder([text])
    assert [name for name in encoder.get_step_names(text, len(steps)) if name] == words
    names, word_indices = encoder.group_tokens_by_word(text)
    assert len(word_indices) == len(steps)
    assert [names[index] for index in word_indices if names[index]] == words


def test_characters_outside_the_vocabulary_are_found():
    encoder = TextEncoder(TextEncoder.resolve_settings(EncoderConfig()), "cpu")
    texts = ["plain", "caf\u00e9 \U0001f621 \U0001f621\U0001f60d"]
    assert encoder.find_unknown_characters(texts) == ["", "\U0001f621\U0001f60d"]


def test_decomposed_text_is_normalized(text_encoder):
    assert create_encoder(text_encoder).normalize_text(" cafe\u0301 ") == "caf\u00e9"


def test_text_over_the_limit_is_rejected(text_encoder):
    with pytest.raises(ValueError, match=r"Row 1: the text has 100,001 characters"):
        create_encoder(text_encoder)(["wow", "x" * (MAX_CHARACTERS + 1)])


def test_prefix_precedes_the_text_and_defaults_for_e5(text_encoder, tmp_path):
    np.testing.assert_array_equal(
        create_encoder(text_encoder, prefix="so ")(["wow"]), create_encoder(text_encoder)(["so wow"])
    )
    assert create_encoder(shutil.copytree(text_encoder, tmp_path / "e5-small-v2")).settings.prefix == "query: "
    assert create_encoder(text_encoder).settings.prefix == ""


def test_sentence_encoder_defaults_to_its_training_length(text_encoder, tmp_path):
    directory = shutil.copytree(text_encoder, tmp_path / "sentences")
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    assert create_encoder(directory).segment_length == 12


def test_directory_modified_since_training_is_rejected(tmp_path):
    settings = create_encoder(save_tiny_bert(tmp_path)).settings
    save_tiny_bert(tmp_path, seed=1)
    with pytest.raises(ValueError, match="has changed since training"):
        TextEncoder(settings)(["wow"])


@pytest.mark.parametrize("tuned_layers", ["all", 2])
def test_gradient_checkpointing_recomputes_the_tuned_layers(text_encoder, tuned_layers):
    encoder = {"model": text_encoder, "tuned_layers": tuned_layers}
    model = create_tiny_model(modalities=[{"name": "text", "encoder": encoder}]).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    inputs = model.processor([{"text": "we won", "labels": ["l0"]}, {"text": "wow", "labels": ["l1"]}])
    parameters = list(model.get_tuned_model("text").parameters())
    expected = torch.autograd.grad(model(**inputs).loss, parameters)

    calls = []
    layer = list(model.get_tuned_model("text").encoder.layer)[-1]
    layer.intermediate.register_forward_hook(lambda *_: calls.append(1))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.testing.assert_close(torch.autograd.grad(model(**inputs).loss, parameters), expected, atol=1e-4, rtol=1e-3)
    assert len(calls) == 2


def test_gradient_checkpointing_has_no_effect_on_a_frozen_encoder(text_encoder):
    model = create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder}}])
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable()
        assert not model.is_gradient_checkpointing


def test_attn_implementation_reaches_the_tuned_encoder(text_encoder, tmp_path):
    model = create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder, "tuned_layers": 2}}])
    model.save_pretrained(tmp_path)
    eager_model = AutoModel.from_pretrained(tmp_path, attn_implementation="eager")
    assert model.get_tuned_model("text").config._attn_implementation == "sdpa"
    assert eager_model.get_tuned_model("text").config._attn_implementation == "eager"
    inputs = model.processor(text=["we won", "wow"])
    torch.testing.assert_close(eager_model(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="attn_implementation"):
        AutoModel.from_pretrained(tmp_path, attn_implementation="fastest")


def test_unknown_emoji_is_read_as_its_name(text_encoder):
    encoder = create_encoder(text_encoder, name_emoji=True)
    assert encoder.normalize_text("we won\N{GAME DIE}") == "we won game die"
    assert create_encoder(text_encoder).normalize_text("we won\N{GAME DIE}") == "we won\N{GAME DIE}"

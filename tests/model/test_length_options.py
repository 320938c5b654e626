import numpy as np
import pytest
import torch
from tiny import create_tiny_model
from transformers import AutoTokenizer

TEXTS = ["we won", "we lost the game today so very wow !"]


@pytest.fixture(scope="module")
def model(text_encoder):
    return create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder, "max_length": 16}}])


@pytest.mark.parametrize(
    "arguments",
    [
        {"padding": True, "truncation": True},
        {"padding": "longest", "truncation": "longest_first", "max_length": 6},
        {"padding": "max_length", "max_length": 14},
        {"padding": "max_length", "truncation": True, "max_length": 5},
        {"padding": True, "pad_to_multiple_of": 8},
        {"padding": False, "max_length": 4},
    ],
)
def test_tokens_match_tokenizer(model, text_encoder, arguments):
    expected = AutoTokenizer.from_pretrained(text_encoder)(TEXTS, return_tensors="np", **arguments)
    batch = model.processor(TEXTS, return_tensors="np", **arguments)
    np.testing.assert_array_equal(batch["text_input_ids"], expected["input_ids"])
    np.testing.assert_array_equal(batch["text_mask"], expected["attention_mask"])


def test_padding_changes_no_logit_and_truncation_keeps_one_window(model):
    texts = [*TEXTS, "we won " * 20]
    expected = model(**model.processor(text=texts)).logits
    torch.testing.assert_close(model(**model.processor(texts, padding="max_length", max_length=70)).logits, expected)
    for max_length in (None, 17):
        batch = model.processor(text=texts[-1], truncation=True, max_length=max_length)
        torch.testing.assert_close(dict(batch), dict(model.processor(text="we won " * 7)))


def test_lengths_apply_to_features_in_a_model_without_text():
    processor = create_tiny_model().processor
    batch = processor(audio=[np.ones((9, 5)), np.ones((2, 5))], padding="max_length", truncation=True, max_length=4)
    assert batch["audio"].shape == (2, 4, 5)
    assert batch["audio_mask"].sum(1).tolist() == [4, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"padding": False}, "differ in length"),
        ({"padding": "left"}, "Unknown padding"),
        ({"max_length": 2}, "special"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.processor(text=TEXTS, **arguments)

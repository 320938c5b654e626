import numpy as np
import pytest
import torch
from tiny import create_tiny_batch, create_tiny_model
from transformers import AutoModel

from mmseq2set import MMS2SConfig, MMS2SProcessor


@pytest.fixture(scope="module")
def processor(text_encoder):
    modalities = [{"name": name, "encoder": {"model": text_encoder}} for name in ("text", "context")]
    return MMS2SProcessor.from_config(MMS2SConfig(modalities=[*modalities, {"name": "face", "size": 2}]))


def test_absent_values_context_and_arrays_are_padded(processor):
    batch = processor(
        text=["wow", " ", None], context=[[], ["wow", "we lost"], None], face=[[1, 2], None, np.ones((3, 2))]
    )
    assert batch["text_mask"].sum(-1).tolist() == [3, 0, 0]
    assert batch["context_mask"].sum(-1).tolist() == [[0, 0], [3, 4], [0, 0]]
    assert batch["face_mask"].sum(-1).tolist() == [1, 0, 3]
    assert batch["context_input_ids"][1, 0, :3].equal(batch["text_input_ids"][0])
    with_blanks = processor(context=[["wow", None, " "], [None, "wow"]])["context_input_ids"]
    assert with_blanks.equal(batch["text_input_ids"][:1].expand(2, 1, 3))


def test_text_without_tokens_is_absent(processor):
    assert processor(text=["\u200b", "wow"])["text_mask"].any(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "No modality was given"),
        ({"txt": ["wow"]}, "Unknown modality 'txt'"),
        ({"face": ["wow"]}, r"takes face as arrays of shape \[steps, 2\]"),
        ({"face": [None, np.ones((4, 3))]}, r"Row 1: face has the shape \[4, 3\]"),
        ({"face": [[1, 2], [1, np.inf]]}, "Row 1: face holds NaN or infinity"),
        ({"face": [None], "text": ["we", "won"]}, "same number of rows"),
        ({"text": [None, "wow", 3]}, "Row 2: a text must be a string"),
    ],
)
def test_invalid_input_is_rejected(processor, inputs, message):
    with pytest.raises(ValueError, match=message):
        processor(**inputs)


@pytest.mark.parametrize(
    "cells",
    [[["l0", "l2"], []], [[0, 2], []], [[1, 0, 1], [0, 0, 0]], [torch.tensor([1.0, 0, 1]), torch.zeros(3)]],
    ids=["names", "ids", "integers", "floats"],
)
def test_collator_reads_every_form_of_labels(cells):
    rows = [{"id": "a", "video": [1, 2, 3], "labels": labels} for labels in cells]
    assert create_tiny_model(labels=3).processor(rows)["labels"].tolist() == [[1, 0, 1], [0, 0, 0]]


def test_collator_reads_a_modality_from_the_column_that_it_was_trained_from():
    modalities = [{"name": "video", "size": 2, "columns": ["face"]}, {"name": "audio", "size": 1}]
    collate = create_tiny_model(modalities=modalities).processor
    assert collate([{"face": [1, 2], "audio": [3]}])["video"].tolist() == [[[1, 2]]]


def test_collator_reads_unrated_labels_and_rejects_ambiguous_ones():
    collate = create_tiny_model(labels=2).processor
    row = {"video": [1, 2, 3], "labels": [0, 1]}
    assert collate([row | {"labels": [0], "unrated": [1], "shares": [0.75, 0]}])["labels"].tolist() == [[0.75, -100]]
    with pytest.raises(ValueError, match="may be label ids or a 0/1 vector"):
        collate([row])


def test_collator_applies_row_masks_and_accepts_unsorted_label_ids():
    model = create_tiny_model()
    batch = create_tiny_batch()
    rows = [{name: tensor[index].tolist() for name, tensor in batch.items()} | {"labels": [1, 0]} for index in range(6)]
    collated = model.processor(rows)
    assert collated.pop("labels").tolist() == [[1, 1, 0, 0]] * 6
    torch.testing.assert_close(model(**collated).logits, model(**batch).logits)
    with pytest.raises(ValueError, match="has 30 steps, but text_mask has 2"):
        model.processor([rows[0] | {"text_mask": [1, 0]}])


def test_unresolved_encoder_is_resolved_by_both_processor_and_model(text_encoder):
    config = MMS2SConfig(modalities=[{"name": "text", "size": 48, "encoder": {"model": text_encoder}}])
    inputs = MMS2SProcessor.from_config(config)(text=["we won"])
    assert AutoModel.from_config(config)(**inputs).logits.shape == (1, 2)

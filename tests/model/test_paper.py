"""The `paper` preset against a literal reference implementation."""

import math

import pytest
import torch
from literal_paper import ReferenceModel
from tiny import create_tiny_batch, create_tiny_model

FULL_SIZE = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}


@pytest.mark.parametrize(
    ("row_count", "fields"),
    [
        (7, {}),
        (7, {"fusion": "concatenation"}),
        (7, {"modalities": [{"name": "audio", "size": 5}]}),
        (2, FULL_SIZE | {"encoder_layers": 3, "decoder_layers": 3}),
    ],
    ids=["small", "without_modality_attention", "one_modality", "full_size"],
)
def test_paper_preset_matches_reference_implementation(row_count, fields):
    model = create_tiny_model("sequence", 6, "paper", sharpen=1.5, **fields)
    names = model.config.modality_names
    batch = {
        key: value
        for key, value in create_tiny_batch(row_count, absent=0).items()
        if key.removesuffix("_mask") in names
    }
    with torch.no_grad():
        model.head.out.bias[-1] -= 1.5  # predictions then have several labels, whose order matters
    labels = torch.rand(row_count, 6).argsort(1) < torch.tensor([3, 1, 0, 2, 4, 5, 6])[:row_count, None]
    loss = model(**batch, labels=labels).loss
    output = model.generate_set(**batch)

    expected_loss = 0
    for row_index in range(row_count):
        row = {name: batch[name][row_index][batch[f"{name}_mask"][row_index]] for name in names}
        reference = ReferenceModel(model, row)
        expected_loss -= math.log(reference.compute_set_probability(labels[row_index].nonzero().flatten().tolist()))
        sets, probabilities = zip(*sorted(reference.predict_sets().items(), key=lambda item: -item[1]), strict=True)
        assert output.top_sets[row_index] == [[f"l{label_id}" for label_id in sorted(ids)] for ids in sets]
        assert output.top_set_probabilities[row_index] == pytest.approx(probabilities, abs=1e-5)
        assert output.labels[row_index] == output.top_sets[row_index][0]
    assert loss.item() == pytest.approx(expected_loss / row_count, abs=1e-4)
    assert any(len(label_names) > 1 for sets in output.top_sets for label_names in sets)

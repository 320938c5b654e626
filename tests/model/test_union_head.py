import copy

import pytest
import torch
from tiny import SIZES, create_tiny_batch, create_tiny_model, enumerate_probabilities, enumerate_sets
from torch import nn

from mmseq2set import MMS2SModel
from mmseq2set.model.cpu_kernels import allows_int8, enable_cpu_kernels


@pytest.fixture(scope="module", name="model")
def create_union_model():
    model = create_tiny_model("union")
    model.config.id2label = {0: "anger", 1: "joy", 2: "Neutral", 3: "fear"}
    return model


@torch.no_grad()
def test_probabilities_are_noisy_or_of_single_modalities(model):
    batch = create_tiny_batch(rows=12)
    probabilities = model(**batch).probabilities
    for row_index, row_probabilities in enumerate(probabilities):
        rows = [{key: batch[key][row_index, None] for key in (name, f"{name}_mask")} for name in SIZES]
        singles = [
            model(**row).probabilities[0] for row, name in zip(rows, SIZES, strict=True) if row[f"{name}_mask"].any()
        ]
        expected = model.head.prior_logits.sigmoid()
        if singles:
            expected = 1 - (1 - torch.stack(singles)).prod(0)
            expected[2] = torch.stack(singles).prod(0)[2]
        torch.testing.assert_close(row_probabilities, expected)


def test_top_sets_equal_enumeration(model):
    batch = create_tiny_batch(absent=0.1)
    expected_probabilities, set_indices = enumerate_probabilities(model, batch).topk(3)
    output = model.generate_set(top_k=3, **batch)
    torch.testing.assert_close(torch.tensor(output.top_set_probabilities), expected_probabilities)
    assert output.top_sets == [model.get_label_names(enumerate_sets(4)[indices]) for indices in set_indices]


def test_absent_modalities_leave_gradients_finite(model):
    model = copy.deepcopy(model).train()
    model(**create_tiny_batch(absent=0.6), labels=torch.eye(6, 4)).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_saved_model_gives_same_logits(model, tmp_path):
    model.save_pretrained(tmp_path)
    batch = create_tiny_batch()
    torch.testing.assert_close(MMS2SModel.from_pretrained(tmp_path)(**batch).logits, model(**batch).logits)


@pytest.mark.skipif(not allows_int8(), reason="The CPU has no int8 kernels.")
@pytest.mark.parametrize("update", ["fused_step", "load_state_dict"])
def test_trained_int8_layer_follows_weight_updates(update):
    torch.manual_seed(0)
    layer = nn.Linear(256, 8)
    enable_cpu_kernels(layer, int8=True, is_frozen=False)
    inputs = torch.randn(4, 256)
    with torch.no_grad():
        layer(inputs)
    if update == "fused_step":
        layer(inputs).sum().backward()
        torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()
    else:
        layer.load_state_dict(nn.Linear(256, 8).state_dict())
    with torch.no_grad():
        output = copy.deepcopy(layer)(inputs)
        assert torch.equal(layer(inputs), output)
        errors = output - nn.functional.linear(inputs, layer.weight, layer.bias)
    assert 0 < errors.abs().max() < 0.1

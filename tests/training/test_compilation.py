"""The padding around a compiled encoder. The compiler itself is replaced, since it needs a GPU to gain anything."""

import pytest
import torch
from tiny import create_tiny_model

from mmseq2set.training.compilation import compile_text_model


@pytest.mark.parametrize("tuned_layers", ["all", 2])
@pytest.mark.parametrize("direction", [None, "past"])
def test_padded_pass_has_the_same_gradients(text_encoder, tuned_layers, direction, monkeypatch):
    shapes = set()

    def record_shapes(function, **options):
        def run_function(attention_mask, **inputs):
            shapes.update(values.shape[:2] for values in inputs.values())
            return function(attention_mask=attention_mask, **inputs)

        return run_function

    monkeypatch.setattr(torch, "compile", record_shapes)
    encoder = {"model": text_encoder, "tuned_layers": tuned_layers, "context_window": direction}
    modalities = [{"name": name, "encoder": encoder} for name in ("text", "context")]
    model = create_tiny_model(modalities=modalities, attn_implementation="eager")
    rows = [{"text": text, "context": ["so very"], "labels": ["l1"]} for text in ("we won", "wow", "we lost the game")]
    tuned = model.get_tuned_model("text")
    expected = torch.autograd.grad(model(**model.processor(rows)).loss, list(tuned.parameters()))
    compile_text_model(tuned, 32, use_cuda_graphs=False)
    gradients = torch.autograd.grad(model(**model.processor(rows)).loss, list(tuned.parameters()))
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)
    assert shapes == {(4, 32)}

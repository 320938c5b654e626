"""The packed CPU path, against the padded path and against attention computed one row at a time."""

import numpy as np
import pytest
import torch
from tiny import create_tiny_batch, create_tiny_model
from torch import nn

from mmseq2set.model import layers
from mmseq2set.model.configuration_mms2s import DECODERS
from mmseq2set.model.head import EncoderOutput
from mmseq2set.model.layers import AttentionLayout, SequenceLayout


def create_layout(lengths):
    return SequenceLayout(torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]))


@pytest.mark.parametrize("seed", range(10))
def test_each_query_attends_to_the_keys_of_its_row(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(layers, "BUCKET_OVERHEAD", 10 ** rng.uniform(0, 4))
    query_lengths, key_lengths = rng.geometric(0.15, (2, 12)) - 1
    queries = torch.randn(query_lengths.sum(), 4)
    key_values = torch.randn(key_lengths.sum(), 8)

    layout = AttentionLayout(create_layout(query_lengths), create_layout(key_lengths))
    outputs = layout.compute_attention(queries, key_values, head_count=1).split(query_lengths.tolist())

    rows = zip(outputs, queries.split(query_lengths.tolist()), key_values.split(key_lengths.tolist()), strict=True)
    for output, row_queries, row_key_values in rows:
        assert output.isfinite().all()
        if len(row_key_values):
            keys, values = row_key_values.chunk(2, 1)
            torch.testing.assert_close(output, (row_queries @ keys.T / 2).softmax(1) @ values)


def test_one_long_row_does_not_pad_the_other_rows():
    lengths = np.array([3] * 40 + [2000] + [5] * 40)
    layout = create_layout(lengths)
    assert len(AttentionLayout(layout, layout).buckets.key_indices) < 1.1 * lengths.sum()


@pytest.mark.parametrize("decoder", DECODERS)
def test_bucket_count_does_not_change_loss_or_gradients(decoder, monkeypatch):
    model = create_tiny_model(decoder, 5, sharpen=1, dropout=0.0, input_dropout=0.0).train()
    batch = create_tiny_batch(9)
    labels = torch.rand(9, 5).argsort(1) < torch.arange(9)[:, None] % 6
    results = []
    for overhead in (10**12, 0):
        monkeypatch.setattr(layers, "BUCKET_OVERHEAD", overhead)
        loss = model(**batch, labels=labels).loss
        results.append([loss, *torch.autograd.grad(loss, [*model.parameters()])])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


class MarginalsModule(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.fusion = model.fusion
        self.head = model.head

    def forward(self, inputs):
        modality_mask = torch.stack([mask.any(1) for _, mask in inputs.values()], 1)
        return self.head.compute_marginals(EncoderOutput(self.fusion(inputs), modality_mask))


@pytest.mark.parametrize("decoder", DECODERS)
def test_exported_graph_matches_packed_path_on_other_shapes(decoder):
    def create_inputs(row_count, position_count):
        mask = torch.arange(position_count) < torch.arange(row_count)[:, None]
        return {"text": (torch.randn(row_count, position_count, 16) * mask[..., None], mask)}

    modalities = [{"name": "text", "size": 7}]
    model = create_tiny_model(decoder, marginal_head=True, modalities=modalities, encoder_layers=1, decoder_layers=1)
    module = MarginalsModule(model)
    dimensions = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    graph = torch.export.export(module, (create_inputs(3, 5),), dynamic_shapes=({"text": (dimensions, dimensions)},))
    inputs = create_inputs(6, 4)
    torch.testing.assert_close(graph.module()(inputs), module(inputs))

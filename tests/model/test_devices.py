"""The model on an accelerator: a mock everywhere, and CUDA where it is available."""

import copy
from contextlib import nullcontext

import pytest
import torch
from mock_gpu import MockGpu, OnDevice
from tiny import SIZES, create_tiny_batch, create_tiny_model
from torch.nn import functional as F

from mmseq2set.model.configuration_mms2s import DECODERS
from mmseq2set.model.decision_rules import DECISIONS
from mmseq2set.model.head import EncoderOutput
from mmseq2set.model.labels import Targets, get_label_space

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
pytestmark = pytest.mark.parametrize("decoder", DECODERS)

GROUPS = {"mood": ["l0", "l1"]}
FIELDS = {"label_groups": GROUPS, "dropout": 0.0, "input_dropout": 0.0}
WIDE_SEARCH = {"search_width": 512, "search_floor": 0.0, "exact_labels": 6}


class CountingGpu(MockGpu):
    """Also counts the operator calls."""

    call_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.call_count += 1
        return super().__torch_dispatch__(func, types, args, kwargs)


def create_labels(label_count, set_sizes):
    labels = torch.arange(label_count) <= torch.tensor(set_sizes)[:, None]
    labels[:, 1] = False
    return labels


def run_fusion(model, row_count):
    """Return an `EncoderOutput` for random states of many lengths, without the backbones."""
    batch = create_tiny_batch(row_count, longest=8)
    masks = {name: batch[f"{name}_mask"].to(model.device) for name in SIZES}
    states = {name: (torch.randn(row_count, 8, 16).to(model.device), mask) for name, mask in masks.items()}
    return EncoderOutput(model.fusion(states), torch.stack([mask.any(1) for mask in masks.values()], 1))


def compute_all_outputs(model, batch, labels):
    torch.manual_seed(0)
    loss = model.train()(**batch, labels=labels).loss
    outputs = [loss, *torch.autograd.grad(loss, [*model.parameters()])]
    with torch.no_grad():
        outputs.append(model.eval().set_log_prob(labels, **batch))
    outputs += [model.generate_set(decision, **batch).multi_hot for decision in ("threshold", "expected_f1")]
    output = model.generate_set(**batch)
    by_modality, by_position = model.head.compute_attention_weights(model.encode(**batch), output.multi_hot[:, None])
    # Inputs on an accelerator may keep more padding.
    outputs += [
        output.probabilities,
        output.multi_hot,
        output.no_input,
        by_modality,
        *(weights[..., :1] for weights in by_position),
    ]
    return [tensor.cpu() for tensor in outputs]


@pytest.mark.parametrize("label_count", [4, 8])
@pytest.mark.parametrize("device", ["mock", pytest.param("cuda", marks=needs_cuda)])
def test_accelerator_matches_cpu(decoder, device, label_count):
    model = create_tiny_model(decoder, label_count, sharpen=1, **FIELDS, **WIDE_SEARCH)
    batch = create_tiny_batch(4, absent=0.5)
    labels = create_labels(label_count, [1, 2, 3, 7])
    expected = compute_all_outputs(model, batch, labels)
    with MockGpu() if device == "mock" else nullcontext() as gpu:
        model = gpu.move(copy.deepcopy(model)) if gpu else model.cuda()
        batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
        outputs = compute_all_outputs(model, batch, labels.to(model.device))
    torch.testing.assert_close(outputs, expected, atol=1e-3, rtol=1e-3)


def test_accelerator_as_default_device(decoder):
    model = create_tiny_model(decoder, 7, **FIELDS)
    batch = create_tiny_batch(3)
    labels = create_labels(7, [1, 3, 6])
    with MockGpu() as gpu:
        gpu.move(model)
        batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
        labels = labels.to(model.device)
        with model.device:
            assert model.train()(**batch, labels=labels).loss.isfinite()
            assert model.eval().set_log_prob(labels, **batch).isfinite().all()
            assert len(model.generate_set(**batch).labels) == 3


def test_training_step_does_not_synchronize(decoder):
    model = create_tiny_model(decoder, 12, label_groups=GROUPS, marginal_head=True).train()
    labels = create_labels(12, [1, 2, 4, 10]).float()
    labels[0, 5] = -100
    labels[1, 6] = 0.5
    targets = Targets.from_labels(labels, get_label_space(model.config))
    with MockGpu() as gpu:
        encoder_output = run_fusion(gpu.move(model), 4)
        model.head.compute_objective(encoder_output, targets).mean().backward()
        model.head.compute_outputs(encoder_output, search=False)
    assert gpu.waits == []


@pytest.mark.parametrize("decision", ["threshold", "expected_f1"])
@torch.no_grad()
def test_call_and_wait_counts_do_not_grow_with_batch_size(decoder, decision):
    model = create_tiny_model(decoder, 8, marginal_head=True, search_width=16, encoder_layers=1, decoder_layers=1)
    counts = []
    for row_count in (64, 1024):
        with CountingGpu() as gpu:
            device_model = gpu.move(copy.deepcopy(model))
            gpu.call_count = 0
            device_model.head.predict_sets(run_fusion(device_model, row_count), DECISIONS[decision], top_k=5)
        counts.append(torch.tensor([gpu.call_count, len(gpu.waits)]))
    assert (counts[1] <= 2 * counts[0]).all()


def test_cudnn_attention_is_disabled(decoder, monkeypatch):
    cudnn_flags = []
    attention = F.scaled_dot_product_attention

    def record_flag(*args, **kwargs):
        cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record_flag)
    model = create_tiny_model(decoder)
    batch = create_tiny_batch()
    with MockGpu() as gpu:
        gpu.move(model).generate_set(**batch)
    assert cudnn_flags and not any(cudnn_flags)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_no_float64_reaches_the_accelerator(decoder):
    class MockMps(MockGpu):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            assert not isinstance(result, OnDevice) or result.dtype != torch.float64
            return result

    batch = {
        name: values.double() if values.is_floating_point() else values for name, values in create_tiny_batch(4).items()
    }
    with MockMps() as gpu:
        model = gpu.move(create_tiny_model(decoder, 5, step_dropout=0.2).train())
        assert model(**batch, labels=create_labels(5, [1, 2, 2, 3])).loss.isfinite()
        assert len(model.generate_set("threshold", **batch).labels) == 4

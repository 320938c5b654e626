"""Ignored labels and soft labels in the loss of every decoder, against enumeration."""

import pytest
import torch
from tiny import create_tiny_batch, create_tiny_model, enumerate_probabilities, enumerate_sets

from mmseq2set.model.configuration_mms2s import DECODERS
from mmseq2set.model.labels import LabelSpace

each_decoder = pytest.mark.parametrize("decoder", DECODERS)

EXACT_FIELDS = {"beam_size": 200, "dropout": 0.0, "input_dropout": 0.0}
GROUPS = {"mood": ["l0", "l1"]}
LABELS = torch.tensor(
    [[1, -100, 0, 1], [-100, -100, 0, 0], [-100] * 4, [0, 1, -100, -100], [1, 0, 1, 0], [-100, 1, 1, 1]]
)


def create_constant_model(decoder, **fields):
    """Return a model whose logits do not depend on the labels that were already emitted."""
    model = create_tiny_model(decoder, **EXACT_FIELDS, **fields)
    with torch.no_grad():
        model.head.out.weight.zero_()
        model.head.out.bias.normal_()
    return model


def test_select_best_in_groups_keeps_labels_outside_groups():
    label_space = LabelSpace.from_groups(5, [[0, 2], [3, 4]])
    sets = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 0, 1, 0]]).bool()
    scores = torch.tensor([[0.1, 0.0, 0.2, 0.4, 0.3], [0.2, 0.9, 0.1, 0.3, 0.4]])
    assert label_space.select_best_in_groups(sets, scores).int().tolist() == [[0, 1, 1, 1, 0], [1, 0, 0, 0, 1]]


@each_decoder
def test_ignored_labels_are_marginalized_if_they_affect_no_other_label(decoder):
    model = create_constant_model(decoder)
    batch = create_tiny_batch(absent=0)
    is_compatible = ((enumerate_sets(4) == LABELS[:, None]) | (LABELS[:, None] == -100)).all(-1)
    expected = (enumerate_probabilities(model, batch) * is_compatible).sum(1).log()
    torch.testing.assert_close(model.set_log_prob(LABELS, **batch), expected)
    torch.testing.assert_close(model(**batch, labels=LABELS).loss, -expected.mean())


@each_decoder
def test_ignored_group_is_marginalized(decoder):
    model = create_constant_model(decoder, label_groups=GROUPS)
    batch = create_tiny_batch(2, absent=0)
    outcomes = torch.tensor([[-100, -100, first, second] for first in (0, 1) for second in (0, 1)])
    total = sum(model.set_log_prob(outcome.expand(2, -1), **batch).exp() for outcome in outcomes)
    torch.testing.assert_close(total, torch.ones(2))
    # A group whose label must be its ignored label is treated as an ignored group.
    partly_ignored = torch.tensor([[0, -100, 1, 0]] * 2)
    expected = model.set_log_prob(outcomes[[2, 2]], **batch)
    torch.testing.assert_close(model.set_log_prob(partly_ignored, **batch), expected)


@each_decoder
@pytest.mark.parametrize("marginal_head", [False, True])
def test_ignored_label_gets_no_gradient(decoder, marginal_head):
    model = create_tiny_model(decoder, marginal_head=marginal_head).train()
    model(**create_tiny_batch(absent=0), labels=torch.tensor([[1, -100, 0, 1]] * 6)).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    for layer in (model.head.out, getattr(model.head, "marginal", model.head.out)):
        assert layer.weight.grad[:4].any(1).tolist() == [True, False, True, True]


@each_decoder
def test_soft_label_loss_is_the_expected_loss_of_sampled_sets(decoder):
    model = create_tiny_model(decoder, sharpen=1, label_groups=GROUPS, encoder_layers=0, **EXACT_FIELDS).train()
    soft_labels = torch.tensor([0.75, 0.25, 0.4, 1])
    features = torch.randn(1, 1, 7)
    sets = enumerate_sets(4)
    probabilities = torch.where(sets, soft_labels, 1 - soft_labels)[:, [0, 2, 3]].prod(1) * (sets[:, 0] != sets[:, 1])
    log_probs = model.set_log_prob(sets, text=features.expand(16, -1, -1))
    expected = -(log_probs.where(probabilities > 0, 0) * probabilities).sum()
    loss = model(text=features.expand(2000, -1, -1), labels=soft_labels.expand(2000, -1)).loss
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)


@each_decoder
@torch.no_grad()
def test_log_prob_of_soft_labels_does_not_depend_on_row_order(decoder):
    model = create_tiny_model(decoder)
    features = torch.randn(8, 2, 7)
    soft_labels = torch.rand(8, 4)
    reversed_log_probs = model.set_log_prob(soft_labels.flip(0), text=features.flip(0))
    torch.testing.assert_close(reversed_log_probs.flip(0), model.set_log_prob(soft_labels, text=features))

"""One test suite for every built-in head and variant."""

import itertools
import math

import pytest
import torch
from tiny import SIZES, create_tiny_batch, create_tiny_model, enumerate_probabilities, enumerate_sets

from mmseq2set.model.configuration_mms2s import BUILT_IN_HEADS
from mmseq2set.model.decision_rules import DECISIONS

GROUPS = {"mood": ["l1", "l3"]}
EXHAUSTIVE_SEARCH = {"beam_size": 2000, "search_width": 2000, "search_floor": 0.0}
VARIANTS = {"plain": {}, "groups": {"label_groups": GROUPS}, "concatenation": {"fusion": "concatenation"}}

pytestmark = pytest.mark.parametrize("decoder", BUILT_IN_HEADS)


@pytest.fixture(params=VARIANTS)
def variant(request, decoder):
    if decoder in ("probe", "union") and request.param == "concatenation":
        pytest.skip("this head takes no fusion")
    return request.param


def create_labels(row_count, label_count=4):
    """Return random labels that are valid under `GROUPS`."""
    labels = torch.rand(row_count, label_count, generator=torch.Generator().manual_seed(0)) < 0.5
    labels[:, 3] = ~labels[:, 1]
    return labels


def create_batch_with_empty_row():
    batch = create_tiny_batch()
    for name in SIZES:
        batch[f"{name}_mask"][2] = False
    return batch


def get_label_names(sets):
    return [[f"l{label_id}" for label_id in row.nonzero().flatten().tolist()] for row in sets]


def assert_finite_gradients(model):
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_exhaustive_search_matches_enumeration(decoder, variant):
    model = create_tiny_model(decoder, **EXHAUSTIVE_SEARCH, **VARIANTS[variant])
    batch = create_batch_with_empty_row()
    expected = enumerate_probabilities(model, batch)
    sets = enumerate_sets(4)
    torch.testing.assert_close(expected.sum(1), torch.ones(6))
    if variant == "groups":
        assert (expected[:, sets[:, 1] == sets[:, 3]] == 0).all()

    output = model.generate_set(**batch, top_k=3)
    torch.testing.assert_close(output.probabilities, expected @ sets.float())
    torch.testing.assert_close(output.coverage, torch.ones(6))
    torch.testing.assert_close(torch.tensor(output.top_set_probabilities), expected.topk(3).values)
    assert output.multi_hot.equal(sets[expected.argmax(1)])
    assert output.top_sets == [get_label_names(sets[indices]) for indices in expected.topk(3).indices]
    assert output.no_input.nonzero().flatten().tolist() == [2]


def test_narrow_search_reports_its_coverage(decoder):
    output = create_tiny_model(decoder, beam_size=2, search_width=2, sharpen=1).generate_set(**create_tiny_batch())
    assert ((output.coverage > 0) & (output.coverage < 0.99)).all()
    assert ((output.probabilities >= 0) & (output.probabilities <= 1)).all()


@pytest.mark.parametrize(("label_count", "marginal_head"), [(4, False), (11, False), (11, True)])
@torch.no_grad()
def test_row_does_not_depend_on_batch_or_masked_values(decoder, label_count, marginal_head):
    decision = "threshold" if marginal_head else "most_probable"
    model = create_tiny_model(decoder, label_count, search_width=16, marginal_head=marginal_head, decision=decision)
    batch = create_batch_with_empty_row()
    labels = create_labels(6, label_count)
    expected = model.generate_set(**batch)
    expected_log_probs = model.set_log_prob(labels=labels, **batch)
    for row_index in range(6):
        inputs = {}
        for name in SIZES:
            features = batch[name][row_index][batch[f"{name}_mask"][row_index]]
            if len(features) or name == "text":  # other absent modalities are left out
                mask = torch.zeros(2 * len(features) + 3, dtype=torch.bool)
                mask[3::2] = True
                inputs[name] = torch.full((1, len(mask), features.shape[1]), math.nan)
                inputs[name][0, mask] = features
                inputs[f"{name}_mask"] = mask[None]
        output = model.generate_set(**inputs)
        assert output.labels[0] == expected.labels[row_index]
        assert output.top_set_probabilities[0] == pytest.approx(expected.top_set_probabilities[row_index], abs=1e-5)
        torch.testing.assert_close(output.probabilities[0], expected.probabilities[row_index], atol=1e-5, rtol=0)
        log_prob = model.set_log_prob(labels=labels[row_index, None], **inputs)[0]
        torch.testing.assert_close(log_prob, expected_log_probs[row_index])


@pytest.mark.parametrize("label_count", [4, 9])
def test_every_rule_selects_one_label_in_each_group(decoder, label_count):
    groups = GROUPS | {"other": ["l0", "l2"]}
    model = create_tiny_model(decoder, label_count, label_groups=groups, threshold=0.05, search_width=20)
    for decision in DECISIONS:
        output = model.generate_set(**create_tiny_batch(12), decision=decision)
        for label_ids in ([1, 3], [0, 2]):
            assert (output.multi_hot[:, label_ids].sum(1) == 1).all(), decision
            torch.testing.assert_close(output.probabilities[:, label_ids].sum(1), torch.ones(12))


@pytest.mark.parametrize("decision", ["expected_f1", "expected_jaccard"])
def test_expected_score_rules_match_enumeration(decoder, decision):
    model = create_tiny_model(decoder, sharpen=1.5, **EXHAUSTIVE_SEARCH)
    batch = create_tiny_batch()
    sets = [frozenset(itertools.compress(model.config.labels, bits)) for bits in enumerate_sets(4).tolist()]

    def compute_score(first, second):
        denominator = len(first | second) if decision == "expected_jaccard" else (len(first) + len(second)) / 2
        return len(first & second) / denominator if denominator else 0

    scores = torch.tensor([[compute_score(first, second) for second in sets] for first in sets])
    best_indices = (enumerate_probabilities(model, batch) @ scores).argmax(1)
    predictions = model.generate_set(**batch, decision=decision).labels
    assert [frozenset(labels) for labels in predictions] == [sets[index] for index in best_indices]


def test_loss_is_negative_log_likelihood_with_gradient_for_every_parameter(decoder, variant):
    model = create_tiny_model(decoder, **EXHAUSTIVE_SEARCH, **VARIANTS[variant])
    batch = create_batch_with_empty_row()
    labels = create_labels(6)
    del batch["video"], batch["video_mask"]  # DistributedDataParallel needs gradients for an absent modality too
    loss = model(**batch, labels=labels).loss
    torch.testing.assert_close(loss, -model.set_log_prob(**batch, labels=labels).mean())
    loss.backward()
    assert_finite_gradients(model)


def test_batch_without_any_input_gets_the_prior(decoder):
    model = create_tiny_model(decoder)
    expected = model.generate_set(**create_batch_with_empty_row()).probabilities[2]
    inputs = {"text": torch.zeros(2, 3, 7), "text_mask": torch.zeros(2, 3)}
    torch.testing.assert_close(model.generate_set(**inputs).probabilities, expected.expand(2, -1))
    model.train()(**inputs, labels=create_labels(2)).loss.backward()
    assert_finite_gradients(model)


def test_impossible_and_large_sets_keep_gradients_finite(decoder):
    model = create_tiny_model(decoder, 9, label_groups=GROUPS, exact_labels=6)
    batch = create_tiny_batch(4)
    sets = ({1, 2}, {2}, {1, 3}, {*range(9)} - {3})
    labels = torch.tensor([[label_id in label_ids for label_id in range(9)] for label_ids in sets])
    log_probs = model.set_log_prob(labels, **batch)
    assert log_probs.isneginf().tolist() == [False, True, True, False]
    with torch.no_grad():
        torch.testing.assert_close(model.set_log_prob(labels, **batch), log_probs)
    log_probs[[0, 3]].sum().backward()
    assert_finite_gradients(model)


def test_300_labels_and_sets_of_20(decoder):
    model = create_tiny_model(decoder, 300, sharpen=1)
    batch = create_tiny_batch(4)
    labels = torch.rand(4, 300).argsort(1) < torch.tensor([20, 0, 7, 19])[:, None]
    model.train()(**batch, labels=labels).loss.backward()
    assert_finite_gradients(model)
    with torch.no_grad():
        log_probs = model.eval().set_log_prob(**batch, labels=labels)
    assert (log_probs.isfinite() & (log_probs < 0)).all()
    assert model.generate_set(**batch).probabilities.shape == (4, 300)


def test_prediction_ignores_training_mode(decoder):
    model = create_tiny_model(decoder)
    batch = create_tiny_batch()
    expected = model.generate_set(**batch).probabilities
    assert model.train().generate_set(**batch).probabilities.equal(expected)
    assert model.training


@pytest.mark.parametrize("mode", ["autocast", "weights"])
def test_bfloat16_is_close_to_float32(decoder, mode):
    model = create_tiny_model(decoder, sharpen=1, **EXHAUSTIVE_SEARCH)
    batch = create_batch_with_empty_row()
    expected = model.generate_set(**batch).probabilities
    if mode == "weights":
        model = model.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        torch.testing.assert_close(model.generate_set(**batch).probabilities, expected, atol=0.03, rtol=0)
        model(**batch, labels=create_labels(6)).loss.backward()


def test_training_under_autocast_has_gradient_for_every_parameter(decoder):
    model = create_tiny_model(decoder).train()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**create_tiny_batch(), labels=torch.ones(6, 4)).loss
    loss.backward()
    assert_finite_gradients(model)

"""The sums and searches over sets, against explicit sums over orders and against enumeration."""

import itertools

import pytest
import torch
from tiny import create_tiny_batch, create_tiny_model, enumerate_sets

from mmseq2set.model.labels import LabelSpace
from mmseq2set.model.set_search import compute_independent_distribution, compute_set_log_probs, enumerate_distribution

ONE_MODALITY = {"modalities": [{"name": "text", "size": 8}], "encoder_layers": 0, "decoder_layers": 1, "dropout": 0.0}


@torch.no_grad()
def compute_exact_distribution(model, **batch):
    encoder_output = model.encode(**batch)
    return enumerate_distribution(
        model.head.create_step(encoder_output), encoder_output.row_count, model.config.num_labels
    )


def lookup_probabilities(distribution, sets):
    """Return the probabilities of `[rows, n, labels]` sets."""
    is_equal = (distribution.sets[:, None] == sets[:, :, None]).all(-1)
    return (is_equal * distribution.probabilities[:, None]).sum(-1)


@pytest.fixture(scope="module", params=[-2.5, -0.8], ids=["sparse", "diffuse"])
def trained_model(request):
    model = create_tiny_model(labels=12, sharpen=1, hidden_size=32, marginal_head=True, **ONE_MODALITY).train()
    weights = torch.randn(8, 12) * 0.5
    biases = request.param + torch.linspace(-3, 1.5, 12)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(150):
        features = torch.randn(32, 8)
        labels = torch.rand(32, 12) < (features @ weights + biases + torch.randn(32, 1) * 0.5).sigmoid()
        optimizer.zero_grad()
        model(text=features, labels=labels).loss.backward()
        optimizer.step()
    features = torch.randn(32, 8)
    return model.eval(), features, compute_exact_distribution(model, text=features)


@torch.no_grad()
def test_likelihood_is_the_sum_over_orders():
    model = create_tiny_model(labels=5)
    batch = create_tiny_batch(1, absent=0)
    step = model.head.create_step(model.encode(**batch))
    for label_ids in ([], [3], [0, 4], [0, 1, 2, 4]):
        expected = 0
        for order in itertools.permutations(label_ids):
            selected = torch.zeros(1, 5, dtype=torch.bool)
            log_prob = 0
            for token_id in (*order, 5):
                log_prob += step(torch.tensor([0]), selected)[0, token_id]
                selected[0, token_id : token_id + 1] = True
            expected += log_prob.exp()
        torch.testing.assert_close(model.set_log_prob(selected, **batch)[0], expected.log())


def test_pruned_marginals_are_within_a_hundredth(trained_model, monkeypatch):
    model, features, expected = trained_model
    monkeypatch.setattr(model.config, "marginal_head", False)
    output = model.generate_set(text=features)
    assert output.coverage.min() < 0.999  # something was pruned
    assert (output.probabilities - expected.marginals).abs().max() < 0.01
    is_rare = expected.marginals < 0.02
    assert is_rare.any()
    assert ((output.probabilities / expected.marginals)[is_rare] - 1).abs().max() < 0.2


@torch.no_grad()
def test_top_k_search_finds_the_best_sets_with_fewer_states(trained_model):
    model, features, expected = trained_model
    state_counts = []
    with model.head.layers[0].register_forward_hook(lambda _, __, states: state_counts.append(len(states))):
        distribution = model.head.find_top_sets(model.encode(text=features), top_k=5)
        top_k_state_count = sum(state_counts)
        state_counts.clear()
        model.head.compute_distribution(model.encode(text=features))
    assert top_k_state_count < 0.9 * sum(state_counts)
    true_probabilities = lookup_probabilities(expected, distribution.sets[:, :5])
    torch.testing.assert_close(true_probabilities, expected.probabilities[:, :5], atol=0.005, rtol=0)
    torch.testing.assert_close(distribution.probabilities[:, :5], true_probabilities, atol=0.005, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_wide_search_matches_enumeration(seed):
    groups = {"group": ["l0", "l4", "l7"]} if seed % 2 else {}
    model = create_tiny_model(
        labels=9, seed=seed, label_groups=groups, search_width=512, search_floor=0.0, **ONE_MODALITY
    )
    features = torch.randn(3, 4, 8)
    output = model.generate_set(text=features)
    expected = compute_exact_distribution(model, text=features)
    torch.testing.assert_close(output.probabilities, expected.marginals)
    torch.testing.assert_close(torch.tensor(output.top_set_probabilities), expected.probabilities[:, :5])
    torch.testing.assert_close(output.coverage, torch.ones(3))


@torch.no_grad()
def test_large_set_gets_a_lower_bound_and_an_unbiased_training_estimate():
    model = create_tiny_model(labels=11, sharpen=1, **ONE_MODALITY)
    features = torch.randn(1, 8)
    labels = enumerate_sets(11)[-2:-1]
    expected = lookup_probabilities(compute_exact_distribution(model, text=features), labels[None])[0].log()
    model.config.search_width = 252  # the largest level of the subsets of ten labels
    torch.testing.assert_close(model.set_log_prob(labels, text=features), expected)
    model.config.search_width = 32
    assert expected - 6 < model.set_log_prob(labels, text=features) < expected - 0.01

    step = model.head.create_step(model.encode(text=features.expand(1500, -1)))
    estimates = compute_set_log_probs(step, labels.expand(1500, -1), 8, torch.rand(1500, 11))
    assert (estimates - expected).exp().mean().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_rows_with_different_search_widths_are_independent(seed):
    model = create_tiny_model(labels=8, seed=seed, sharpen=8)
    batch = create_tiny_batch(8, seed, longest=4)
    output = model.generate_set(**batch)
    expected = compute_exact_distribution(model, **batch)
    torch.testing.assert_close(output.probabilities, expected.marginals, atol=0.003, rtol=0)
    assert all(len({*map(tuple, sets)}) == len(sets) for sets in output.top_sets)
    for probabilities, best in zip(output.top_set_probabilities, expected.probabilities.tolist(), strict=True):
        assert probabilities == pytest.approx(best[: len(probabilities)], abs=0.003)


@torch.no_grad()
def test_wide_search_gives_exact_likelihood_for_large_sets_of_mixed_sizes():
    model = create_tiny_model(labels=11, exact_labels=6, search_width=500, **ONE_MODALITY)
    features = torch.randn(5, 8)
    labels = torch.rand(5, 11).argsort(1) < torch.arange(7, 12)[:, None]
    expected = lookup_probabilities(compute_exact_distribution(model, text=features), labels[:, None])[:, 0]
    torch.testing.assert_close(model.set_log_prob(labels, text=features), expected.log())


@torch.no_grad()
def test_teacher_forcing_matches_incremental_decoding():
    model = create_tiny_model("sequence", 4)
    encoder_output = model.encode(**create_tiny_batch(2))
    step = model.head.create_step(encoder_output)
    orders = [order for size in range(5) for order in itertools.permutations(range(4), size)][::2] * 2
    row_indices = torch.arange(2).repeat_interleave(len(orders) // 2)
    expected = torch.zeros(len(orders))
    for index, order in enumerate(orders):
        selected = torch.zeros(1, 4, dtype=torch.bool)
        cache = []
        for last_id, next_id in itertools.pairwise([4, *order, 4]):
            log_probs, cache = step(row_indices[index, None], selected, torch.tensor([last_id]), cache)
            selected = selected | (torch.arange(4) == next_id)
            expected[index] += log_probs[0, next_id]
    sequences = torch.tensor([[*order, *[4] * (5 - len(order))] for order in orders])
    set_sizes = torch.tensor([len(order) for order in orders])
    torch.testing.assert_close(model.head.score_sequences(encoder_output, row_indices, sequences, set_sizes), expected)


@pytest.mark.parametrize("width", [1, 2, 7, 40, 1000])
@pytest.mark.parametrize("groups", [[], [[0, 4, 7]], [[0, 1], [2], [3, 4, 5, 6, 7, 8]]])
def test_independent_sets_match_enumeration(groups, width):
    label_space = LabelSpace.from_groups(9, groups)
    logits = 2 * torch.randn(4, 9, generator=torch.Generator().manual_seed(width))
    positive, negative = label_space.compute_label_log_probs(logits)
    sets = enumerate_sets(9)
    for label_ids in groups:
        sets = sets[sets[:, label_ids].sum(1) == 1]
    expected, indices = (positive @ sets.T.float() + negative @ (~sets).T.float()).exp().topk(min(width, len(sets)))

    distribution = compute_independent_distribution(positive, negative, label_space, width)
    torch.testing.assert_close(distribution.probabilities[:, : len(sets)], expected)
    assert not distribution.probabilities[:, len(sets) :].any()
    assert distribution.sets[:, : min(20, len(sets))].equal(sets[indices[:, :20]])

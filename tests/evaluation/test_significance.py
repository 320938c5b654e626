import tracemalloc

import numpy as np
import pytest
from evaluation.synthetic import generate_partial_annotations
from scipy import stats

from mmseq2set import set_scores
from mmseq2set.evaluation import significance
from mmseq2set.evaluation.significance import compute_paired_p_value, compute_score_intervals, resample_counts


@pytest.mark.parametrize("pair_count", [2, 3, 4, 5, 10, 31, 5000])
def test_p_value_matches_scipy(pair_count):
    generator = np.random.default_rng(pair_count)
    for effect_size in (0, 1, 3, 30):
        first = generator.normal(size=pair_count) + effect_size / pair_count**0.5
        second = generator.normal(size=pair_count)
        assert compute_paired_p_value(first, second) == pytest.approx(stats.ttest_rel(first, second).pvalue, abs=1e-10)


def test_p_value_is_none_for_constant_differences():
    assert compute_paired_p_value([0.5], [0.4]) is None
    assert compute_paired_p_value([0.5, 0.6, 0.7], [0.4, 0.5, 0.6]) is None


def test_intervals_match_scipy_bootstrap(monkeypatch):
    monkeypatch.setattr(significance, "MAX_BLOCK_ELEMENTS", 100_000)  # several blocks, whose error rates differ
    generator = np.random.default_rng(0)
    references = generator.random((300, 4)) < 0.4
    predictions = references ^ (generator.random(references.shape) < np.linspace(0, 0.8, 300)[:, None])
    first, second = resample_counts([predictions, predictions], references, np.arange(300), 100).counts
    assert (first.overlaps[:, -1] == 300).all()
    assert (first.true_positives == second.true_positives).all()

    def compute_scores(row_indices):
        return list(set_scores(predictions=predictions[row_indices], references=references[row_indices]).values())

    expected = stats.bootstrap([np.arange(300)], compute_scores, n_resamples=1500, method="percentile", rng=generator)
    intervals = compute_score_intervals(predictions, references, np.arange(300), 4000)
    np.testing.assert_allclose(np.transpose(list(intervals.values())), expected.confidence_interval, atol=0.007)


@pytest.mark.parametrize("row_count", [2, 5, 200])
@pytest.mark.parametrize("is_correct", [True, False])
def test_interval_without_variance_matches_exact_binomial_interval(row_count, is_correct):
    references = np.ones((row_count, 2), bool)
    intervals = compute_score_intervals(references & is_correct, references, np.arange(row_count))
    expected = stats.binomtest(row_count if is_correct else 0, row_count).proportion_ci()
    assert intervals["exact_match"] == pytest.approx(list(expected))
    assert all(high > low for low, high in intervals.values())


def test_duplicated_rows_in_one_group_count_once(monkeypatch):
    monkeypatch.setattr(significance, "MAX_BLOCK_ELEMENTS", 30_000)
    probabilities, references = generate_partial_annotations(0)
    predictions = probabilities > 0.5
    row_indices = np.random.default_rng(0).permutation(np.arange(80).repeat(5))
    expected = compute_score_intervals(predictions, references, np.arange(80), 2000)
    intervals = compute_score_intervals(predictions[row_indices], references[row_indices], row_indices, 2000)
    assert intervals["micro_f1"] == pytest.approx(expected["micro_f1"], abs=0.015)
    first, second = probabilities.T[:2]
    p_value = compute_paired_p_value(first[row_indices], second[row_indices], row_indices)
    assert p_value == pytest.approx(stats.ttest_rel(first, second).pvalue)


def test_single_group_gives_full_range_and_no_p_value():
    probabilities, references = generate_partial_annotations(0)
    group_ids = np.zeros(80, int)
    assert compute_score_intervals(probabilities > 0.5, references, group_ids, 100)["micro_f1"] == [0, 1]
    assert compute_paired_p_value(probabilities[:, 0], probabilities[:, 1], group_ids) is None


@pytest.mark.parametrize("group_count", [5, 40])
def test_coverage_and_error_rate_are_nominal_on_heterogeneous_groups(group_count):
    generator = np.random.default_rng(group_count)

    def add_errors(references, group_ids):
        noise = generator.random(references.shape)
        error_rates = generator.beta(3, 7, (group_count, 1))  # their mean is 0.3
        return references ^ (noise < error_rates[group_ids])

    is_covered = []
    is_rejected = []
    for _ in range(300):
        group_ids = np.arange(group_count).repeat(generator.integers(5, 40, group_count))
        references = generator.random((len(group_ids), 3)) < 0.4
        first = add_errors(references, group_ids)
        second = add_errors(references, group_ids)
        sample = resample_counts([first], references, group_ids, 200)
        low, high = sample.compute_interval(sample.counts[0].compute_scores()["hamming_loss"])
        is_covered.append(low <= 0.3 <= high)
        p_value = compute_paired_p_value((first != references).mean(1), (second != references).mean(1), group_ids)
        is_rejected.append(p_value < 0.05)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.035)
    assert np.mean(is_rejected) == pytest.approx(0.05, abs=0.035)


def test_bootstrap_memory_is_bounded():
    sets = np.random.default_rng(0).random((30_000, 6)) < 0.3
    tracemalloc.start()
    resample_counts([sets], sets, np.arange(30_000), 1000)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 60e6  # all resampling weights at once would take 240 MB

import json

import numpy as np
import pytest
from evaluation.synthetic import generate_partial_annotations, write_text_dataset
from sklearn.metrics import average_precision_score, confusion_matrix, roc_auc_score

from mmseq2set import compare, evaluate
from mmseq2set.evaluation.formatting import build_comparison_tables, build_report_tables, format_tables
from mmseq2set.evaluation.ranking import LabelRanking, compute_ranking_scores, resample_ranking_scores


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_weighted_scores_match_scikit_learn_with_ties(decimals):
    probabilities, references = generate_partial_annotations(decimals)
    generator = np.random.default_rng(0)
    group_indices = np.arange(len(references)) // 4
    weights = generator.integers(0, 3, (20, 3)).astype(float)
    for values, targets in zip(probabilities.round(decimals).T[1:], references.T[1:], strict=True):
        scores = LabelRanking(values, targets, group_indices).compute_scores(weights)
        mask = targets >= 0
        expected = [
            [metric(targets[mask], values[mask], sample_weight=column[group_indices][mask]) for column in weights.T]
            for metric in (roc_auc_score, average_precision_score)
        ]
        np.testing.assert_allclose(scores, expected)


def test_undefined_labels_are_left_out_of_the_mean():
    probabilities = np.array([[0.9, 0.5, 0.1], [0.8, 0.4, 0.2], [0.1, 0.3, 0.3]])
    references = np.array([[0, 0, 1], [1, 0, 1], [0, 0, 1]])
    scores = compute_ranking_scores(probabilities=probabilities, references=references)
    assert scores == {"roc_auc": 0.5, "mean_average_precision": 0.75}
    assert compute_ranking_scores(probabilities=probabilities[:, 1:2], references=references[:, 1:2]) == {}
    assert resample_ranking_scores(probabilities[:, 1:2], references[:, 1:2], np.arange(3), 100) == {}


def test_resampled_auc_has_the_standard_error_of_hanley_and_mcneil():
    generator = np.random.default_rng(0)
    references = np.arange(2000)[:, None] % 2
    probabilities = generator.random(references.shape)
    resampled = resample_ranking_scores(probabilities, references, np.arange(2000), 1000)["roc_auc"]
    assert len(resampled) == 1000
    assert resampled.std() == pytest.approx(np.sqrt(2001 / (12 * 1000 * 1000)), rel=0.1)


@pytest.mark.parametrize("label_count", [4, 14])
def test_report_matches_scikit_learn_on_a_single_label_group(label_count, tmp_path, write_prediction_file):
    generator = np.random.default_rng(0)
    classes = np.arange(140) % label_count
    references = np.eye(label_count, dtype=int)[classes]
    probabilities = generator.random(references.shape) + 0.3 * references
    probabilities /= probabilities.sum(1, keepdims=True)
    sets = np.eye(label_count, dtype=bool)[probabilities.argmax(1)]
    sets[0] = False
    sets[1] = True
    group = {"mood": [f"l{label_id}" for label_id in range(label_count)]}
    dataset = write_text_dataset(tmp_path / "dataset", references, label_groups=group)
    report = evaluate(write_prediction_file(sets, probabilities), dataset, resamples=100)

    matrix = report["confusion"]["mood"]
    assert matrix["counts"] == confusion_matrix(classes[2:], probabilities[2:].argmax(1)).tolist()
    assert matrix["none_or_several"] == [1, 1] + [0] * (label_count - 2)
    assert report["roc_auc"] == pytest.approx(roc_auc_score(classes, probabilities, multi_class="ovr"))
    assert report["mean_average_precision"] == pytest.approx(average_precision_score(references, probabilities))
    assert report["by_label"]["l2"]["roc_auc"] == pytest.approx(roc_auc_score(references[:, 2], probabilities[:, 2]))
    low, high = report["intervals"]["roc_auc"]
    assert low < report["roc_auc"] < high
    text = format_tables(build_report_tables(json.loads(json.dumps(report, allow_nan=False))))
    assert ("Confusion matrix of mood" if label_count == 4 else "most frequent confusions of mood") in text


def test_comparison_ranks_only_the_systems_with_probabilities(dataset, references, write_prediction_file):
    noise = np.random.default_rng(0).random(references.shape)
    systems = {
        "random": write_prediction_file(references, noise, "random.jsonl"),
        "informed": write_prediction_file(references, (noise + references) / 2, "informed.jsonl"),
        "sets": write_prediction_file(references),
    }
    result = compare(systems, dataset, resamples=100)
    summary = result["systems"]["informed"]["roc_auc"]
    assert summary["difference"] == pytest.approx(1 - roc_auc_score(references, noise))
    assert 0 < summary["interval"][0] < summary["difference"] < summary["interval"][1]
    assert "roc_auc" not in result["systems"]["sets"]
    assert "ROC-AUC" in format_tables(build_comparison_tables(result))
    reversed_result = compare(dict(reversed(systems.items())), dataset, resamples=0)
    assert "difference" not in reversed_result["systems"]["informed"]["roc_auc"]
    assert "ROC-AUC" in format_tables(build_comparison_tables(reversed_result))

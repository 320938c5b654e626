import itertools

import evaluate
import numpy as np
import pytest
from evaluation.synthetic import generate_partial_annotations
from sklearn import metrics
from sklearn.calibration import calibration_curve

from mmseq2set import SetScores, set_scores
from mmseq2set.evaluation import evaluate_metric
from mmseq2set.evaluation.constant_baseline import MAX_ENUMERATED_LABELS, SELECTION_METRICS, ConstantBaseline
from mmseq2set.evaluation.metrics import compute_calibration
from mmseq2set.evaluation.thresholds import compute_best_micro_f1, fit_thresholds


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(8))
def test_scores_match_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    shape = (generator.integers(1, 60), generator.integers(2, 9))
    references = generator.random(shape) < seed % 4 / 4
    predictions = generator.random(shape) < seed // 2 / 4
    references[:, 0] = predictions[:, 0] = False  # an unused label still counts in the macro scores

    def compute_score(function, average):
        return function(references, predictions, average=average, zero_division=0)

    label_recalls = compute_score(metrics.recall_score, None)
    expected = {
        "micro_f1": compute_score(metrics.f1_score, "micro"),
        "macro_f1": compute_score(metrics.f1_score, "macro"),
        "weighted_f1": compute_score(metrics.f1_score, "weighted"),
        "samples_f1": compute_score(metrics.f1_score, "samples"),
        "precision": compute_score(metrics.precision_score, "micro"),
        "recall": compute_score(metrics.recall_score, "micro"),
        "macro_precision": compute_score(metrics.precision_score, "macro"),
        "macro_recall": compute_score(metrics.recall_score, "macro"),
        "jaccard": compute_score(metrics.jaccard_score, "samples"),
        "hamming_loss": metrics.hamming_loss(references, predictions),
        "exact_match": metrics.accuracy_score(references, predictions),
        "weighted_accuracy": np.mean(list(map(metrics.balanced_accuracy_score, references.T, predictions.T))),
        "mean_recall": label_recalls[references.any(0)].mean() if references.any() else 0,
    }
    assert set_scores(predictions=predictions, references=references) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(3))
def test_scores_ignore_unannotated_cells(seed):
    probabilities, references = generate_partial_annotations(seed)
    predictions = probabilities > 0.5
    annotated = references >= 0
    columns = [(references[mask, i], predictions[mask, i]) for i, mask in enumerate(annotated.T) if mask.any()]
    rows = [(references[i, mask], predictions[i, mask]) for i, mask in enumerate(annotated) if mask.any()]
    label_f1 = [metrics.f1_score(*column) for column in columns]
    expected = {
        "micro_f1": metrics.f1_score(references[annotated], predictions[annotated]),
        "hamming_loss": metrics.hamming_loss(references[annotated], predictions[annotated]),
        "macro_f1": np.mean(label_f1),
        "weighted_f1": np.average(label_f1, weights=[column.sum() for column, _ in columns]),
        "weighted_accuracy": np.mean([metrics.balanced_accuracy_score(*column) for column in columns]),
        "jaccard": np.mean([np.minimum(*row).sum() / max(1, np.maximum(*row).sum()) for row in rows]),
        "exact_match": np.mean([np.array_equal(*row) for row in rows]),
    }
    scores = set_scores(predictions=predictions, references=references)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    with pytest.raises(ValueError, match="nothing to score"):
        set_scores(predictions=predictions[:1], references=references[:1])


@pytest.mark.parametrize("seed", range(3))
def test_calibration_and_thresholds_ignore_unannotated_cells(seed):
    probabilities, references = generate_partial_annotations(seed)
    annotated = references >= 0
    assert compute_calibration(probabilities=probabilities, references=references) == compute_calibration(
        probabilities=probabilities[annotated], references=references[annotated] == 1
    )
    precision, recall, _ = metrics.precision_recall_curve(references[annotated], probabilities[annotated])
    best_f1 = (2 * precision * recall / (precision + recall + 1e-12)).max()
    assert compute_best_micro_f1(probabilities, references) == pytest.approx(best_f1)
    global_threshold, label_thresholds = fit_thresholds(probabilities, references)
    # A true negative counts in no F1, just like an unannotated cell.
    assert (global_threshold, label_thresholds) == fit_thresholds(probabilities * annotated, references == 1)
    assert label_thresholds[0] == global_threshold


@pytest.mark.parametrize("predictions", [[[1, 0]], [[1], [0]], [[0.3, 0.8], [0, 1]]])
def test_invalid_shapes_and_values_are_rejected(predictions):
    with pytest.raises(ValueError, match="must"):
        set_scores(predictions=predictions, references=[[1, 0], [0, 1]])


def test_calibration_matches_scikit_learn():
    generator = np.random.default_rng(0)
    probabilities = generator.choice([0, 0.1, 0.33, 0.38, 0.5, 0.97, 1], (200, 3))
    references = generator.random(probabilities.shape) < probabilities**2
    error, curve = compute_calibration(probabilities=probabilities, references=references)
    frequencies, means = calibration_curve(references.ravel(), probabilities.ravel(), n_bins=10, strategy="uniform")
    assert curve["frequency"] == pytest.approx(frequencies)
    assert curve["probability"] == pytest.approx(means)
    bins = ([0, 0.1], [0.33, 0.38], [0.5], [0.97, 1])
    assert curve["cells"] == [np.isin(probabilities, values).sum() for values in bins]
    assert error == pytest.approx(np.average(abs(frequencies - means), weights=curve["cells"]))


def test_metric_loads_through_evaluate_library():
    scores = evaluate.load(evaluate_metric.__file__).compute(
        predictions=[["happy", "sad"], [], ["sad", "anger", "fear"]], references=[["happy"], [], ["sad", "anger"]]
    )
    expected = {"jaccard": (1 / 2 + 0 + 2 / 3) / 3, "precision": 0.6, "recall": 1, "micro_f1": 0.75}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_metric_accumulates_batches_of_label_ids():
    metric = SetScores(keep_in_memory=True)
    metric.add(prediction=[], reference=[])
    metric.add_batch(predictions=[np.array([0, 2])], references=[[0]])
    scores = metric.compute(labels=4, probabilities=[[0, 0, 0, 0], [1, 0, 0.8, 0]])
    assert (scores["hamming_loss"], scores["macro_f1"], scores["calibration_error"]) == (1 / 8, 1 / 4, 0.1)


def test_metric_ignores_unannotated_labels():
    scores = SetScores(keep_in_memory=True).compute(
        predictions=[["a", "b"], ["a"]], references=[["a"], []], unrated=[["b"], ["a", "b"]]
    )
    assert (scores["precision"], scores["macro_f1"], scores["exact_match"]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predictions": [[0, 1, 0]]}, "not a list of distinct"),
        ({"predictions": [[0.9]]}, "not a list of distinct"),
        ({"predictions": ["sad"]}, "not a list of distinct"),
        ({"predictions": [[7]], "labels": 4}, "'7' is not in `labels`"),
        ({"predictions": [[0]], "unrated": [[1], [1]]}, "each of the 1 rows"),
        ({"predictions": [[0]], "unrated": [[0]]}, "both"),
    ],
)
def test_metric_rejects_invalid_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        SetScores(keep_in_memory=True).compute(references=[[0]], **arguments)


@pytest.mark.parametrize(("label_count", "groups"), [(5, []), (6, [[1, 4, 5]]), (9, []), (10, [[0, 3], [2, 8, 9]])])
@pytest.mark.parametrize("unannotated_fraction", [0, 0.3])
def test_constant_baseline_matches_enumeration(label_count, groups, unannotated_fraction):
    generator = np.random.default_rng(label_count)
    references = generator.random((60, label_count)) < generator.random(label_count) * 0.7
    for group in groups:
        references[:, group] = np.eye(len(group))[generator.integers(len(group), size=60)]
    references = np.where(generator.random(references.shape) < unannotated_fraction, -100, references)

    def score_constant_set(label_set):
        return set_scores(predictions=np.tile(label_set, (60, 1)), references=references)

    enumerate_sets = np.array(list(itertools.product([False, True], repeat=label_count)))
    all_scores = [score_constant_set(row) for row in enumerate_sets if all(row[group].sum() == 1 for group in groups)]
    baseline = ConstantBaseline.from_references(references, [np.array(group) for group in groups])
    for name, set_index in baseline.set_indices.items():
        metric = SELECTION_METRICS.get(name, name)
        expected = (min if name == "hamming_loss" else max)(scores[metric] for scores in all_scores)
        tolerance = 1e-9
        if label_count > MAX_ENUMERATED_LABELS and unannotated_fraction:
            tolerance = 0.05
        elif label_count > MAX_ENUMERATED_LABELS and name in ("samples_f1", "jaccard"):
            tolerance = 0.01
        assert score_constant_set(baseline.label_sets[set_index])[metric] == pytest.approx(expected, abs=tolerance)

"""`evaluate`: scores a model or a prediction file on one split."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from ..data.dataset import DatasetSource, PreparedData
from ..data.schema import IGNORE_INDEX
from ..data.tables.columns import split_names
from ..data.tables.writing import check_table_suffix, write_table
from ..utils.arguments import name_arguments_in_errors
from ..utils.files import check_output_path
from .confusion import compute_confusion_matrices
from .ground_truth import (
    ALL_ROWS,
    GroundTruth,
    Report,
    RowSelection,
    describe_split,
    get_display_inputs,
    group_rows_by_modalities,
)
from .metrics import compute_calibration, compute_row_counts, compute_row_recall, get_annotated_row_mask, set_scores
from .predictions import SplitPredictions, is_prediction_file, read_predictions
from .ranking import compute_label_ranking_scores, resample_ranking_scores
from .scored_split import open_scored_split
from .significance import DEFAULT_RESAMPLES, check_resamples, resample_counts

if TYPE_CHECKING:
    from ..model.modeling_mms2s import MMS2SModel

logger = logging.getLogger(__name__)

type System = str | Path | MMS2SModel | pd.DataFrame

MAX_COOCCURRENCE_LABELS = 30
WORST_ROW_COUNT = 10
RETAINED_FRACTIONS = np.linspace(0.1, 1, 10)  # of the rows, in `by_confidence`


class Ablation(NamedTuple):
    """The predictions without `modalities`, for the rows that have any of them."""

    modalities: list[str]
    row_indices: np.ndarray
    predictions: SplitPredictions


@name_arguments_in_errors()
def evaluate(
    model: System,
    dataset: DatasetSource,
    split: str = "test",
    *,
    dataset_config: str | None = None,
    decision: str | None = None,
    recall: float | None = None,
    threshold: float | None = None,
    brief: bool = False,
    withhold: Sequence[str | Sequence[str]] | None = None,
    resamples: int = DEFAULT_RESAMPLES,
    errors: str | Path | None = None,
    figures: str | Path | None = None,
    figure_format: str = "pdf",
    overwrite: bool = False,
) -> Report:
    """Score a model, or another system's predictions, against the ground truth and a constant baseline.

    >>> report = mmseq2set.evaluate("runs/mine", "mine")
    >>> report["micro_f1"], report["intervals"]["micro_f1"], report["group_accuracy"]["emotion"]

    Args:
        model: A model, its directory or Hub id, or a prediction file or `DataFrame`.
        dataset: A prepared directory, a Hub id or a `DatasetDict`. A `Dataset` or `DataFrame` is itself the split.
        split: The split to score, or `all` for the rows of every split.
        dataset_config: One of the dataset's configs. Only its labels are scored.
        decision: A decision rule to use instead of the model's own.
        recall: Score the sets that contain this fraction of a row's true labels, on average.
        threshold: Score the labels whose probability is above this value.
        brief: Compute only the overall scores, without intervals, breakdowns or further passes.
        withhold: The modalities to drop in each further pass, such as `["text", "audio,video"]`. By default each
            modality is dropped in turn. An empty list also omits the scores against the missing rate.
        resamples: The number of bootstrap resamples, or 0 for no intervals.
        errors: A .csv, .xlsx or .jsonl file to write the misclassified rows to, the worst first.
        figures: A directory to write each of the report's plots to, as a file. It needs matplotlib.
        figure_format: The format of those files: pdf, png or svg.
        overwrite: Replace the files of `errors` and `figures` if they exist.

    Returns:
        The report, as a JSON-serializable dict.

    Raises:
        ValueError: If options conflict, an output file exists, or the predictions do not match the split.
    """
    check_resamples(resamples)
    if errors is not None:
        _check_errors_path(Path(errors), model, overwrite)
    if brief and withhold:
        raise ValueError(f"`brief` and `withhold` are mutually exclusive; got withhold={withhold!r}.")
    if figures is not None:
        if brief:
            raise ValueError(f"`brief` and `figures` are mutually exclusive; got figures={figures}.")
        from .figures import check_figure_directory, write_figures

        check_figure_directory(Path(figures), figure_format, overwrite=overwrite)
    prepared, ground_truth = open_scored_split(dataset, split, dataset_config, [model])

    ablations = []
    by_missing_rate = []
    if is_prediction_file(model):
        if decision or withhold or recall is not None or threshold is not None:
            raise ValueError("--decision, --recall, --threshold and --withhold need a model, not a prediction file.")
        predictions = read_predictions(model, ground_truth)
    else:
        from .model_predictions import SplitPredictor

        predictor = SplitPredictor(model, prepared, ground_truth, decision=decision, recall=recall, threshold=threshold)
        ground_truth = replace(
            ground_truth,
            label_groups=ground_truth.label_groups or predictor.label_groups,
            label_families=predictor.label_families or ground_truth.label_families,
        )
        if withhold is None:
            withhold = [] if brief else predictor.get_default_ablations()
        for modalities in map(split_names, withhold):
            row_indices = predictor.find_ablation_rows(modalities)
            if ground_truth.count_annotated_rows(row_indices):
                ablations.append(Ablation(modalities, row_indices, predictor.predict_without(modalities, row_indices)))
        predictions = predictor.predict_split(with_log_probs=True)
        if withhold:
            by_missing_rate = [
                {"missing_rate": rate} | _score_rows(rate_predictions, ground_truth, resamples=0)
                for rate, rate_predictions in predictor.iterate_missing_rates(predictions)
            ]

    if errors is not None:
        _write_errors(errors, predictions, prepared, ground_truth, overwrite)
    report = _compute_summary(predictions, ground_truth, 0 if brief else resamples)
    report |= describe_split(prepared, ground_truth)
    if brief:
        report.pop("calibration", None)
        return report
    report |= {
        "by_label": _score_labels(predictions, ground_truth, resamples),
        "by_pattern": {
            name: _score_rows(predictions.select_cells(row_indices), ground_truth, resamples, row_indices)
            for name, row_indices in group_rows_by_modalities(prepared, ground_truth).items()
        },
        "withheld": {
            "+".join(ablation.modalities): _score_ablation(ablation, predictions, ground_truth, resamples)
            for ablation in ablations
        },
        "by_missing_rate": by_missing_rate,
        "confusion": compute_confusion_matrices(predictions.sets[None], ground_truth),
        "by_confidence": _score_by_confidence(predictions, ground_truth),
        "cooccurrence": _count_cooccurrences(predictions.sets, ground_truth),
        "worst_rows": [error for _, error in islice(_iterate_errors(predictions, ground_truth), WORST_ROW_COUNT)],
    }
    if figures is not None:
        write_figures(report, Path(figures), figure_format, overwrite=overwrite)
    return report


def _compute_summary(predictions: SplitPredictions, ground_truth: GroundTruth, resamples: int) -> Report:
    """Return the scores on all rows, overall and for each label group and family."""
    references = ground_truth.references
    summary = _score_rows(predictions, ground_truth, resamples) | predictions.metadata
    summary["resamples"] = resamples
    for key, subsets in ground_truth.get_label_sections().items():
        summary[key] = {
            name: _score_rows(predictions.select_cells(label_ids=label_ids), subset, resamples)
            for name, (label_ids, subset) in subsets.items()
        }
    summary["row_recall"] = compute_row_recall(predictions=predictions.sets, references=references)
    summary["labels_per_answer"] = float((predictions.sets & (references != IGNORE_INDEX)).sum() / summary["rows"])
    if predictions.probabilities is not None:
        error, curve = compute_calibration(probabilities=predictions.probabilities, references=references)
        summary["calibration_error"] = error
        summary["calibration"] = curve
    return summary


def _score_rows(
    predictions: SplitPredictions, ground_truth: GroundTruth, resamples: int, row_indices: RowSelection = ALL_ROWS
) -> Report:
    """Score the `predictions` for `row_indices`, beside the constant baseline and with intervals."""
    sets = predictions.sets
    references = ground_truth.references[row_indices]
    section: Report = {"rows": ground_truth.count_annotated_rows(row_indices)}
    section |= predictions.compute_scores(references)
    section["constant"] = ground_truth.compute_constant_scores(row_indices)

    group_scores = {}
    for name, labels in ground_truth.label_groups.items():
        label_ids = ground_truth.get_label_ids(labels)
        if get_annotated_row_mask(references[:, label_ids]).any():
            group_scores[name] = set_scores(predictions=sets[:, label_ids], references=references[:, label_ids])
    section["group_accuracy"] = {name: scores["exact_match"] for name, scores in group_scores.items()}
    section["group_mean_recall"] = {name: scores["mean_recall"] for name, scores in group_scores.items()}

    if resamples:
        baseline = ground_truth.constant_baseline
        systems = [sets, *(baseline.get_predictions(len(sets)) if baseline else [])]
        group_ids = ground_truth.group_ids[row_indices]
        sample = resample_counts(systems, references, group_ids, resamples)
        system_scores, *baseline_scores = (counts.compute_scores() for counts in sample.counts)
        system_scores |= resample_ranking_scores(predictions.probabilities, references, group_ids, resamples)
        section["intervals"] = {name: sample.compute_interval(scores) for name, scores in system_scores.items()}
        section["over_constant"] = None
        if baseline:
            section["over_constant"] = {
                name: sample.compute_difference_interval(system_scores[name], baseline_scores[set_index][name])
                for name, set_index in baseline.set_indices.items()
            }
    return section


def _compute_label_f1(sets: np.ndarray, references: np.ndarray) -> np.ndarray:
    return compute_row_counts(predictions=sets, references=references).sum_rows().compute_label_scores()["f1"]


def _score_labels(predictions: SplitPredictions, ground_truth: GroundTruth, resamples: int) -> dict[str, Report]:
    """Return the counts and scores of each annotated label."""
    references = ground_truth.references
    counts = compute_row_counts(predictions=predictions.sets, references=references).sum_rows()
    columns = {"rated": counts.annotated, "support": counts.support, "predicted": counts.predicted}
    columns |= counts.compute_label_scores()
    columns["constant_f1"] = _compute_label_f1(np.ones_like(predictions.sets), references)
    if resamples:
        sample = resample_counts([predictions.sets], references, ground_truth.group_ids, resamples)
        resampled_f1 = sample.counts[0].compute_label_scores()["f1"].T
        union_sizes = counts.support + counts.predicted - counts.true_positives  # F1 ignores the true negatives
        columns["f1_interval"] = np.array(
            [sample.compute_interval(f1, row_count=size) for f1, size in zip(resampled_f1, union_sizes, strict=True)]
        )
    if predictions.probabilities is not None:
        columns["calibration_error"] = np.array(
            [
                compute_calibration(probabilities=probabilities, references=label_references)[0]
                for probabilities, label_references in zip(predictions.probabilities.T, references.T, strict=True)
            ]
        )
        ranking_scores = compute_label_ranking_scores(probabilities=predictions.probabilities, references=references)
        columns |= {name: np.ma.masked_invalid(scores) for name, scores in ranking_scores.items()}
    values_by_name = {name: values.tolist() for name, values in columns.items()}  # a masked value becomes None
    return {
        label: {name: values[label_id] for name, values in values_by_name.items()}
        for label_id, label in enumerate(ground_truth.labels)
        if counts.annotated[label_id]
    }


def _score_by_confidence(predictions: SplitPredictions, ground_truth: GroundTruth) -> list[Report]:
    """Score the rows whose confidence reaches a threshold, for thresholds that retain fewer and fewer rows."""
    if predictions.confidence is None:
        return []
    is_annotated = get_annotated_row_mask(ground_truth.references)
    sets = predictions.sets[is_annotated]
    references = ground_truth.references[is_annotated]
    # Rounded as in a prediction file and in the printed report, so that a printed threshold retains the same rows.
    confidence = predictions.confidence[is_annotated].astype(float).round(4)
    thresholds = np.floor(1000 * np.quantile(confidence, 1 - RETAINED_FRACTIONS, method="higher")) / 1000
    sections = []
    for threshold in np.unique(thresholds).tolist():
        is_retained = confidence >= threshold
        section = {"confidence": threshold, "share": float(is_retained.mean()), "rows": int(is_retained.sum())}
        sections.append(section | set_scores(predictions=sets[is_retained], references=references[is_retained]))
    return sections


def _score_ablation(
    ablation: Ablation, predictions: SplitPredictions, ground_truth: GroundTruth, resamples: int
) -> Report:
    """Score `ablation`, and its difference from `predictions` on the same rows."""
    ablated_sets = ablation.predictions.sets
    full_sets = predictions.sets[ablation.row_indices]
    references = ground_truth.references[ablation.row_indices]
    section = _score_rows(ablation.predictions, ground_truth, resamples, ablation.row_indices)
    full_scores = set_scores(predictions=full_sets, references=references)
    section["change"] = {name: section[name] - score for name, score in full_scores.items()}
    if resamples:
        group_ids = ground_truth.group_ids[ablation.row_indices]
        sample = resample_counts([ablated_sets, full_sets], references, group_ids, resamples)
        ablated, full = (counts.compute_scores() for counts in sample.counts)
        section["change_intervals"] = {
            name: sample.compute_difference_interval(ablated[name], full[name]) for name in ablated
        }
    f1_changes = _compute_label_f1(ablated_sets, references) - _compute_label_f1(full_sets, references)
    section["f1_change_by_label"] = dict(zip(ground_truth.labels, f1_changes.tolist(), strict=True))
    return section


def _count_cooccurrences(sets: np.ndarray, ground_truth: GroundTruth) -> Report:
    """Count the rows that have both labels of each pair of frequent labels.

    The keys that end in `_rated` count the rows that have the first label and an annotation of the second.
    """
    counts = compute_row_counts(predictions=sets, references=ground_truth.references)
    by_frequency = np.argsort(-counts.support.sum(0), kind="stable")
    label_ids = np.sort(by_frequency[counts.annotated.any(0)[by_frequency]][:MAX_COOCCURRENCE_LABELS])
    section: Report = {"labels": [ground_truth.labels[label_id] for label_id in label_ids]}
    for name, mask in (("true", counts.support), ("predicted", counts.predicted)):
        indicators = mask[:, label_ids].astype(float)
        section[name] = (indicators.T @ indicators).astype(int).tolist()
        section[f"{name}_rated"] = (indicators.T @ counts.annotated[:, label_ids]).astype(int).tolist()
    return section


def _iterate_errors(predictions: SplitPredictions, ground_truth: GroundTruth) -> Iterator[tuple[int, Report]]:
    """Yield the index and a description of each row that has an incorrect label, by decreasing `severity`.

    `severity` is the sum of `|reference - probability|` over the incorrect labels or, without probabilities, their
    number.
    """
    label_names = np.array(ground_truth.labels)
    positive = ground_truth.references == 1
    annotated = ground_truth.references != IGNORE_INDEX
    incorrect = (predictions.sets != positive) & annotated
    probabilities = predictions.sets if predictions.probabilities is None else predictions.probabilities
    severities = (abs(positive - probabilities.astype(float)) * incorrect).sum(1)
    masks = {
        "true": positive,
        "predicted": predictions.sets,
        "missed": incorrect & positive,
        "extra": incorrect & ~positive,
    }
    if not annotated.all():
        masks["unrated"] = ~annotated
    row_indices = np.flatnonzero(incorrect.any(1))
    for row_index in row_indices[np.argsort(-severities[row_indices], kind="stable")].tolist():
        labels = {name: label_names[mask[row_index]].tolist() for name, mask in masks.items()}
        severity = round(float(severities[row_index]), 3)
        yield row_index, {"id": ground_truth.ids[row_index], **labels, "severity": severity}


def _check_errors_path(path: Path, system: System, overwrite: bool) -> None:
    check_table_suffix(path)
    if isinstance(system, str | Path) and path.exists() and Path(system).exists() and path.samefile(system):
        raise ValueError(f"--errors {path} is the prediction file that is being scored. Choose another path.")
    check_output_path(path, overwrite=overwrite)


def _write_errors(
    path: str | Path, predictions: SplitPredictions, dataset: PreparedData, ground_truth: GroundTruth, overwrite: bool
) -> None:
    inputs = get_display_inputs(dataset, ground_truth.split)
    rows = [{"id": error["id"]} | inputs[index] | error for index, error in _iterate_errors(predictions, ground_truth)]
    write_table(path, rows, overwrite=overwrite)
    logger.info("Wrote %s misclassified rows to %s.", f"{len(rows):,}", path)

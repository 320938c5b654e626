"""`compare`: tests whether systems, each trained with several seeds, differ on one split."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from ..data.dataset import DatasetSource, PreparedData
from ..data.schema import IGNORE_INDEX
from ..utils.arguments import name_arguments_in_errors
from .confusion import compute_confusion_matrices
from .ground_truth import (
    ALL_ROWS,
    GroundTruth,
    Report,
    RowSelection,
    describe_split,
    group_rows_by_modalities,
)
from .metrics import compute_row_counts
from .predictions import SplitPredictions, is_prediction_file, read_predictions
from .ranking import resample_ranking_scores
from .report import System
from .scored_split import open_scored_split
from .significance import DEFAULT_RESAMPLES, check_resamples, compute_paired_p_value, resample_counts

logger = logging.getLogger(__name__)

type RunsBySystem = dict[str, list[SplitPredictions]]

ROW_MEAN_METRICS = ("samples_f1", "jaccard", "hamming_loss", "exact_match")  # those that are defined for a single row


@name_arguments_in_errors()
def compare(
    systems: Mapping[str, System | Sequence[System]],
    dataset: DatasetSource,
    split: str = "test",
    *,
    dataset_config: str | None = None,
    decision: str | None = None,
    recall: float | None = None,
    threshold: float | None = None,
    resamples: int = DEFAULT_RESAMPLES,
) -> Report:
    """Compute each system's mean scores over its runs, and test its difference from the first system.

    >>> result = mmseq2set.compare({"set": ["runs/set-1", "runs/set-2"], "svm": "svm.csv"}, "mosei")
    >>> result["systems"]["svm"]["micro_f1"]["difference"]

    Args:
        systems: Each system's runs, by its name. A run is a model or a prediction file. Runs are paired in order.
        dataset: A prepared directory, a Hub id or a `DatasetDict`. A `Dataset` or `DataFrame` is itself the split.
        split: The split to score, or `all` for the rows of every split.
        dataset_config: One of the dataset's configs. Only its labels are scored.
        decision: A decision rule to use instead of each model's own.
        recall: Score the sets that contain this fraction of a row's true labels, on average.
        threshold: Score the labels whose probability is above this value.
        resamples: The number of bootstrap resamples, or 0 for no intervals.

    Returns:
        A JSON-serializable dict. `["systems"][name][metric]` has the `mean`, `spread` (standard deviation) and `runs`
        and, for all systems but the first, the `difference` with its `interval`, `p_over_runs` and `p_over_rows`.

    Raises:
        ValueError: If a system has no run or a repeated one, or predictions do not match the split.
    """
    check_resamples(resamples)
    sources_by_system = normalize_run_sources(systems)
    prepared, ground_truth = open_scored_split(dataset, split, dataset_config, chain(*sources_by_system.values()))
    runs_by_system = {
        name: [load_run(source, prepared, ground_truth, decision, recall, threshold) for source in sources]
        for name, sources in sources_by_system.items()
    }
    precision_modes = {
        name: [run.metadata.get("precision_mode") for run in runs] for name, runs in runs_by_system.items()
    }
    return compare_runs(runs_by_system, prepared, ground_truth, resamples) | {"precision_modes": precision_modes}


def load_run(
    source: System,
    dataset: PreparedData,
    ground_truth: GroundTruth,
    decision: str | None = None,
    recall: float | None = None,
    threshold: float | None = None,
) -> SplitPredictions:
    """Read a prediction file, or run a model with the given decision rule."""
    if is_prediction_file(source):
        return read_predictions(source, ground_truth)
    from .model_predictions import SplitPredictor

    logger.info("Scoring %s.", source if isinstance(source, str | Path) else "a model")
    predictor = SplitPredictor(source, dataset, ground_truth, decision=decision, recall=recall, threshold=threshold)
    return predictor.predict_split()


def compare_runs(
    runs_by_system: RunsBySystem, dataset: PreparedData, ground_truth: GroundTruth, resamples: int = DEFAULT_RESAMPLES
) -> Report:
    """Return the result of `compare` for each system's predictions, without `precision_modes`."""
    families = (run.metadata.get("label_families") for runs in runs_by_system.values() for run in runs)
    ground_truth = replace(ground_truth, label_families=next(filter(None, families), ground_truth.label_families))
    result = compare_rows(runs_by_system, ground_truth, resamples) | describe_split(dataset, ground_truth)
    result["resamples"] = resamples
    for key, subsets in ground_truth.get_label_sections().items():
        result[key] = {
            name: compare_rows(runs_by_system, subset, resamples, label_ids=label_ids)
            for name, (label_ids, subset) in subsets.items()
        }
    result["by_pattern"] = {
        pattern: compare_rows(runs_by_system, ground_truth, resamples, row_indices)
        for pattern, row_indices in group_rows_by_modalities(dataset, ground_truth).items()
    }
    result["confusion"] = {
        name: compute_confusion_matrices(np.stack([run.sets for run in runs]), ground_truth)
        for name, runs in runs_by_system.items()
    }
    return result


def normalize_run_sources(systems: Mapping[str, System | Sequence[System]]) -> dict[str, list[System]]:
    if not isinstance(systems, Mapping):
        raise ValueError("`systems` must map each system's name to its runs, as in {'mine': ['runs/1', 'runs/2']}.")
    runs_by_system = {name: list(runs) if isinstance(runs, list | tuple) else [runs] for name, runs in systems.items()}
    if not runs_by_system or not all(runs_by_system.values()):
        raise ValueError("`systems` needs at least one system, and each system at least one model or prediction file.")
    for name, runs in runs_by_system.items():
        if len({Path(run).resolve() if isinstance(run, str | Path) else id(run) for run in runs}) < len(runs):
            raise ValueError(f"The system {name!r} has the same run twice, which would understate its variance.")
    return runs_by_system


@dataclass
class _SystemScores:
    """One system's values of each metric, by its name."""

    by_run: dict[str, np.ndarray]  # [runs]
    by_row: dict[str, np.ndarray]  # [rows], averaged over the runs
    by_resample: dict[str, np.ndarray]  # [resamples], averaged over the runs; empty without resamples


def compare_rows(
    runs_by_system: RunsBySystem,
    ground_truth: GroundTruth,
    resamples: int,
    row_indices: RowSelection = ALL_ROWS,
    label_ids: np.ndarray | slice = slice(None),
) -> Report:
    """Compare the systems on `row_indices`. `label_ids` selects the labels of `ground_truth` from the predictions."""
    references = ground_truth.references[row_indices]
    group_ids = ground_truth.group_ids[row_indices]
    cell_counts = (references != IGNORE_INDEX).sum(1)
    sample = None
    system_scores = {}
    for name, all_runs in runs_by_system.items():
        runs = [run.select_cells(row_indices, label_ids) for run in all_runs]
        run_scores = [run.compute_scores(references) for run in runs]
        row_scores = [compute_row_counts(predictions=run.sets, references=references).compute_scores() for run in runs]
        resampled_scores = {}
        if resamples and len(runs_by_system) > 1:  # every system gets the same resamples
            sample = resample_counts([run.sets for run in runs], references, group_ids, resamples)
            resampled_scores = _average_over_runs(
                [
                    counts.compute_scores()
                    | resample_ranking_scores(run.probabilities, references, group_ids, resamples)
                    for run, counts in zip(runs, sample.counts, strict=True)
                ]
            )
        system_scores[name] = _SystemScores(_stack_runs(run_scores), _average_over_runs(row_scores), resampled_scores)

    reference_system = next(iter(system_scores.values()))

    def summarize_metric(system: _SystemScores, metric: str) -> Report:
        values = system.by_run[metric]
        summary: Report = {
            "mean": float(values.mean()),
            "spread": float(values.std(ddof=1)) if len(values) > 1 else None,
            "runs": values.tolist(),
        }
        if system is reference_system or metric not in reference_system.by_run:
            return summary
        reference_values = reference_system.by_run[metric]
        summary["difference"] = float(values.mean() - reference_values.mean())
        summary |= dict.fromkeys(("interval", "p_over_runs", "p_over_rows"))
        if sample is not None:
            summary["interval"] = sample.compute_difference_interval(
                system.by_resample[metric], reference_system.by_resample[metric]
            )
        # A system with one run, such as a deterministic one, is paired with every run of the other.
        if len(values) == len(reference_values) or 1 in (len(values), len(reference_values)):
            summary["p_over_runs"] = compute_paired_p_value(values, reference_values)
        if metric in ROW_MEAN_METRICS:
            weights = cell_counts if metric == "hamming_loss" else np.sign(cell_counts)
            summary["p_over_rows"] = compute_paired_p_value(
                system.by_row[metric], reference_system.by_row[metric], group_ids, weights
            )
        return summary

    return {
        "rows": ground_truth.count_annotated_rows(row_indices),
        "systems": {
            name: {metric: summarize_metric(system, metric) for metric in system.by_run}
            for name, system in system_scores.items()
        },
        "constant": ground_truth.compute_constant_scores(row_indices),
    }


def _stack_runs(runs: Sequence[Mapping[str, np.ndarray | float]]) -> dict[str, np.ndarray]:
    """Stack the values of each metric that every run has. A run without probabilities lacks the ranking metrics."""
    metrics = [metric for metric in runs[0] if all(metric in scores for scores in runs)]
    return {metric: np.array([scores[metric] for scores in runs]) for metric in metrics}


def _average_over_runs(runs: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {metric: values.mean(0) for metric, values in _stack_runs(runs).items()}

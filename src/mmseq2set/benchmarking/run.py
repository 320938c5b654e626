"""`benchmark`: tunes each system on validation, trains it with several seeds, and compares the results."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path

import torch

from ..data.dataset import DatasetSource, PreparedData, open_dataset
from ..evaluation.comparison import RunsBySystem, compare_rows, compare_runs, load_run, normalize_run_sources
from ..evaluation.formatting import METRIC_TITLES
from ..evaluation.ground_truth import GroundTruth, Report
from ..evaluation.pooling import POOLED_SPLIT
from ..evaluation.predictions import SplitPredictions, write_predictions
from ..evaluation.ranking import RANKING_METRICS
from ..evaluation.report import System
from ..evaluation.scored_split import open_scored_split
from ..features.extraction import encode_split
from ..model.errors import check_choice
from ..model.pretrained import resolve_device
from ..training.arguments import TrainingConfig, merge_settings
from ..training.model_setup import build_model_config
from ..training.sources import UNNAMED_DATASET, get_public_name
from ..utils.arguments import name_arguments_in_errors
from ..utils.files import check_output_path
from .folds import MAX_FOLDS, Fold, create_folds, pool_predictions
from .tables import check_table_paths, write_tables
from .trials import Settings, Trial, create_trials, escape_file_name, measure_costs
from .workers import RunFailure, WorkerPool

logger = logging.getLogger(__name__)

type Systems = Sequence[str | Path] | Mapping[str, str | Path | Settings]
type ScoredTrial = tuple[Trial, float | None]  # with its validation score, if it has one

DEFAULT_METRICS = ("micro_f1", "macro_f1", "jaccard", "exact_match", *RANKING_METRICS)
RESERVED_SETTINGS = ("seed", "output_dir", "overwrite_output_dir", "resume_from_checkpoint", "push_to_hub")
MAX_SEEDS = 100
MAX_JOBS = 100


@name_arguments_in_errors()
def benchmark(
    dataset: DatasetSource,
    systems: Systems,
    output_dir: str | Path,
    *,
    seeds: int = 3,
    settings: Settings | None = None,
    tune: Mapping[str, Sequence[object]] | None = None,
    scores: Sequence[str] = DEFAULT_METRICS,
    split: str | None = None,
    folds: int | None = None,
    leave_one_group_out: bool = False,
    dataset_config: str | None = None,
    jobs: int = 1,
    others: Mapping[str, System | Sequence[System]] | None = None,
    name: str = "table",
    overwrite: bool = False,
) -> Report:
    """Train each system with several seeds, and write their table. The same call resumes an interrupted benchmark.

    >>> mmseq2set.benchmark("mosei", ["default", "mult"], "runs/table", tune={"learning_rate": [3e-4, 1e-3]})
    >>> mmseq2set.benchmark("emodb", ["default"], "runs/emodb", leave_one_group_out=True)

    Args:
        dataset: A prepared directory, a Hub id or a `DatasetDict`. A `Dataset` or `DataFrame` is split at random.
        systems: Recipes, or for each system's name a recipe or arguments of `train`. Every system is tested against
            the first. Its runs go into a subdirectory that has its name, or its own `output_dir`.
        output_dir: The directory for the runs and the table.
        seeds: The number of runs of each system, which have the seeds 1 to `seeds`.
        settings: Training settings that override every system's.
        tune: Values to try for some settings. Each system keeps those with the best `scores[0]` on validation.
        scores: The table's metrics.
        split: The split to score, by default test. Cross-validation uses this split alone, by default `all` rows.
        folds: Cross-validate in this many folds of whole groups, and score the pooled predictions.
        leave_one_group_out: Cross-validate with one fold for each value of the dataset's `group`, such as a speaker.
        dataset_config: One of the dataset's configs.
        jobs: The number of runs to train in parallel, each in its own process.
        others: Further systems for the table that need no training, in the form that `compare` takes.
        name: The stem of the table's file names.
        overwrite: Also replace table files that were edited, or that no benchmark wrote.

    Returns:
        The result of `compare`, with each system's directories, tuned settings, size and speed under `runs`.
        Cross-validation adds each fold's scores under `by_fold`.

    Raises:
        ValueError: If an argument is invalid, a file would be replaced, or a system fails. In the last case, the
            table of the other systems has been written.
    """
    directory = Path(output_dir)
    settings = dict(settings or {})
    tune = dict(tune or {})
    _check_options(seeds, jobs, scores, tune)
    protocol = _get_protocol_name(folds, leave_one_group_out)
    check_table_paths(directory, name, overwrite=overwrite)
    if not isinstance(dataset, str | Path):
        # It is converted once, so that every run gets the same splits.
        dataset = open_dataset(dataset, dataset_config, split="train" if protocol else None)
    split = split or (POOLED_SPLIT if protocol else "test")
    prepared, ground_truth = open_scored_split(dataset, split, dataset_config)
    if split == POOLED_SPLIT and not protocol:
        raise ValueError(f"split={split!r} includes the training rows, so it needs `folds` or `leave_one_group_out`.")
    other_sources = normalize_run_sources(others) if others else {}
    fold_list = []
    if protocol:
        dataset_name = get_public_name(dataset) if isinstance(dataset, str | Path) else prepared.name or UNNAMED_DATASET
        fold_list = create_folds(replace(prepared, name=dataset_name), ground_truth, folds)

    arguments_by_system = _normalize_systems(systems)
    shared_arguments: Settings = {"dataset": dataset, "dataset_config": dataset_config}
    if protocol:
        # The starter was trained on the train splits of public corpora, whose rows a fold may hold out.
        shared_arguments = {"use_starter": False}
    if jobs > 1:
        shared_arguments["disable_tqdm"] = True
    trials = []
    for system, arguments in arguments_by_system.items():
        root = directory / arguments.pop("output_dir", escape_file_name(system)) / protocol
        trials += create_trials(system, merge_settings(shared_arguments | arguments, settings), tune, root, fold_list)
    for trial in trials:
        _check_trial(trial, seeds, split, overwrite)
    sample_dataset = fold_list[0].dataset if protocol else prepared  # to fill the cache, and to measure the costs
    if jobs > 1:
        _fill_feature_cache(trials, sample_dataset, "test" if protocol else split)

    with WorkerPool(jobs) as pool:
        validation_results = pool.map_runs(Trial.train_run, [(trial, 1) for trial in trials])
        scored_trials = [
            (trial, outcome.get(scores[0]))
            for trial, outcome in zip(trials, validation_results, strict=True)
            if not isinstance(outcome, RunFailure)
        ]
        best_trials = _select_best_trials(scored_trials, scores[0])
        # Seed 1 is trained already, so its short tasks go last and keep the workers evenly loaded.
        runs = [(trial, seed) for seed in range(seeds, 0, -1) for trial in chain(*best_trials.values())]
        predict_split = partial(Trial.predict_split, dataset=dataset, dataset_config=dataset_config, split=split)
        prediction_results = pool.map_runs(predict_split, runs)

    failures = [item.message for item in (*validation_results, *prediction_results) if isinstance(item, RunFailure)]
    runs_by_system = _collect_runs(runs, prediction_results, fold_list, ground_truth)
    finished_trials = {system: best_trials[system] for system in runs_by_system}
    for system, (trial, *_) in finished_trials.items():
        for seed, predictions in enumerate(runs_by_system[system], 1):
            write_predictions(trial.get_predictions_path(seed, split), predictions, ground_truth, overwrite=True)
    if finished_trials:
        for system, sources in other_sources.items():
            runs_by_system[system] = [load_run(source, prepared, ground_truth) for source in sources]
        result = compare_runs(runs_by_system, prepared, ground_truth)
        result |= {"scores": list(scores), "settings": settings, "tune": tune, "failures": failures}
        result["device"] = _describe_device(trials[0].training_config)
        result["leave_one_group_out"] = leave_one_group_out
        result["by_fold"] = {
            fold.name: compare_rows(runs_by_system, ground_truth, 0, fold.row_indices)
            | {"excluded_rows": fold.excluded_row_count}
            for fold in fold_list
        }
        result["runs"] = {
            system: _describe_runs(system_trials, scored_trials, seeds, split, sample_dataset)
            for system, system_trials in finished_trials.items()
        }
        write_tables(directory, name, result, overwrite=overwrite)

    missing_systems = [system for system in arguments_by_system if system not in finished_trials]
    if missing_systems:
        table_note = f" The table in {directory} has the other systems." if finished_trials else ""
        raise ValueError(f"There is no result for {', '.join(missing_systems)}.{table_note} {' '.join(failures[:3])}")
    return result


def _check_options(seeds: int, jobs: int, metrics: Sequence[str], tune: Mapping[str, Sequence[object]]) -> None:
    for name, value, maximum in (("seeds", seeds, MAX_SEEDS), ("jobs", jobs, MAX_JOBS)):
        if not 1 <= value <= maximum:
            raise ValueError(f"`{name}` must be from 1 to {maximum}; got {value}.")
    if not metrics:
        raise ValueError("`scores` needs at least one metric, such as micro_f1.")
    for metric in metrics:
        check_choice("score", metric, METRIC_TITLES)
    if tune and metrics[0] in RANKING_METRICS:
        raise ValueError(f"`tune` optimizes the first of `scores`, which cannot be {metrics[0]}. List another first.")
    for setting, values in tune.items():
        if not isinstance(values, list | tuple) or not values or len(set(map(str, values))) < len(values):
            raise ValueError(f"`tune` needs a list of distinct values for {setting}; got {values!r}.")


def _get_protocol_name(fold_count: int | None, leave_one_group_out: bool) -> str:
    """Return the name of the cross-validation's subdirectory, or "" without cross-validation."""
    if fold_count is None:
        return "leave-one-group-out" if leave_one_group_out else ""
    if leave_one_group_out:
        raise ValueError(f"`folds` and `leave_one_group_out` are mutually exclusive; got folds={fold_count}.")
    if not isinstance(fold_count, int) or not 2 <= fold_count <= MAX_FOLDS:
        raise ValueError(f"`folds` must be from 2 to {MAX_FOLDS}; got {fold_count!r}.")
    return f"{fold_count}-folds"


def _normalize_systems(systems: Systems) -> dict[str, Settings]:
    """Return each system's arguments of `train`, by its name."""
    if isinstance(systems, str | Path):
        systems = [systems]
    items = list(systems.items()) if isinstance(systems, Mapping) else [(Path(path).stem, path) for path in systems]
    names = [name for name, _ in items]
    if not names or not all(names) or len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"A benchmark needs at least one recipe, and a unique name for each; got {names}.")
    return {name: dict(value) if isinstance(value, Mapping) else {"recipe": value} for name, value in items}


def _check_trial(trial: Trial, seeds: int, split: str, overwrite: bool) -> None:
    """Raise a `ValueError` for an invalid setting, or for a file of the user's that predictions would replace."""
    for name in RESERVED_SETTINGS:
        if name in trial.arguments:
            raise ValueError(f"A benchmark sets `{name}` for each run. Remove it from the settings.")
    _ = trial.training_config  # validates the settings
    for seed in range(1, seeds + 1):
        path = trial.get_predictions_path(seed, split)
        has_run = path.exists() and any(path.parent.glob(f"**/seed{seed}/"))
        check_output_path(path, overwrite=overwrite or has_run)


def _fill_feature_cache(trials: Sequence[Trial], dataset: PreparedData, split: str) -> None:
    """Encode the dataset once for each choice of encoders, so that parallel runs do not all encode it."""
    cached_choices = set()
    for trial in trials:
        args = trial.training_config
        choice = repr([value for name, value in vars(args).items() if "encoder" in name or name == "modalities"])
        if args.init_from or choice in cached_choices:
            continue
        cached_choices.add(choice)
        config = build_model_config(args, dataset.schema, [dataset])
        for name in ("train", "validation", split):
            encode_split(dataset, name, config, skip_bad_media=args.skip_bad_media, training=name == "train")


def _select_best_trials(scored_trials: Sequence[ScoredTrial], metric: str) -> dict[str, list[Trial]]:
    """Return each system's trial with the best validation score. A run on too few rows has no score, and ranks last.

    Each fold chooses on its own, since the validation rows of the other folds include its held-out rows.
    """
    sign = -1 if metric == "hamming_loss" else 1
    candidates = defaultdict(list)
    for trial, score in scored_trials:
        objective = -math.inf if score is None else sign * score
        candidates[trial.system, trial.fold and trial.fold.fold_number].append((objective, trial))
    best_trials = defaultdict(list)
    for (system, _), fold_candidates in candidates.items():
        if len(fold_candidates) > 1 and all(objective == -math.inf for objective, _ in fold_candidates):
            logger.warning(
                "%s has too few rows or groups for a validation score, so `tune` keeps its first values.", system
            )
        best_trials[system].append(max(fold_candidates, key=itemgetter(0))[1])
    return best_trials


def _collect_runs(
    runs: Sequence[tuple[Trial, int]],
    results: Sequence[SplitPredictions | RunFailure],
    folds: Sequence[Fold],
    ground_truth: GroundTruth,
) -> RunsBySystem:
    """Return the predictions by seed, pooled over `folds`, of each system that has them for every seed and fold."""
    successes: dict[str, dict[int, list[SplitPredictions]]] = defaultdict(dict)
    for (trial, seed), result in zip(runs, results, strict=True):
        fold_runs = successes[trial.system].setdefault(seed, [])
        if not isinstance(result, RunFailure):
            fold_runs.append(result)
    return {
        system: [
            pool_predictions(folds, fold_runs, len(ground_truth.ids)) if folds else fold_runs[0]
            for _, fold_runs in sorted(runs_by_seed.items())
        ]
        for system, runs_by_seed in successes.items()
        if all(len(fold_runs) == max(1, len(folds)) for fold_runs in runs_by_seed.values())
    }


def _describe_runs(
    best_trials: Sequence[Trial],
    scored_trials: Sequence[ScoredTrial],
    seed_count: int,
    split: str,
    dataset: PreparedData,
) -> Report:
    """Return one system's entry of `runs`. `best_trials` has one trial for each fold, and `dataset` is the first's."""
    first_trial = best_trials[0]
    seeds = range(1, seed_count + 1)
    choice = first_trial.tuned_settings
    if first_trial.fold:
        choice = {setting: [trial.tuned_settings[setting] for trial in best_trials] for setting in choice}
    return {
        "folders": [str(trial.get_run_directory(seed)) for seed in seeds for trial in best_trials],
        "predictions": [str(first_trial.get_predictions_path(seed, split)) for seed in seeds],
        "choice": choice,
        "trials": [
            trial.tuned_settings | ({"fold": trial.fold.name} if trial.fold else {}) | {"validation": score}
            for trial, score in scored_trials
            if trial.system == first_trial.system
        ],
        **measure_costs(first_trial.load_model(1), dataset, first_trial.training_config),
    }


def _describe_device(args: TrainingConfig) -> str:
    device = resolve_device("cpu" if args.use_cpu else None)
    if device.type == "cpu":
        return f"the CPU (threads: {torch.get_num_threads()})"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type

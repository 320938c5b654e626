"""`train`: a whole run, from data sets to a checkpoint.

1. `sources` opens the data sets, `model_setup` builds the model's config, and `strategy` selects the strategy.
2. `features.extraction.encode_split` runs the frozen encoders over each row, once.
3. The network strategy runs `loop.TrainingLoop`, in which `step.StepRunner` samples the row, collates it and passes it
   to the model's `forward`. The probe strategy, `linear_probe`, pools its features and fits them with `stacking`.
4. Either gives a model and held-out probabilities. `TrainingRun.finish_model` calibrates, records and saves it.
"""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers.trainer_callback import EarlyStoppingCallback

from .. import __version__
from ..checkpoints import load_model
from ..data.dataset import DatasetSource, PreparedData
from ..data.generated import GENERATED_SCHEMA, compute_true_marginals
from ..data.schema import Modality
from ..evaluation.metrics import set_scores
from ..evaluation.thresholds import compute_best_micro_f1
from ..features.dataset import EncodedDataset
from ..features.extraction import encode_split
from ..features.runner import predict_dataset
from ..hub.card import MIN_VALIDATION_ROWS
from ..hub.models import prepare_model_repo, push_model
from ..model.conversion import check_not_ensemble
from ..model.encoders import EncoderRegistry
from ..model.errors import check_choice
from ..model.modeling_mms2s import MMS2SModel
from ..utils.arguments import name_arguments_in_errors
from .accelerator import create_accelerator, run_on_main_process
from .arguments import Settings, TrainingConfig, merge_settings, read_recipe
from .calibration import (
    HeldOutResult,
    HeldOutSplit,
    Scores,
    average_scores,
    calibrate_model,
    fit_modality_recall_thresholds,
    predict_held_out,
)
from .checkpointing import OutputDirectory, Record, check_unchanged, get_default_output_dir, get_recorded_settings
from .combination import select_probe_trainer
from .linear_probe import LinearProbeTrainer
from .loop import SELECTION_METRICS, Callback, TrainingLoop, TrainingState
from .model_setup import (
    build_model_config,
    copy_model,
    create_model,
    find_present_modalities,
    initialize_from_data,
    remove_absent_modalities,
    warn_about_unknown_characters,
)
from .sources import (
    UNNAMED_DATASET,
    describe_ancestors,
    describe_data,
    get_dataset_label_groups,
    get_public_name,
    measure_longest_recording,
    merge_schemas,
    open_sources,
)
from .step import LossFunction, StepRunner
from .strategy import Strategy, check_held_out_splits, select_probe_splits, select_strategy

logger = logging.getLogger(__name__)

ACCURATE_RECIPE = "accurate"

# The settings that say how to build a model, and so conflict with passing one.
MODEL_SETTINGS = (
    "init_from",
    "preset",
    "decoder",
    "modalities",
    "encoders",
    "tuned_layers",
    "lora_rank",
    "text_encoder",
    "encoder_size",
    "audio_encoder",
    "image_encoder",
    "video_encoder",
)


@dataclass
class TrainingResult:
    """The outcome of `train`.

    Attributes:
        model: The best model.
        output_dir: The directory that holds it.
        scores: Its validation scores, averaged over the data sets, or a probe's cross-validation scores. They are
            empty if a probe had too few rows for an estimate.
        scores_by_dataset: The same for each data set.
    """

    model: MMS2SModel
    output_dir: Path
    scores: Scores
    scores_by_dataset: dict[str, Scores] = field(default_factory=dict)


@name_arguments_in_errors(TrainingConfig)
def train(
    dataset: DatasetSource | Sequence[DatasetSource] | None = None,
    recipe: str | Path | None = None,
    *,
    loss: LossFunction | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: object,
) -> TrainingResult:
    """Train a model on one or several data sets.

    >>> result = mmseq2set.train("generated", output_dir="runs/first", max_steps=2)
    >>> result.model.config.decision
    'threshold'

    Args:
        dataset: A prepared directory, a Hub id, a `DatasetDict`, a `Dataset` or a `DataFrame`, or a list of those.
        recipe: A YAML file of settings, or the name of a built-in recipe.
        loss: Replaces `output.loss`. It gets the model's output and the [rows, labels] labels.
        callbacks: Instances of transformers' `TrainerCallback`.
        settings: Fields of `TrainingConfig`, which override `recipe`. `model` may also be an `MMS2SModel`, of which
            a copy is trained.

    Returns:
        The best model, its directory and its scores.

    Raises:
        ValueError: If a setting or the data is invalid, or `output_dir` holds files that must not be replaced.
        KeyboardInterrupt: After SIGINT or SIGTERM. `resume_from_checkpoint` continues the run.
    """
    user_model = _pop_user_model(settings)
    if any(isinstance(callback, EarlyStoppingCallback) or callback is EarlyStoppingCallback for callback in callbacks):
        raise ValueError(
            "train has its own early stopping. Set early_stopping_patience instead of EarlyStoppingCallback."
        )
    datasets = []
    if dataset is not None:
        datasets = list(dataset) if isinstance(dataset, list | tuple) else [dataset]
        settings["dataset"] = [source if isinstance(source, str | Path) else UNNAMED_DATASET for source in datasets]
    saved_settings: Settings = {}
    if settings.get("resume_from_checkpoint"):
        resumed_directory = OutputDirectory(str(settings["resume_from_checkpoint"]))
        if not recipe and len(settings) == 1 and resumed_directory.is_finished:
            logger.info("The run in %s has already finished.", resumed_directory.path)
            return _build_result(load_model(resumed_directory.path), resumed_directory.path)
        saved_settings = resumed_directory.load_arguments()
    recipe_settings = merge_settings(saved_settings, read_recipe(recipe) if recipe else {})
    args = TrainingConfig.from_recipe(None, **merge_settings(recipe_settings, settings))
    check_choice("metric_for_best_model", args.metric_for_best_model, SELECTION_METRICS)

    sources = open_sources(datasets or args.datasets, args.dataset_config)
    modality_kinds = {modality.kind for modality in _select_modalities(args, sources)}
    if recipe == ACCURATE_RECIPE and modality_kinds == {"features"}:
        logger.info("The data has no raw input and so no encoder to fine-tune. The default settings apply.")
        args = TrainingConfig.from_recipe(None, **merge_settings({"estimate_time": True} | saved_settings, settings))
    run = TrainingRun(args, sources, user_model, loss, callbacks)
    model = run.execute()
    if run.accelerator.is_main_process and [data.schema is GENERATED_SCHEMA for data in sources.values()] == [True]:
        _log_generated_data_bound(model, *sources.values())
    return _build_result(model, run.directory.path)


def _select_modalities(args: TrainingConfig, sources: Mapping[str, PreparedData]) -> list[Modality]:
    modalities = [modality for data in sources.values() for modality in data.schema.modalities]
    return [modality for modality in modalities if not args.modalities or modality.name in args.modalities]


def _pop_user_model(settings: Settings) -> MMS2SModel | None:
    if not isinstance(settings.get("model"), MMS2SModel):
        return None
    for name in MODEL_SETTINGS:
        if settings.get(name):
            raise ValueError(f"{name} says how to build a model, but `model` is already one. Omit one of them.")
    return settings.pop("model")


def _build_result(model: MMS2SModel, directory: Path) -> TrainingResult:
    run = model.config.run or {}
    if "cross_validation" in run:
        logger.info("The model is in %s.", directory)
    else:
        logger.info("The best model, from step %d, is in %s.", run["best_step"], directory)
    scores_by_dataset = {record["dataset"]: record["validation"] for record in run.get("datasets", [run])}
    return TrainingResult(model, directory, run["validation"], scores_by_dataset)


def _log_generated_data_bound(model: MMS2SModel, data: PreparedData) -> None:
    dataset = encode_split(data, "test", model.config)
    score = set_scores(predictions=predict_dataset(model, dataset).sets, references=dataset.labels)["micro_f1"]
    bound = compute_best_micro_f1(compute_true_marginals(data.split("test")), dataset.labels)
    logger.info("Test micro-F1 on generated data: %.3f. The best possible is %.3f.", score, bound)


@dataclass
class TrainedModel:
    """What either strategy gives to `TrainingRun.finish_model`.

    Attributes:
        held_out: The uncalibrated predictions for each data set's held-out rows.
        record: The run record, without the scores.
        probe_trainer: The trainer, if the model is a linear probe.
    """

    model: MMS2SModel
    held_out: dict[str, HeldOutSplit]
    record: Record
    probe_trainer: LinearProbeTrainer | None = None


class TrainingRun:
    """One run of `train`. Every process creates and executes it, and only the main one writes files."""

    def __init__(
        self,
        args: TrainingConfig,
        sources: dict[str, PreparedData],
        user_model: MMS2SModel | None,
        loss_function: LossFunction | None,
        callbacks: Sequence[Callback],
    ) -> None:
        if user_model and args.init_from:
            raise ValueError("`model` and init_from are mutually exclusive. Omit one of them.")
        self.sources = sources
        self.user_model = user_model
        self.loss_function = loss_function
        self.callbacks = callbacks
        self.parent = load_model(args.init_from, "cpu") if args.init_from else user_model
        parent_config = self.parent.config if self.parent else None
        if parent_config:
            check_not_ensemble(parent_config)
        if user_model:
            self.config = user_model.config
        else:
            self.config = build_model_config(args, merge_schemas(sources), sources.values(), parent_config)

        loop_arguments = {"model": user_model, "loss": loss_function, "callbacks": callbacks}
        loop_argument_names = [name for name, value in loop_arguments.items() if value]
        self.strategy = select_strategy(args, sources, self.config, self.parent, loop_argument_names)
        if self.parent and self.strategy.name != "probe":
            check_held_out_splits(self.parent, sources)
        self.accelerator: Accelerator = create_accelerator(args, self.config, loss_function is not None)
        self.directory = OutputDirectory(
            self.run_on_main(lambda: args.output_dir or get_default_output_dir(args.datasets[0]))
        )
        accumulation_steps = args.gradient_accumulation_steps or self.accelerator.gradient_accumulation_steps
        self.args = replace(args, output_dir=str(self.directory.path), gradient_accumulation_steps=accumulation_steps)
        process_count = 1 if self.strategy.name == "probe" else self.accelerator.num_processes
        self.settings = get_recorded_settings(self.args, self.config, sources, process_count)

    def run_on_main[Result](self, function: Callable[[], Result]) -> Result:
        return run_on_main_process(self.accelerator, function)

    def execute(self) -> MMS2SModel:
        """Train, save and optionally push the model, and return it as loaded from the checkpoint."""
        args = self.args
        directory = self.directory
        with ExitStack() as stack:
            self.run_on_main(lambda: directory.check_writable(args))
            if args.push_to_hub:
                self.run_on_main(self._prepare_repo)
            self.run_on_main(lambda: stack.enter_context(directory.acquire_lock()))
            stack.callback(self._finish_trackers)
            if args.resume_from_checkpoint and self.run_on_main(lambda: directory.is_finished):
                self.run_on_main(self._check_checkpoint_run)
                logger.info("The run in %s has already finished.", directory.path)
            else:
                self._train_model(self.run_on_main(self._begin_or_resume))
                self.run_on_main(directory.end_run)
            if args.push_to_hub:
                self.run_on_main(self._push_model)
            self.accelerator.wait_for_everyone()
        self.accelerator.free_memory()
        return self.run_on_main(lambda: load_model(directory.path, "cpu")).to(self.accelerator.device)

    def _check_checkpoint_run(self) -> None:
        """Check that the run to resume wrote the directory's checkpoint, unless it began by overwriting that one."""
        run_record = self.directory.load_run_record()
        if not run_record or self.directory.load_arguments():
            return
        if "members" in run_record:
            raise ValueError(f"{self.directory.path} holds an ensemble, which cannot resume. Resume each of its runs.")
        check_unchanged(run_record["settings"], self.settings, self.directory.path)

    def _begin_or_resume(self) -> Record | None:
        """Return the saved state of the run to resume, or else mark the beginning of a new run."""
        saved_state = self.directory.load_state() if self.args.resume_from_checkpoint else None
        if saved_state:
            check_unchanged(saved_state["settings"], self.settings, self.directory.path)
            logger.info("Resuming at step %d.", saved_state["progress"]["step"])
            return saved_state
        if self.args.resume_from_checkpoint:
            self._check_checkpoint_run()
            logger.info("The run in %s saved no state, so it starts from the beginning.", self.directory.path)
        self.directory.begin_run(self.args)
        return None

    def _train_model(self, saved_state: Record | None) -> None:
        strategy = self.strategy
        if saved_state and strategy.name == "probe":  # Earlier versions selected the network more often.
            strategy = Strategy("network", "the resumed run began as a network")
        description = "a network, a linear probe or their combination" if strategy.name == "compare" else strategy.name
        logger.info("Strategy: %s (%s).", description, strategy.reason)
        network = None if strategy.name == "probe" else self.train_network(saved_state)

        def select_and_finish() -> None:
            probe = None if strategy.name == "network" else self.fit_probe(network)
            trained_model = probe or network
            assert trained_model is not None
            self.finish_model(trained_model)

        self.run_on_main(select_and_finish)

    def train_network(self, saved_state: Record | None) -> TrainedModel | None:
        """Run the training loop on every process. The main process returns the best model, and the others None."""
        args = self.args
        accelerator = self.accelerator
        train_datasets, validation_datasets = self._encode_splits()
        dataset = EncodedDataset.concatenate(list(train_datasets.values()), self.config.modality_names)
        empty_row_count = int((~dataset.lengths.any(1)).sum())
        if empty_row_count:
            logger.warning("%d training rows have no modality. They count only towards the prior.", empty_row_count)

        torch.manual_seed(args.seed)
        model = copy_model(self.user_model, args) if self.user_model else create_model(self.config, self.parent)
        model.to(accelerator.device)
        if not saved_state:
            initialize_from_data(model, dataset)
        record = self._start_record(model, "network", ["train"], train_datasets, validation_datasets, self.parent)
        runner = StepRunner(model, dataset, args, accelerator, self.loss_function)
        state = TrainingState()
        if saved_state:
            self.run_on_main(lambda: self._check_data_counts(saved_state, record))
            runner.load_state_dict(saved_state["optimisation"])
            state = TrainingState.from_dict(saved_state["progress"])
        best_model = runner.averaged_model

        def save_state() -> None:
            new_state = {"settings": self.settings, "progress": state.to_dict(), "optimisation": runner.state_dict()}
            self.run_on_main(lambda: self.directory.save_state(new_state))

        def save_best_model(results: dict[str, HeldOutResult]) -> None:
            progress = {"best_step": state.best_step, "history": state.history, "finished": False}
            best_model.config.run = _add_scores(record, results) | progress
            self.run_on_main(lambda: self.directory.save_checkpoint(best_model))

        if args.report_to:
            accelerator.project_configuration.logging_dir = str(self.directory.path / "logs")
            accelerator.init_trackers("mmseq2set", {name: str(value) for name, value in self.settings.items()})
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        logger.info(
            "Training %s parameters on %s rows, on %s.", f"{parameter_count:,}", f"{len(dataset):,}", model.device
        )
        label_groups = get_dataset_label_groups(self.sources, self.config)
        TrainingLoop(
            runner, state, validation_datasets, label_groups, save_state, save_best_model, self.callbacks
        ).run()

        if not accelerator.is_main_process:
            return None
        best_model.load_state_dict(state.best_weights)
        held_out = {
            name: predict_held_out(best_model, validation_dataset, label_groups[name], args.per_device_eval_batch_size)
            for name, validation_dataset in validation_datasets.items()
        }
        return TrainedModel(best_model, held_out, record | {"best_step": state.best_step, "history": state.history})

    def _encode_splits(self) -> tuple[dict[str, EncodedDataset], dict[str, EncodedDataset]]:
        """Encode each data set's train and validation split, and drop the modalities that no training row has."""
        config = self.config
        encoders = EncoderRegistry(config.modalities)

        def encode_sources(split: str) -> dict[str, EncodedDataset]:
            options = {"skip_bad_media": self.args.skip_bad_media, "training": split == "train"}
            return {
                name: encode_split(data, split, config, self.accelerator, encoders=encoders, **options)
                for name, data in self.sources.items()
            }

        train_datasets = encode_sources("train")
        validation_datasets = encode_sources("validation")
        present_names = find_present_modalities(config, train_datasets.values())
        if not self.user_model:
            remove_absent_modalities(config, present_names)
            for datasets in (train_datasets, validation_datasets):
                for name, dataset in datasets.items():
                    datasets[name] = dataset.select_modalities(present_names)
        return train_datasets, validation_datasets

    def _check_data_counts(self, saved_state: Record, record: Record) -> None:
        """Compare the row and label counts with the checkpoint. A state of version 0.1 has no data fingerprint."""
        saved_record = self.directory.load_run_record() or {}
        if saved_record.get("settings") == saved_state["settings"]:
            check_unchanged(saved_record, {key: record[key] for key in ("rows", "support")}, self.directory.path)

    def fit_probe(self, network: TrainedModel | None) -> TrainedModel | None:
        """Fit and cross-validate a linear probe. Return None if `network` is clearly better on the validation split."""
        [(name, data)] = self.sources.items()
        trainer: LinearProbeTrainer | None
        if network:
            trainer = select_probe_trainer(data, self.args, self.parent, network.model, network.held_out[name])
        else:
            trainer = LinearProbeTrainer(data, select_probe_splits(data), self.args, self.parent, self.config)
        if trainer is None:
            return None
        held_out = {name: trainer.cross_validate()}
        model = trainer.fit_model()
        datasets = {name: trainer.dataset}
        held_out_datasets = {name: held_out[name].dataset}
        record = self._start_record(model, "probe", trainer.splits, datasets, held_out_datasets, trainer.parent)
        return TrainedModel(model, held_out, record | {"best_step": 0, "history": []}, trainer)

    def finish_model(self, trained: TrainedModel) -> None:
        """Calibrate the model on its held-out rows, record the run in its config, and save it."""
        model = trained.model
        results = calibrate_model(model, trained.held_out, self.args.calibrate)
        fit_modality_recall_thresholds(model.config, trained.held_out, results)
        record = _add_scores(trained.record, results)
        record["finished"] = True
        out_of_fold = None
        if trained.probe_trainer:
            [name] = results
            record |= trained.probe_trainer.summarize_cross_validation(trained.held_out[name], results[name])
            out_of_fold = trained.probe_trainer.collect_out_of_fold(results[name])
        elif record["rows"]["validation"] < MIN_VALIDATION_ROWS:
            logger.warning(
                "The %d validation rows selected the checkpoint, but are too few to estimate its score.",
                record["rows"]["validation"],
            )
        model.config.run = record
        self.directory.save_checkpoint(model, out_of_fold)

    def _start_record(
        self,
        model: MMS2SModel,
        strategy_name: str,
        train_splits: list[str],
        train_datasets: Mapping[str, EncodedDataset],
        held_out_datasets: Mapping[str, EncodedDataset],
        parent: MMS2SModel | None,
    ) -> Record:
        """Return the run record without its scores, and store the longest training recording in the model's config."""
        warn_about_unknown_characters(model, self.sources.values())
        durations = [
            measure_longest_recording(data, train_splits, train_datasets[name]) for name, data in self.sources.items()
        ]
        model.config.max_recording_seconds = max(durations) or None

        record = describe_data(self.sources, train_datasets, held_out_datasets)
        record |= {"version": __version__, "strategy": strategy_name, "settings": self.settings}
        if len(self.sources) > 1:
            record["datasets"] = [
                describe_data({name: data}, train_datasets, held_out_datasets) for name, data in self.sources.items()
            ]
        if parent and self.args.init_from:
            record["parents"] = describe_ancestors(get_public_name(self.args.init_from), parent.config)
        elif parent and parent.config.run:
            record["parents"] = describe_ancestors("a given model" if self.user_model else "starter", parent.config)
        return record

    def _get_repo_id(self) -> str:
        return self.args.hub_model_id or self.directory.path.resolve().name

    def _prepare_repo(self) -> None:
        """Fail before training if the push would fail."""
        args = self.args
        config = copy.deepcopy(self.config)
        if self.strategy.name == "probe":
            config.decoder = "probe"
        prepare_model_repo(
            config,
            self._get_repo_id(),
            private=args.hub_private_repo,
            overwrite=args.overwrite_output_dir,
            dataset_name=" + ".join(self.sources),
        )

    def _push_model(self) -> None:
        args = self.args
        push_model(
            self.directory.path, self._get_repo_id(), private=args.hub_private_repo, overwrite=args.overwrite_output_dir
        )

    def _finish_trackers(self) -> None:
        """`Accelerator.end_training` would also destroy the process group, which a later run in the script needs."""
        for tracker in self.accelerator.trackers:
            tracker.finish()


def _add_scores(record: Record, results: dict[str, HeldOutResult]) -> Record:
    record = record | {"validation": average_scores(results)}
    if "datasets" in record:
        record["datasets"] = [entry | {"validation": results[entry["dataset"]].scores} for entry in record["datasets"]]
    return record

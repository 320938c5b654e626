"""The training loop of the network strategy: steps, validation, early stopping, callbacks and signals."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm
from transformers.trainer_callback import (
    CallbackHandler,
    DefaultFlowCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)

from ..evaluation.metrics import set_scores
from ..features.dataset import EncodedDataset
from .accelerator import run_on_main_process
from .calibration import HeldOutResult, Scores, average_scores, calibrate_model, compute_brier_loss, predict_held_out
from .step import StepRunner

logger = logging.getLogger(__name__)

type Callback = TrainerCallback | type[TrainerCallback]

SYNCHRONIZATION_STEPS = 10  # The most steps between two reads of the loss and of the processes' stop requests.
MIN_RELATIVE_IMPROVEMENT = 5e-4  # A smaller improvement still gives a new best model, but does not delay stopping.
DEFAULT_EARLY_STOPPING_EVALUATIONS = 4
MIN_EVAL_STEPS = 50
MAX_EVAL_STEPS = 250
# Above this many weights a resumable state has gigabytes, so it is saved at most once in `MIN_SAVE_SECONDS`.
LARGE_MODEL_WEIGHTS = 50_000_000
MIN_SAVE_SECONDS = 300
OPTIMIZER_OVERHEAD = 1.15  # A whole step, relative to its forward and backward passes.
CALIBRATED_METRIC = "calibrated_brier_loss"
SELECTION_METRICS = (
    "brier_loss",
    CALIBRATED_METRIC,
    "loss",
    *set_scores(predictions=np.ones((1, 1)), references=np.ones((1, 1))),
)


@dataclass
class TrainingState:
    """The progress of a run, and the averaged model's weights at its best validation."""

    step: int = 0
    evaluations_without_improvement: int = 0
    history: list[Scores] = field(default_factory=list)
    best_step: int = 0
    best_scores: Scores = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def to_dict(self) -> dict[str, object]:
        """Return the state with the keys of `training_state.pt`."""
        return {
            "step": self.step,
            "stale": self.evaluations_without_improvement,
            "history": self.history,
            "best": {"step": self.best_step, "scores": self.best_scores, "weights": self.best_weights},
        }

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        best = state["best"]
        return cls(
            step=state["step"],
            evaluations_without_improvement=state["stale"],
            history=state["history"],
            best_step=best.get("step", 0),
            best_scores=best.get("scores", {}),
            best_weights=best.get("weights", {}),
        )


class TrainingLoop:
    """Runs steps until the schedule ends or validation stops improving. Every process runs it.

    Args:
        runner: Runs each step.
        state: Where to start. The loop updates it.
        validation_datasets: The validation rows of each data set.
        label_groups: Each data set's single-label groups that the model does not have.
        save_state: Saves a resumable state.
        save_best_model: Saves `runner.averaged_model`, given its validation results.
        callbacks: They get the `TrainingConfig` as `args`. Of `control`, only `should_training_stop` is obeyed.
    """

    def __init__(
        self,
        runner: StepRunner,
        state: TrainingState,
        validation_datasets: Mapping[str, EncodedDataset],
        label_groups: Mapping[str, Sequence[list[int]]],
        save_state: Callable[[], None],
        save_best_model: Callable[[dict[str, HeldOutResult]], None],
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.runner = runner
        self.state = state
        self.validation_datasets = validation_datasets
        self.label_groups = label_groups
        self.save_state = save_state
        self.save_best_model = save_best_model
        self.args = runner.args
        self.accelerator = runner.accelerator
        self.eval_steps = self._resolve_eval_steps()
        self.early_stopping_evaluations = self._resolve_early_stopping_evaluations()

        # The handler warns if it starts without `DefaultFlowCallback`, whose work this loop does itself.
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *callbacks], runner.model, None, runner.optimizer, runner.scheduler
        )
        self.callback_handler.remove_callback(DefaultFlowCallback)
        self.control = TrainerControl()
        self.trainer_state = TrainerState(
            max_steps=runner.total_steps,
            is_local_process_zero=self.accelerator.is_local_main_process,
            is_world_process_zero=self.accelerator.is_main_process,
        )

    def _resolve_eval_steps(self) -> int:
        sampler = self.runner.sampler
        if self.args.eval_strategy == "epoch":
            return sampler.steps_per_epoch
        validation_row_count = sum(map(len, self.validation_datasets.values()))
        max_steps = max(MAX_EVAL_STEPS, 3 * validation_row_count // sampler.rows_per_step)
        return self.args.eval_steps or min(max(sampler.steps_per_epoch, MIN_EVAL_STEPS), max_steps)

    def _resolve_early_stopping_evaluations(self) -> int:
        if self.args.early_stopping_patience is not None:
            return self.args.early_stopping_patience
        if not self.runner.is_fine_tuning:
            return DEFAULT_EARLY_STOPPING_EVALUATIONS
        # Fine-tuned layers overfit a small data set quickly, so they get at most two epochs to improve.
        evaluations_in_two_epochs = math.ceil(2 * self.runner.sampler.steps_per_epoch / self.eval_steps)
        return min(DEFAULT_EARLY_STOPPING_EVALUATIONS, max(2, evaluations_in_two_epochs))

    @property
    def epoch(self) -> float:
        return self.state.step / self.runner.sampler.steps_per_epoch

    @property
    def is_complete(self) -> bool:
        has_stopped_early = 0 < self.early_stopping_evaluations <= self.state.evaluations_without_improvement
        return has_stopped_early or self.state.step >= self.runner.total_steps

    def run(self) -> None:
        """Train to the end.

        Raises:
            KeyboardInterrupt: After SIGINT or SIGTERM, once the state is saved.
            ValueError: If the loss or the weights are not finite.
        """
        args = self.args
        state = self.state
        if args.estimate_time:
            self._log_expected_time()
        is_large = sum(parameter.numel() for parameter in self.runner.parameters) > LARGE_MODEL_WEIGHTS
        next_save_time = time.monotonic() + MIN_SAVE_SECONDS * is_large
        is_bar_hidden = args.disable_tqdm or not self.accelerator.is_main_process
        progress_bar = tqdm(
            desc="Training",
            total=self.runner.total_steps,
            initial=state.step,
            disable=is_bar_hidden or None,  # None hides it unless stderr is a terminal.
            leave=False,
        )
        is_single_process = self.accelerator.num_processes == 1
        losses = []
        self._call_callbacks("on_train_begin")
        with progress_bar, logging_redirect_tqdm([logging.getLogger("mmseq2set")]), _catch_signals() as interrupt:
            while not self.is_complete:
                self._call_callbacks("on_step_begin")
                losses.append(self.runner.run_step(state.step))
                state.step += 1
                progress_bar.update()
                self._call_callbacks("on_step_end")

                should_evaluate = state.step % self.eval_steps == 0 or state.step == self.runner.total_steps
                should_save = should_evaluate or state.step % args.save_steps == 0
                should_log = state.step % args.logging_steps == 0
                stop_requests = [interrupt.is_set(), self.control.should_training_stop]
                # Several processes must all synchronize at the same steps, so their stop requests wait for one.
                is_scheduled = should_save or should_log or state.step % SYNCHRONIZATION_STEPS == 0
                if not is_scheduled and not (is_single_process and any(stop_requests)):
                    continue

                loss, is_interrupted, should_stop = self._synchronize_processes(losses, stop_requests)
                losses = []
                progress_bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                if should_log:
                    self._log_loss(loss)
                best_results = self._evaluate_model() if should_evaluate or should_stop else None
                if should_save and is_large:
                    is_due = time.monotonic() >= next_save_time and not self.is_complete
                    should_save = run_on_main_process(self.accelerator, partial(bool, is_due))
                if should_save or is_interrupted:
                    self.save_state()
                    next_save_time = time.monotonic() + MIN_SAVE_SECONDS
                    self._call_callbacks("on_save")
                if best_results:
                    self.save_best_model(best_results)
                if is_interrupted:
                    logger.warning("Stopped. Pass --resume_from_checkpoint %s to continue.", args.output_dir)
                    raise KeyboardInterrupt
                if should_stop or (is_single_process and should_evaluate and self.control.should_training_stop):
                    break
        self._call_callbacks("on_train_end")

    def _log_expected_time(self) -> None:
        runner = self.runner
        step_count = runner.total_steps - self.state.step
        validation_steps = sum(map(len, self.validation_datasets.values())) / runner.sampler.rows_per_step
        # A forward pass is about a third of a step.
        step_equivalents = step_count * OPTIMIZER_OVERHEAD + (step_count / self.eval_steps + 2) * validation_steps / 3
        minutes = math.ceil(step_equivalents * runner.estimate_step_seconds() / 60)
        duration = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"
        advice = (
            " A GPU, or a smaller --encoder_size, is faster."
            if minutes > 30 and runner.model.device.type == "cpu"
            else ""
        )
        logger.info("Expected time: about %s, for %s steps.%s", duration, f"{step_count:,}", advice)

    def _synchronize_processes(self, losses: list[Tensor], stop_requests: list[bool]) -> tuple[float, bool, bool]:
        """Return the mean loss and whether any process made each stop request, with one wait for the device."""
        mean_loss = torch.stack(losses).float().mean()
        weight_norm = torch.nn.utils.get_total_norm(self.runner.parameters).detach().float()
        request_flags = [torch.full_like(mean_loss, request) for request in stop_requests]
        totals = self.accelerator.reduce(torch.stack([mean_loss, weight_norm, *request_flags]), "sum").tolist()
        loss, total_weight_norm, interrupt_count, stop_count = totals
        self._check_finite(loss + total_weight_norm)
        return loss, interrupt_count > 0, stop_count > 0

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            message = f"The loss is not finite by step {self.state.step}. Lower --learning_rate."
            if self.state.best_scores:
                message += f" The best checkpoint so far is kept in {self.args.output_dir}."
            raise ValueError(message)

    def _log_loss(self, loss: float) -> None:
        learning_rate = self.runner.scheduler.get_last_lr()[-1]
        self.accelerator.log({"train/loss": loss, "train/learning_rate": learning_rate}, self.state.step)
        self._call_callbacks("on_log", logs={"loss": loss, "learning_rate": learning_rate})

    def _evaluate_model(self) -> dict[str, HeldOutResult] | None:
        """Calibrate and score the averaged model. Return its results if they are the best so far."""
        model = self.runner.averaged_model
        state = self.state
        batch_size = self.args.per_device_eval_batch_size
        splits = {
            name: predict_held_out(model, dataset, self.label_groups[name], batch_size, self.accelerator)
            for name, dataset in self.validation_datasets.items()
        }
        results = calibrate_model(model, splits, self.args.calibrate)
        scores = average_scores(results)
        self._check_finite(scores["loss"])

        metric = self.args.metric_for_best_model
        if metric == CALIBRATED_METRIC:
            losses = [compute_brier_loss(results[name].probabilities, splits[name].dataset.targets) for name in splits]
            scores[metric] = float(np.mean(losses))
        improvement = math.inf
        if state.best_scores:
            sign = -1 if metric.endswith("loss") else 1
            improvement = sign * (scores[metric] - state.best_scores[metric])
        if improvement > MIN_RELATIVE_IMPROVEMENT * abs(scores[metric]):
            state.evaluations_without_improvement = 0
        else:
            state.evaluations_without_improvement += 1
        is_best = improvement > 0
        if is_best:
            state.best_step = state.step
            state.best_scores = scores
            state.best_weights = {name: weight.to("cpu", copy=True) for name, weight in model.state_dict().items()}
        state.history.append({"step": state.step, "epoch": round(self.epoch, 2), **scores})

        self.accelerator.log({f"validation/{name}": score for name, score in scores.items()}, state.step)
        self._call_callbacks("on_evaluate", metrics={f"eval_{name}": score for name, score in scores.items()})
        self._log_scores("validation", scores, " (best)" if is_best else "")
        if len(results) > 1:
            for name, result in results.items():
                self._log_scores(name, result.scores)
        return results if is_best else None

    def _log_scores(self, title: str, scores: Scores, suffix: str = "") -> None:
        metric_names = dict.fromkeys(["loss", "micro_f1", "macro_f1", self.args.metric_for_best_model])
        summary = ", ".join(f"{name} {scores[name]:.4f}" for name in metric_names)
        logger.info("Epoch %.1f, %s: %s%s", self.epoch, title, summary, suffix)

    def _call_callbacks(self, event: str, **kwargs: object) -> None:
        self.trainer_state.global_step = self.state.step
        self.trainer_state.epoch = self.epoch
        self.control = self.callback_handler.call_event(event, self.args, self.trainer_state, self.control, **kwargs)


@contextmanager
def _catch_signals() -> Iterator[threading.Event]:
    """Convert SIGINT and SIGTERM to an event, so that the loop stops between two steps."""
    interrupt = threading.Event()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, lambda *_: interrupt.set())
    try:
        yield interrupt
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

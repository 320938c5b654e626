"""One optimizer step: sampling its rows, the forward and backward passes, and the moving average of the weights."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import get_scheduler

from ..features.dataset import EncodedDataset, split_by_group
from ..model.configuration_mms2s import ModalityConfig
from ..model.errors import remap_row_errors
from ..model.modeling_mms2s import MMS2SModel, MMS2SOutput
from .allocator import retain_freed_memory
from .arguments import TrainingConfig
from .compilation import compile_text_model
from .gradient_checkpointing import GradientCheckpointing

DEFAULT_EPOCHS = 20
DEFAULT_STEPS = 3000
FINE_TUNING_EPOCHS = 4  # The same two for fine-tuning under a decaying rate, within `DEFAULT_EPOCHS`.
FINE_TUNING_STEPS = 2000
TRIAL_STEPS = 5
MAX_TRIAL_SECONDS = 10
MIN_AVERAGING_STEPS = 100
DEFAULT_BATCH_SIZE = 64
FINE_TUNING_BATCH_SIZE = 32  # A pretrained encoder has a low learning rate, and so needs more steps.
MAX_WINDOW_DROPOUT = 0.1  # Enough for a model with context windows to also learn texts without any.

type LossFunction = Callable[[MMS2SOutput, Tensor], Tensor]


class SampledBatch(NamedTuple):
    """One process's rows for one forward pass."""

    row_indices: np.ndarray
    dropped_modalities: np.ndarray  # [rows, modalities]
    loss_weight: float  # The batch's fraction of the step's rows.


class CollatedBatch(NamedTuple):
    sample: SampledBatch
    inputs: dict[str, Tensor]
    labels: Tensor


@dataclass(frozen=True, eq=False)
class StepSampler:
    """Samples each step's rows from the seed and the step number alone, so that a run can resume at any step.

    A step's gradient is the same however its rows are divided among processes and accumulated batches.
    """

    is_present: np.ndarray  # [rows, modalities]
    batch_size: int
    accumulation_steps: int
    process_count: int
    modality_dropout: float
    seed: int
    context_indices: tuple[int, ...] = ()  # The context modalities, which are never all that a row keeps.
    window_ids: np.ndarray | None = None  # Rows that share a context window are in one step, and lose it together.

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.accumulation_steps * self.process_count

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.is_present) / self.rows_per_step)

    def sample_batches(self, step: int, process_index: int) -> Iterator[SampledBatch]:
        """Yield the `accumulation_steps` batches of one process."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        row_indices = _plan_epoch(self, epoch)[step_in_epoch]
        rng = np.random.default_rng([self.seed, 1, step])
        dropped = drop_modalities(self.is_present[row_indices], self.modality_dropout, rng, self.context_indices)
        step_size: float = len(row_indices)
        if self.window_ids is not None:
            step_size = len(self.is_present) / self.steps_per_epoch  # Steps differ in size, and rows count equally.
            dropped[:, self.context_indices] = self._drop_windows(self.window_ids[row_indices], rng)
        shards = np.array_split(np.arange(len(row_indices)), self.accumulation_steps * self.process_count)
        for shard in shards[process_index :: self.process_count]:
            # Every process must join every backward pass, so an empty shard gets a row of weight 0.
            positions = shard if len(shard) else np.array([0])
            yield SampledBatch(row_indices[positions], dropped[positions], len(shard) / step_size)

    def _drop_windows(self, window_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return [rows, 1] booleans that are True for the rows of the windows that lose their context and speakers."""
        distinct_ids, inverse = np.unique(window_ids, return_inverse=True)
        return (rng.random(len(distinct_ids)) < min(self.modality_dropout, MAX_WINDOW_DROPOUT))[inverse, None]


@lru_cache(maxsize=1)
def _plan_epoch(sampler: StepSampler, epoch: int) -> list[np.ndarray]:
    """Return the rows of each step of an epoch."""
    rng = np.random.default_rng([sampler.seed, 0, epoch])
    row_count = len(sampler.is_present)
    # Steps are of equal size, since a last step of two rows would move the weights as far as a full one.
    starts = row_count * np.arange(1, sampler.steps_per_epoch) // sampler.steps_per_epoch
    if sampler.window_ids is None:
        return np.split(rng.permutation(row_count), starts)
    # A step begins where a window does. No chunk is larger than a step, so no step is empty.
    max_chunk_size = row_count // sampler.steps_per_epoch
    groups = split_by_group(sampler.window_ids)
    chunks = [chunk for group in groups for chunk in np.array_split(group, math.ceil(len(group) / max_chunk_size))]
    chunks = [chunks[index] for index in rng.permutation(len(chunks))]
    chunk_starts = np.cumsum([0, *map(len, chunks)])
    return np.split(np.concatenate(chunks), chunk_starts[np.searchsorted(chunk_starts, starts, "right") - 1])


def drop_modalities(
    is_present: np.ndarray, rate: float, rng: np.random.Generator, context_indices: tuple[int, ...] = ()
) -> np.ndarray:
    """Return the [rows, modalities] mask to drop. Each row keeps one modality, if possible not a context."""
    random_values = rng.random(is_present.shape)
    is_context = np.isin(np.arange(is_present.shape[1]), context_indices)
    priorities = np.where(is_present, random_values - is_context, -2)
    return is_present & (random_values < rate) & (priorities < priorities.max(1, keepdims=True))


class StepRunner:
    """Runs the optimizer steps of `model` on `dataset`, without waiting for the device.

    Attributes:
        averaged_model: The moving average of `model`, which is the one to validate and save.
        total_steps: The length of the run, unless it stops early.
        prefetch: Whether a thread collates the next step's batches during a step. On a CPU it would gain nothing.
    """

    def __init__(
        self,
        model: MMS2SModel,
        dataset: EncodedDataset,
        args: TrainingConfig,
        accelerator: Accelerator,
        loss_function: LossFunction | None = None,
    ) -> None:
        self.model = model.to(accelerator.device).train()  # A pretrained submodule may be in evaluation mode.
        self.dataset = dataset
        self.args = args
        self.accelerator = accelerator
        self.loss_function = loss_function
        self.is_fine_tuning = any(modality.is_tuned for modality in model.config.modalities)
        if self.is_fine_tuning and accelerator.device.type == "cpu":
            retain_freed_memory()
        self.prefetch = accelerator.device.type != "cpu"
        self._prefetched: dict[int, Future[list[CollatedBatch]]] = {}

        modality_kinds = [model.config.get_modality(name).kind for name in dataset.columns]
        default_batch_size = FINE_TUNING_BATCH_SIZE if self.is_fine_tuning else DEFAULT_BATCH_SIZE
        self.sampler = StepSampler(
            is_present=dataset.lengths > 0,
            batch_size=args.per_device_train_batch_size or default_batch_size,
            accumulation_steps=args.gradient_accumulation_steps or accelerator.gradient_accumulation_steps,
            process_count=accelerator.num_processes,
            modality_dropout=args.modality_dropout,
            seed=args.seed,
            context_indices=tuple(index for index, kind in enumerate(modality_kinds) if kind == "context"),
            window_ids=dataset.window_ids,
        )
        self.total_steps = _count_total_steps(args, self.sampler.steps_per_epoch, self.is_fine_tuning)
        self.averaging_steps = args.averaging_epochs * max(self.sampler.steps_per_epoch, MIN_AVERAGING_STEPS)
        self.averaged_model = copy.deepcopy(model).requires_grad_(False) if self.averaging_steps else model

        self.checkpointing = GradientCheckpointing(model, dataset, args.gradient_checkpointing)
        if args.torch_compile and accelerator.device.type != "cpu":
            self._compile_text_encoders()

        optimizer = torch.optim.AdamW(
            self._create_parameter_groups(), betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon, fused=True
        )
        warmup_steps = args.warmup_steps * self.total_steps if args.warmup_steps < 1 else args.warmup_steps
        # The scheduler is not prepared, since Accelerate would then advance it once for each process.
        self.scheduler = get_scheduler(args.lr_scheduler_type, optimizer, round(warmup_steps), self.total_steps)
        self.prepared_model, self.optimizer = accelerator.prepare(model, optimizer)

        self.parameters = list[Tensor](model.parameters())
        self._averaged_parameters = list[Tensor](self.averaged_model.parameters())
        self._optimized_parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # A custom module may have buffers that training updates, such as a batch normalization's statistics.
        self._buffer_names = [name for name, _ in model.named_buffers() if not name.startswith("backbones.")]

    def _compile_text_encoders(self) -> None:
        for modality, backbone in zip(self.model.config.modalities, self.model.backbones, strict=True):
            if modality.kind == "text" and backbone.tuned is not None:
                max_length = self.model.encoders[modality.name].segment_length
                compile_text_model(backbone.tuned, max_length, use_cuda_graphs=self.sampler.accumulation_steps == 1)

    def _create_parameter_groups(self) -> list[dict[str, object]]:
        args = self.args
        learning_rate = args.learning_rate
        if learning_rate is None:
            learning_rate = 1e-3 * min(1, 128 / self.model.config.hidden_size)
        encoder_rates: dict[Tensor, float] = {}
        for modality, backbone in zip(self.model.config.modalities, self.model.backbones, strict=True):
            if modality.encoder and backbone.tuned is not None:
                encoder_rate = args.encoder_learning_rate
                if encoder_rate is None:
                    encoder_rate = _get_default_encoder_learning_rate(modality)
                encoder_rates |= dict.fromkeys(backbone.tuned.parameters(), encoder_rate)

        groups = defaultdict(list)
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and not name.startswith("head.prior."):  # `fit_prior` has fitted the prior.
                weight_decay = args.weight_decay if parameter.dim() > 1 else 0.0
                groups[encoder_rates.get(parameter, learning_rate), weight_decay].append(parameter)
        return [
            {"params": parameters, "lr": group_rate, "weight_decay": weight_decay}
            for (group_rate, weight_decay), parameters in groups.items()
        ]

    def run_step(self, step: int) -> Tensor:
        """Run the step with the 0-based number `step`, and return this process's part of its loss, on the device."""
        prefetched = self._prefetched.pop(step, None)
        batches = prefetched.result() if prefetched else self._collate_batches(step)
        if not self.prefetch:
            return self._optimize_model(step, batches)
        # The thread is joined before the step returns, so it never shares a tokenizer with validation.
        with ThreadPoolExecutor(max_workers=1) as executor:
            self._prefetched = {step + 1: executor.submit(self._collate_batches, step + 1)}
            return self._optimize_model(step, batches)

    def estimate_step_seconds(self) -> float:
        """Return the duration of a step, from the forward and backward passes of a few that change no weight."""
        seconds_per_step = []
        for step in range(TRIAL_STEPS):
            start_time = time.perf_counter()
            batches = self._collate_batches(step)
            for batch in batches:
                loss = self._run_model(self.model, batch).loss
                gradients = torch.autograd.grad(loss, self._optimized_parameters, materialize_grads=True)
                torch.nn.utils.get_total_norm(gradients).item()  # This waits for the device.
            step_fraction = sum(batch.sample.loss_weight for batch in batches) * self.sampler.process_count
            seconds_per_step.append((time.perf_counter() - start_time) / max(step_fraction, 0.5))
            if step and sum(seconds_per_step) > MAX_TRIAL_SECONDS:
                break
        return float(np.median(seconds_per_step[1:]))  # The first step also loads kernels and allocates memory.

    def _collate_batches(self, step: int) -> list[CollatedBatch]:
        batches = []
        for sample in self.sampler.sample_batches(step, self.accelerator.process_index):
            with remap_row_errors(self.dataset.ids):
                inputs = self.dataset.collate(sample.row_indices, sample.dropped_modalities)
            labels = torch.as_tensor(self.dataset.targets[sample.row_indices], dtype=torch.float32)
            batches.append(CollatedBatch(sample, inputs, labels))
        return batches

    def _optimize_model(self, step: int, batches: list[CollatedBatch]) -> Tensor:
        accelerator = self.accelerator
        # Seeding each step means that a saved state needs no random number generator.
        seed_sequence = np.random.SeedSequence([self.args.seed, step, accelerator.process_index])
        torch.manual_seed(seed_sequence.generate_state(1)[0])
        if not self.model.training:
            self.prepared_model.train()

        # DDP averages the gradients over the processes, and `backward` divides by the launcher's accumulation steps.
        loss_scale = accelerator.num_processes * accelerator.gradient_accumulation_steps
        losses = []
        for batch in batches:
            with nullcontext() if batch is batches[-1] else accelerator.no_sync(self.prepared_model):
                loss = self._compute_loss(batch) * batch.sample.loss_weight
                accelerator.backward(loss * loss_scale)
            losses.append(loss.detach())

        if self.args.max_grad_norm:
            accelerator.unscale_gradients()
            supports_foreach = accelerator.device.type != "mps"
            torch.nn.utils.clip_grad_norm_(
                self._optimized_parameters, self.args.max_grad_norm, foreach=supports_foreach
            )
        self.optimizer.step()
        self.scheduler.step()
        for parameter in self.parameters:
            parameter.grad = None
        if self.averaging_steps:
            self._update_average(step)
        return torch.stack(losses).sum()

    def _run_model(self, model: torch.nn.Module, batch: CollatedBatch) -> Any:
        self.checkpointing.configure_model(batch.sample.row_indices)
        if self.args.torch_compile:
            torch.compiler.cudagraph_mark_step_begin()
        with remap_row_errors(self.dataset.ids), remap_row_errors(batch.sample.row_indices):
            return model(**batch.inputs, labels=batch.labels)

    def _compute_loss(self, batch: CollatedBatch) -> Tensor:
        output = self._run_model(self.prepared_model, batch)
        if self.loss_function:
            return self.loss_function(output, batch.labels.to(self.accelerator.device, non_blocking=True))
        return output.loss

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        """Update the average in one operator call. `AveragedModel` would make several for each parameter."""
        span = max(1, min(self.averaging_steps, 1 + step / 3))  # Short at first, to forget the random initialization.
        torch._foreach_lerp_(self._averaged_parameters, self.parameters, 1 / span)
        for name in self._buffer_names:
            self.averaged_model.get_buffer(name).copy_(self.model.get_buffer(name))

    def _get_stateful_objects(self) -> dict[str, Any]:
        objects = {
            "model": self.model,
            "averaged": self.averaged_model,
            "optimizer": self.optimizer,
            "schedule": self.scheduler,
        }
        if self.accelerator.scaler:
            objects["scaler"] = self.accelerator.scaler
        return objects

    def state_dict(self) -> dict[str, object]:
        return {name: stateful.state_dict() for name, stateful in self._get_stateful_objects().items()}

    def load_state_dict(self, state: dict[str, object]) -> None:
        for name, stateful in self._get_stateful_objects().items():
            if name in state:  # Only a run that began in float16 has a scaler.
                stateful.load_state_dict(state[name])


def _count_total_steps(args: TrainingConfig, steps_per_epoch: int, is_fine_tuning: bool) -> int:
    if args.max_steps > 0:
        return args.max_steps
    if args.num_train_epochs:
        return max(1, round(args.num_train_epochs * steps_per_epoch))
    if is_fine_tuning and args.lr_scheduler_type in ("linear", "cosine"):
        return max(FINE_TUNING_EPOCHS * steps_per_epoch, min(FINE_TUNING_STEPS, DEFAULT_EPOCHS * steps_per_epoch))
    return max(1, DEFAULT_EPOCHS * steps_per_epoch, DEFAULT_STEPS)


def _get_default_encoder_learning_rate(modality: ModalityConfig) -> float:
    """The updates of many layers, and of wide ones, add up. So the rate falls with their number and width."""
    encoder = modality.encoder
    assert encoder is not None
    if encoder.lora_rank:
        return 3e-4
    if encoder.tuned_layers == "all":
        return min(1e-4, 2.5e-5 * (768 / modality.size) ** 2) if modality.kind == "text" else 3e-5
    return 1.5e-4 * min(1, 6 / encoder.tuned_layers)

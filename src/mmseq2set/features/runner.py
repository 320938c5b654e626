"""The one loop that runs a model over an `EncodedDataset`, for validation, evaluation and prediction."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..model.cpu_kernels import allows_bfloat16, allows_int8
from ..model.decision_rules import DecisionRule
from ..model.errors import remap_row_errors
from ..model.modeling_mms2s import MMS2SModel
from ..model.precision import use_prediction_precision, uses_autocast
from .dataset import EncodedDataset, batch_by_group, batch_by_length

if TYPE_CHECKING:
    from accelerate import Accelerator

MAX_BATCH_POSITIONS = {"cpu": 8192, "accelerator": 131_072}
MAX_BATCH_ROWS = {"cpu": 128, "accelerator": 2048}
MAX_BATCH_LABELS = 1 << 18  # rows times labels, which bounds the memory of the search
WINDOW_TOKEN_COST = 1 / 16  # in positions. Rows share the tokens of a context window, and the head does not read them.


@dataclass
class Predictions:
    """A model's output for some rows, in their order."""

    probabilities: np.ndarray  # [rows, labels]
    sets: np.ndarray  # [rows, labels] booleans: the predicted labels
    log_probs: np.ndarray  # [rows], of the reference labels; NaN unless requested
    coverage: np.ndarray  # [rows]
    confidence: np.ndarray  # [rows]
    top_sets: np.ndarray  # [rows] lists of (label names, probability), the most probable first
    modality_mask: np.ndarray  # [rows, modalities] booleans: the modalities that were present


def get_precision(model: MMS2SModel) -> str:
    """Return the lowest precision that the model predicts in: "int8", "bfloat16", or the dtype of its weights."""
    encoders = [modality.encoder for modality in model.config.modalities if modality.encoder]
    is_cpu = model.device.type == "cpu"
    if is_cpu and any(encoder.int8 for encoder in encoders) and allows_int8():
        return "int8"
    if uses_autocast(model) or (encoders and not is_cpu and allows_bfloat16(model.device.type)):
        return "bfloat16"
    return str(model.dtype).removeprefix("torch.")


def _plan_batches(
    model: MMS2SModel, dataset: EncodedDataset, row_indices: np.ndarray, dropped: np.ndarray, batch_size: int | None
) -> list[np.ndarray]:
    device_kind = "cpu" if model.device.type == "cpu" else "accelerator"
    max_rows = batch_size or min(MAX_BATCH_ROWS[device_kind], MAX_BATCH_LABELS // len(model.config.labels))
    max_positions = MAX_BATCH_POSITIONS[device_kind]
    lengths = dataset.lengths[row_indices] * ~dropped
    if dataset.window_ids is None:
        return list(batch_by_length(lengths.sum(1), max_rows, max_positions))
    is_in_window = [model.config.get_modality(name).is_in_context_window for name in dataset.columns]
    costs = (lengths @ np.where(is_in_window, WINDOW_TOKEN_COST, 1)).astype(np.int64)
    return list(batch_by_group(costs, dataset.window_ids[row_indices], max_rows, max_positions))


def iterate_batches(
    model: MMS2SModel,
    dataset: EncodedDataset,
    *,
    row_indices: np.ndarray | None = None,
    dropped_modalities: Collection[str] = (),
    batch_size: int | None = None,
    shard: slice = slice(None),
) -> Iterator[tuple[np.ndarray, dict[str, Tensor]]]:
    """Yield `(indices, inputs)` for batches of rows of similar length. `indices` index `row_indices`.

    Args:
        model: The model whose device sets the size of a batch.
        dataset: The rows.
        row_indices: The rows to batch. The default is all.
        dropped_modalities: The modalities to treat as absent.
        batch_size: The maximum number of rows in a batch.
        shard: Selects this process's batches.
    """
    row_indices = np.arange(len(dataset)) if row_indices is None else row_indices
    dropped = dataset.get_modality_mask(dropped_modalities)
    for indices in _plan_batches(model, dataset, row_indices, dropped, batch_size)[shard]:
        with remap_row_errors(dataset.ids):
            inputs = dataset.collate(row_indices[indices], dropped)
        yield indices, inputs


@torch.no_grad()
def predict_dataset(
    model: MMS2SModel,
    dataset: EncodedDataset,
    decision: str | DecisionRule | None = None,
    *,
    row_indices: np.ndarray | None = None,
    dropped_modalities: Collection[str] = (),
    top_k: int = 0,
    with_log_probs: bool = False,
    batch_size: int | None = None,
    accelerator: "Accelerator | None" = None,
) -> Predictions:
    """Run `model.generate_set` over a data set, and leave the model in evaluation mode.

    Args:
        model: The model.
        dataset: The rows.
        decision: A decision rule or its name. The default is the model's.
        row_indices: The rows to predict. The default is all.
        dropped_modalities: The modalities to treat as absent.
        top_k: The number of most probable sets to list.
        with_log_probs: Whether to compute the log probability of the data set's labels.
        batch_size: The maximum number of rows in a batch. The default suits the device.
        accelerator: Its processes share the batches, and each returns all predictions.

    Raises:
        RowError: With the id of a row that has invalid features.
    """
    if model.training:
        model.eval()
    row_indices = np.arange(len(dataset)) if row_indices is None else row_indices
    if not len(row_indices):
        no_labels = np.zeros((0, len(model.config.labels)))
        return Predictions(no_labels, no_labels.astype(bool), *np.zeros((5, 0)))
    if not with_log_probs:
        # All rows with no modality get the prior, so the first of them stands for the others.
        is_empty = dataset.lengths[row_indices] @ ~dataset.get_modality_mask(dropped_modalities) == 0
        row_indices = np.where(is_empty, row_indices[is_empty.argmax()], row_indices)
    distinct_rows, inverse = np.unique(row_indices, return_inverse=True)

    shard = slice(accelerator.process_index, None, accelerator.num_processes) if accelerator else slice(None)
    batches = iterate_batches(
        model,
        dataset,
        row_indices=distinct_rows,
        dropped_modalities=dropped_modalities,
        batch_size=batch_size,
        shard=shard,
    )
    results = []
    with use_prediction_precision(model):
        for indices, inputs in batches:
            batch_rows = distinct_rows[indices]
            labels = torch.from_numpy(dataset.labels[batch_rows]) if with_log_probs else None
            with remap_row_errors(dataset.ids), remap_row_errors(batch_rows):
                output = model.generate_set(decision, top_k, labels=labels, **inputs)  # type: ignore[arg-type]
            results.append([indices, *_convert_to_arrays(output)])
    if accelerator:
        from accelerate.utils import gather_object

        results = gather_object(results)
    indices, *columns = (np.concatenate(column) for column in zip(*results, strict=True))
    order = indices.argsort()[inverse]
    return Predictions(*(column[order] for column in columns))


def _convert_to_arrays(output: Any) -> list[np.ndarray]:
    """Return the fields of `Predictions` for the `SetOutput` of one batch, with one transfer from the device."""
    row_count, label_count = output.probabilities.shape
    log_probs = output.coverage * torch.nan if output.log_probs is None else output.log_probs
    scalars = torch.stack([log_probs, output.coverage, output.confidence], 1)
    table = torch.cat([output.probabilities.float(), output.multi_hot, scalars, output.modality_mask], 1).cpu().numpy()
    probabilities, sets, scalar_columns, modality_mask = np.split(table, np.cumsum([label_count, label_count, 3]), 1)
    top_sets = (list(zip(*row, strict=True)) for row in zip(output.top_sets, output.top_set_probabilities, strict=True))
    return [probabilities, sets > 0, *scalar_columns.T, np.fromiter(top_sets, object, row_count), modality_mask > 0]

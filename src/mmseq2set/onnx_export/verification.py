"""Compares the predictions of an export with those of its model, on the CPU in float32."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from ..data.dataset import PreparedData, open_dataset
from ..data.schema import MEDIA_KINDS
from ..features.dataset import Column
from ..features.extraction import encode_rows
from ..features.runner import iterate_batches
from ..inference.inputs import read_rows
from ..inference.pipeline import PredictionOptions
from ..inference.rows import Row, build_rows
from ..media.audio_encoder import AudioEncoder
from ..media.vision_encoder import VisionEncoder
from ..model.backbone import Backbone
from ..model.configuration_mms2s import ModalityConfig
from ..model.context_windows import CONTEXT, get_context_values
from ..model.errors import remap_row_errors
from ..model.modeling_mms2s import MMS2SModel
from .predict import ExportedModel

BATCH_ROWS = 64
EXAMPLE_TEXTS = (
    "Wow!",
    " We won the game today. ",
    "Thank you, but I was so very sad that we didn\x92t win.",
    "¿Qué? 我很害怕 😱",
)
EXAMPLE_DURATIONS = (0.01, 0.8, 1.5, 2.3)


class Agreement(NamedTuple):
    """The result of comparing an export with its model.

    Attributes:
        rows: The number of rows compared.
        same_labels: The fraction of rows that get the same labels.
        largest_difference: The largest absolute difference of any probability.
    """

    rows: int
    same_labels: float
    largest_difference: float


def generate_rows(model: MMS2SModel) -> list[Row]:
    """Return seeded rows of many lengths: complete rows, then each modality alone, then each absent, then none."""
    rng = np.random.default_rng(0)
    modalities = model.config.modalities
    patterns = [modalities] * len(EXAMPLE_TEXTS)
    patterns += [[modality] for modality in modalities]
    patterns += [[other for other in modalities if other is not modality] for modality in modalities]
    patterns.append([])
    return [
        {modality.name: _generate_value(model, modality, row_index, rng) for modality in pattern}
        for row_index, pattern in enumerate(patterns)
    ]


def _generate_value(model: MMS2SModel, modality: ModalityConfig, row_index: int, rng: np.random.Generator) -> object:
    variant = row_index % len(EXAMPLE_TEXTS)
    if modality.kind == "features":
        backbones = (module for module in model.modules() if isinstance(module, Backbone))
        backbone = next(backbone for backbone in backbones if backbone.name == modality.name)
        scale = backbone.scale.numpy()
        z_scores = rng.normal(size=(1 + 5 * variant, modality.size))
        return (backbone.mean.numpy() + z_scores / np.where(scale, scale, 1)).astype(np.float32)
    encoder = model.encoders[modality.name]
    if modality.kind == "text":
        repetitions = encoder.segment_length // 4 if row_index == 1 else 1  # One text spans several windows.
        return EXAMPLE_TEXTS[variant] * repetitions
    if modality.name == CONTEXT and modality.is_in_context_window and variant % 2:
        texts = list(EXAMPLE_TEXTS[:2]) * (encoder.segment_length // 8 if variant == 3 else 1)  # more than one window
        return {"texts": texts, "speakers": texts[::-1], "index": len(texts) // 2}
    if modality.kind == "context":
        return list(EXAMPLE_TEXTS[: variant + 1])
    if isinstance(encoder, AudioEncoder):
        return rng.normal(0, 0.1, int(EXAMPLE_DURATIONS[variant] * encoder.sampling_rate)).astype(np.float32)
    width, height = cast(VisionEncoder, encoder).image_size
    return rng.integers(0, 256, (1 + variant // 3, height, width, 3), np.uint8)


def read_validation_rows(model: MMS2SModel, dataset: str | Path | PreparedData) -> Iterator[Row]:
    """Return the validation rows of a prepared data set as an export takes them, with their media decoded."""

    def decode_row(row: Row) -> Row:
        if model.config.has_context_windows:
            row = row | {CONTEXT: get_context_values([row])[0]}
        decoded_row = {name: row[name] for name in model.config.modality_names if row.get(name) is not None}
        for name, value in decoded_row.items():
            if model.config.get_modality(name).kind in MEDIA_KINDS:
                with remap_row_errors([row["id"]]):
                    (decoded_row[name],) = model.encoders[name].preprocess_rows([value])
        return decoded_row

    options = PredictionOptions(split="validation", out_of_fold=False)
    return map(decode_row, read_rows(open_dataset(dataset), model, options))


def measure_agreement(model: MMS2SModel, exported_model: ExportedModel, rows: Iterable[Row]) -> Agreement:
    """Predict `rows` with a model and with its export, and compare the results."""
    has_same_labels = []
    differences = []
    for batch in batched(rows, BATCH_ROWS):
        expected = _compute_probabilities(model, batch)
        actual = exported_model.compute_probabilities([exported_model.encode_row(row) for row in batch])
        differences.append(np.abs(actual - expected).max())
        has_same_labels += [
            np.array_equal(exported_model.apply_thresholds(actual_row), exported_model.apply_thresholds(expected_row))
            for actual_row, expected_row in zip(actual, expected, strict=True)
        ]
    return Agreement(len(has_same_labels), float(np.mean(has_same_labels)), float(np.max(differences)))


@torch.no_grad()
def _compute_probabilities(model: MMS2SModel, rows: Sequence[Row]) -> np.ndarray:
    """Return the model's [rows, labels] probabilities. Texts are normalized as in the pipeline."""
    media_names = [modality.name for modality in model.config.modalities if modality.kind in MEDIA_KINDS]
    rows_without_media = build_rows([row | dict.fromkeys(media_names) for row in rows], model.config)
    dataset = encode_rows(model, list(rows_without_media))
    for name in media_names:
        column = Column.from_arrays([row.get(name) for row in rows], model.encoders[name].input_name)
        dataset = dataset.replace_column(name, column)
    probabilities = np.zeros((len(rows), len(model.config.labels)), np.float32)
    for row_indices, inputs in iterate_batches(model, dataset):
        probabilities[row_indices] = model(**inputs, return_dict=True).probabilities.numpy()
    return probabilities

"""Turns rows, or a split of prepared data, into an `EncodedDataset`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from ..data.schema import IGNORE_INDEX, MEDIA_KINDS, Modality
from ..model.backbone import parse_inputs
from ..model.configuration_mms2s import MMS2SConfig, ModalityConfig
from ..model.context_windows import (
    CONTEXT,
    CONTEXT_WINDOW,
    TEXT,
    find_shared_windows,
    get_context_values,
    serialize_windows,
    tokenize_conversation,
)
from ..model.encoders import EncoderRegistry, PretrainedEncoder
from ..model.errors import RowError, remap_row_errors
from ..model.modeling_mms2s import MMS2SModel
from ..model.padding import RowArray
from ..model.processing_mms2s import get_row_values, is_raw, to_feature_arrays
from ..model.text_encoder import ContextIndex, TextEncoder
from .dataset import Column, EncodedDataset, batch_by_length

if TYPE_CHECKING:
    from accelerate import Accelerator
    from datasets import Dataset

    from ..data.arrays import RaggedArray
    from ..data.dataset import PreparedData

logger = logging.getLogger(__name__)

MIN_QUANTIZED_ROWS = 2000  # the features of fewer training rows take little disk space
CONTEXT_CHUNK_SIZE = 256
WINDOW_CHUNK_ROWS = 8192
MAX_CHUNK_TOKENS = 1 << 18

# "read" adds nothing to the cache. "training" is "write", but may store the tokens of many texts in 4 bits.
type CacheMode = Literal["off", "read", "write", "training"]


def encode_rows(
    model: MMS2SModel,
    rows: Sequence[Mapping[str, Any]],
    *,
    cache: CacheMode = "off",
    skipped: dict[int, str] | None = None,
) -> EncodedDataset:
    """Encode rows of raw values or feature arrays for `model`. The result has no labels, and its ids are "0", "1", ...

    Args:
        model: The model whose modalities and encoders apply.
        rows: For each row, its values by modality name.
        cache: How to use the feature cache.
        skipped: If a dict, unreadable media files count as absent, and it receives the error of each such row.

    Raises:
        RowError: With the index of a row that has an invalid value.
    """
    columns = {}
    for modality in model.config.modalities:
        values = get_row_values(rows, modality)
        if modality.is_in_context_window:
            values = get_context_values(rows) if modality.name == CONTEXT else values
            columns[modality.name] = _encode_conversation(model.encoders, modality.name, values)
            continue
        if modality.encoder is None or all(value is None for value in values):
            _check_no_raw_values(modality, values)
            columns[modality.name] = Column.from_arrays(to_feature_arrays(modality, values))
            continue
        for row_index, value in enumerate(values):
            if value is not None and not is_raw(value):
                raise RowError(
                    row_index,
                    f"{modality.name} is of the type {type(value).__name__}, but this model reads only raw "
                    f"{modality.kind}, through its own encoder {modality.encoder.model}.",
                )
        encoder = model.encoders[modality.name]
        encoder.device = model.device
        columns[modality.name] = encode_column(encoder, modality.kind, values, cache, skipped=skipped)
    dataset = EncodedDataset([str(row_index) for row_index in range(len(rows))], np.zeros((len(rows), 0)), columns)
    return _add_window_ids(dataset, model.encoders) if model.config.has_context_windows else dataset


def _encode_conversation(encoders: EncoderRegistry, name: str, values: Sequence[Any]) -> Column:
    """Tokenize the context or the speaker of a model with context windows."""
    rows = tokenize_conversation(encoders, name, values)
    lengths = np.array([0 if row is None else sum(map(len, row)) for row in rows], np.int64)
    return replace(Column.from_arrays(rows, TextEncoder.input_name), lengths=lengths)


def _add_window_ids(dataset: EncodedDataset, encoders: EncoderRegistry) -> EncodedDataset:
    """Return `dataset` with the `window_ids` of the passes that the model would share if all rows were one batch."""
    if TEXT not in dataset.columns or not len(dataset):
        return dataset
    names = [name for name, modality in encoders.modalities.items() if modality.is_in_context_window]
    conversations = dataset.select_modalities([TEXT, *names])
    text_index = list(encoders.modalities).index(TEXT)
    keys = np.full(len(dataset), b"", object)
    for row_indices in batch_by_length(conversations.lengths.sum(1), CONTEXT_CHUNK_SIZE, MAX_CHUNK_TOKENS):
        windows = parse_inputs(conversations.collate(row_indices), encoders)[text_index].windows
        if windows is not None:
            keys[row_indices] = np.array(serialize_windows(windows), object)
    _, window_ids = find_shared_windows(cast(TextEncoder, encoders[TEXT]), keys.tolist())
    # A row without text has no window, so it gets an id of its own.
    return replace(dataset, window_ids=np.where(keys.astype(bool), window_ids, len(dataset) + np.arange(len(dataset))))


def _check_no_raw_values(modality: ModalityConfig, values: Sequence[object]) -> None:
    for row_index, value in enumerate(values):
        if value is not None and is_raw(value):
            message = f"this model takes {modality.name} as arrays of shape [steps, {modality.size}], not raw input."
            raise RowError(row_index, message)


def encode_split(
    data: "PreparedData",
    split: str,
    config: MMS2SConfig,
    accelerator: "Accelerator | None" = None,
    *,
    encoders: EncoderRegistry | None = None,
    skip_bad_media: bool = False,
    training: bool = False,
) -> EncodedDataset:
    """Encode a split of prepared data for a model, through the feature cache.

    Args:
        data: The prepared data set.
        split: The name of the split.
        config: The model's config.
        accelerator: Its processes share the work.
        encoders: The model's encoders, if they are loaded already.
        skip_bad_media: Whether unreadable media files count as absent.
        training: Whether the rows are only trained on, so that their features may be stored in 4 bits.

    Raises:
        ValueError: If the data's modalities or labels do not fit the model, or a row has an invalid value.
    """
    from ..data.dataset import get_row_ids

    rows = data.split(split)
    row_ids = get_row_ids(rows)
    encoders = encoders or EncoderRegistry(config.modalities)
    data_modalities = {modality.name: modality for modality in data.schema.modalities}
    labels = _align_labels(rows, row_ids, data.schema.labels, config.labels, soft=False)
    columns = {}
    for model_modality in config.modalities:
        name = model_modality.name
        if name not in data_modalities:
            continue
        modality = data_modalities[name]
        check_modality_kind(modality, model_modality)
        if modality.kind == "features":
            features = read_feature_column(rows, name, model_modality.size)
            columns[name] = Column(features.lengths, features.get_rows)
            continue
        if model_modality.is_in_context_window:
            column_name = CONTEXT_WINDOW if name == CONTEXT and CONTEXT_WINDOW in data.schema.optional else name
            chunks = []  # As Python objects, all rows' windows would take many times the memory of their tokens.
            for chunk_index, cells in enumerate(rows.select_columns(column_name).iter(WINDOW_CHUNK_ROWS)):
                with remap_row_errors(row_ids[chunk_index * WINDOW_CHUNK_ROWS : (chunk_index + 1) * WINDOW_CHUNK_ROWS]):
                    chunks.append(_encode_conversation(encoders, name, cells[column_name]))
            columns[name] = Column.concatenate(chunks)
            continue
        values = [locate_media_value(value, modality, data.directory) for value in rows.select_columns(name)[:][name]]
        if accelerator:
            encoders[name].device = accelerator.device
        skipped: dict[int, str] | None = {} if skip_bad_media else None
        cache: CacheMode = "training" if training else "write"
        with remap_row_errors(row_ids):
            columns[name] = encode_column(encoders[name], modality.kind, values, cache, accelerator, skipped)
        if skipped:
            message = "%d %s rows have a bad %s file, which counts as absent. The first: %s"
            logger.warning(message, len(skipped), split, name, skipped[min(skipped)])
    if not columns:
        raise ValueError(
            f"The model takes {', '.join(config.modality_names)}, but the data set has only "
            f"{', '.join(data_modalities)}."
        )
    soft_labels = None
    if "shares" in rows.column_names:
        soft_labels = _align_labels(rows, row_ids, data.schema.labels, config.labels, soft=True)
    dataset = EncodedDataset(row_ids, labels, columns, soft_labels)
    return _add_window_ids(dataset, encoders) if config.has_context_windows else dataset


def check_modality_kind(data_modality: Modality, model_modality: ModalityConfig) -> None:
    """Raise a `ValueError` unless the model can read the modality in the form that the data set has it."""
    name = data_modality.name
    if data_modality.kind == "features" and model_modality.encoder:
        raise ValueError(
            f"The data set holds {name} as precomputed features, but this model reads only those of its own "
            f"encoder, {model_modality.encoder.model}. Prepare the data from the raw {model_modality.kind}."
        )
    if data_modality.kind != model_modality.kind:
        raise ValueError(
            f"The model takes {name} as {model_modality.kind}, but the data set holds {data_modality.kind}. "
            "Prepare it in the same form."
        )
    if data_modality.kind == "features" and data_modality.size != model_modality.size:
        raise ValueError(
            f"The model takes {name} of width {model_modality.size}, but the data set's has {data_modality.size}."
        )


def read_feature_column(rows: "Dataset", name: str, size: int) -> "RaggedArray":
    """Return a zero-copy view of the feature column `name`."""
    from ..data.arrays import RaggedArray

    column = RaggedArray.from_arrow(rows.data.column(name).chunks, size)
    # `rows.data` is the whole table, regardless of any `select` or `shuffle`.
    return column if rows._indices is None else column.select(rows._indices.column(0).to_numpy().astype(np.int64))


def locate_media_value(value: str | list[str] | None, modality: Modality, directory: Path) -> str | list[str] | None:
    """Return a raw cell of prepared data with its paths joined to `directory`, or None if it is empty."""
    if not value or modality.kind not in MEDIA_KINDS:
        return value or None
    return [str(directory / path) for path in value] if isinstance(value, list) else str(directory / value)


def _align_labels(
    rows: "Dataset", row_ids: list[str], data_labels: list[str], model_labels: list[str], soft: bool
) -> np.ndarray:
    """Return the [rows, model labels] targets. Labels are matched by name, so their order does not matter."""
    from ..data.dataset import get_targets

    label_ids = {label: label_id for label_id, label in enumerate(model_labels)}
    targets = np.full((len(rows), len(model_labels)), IGNORE_INDEX, np.float32)
    for label, column in zip(data_labels, get_targets(rows, len(data_labels), soft=soft).T, strict=True):
        if label in label_ids:
            targets[:, label_ids[label]] = column
        elif (column == 1).any():
            message = f"the model has no label {label!r}. It has: {', '.join(model_labels)}."
            raise RowError(row_ids[column.argmax()], message)
    return targets


def encode_column(
    encoder: PretrainedEncoder,
    kind: str,
    values: Sequence[Any],
    cache: CacheMode = "off",
    accelerator: "Accelerator | None" = None,
    skipped: dict[int, str] | None = None,
) -> Column:
    """Encode one raw modality of many rows, as far as that can be done ahead of the model.

    Media and cached texts go through the encoder's frozen part. Other texts are only tokenized, so that their features
    are computed batch by batch and never leave the device.

    Args:
        encoder: The modality's encoder.
        kind: The modality's kind.
        values: The raw values, or None where the modality is absent.
        cache: How to use the feature cache.
        accelerator: Its processes share the work of filling the cache.
        skipped: If a dict, unreadable media files count as absent, and it receives the error of each such row.

    Raises:
        RowError: With the index of an invalid value.
    """
    settings = encoder.settings
    has_token_features = kind not in MEDIA_KINDS and settings.pooling == "none" and not settings.tuned_layers
    can_quantize = has_token_features and settings.int8 and encoder.size % 4 == 0
    if cache == "training" and not (can_quantize and len(values) > MIN_QUANTIZED_ROWS):
        cache = "write"
    if kind == "context":
        return _encode_context(encoder, values, cache, accelerator)
    if kind not in MEDIA_KINDS:
        if cache == "off" or not encoder.has_frozen_part or settings.context_window:
            return _preprocess_values(encoder, values)
        return _run_frozen_part(encoder, values, cache, accelerator)

    values = list(values) if skipped is None else drop_unreadable_files(values, kind, skipped)
    while True:
        try:
            if encoder.has_frozen_part:
                return _run_frozen_part(encoder, values, cache, accelerator)
            return _read_on_demand(encoder, values)
        except RowError as error:  # damage that only a full decode finds
            if skipped is None:
                raise
            row_index = int(error.row)
            skipped[row_index] = error.message
            values[row_index] = _drop_undecodable_items(encoder, values[row_index])


def drop_unreadable_files(values: Sequence[Any], kind: str, skipped: dict[int, str]) -> list[Any]:
    """Return `values` without the files that fail validation, and record each such row's error in `skipped`."""
    from ..media.validation import find_media_errors

    item_lists = [value if isinstance(value, list | tuple) else [value] for value in values]
    paths = [item for items in item_lists for item in items if isinstance(item, str | Path)]
    errors = find_media_errors(paths, kind)
    readable_values = list(values)
    for row_index, items in enumerate(item_lists):
        bad_paths = [item for item in items if isinstance(item, str | Path) and item in errors]
        if bad_paths:
            skipped[row_index] = errors[bad_paths[0]]
            readable_values[row_index] = [item for item in items if item is not None and item not in bad_paths] or None
    return readable_values


def _drop_undecodable_items(encoder: PretrainedEncoder, value: object) -> list[object] | None:
    """Return the decodable images of a list that failed as a whole, or None."""
    if not isinstance(value, list | tuple):
        return None
    decodable_items = []
    for item in value:
        try:
            encoder.preprocess_rows([[item]])
        except RowError:
            continue
        decodable_items.append(item)
    return decodable_items if 0 < len(decodable_items) < len(value) else None


def _preprocess_values(encoder: PretrainedEncoder, texts: Sequence[str | None]) -> Column:
    return Column.from_arrays(
        encoder.preprocess_rows(["" if text is None else text for text in texts]), encoder.input_name
    )


def _read_on_demand(encoder: PretrainedEncoder, values: Sequence[Any]) -> Column:
    """Return a column that decodes its files for each batch. They are read once now, to find the bad and the empty."""
    row_indices = [row_index for row_index, value in enumerate(values) if value is not None]
    lengths = np.zeros(len(values), np.int64)
    with remap_row_errors(row_indices):
        for index, segment in encoder.preprocess([values[row_index] for row_index in row_indices]):
            lengths[row_indices[index]] += encoder.count_positions(len(segment))

    def get_rows(indices: np.ndarray) -> Sequence[RowArray]:
        with remap_row_errors(indices):
            return encoder.preprocess_rows([values[index] for index in indices])

    return Column(lengths, get_rows, encoder.input_name)


def _run_frozen_part(
    encoder: PretrainedEncoder, values: Sequence[Any], cache: CacheMode, accelerator: "Accelerator | None"
) -> Column:
    features: dict[int, np.ndarray] = {}
    if cache != "off":
        from .cache import FeatureCache

        feature_cache = FeatureCache(encoder, is_quantized=cache == "training")
        if cache != "read":
            return feature_cache.encode_values(values, accelerator)
        features = feature_cache.find_features(values)
    missing_rows = [index for index, value in enumerate(values) if value is not None and index not in features]
    if missing_rows:
        with remap_row_errors(missing_rows):
            features.update(zip(missing_rows, encoder([values[index] for index in missing_rows]), strict=True))
    return Column.from_arrays([features.get(row_index) for row_index in range(len(values))])


def _encode_context(
    encoder: PretrainedEncoder, values: Sequence[Any], cache: CacheMode, accelerator: "Accelerator | None"
) -> Column:
    """Encode each distinct neighbor once. A frozen encoder gives its mean as one step; a tuned one needs its tokens."""
    context = ContextIndex.from_values(values)
    with remap_row_errors(context.first_rows):
        if encoder.has_frozen_part:
            texts = _run_frozen_part(encoder, context.texts, cache, accelerator)
        else:
            texts = _preprocess_values(encoder, context.texts)
    neighbor_indices = [
        np.array([index for index in indices if texts.lengths[index]], np.int64) for indices in context.text_indices
    ]
    if encoder.settings.tuned_layers:

        def get_neighbor_tokens(indices: np.ndarray) -> list[Any]:
            return [list(texts.get_rows(neighbor_indices[index])) for index in indices]

        lengths = np.array([texts.lengths[indices].sum() for indices in neighbor_indices], np.int64)
        return Column(lengths, get_neighbor_tokens, texts.input_name)

    means = np.zeros((len(context.texts), encoder.size), np.float16)
    non_empty_indices = np.flatnonzero(texts.lengths)
    for start in range(0, len(non_empty_indices), CONTEXT_CHUNK_SIZE):
        chunk = non_empty_indices[start : start + CONTEXT_CHUNK_SIZE]
        means[chunk] = [np.mean(steps, 0, np.float32) for steps in texts.get_rows(chunk)]  # type: ignore[arg-type]
    lengths = np.array([len(indices) for indices in neighbor_indices], np.int64)
    return Column(lengths, lambda indices: [means[neighbor_indices[index]] for index in indices])

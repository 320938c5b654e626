"""`MMS2SProcessor`: from raw values or feature arrays to a padded batch."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature
from transformers.feature_extraction_utils import FeatureExtractionMixin

from .configuration_mms2s import FORMAT_VERSION, MMS2SConfig, ModalityConfig, migrate_modality, parse_modalities
from .context_windows import CONTEXT, CONTEXT_WINDOW, get_context_values, tokenize_conversation
from .encoders import EncoderRegistry, PretrainedEncoder, resolve_modality
from .errors import RowError, check_choice, remap_row_errors
from .labels import IGNORE_INDEX
from .length_options import LengthOptions
from .padding import RowArray, pad_arrays
from .pretrained import ENCODER_HUB_ARGUMENTS
from .saving import check_save_directory
from .text_encoder import ContextIndex

_TEXT_KINDS = ("text", "context")
# C1 control characters, which are cp1252 punctuation that was once decoded as Latin-1, and unpaired surrogates.
_DAMAGED_CHARACTER = re.compile("([\x80-\x9f])|[\ud800-\udfff]")


class MMS2SProcessor(FeatureExtractionMixin):
    """Prepares the model's inputs exactly as training did.

    >>> processor = AutoProcessor.from_pretrained(mmseq2set.STARTER)
    >>> batch = processor(text=["We won!", None], return_tensors="pt")
    >>> list(batch), batch["text_mask"].any(1)
    (['text_input_ids', 'text_mask'], tensor([ True, False]))

    Args:
        modalities: The model's resolved modalities.
        labels: The model's label names.
    """

    # The package sets this when it is imported. Remote code reads no media.
    convert_media: ClassVar[Callable[[Any, str, int | None], Any] | None] = None

    def __init__(
        self, modalities: Sequence[ModalityConfig | dict[str, Any]] = (), labels: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.modalities = parse_modalities(modalities)
        self.labels = list(labels)
        self.encoders = EncoderRegistry(self.modalities)

    def __call__(
        self,
        rows: Sequence[Mapping[str, Any]] | Sequence[str] | str | None = None,
        /,
        return_tensors: str | None = "pt",
        *,
        padding: bool | str = True,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        sampling_rate: int | None = None,
        **inputs: Any,
    ) -> BatchFeature:
        """Tokenize, decode and pad a batch.

        The arguments about length apply to the tokens of texts or, in a model without text, to samples and features.

        Args:
            rows: A list of dicts by modality name, so that the processor can be `Trainer`'s collator. Their `labels`
                or `label` become the model's `labels`. Texts are short for `text=`.
            return_tensors: "pt" or "np".
            padding: True or "longest"; "max_length"; or False, which requires rows of equal length.
            truncation: Whether to cut a row to `max_length`. By default a text is read whole, in windows, unless
                `max_length` is given without `padding="max_length"`.
            max_length: The length to pad or truncate to. The default is one window of the text encoder.
            pad_to_multiple_of: Rounds the padded length up.
            sampling_rate: The rate of audio arrays that state none. The default is 16 kHz.
            **inputs: For each modality, a list with one value for each row: a text, a path, the bytes of a file, a
                waveform, an image, a [steps, size] array, or None where the modality is absent.

        Returns:
            For each modality, `<name>_mask` and either the features `<name>` or the encoder's input, such as
            `<name>_input_ids`.

        Raises:
            ValueError: If a modality is unknown, a value is invalid, or the lists differ in length.
        """
        check_choice("return_tensors", return_tensors or "pt", ("pt", "np"))
        length_options = LengthOptions.from_arguments(padding, truncation, max_length, pad_to_multiple_of)
        batch: dict[str, np.ndarray] = {}
        if rows is not None and all(isinstance(row, Mapping) for row in rows) and rows != "":
            inputs = self._collate_rows(cast(Sequence[Mapping[str, Any]], rows), batch) | inputs
        elif rows is not None:
            if "text" not in self.encoders.modalities or "text" in inputs:
                raise ValueError("Name the modality, as in processor(text=[...]), or pass a list of dicts.")
            inputs["text"] = rows

        columns = {name: values for name, values in inputs.items() if values is not None}
        for name, values in columns.items():
            check_choice("modality", name, self.encoders.modalities)
            modality = self.encoders.modalities[name]
            columns[name] = convert_media_values(modality, _to_value_list(modality, values), sampling_rate)
        check_row_counts({name: len(values) for name, values in columns.items()}, self.modalities)
        has_text = any(modality.kind == "text" for modality in self.modalities)
        length_kinds = ("text",) if has_text else ("audio", "features")
        for name, values in columns.items():
            modality = self.encoders.modalities[name]
            encoder = self.encoders[name] if any(map(is_raw, values)) else None
            if modality.is_in_context_window:
                arrays = tokenize_conversation(self.encoders, name, values)
                key = f"{name}_{self.encoders[name].input_name}" if any(arrays) else name
            elif encoder is None:
                key = name
                arrays = to_feature_arrays(modality, values)
            else:
                key = f"{name}_{encoder.input_name}"
                arrays = preprocess_values(encoder, modality, values)
            if modality.kind in length_kinds:
                batch[key], batch[f"{name}_mask"] = length_options.pad_rows(arrays, modality, encoder)
            else:
                batch[key], batch[f"{name}_mask"] = pad_arrays(arrays, modality.size)
        if return_tensors == "np":
            return BatchFeature(batch)
        return BatchFeature({key: torch.from_numpy(array) for key, array in batch.items()})

    def _collate_rows(self, rows: Sequence[Mapping[str, Any]], batch: dict[str, np.ndarray]) -> dict[str, list[Any]]:
        """Return the values of `rows` by modality, and add their labels to `batch`."""
        if any("labels" in row or "label" in row for row in rows):
            batch["labels"] = build_label_matrix(rows, self.labels)
        names = {modality.name for modality in self.modalities}
        aliases = {column: name for column, name in get_column_aliases(self.modalities).items() if column not in names}
        rows = [{name: row[column] for column, name in aliases.items() if column in row} | dict(row) for row in rows]
        modalities = [modality for modality in self.modalities if any(modality.name in row for row in rows)]
        columns = {modality.name: get_row_values(rows, modality) for modality in modalities}
        context = self.encoders.modalities.get(CONTEXT)
        if context and context.is_in_context_window and any(CONTEXT_WINDOW in row for row in rows):
            columns[CONTEXT] = get_context_values(rows)
        return columns

    @classmethod
    def from_config(cls, config: MMS2SConfig) -> Self:
        """Return the processor of the model that `config` describes."""
        return cls([resolve_modality(modality) for modality in config.modalities], config.labels)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:  # type: ignore[override]
        """Load the processor. `token`, `cache_dir` and `local_files_only` also apply to its encoders."""
        result: Any = super().from_pretrained(pretrained_model_name_or_path, **kwargs)
        processor = result[0] if isinstance(result, tuple) else result
        processor.encoders.hub_arguments = {name: kwargs[name] for name in ENCODER_HUB_ARGUMENTS if name in kwargs}
        return result

    @classmethod
    def from_dict(cls, feature_extractor_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Build the processor from the contents of a preprocessor_config.json of any released format."""
        settings = dict(feature_extractor_dict)
        if settings.pop("format_version", 1) == 1:
            settings["modalities"] = [migrate_modality(modality) for modality in settings.get("modalities", [])]
        return super().from_dict(settings, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of preprocessor_config.json."""
        class_name = type(self).__name__
        return {
            "feature_extractor_type": class_name,
            "processor_class": class_name,
            "auto_map": dict.fromkeys(("AutoFeatureExtractor", "AutoProcessor"), f"processing_mms2s.{class_name}"),
            "format_version": FORMAT_VERSION,
            "modalities": [modality.to_dict() for modality in self.modalities],
            "labels": self.labels,
        }

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        """Save the processor and its code. A new repo is private unless `private` is False.

        Raises:
            FileExistsError: If this would replace a file that is not part of an mmseq2set checkpoint.
        """
        check_save_directory(save_directory)
        paths = super().save_pretrained(save_directory)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", None) or Path(save_directory).name, **kwargs)
        return paths

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **kwargs: Any) -> str:
        """Publish the processor alone. The repo is private unless `private` is False."""
        check_can_push(self.modalities, repo_id, private, kwargs.get("token"))
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)


def check_row_counts(row_counts: Mapping[str, int], modalities: Sequence[ModalityConfig]) -> None:
    """Raise a `ValueError` unless at least one modality was passed, and all have the same number of rows."""
    if not row_counts:
        raise ValueError(
            f"No modality was given. Pass at least one of: {', '.join(modality.name for modality in modalities)}. "
            "Under transformers.Trainer, set remove_unused_columns=False."
        )
    if len(set(row_counts.values())) > 1:
        raise ValueError(f"Every modality needs the same number of rows, with None where absent; got {row_counts}.")


def is_raw(value: object) -> bool:
    """Return whether `value` is a text, a path, an image or a waveform, or a list of those."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        value = next((item for item in value if item is not None), None)
    return isinstance(value, str | os.PathLike) or hasattr(value, "getpixel") or hasattr(value, "sampling_rate")


def is_absent(value: object) -> bool:
    """Return whether `value` is None, NaN, an empty string, or a list with nothing but None."""
    if isinstance(value, str):
        return not value
    if isinstance(value, list | tuple):
        return all(item is None for item in value)
    return value is None or (isinstance(value, float) and bool(np.isnan(value)))


def to_tensor(name: str, value: object) -> Tensor:
    """Convert the argument `name` to a tensor. A value that is no tensor yet goes on the CPU."""
    try:
        return value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be an array of numbers. Raw or ragged input goes to the processor.") from None


def get_modality_values(rows: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    """Return each row's value of a modality, or None. Features lose the steps that the row's `<name>_mask` masks."""
    values = []
    for row_index, row in enumerate(rows):
        value = None if is_absent(row.get(name)) else row[name]
        if value is not None and row.get(f"{name}_mask") is not None and not is_raw(value):
            steps = torch.atleast_2d(to_tensor(name, value))
            mask = to_tensor(f"{name}_mask", row[f"{name}_mask"]).bool().flatten()
            if len(mask) != len(steps):
                raise RowError(row_index, f"{name} has {len(steps)} steps, but {name}_mask has {len(mask)}.")
            value = steps[mask]
        values.append(value)
    return values


def get_column_aliases(modalities: Sequence[ModalityConfig]) -> dict[str, str]:
    """Return each modality's name by the one column that it was trained from, which is its key in a source's row."""
    return {
        modality.columns[0]: modality.name
        for modality in reversed(modalities)
        if modality.kind != "context" and modality.columns and len(modality.columns) == 1
    }


def get_row_values(rows: Sequence[Mapping[str, Any]], modality: ModalityConfig) -> list[Any]:
    """Return `get_modality_values`, with media converted. An audio array has its row's `sampling_rate`, if any."""
    values = get_modality_values(rows, modality.name)
    for row_index, row in enumerate(rows if modality.kind == "audio" else ()):
        if row.get("sampling_rate") is not None and isinstance(values[row_index], np.ndarray | Tensor | list):
            values[row_index] = {"array": values[row_index], "sampling_rate": row["sampling_rate"]}
    return convert_media_values(modality, values)


def convert_media_values(modality: ModalityConfig, values: list[Any], sampling_rate: int | None = None) -> list[Any]:
    """Return each row's bytes, waveform or pixels in a form that the encoder reads. Features stay as they are."""
    convert_media = MMS2SProcessor.convert_media
    if convert_media is None or modality.kind in (*_TEXT_KINDS, "features"):
        return values
    converted_values = []
    for row_index, value in enumerate(values):
        if is_absent(value) or _is_feature_array(modality, value):
            converted_values.append(value)
            continue
        try:
            converted_values.append(convert_media(value, modality.kind, sampling_rate))
        except ValueError as error:
            raise RowError(row_index, str(error)) from error
    return converted_values


def _is_feature_array(modality: ModalityConfig, value: Any) -> bool:
    """Return whether the value of a media modality is the [steps, size] or [size] output of its encoder."""
    if isinstance(value, list | tuple):
        value = value[0] if isinstance(value[0], list | tuple) else value
        return len(value) == modality.size and isinstance(value[0], float | int)
    if not isinstance(value, np.ndarray | Tensor) or "float" not in str(value.dtype):
        return False
    return value.ndim in (1, 2) and value.shape[-1] == modality.size


def repair_texts(value: Any) -> Any:
    """Repair a text, a list of texts or a context window as the table readers do, but keep its whitespace."""
    if isinstance(value, dict) and "texts" in value:
        return value | {"texts": repair_texts(value["texts"])}
    if isinstance(value, list | tuple):
        return [repair_texts(item) if isinstance(item, str) else item for item in value]
    if not isinstance(value, str) or value.isascii():
        return value
    return _DAMAGED_CHARACTER.sub(
        lambda match: match[1].encode("latin-1").decode("cp1252", "ignore") if match[1] else "\ufffd", value
    )


def preprocess_values(encoder: PretrainedEncoder, modality: ModalityConfig, values: Sequence[Any]) -> list[RowArray]:
    """Return each row's tokens, samples or pixels, or None. A row of context is a list with each neighbor's."""
    if modality.kind == "context":
        context = ContextIndex.from_values([None if is_absent(value) else value for value in values])
        with remap_row_errors(context.first_rows):
            tokens: list[Any] = encoder.preprocess_rows(context.texts)
        return [[tokens[text_index] for text_index in text_indices] for text_indices in context.text_indices]
    row_indices = [row_index for row_index, value in enumerate(values) if not is_absent(value)]
    with remap_row_errors(row_indices):
        arrays = encoder.preprocess_rows([values[row_index] for row_index in row_indices])
    array_by_row = dict(zip(row_indices, arrays, strict=True))
    return [array_by_row.get(row_index) for row_index in range(len(values))]


def to_feature_arrays(modality: ModalityConfig, values: Sequence[Any]) -> list[RowArray]:
    """Return each row's features as a [steps, size] array, or None."""
    return [None if is_absent(x) else _to_feature_array(modality, x, row_index) for row_index, x in enumerate(values)]


def _to_feature_array(modality: ModalityConfig, value: Any, row_index: int) -> np.ndarray:
    name = modality.name
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.shape[1:] == (modality.size,):
        return value  # the backbone checks that it is finite
    try:
        steps = np.array(value.float().numpy(force=True) if isinstance(value, Tensor) else value, np.float32, ndmin=2)
    except (TypeError, ValueError):
        raise RowError(row_index, f"{name} is neither raw input nor an array of numbers.") from None
    if steps.size and steps.shape[1:] != (modality.size,):
        raise RowError(row_index, f"{name} has the shape {list(np.shape(value))}, not [steps, {modality.size}].")
    if not np.isfinite(steps).all():
        raise RowError(row_index, f"{name} holds NaN or infinity. Replace it.")
    return steps.reshape(-1, modality.size)


def _to_value_list(modality: ModalityConfig, values: Any) -> list[Any]:
    """Return one value for each row. A single text, file, vector, waveform or image is one row."""
    if isinstance(values, np.ndarray | Tensor) and modality.kind == "image" and values.ndim in (2, 3):
        is_features = "float" in str(values.dtype) and values.shape[-1] == modality.size
        return list(values) if is_features else [values]
    if isinstance(values, np.ndarray | Tensor) and modality.kind == "audio" and values.shape[1:] in ((1,), (2,)):
        return [values]  # [samples, channels]
    if modality.kind == "audio" and isinstance(values, list) and values and all(type(x) is float for x in values[:2]):
        return values if is_absent(values[0]) else [values]
    if isinstance(values, np.ndarray | Tensor) and values.ndim == 1 and values.dtype != object:
        return values.tolist() if str(values.dtype).startswith("<U") else [values]
    is_single_value = isinstance(values, str | os.PathLike | bytes | Mapping) or not hasattr(values, "__len__")
    return [values] if is_single_value else list(values)


def build_label_matrix(rows: Sequence[Mapping[str, Any]], label_names: Sequence[str]) -> np.ndarray:
    """Return the [rows, labels] float targets of `rows`.

    A row's `labels` are names, label ids, or one number for each label. The columns `unrated` and `shares` of prepared
    data give `IGNORE_INDEX` and soft labels.
    """
    rows = [{"labels": row.get("label"), **row} for row in rows]
    for row_index, row in enumerate(rows):
        if row.get("labels") is None:
            raise RowError(row_index, "it has no labels. Write [] for the empty set.")
    label_lists = [np.ravel(row["labels"]).tolist() for row in rows]
    is_prepared_data = any("unrated" in row or "shares" in row for row in rows)
    if not is_prepared_data and _is_multi_hot(label_lists, len(label_names)):
        return np.array(label_lists, np.float32)

    label_ids: dict[str | int, int] = {label_id: label_id for label_id in range(len(label_names))}
    label_ids |= {name: label_id for label_id, name in enumerate(label_names)}
    matrix = np.zeros((len(rows), len(label_names)), np.float32)
    for row_index, (row, labels) in enumerate(zip(rows, label_lists, strict=True)):
        ignored_labels = [] if row.get("unrated") is None else np.ravel(row["unrated"]).tolist()
        for label in labels + ignored_labels:
            if label not in label_ids:
                message = f"the processor has no label {label!r}. Create it with MMS2SProcessor.from_config(config)."
                raise RowError(row_index, message)
        matrix[row_index, [label_ids[label] for label in labels]] = 1
        if row.get("shares") is not None:
            matrix[row_index] = row["shares"]
        matrix[row_index, [label_ids[label] for label in ignored_labels]] = IGNORE_INDEX
    return matrix


def _is_multi_hot(label_lists: list[list[Any]], label_count: int) -> bool:
    """Return whether each list has one value for each label, as opposed to listing the labels that are present."""
    values = [value for labels in label_lists for value in labels]
    if len(set(map(len, label_lists))) > 1 or not values or any(isinstance(value, str) for value in values):
        return False
    if any(isinstance(value, bool | float) for value in values):
        return True
    length = len(label_lists[0])
    if not set(values) <= {0, 1, IGNORE_INDEX} or label_count not in (0, length):  # format 1 stored no label names
        return False
    could_be_ids = IGNORE_INDEX not in values and all(labels == sorted(set(labels)) for labels in label_lists)
    if could_be_ids and length == label_count:
        raise ValueError(f"The labels {label_lists[0]} may be label ids or a 0/1 vector. Pass names, or floats.")
    return not could_be_ids


def check_can_push(
    modalities: Sequence[ModalityConfig], repo_id: str, private: bool | None, token: str | bool | None
) -> None:
    """Guard transformers' own `push_to_hub`, which would publish a local path, or into an existing public repo."""
    from huggingface_hub import model_info, repo_exists, whoami

    if any(modality.encoder and Path(modality.encoder.model).is_absolute() for modality in modalities):
        raise ValueError("An encoder is a local directory. Import mmseq2set and push the model, which includes it.")
    if private is False:
        return
    if "/" not in repo_id:
        repo_id = f"{whoami(token)['name']}/{repo_id}"
    if repo_exists(repo_id, token=token) and not model_info(repo_id, token=token).private:
        raise ValueError(f"{repo_id} is a public repo. Pass private=False to publish there.")

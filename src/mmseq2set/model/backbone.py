"""`Backbone`: from the input of one modality to hidden states of the model's width."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from .configuration_mms2s import MMS2SConfig, ModalityConfig
from .context_windows import CONTEXT, SPEAKER, TEXT, Windows, build_windows, encode_windows
from .encoders import EncoderRegistry
from .errors import RowError, check_choice
from .layers import SequenceLayout, masked_mean, to_device
from .padding import MaskedTensor, align_left, is_eager_cpu_tensor
from .processing_mms2s import check_row_counts, to_tensor
from .text_encoder import TextEncoder

# No plausible standardized feature is this large, and any value up to it is safe from overflow.
MAX_STANDARDIZED_FEATURE = 1e4


class ModalityInput(NamedTuple):
    """The input of one modality, on any device."""

    values: Tensor  # [rows, length, ...]; context may be [rows, neighbors, length, ...]
    mask: Tensor  # [rows, length] or [rows, neighbors, length] booleans
    is_raw: bool  # whether `values` are tokens, samples or pixels, as opposed to features
    windows: Windows | None = None  # for a text that is encoded inside its conversation


class Backbone(nn.Module):
    """The pretrained encoder of a modality if it has one, then standardization and a linear projection.

    Attributes:
        tuned: The trained part of the encoder, or None. The frozen part is in `encoders` and is not saved. Context
            runs through the text's `tuned` if the model has one.
        mean: [size], set by `fit_normalisation`.
        scale: [size], the reciprocal of each feature's standard deviation.
        project: The projection to `hidden_size`, or None under a linear probe.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, config: MMS2SConfig, modality: ModalityConfig, encoders: EncoderRegistry) -> None:
        super().__init__()
        self.config = config
        self.name = modality.name
        self.encoders = encoders
        self.is_tuned = modality.is_tuned
        self.is_context = modality.kind == "context"
        owns_tuned_model = modality.is_tuned and find_tuned_model_owner(config, modality) == modality
        self.tuned = None
        if owns_tuned_model:
            self.tuned = encoders[self.name].create_tuned_model(not self.is_context, config._attn_implementation)
        self.register_buffer("mean", torch.zeros(modality.size))
        self.register_buffer("scale", torch.ones(modality.size))
        self.dropout = nn.Dropout(config.input_dropout)
        self.project = None if config.decoder == "probe" else nn.Linear(modality.size, config.hidden_size)

    def forward(self, inputs: ModalityInput, tuned: nn.Module | None) -> MaskedTensor:
        """Return the [rows, steps, hidden_size] states, with zeros at the padding, and their left-aligned mask."""
        features, mask = self.extract_features(inputs, tuned)
        return self.project_features(features, mask)

    def extract_features(self, inputs: ModalityInput, tuned: nn.Module | None) -> MaskedTensor:
        """Return the [rows, steps, size] features on the device, before standardization, and their mask."""
        values, mask, is_raw, windows = inputs
        if windows is not None:
            encoder = cast(TextEncoder, self.encoders[self.name])
            encoder.device = self.mean.device
            return encode_windows(encoder, windows, mask, tuned)
        if not is_raw:
            _check_finite(self.name, values, mask)
        if mask.dim() == 2:
            return self._encode_sequences(values, mask, is_raw, tuned)

        # Each neighbor becomes one step. Their gradients would cost many times the work of the row's own text.
        row_count, neighbor_count = mask.shape[:2]
        values = values.flatten(0, 1)
        mask = mask.flatten(0, 1)
        inverse = None
        if is_raw and is_eager_cpu_tensor(values) and is_eager_cpu_tensor(mask):
            values, inverse = values.long().masked_fill(~mask, -1).unique(dim=0, return_inverse=True)
            mask = values >= 0
        with torch.no_grad():
            features, mask = self._encode_sequences(values, mask, is_raw, tuned)
        means = masked_mean(features.float(), mask)
        is_present = mask.any(1)
        if inverse is not None:
            inverse = to_device(inverse, means.device)
            means = means[inverse]
            is_present = is_present[inverse]
        return align_left(means.view(row_count, neighbor_count, -1), is_present.view(row_count, neighbor_count))

    def _encode_sequences(self, values: Tensor, mask: Tensor, is_raw: bool, tuned: nn.Module | None) -> MaskedTensor:
        device = self.mean.device
        if is_eager_cpu_tensor(mask) and not mask.any():
            features = torch.zeros(len(mask), 1, len(self.mean), device=device)
            return features, torch.zeros(len(mask), 1, dtype=torch.bool, device=device)
        values, mask = align_left(values, mask)
        if is_raw or self.is_tuned:
            encoder = self.encoders[self.name]
            encoder.device = device
            return encoder.encode(values, mask, tuned, is_raw)
        # Half precision is less to transfer, and Apple's GPUs have no float64.
        values = values if values.dtype == torch.float16 else values.float()
        return to_device(values, device), to_device(mask, device)

    def standardize_features(self, features: Tensor) -> Tensor:
        """Return the float32 z-scores of [..., size] features."""
        return (features - self.mean).mul_(self.scale).clamp_(-MAX_STANDARDIZED_FEATURE, MAX_STANDARDIZED_FEATURE)

    def project_features(self, features: Tensor, mask: Tensor) -> MaskedTensor:
        """Standardize and project [rows, steps, size] features whose mask is left-aligned."""
        drops_steps = self.training and self.config.step_dropout > 0
        if drops_steps:
            mask = _drop_steps(mask, self.config.step_dropout)
        layout = SequenceLayout(mask)
        if not layout.is_packed:
            features = features.where(mask[..., None], 0)  # masked features may be NaN, which would reach the gradients
        states = self.standardize_features(layout.pack(features))
        if self.project is not None:
            states = self.project(self.dropout(states.to(self.project.weight.dtype)))
        states = layout.unpack(states)
        if not layout.is_packed:
            states = states.where(mask[..., None], 0)
        return align_left(states, mask) if drops_steps else (states, mask)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. The encoder's frozen layers get no dropout, and its batch normalizations stay fixed."""
        super().train(mode)
        if self.tuned is None or not mode:
            return self
        if self.encoders.modalities[self.name].encoder.tuned_layers != "all":  # type: ignore[union-attr]
            self.tuned.eval()
            stacks = [module for module in self.tuned.modules() if isinstance(module, nn.ModuleList)]
            for layer in (layer for stack in stacks for layer in stack if list(layer.parameters())):
                layer.train()
        for module in self.tuned.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()  # its running statistics are not saved
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep `mean` and `scale` in float32 under `half()`, since a rounded mean would shift every feature."""
        mean = self.mean
        scale = self.scale
        super()._apply(fn, recurse)
        if self.mean.itemsize < mean.itemsize == 4:
            self.mean = mean.to(self.mean.device)
            self.scale = scale.to(self.scale.device)
        return self


def find_tuned_model_owner(config: MMS2SConfig, modality: ModalityConfig) -> ModalityConfig:
    """Return the modality whose backbone holds the tuned model of `modality`: for context, that of the text."""
    if modality.kind != "context":
        return modality
    texts = (other for other in config.modalities if other.kind == "text" and other.encoder == modality.encoder)
    return next(texts, modality)


def _drop_steps(mask: Tensor, probability: float) -> Tensor:
    """Mask each step with `probability`, but keep at least one step of each row."""
    noise = torch.rand(mask.shape, device=mask.device) * mask
    return mask & (noise >= noise.amax(1, keepdim=True).clamp_max(probability))


def _check_finite(name: str, features: Tensor, mask: Tensor) -> None:
    if torch.compiler.is_compiling():
        return
    step_sums = features.sum(-1, dtype=torch.float32)
    is_suspect = ~step_sums.isfinite() & to_device(mask, features.device)
    if not is_suspect.any():
        return
    # The sum of large finite features may overflow too.
    is_invalid = is_suspect & ~features.float().isfinite().all(-1)
    if is_invalid.any():
        raise RowError(int(is_invalid.nonzero()[0, 0]), f"{name} holds NaN or infinity. Replace it, or mask that step.")


def parse_inputs(inputs: Mapping[str, object], encoders: EncoderRegistry) -> list[ModalityInput]:
    """Validate the model's keyword inputs, and return the input of each modality in order.

    A modality that is omitted, or has only an all-False mask, is absent from every row.
    """
    modalities = encoders.modalities
    arguments = {key: value for key, value in inputs.items() if value is not None}
    text_name = next((name for name, modality in modalities.items() if modality.kind == "text"), None)
    if text_name and "input_ids" in arguments:  # the output of a tokenizer
        arguments.pop("token_type_ids", None)
        arguments[f"{text_name}_input_ids"] = arguments.pop("input_ids")
        arguments[f"{text_name}_mask"] = arguments.pop("attention_mask", None)

    masks = {name: arguments.pop(f"{name}_mask", None) for name in modalities}
    parsed = {}
    for name, modality in modalities.items():
        if name in arguments:
            parsed[name] = _parse_features(modality, arguments.pop(name), masks[name])
        elif modality.encoder and any(key.startswith(f"{name}_") for key in arguments):
            key = f"{name}_{encoders[name].input_name}"
            if key in arguments:
                values = to_tensor(key, arguments.pop(key))
                mask_shape = values.shape[: 3 if modality.kind == "context" else 2]
                parsed[name] = ModalityInput(values, _parse_mask(name, masks[name], mask_shape), is_raw=True)
    for key in arguments:
        check_choice("modality", key.removesuffix("_mask"), modalities)
    for name, mask in masks.items():
        if mask is not None and name not in parsed:
            empty_mask = to_tensor(f"{name}_mask", mask).bool()
            if empty_mask.any():
                raise ValueError(f"{name}_mask was given without {name}.")
            parsed[name] = _create_absent_input(len(empty_mask))

    row_counts = {name: len(modality_input.mask) for name, modality_input in parsed.items()}
    check_row_counts(row_counts, list(modalities.values()))
    row_count = max(row_counts.values())
    if not row_count:
        raise ValueError("A batch needs at least one row.")
    window_names = [name for name, modality in modalities.items() if modality.is_in_context_window]
    if window_names:
        conversation = {name: parsed.pop(name) for name in window_names if name in parsed}
        if TEXT in parsed:
            parsed[TEXT] = _attach_windows(cast(TextEncoder, encoders[TEXT]), parsed[TEXT], conversation)
    return [parsed.get(name) or _create_absent_input(row_count) for name in modalities]


def _attach_windows(encoder: TextEncoder, text: ModalityInput, conversation: dict[str, ModalityInput]) -> ModalityInput:
    """Return `text` on the host, with the windows that it forms with the context and the speaker."""
    text_mask = text.mask.cpu()
    if not text_mask.any():
        return text
    tokens = {}
    for name, (values, mask, is_raw, _) in conversation.items():
        mask = mask.cpu()
        if not mask.any():
            continue
        if not (is_raw and text.is_raw) or mask.shape[1] != (2 if name == CONTEXT else 1):
            raise ValueError(f"This model reads {name} inside the text's encoder. Pass both through the processor.")
        tokens[name] = (values.cpu(), mask)
    if not text.is_raw:
        return text
    values, mask = align_left(text.values.cpu(), text_mask)
    windows = build_windows(encoder, (values, mask), tokens.get(CONTEXT), tokens.get(SPEAKER))
    return ModalityInput(values, mask, is_raw=True, windows=windows)


def _create_absent_input(row_count: int) -> ModalityInput:
    mask = torch.from_numpy(np.zeros((row_count, 1), bool))
    return ModalityInput(mask, mask, is_raw=True)


def _parse_features(modality: ModalityConfig, value: object, mask: object) -> ModalityInput:
    features = to_tensor(modality.name, value)
    max_dimensions = 4 if modality.kind == "context" else 3
    if not 2 <= features.dim() <= max_dimensions or features.shape[-1] != modality.size:
        raise ValueError(
            f"{modality.name} must have the shape [rows, steps, {modality.size}], not {list(features.shape)}."
        )
    if features.dim() == 2:
        features = features[:, None]
    return ModalityInput(features, _parse_mask(modality.name, mask, features.shape[:-1]), is_raw=False)


def _parse_mask(name: str, value: object, shape: torch.Size) -> Tensor:
    if value is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    mask = to_tensor(f"{name}_mask", value)
    if mask.dim() == 1:
        mask = mask[:, None]
    if mask.shape != shape:
        raise ValueError(f"{name}_mask must have the shape {list(shape)}, not {list(mask.shape)}.")
    return mask.bool()

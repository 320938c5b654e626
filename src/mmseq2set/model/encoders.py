"""The base class of the pretrained encoders, and the registry that shares them among modalities.

A raw value is split into segments that the pretrained model reads independently: windows of tokens, windows of audio,
or images. An encoder has up to two parts:

- The frozen part is loaded on first use and is no submodule, so checkpoints only name it. Its output can be cached.
- The tuned part is a transformers model that a `Backbone` holds as an ordinary submodule. For the architectures that
  `is_splittable` lists, it has only the upper layers, and reads the frozen part's output. Otherwise it is the whole
  model, and nothing is cached.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig

from .configuration_mms2s import EncoderConfig, ModalityConfig
from .cpu_kernels import allows_bfloat16, allows_int8, enable_cpu_kernels
from .errors import check_choice
from .layers import disable_cudnn_attention
from .padding import MaskedTensor
from .pretrained import (
    DIRECTORY_REVISION_PREFIX,
    HubArguments,
    add_lora,
    explain_hub_errors,
    find_layer_stack,
    freeze_as_buffers,
    resolve_device,
    resolve_revision,
    suppress_transformers_logging,
)
from .segments import SegmentBatcher, SegmentFunction, Segments

MAX_TUNED_POSITIONS = {"cpu": 4096, "accelerator": 65_536}  # in one pass of the tuned layers
FLOAT16_MAX = 65_504
# The default encoders, whose activations have no outliers that 8 bits cannot represent.
INT8_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "openai/whisper-small",
)
_COMMON_SETTINGS = ("model", "revision", "layers", "int8", "tuned_layers", "lora_rank", "final_norm", "across_windows")
_UNUSED_WEIGHTS = ("pooler", "masked_spec", "mask_token")
# These settings would drop layers, frames or patches at random, or keep keys and values that nothing reads.
_DISABLED_MODEL_SETTINGS = {"layerdrop": 0.0, "apply_spec_augment": False, "mask_ratio": 0.0, "use_cache": False}


class PretrainedEncoder:
    """Turns raw values into [steps, size] features, in the same way in training and in prediction.

    A subclass implements one kind of modality: how a value is split into segments, and how their states are pooled.

    Attributes:
        settings: The resolved settings.
        device: Where the frozen part runs.
    """

    input_name: ClassVar[str]  # the suffix of the processor's output, such as `input_ids`
    default_settings: ClassVar[dict[str, Any]]  # also lists the settings that are particular to the kind
    max_batch_length: ClassVar[dict[str, int]]  # the padded length of all raw segments in one pass, by device
    cache_chunk_size: ClassVar[int] = 32  # the number of values in one cache file, which a killed job can lose

    def __init__(
        self,
        settings: EncoderConfig,
        device: torch.device | str | None = None,
        hub_arguments: HubArguments | None = None,
    ) -> None:
        self.settings = settings
        self.device = resolve_device(device)
        self.hub_arguments = hub_arguments or {}
        self._frozen_models: dict[tuple[torch.device, torch.dtype], nn.Module] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.settings, self.device, self.hub_arguments)  # without the loaded models

    # Settings

    @classmethod
    def resolve_settings(cls, settings: EncoderConfig, hub_arguments: HubArguments | None = None) -> EncoderConfig:
        """Validate `settings`, pin the revision and fill in the defaults."""
        overrides = settings.to_dict()
        for name in overrides:
            check_choice("encoder setting", name, [*_COMMON_SETTINGS, *cls.default_settings])
        values = cls.default_settings | overrides
        if values["model"] != cls.default_settings["model"]:
            values["layers"] = settings.layers  # the default layers are those of the default model
        if Path(values["model"]).is_dir():
            values["model"] = str(Path(values["model"]).resolve())
        values["revision"] = resolve_revision(values["model"], settings.revision, hub_arguments)
        encoder = cls(EncoderConfig.from_dict(values), "cpu", hub_arguments)
        encoder.settings = encoder._resolve_layers()
        return encoder.resolve_kind_settings()

    def _resolve_layers(self) -> EncoderConfig:
        settings = self.settings
        tuned_layers = settings.tuned_layers
        is_tuned = bool(tuned_layers or settings.lora_rank)
        int8 = (settings.model in INT8_MODELS and not is_tuned) if settings.int8 is None else settings.int8
        if not isinstance(int8, bool):
            raise ValueError(f"int8 must be true or false; got {int8!r}.")
        layers = settings.layers or ([self.depth] if is_tuned else self.get_default_layers())
        if not all(type(layer) is int and -self.depth - 1 <= layer <= self.depth for layer in layers):
            raise ValueError(f"The layers of {settings.model} are numbered 0 to {self.depth}; got layers={layers}.")
        layers = [layer % (self.depth + 1) for layer in layers]
        if type(settings.lora_rank) is not int or settings.lora_rank < 0:
            raise ValueError(f"lora_rank must be a non-negative integer; got {settings.lora_rank!r}.")
        if tuned_layers != "all" and (type(tuned_layers) is not int or not 0 <= tuned_layers <= max(layers)):
            raise ValueError(
                f"tuned_layers must be `all` or a number from 0 to {max(layers)} for {settings.model}; "
                f"got {tuned_layers!r}."
            )
        if is_tuned and len(layers) > 1:
            raise ValueError(f"A tuned encoder is read at one layer; got layers={layers}. Choose one, or omit layers.")
        if settings.lora_rank and tuned_layers in (0, "all"):
            tuned_layers = max(layers)
        return replace(settings, layers=layers, tuned_layers=tuned_layers, int8=int8 or None)

    @cached_property
    def pretrained_arguments(self) -> dict[str, Any]:
        """The arguments of every `from_pretrained` call for this encoder."""
        model = self.settings.model
        revision = str(self.settings.revision)
        arguments = {"pretrained_model_name_or_path": model, "trust_remote_code": False}
        if not revision.startswith(DIRECTORY_REVISION_PREFIX):
            return arguments | {"revision": revision, **self.hub_arguments}
        if not Path(model).is_dir() or resolve_revision(model) != revision:
            raise ValueError(f"The encoder in {model} is missing or has changed since training. Restore the original.")
        return arguments

    def load_pretrained(self, auto_class: Any, **kwargs: Any) -> Any:
        """Call `auto_class.from_pretrained` for this encoder's model and revision."""
        with explain_hub_errors(self.settings.model), suppress_transformers_logging():
            return auto_class.from_pretrained(**self.pretrained_arguments, **kwargs)

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config of the pretrained model."""
        return self.load_config()

    @property
    def depth(self) -> int:
        """The number of layers of the pretrained model."""
        return self.config.num_hidden_layers

    @property
    def width(self) -> int:
        """The hidden size of the pretrained model."""
        return self.config.hidden_size

    @property
    def size(self) -> int:
        """The width of one feature vector."""
        return self.width * len(self.settings.layers)

    @property
    def top_layer(self) -> int:
        """The highest layer that is read."""
        return max(self.settings.layers)

    @property
    def frozen_layers(self) -> list[int]:
        """The layers whose states are the output of the frozen part."""
        tuned_layers = self.settings.tuned_layers
        if not tuned_layers:
            return self.settings.layers
        return [0 if tuned_layers == "all" else self.top_layer - tuned_layers]

    @property
    def has_frozen_part(self) -> bool:
        """Whether there is an output to cache."""
        tuned_layers = self.settings.tuned_layers
        return not tuned_layers or (tuned_layers != "all" and self.is_splittable)

    @property
    def precision(self) -> str:
        """The arithmetic of the frozen part on `device`: "int8", "bfloat16" or "float32"."""
        if self.device.type == "cpu":
            return "int8" if self.settings.int8 and allows_int8() else "float32"
        return "bfloat16" if allows_bfloat16(self.device.type) else "float32"

    @property
    def cache_identity(self) -> dict[str, Any]:
        """Everything that the output of the frozen part depends on, as JSON."""
        settings = replace(self.settings, layers=self.frozen_layers, lora_rank=0, int8=None).to_dict()
        if self.settings.tuned_layers:
            settings["tuned_layers"] = True
        return settings if self.precision == "float32" else settings | {self.precision: True}

    # Models

    def _has_final_norm(self, output_layer: int) -> bool:
        return output_layer == self.depth or (self.settings.final_norm and output_layer == self.top_layer)

    def _count_loaded_layers(self, output_layer: int) -> int:
        """Return the number of layers to load in order to read `output_layer`.

        transformers applies the final normalization to the last loaded layer. Where it must not apply and cannot be
        removed, one more layer is loaded.
        """
        can_remove_norm = self.is_splittable and self.has_frozen_part
        return max(1, output_layer) if self._has_final_norm(output_layer) or can_remove_norm else output_layer + 1

    def _load_truncated_model(
        self, output_layer: int, dtype: torch.dtype = torch.float32, attn_implementation: str | None = None
    ) -> nn.Module:
        config = self.load_config()
        if attn_implementation:
            config._attn_implementation = attn_implementation
        layer_count = self._count_loaded_layers(output_layer)
        if layer_count < self.depth:
            config.num_hidden_layers = layer_count
        config.update({name: value for name, value in _DISABLED_MODEL_SETTINGS.items() if hasattr(config, name)})
        model = self.load_model(config, dtype)
        if self.is_splittable and getattr(model, "pooler", None) is not None:
            model.register_module("pooler", None)
        if self.final_norm_name and self.has_frozen_part and not self._has_final_norm(output_layer):
            model.set_submodule(self.final_norm_name, nn.Identity())
        return model.requires_grad_(False).eval()

    def load_config(self) -> PreTrainedConfig:
        """Return a new copy of the config of the part of the pretrained model that encodes this kind."""
        return self.load_pretrained(AutoConfig)

    def load_model(self, config: PreTrainedConfig, dtype: torch.dtype, auto_class: type = AutoModel) -> nn.Module:
        """Load the encoder of the pretrained model with `config`."""
        # By default, transformers may download kernels from the Hub that replace the model's layers.
        options = {"config": config, "dtype": dtype, "output_loading_info": True, "use_kernels": False}
        model, report = self.load_pretrained(auto_class, **options)
        for key in sorted(report["missing_keys"]):
            tied_key = model.all_tied_weights_keys.get(key)
            if tied_key and tied_key not in report["missing_keys"]:
                # transformers disables tying while the `from_pretrained` of an `MMS2SModel` builds its modules.
                module_name, _, parameter_name = key.rpartition(".")
                setattr(model.get_submodule(module_name), parameter_name, model.get_parameter(tied_key))
            elif not any(name in key for name in (*_UNUSED_WEIGHTS, "decoder.")):
                raise ValueError(f"{self.settings.model} lacks weights such as {key}. Choose another encoder.")
        return model.get_encoder() if config.is_encoder_decoder or hasattr(model, "shared") else model

    @property
    def frozen_model(self) -> nn.Module:
        """The frozen part on `device`. It is downloaded on first use."""
        dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        key = (resolve_device(self.device if self.device.index else self.device.type), dtype)
        if key not in self._frozen_models:
            with torch.inference_mode(False):  # the same weights also serve training
                with torch.device("cpu"):
                    model = self._load_truncated_model(max(self.frozen_layers), dtype)
                enable_cpu_kernels(model, int8=bool(self.settings.int8))
                self._frozen_models[key] = model.to(self.device)
        return self._frozen_models[key]

    def create_tuned_model(self, is_trained: bool = True, attn_implementation: str | None = None) -> nn.Module:
        """Load the tuned part on the CPU. Its `parameters()` are exactly the weights to train, if `is_trained`."""
        with torch.device("cpu"), torch.inference_mode(False):
            model = self._load_truncated_model(self.top_layer, attn_implementation=attn_implementation)
            stack = find_layer_stack(model, self._count_loaded_layers(self.top_layer))
            trained_parameters = self._select_trained_parameters(model, stack)
        if stack is not None and self.has_frozen_part:
            # `del stack[i]` would renumber the remaining layers, and with them the state-dict keys.
            for layer_index in range(self.frozen_layers[0]):
                delattr(stack, str(layer_index))
            self.remove_embeddings(model)
        freeze_as_buffers(model, trained_parameters if is_trained else set())
        enable_cpu_kernels(model, int8=bool(self.settings.int8), is_frozen=False)
        return model

    def _select_trained_parameters(self, model: nn.Module, stack: nn.ModuleList | None) -> set[nn.Parameter]:
        layers = list(stack or ())
        if self.settings.tuned_layers == "all":
            unread_parameters = set(nn.ModuleList(layers[self.top_layer :]).parameters())
            return {
                parameter
                for name, parameter in model.named_parameters()
                if parameter not in unread_parameters and not any(unused in name for unused in _UNUSED_WEIGHTS)
            }
        if not layers:
            raise ValueError(
                f"The top layers of {self.settings.model} cannot be trained separately. "
                "Set tuned_layers to `all` or 0, without lora_rank."
            )
        tuned_layers = layers[self.frozen_layers[0] : self.top_layer]
        if not self.settings.lora_rank:
            return set(nn.ModuleList(tuned_layers).parameters())
        add_lora(model, tuned_layers, self.settings.lora_rank)
        return {parameter for name, parameter in model.named_parameters() if "lora_" in name}

    def run_model(self, model: nn.Module, layers: Sequence[int], **inputs: Tensor) -> Tensor:
        """Return the [segments, positions, size] states of a transformers model at `layers`, concatenated."""
        last_layer = self._count_loaded_layers(max(layers))
        with disable_cudnn_attention():
            output = model(**inputs, output_hidden_states=min(layers) < last_layer)
        states = [output.last_hidden_state if layer == last_layer else output.hidden_states[layer] for layer in layers]
        if states[0].dim() == 4:  # the feature map of a convolutional network
            return states[0].flatten(2).transpose(1, 2)
        return torch.cat(states, -1) if len(states) > 1 else states[0]

    # Encoding

    @torch.no_grad()
    def __call__(self, values: Sequence[object]) -> list[np.ndarray]:
        """Return the frozen part's [steps, size] float16 output for each value. No steps means absent.

        Raises:
            RowError: If a value is invalid or unreadable.
        """
        outputs: list[list[np.ndarray]] = [[] for _ in values]
        for row_index, steps in self._create_batcher(self._run_frozen_part, is_raw=True).map_stream(
            self.preprocess(values)
        ):
            outputs[row_index].append(steps)
        return [self._join_segment_outputs(segment_outputs) for segment_outputs in outputs]

    def _join_segment_outputs(self, segment_outputs: list[np.ndarray]) -> np.ndarray:
        if not segment_outputs:
            return np.zeros((0, self.size), np.float16)
        steps = np.concatenate(segment_outputs)
        if self.settings.tuned_layers or self.settings.pooling in (None, "none"):
            return steps
        batch = torch.from_numpy(steps).float()[None]
        return _round_to_float16(self.pool_rows(batch, torch.ones_like(batch[..., 0], dtype=torch.bool))[0])[0].numpy()

    def encode(self, values: Tensor, mask: Tensor, tuned: nn.Module | None, is_raw: bool = True) -> MaskedTensor:
        """Return the [rows, steps, size] features of a padded batch on `device`, and their mask.

        Args:
            values: [rows, length, ...]: each row's raw segments end to end, or else the frozen part's output.
            mask: [rows, length], left-aligned.
            tuned: The result of `create_tuned_model`, or None for a frozen encoder.
            is_raw: Whether `values` are tokens, samples or pixels.
        """
        if not self.has_frozen_part:
            if not is_raw:
                raise ValueError(f"{self.settings.model} is tuned as a whole, so it takes raw input and no features.")
            batcher = self._create_batcher(partial(self.encode_segments, tuned=tuned), is_raw=True)
            return self.pool_rows(*batcher.map_rows(values, mask, self.segment_length, self.size))
        if is_raw:
            batcher = self._create_batcher(self._run_frozen_part, is_raw=True)
            values, mask = batcher.map_rows(values, mask, self.segment_length, self.size)
        if tuned is not None:
            positions = values.shape[1] if self.settings.across_windows else self.segment_positions
            batcher = self._create_batcher(partial(self._run_tuned_part, tuned), is_raw=False)
            return self.pool_rows(*batcher.map_rows(values, mask, positions, self.size))
        if self.settings.pooling in (None, "none"):
            return values, mask
        values, mask = self.pool_rows(values.float(), mask)
        return _round_to_float16(values), mask

    def encode_segments(self, segments: Tensor, mask: Tensor, tuned: nn.Module | None) -> MaskedTensor:
        """Return the pooled features of a padded batch of raw segments, and their mask, in one pass of each part."""
        if tuned is None:
            return self._run_frozen_part(segments, mask)
        if self.has_frozen_part:
            return self._run_tuned_part(tuned, *self._run_frozen_part(segments, mask))
        states, mask = self.compute_states(tuned, segments, mask, self.settings.layers)
        return self.pool_segments(states.float(), mask)

    def _run_frozen_part(self, segments: Tensor, mask: Tensor) -> MaskedTensor:
        """Return the output that the cache stores. It is rounded to float16, so the cache changes no prediction."""
        with torch.no_grad(), torch.autocast(segments.device.type, enabled=False):
            states, mask = self.compute_states(self.frozen_model, segments, mask, self.frozen_layers)
            if not self.settings.tuned_layers:
                states, mask = self.pool_segments(states, mask)
            return _round_to_float16(states), mask

    def _run_tuned_part(self, tuned: nn.Module, states: Tensor, mask: Tensor) -> MaskedTensor:
        with disable_cudnn_attention():
            states = self.run_upper_layers(tuned, states, mask)
        return self.pool_segments(states.float(), mask)

    def _create_batcher(self, function: SegmentFunction, is_raw: bool) -> SegmentBatcher:
        """Return a batcher for raw segments, or else for segments of the frozen part's output."""
        if self.input_name == "input_ids":
            # Each additional pass of tuned layers over tokens would compute all their weight gradients again.
            uses_tuned_limits = torch.is_grad_enabled() and not (is_raw and self.has_frozen_part)
        else:
            uses_tuned_limits = not is_raw
        limits = MAX_TUNED_POSITIONS if uses_tuned_limits else self.max_batch_length
        max_batch_length = limits["cpu" if self.device.type == "cpu" else "accelerator"]
        if is_raw and self.has_frozen_part and self.precision == "int8" and not self.uses_packed_kernel:
            max_batch_length = 1  # a batch changes the last digits of float operations, which int8 would amplify
        get_padded_length = self.get_padded_length if is_raw else int
        get_min_length = partial(self.get_min_batch_length, is_raw=is_raw)
        return SegmentBatcher(function, self.device, max_batch_length, get_padded_length, get_min_length)

    def preprocess_rows(self, values: Sequence[Any]) -> list[np.ndarray | None]:
        """Return each value's segments end to end, or None if it has none."""
        segments: list[list[np.ndarray]] = [[] for _ in values]
        for row_index, segment in self.preprocess(values):
            segments[row_index].append(segment)
        return [np.concatenate(row) if len(row) > 1 else row[0] if row else None for row in segments]

    def count_cached_steps(self, values: Sequence[object]) -> int:
        """Return about how many steps the frozen part gives for all `values` together, without running it."""
        if not self.settings.tuned_layers and self.settings.pooling not in (None, "none"):
            return len(values)
        step_count = 0
        for _, segment in self.preprocess(values):
            mask = torch.ones(1, self.count_positions(len(segment)), dtype=torch.bool, device="cpu")
            if not self.settings.tuned_layers:
                _, mask = self.pool_segments(mask[..., None].float(), mask)
            step_count += mask.shape[1]
        return step_count

    # The interface of a kind of modality

    @property
    def segment_length(self) -> int:
        """The length of every segment of a value except its last."""
        raise NotImplementedError

    @property
    def segment_positions(self) -> int:
        """The number of hidden states of a segment of `segment_length`."""
        return self.count_positions(self.segment_length)

    @property
    def is_splittable(self) -> bool:
        """Whether `run_upper_layers` and `final_norm_name` support the architecture."""
        return False

    @property
    def final_norm_name(self) -> str | None:
        """For a splittable architecture, the name of the normalization after the last layer, if it has one."""
        return None

    @property
    def uses_packed_kernel(self) -> bool:
        """Whether the layers run without padding, so that segments of all lengths share a batch."""
        return False

    def resolve_kind_settings(self) -> EncoderConfig:
        """Validate the settings that are particular to the kind, and return `settings` with their defaults."""
        raise NotImplementedError

    def get_default_layers(self) -> list[int]:
        """Return the layers that a frozen encoder is read at by default."""
        return [self.depth]

    def preprocess(self, values: Sequence[Any]) -> Segments:
        """Return the segments of raw values. An invalid value raises a `RowError`."""
        raise NotImplementedError

    def compute_states(self, model: nn.Module, segments: Tensor, mask: Tensor, layers: Sequence[int]) -> MaskedTensor:
        """Return the [segments, positions, size] states of `model` at `layers`, and their mask."""
        raise NotImplementedError

    def remove_embeddings(self, model: nn.Module) -> None:
        """Adapt the part of a splittable model below its layers for `run_upper_layers`."""

    def run_upper_layers(self, model: nn.Module, states: Tensor, mask: Tensor) -> Tensor:
        """Return the output of the tuned part of a splittable model, given the frozen part's `states`."""
        raise NotImplementedError

    def get_padded_length(self, length: int) -> int:
        """Return the length that the model pads a raw segment of `length` to."""
        return length

    def get_min_batch_length(self, longest: int, is_raw: bool) -> float:
        """Return the length of the shortest segment that may share a batch with one of length `longest`."""
        if self.device.type != "cpu" or self.uses_packed_kernel:
            return 0
        return 0.8 * longest - 2 if is_raw else 0.5 * longest  # padding costs a CPU as much as real positions

    def count_positions(self, length: int) -> int:
        """Return the number of hidden states of a raw segment of `length`."""
        return length

    def pool_segments(self, states: Tensor, mask: Tensor) -> MaskedTensor:
        """Reduce the [segments, positions, size] states to [segments, steps, size] features."""
        raise NotImplementedError

    def pool_rows(self, steps: Tensor, mask: Tensor) -> MaskedTensor:
        """Reduce the steps of all the segments of each row, as the setting `pooling` specifies."""
        if self.settings.pooling in (None, "none"):
            return steps, mask
        total = steps.where(mask[..., None], 0).sum(1, keepdim=True)
        divisor = 1 if self.settings.pooling == "sum" else mask.sum(1).clamp_min(1)[:, None, None]
        return total / divisor, mask.any(1, keepdim=True)

    def compute_cache_key(self, value: Any) -> bytes:
        """Return bytes that identify the content of a raw value."""
        raise NotImplementedError

    def get_step_names(self, value: Any, step_count: int) -> list[str]:
        """Return a description of each step of a raw value, for explanations."""
        raise NotImplementedError


def _round_to_float16(features: Tensor) -> Tensor:
    if features.dtype == torch.bfloat16:
        return features.half().clamp(-FLOAT16_MAX, FLOAT16_MAX)  # bfloat16 cannot represent the bound itself
    return features.clamp(-FLOAT16_MAX, FLOAT16_MAX).half()


# For each kind of raw modality, a function that imports its class. text_encoder.py adds "text" and "context", and the
# package adds "audio", "image" and "video", whose file decoders are imported only when needed.
ENCODER_CLASSES: dict[str, Callable[[], type[PretrainedEncoder]]] = {}


def get_encoder_class(kind: str) -> type[PretrainedEncoder]:
    """Return the encoder class of a kind of raw modality."""
    if kind not in ENCODER_CLASSES:
        raise ImportError(f"Reading {kind} files needs the package. Install and import mmseq2set.")
    return ENCODER_CLASSES[kind]()


def resolve_modality(modality: ModalityConfig, hub_arguments: HubArguments | None = None) -> ModalityConfig:
    """Return `modality` with its encoder's revision pinned, and its size and default settings filled in.

    >>> resolve_modality(ModalityConfig("text", kind="text", encoder=EncoderConfig(layers=[6]))).size
    384
    """
    settings = modality.encoder
    if settings is None:
        return modality
    if modality.size and settings.revision and settings.layers and (settings.pooling or settings.steps_per_second):
        return modality
    check_choice("kind of modality", modality.kind, ENCODER_CLASSES)
    encoder_class = get_encoder_class(modality.kind)
    settings = encoder_class.resolve_settings(settings, hub_arguments)
    return replace(modality, encoder=settings, size=encoder_class(settings, "cpu", hub_arguments).size)


class EncoderRegistry:
    """The pretrained encoder of each raw modality, by name. Modalities with equal settings share one encoder."""

    def __init__(self, modalities: Sequence[ModalityConfig], hub_arguments: HubArguments | None = None) -> None:
        self.modalities = {modality.name: modality for modality in modalities}
        self.hub_arguments = hub_arguments or {}
        self._by_settings: dict[str, PretrainedEncoder] = {}
        self._by_name: dict[str, PretrainedEncoder] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # it holds only frozen weights, so the copies of a model share it

    def share_encoders(self, other: Self) -> None:
        """Use the encoders that `other` has loaded, wherever the settings are equal."""
        self._by_settings = other._by_settings
        self._by_name = {}

    def __getitem__(self, name: str) -> PretrainedEncoder:
        if name not in self._by_name:
            modality = self.modalities[name]
            if modality.encoder is None:
                raise ValueError(f"This model takes {name} as arrays of shape [steps, {modality.size}], not raw input.")
            encoder_class = get_encoder_class(modality.kind)
            key = encoder_class.__name__ + json.dumps(modality.encoder.to_dict(), sort_keys=True)
            encoder = encoder_class(modality.encoder, hub_arguments=self.hub_arguments)
            self._by_name[name] = self._by_settings.setdefault(key, encoder)
        return self._by_name[name]

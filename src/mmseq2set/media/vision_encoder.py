"""The encoders of images and of video frames."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

# The name that transformers 5.17 exports at its top level requires torchvision, which the class does not need.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ..model.configuration_mms2s import EncoderConfig
from ..model.encoders import PretrainedEncoder
from ..model.errors import check_choice
from ..model.layers import to_device
from ..model.padding import MaskedTensor
from ..model.pretrained import get_model_dtype
from ..model.segments import Segments
from .files import MediaPath, compute_file_digest, resolve_file_path
from .images import read_image
from .reading import attribute_errors_to_row, prefetch_values
from .recordings import compute_recording_key, format_time_ranges, read_frames, validate_steps_per_second

MAX_GRID = 16
MAX_STEPS_PER_SECOND = 30

type ImageInput = MediaPath | Image.Image
type ImageValue = ImageInput | Sequence[ImageInput | None]


class VisionEncoder(PretrainedEncoder):
    """Gives one step for each image: its first token if `token` is "cls", or the "mean" of all its tokens.

    The whole image is resized to the model's input size, since the usual center crop would cut off people at the
    sides. A segment is one image, as [1, height, width, 3] bytes.
    """

    input_name = "pixel_values"
    default_settings: ClassVar[dict[str, Any]] = {"model": "facebook/dinov2-small", "token": None}
    max_batch_length: ClassVar[dict[str, int]] = {"cpu": 4, "accelerator": 128}

    def resolve_kind_settings(self) -> EncoderConfig:
        settings = self.settings
        is_hierarchical = hasattr(self.config, "depths")  # such as Swin and ResNet, whose width changes by stage
        if is_hierarchical and settings.layers != [self.depth]:
            raise ValueError(f"Only the last layer of {settings.model} can be read. Omit layers.")
        has_cls_token = not is_hierarchical and not self.config.model_type.startswith("siglip")
        if settings.token == "cls" and not has_cls_token:
            raise ValueError(f"{settings.model} has no CLS token. Omit token.")
        token = settings.token or ("cls" if has_cls_token else "mean")
        check_choice("token", token, ("cls", "mean"))
        return replace(settings, token=token)

    def load_config(self) -> PreTrainedConfig:
        config = super().load_config()
        config = getattr(config, "vision_config", config)  # the image tower of models such as CLIP
        if not any(hasattr(config, name) for name in ("patch_size", "depths")) or hasattr(config, "num_frames"):
            raise ValueError(f"{self.settings.model} cannot encode images. Choose a model such as ViT or DINOv2.")
        return config

    @property
    def depth(self) -> int:
        return getattr(self.config, "num_hidden_layers", None) or len(self.config.depths)

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", None) or self.config.hidden_sizes[-1]

    @property
    def is_splittable(self) -> bool:
        return self.config.model_type in ("dinov2", "vit")

    @property
    def final_norm_name(self) -> str | None:
        return "layernorm" if self.is_splittable else None

    @cached_property
    def image_processor(self) -> Any:
        """The image processor of the pretrained model."""
        return self.load_pretrained(AutoImageProcessor)

    @cached_property
    def image_size(self) -> tuple[int, int]:
        """The width and height of the model's input."""
        processor = self.image_processor
        size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
        return size.get("width") or size["shortest_edge"], size.get("height") or size["shortest_edge"]

    @property
    def segment_length(self) -> int:
        return 1

    def count_positions(self, length: int) -> int:
        """Return the number of patches plus the CLS token. It is exact for the splittable architectures."""
        patch_size = getattr(self.config, "patch_size", 32)
        return 1 + math.prod(side // patch_size for side in self.image_size)

    def resize_image(self, value: ImageInput) -> np.ndarray:
        """Return an image as one segment."""
        return np.array(read_image(value).resize(self.image_size, self.image_processor.resample))[None]

    def compute_states(self, model: nn.Module, segments: Tensor, mask: Tensor, layers: Sequence[int]) -> MaskedTensor:
        processor = self.image_processor
        mean, std = to_device(np.array([processor.image_mean, processor.image_std], np.float32), segments.device)
        pixel_values = ((segments[:, 0] * processor.rescale_factor - mean) / std).permute(0, 3, 1, 2)
        states = self.run_model(model, layers, pixel_values=pixel_values.to(get_model_dtype(model)))
        return states, mask.expand(-1, states.shape[1])

    def run_upper_layers(self, model: Any, states: Tensor, mask: Tensor) -> Tensor:
        states = states.to(get_model_dtype(model))
        for layer in next(module for module in model.modules() if isinstance(module, nn.ModuleList)):
            output = layer(states)
            states = output if isinstance(output, Tensor) else output[0]
        return model.layernorm(states)

    def pool_segments(self, states: Tensor, mask: Tensor) -> MaskedTensor:
        steps = states[:, :1] if self.settings.token == "cls" else states.mean(1, keepdim=True)
        if self.settings.grid:
            side = math.isqrt(states.shape[1])  # the few tokens that are not patches come first
            patches = states[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
            regions = F.adaptive_avg_pool2d(patches, self.settings.grid)
            steps = torch.cat([steps, regions.flatten(2).transpose(1, 2)], 1)
        return steps, mask[:, :1].expand(-1, steps.shape[1])


class ImageEncoder(VisionEncoder):
    """Encodes a path or a PIL image, or a list of those. `pooling` "sum" or "mean" reduces a list to one step.

    With `grid` N, each image's step is followed by N x N more: the mean patch of each region, row by row.
    """

    default_settings: ClassVar[dict[str, Any]] = VisionEncoder.default_settings | {"pooling": "none", "grid": 0}
    cache_chunk_size = 256

    def resolve_kind_settings(self) -> EncoderConfig:
        settings = super().resolve_kind_settings()
        check_choice("pooling", settings.pooling, ("none", "sum", "mean"))
        if type(settings.grid) is not int or not 0 <= settings.grid <= MAX_GRID:
            raise ValueError(f"grid must be an integer from 0 to {MAX_GRID}; got {settings.grid!r}.")
        if settings.grid and (settings.pooling != "none" or len(set(self.image_size)) > 1):
            raise ValueError("grid needs pooling='none' and an encoder of square images. Omit grid.")
        return settings

    def compute_cache_key(self, value: ImageValue) -> bytes:
        with attribute_errors_to_row(0):
            return b"".join(map(_compute_image_digest, _list_images(value)))

    def preprocess(self, values: Sequence[ImageValue]) -> Segments:
        images = ((row_index, image) for row_index, value in enumerate(values) for image in _list_images(value))
        return prefetch_values(self.resize_image, images)

    def get_step_names(self, value: ImageValue, step_count: int) -> list[str]:
        image_names = [
            f"image {image_number}" if isinstance(image, Image.Image) else Path(image).name
            for image_number, image in enumerate(_list_images(value), 1)
        ]
        if self.settings.pooling != "none":
            return [", ".join(image_names)] * step_count
        regions = product(range(1, self.settings.grid + 1), repeat=2)
        suffixes = ["", *(f", row {row}, column {column}" for row, column in regions)]
        return [name + suffix for name in image_names for suffix in suffixes]


class VideoEncoder(VisionEncoder):
    """Encodes one frame for each 1 / `steps_per_second` as an image."""

    default_settings: ClassVar[dict[str, Any]] = VisionEncoder.default_settings | {"steps_per_second": 1}

    def resolve_kind_settings(self) -> EncoderConfig:
        steps_per_second = validate_steps_per_second(self.settings.steps_per_second, MAX_STEPS_PER_SECOND)
        return replace(super().resolve_kind_settings(), steps_per_second=steps_per_second)

    @property
    def frame_rate(self) -> float:
        assert self.settings.steps_per_second
        return self.settings.steps_per_second

    def compute_cache_key(self, value: MediaPath) -> bytes:
        with attribute_errors_to_row(0):
            return compute_recording_key(value)

    def preprocess(self, values: Sequence[MediaPath]) -> Segments:
        for row_index, value in enumerate(values):
            with attribute_errors_to_row(row_index):
                for frame in read_frames(value, self.frame_rate):
                    yield row_index, self.resize_image(frame)

    def get_step_names(self, value: MediaPath, step_count: int) -> list[str]:
        return format_time_ranges(value, step_count, 1 / self.frame_rate)


def _list_images(value: Any) -> list[ImageInput]:
    return [image for image in value if image is not None] if isinstance(value, list | tuple) else [value]


def _compute_image_digest(image: ImageInput) -> bytes:
    if not isinstance(image, Image.Image):
        return compute_file_digest(resolve_file_path(image))
    image = read_image(image)
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()

"""The precision that a model's trained layers predict in."""

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from .configuration_mms2s import MMS2SConfig
from .cpu_kernels import allows_bfloat16, get_requested_precision

MIN_BFLOAT16_WIDTH = 512  # narrower matrix products gain less than the casts cost


def has_wide_layers(config: MMS2SConfig) -> bool:
    """Return whether the model's trained layers are wide enough to gain from bfloat16."""
    tuned_widths = [modality.size for modality in config.modalities if modality.is_tuned]
    return max([config.hidden_size, *tuned_widths]) >= MIN_BFLOAT16_WIDTH


def uses_autocast(model: PreTrainedModel) -> bool:
    """Return whether the model's trained layers predict in bfloat16. It depends on the model and its device alone."""
    if get_requested_precision() == "bfloat16":
        return True
    has_encoder_layers = any(modality.is_tuned for modality in model.config.modalities)
    gains = has_encoder_layers or has_wide_layers(cast(MMS2SConfig, model.config))
    return gains and allows_bfloat16(model.device.type) and model.dtype == torch.float32


def use_prediction_precision(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """Return the context to predict in, which callers enter inside `torch.no_grad`."""
    if uses_autocast(model):
        return torch.autocast(model.device.type, torch.bfloat16)  # in inference mode it would not cache its casts
    return torch.inference_mode()

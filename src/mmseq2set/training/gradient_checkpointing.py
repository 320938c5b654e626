"""Turns on gradient checkpointing in the tuned encoders for the batches whose activations would not fit in memory."""

import numpy as np

from ..features.dataset import EncodedDataset
from ..model.context_windows import CONTEXT
from ..model.modeling_mms2s import MMS2SModel
from .accelerator import get_device_memory

ACTIVATION_BYTES = 128  # For each position, tuned layer and hidden unit: about the most, in float32 at 512 tokens.
MAX_ACTIVATION_FRACTION = 0.4  # Of the device's memory. The weights and the optimizer need the rest.


class GradientCheckpointing:
    """Decides for each batch of `dataset`, unless `setting` is True or False. `model` is on its training device."""

    def __init__(self, model: MMS2SModel, dataset: EncodedDataset, setting: bool | None) -> None:
        self.model = model
        self.dataset = dataset
        is_supported = any(
            getattr(backbone.tuned, "supports_gradient_checkpointing", False) for backbone in model.backbones
        )
        self.setting = setting if is_supported else False
        self.is_padded = model.device.type != "cpu"
        self.max_bytes = MAX_ACTIVATION_FRACTION * get_device_memory(model.device)
        self.is_enabled = False

    def configure_model(self, row_indices: np.ndarray) -> None:
        """Enable or disable checkpointing for the batch of these rows."""
        should_enable = self.setting
        if should_enable is None:
            should_enable = self._estimate_activation_bytes(row_indices) > self.max_bytes
        if should_enable != self.is_enabled:
            # The public wrapper of this method has another name in each version of transformers.
            self.model._set_gradient_checkpointing(should_enable)
            self.is_enabled = should_enable

    def _estimate_activation_bytes(self, row_indices: np.ndarray) -> int:
        byte_count = 0
        for name, column in self.dataset.columns.items():
            modality = self.model.config.get_modality(name)
            encoder = modality.encoder
            if encoder is None or not modality.is_tuned or modality.kind == "context":
                continue
            lengths = column.lengths[row_indices]
            if encoder.context_window and self.dataset.window_ids is not None and CONTEXT in self.dataset.columns:
                lengths_with_context = lengths + self.dataset.columns[CONTEXT].lengths[row_indices]
                row_lengths = np.maximum(lengths, lengths_with_context.clip(max=encoder.max_length))
                window_ids, inverse = np.unique(self.dataset.window_ids[row_indices], return_inverse=True)
                lengths = np.zeros(len(window_ids), np.int64)
                np.maximum.at(lengths, inverse, row_lengths)
            position_count = int(len(lengths) * lengths.max() if self.is_padded else lengths.sum())
            layer_count = max(encoder.layers) if encoder.tuned_layers == "all" else encoder.tuned_layers
            byte_count += position_count * layer_count * modality.size * ACTIVATION_BYTES
        return byte_count

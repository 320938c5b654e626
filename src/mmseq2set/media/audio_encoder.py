"""The encoder of audio: Whisper's encoder, or a model of the wav2vec 2.0 family."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoFeatureExtractor, AutoModel, PreTrainedConfig, WhisperFeatureExtractor

from ..model.configuration_mms2s import EncoderConfig
from ..model.encoders import PretrainedEncoder
from ..model.layers import disable_cudnn_attention, to_device
from ..model.padding import MaskedTensor
from ..model.pretrained import get_model_dtype
from ..model.segments import Segments
from .reading import attribute_errors_to_row, prefetch_values
from .recordings import AudioInput, compute_recording_key, format_time_ranges, read_audio, validate_steps_per_second

WINDOW_SECONDS = 30
MAX_STEPS_PER_SECOND = 50  # the frame rate of the models


class AudioEncoder(PretrainedEncoder):
    """Gives the mean of the model's frames over each 1 / `steps_per_second`. Long audio is read in windows.

    With `trim`, Whisper's input is padded to the next half second instead of the 30 seconds that it was trained on,
    which changes the features. Either way the padding depends on the window alone, and never on its batch.
    """

    input_name = "input_values"
    default_settings: ClassVar[dict[str, Any]] = {
        "model": "openai/whisper-small",
        "layers": [8],
        "steps_per_second": 2,
        "trim": True,
    }
    max_batch_length: ClassVar[dict[str, int]] = {"cpu": 30 * 16_000, "accelerator": 960 * 16_000}
    cache_chunk_size = 128

    def resolve_kind_settings(self) -> EncoderConfig:
        if not isinstance(self.settings.trim, bool):
            raise ValueError(f"trim must be true or false; got {self.settings.trim!r}.")
        steps_per_second = validate_steps_per_second(self.settings.steps_per_second, MAX_STEPS_PER_SECOND)
        return replace(self.settings, steps_per_second=steps_per_second)

    def load_config(self) -> PreTrainedConfig:
        config = super().load_config()
        if config.model_type == "whisper":
            config.decoder_layers = 0  # they never run, so they are not loaded
        elif not hasattr(config, "conv_stride"):
            raise ValueError(f"{self.settings.model} cannot encode audio. Choose a Whisper or wav2vec 2.0 model.")
        return config

    def load_model(self, config: PreTrainedConfig, dtype: torch.dtype, auto_class: type = AutoModel) -> nn.Module:
        model = super().load_model(config, dtype, auto_class)
        return VariableLengthWhisperEncoder(model) if self.is_whisper else model

    @cached_property
    def feature_extractor(self) -> Any:
        """The feature extractor of the pretrained model."""
        return self.load_pretrained(AutoFeatureExtractor)

    @property
    def sampling_rate(self) -> int:
        return self.feature_extractor.sampling_rate

    @property
    def is_whisper(self) -> bool:
        return self.config.model_type == "whisper"

    @property
    def is_splittable(self) -> bool:
        return self.config.model_type in ("whisper", "wav2vec2", "hubert")

    @property
    def final_norm_name(self) -> str | None:
        has_final_norm = self.is_whisper or (self.is_splittable and self.config.do_stable_layer_norm)
        return "encoder.layer_norm" if has_final_norm else None

    @cached_property
    def samples_per_frame(self) -> int:
        return 2 * self.feature_extractor.hop_length if self.is_whisper else self.config.inputs_to_logits_ratio

    @cached_property
    def frames_per_step(self) -> int:
        assert self.settings.steps_per_second
        return max(1, round(self.sampling_rate / self.settings.steps_per_second / self.samples_per_frame))

    @property
    def segment_length(self) -> int:
        samples_per_step = self.frames_per_step * self.samples_per_frame
        return WINDOW_SECONDS * self.sampling_rate // samples_per_step * samples_per_step

    @cached_property
    def segment_positions(self) -> int:
        length = self.segment_length
        if self.is_whisper:
            return self.count_positions(length)
        for kernel_size, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            length = (length - kernel_size) // stride + 1
        return length

    def count_positions(self, length: int) -> int:
        return -(-length // self.samples_per_frame)

    @property
    def _padding_multiple(self) -> int:
        return self.sampling_rate // 2 if self.settings.trim else WINDOW_SECONDS * self.sampling_rate

    def get_padded_length(self, length: Any) -> Any:
        """Return the padded length of a segment. For Whisper, `length` may also be a tensor."""
        if not self.is_whisper:
            return torch.sym_max(length, 2 * self.samples_per_frame)  # enough for one frame
        return (length + self._padding_multiple - 1) // self._padding_multiple * self._padding_multiple

    def get_min_batch_length(self, longest: int, is_raw: bool) -> float:
        if is_raw and not self.is_whisper:
            return longest  # wav2vec 2.0 normalizes over time, padding included
        if is_raw and self.device.type == "cpu":
            return self.get_padded_length(longest) - self._padding_multiple + 1
        return super().get_min_batch_length(longest, is_raw)

    def compute_cache_key(self, value: AudioInput) -> bytes:
        with attribute_errors_to_row(0):
            return compute_recording_key(value)

    def get_step_names(self, value: AudioInput, step_count: int) -> list[str]:
        return format_time_ranges(value, step_count, self.frames_per_step * self.samples_per_frame / self.sampling_rate)

    def preprocess(self, values: Sequence[AudioInput]) -> Segments:
        read_samples = partial(read_audio, sampling_rate=self.sampling_rate)
        for row_index, samples in prefetch_values(read_samples, enumerate(values)):
            for start in range(0, len(samples), self.segment_length):
                # A view would keep the whole recording in memory.
                yield row_index, samples[start : start + self.segment_length].copy()

    def compute_states(self, model: Any, segments: Tensor, mask: Tensor, layers: Sequence[int]) -> MaskedTensor:
        lengths = mask.sum(1)
        padding = self.get_padded_length(segments.shape[1]) - segments.shape[1]
        waveforms = F.pad(segments.float().where(mask, 0), (0, padding))
        if self.is_whisper:
            padded_lengths = self.get_padded_length(lengths.clamp_min(1))
            input_features, feature_mask = compute_log_mel(waveforms, padded_lengths, self.feature_extractor)
            with disable_cudnn_attention():
                states = model(input_features.to(get_model_dtype(model)), feature_mask, layers)
        else:
            if self.feature_extractor.do_normalize:
                variance, mean = torch.var_mean(waveforms, 1, correction=0, keepdim=True)
                waveforms = (waveforms - mean) / (variance + 1e-7).sqrt()
            states = self.run_model(model, layers, input_values=waveforms.to(get_model_dtype(model)))
        frame_count = (segments.shape[1] + self.samples_per_frame - 1) // self.samples_per_frame
        states = states.narrow(1, 0, torch.sym_min(frame_count, states.shape[1]))  # torch 2.11 cannot export a slice
        frame_starts = torch.arange(states.shape[1], device=states.device) * self.samples_per_frame
        return states, frame_starts < lengths[:, None]

    def run_upper_layers(self, model: Any, states: Tensor, mask: Tensor) -> Tensor:
        states = states.to(get_model_dtype(model)).where(mask[..., None], 0)
        bias = _create_attention_bias(mask, states.dtype)
        for layer in model.encoder.layers:
            output = layer(states, attention_mask=bias)
            states = output if isinstance(output, Tensor) else output[0]
        return model.encoder.layer_norm(states) if self.final_norm_name else states

    def pool_segments(self, states: Tensor, mask: Tensor) -> MaskedTensor:
        step_count = (mask.shape[1] + self.frames_per_step - 1) // self.frames_per_step
        padding = step_count * self.frames_per_step - mask.shape[1]
        frames = F.pad(states.float().where(mask[..., None], 0), (0, 0, 0, padding))
        totals = frames.reshape(frames.shape[0], step_count, self.frames_per_step, frames.shape[2]).sum(2)
        frame_counts = F.pad(mask.float(), (0, padding)).reshape(mask.shape[0], step_count, -1).sum(2)
        return totals / frame_counts.clamp_min(1)[..., None], frame_counts > 0


def compute_log_mel(waveforms: Tensor, lengths: Tensor, feature_extractor: WhisperFeatureExtractor) -> MaskedTensor:
    """Compute Whisper's input for a batch, on its device. Each row equals `feature_extractor`'s output for it alone.

    Args:
        waveforms: [rows, samples], zero-padded to a multiple of the hop length.
        lengths: [rows], the length that each row would be padded to alone.
        feature_extractor: The source of the window size, the hop length and the mel filters.

    Returns:
        The [rows, mel_bins, frames] log-mel spectrogram, zero after each row's length, and its [rows, frames] mask.
    """
    device = waveforms.device
    window_size = feature_extractor.n_fft
    hop_length = feature_extractor.hop_length
    # Each row is reflected at its own ends. The Fourier transform is a matrix product, which every ONNX runtime has.
    sample_indices = (torch.arange(waveforms.shape[1] + window_size, device=device) - window_size // 2).abs()
    last_indices = lengths[:, None] - 1
    sample_indices = (last_indices - (last_indices - sample_indices).abs()).clamp_min(0)
    frame_starts = torch.arange(waveforms.shape[1] // hop_length, device=device) * hop_length
    window_indices = frame_starts[:, None] + torch.arange(window_size, device=device)
    windows = waveforms.gather(1, sample_indices)[:, window_indices]

    times = np.arange(window_size)
    angles = np.outer(times, np.arange(window_size // 2 + 1)) * (2 * np.pi / window_size)
    hann_window = np.sin(np.pi * times / window_size)[:, None] ** 2
    basis = (np.concatenate([np.cos(angles), np.sin(angles)], 1) * hann_window).astype(np.float32)
    with torch.autocast(device.type, enabled=False):
        real_part, imaginary_part = (windows @ to_device(basis, device)).chunk(2, -1)
        mel_filters = to_device(feature_extractor.mel_filters.astype(np.float32), device)
        log_mel = ((real_part.square() + imaginary_part.square()) @ mel_filters).clamp_min(1e-10).log10()
    mask = frame_starts < lengths[:, None]
    maximum = log_mel.where(mask[..., None], -10).amax((1, 2), keepdim=True)
    log_mel = (log_mel.maximum(maximum - 8) + 4) / 4
    return log_mel.where(mask[..., None], 0).transpose(1, 2), mask


class VariableLengthWhisperEncoder(nn.Module):
    """Runs the layers of a `WhisperEncoder`, whose own `forward` takes no mask and only 30 seconds."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_features: Tensor, feature_mask: Tensor, layers: Sequence[int]) -> Tensor:
        """Return the [rows, frames, size] states at `layers`, concatenated. The last loaded layer is normalized."""
        hidden_states = self.embed_features(input_features, feature_mask)
        all_states = [hidden_states + self.encoder.embed_positions.weight[: hidden_states.shape[1]]]
        bias = _create_attention_bias(feature_mask[:, ::2], all_states[0].dtype)
        for layer in self.encoder.layers[: max(layers)]:
            all_states.append(layer(all_states[-1], bias))
        if max(layers) == len(self.encoder.layers):
            all_states[-1] = self.encoder.layer_norm(all_states[-1])
        return torch.cat([all_states[layer] for layer in layers], -1)

    def embed_features(self, input_features: Tensor, feature_mask: Tensor | None = None) -> Tensor:
        """Return the [rows, frames / 2, width] output of the convolutions for [rows, mel_bins, frames] features."""
        hidden_states = F.gelu(self.encoder.conv1(input_features))
        if feature_mask is not None:
            hidden_states = hidden_states * feature_mask[:, None]  # the zero padding of the second convolution
        return F.gelu(self.encoder.conv2(hidden_states)).transpose(1, 2).contiguous()

    def run_layers(self, hidden_states: Tensor, bias: Tensor | None) -> Tensor:
        """Run all layers and the final normalization. `bias` is added to the attention scores."""
        for layer in self.encoder.layers:
            hidden_states = layer(hidden_states, bias)
        return self.encoder.layer_norm(hidden_states)


def _create_attention_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, -1e4).to(dtype)[:, None, None]

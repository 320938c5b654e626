"""The modules that are exported. They call the model's own layers, and replace only its Python loops over segments."""

from typing import cast

import torch
from torch import Tensor, nn

from ..baselines.layers import LSTM
from ..model.context_windows import CONTEXT, SPEAKER, TEXT, build_windows, get_text_positions
from ..model.encoders import PretrainedEncoder
from ..model.fusion import ModalityStates
from ..model.head import EncoderOutput, EnsembleHead
from ..model.layers import masked_mean
from ..model.modeling_mms2s import MMS2SModel
from ..model.padding import MaskedTensor, align_left
from ..model.text_encoder import TextEncoder

TOKENIZED_KINDS = ("text", "context")


class ModelGraph(nn.Module):
    """Maps the values and the mask of each modality, in order, to [rows, labels] probabilities.

    A text is [rows, length] token ids, and context is [rows, neighbours, length]. Every other modality is
    [rows, steps, size] features, which for audio and images are the output of an `EncoderGraph`.
    """

    def __init__(self, model: MMS2SModel) -> None:
        super().__init__()
        self.model = model
        text_names = [modality.name for modality in model.config.modalities if modality.kind in TOKENIZED_KINDS]
        self.frozen_models = _collect_frozen_models([model.encoders[name] for name in text_names])

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = {
            name: (values, mask.bool())
            for name, values, mask in zip(self.model.config.modality_names, tensors[::2], tensors[1::2], strict=True)
        }
        return self.model.head.compute_marginals(_encode_inputs(self.model, inputs, {}))


class EncoderGraph(nn.Module):
    """Maps one segment, [samples] of audio or a [height, width, 3] image, to its [steps, size] features."""

    def __init__(self, encoder: PretrainedEncoder, tuned: nn.Module | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.tuned = tuned
        self.frozen_models = _collect_frozen_models([encoder])

    def forward(self, *tensors: Tensor) -> Tensor:
        (segment,) = tensors
        segments = segment[None] if segment.dim() == 1 else segment[None, None]
        mask = torch.ones(segments.shape[:2], dtype=torch.bool, device=segment.device)
        features, _ = self.encoder.encode_segments(segments, mask, self.tuned)
        return features[0].float()


class OnnxLSTM(nn.Module):
    """Exports an `LSTM` as the ONNX operator. The exporter's own decomposition fails on most dynamic shapes."""

    def __init__(self, lstm: LSTM) -> None:
        super().__init__()
        self.lstm = lstm

    def forward(self, states: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            return self.lstm(states)
        input_weights, hidden_weights, input_bias, hidden_bias = map(_reorder_gates, self.lstm.parameters())
        hidden_size = self.lstm.hidden_size
        output = torch.onnx.ops.symbolic(
            "LSTM",
            [states.transpose(0, 1), input_weights, hidden_weights, torch.cat([input_bias, hidden_bias], 1)],
            {"hidden_size": hidden_size},
            dtype=states.dtype,
            shape=[states.shape[1], 1, states.shape[0], hidden_size],
        )
        return output[:, 0].transpose(0, 1)


def replace_lstms(module: nn.Module) -> None:
    """Wrap each `LSTM` below `module` in an `OnnxLSTM`, in place."""
    for name, submodule in list(module.named_modules()):
        if isinstance(submodule, LSTM):
            module.set_submodule(name, OnnxLSTM(submodule))


def _reorder_gates(parameter: Tensor) -> Tensor:
    """Convert an LSTM parameter from PyTorch's gate order to that of ONNX, and add the axis of directions."""
    input_gate, forget_gate, cell_gate, output_gate = parameter.chunk(4)
    return torch.cat([input_gate, output_gate, forget_gate, cell_gate])[None]


def _collect_frozen_models(encoders: list[PretrainedEncoder]) -> nn.ModuleList:
    """Load the frozen parts as submodules, so that the exporter treats their weights as parameters."""
    return nn.ModuleList(dict.fromkeys(encoder.frozen_model for encoder in encoders if encoder.has_frozen_part))


def _encode_inputs(model: MMS2SModel, inputs: ModalityStates, frozen_features: ModalityStates) -> EncoderOutput:
    """The counterpart of `MMS2SModel.encode`. The members of an ensemble share `frozen_features`."""
    if isinstance(model.head, EnsembleHead):
        members = cast(list[MMS2SModel], model.head.members)
        return model.head.combine_outputs([_encode_inputs(member, inputs, frozen_features) for member in members])
    states = {}
    for backbone in model.backbones:
        name = backbone.name
        if model.config.get_modality(name).is_in_context_window:
            no_steps = torch.zeros_like(inputs[name][1][:, 0, :1])
            features = (no_steps[..., None] * backbone.mean, no_steps)
        elif name == TEXT and model.config.has_context_windows:
            features = _extract_window_features(model, inputs)
        else:
            features = frozen_features.get(name) or _extract_features(model, name, *inputs[name])
        if not backbone.is_tuned:
            frozen_features[name] = features
        states[name] = backbone.project_features(*features)
    return model.fuse_states(states)


def _extract_features(model: MMS2SModel, name: str, values: Tensor, mask: Tensor) -> MaskedTensor:
    """Return the left-aligned [rows, steps, size] features of one modality, and their mask."""
    kind = model.config.get_modality(name).kind
    if kind not in TOKENIZED_KINDS:
        return align_left(values, mask)
    encoder = cast(TextEncoder, model.encoders[name])
    window_ids, window_mask = _split_into_windows(encoder, values.flatten(0, -2), mask.flatten(0, -2))
    text_count = window_mask.shape[0]
    steps, step_mask = encoder.encode_segments(
        window_ids.flatten(0, 1), window_mask.flatten(0, 1), model.get_tuned_model(name)
    )
    steps, step_mask = encoder.pool_rows(
        steps.float().reshape(text_count, -1, encoder.size), step_mask.reshape(text_count, -1)
    )
    if kind == "text":
        return steps, step_mask
    neighbour_features = masked_mean(steps, step_mask).reshape(*mask.shape[:2], encoder.size)
    return align_left(neighbour_features, step_mask.any(1).reshape(mask.shape[:2]))


def _extract_window_features(model: MMS2SModel, inputs: ModalityStates) -> MaskedTensor:
    """Return the features of a text that is encoded inside its conversation. Each row has a pass of its own."""
    encoder = cast(TextEncoder, model.encoders[TEXT])
    text = align_left(*inputs[TEXT])
    windows = build_windows(encoder, text, inputs.get(CONTEXT), inputs.get(SPEAKER))
    input_ids, mask = _split_into_windows(encoder, windows.input_ids, windows.mask)
    states, _ = encoder.encode_segments(input_ids.flatten(0, 1), mask.flatten(0, 1), model.get_tuned_model(TEXT))
    text_mask = _split_into_windows(encoder, *text)[1].flatten(1)
    positions = get_text_positions(encoder, windows, text_mask)[..., None].expand(-1, -1, encoder.size)
    return encoder.pool_rows(states.float().reshape(mask.shape[0], -1, encoder.size).gather(1, positions), text_mask)


def _split_into_windows(encoder: TextEncoder, input_ids: Tensor, mask: Tensor) -> MaskedTensor:
    """Split [texts, length] token ids into [texts, windows, width], as `TextEncoder.preprocess` does.

    Each window has the text's special tokens. A window with no other token is masked, and so is an empty text.
    """
    input_ids, mask = align_left(input_ids, mask)
    prefix_length, suffix_length = encoder.special_token_counts
    special_count = prefix_length + suffix_length
    stride = encoder.segment_length - special_count
    length = input_ids.shape[1]
    window_count = (torch.sym_max(length, special_count + 1) - special_count + stride - 1) // stride
    window_starts = torch.arange(window_count, device=mask.device)[:, None] * stride  # [windows, 1]
    positions = torch.arange(torch.sym_min(length, encoder.segment_length), device=mask.device)  # [width]
    text_lengths = mask.sum(1)[:, None, None] - special_count  # [texts, 1, 1], without the special tokens
    window_lengths = (text_lengths - window_starts).clamp(0, stride)  # [texts, windows, 1], likewise

    is_suffix = positions >= prefix_length + window_lengths
    source_positions = positions + torch.where(is_suffix, text_lengths - window_lengths, window_starts)
    source_positions = torch.where(positions < prefix_length, positions, source_positions)
    window_mask = (window_lengths > 0) & (positions < window_lengths + special_count)
    window_ids = input_ids.gather(1, source_positions.where(window_mask, 0).flatten(1))
    return window_ids.reshape(window_mask.shape), window_mask

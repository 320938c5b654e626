"""The choice of arithmetic, and faster CPU implementations of `nn.Linear` and of BERT's layers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from .errors import check_choice
from .padding import is_eager_cpu_tensor

PRECISION_VARIABLE = "MMSEQ2SET_PRECISION"
MIN_INT8_WIDTH = 256  # a narrower matrix gains less than the quantization costs
PACKED_TOKEN_MULTIPLE = 32
_INT8_CACHE_NAME = "int8_cache"
_is_int8_disabled = ContextVar("is_int8_disabled", default=False)


def get_requested_precision() -> str:
    """Return the value of `MMSEQ2SET_PRECISION`: "auto", "float32" or "bfloat16"."""
    precision = os.environ.get(PRECISION_VARIABLE, "").strip().lower() or "auto"
    check_choice(f"{PRECISION_VARIABLE}:", precision, ("auto", "float32", "bfloat16"))
    return precision


@cache
def supports_bfloat16(device_type: str) -> bool:
    """Return whether the hardware multiplies in bfloat16 natively."""
    if device_type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def allows_bfloat16(device_type: str) -> bool:
    """Return whether prediction may use bfloat16. By default only accelerators do."""
    precision = get_requested_precision()
    return precision == "bfloat16" or (precision == "auto" and device_type != "cpu" and supports_bfloat16(device_type))


@cache
def supports_onednn(int8: bool) -> bool:
    """Return whether the CPU gains from oneDNN's operators, and this build of torch has them.

    The operators are private, so they are checked once against `F.linear`. In float32 they gain only with AVX-512,
    which torch's default library leaves unused on AMD processors.
    """
    capabilities = ("AVX2", "AVX512") if int8 else ("AVX512",)
    if torch.backends.cpu.get_cpu_capability() not in capabilities:
        return False
    weight = torch.arange(32, dtype=torch.float32, device="cpu").view(4, 8) / 32
    try:
        if int8:
            output = Int8Matrix(weight, None).multiply(weight)
        else:
            output = _multiply_with_onednn(weight, torch.ops.mkldnn._reorder_linear_weight(weight, 128), None)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.allclose(output, F.linear(weight, weight), atol=0.1)


def allows_int8() -> bool:
    """Return whether the encoders with the setting `int8` use it on this CPU."""
    return not _is_int8_disabled.get() and get_requested_precision() != "float32" and supports_onednn(int8=True)


@contextmanager
def disable_int8() -> Iterator[None]:
    """Run the encoders in float32 in this context."""
    token = _is_int8_disabled.set(True)
    try:
        yield
    finally:
        _is_int8_disabled.reset(token)


def enable_cpu_kernels(model: nn.Module, int8: bool = False, is_frozen: bool = True) -> None:
    """Turn each `nn.Linear` of `model` into a `CpuLinear`. The weights of a model that `is_frozen` never change."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = CpuLinear
            vars(module).update(is_frozen=is_frozen, is_int8=int8 and module.in_features >= MIN_INT8_WIDTH)


class CpuLinear(nn.Linear):
    """A linear layer that multiplies through oneDNN in inference on a CPU, in int8 if `is_int8`."""

    is_frozen: bool
    is_int8: bool

    def forward(self, input: Tensor) -> Tensor:
        if self.uses_int8(input):
            return _get_int8_matrix([self]).multiply(input)
        if not (_is_cpu_inference(input) and supports_onednn(int8=False)):
            vars(self).pop(_INT8_CACHE_NAME, None)  # a training step follows, and fused optimizers leave no trace
            return super().forward(input)
        return _multiply_with_onednn(input, self.reordered_weight if self.is_frozen else self.weight, self.bias)

    def uses_int8(self, input: Tensor) -> bool:
        """Return whether `input` is multiplied in int8."""
        return self.is_int8 and _is_cpu_inference(input) and allows_int8()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != _INT8_CACHE_NAME}

    @cached_property
    def reordered_weight(self) -> Tensor:
        """The weight in oneDNN's layout, into which it would otherwise be copied at every call."""
        return torch.ops.mkldnn._reorder_linear_weight(self.weight, 128)


def _is_cpu_inference(input: Tensor) -> bool:
    is_inference = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    return is_inference and input.dtype == torch.float32 and is_eager_cpu_tensor(input)


def _get_int8_matrix(layers: Sequence[CpuLinear]) -> "Int8Matrix":
    """Return the concatenation of `layers` in int8. The first layer caches it until one of their weights changes."""
    tensors = [tensor for layer in layers for tensor in (layer.weight, layer.bias) if tensor is not None]
    key = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
    cached_key, matrix = vars(layers[0]).get(_INT8_CACHE_NAME, (None, None))
    if cached_key != key:
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        matrix = Int8Matrix(torch.cat([layer.weight for layer in layers]), bias)
        vars(layers[0])[_INT8_CACHE_NAME] = (key, matrix)
    return matrix


def _multiply_with_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


class Int8Matrix:
    """A linear layer in 8 bits, with a scale for each output feature and a range for each token.

    Integer sums are exact, so a token's result is the same in any batch. torch's dynamic quantization takes one range
    for a whole batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # AVX2 adds the products of two adjacent weights in 16 bits, so their sum must also fit in 8 bits.
        pair_sums = weight[:, :-1:2] + weight[:, 1::2]
        self.scales = torch.maximum(weight.abs().amax(1), pair_sums.abs_().amax(1)).clamp_min(1e-30) / 127
        integers = (weight / self.scales[:, None]).round_()
        self.row_sums = integers.sum(1) * self.scales
        self.bias = torch.zeros_like(self.scales) if bias is None else bias
        self.packed_weight = torch.ops.onednn.qlinear_prepack(integers.char(), None)
        self.zero_points = torch.zeros_like(self.scales, dtype=torch.int64)

    def multiply(self, input: Tensor) -> Tensor:
        """Return the layer's float32 output for the [..., in_features] `input`."""
        tokens = input.reshape(-1, input.shape[-1])
        minimum = tokens.amin(1, keepdim=True)
        shifted = tokens - minimum
        token_scales = shifted.amax(1, keepdim=True).clamp_min_(1e-30).div_(255)
        levels = shifted.div_(token_scales).round_().int().byte()  # the direct cast to bytes is several times slower
        weight = (self.packed_weight, self.scales, self.zero_points)
        output = torch.ops.onednn.qlinear_pointwise.default(
            levels, 1.0, 0, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return output.mul_(token_scales).addcmul_(minimum, self.row_sums).add_(self.bias).view(*input.shape[:-1], -1)


def is_plain_bert(config: PreTrainedConfig) -> bool:
    """Return whether `run_packed_bert_layers` computes the same as the model's own layers."""
    is_bert = config.model_type in ("bert", "roberta", "xlm-roberta")
    return is_bert and config.hidden_act == "gelu" and not config.is_decoder


def run_packed_bert_layers(
    layers: Sequence[nn.Module], hidden_states: Tensor, mask: Tensor, output_layers: Sequence[int]
) -> Tensor:
    """Run BERT layers on the real tokens alone, packed end to end.

    Args:
        layers: The `BertLayer` modules.
        hidden_states: [texts, length, width], their input. Texts of equal length attend in one call if adjacent.
        mask: [texts, length], left-aligned.
        output_layers: The states to concatenate: 0 is the input, and `k` is the output of `layers[k - 1]`.

    Returns:
        [texts, length, width * len(output_layers)], with zeros at the padding.
    """
    lengths = [length for length in mask.sum(1).tolist() if length]
    token_count = sum(lengths)
    token_indices = mask.flatten().nonzero()[:, 0]
    tokens = hidden_states.flatten(0, 1).index_select(0, token_indices)
    # With AVX-512, oneDNN caches a kernel of over 1 MB for each token count. A filler text limits the distinct counts.
    filler_length = -token_count % PACKED_TOKEN_MULTIPLE
    if filler_length and token_count > 2 * PACKED_TOKEN_MULTIPLE and not torch.is_grad_enabled():
        tokens = F.pad(tokens, (0, 0, 0, filler_length))
        lengths.append(filler_length)
    length_groups = [(len(list(group)), length) for length, group in groupby(lengths)]

    outputs = {0: tokens}
    for layer_number, layer in enumerate(layers[: max(output_layers)], 1):
        tokens = _run_bert_layer(layer, tokens, length_groups)
        if layer_number in output_layers:
            outputs[layer_number] = tokens
    features = torch.cat([outputs[layer_number][:token_count] for layer_number in output_layers], -1)
    if token_count < mask.numel():
        features = features.new_zeros(mask.numel(), features.shape[1]).index_copy_(0, token_indices, features)
    return features.view(*mask.shape, -1)


def _run_bert_layer(layer: Any, tokens: Tensor, length_groups: list[tuple[int, int]]) -> Tensor:
    attention = layer.attention.self
    dropout = attention.dropout.p if layer.training else 0.0
    groups = _project_qkv(attention, tokens).split_with_sizes([count * length for count, length in length_groups])
    contexts = []
    for qkv, (count, length) in zip(groups, length_groups, strict=True):
        query, key, value = qkv.view(count, length, 3, attention.num_attention_heads, -1).permute(2, 0, 3, 1, 4)
        context = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        contexts.append(context.transpose(1, 2).reshape(count * length, -1))
    tokens = _add_residual(layer.attention.output, torch.cat(contexts), tokens)
    return _add_residual(layer.output, F.gelu(layer.intermediate.dense(tokens)), tokens)


def _add_residual(block: Any, tokens: Tensor, residual: Tensor) -> Tensor:
    return block.LayerNorm(residual + block.dropout(block.dense(tokens)))


def _project_qkv(attention: Any, tokens: Tensor) -> Tensor:
    """Return the concatenated queries, keys and values. Int8 or frozen projections are one multiplication."""
    projections = (attention.query, attention.key, attention.value)
    if isinstance(attention.query, CpuLinear) and attention.query.uses_int8(tokens):
        return _get_int8_matrix(projections).multiply(tokens)
    if not getattr(attention.query, "is_frozen", False):
        return torch.cat([projection(tokens) for projection in projections], 1)
    if "fused_qkv" not in vars(attention):
        fused = nn.Linear(attention.query.in_features, 3 * attention.query.out_features, device="meta")
        fused.weight = nn.Parameter(torch.cat([projection.weight for projection in projections]), requires_grad=False)
        fused.bias = nn.Parameter(torch.cat([projection.bias for projection in projections]), requires_grad=False)
        enable_cpu_kernels(fused)
        vars(attention)["fused_qkv"] = fused  # not a submodule, so that an export does not store it twice
    return attention.fused_qkv(tokens)

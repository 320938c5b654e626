"""Compiles the training passes of a tuned text encoder, on a few padded shapes so that CUDA graphs can be replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ..model.cpu_kernels import CpuLinear

ROW_MULTIPLE = 4
LENGTH_MULTIPLE = 32


def compile_text_model(model: nn.Module, max_length: int, use_cuda_graphs: bool) -> None:
    """Make the transformers model `model` run compiled whenever it computes gradients. Its weights keep their names.

    Args:
        model: The tuned part of a text encoder.
        max_length: The longest input that `model` accepts.
        use_cuda_graphs: Whether to replay the kernels of each shape. A replay overwrites the previous gradients.
    """
    for module in model.modules():
        if isinstance(module, CpuLinear):
            module.__class__ = nn.Linear  # type: ignore[assignment]  # Its choice of a kernel would split the graph.
    eager_forward = model.forward

    def compute_states(**inputs: Tensor) -> Tensor:
        return eager_forward(**inputs).last_hidden_state

    compiled: Callable[..., Tensor] = torch.compile(
        compute_states, dynamic=True, mode="reduce-overhead" if use_cuda_graphs else "default"
    )

    def forward(attention_mask: Tensor, output_hidden_states: bool = False, **inputs: Tensor) -> Any:
        if output_hidden_states or not torch.is_grad_enabled():
            return eager_forward(**inputs, attention_mask=attention_mask, output_hidden_states=output_hidden_states)
        [(name, values)] = inputs.items()
        row_count, length = values.shape[:2]
        padded_length = min(max_length, length + -length % LENGTH_MULTIPLE)
        # The padding repeats the last row and the last position, so it is finite. No real position attends to it.
        rows = torch.arange(row_count + -row_count % ROW_MULTIPLE, device=values.device).clamp_max(row_count - 1)
        positions = torch.arange(max(length, padded_length), device=values.device)
        sources = positions.clamp_max(length - 1)
        mask = attention_mask.index_select(0, rows).index_select(-1, sources)
        mask = mask.masked_fill(positions >= length, torch.finfo(mask.dtype).min if mask.is_floating_point() else 0)
        if mask.dim() == 4 and mask.shape[2] > 1:
            mask = mask.index_select(2, sources)
        states = compiled(**{name: values.index_select(0, rows).index_select(1, sources)}, attention_mask=mask)
        return BaseModelOutput(states[:row_count, :length].clone())  # The next replay would overwrite a view.

    model.forward = forward

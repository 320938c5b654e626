"""Converts a module to an ONNX graph, and quantizes, specializes and saves such graphs."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_remainder
from torch import Tensor, nn

OPSET_VERSION = 18
QUANTIZATION_BLOCK_SIZE = 64  # The number of weights that share a scale.
MIN_QUANTIZED_ROWS = 256  # A matrix with fewer input features, or a table with fewer entries, stays in float32.
EXPORTER_LOGGERS = ("torch.onnx", "torch.export", "torch._export", "onnxscript", "onnx_ir")


def convert_to_onnx(
    module: nn.Module, inputs: Mapping[str, Tensor], output_name: str, dynamic_axes: Mapping[str, Sequence[str | None]]
) -> onnx.ModelProto:
    """Capture a module with `torch.export`, and convert it to ONNX.

    Args:
        module: A module whose `forward` takes `*inputs` and returns one tensor.
        inputs: Example inputs by name. A dynamic dimension must not have the size 0 or 1 in them.
        output_name: The name of the graph's output.
        dynamic_axes: For each input, the names of its leading dimensions, which may have any size. None fixes one.

    Returns:
        The graph with its weights.
    """
    dynamic_shapes = tuple(
        {axis: axis_name for axis, axis_name in enumerate(dynamic_axes.get(name, ())) if axis_name} for name in inputs
    )
    for name in EXPORTER_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=[output_name],
            dynamic_shapes=(dynamic_shapes,),
            opset_version=OPSET_VERSION,
            custom_translation_table=SCALAR_TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter records each node's stack trace, which has the paths of this machine.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    model.graph.ClearField("metadata_props")
    return model


def _translate_scalar_product(self: Any, other: float) -> Any:
    return opset18.Mul(self, opset18.CastLike(other, self))  # type: ignore[type-var]


def _translate_scalar_remainder(self: Any, other: float) -> Any:
    return aten_remainder(self, opset18.CastLike(other, self))  # type: ignore[type-var]


# The translations of these operators in onnxscript 0.7 fail if the scalar is a dynamic dimension.
SCALAR_TRANSLATIONS: dict[Callable[..., object], Callable[..., object]] = {
    torch.ops.aten.mul.Scalar: _translate_scalar_product,
    torch.ops.aten.remainder.Scalar: _translate_scalar_remainder,
}


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    """Save a graph with its weights in a separate file, which other graphs can share and which may exceed 2 GB."""
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}_data")


def quantize_weights(model: onnx.ModelProto) -> None:
    """Quantize the large matrices and embedding tables to 8 bits, in place.

    `MatMulNBits` scales each block of each token's activations separately. The usual dynamic quantization has one scale
    for a whole batch, which would make a row's prediction depend on the other rows.
    """
    graph = model.graph
    matrices = {
        initializer.name: numpy_helper.to_array(initializer)
        for initializer in graph.initializer
        if initializer.data_type == TensorProto.FLOAT and len(initializer.dims) == 2
    }
    quantized_arrays: dict[str, np.ndarray] = {}
    nodes = []
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in matrices:
            matrices[node.output[0]] = matrices[node.input[0]].T
        nodes += _quantize_node(node, matrices, quantized_arrays)

    used_names = {output.name for output in graph.output}
    used_nodes = []
    for node in reversed(nodes):
        if not used_names.isdisjoint(node.output):
            used_names.update(node.input)
            used_nodes.append(node)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in quantized_arrays.items())
    graph.ClearField("node")
    graph.node.extend(reversed(used_nodes))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _quantize_node(
    node: onnx.NodeProto, matrices: Mapping[str, np.ndarray], quantized_arrays: dict[str, np.ndarray]
) -> list[onnx.NodeProto]:
    """Return the nodes that replace `node`, and add their weights to `quantized_arrays`."""
    weight_index = {"MatMul": 1, "Gemm": 1, "Gather": 0}.get(node.op_type)
    if weight_index is None or node.input[weight_index] not in matrices:
        return [node]
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    matrix = matrices[node.input[weight_index]]
    if attributes.pop("transB", 0):
        matrix = matrix.T
    default_attributes = {"axis": 0, "transA": 0, "alpha": 1.0, "beta": 1.0}
    if len(matrix) < MIN_QUANTIZED_ROWS or not attributes.items() <= default_attributes.items():
        return [node]
    quantize = _quantize_lookup if node.op_type == "Gather" else _quantize_product
    return quantize(node, matrix, quantized_arrays)


def _quantize_blocks(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values, and the scale of each block along the last axis."""
    scales = np.abs(blocks).max(axis=-1, keepdims=True).clip(1e-30) / 127
    return (blocks / scales).round().astype(np.int8), scales


def _quantize_product(
    node: onnx.NodeProto, matrix: np.ndarray, quantized_arrays: dict[str, np.ndarray]
) -> list[onnx.NodeProto]:
    input_size, output_size = matrix.shape
    activation_name, weight_name, *bias_names = node.input
    padded_matrix = np.pad(matrix.T, [(0, 0), (0, -input_size % QUANTIZATION_BLOCK_SIZE)])
    values, scales = _quantize_blocks(padded_matrix.reshape(output_size, -1, QUANTIZATION_BLOCK_SIZE))
    quantized_arrays[f"{weight_name}.blocks"] = values.view(np.uint8) ^ 128  # The operator's zero point is 128.
    quantized_arrays[f"{weight_name}.block_scales"] = scales[..., 0]
    product_name = f"{node.output[0]}.product" if bias_names else node.output[0]
    product = helper.make_node(
        "MatMulNBits",
        [activation_name, f"{weight_name}.blocks", f"{weight_name}.block_scales"],
        [product_name],
        domain="com.microsoft",
        K=input_size,
        N=output_size,
        bits=8,
        block_size=QUANTIZATION_BLOCK_SIZE,
        accuracy_level=4,  # This level multiplies in int8.
    )
    if bias_names:
        return [product, helper.make_node("Add", [product_name, *bias_names], node.output)]
    return [product]


def _quantize_lookup(
    node: onnx.NodeProto, table: np.ndarray, quantized_arrays: dict[str, np.ndarray]
) -> list[onnx.NodeProto]:
    table_name, indices_name = node.input
    (output_name,) = node.output
    values, scales = _quantize_blocks(table)
    quantized_arrays[f"{table_name}.rows"] = values
    quantized_arrays[f"{table_name}.row_scales"] = scales
    return [
        helper.make_node("Gather", [f"{table_name}.rows", indices_name], [f"{output_name}.int8"]),
        helper.make_node("Gather", [f"{table_name}.row_scales", indices_name], [f"{output_name}.scales"]),
        helper.make_node("Cast", [f"{output_name}.int8"], [f"{output_name}.float"], to=TensorProto.FLOAT),
        helper.make_node("Mul", [f"{output_name}.float", f"{output_name}.scales"], [output_name]),
    ]


def remove_other_inputs(model: onnx.ModelProto, input_names: Sequence[str]) -> None:
    """Replace every input except `input_names` by one step of zeros for each row, which makes its modality absent."""
    graph = model.graph
    nodes = [helper.make_node("Shape", [input_names[0]], ["(row_count)"], end=1)]
    for graph_input in [graph_input for graph_input in graph.input if graph_input.name not in input_names]:
        name = graph_input.name
        tensor_type = graph_input.type.tensor_type
        row_shape = [dimension.dim_value or 1 for dimension in tensor_type.shape.dim[1:]]
        zero = helper.make_tensor("zero", tensor_type.elem_type, [1], [0])
        nodes += [
            helper.make_node("Constant", [], [f"({name} row_shape)"], value_ints=row_shape),
            helper.make_node("Concat", ["(row_count)", f"({name} row_shape)"], [f"({name} shape)"], axis=0),
            helper.make_node("ConstantOfShape", [f"({name} shape)"], [name], value=zero),
        ]
        graph.input.remove(graph_input)
    for node in reversed(nodes):
        graph.node.insert(0, node)

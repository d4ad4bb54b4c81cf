"""Bias, batch norm, residual and activation move into the matmul or convolution before them."""

import torch
from torch import Tensor

from remotetensor.dispatch.call_info import Function
from remotetensor.graph.ir import programs
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.passes import formulas
from remotetensor.graph.passes.batch_norm import SCALE_SHIFT
from remotetensor.graph.passes.fused_matmul import FusedMatmul, can_be_folded
from remotetensor.graph.passes.matching import either_way, is_tensor, names_of


def absorb(dag: Dag) -> None:
    for node in dag.walk():
        if node.is_constant or node.inherits_layout or not formulas.is_fusible(node):
            continue
        for producer in node.operands:
            matmul = FusedMatmul.of(producer) if producer.feeds_only(node) else None
            made, wanted = producer.tensor, node.tensor
            if not matmul or (made.shape, made.dtype) != (wanted.shape, wanted.dtype):
                continue
            if _extend(dag, matmul, producer, node):
                node.fuses = names_of(producer, node)
                matmul.store_in(node)
                break


def _extend(dag: Dag, matmul: FusedMatmul, producer: Node, node: Node) -> bool:
    if node.operands == [producer]:
        return _add_activation(matmul, producer, node)
    if matmul.activation or matmul.residual:
        return False
    if node.op == "row_program" and node["program"] == SCALE_SHIFT:
        x, scale, shift = node["inputs"]
        if x is not producer or not all(_is_per_channel(v, matmul) for v in (scale, shift)):
            return False
        if not _can_scale(matmul, scale):
            return False
        _scale(dag, matmul, scale)
        _shift(dag, matmul, shift)
        return True
    pairs = either_way(node) if node.op in ("add", "mul") else []
    other = next((b for a, b in pairs if a is producer and is_tensor(b)), None)
    if other is None or other.tensor.dtype != node.tensor.dtype:
        return False
    is_residual = node.op == "add" and other.tensor.shape == node.tensor.shape
    # A single row could be either, and joining it to a bias would take a step in every call.
    if (
        node.op == "add"
        and _is_per_channel(other, matmul)
        and (other.is_constant or not is_residual)
    ):
        _shift(dag, matmul, other)
    elif node.op == "mul" and _is_per_channel(other, matmul) and _can_scale(matmul, other):
        _scale(dag, matmul, other)
    elif is_residual:
        matmul.residual = other
    else:
        return False
    return True


def _add_activation(matmul: FusedMatmul, producer: Node, node: Node) -> bool:
    if formulas.row_length(node) is not None:
        return False
    writer = programs.Writer()
    value = writer.input(producer)
    if matmul.activation:
        value = writer.include(matmul.activation, [value])
    if rounding := formulas.ROUNDINGS.get(node.tensor.dtype):
        value = writer.step(rounding, value)
    formulas.write(writer, node, {producer: value})
    matmul.activation = str(writer)
    return len(writer.steps) <= programs.MAX_STEPS


def _is_per_channel(value: Node, matmul: FusedMatmul) -> bool:
    wanted = (*matmul.channels, 1, 1) if matmul.geometry else matmul.channels
    shape = value.tensor.shape
    is_float = value.tensor.dtype.is_floating_point
    return is_float and shape == (1,) * (len(shape) - len(wanted)) + wanted


def _can_scale(matmul: FusedMatmul, vector: Node) -> bool:
    """A second scale has to be multiplied into the first, and into the bias between them."""
    return matmul.rows is None and (matmul.scale is None or can_be_folded(vector))


def _flat(dag: Dag, matmul: FusedMatmul, vector: Node) -> Node:
    info = vector.tensor.reshaped(matmul.channels)
    return vector if vector.tensor.rank == 1 else dag.add(info, Tensor.reshape, vector, -1)


def _combined(dag: Dag, function: Function, a: Node | None, b: Node) -> Node:
    if a is None:
        return b
    dtype = torch.promote_types(a.tensor.dtype, b.tensor.dtype)
    return dag.add(TensorInfo(b.tensor.shape, dtype), function, a, b)


def _scale(dag: Dag, matmul: FusedMatmul, vector: Node) -> None:
    scale = _flat(dag, matmul, vector)
    if matmul.scale is None:
        matmul.inner_bias, matmul.bias = matmul.bias, None
    matmul.scale = _combined(dag, torch.mul, matmul.scale, scale)
    matmul.bias = matmul.bias and _combined(dag, torch.mul, matmul.bias, scale)


def _shift(dag: Dag, matmul: FusedMatmul, vector: Node) -> None:
    matmul.bias = _combined(dag, torch.add, matmul.bias, _flat(dag, matmul, vector))

"""Bias, batch norm, residual and activation move into the matmul or convolution before them."""

import torch

from remotetensor.backend import Device
from remotetensor.graph.ir import programs
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes import discrete, formulas
from remotetensor.graph.passes.batch_norm import SCALE_SHIFT
from remotetensor.graph.passes.fused_matmul import FusedMatmul, can_be_folded, combined
from remotetensor.graph.passes.matching import column, either_way, is_tensor, names_of


def absorb(dag: Dag, device: Device | None = None) -> None:
    for node in dag.walk():
        if node.is_constant or node.inherits_layout or not formulas.is_fusible(node):
            continue
        for producer in node.operands:
            matmul = FusedMatmul.of(producer) if producer.feeds_only(node) else None
            made, wanted = producer.tensor, node.tensor
            if not matmul or (made.shape, made.dtype) != (wanted.shape, wanted.dtype):
                continue
            if not discrete.takes(device, matmul.op, (matmul.input, matmul.weight)):
                continue
            if _extend(dag, matmul, producer, node, device):
                node.fuses, node.origin = names_of(producer, node), producer.origin
                matmul.store_in(node)
                break


def _extend(
    dag: Dag, matmul: FusedMatmul, producer: Node, node: Node, device: Device | None
) -> bool:
    if node.operands == [producer]:
        return add_activation(matmul, producer, node, device)
    if matmul.activation or matmul.residual:
        return False
    if node.op == "row_program" and node["program"] == SCALE_SHIFT:
        x, scale, shift = node["inputs"]
        if x is not producer or not (_is_per_channel(shift, matmul) and _can_scale(matmul, scale)):
            return False
        _scale(dag, matmul, scale)
        _shift(dag, matmul, shift)
        return True
    pairs = either_way(node) if node.op in ("add", "mul") else []
    other = next((b for a, b in pairs if a is producer and is_tensor(b)), None)
    if other is None or other.dtype != node.dtype:
        return False
    is_residual = node.op == "add" and other.shape == node.shape
    # A single row could be either, and joining it to a bias would take a step in every call.
    is_bias = node.op == "add" and (other.is_constant or not is_residual)
    if is_bias and _is_per_channel(other, matmul):
        _shift(dag, matmul, other)
    elif node.op == "mul" and _can_scale(matmul, other):
        _scale(dag, matmul, other)
    elif is_residual:
        matmul.residual = other
    else:
        return False
    return True


def add_activation(matmul: FusedMatmul, producer: Node, node: Node, device: Device | None) -> bool:
    if formulas.row_length(node) is not None:
        return False
    writer = programs.Writer()
    value = writer.input(producer)
    if matmul.activation:
        value = writer.include(matmul.activation, [value])
    if rounding := formulas.ROUNDINGS.get(node.dtype):
        value = writer.step(rounding, value)
    formulas.write(writer, node, {producer: value}, device)
    matmul.activation = str(writer)
    return len(writer.steps) <= programs.MAX_STEPS


def _is_per_channel(value: Node, matmul: FusedMatmul) -> bool:
    wanted = matmul.channels + (1,) * (matmul.weight.rank - 2 if matmul.geometry else 0)
    shape = value.shape
    is_float = value.dtype.is_floating_point
    return is_float and shape == (1,) * (len(shape) - len(wanted)) + wanted


def _can_scale(matmul: FusedMatmul, vector: Node) -> bool:
    """A second scale has to be multiplied into the first, and into the bias between them."""
    fits = matmul.rows is None and _is_per_channel(vector, matmul)
    return fits and (matmul.scale is None or can_be_folded(vector))


def _scale(dag: Dag, matmul: FusedMatmul, vector: Node) -> None:
    scale = column(dag, vector, 1)
    if matmul.scale is None:
        matmul.inner_bias, matmul.bias = matmul.bias, None
    matmul.scale = combined(dag, torch.mul, matmul.scale, scale)
    matmul.bias = matmul.bias and combined(dag, torch.mul, matmul.bias, scale)


def _shift(dag: Dag, matmul: FusedMatmul, vector: Node) -> None:
    matmul.bias = combined(dag, torch.add, matmul.bias, column(dag, vector, 1))

"""Constant float32 weights are rearranged once for the CPU's kernels, or for Winograd's method."""

import torch
from torch import Tensor

from remotetensor.dispatch.call_info import instances_in
from remotetensor.graph.ir import operations
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.fused_matmul import FusedMatmul, can_be_folded

# With fewer filters to a group, most of each packed panel would be padding.
_MIN_FILTERS = 8


def pack_weights(dag: Dag) -> None:
    for node in dag.walk():
        matmul = None if node.is_constant or node.inherits_layout else FusedMatmul.of(node)
        if not matmul or not matmul.weight.is_constant:
            continue
        tensors = [x.tensor for x in node.operands if x.info not in (int, float)]
        channels = matmul.weight.tensor.shape[0]
        geometry = dict(matmul.geometry)
        groups = geometry.pop("groups", 1)
        is_static = type(groups) is int and not instances_in([geometry], Node)
        if not is_static or any(x.dtype != torch.float32 for x in tensors):
            continue
        if channels // groups < _MIN_FILTERS or (matmul.scale and not can_be_folded(matmul.scale)):
            continue

        weight = _scaled(dag, matmul.weight, matmul.scale)
        info = weight.tensor.reshaped([])
        if matmul.geometry:
            steps = (geometry["stride"], geometry["dilation"], groups)
            packed = dag.add(
                info, operations.pack_conv2d, weight, node.tensor.example_shape, *steps
            )
        else:
            packed = dag.add(info, operations.pack_linear, weight)
        node.become(
            operations.packed_conv2d if matmul.geometry else operations.packed_linear,
            matmul.input,
            packed,
            channels,
            bias=_whole_bias(dag, matmul),
            residual=matmul.residual,
            activation=matmul.activation,
            **geometry,
        )


def _whole_bias(dag: Dag, matmul: FusedMatmul) -> Node | None:
    if matmul.inner_bias is None:
        return matmul.bias
    info = matmul.inner_bias.tensor.reshaped(matmul.channels)
    scaled = dag.add(info, torch.mul, matmul.inner_bias, matmul.scale)
    return dag.add(info, torch.add, scaled, matmul.bias) if matmul.bias else scaled


def _scaled(dag: Dag, weight: Node, scale: Node | None) -> Node:
    if scale is None:
        return weight
    ones = (1,) * (weight.tensor.rank - 1)
    column = dag.add(
        scale.tensor.reshaped(scale.tensor.shape + ones), Tensor.reshape, scale, -1, *ones
    )
    return dag.add(weight.info, torch.mul, weight, column)

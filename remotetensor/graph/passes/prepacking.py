"""Constant float32 weights are rearranged once for the CPU's kernels, or for Winograd's method."""

import torch

from remotetensor.dispatch.call_info import instances_in
from remotetensor.graph.ir import operations
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.fused_matmul import FusedMatmul, can_be_folded, combined
from remotetensor.graph.passes.matching import column

# With fewer filters to a group, most of each packed panel would be padding.
_MIN_FILTERS = 8


def pack_weights(dag: Dag) -> None:
    for node in dag.walk():
        matmul = None if node.is_constant or node.inherits_layout else FusedMatmul.of(node)
        if not matmul or not matmul.weight.is_constant or matmul.weight.rank == 5:
            continue
        tensors = [x.tensor for x in node.operands if x.info not in (int, float)]
        channels = matmul.weight.shape[0]
        geometry = dict(matmul.geometry)
        groups = geometry.pop("groups", 1)
        is_static = type(groups) is int and not instances_in([geometry], Node)
        if not is_static or any(x.dtype != torch.float32 for x in tensors):
            continue
        if channels // groups < _MIN_FILTERS or (matmul.scale and not can_be_folded(matmul.scale)):
            continue

        scale = matmul.scale and column(dag, matmul.scale, matmul.weight.rank)
        weight = combined(dag, torch.mul, matmul.weight, scale)
        inner_bias = matmul.inner_bias and combined(dag, torch.mul, matmul.inner_bias, matmul.scale)
        bias = combined(dag, torch.add, inner_bias, matmul.bias)
        info = weight.tensor.reshaped([])
        if matmul.geometry:
            shape, steps = node.tensor.example_shape, (geometry["stride"], geometry["dilation"])
            if matmul.weight.shape[2:] != (3, 3):  # Then graphs for all shapes can share it.
                shape = (1, channels, 1, 1)
            packed = dag.add(info, operations.pack_conv2d, weight, shape, *steps, groups)
        else:
            packed = dag.add(info, operations.pack_linear, weight)
        function = operations.packed_conv2d if matmul.geometry else operations.packed_linear
        epilogue = {"bias": bias, "residual": matmul.residual, "activation": matmul.activation}
        node.become(function, matmul.input, packed, channels, **epilogue, **geometry)

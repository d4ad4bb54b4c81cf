"""Constant float32 weights are rearranged once for the CPU's kernels, or for Winograd's method."""

import torch
from torch import Tensor

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import values_in
from remotetensor.graph.passes.product import Product, can_be_folded

# With fewer filters to a group, most of each packed panel would be padding.
_MIN_FILTERS = 8


def pack_weights(dag: Dag) -> None:
    for node in dag.walk():
        product = None if node.fixed or node.inherits_layout else Product.of(node)
        if not product or not product.weight.fixed:
            continue
        tensors = [x.tensor for x in node.operands if x.info not in (int, float)]
        channels = product.weight.tensor.shape[0]
        geometry = dict(product.geometry)
        groups = geometry.pop("groups", 1)
        is_static = type(groups) is int and not values_in(geometry)
        if not is_static or any(x.dtype != torch.float32 for x in tensors):
            continue
        if channels // groups < _MIN_FILTERS or (
            product.scale and not can_be_folded(product.scale)
        ):
            continue

        weight = _scaled(dag, product.weight, product.scale)
        info = weight.tensor.reshaped([])
        if product.geometry:
            steps = (geometry["stride"], geometry["dilation"], groups)
            packed = dag.add(
                info, operations.pack_conv2d, weight, node.tensor.example_shape, *steps
            )
        else:
            packed = dag.add(info, operations.pack_linear, weight)
        node.become(
            operations.packed_conv2d if product.geometry else operations.packed_linear,
            product.input,
            packed,
            channels,
            bias=_whole_bias(dag, product),
            residual=product.residual,
            activation=product.activation,
            **geometry,
        )


def _whole_bias(dag: Dag, product: Product) -> Node | None:
    if product.inner_bias is None:
        return product.bias
    info = product.inner_bias.tensor.reshaped(product.channels)
    scaled = dag.add(info, torch.mul, product.inner_bias, product.scale)
    return dag.add(info, torch.add, scaled, product.bias) if product.bias else scaled


def _scaled(dag: Dag, weight: Node, scale: Node | None) -> Node:
    if scale is None:
        return weight
    ones = (1,) * (weight.tensor.rank - 1)
    column = dag.add(
        scale.tensor.reshaped(scale.tensor.shape + ones), Tensor.reshape, scale, -1, *ones
    )
    return dag.add(weight.info, torch.mul, weight, column)

"""Bias, batch norm, residual and activation move into the product or convolution before them."""

import torch
from torch import Tensor

from remotetensor.dispatch.call_info import Function
from remotetensor.graph import programs
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.info import TensorInfo
from remotetensor.graph.passes import formulas
from remotetensor.graph.passes.batch_norm import SCALE_SHIFT
from remotetensor.graph.passes.matching import either_way, is_tensor, names_of
from remotetensor.graph.passes.product import Product, can_be_folded


def absorb(dag: Dag) -> None:
    for node in dag.walk():
        if node.fixed or node.inherits_layout or not formulas.is_fusible(node):
            continue
        for producer in node.operands:
            product = Product.of(producer) if producer.feeds_only(node) else None
            made, wanted = producer.tensor, node.tensor
            if not product or (made.shape, made.dtype) != (wanted.shape, wanted.dtype):
                continue
            if _extend(dag, product, producer, node):
                node.fuses = names_of(producer, node)
                product.store_in(node)
                break


def _extend(dag: Dag, product: Product, producer: Node, node: Node) -> bool:
    if node.operands == [producer]:
        return _add_activation(product, producer, node)
    if product.activation or product.residual:
        return False
    if node.op == "row_program" and node["program"] == SCALE_SHIFT:
        x, scale, shift = node["inputs"]
        if x is not producer or not all(_is_per_channel(v, product) for v in (scale, shift)):
            return False
        if not _can_scale(product, scale):
            return False
        _scale(dag, product, scale)
        _shift(dag, product, shift)
        return True
    pairs = either_way(node) if node.op in ("add", "mul") else []
    other = next((b for a, b in pairs if a is producer and is_tensor(b)), None)
    if other is None or other.tensor.dtype != node.tensor.dtype:
        return False
    is_residual = node.op == "add" and other.tensor.shape == node.tensor.shape
    # A single row could be either, and joining it to a bias would take a step in every call.
    if node.op == "add" and _is_per_channel(other, product) and (other.fixed or not is_residual):
        _shift(dag, product, other)
    elif node.op == "mul" and _is_per_channel(other, product) and _can_scale(product, other):
        _scale(dag, product, other)
    elif is_residual:
        product.residual = other
    else:
        return False
    return True


def _add_activation(product: Product, producer: Node, node: Node) -> bool:
    if formulas.row_length(node) is not None:
        return False
    writer = programs.Writer()
    value = writer.input(producer)
    if product.activation:
        value = writer.include(product.activation, [value])
    if rounding := formulas.ROUNDINGS.get(node.tensor.dtype):
        value = writer.step(rounding, value)
    formulas.write(writer, node, {producer: value})
    product.activation = str(writer)
    return len(writer.steps) <= programs.MAX_STEPS


def _is_per_channel(value: Node, product: Product) -> bool:
    wanted = (*product.channels, 1, 1) if product.geometry else product.channels
    shape = value.tensor.shape
    is_float = value.tensor.dtype.is_floating_point
    return is_float and shape == (1,) * (len(shape) - len(wanted)) + wanted


def _can_scale(product: Product, vector: Node) -> bool:
    """A second scale has to be multiplied into the first, and into the bias between them."""
    return product.rows is None and (product.scale is None or can_be_folded(vector))


def _flat(dag: Dag, product: Product, vector: Node) -> Node:
    info = vector.tensor.reshaped(product.channels)
    return vector if vector.tensor.rank == 1 else dag.add(info, Tensor.reshape, vector, -1)


def _combined(dag: Dag, function: Function, a: Node | None, b: Node) -> Node:
    if a is None:
        return b
    dtype = torch.promote_types(a.tensor.dtype, b.tensor.dtype)
    return dag.add(TensorInfo(b.tensor.shape, dtype), function, a, b)


def _scale(dag: Dag, product: Product, vector: Node) -> None:
    scale = _flat(dag, product, vector)
    if product.scale is None:
        product.inner_bias, product.bias = product.bias, None
    product.scale = _combined(dag, torch.mul, product.scale, scale)
    product.bias = product.bias and _combined(dag, torch.mul, product.bias, scale)


def _shift(dag: Dag, product: Product, vector: Node) -> None:
    product.bias = _combined(dag, torch.add, product.bias, _flat(dag, product, vector))

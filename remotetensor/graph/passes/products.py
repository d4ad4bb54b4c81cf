"""Spells every product with a matrix as `linear`, the one form that later passes look for."""

import torch.nn.functional as F
from torch import Tensor

from remotetensor.dispatch import overrides
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.passes.matching import is_inner, is_op
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight


def spell_as_linear(dag: Dag) -> None:
    for node in dag.walk():
        if node.call and node.effect is Effect.NONE and (operands := _as_linear(node)):
            input, matrix, bias = operands
            info = matrix.tensor.reshaped(matrix.tensor.shape[::-1])
            node.become(F.linear, input, dag.add(info, Tensor.permute, matrix, (1, 0)), bias)
        elif is_op(node, "view", "reshape"):
            _see_through_flattening(node)


def _as_linear(node: Node) -> tuple[Node, Node, Node | None] | None:
    assert node.call
    if node.call.op in ("matmul", "mm"):
        input, matrix = node.call.arguments.values()
        is_linear = input.tensor.rank > 1 and matrix.tensor.rank == 2
        operands = (input, matrix, None) if is_linear else None
    elif node.call.op == "addmm" and node["beta"] == node["alpha"] == 1:
        is_linear = node["input"].tensor.shape == node.tensor.shape[1:]
        operands = (node["mat1"], node["mat2"], node["input"]) if is_linear else None
    else:
        return None
    is_known = operands and (node.op or isinstance(operands[1].value, QuantizedWeight))
    return operands if is_known and node.function not in overrides.implemented else None


def _see_through_flattening(node: Node) -> None:
    """`linear(x.view(-1, k)).view(*x.shape[:-1], n)` is `linear(x)`."""
    product = node["input"]
    is_linear = product.function is F.linear and product.call and product.effect is Effect.NONE
    if not (is_linear and product.feeds_only(node)):
        return
    rows, weight, bias = product["input"], product["weight"], product["bias"]
    if weight.tensor.rank != 2 or (bias and bias.tensor.rank != 1):
        return
    if is_inner(rows, product, "view", "reshape"):
        shape = rows["input"].tensor.shape
        same_ends = shape[-1:] == rows.tensor.shape[-1:] and shape[:-1] == node.tensor.shape[:-1]
        if same_ends and node.tensor.shape[-1:] == product.tensor.shape[-1:]:
            node.become(F.linear, rows["input"], weight, bias)

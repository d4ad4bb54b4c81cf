"""Finds GELU where it is spelled out: `x / 2 * (1 + erf(...))`, or the same with tanh.

The factors may come in any order, and the argument is compared as a polynomial in `x`.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F

from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.matching import either_way, is_inner, is_number, is_op, is_tensor

# The coefficient of each power of x.
_Polynomial = dict[int, float]

_TANH_SLOPE = math.sqrt(2 / math.pi)
_FORMS: dict[str | None, tuple[str, _Polynomial]] = {
    "erf": ("none", {1: math.sqrt(0.5)}),
    "tanh": ("tanh", {1: _TANH_SLOPE, 3: 0.044715 * _TANH_SLOPE}),
}
# About float32's precision: a constant written with fewer digits is another function.
_TOLERANCE = 2e-7
_MAX_DEPTH = 8


def recognize(dag: Dag) -> None:
    for node in dag.walk():
        if not is_op(node, "mul", "div") or node.dtype.itemsize > 4:
            continue
        factors = list(_factors(node))
        tensors = [factor for factor in factors if not is_number(factor)]
        if len(tensors) == 2 and math.prod(filter(is_number, factors)) == 0.5:
            for x, gate in (tensors, tensors[::-1]):
                if is_tensor(x) and x.dtype == node.dtype and _rewrite(node, x, gate):
                    break


def _operands(node: Node) -> list[Any] | None:
    """Those of a sum or a product. Dividing by a number is a product, and no other division is."""
    if node.op != "div":
        return [node["input"], node["other"]] if node.get("alpha", 1) == 1 else None
    is_plain = not node.get("rounding_mode") and is_number(node["other"]) and node["other"]
    return [node["input"], 1 / node["other"]] if is_plain else None


def _factors(node: Node, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    for x in _operands(node) or [node]:
        is_product = depth and is_inner(x, node, "mul", "div")
        yield from _factors(x, depth - 1) if is_product else [x]


def _rewrite(node: Node, x: Node, gate: Node) -> bool:
    if not is_op(gate, "add") or gate.epoch != node.epoch:
        return False
    for curve, one in either_way(gate):
        if is_inner(curve, gate, "erf", "tanh") and is_number(one) and one == 1:
            form, wanted = _FORMS[curve.op]
            found = _polynomial(curve["input"], x, node.epoch, _MAX_DEPTH) or {}
            if found.keys() == wanted.keys() and all(
                math.isclose(found[power], wanted[power], rel_tol=_TOLERANCE) for power in wanted
            ):
                node.become(F.gelu, x, approximate=form)
                node.fuses = ("gelu",)
                return True
    return False


def _polynomial(value: Any, x: Node, epoch: int, depth: int) -> _Polynomial | None:
    if value is x or is_number(value):
        return {1: 1.0} if value is x else {0: value}
    if not (depth and is_op(value, "add", "mul", "div", "pow") and value.epoch == epoch):
        return None
    if value.op == "pow":
        is_power = value["input"] is x and value["exponent"] in (2, 3)
        return {value["exponent"]: 1.0} if is_power else None
    parts = [_polynomial(operand, x, epoch, depth - 1) for operand in _operands(value) or ()]
    a, b = parts or (None, None)
    if a is None or b is None:
        return None
    terms = [*a.items(), *b.items()]
    if value.op != "add":
        terms = [(i + j, p * q) for i, p in a.items() for j, q in b.items()]
    result: _Polynomial = {}
    for power, coefficient in terms:
        result[power] = result.get(power, 0) + coefficient
    return result

"""Attention reads keys and values that several heads share, in place of a copy for each head."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.matching import is_inner, is_op


def share(dag: Dag) -> None:
    for node in dag.walk():
        if not is_op(node, "scaled_dot_product_attention") or node.inherits_layout:
            continue
        key, value = _before_repeating(node["key"], node), _before_repeating(node["value"], node)
        if not key or not value or key.shape[1] != value.shape[1]:
            continue
        heads = {node[name].shape[-3:-2] for name in ("query", "key", "value")}
        if len(heads) == 1:
            arguments = node.binding.arguments | {"enable_gqa": True}
            arguments |= {"key": _squeezed(dag, key), "value": _squeezed(dag, value)}
            node.become(F.scaled_dot_product_attention, **arguments)


def _before_repeating(repeated: Any, user: Node) -> Node | None:
    """The [batch, heads, 1, positions, features] that was expanded and reshaped to give it."""
    if not is_inner(repeated, user, "reshape") or not is_op(repeated["input"], "expand"):
        return None
    expanded = repeated["input"]
    source: Node = expanded["input"]
    if source.rank != 5:
        return None
    batch, heads, copies, *matrix = expanded.shape
    is_static = type(heads) is int and type(copies) is int
    if not is_static or source.shape != (batch, heads, 1, *matrix):
        return None
    return source if repeated.shape == (batch, heads * copies, *matrix) else None


def _squeezed(dag: Dag, source: Node) -> Node:
    shape = source.shape
    return dag.add(source.tensor.reshaped(shape[:2] + shape[3:]), Tensor.select, source, 2, 0)

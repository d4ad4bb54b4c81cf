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
        key, value = (_before_repeating(dag, node[name], node) for name in ("key", "value"))
        heads = {node[name].shape[-3:-2] for name in ("query", "key", "value")}
        if key and value and key.shape[1] == value.shape[1] and len(heads) == 1:
            shared = {"key": key, "value": value, "enable_gqa": True}
            node.become(F.scaled_dot_product_attention, **node.binding.arguments | shared)


def _before_repeating(dag: Dag, repeated: Any, user: Node) -> Node | None:
    """The [batch, heads, positions, features] that was expanded and reshaped to give it."""
    if not is_inner(repeated, user, "reshape") or not is_op(repeated["input"], "expand"):
        return None
    expanded, source = repeated["input"], repeated["input"]["input"]
    if source.rank != 5:
        return None
    batch, heads, copies, *matrix = expanded.shape
    is_static = type(heads) is int and type(copies) is int
    if not is_static or source.shape != (batch, heads, 1, *matrix):
        return None
    if repeated.shape != (batch, heads * copies, *matrix):
        return None
    return dag.add(source.tensor.reshaped((batch, heads, *matrix)), Tensor.select, source, 2, 0)

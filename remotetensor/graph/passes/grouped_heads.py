"""Attention reads keys and values that several heads share, in place of a copy for each head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.matching import is_inner, is_op

_WIDEST_FLASH_HEAD = 256


def share(dag: Dag, runs_in_torch: bool = False) -> None:
    """On a GPU torch shares heads only in flash attention, and otherwise takes its slowest path."""
    for node in dag.walk():
        if not is_op(node, "scaled_dot_product_attention") or node.inherits_layout:
            continue
        key, value = (_before_repeating(dag, node[name], node) for name in ("key", "value"))
        heads = {node[name].shape[-3:-2] for name in ("query", "key", "value")}
        if not (key and value and key.shape[1] == value.shape[1] and len(heads) == 1):
            continue
        if not runs_in_torch or _suits_flash_attention(node):
            shared = {"key": key, "value": value, "enable_gqa": True}
            node.become(F.scaled_dot_product_attention, **node.binding.arguments | shared)
        elif _is_one_position(node):
            _attend_by_group(dag, node, key, value)


def _suits_flash_attention(node: Node) -> bool:
    widths = {node[name].shape[-1] for name in ("query", "key", "value")}
    is_narrow = all(type(x) is int and x <= _WIDEST_FLASH_HEAD for x in widths) and len(widths) == 1
    is_square = node["is_causal"] is False or node["query"].shape[-2] == node["key"].shape[-2]
    is_half = node.dtype in (torch.float16, torch.bfloat16)
    return is_narrow and is_square and is_half and node["attn_mask"] is None


def _is_one_position(node: Node) -> bool:
    mask = node["attn_mask"]
    is_shared = mask is None or mask.shape[-3:-2] in ((), (1,))
    return (
        node["query"].rank == 4 == node.rank
        and node.shape[2] == 1
        and is_shared
        and node["is_causal"] is False
    )


def _attend_by_group(dag: Dag, node: Node, key: Node, value: Node) -> None:
    """The heads that share keys are taken for so many positions of one head."""
    query, groups = node["query"], key.shape[1]
    batch, heads, _, width = query.shape
    rows = dag.add(query.tensor.reshaped((batch, heads, width)), Tensor.select, query, 2, 0)
    sizes = (groups, heads // groups)
    grouped = dag.add(
        query.tensor.reshaped((batch, *sizes, width)), Tensor.unflatten, rows, 1, sizes
    )
    arguments = node.binding.arguments | {"query": grouped, "key": key, "value": value}
    batch, _, _, width = node.shape
    described = node.tensor.reshaped
    out = dag.add(described((batch, *sizes, width)), F.scaled_dot_product_attention, **arguments)
    node.become(
        Tensor.unsqueeze, dag.add(described((batch, heads, width)), Tensor.flatten, out, 1, 2), 2
    )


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

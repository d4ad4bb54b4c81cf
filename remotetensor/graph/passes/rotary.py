"""Finds rotary embedding's `cat((-x[..., h:], x[..., :h]), -1)`, which row programs do in place.

The products and the sum around it are then fused like any others.
"""

from typing import Any

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.matching import is_inner, is_last_dim, is_op


def recognize(dag: Dag) -> None:
    for node in dag.walk():
        if not is_op(node, "cat") or not is_last_dim(node["dim"], node):
            continue
        pieces = node["tensors"]
        if isinstance(pieces, Node) or len(pieces) != 2 or not is_inner(pieces[0], node, "neg"):
            continue
        x, which = _half(pieces[1]) or (None, None)
        if which == 0 and _half(pieces[0]["input"]) == (x, 1) and node.dtype.is_floating_point:
            node.become(operations.row_program, [x], "rotate_half x0", node.dtype, False)
            node.fuses = ("rotate_half",)


def _half(node: Any) -> tuple[Node, int] | None:
    """The tensor of whose rows it is a half, and which half."""
    is_piece = is_op(node, "pick") and node["input"].op in ("chunk", "split")
    view = node["input"] if is_piece else node
    if not (is_piece or is_op(node, "slice")) or not is_last_dim(view["dim"], view["input"]):
        return None
    whole, half = view["input"], node.shape[-1]
    if type(half) is not int or half == 0 or whole.shape[-1] != 2 * half:
        return None
    if is_piece:
        return (whole, node["index"] % 2) if len(view.info) == 2 else None
    starts = {None: 0, 0: 0, half: 1, -half: 1}
    return (whole, starts[node["start"]]) if node["step"] == 1 and node["start"] in starts else None

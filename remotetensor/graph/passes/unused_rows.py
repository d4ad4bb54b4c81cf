"""Layers whose result is only sliced compute only that slice.

A language model scores the last position of a prompt, and a classifier the first. From their last
attention on, no other position matters.
"""

import dataclasses
from typing import Any

from torch import Tensor

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import Size, TensorInfo
from remotetensor.graph.passes import formulas
from remotetensor.graph.passes.matching import is_op

_MATMULS = ("linear", "quantized_linear")
_RESHAPES = ("view", "reshape")


def skip(dag: Dag) -> None:
    aliases = Aliases(dag)
    for node in dag.walk():
        # Computed by itself, a slice has other strides than torch's view.
        if node in aliases.observed or node.is_constant or not (cut := _Cut.of(node)):
            continue
        group = _feeding_only(node, dag.nodes, cut)
        if any(x.op in _MATMULS for x in group):
            kept = _recomputed(dag, group, cut)
            if node.op == "select":
                node.become(Tensor.select, kept, cut.dim, 0)
            else:
                node.replace_by(kept)


@dataclasses.dataclass(frozen=True)
class _Cut:
    dim: int
    """Counted from the end, as broadcasting aligns them. Never the last."""
    bounds: tuple[Any, Any, Any]
    whole: Size
    kept: int

    @staticmethod
    def of(node: Node) -> "_Cut | None":
        if not is_op(node, "slice", "select") or type(node["dim"]) is not int:
            return None
        x = node["input"]
        dim = node["dim"] % x.rank - x.rank
        if node.op == "slice":
            bounds, kept = (node["start"], node["stop"], node["step"]), node.shape[dim]
        elif type(index := node["index"]) is int:
            bounds, kept = (index, index + 1 or None, 1), 1
        else:
            return None
        whole = x.shape[dim]
        # Slices may have to be copied, which dropping a few rows would not pay for.
        is_small = type(kept) is int and kept > 0 and (type(whole) is not int or 2 * kept <= whole)
        return _Cut(dim, bounds, whole, kept) if dim < -1 and is_small else None

    def size_of(self, node: Node) -> Size:
        return node.shape[self.dim] if node.rank >= -self.dim else 1

    def applied_to(self, info: TensorInfo) -> TensorInfo:
        return info.reshaped((*info.shape[: self.dim], self.kept, *info.shape[self.dim + 1 :]))


def _row_operands(node: Node, cut: _Cut) -> list[Node] | None:
    """Those that have a row for each of its own. None if a row may depend on others."""
    if is_op(node, *_MATMULS):
        weight, bias = node.get("weight"), node["bias"]
        is_plain = (weight is None or weight.rank == 2) and (bias is None or bias.rank == 1)
        return [node["input"]] if is_plain and weight is not node["input"] else None
    if is_op(node, *_RESHAPES):
        return [node["input"]] if node["input"].shape == node.shape else None
    if formulas.is_fusible(node) and all(cut.size_of(x) in (cut.whole, 1) for x in node.operands):
        return [x for x in node.operands if cut.size_of(x) != 1]
    return None


def _feeding_only(root: Node, earlier: list[Node], cut: _Cut) -> dict[Node, list[Node]]:
    """The nodes whose other rows nothing reads, in order, each with its row operands."""
    group, pending = {root: [root["input"]]}, {root["input"]}
    for node in reversed(earlier):
        if not pending:
            break
        if node not in pending:
            continue
        pending.remove(node)
        is_private = all(node in group.get(user, ()) for user in node.users)
        is_movable = node.epoch == root.epoch and not (node.is_constant or node.inherits_layout)
        if is_private and is_movable and (operands := _row_operands(node, cut)):
            group[node] = operands
            pending.update(operands)
    del group[root]
    return dict(reversed(group.items()))


def _recomputed(dag: Dag, group: dict[Node, list[Node]], cut: _Cut) -> Node:
    """The slice of the group's last node, from slices of what the group reads."""
    kept: dict[Node, Node] = {}
    for node, operands in group.items():
        for x in (x for x in operands if x not in kept):
            info = cut.applied_to(x.tensor)
            kept[x] = dag.add(info, operations.sliced, x, x.rank + cut.dim, *cut.bounds)
        if node.op in _RESHAPES:
            kept[node] = kept[operands[0]]
            continue
        new = {x: x for x in node.operands} | {x: kept[x] for x in operands}
        args, kwargs = node.arguments_with(new.__getitem__)
        kept[node] = dag.add(cut.applied_to(node.tensor), node.call.function, *args, **kwargs)
        kept[node].fuses, kept[node].origin = node.fuses, node.origin
    return kept[node]

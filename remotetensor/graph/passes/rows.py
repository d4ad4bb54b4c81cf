"""Chains of elementwise operations, and of reductions along rows, become one pass over memory."""

import heapq
from typing import Any

from torch import Tensor

from remotetensor.backend import Device
from remotetensor.graph.ir import operations, programs
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.passes import formulas
from remotetensor.graph.passes.matching import is_last_dim, is_op, names_of


def fuse(dag: Dag, device: Device | None = None) -> None:
    _drop_unused_indices(dag)
    _keep_reduced_dimensions(dag)
    position = {node: index for index, node in enumerate(dag.nodes)}
    fusible = {node for node in dag.nodes if not node.is_constant and formulas.is_fusible(node)}
    if longest := device and device.longest_fused_row:
        fusible -= {x for x in fusible if type(n := formulas.row_length(x)) is int and n > longest}
    for root in reversed(dag.nodes):
        if root in fusible and not root.is_dead:
            group = _group_ending_in(root, fusible, position, device)
            if len(group) > 1:
                _rewrite(group, device)
    dag.drop_dead()


def _drop_unused_indices(dag: Dag) -> None:
    """`max(dim).values` is `amax(dim)`."""
    for node in dag.walk():
        if not is_op(node, "pick") or node["index"] != 0:
            continue
        pair = node["input"]
        if pair.op in ("min", "max") and pair.effect is Effect.NONE and pair.feeds_only(node):
            node.become(getattr(Tensor, f"a{pair.op}"), pair["input"], pair["dim"], pair["keepdim"])


def _keep_reduced_dimensions(dag: Dag) -> None:
    """A program's reductions keep their dimension, so `sum(-1)` needs a view after it."""
    for node in dag.walk():
        if not is_op(node, *programs.REDUCTIONS) or node["keepdim"] or len(node.operands) > 1:
            continue
        x = node["input"]
        is_plain = x.dtype == node.dtype and is_last_dim(node["dim"], x)
        if is_plain and x.feeds_only(node) and formulas.is_fusible(x):
            info = node.tensor.reshaped((*node.shape, 1))
            kept = dag.add(info, getattr(Tensor, str(node.op)), x, -1, keepdim=True)
            node.become(Tensor.squeeze, kept, -1)


def _group_ending_in(
    root: Node, fusible: set[Node], position: dict[Node, int], device: Device | None
) -> list[Node]:
    """The root, and the nodes that feed nothing but it and each other, in order."""
    group: list[Node] = []
    length, steps, inputs = 1, 0, set[Node]()
    pending, seen = [(-position[root], root)], {root}
    while pending:
        _, node = heapq.heappop(pending)
        # Every value has rows of one length, or else is one number for each row.
        own = {formulas.row_length(node), *node.shape[-1:], length} - {None, 1}
        writer = programs.Writer()
        formulas.write(writer, node, {}, device)
        more_inputs = inputs - {node} | set(node.operands)
        fits = steps + len(writer.steps) <= programs.MAX_STEPS
        if len(own) > 1 or not fits or len(more_inputs) > programs.MAX_INPUTS:
            continue
        if group and (_domain(node) != _domain(root) or any(x not in group for x in node.users)):
            continue
        group.append(node)
        length, steps, inputs = next(iter(own), 1), steps + len(writer.steps), more_inputs
        for operand in node.operands:
            if operand in fusible and operand not in seen:
                seen.add(operand)
                heapq.heappush(pending, (-position[operand], operand))
    return group[::-1]


def _domain(node: Node) -> tuple[Any, ...]:
    """What the steps of one program have in common."""
    return node.epoch, node.rank, node.shape[:-1], formulas.compute_dtype_of(node)


def _rewrite(group: list[Node], device: Device | None) -> None:
    root, writer, written = group[-1], programs.Writer(), dict[Node, str]()
    for node in group:
        formulas.write(writer, node, written, device)
    if formulas.compute_dtype_of(root).itemsize == 8 and all(
        x.dtype.itemsize < 8 or not x.dtype.is_floating_point for x in writer.inputs
    ):
        return  # A program computes in float64 only if an input is.
    root.fuses = names_of(*group)
    per_row = root.shape[-1:] == (1,)
    root.become(operations.row_program, writer.inputs, str(writer), root.dtype, per_row)

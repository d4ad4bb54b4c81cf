"""Gives torch's strides back to the values whose strides someone could see.

Fused kernels choose their own layouts: a packed convolution's result is channels-last, for one.
Native operations take any, so only results, written tensors and torch's operands need a copy.
"""

import dataclasses

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases, viewed_by
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.passes import formulas
from remotetensor.graph.passes.matching import is_op, is_tensor


def correct_predictions(dag: Dag) -> None:
    """A number to a tensor's power is contiguous, though fake tensors give it the exponent's
    layout. What is computed from it is then left to the kernels, which follow torch's rules."""
    corrected = set[Node]()
    for node in dag.walk():
        info = node.info
        is_contiguous = isinstance(info, TensorInfo) and info.is_contiguous
        if is_op(node, "pow") and not is_tensor(node["input"]) and not is_contiguous:
            _lay_out(dag, node, tuple(range(node.rank)))
            corrected.add(node)
        elif corrected.isdisjoint(node.operands):
            continue
        elif not is_contiguous or viewed_by(node) or formulas.is_fusible(node):
            if isinstance(info, TensorInfo):
                node.info = dataclasses.replace(info, order=None)
            node.inherits_layout = True
            corrected.add(node)


def restore_observed(dag: Dag) -> None:
    aliases = Aliases(dag)
    for node in dag.walk():
        info = node.info
        if not (node.op and node.effect is Effect.NONE and isinstance(info, TensorInfo)):
            continue
        if node.op == "append":  # Its result is laid out when someone looks at it.
            continue
        if info.rank > 1 and info.order and node in aliases.observed and not viewed_by(node):
            _lay_out(dag, node, info.order)


def _lay_out(dag: Dag, node: Node, order: tuple[int, ...]) -> None:
    made = dag.add(node.info, node.call.function, *node.call.args, **node.call.kwargs)
    made.fuses, node.fuses = node.fuses, ()
    node.info = dataclasses.replace(node.tensor, order=order)
    node.become(operations.laid_out, made, order)

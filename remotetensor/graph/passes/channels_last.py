"""Chains of convolutions whose weights are not packed run channels-last, as packed ones do.

A convolution's result has its input's layout, so only the start of a chain makes a copy.
"""

import dataclasses

import torch

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases, viewed_by
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.passes.fused_matmul import FusedMatmul

_ORDER = (0, 2, 3, 1)
# Fewer filters to a group fill the vectors better with positions than with channels.
_MIN_FILTERS = 32


def lay_out_chains(dag: Dag) -> None:
    convolutions = {node for node in dag.nodes if _gains(node)}
    if not convolutions:
        return
    leading = _leading_to(dag, convolutions) & convolutions
    for node in dag.walk():
        if node in leading and node["input"] not in leading:
            _lay_out_input(dag, node)


def _gains(node: Node) -> bool:
    matmul = None if node.is_constant or node.inherits_layout else FusedMatmul.of(node)
    if not matmul or matmul.weight.rank != 4 or node.dtype != torch.float32:
        return False
    filters, groups = node.shape[1], matmul.geometry["groups"]
    return type(filters) is int and type(groups) is int and filters // groups >= _MIN_FILTERS


def _leading_to(dag: Dag, targets: set[Node]) -> set[Node]:
    """The images whose layout can pass to one of `targets` without a copy."""
    observed, found = Aliases(dag).observed, set[Node]()
    for node in reversed(dag.nodes):
        is_image = isinstance(node.info, TensorInfo) and node.rank == 4
        is_free = is_image and node.op and node not in observed and not viewed_by(node)
        if is_free and any(user in targets or user in found for user in node.users):
            found.add(node)
    return found


def _lay_out_input(dag: Dag, node: Node) -> None:
    given = node["input"]
    info = dataclasses.replace(given.tensor, order=_ORDER)
    laid_out = dag.add(info, operations.laid_out, given, _ORDER)
    node.rebind(lambda operand: laid_out if operand is given else operand)

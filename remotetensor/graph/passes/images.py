"""Prepares the layers of image models for fusion, and for layouts other than torch's."""

import torch

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.matching import as_list, column, is_number, is_op


def respell(dag: Dag) -> None:
    for node in dag.walk():
        if _depends_on_layout(node):
            node.inherits_layout = True
        elif node.inherits_layout:
            continue
        elif is_op(node, "instance_norm") and node["use_input_stats"] is True:
            _keep_layout(node)
        elif is_op(node, "prelu") and node.rank > 1 and 0 not in node.shape:
            _as_program(dag, node)


def _depends_on_layout(node: Node) -> bool:
    """Whether another layout of its input could change more than its result's strides."""
    if is_op(node, "max_pool3d", "pixel_shuffle", "pixel_unshuffle"):
        return node.rank == (4 if node.op == "max_pool3d" else 5)  # torch refuses channels-last.
    if not is_op(node, "interpolate"):
        return False
    # torch has a kernel for each layout, and they may round a position to different neighbours.
    if node["mode"] != "nearest":
        return bool(node["mode"] == "nearest-exact")
    factors = as_list(node["scale_factor"] or 1)
    return node.dtype == torch.float64 or not all(is_number(x) and x % 1 == 0 for x in factors)


def _keep_layout(node: Node) -> None:
    """Instance norm would make a channels-last input contiguous, between two convolutions."""
    x = node["input"]
    if x.rank > 2 and type(channels := x.shape[1]) is int:
        parameters = node["weight"], node["bias"], node["eps"]
        node.become(operations.normalized_channels, x, channels, *parameters)


def _as_program(dag: Dag, node: Node) -> None:
    x, weight = node["input"], node["weight"]
    if x.dtype == weight.dtype and weight.shape in ((), (1,), x.shape[1:2]):
        inputs = [x, column(dag, weight, x.rank - 1)]
        node.become(operations.row_program, inputs, "leaky_relu x0 x1", node.dtype, False)
        node.fuses = ("prelu",)

"""Products and lookups with a quantized weight go straight to its packed bytes."""

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from remotetensor.dispatch import overrides
from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.info import TensorInfo, catch_up, describe
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight


def assumed_of(weight: Tensor) -> Hashable:
    """All that a graph assumes of a weight's quantization. Its bytes are looked up in each call."""
    catch_up(weight)
    return (weight.transposed, weight.matrix) if isinstance(weight, QuantizedWeight) else None


def follow_changes(dag: Dag) -> None:
    """A weight may have been widened to floats, or quantized, since its calls were recorded."""
    for node in (*dag.inputs, *dag.constants):
        now = describe(node.value)
        if isinstance(now, TensorInfo) and now.ordinary != node.tensor.ordinary:
            node.info = dataclasses.replace(now, shape=node.tensor.shape)
            for user in list(node.users):
                user.replace_operand(node, node)  # Which binds it again.


def open_weights(dag: Dag) -> None:
    aliases = Aliases(dag)
    opened: dict[Node, Node] = {}
    for node in dag.walk():
        op = node.call.op if node.call and node.effect is Effect.NONE else None
        if op not in ("linear", "embedding") or node.function in overrides.implemented:
            continue
        source, transposed = node["weight"], False
        if source.function is Tensor.permute and source.args[1] == (1, 0):
            source, transposed = source.args[0], True
        weight = source.value
        if not isinstance(weight, QuantizedWeight) or weight.transposed != transposed:
            continue
        others = [x.tensor for x in node.operands if is_tensor(x) and x is not node["weight"]]
        dtypes = (weight.dtype,) if op == "linear" else (torch.int32, torch.int64)
        if aliases.is_written(source) or not all(x.ordinary and x.dtype in dtypes for x in others):
            continue

        if source not in opened:
            opened[source] = _packed(dag, source, weight)
        rows, cols = weight.matrix_size()
        operands = (node["input"], opened[source], rows)
        if op == "linear":
            node.become(operations.quantized_linear, *operands, node["bias"])
        else:
            node.become(operations.quantized_embedding, *operands, cols, weight.dtype)


def _packed(dag: Dag, source: Node, weight: QuantizedWeight) -> Node:
    node = dag.add_constant(describe(weight.packed), None, source.name)
    if source.fixed:
        node.value, node.fixed = weight.packed, True
    else:
        node.wrapper = source
    return node

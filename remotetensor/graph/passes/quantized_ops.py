"""Matmuls and lookups with a quantized weight go straight to its packed bytes."""

import dataclasses

import torch
from torch import Tensor

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import TensorInfo, describe
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight


def follow_changes(dag: Dag) -> None:
    """A weight may have been widened to floats, or quantized, since its calls were recorded."""
    for node in dag.sources:
        now = describe(node.value)
        if isinstance(now, TensorInfo) and now.ordinary != node.tensor.ordinary:
            node.info = dataclasses.replace(now, shape=node.shape)
            for user in list(node.users):
                user.rebind()


def open_weights(dag: Dag) -> None:
    aliases = Aliases(dag)
    opened: dict[Node, Node] = {}
    for node in dag.walk():
        op = node.binding.op
        if op not in ("linear", "embedding") or node.effect is not Effect.NONE:
            continue
        source, transposed = node["weight"], False
        if source.call.function is Tensor.permute and source.call.args[1] == (1, 0):
            source, transposed = source.call.args[0], True
        weight = source.value
        if not isinstance(weight, QuantizedWeight) or weight.transposed != transposed:
            continue
        others = [x.tensor for x in node.operands if is_tensor(x) and x is not node["weight"]]
        dtypes = (weight.dtype,) if op == "linear" else (torch.int32, torch.int64)
        if source in aliases.written or not all(x.ordinary and x.dtype in dtypes for x in others):
            continue

        if source not in opened:
            packed = opened[source] = dag.add_constant(describe(weight.packed), None, source.name)
            if source.is_constant:
                packed.value, packed.is_constant = weight.packed, True
            else:
                packed.wrapper = source
        rows, cols = weight.matrix[:2]
        operands = (node["input"], opened[source], rows)
        if op == "linear":
            node.become(operations.quantized_linear, *operands, node["bias"])
        else:
            node.become(operations.quantized_embedding, *operands, cols, weight.dtype)

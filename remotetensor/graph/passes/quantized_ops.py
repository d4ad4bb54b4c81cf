"""Matmuls and lookups with a quantized weight go straight to its packed bytes."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.binding import IMPLEMENTED
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import TensorInfo, describe
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.weights.quantized.packed_calls import PLAIN_LOOKUP
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight


def follow_changes(dag: Dag) -> None:
    """A weight may have been widened to floats, or quantized, since its calls were recorded."""
    for node in dag.sources:
        now = describe(node.value)
        if isinstance(now, TensorInfo) and now.ordinary != node.tensor.ordinary:
            node.info = dataclasses.replace(now, shape=node.shape)
            for user in list(node.users):
                user.rebind()


def spell_as_lookups(dag: Dag) -> None:
    """`weight[index]` would dequantize all of the weight."""
    for node in dag.walk():
        if node.call.function is not Tensor.__getitem__ or node.binding is IMPLEMENTED:
            continue
        table, index = node.call.args
        if not (is_tensor(table) and is_tensor(index) and node.effect is Effect.NONE):
            continue
        is_table = isinstance(table.value, QuantizedWeight) and not table.value.transposed
        is_index = index.tensor.ordinary and index.dtype == torch.int64 and index.rank > 0
        is_table = is_table and table.rank == 2
        if is_table and is_index and type(table.shape[0]) is int and node.tensor.is_contiguous:
            flags = dataclasses.replace(index.tensor, dtype=torch.bool)
            from_end = dag.add(index.info, torch.add, index, table.shape[0])
            is_negative = dag.add(flags, torch.lt, index, 0)
            rows = dag.add(index.info, torch.where, is_negative, from_end, index)
            node.become(F.embedding, rows, table, **PLAIN_LOOKUP)


def part_of(dag: Dag, source: Node, name: str) -> Node:
    """A source for one of the tensors that a quantized weight is made of."""
    tensor = getattr(source.value, name)
    part = dag.add_constant(describe(tensor), None, source.name)
    if source.is_constant:
        part.value, part.is_constant = tensor, True
    else:
        part.wrapper, part.part = source, name
    return part


def open_weights(dag: Dag) -> None:
    aliases = Aliases(dag)
    packed: dict[Node, Node] = {}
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
        if source.rank != 2 or (weight.order is not None and op == "embedding"):
            continue
        others = [x.tensor for x in node.operands if is_tensor(x) and x is not node["weight"]]
        dtypes = (weight.dtype,) if op == "linear" else (torch.int32, torch.int64)
        if source in aliases.written or not all(x.ordinary and x.dtype in dtypes for x in others):
            continue

        if source not in packed:
            packed[source] = part_of(dag, source, "packed")
        input = node["input"]
        if weight.order is not None:
            order = part_of(dag, source, "order")
            input = dag.add(
                input.tensor.reshaped(input.shape), torch.index_select, input, -1, order
            )
        format, rows, cols, _ = weight.matrix
        operands = (input, packed[source], format, rows)
        if op == "linear":
            node.become(operations.quantized_linear, *operands, node["bias"])
        else:
            node.become(operations.quantized_embedding, *operands, cols, weight.dtype)

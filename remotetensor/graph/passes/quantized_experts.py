"""Matmuls with a quantized stack of experts go straight to its packed bytes.

Those that do not match here are made as eager code would make them, also on those bytes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.binding import IMPLEMENTED
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.graph.passes.quantized_ops import part_of
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight


class _Experts(NamedTuple):
    source: Node
    weight: QuantizedWeight
    transposed: bool
    """Whether the matrices are seen as [cols, rows]."""
    index: Any
    """None for all of them, an int for one, or a vector of them."""

    def take(self, input: Node, summed: int) -> bool:
        _, _, cols, dtype = self.weight.matrix
        return input.tensor.ordinary and (input.shape[summed], input.dtype) == (cols, dtype)

    def operands(self, dag: Dag) -> tuple[Node, int, int]:
        packed = part_of(dag, self.source, "packed")
        if type(self.index) is int:
            info = packed.tensor.reshaped(packed.shape[1:])
            packed = dag.add(info, Tensor.select, packed, 0, self.index)
            dag.nodes.insert(0, dag.nodes.pop())  # Matmuls of one input are merged into the first.
        return packed, *self.weight.matrix[:2]


def open_stacks(dag: Dag) -> None:
    if not any(isinstance(x.value, QuantizedWeight) and x.rank == 3 for x in dag.sources):
        return
    aliases = Aliases(dag)
    for node in dag.walk():
        if node.effect is not Effect.NONE:
            continue
        if node.binding.op == "linear":
            _open_linear(dag, node, _experts_in(node["weight"], node, aliases))
        elif node.binding.op == "grouped_mm":
            _open_grouped_mm(dag, node, _experts_in(node["mat2"], node, aliases))
        elif node.binding.op in ("bmm", "matmul"):
            _open_bmm(dag, node, aliases)


def _open_linear(dag: Dag, node: Node, experts: _Experts | None) -> None:
    if experts and type(experts.index) is int and not experts.transposed:
        input, bias = node["input"], node["bias"]
        if experts.take(input, -1) and (bias is None or bias.tensor.ordinary):
            node.become(operations.quantized_linear, input, *experts.operands(dag), bias)


def _open_grouped_mm(dag: Dag, node: Node, experts: _Experts | None) -> None:
    if experts and experts.index is None and experts.transposed:
        input, offs = node["input"], node["offs"]
        has_ends = (offs.shape, offs.dtype) == (experts.source.shape[:1], torch.int32)
        if has_ends and input.rank == 2 and experts.take(input, -1) and node.dtype == input.dtype:
            node.become(operations.quantized_grouped_mm, input, *experts.operands(dag), offs, None)


def _open_bmm(dag: Dag, node: Node, aliases: Aliases) -> None:
    first, second = node.binding.arguments.values()
    if not (first.rank == second.rank == 3 and first.shape[0] == second.shape[0]):
        return
    experts = _experts_in(second, node, aliases)
    if experts and experts.transposed and experts.take(first, -1):
        node.become(operations.quantized_bmm, first, *experts.operands(dag), None, experts.index)
    elif (
        (experts := _experts_in(first, node, aliases))
        and not experts.transposed
        and experts.take(second, 1)
    ):
        operands = _transposed(dag, second), *experts.operands(dag), None, experts.index
        batch, rows, count = node.shape
        out = dag.add(
            node.tensor.reshaped((batch, count, rows)), operations.quantized_bmm, *operands
        )
        node.become(Tensor.contiguous, _transposed(dag, out))


def _transposed(dag: Dag, x: Node) -> Node:
    batch, rows, cols = x.shape
    return dag.add(x.tensor.reshaped((batch, cols, rows)), Tensor.transpose, x, 1, 2)


def _experts_in(node: Node, matmul: Node, aliases: Aliases) -> _Experts | None:
    transposed, index = False, None
    while node not in aliases.written and node.binding is not IMPLEMENTED and not node.is_source:
        if not node.call.args or not is_tensor(viewed := node.call.args[0]):
            return None
        if _swaps_last_two(node):
            transposed = not transposed
        elif index is not None or viewed.rank != 3 or (index := _index_of(node)) is None:
            return None
        elif node.epoch != matmul.epoch and index in aliases.changing:
            return None  # The matmul would see another index.
        node = viewed
    weight = node.value if node.is_source and node not in aliases.written else None
    if type(weight) is not QuantizedWeight or node.rank != 3:
        return None
    return _Experts(node, weight, weight.transposed != transposed, index)


def _swaps_last_two(node: Node) -> bool:
    if node.rank < 2 or node.effect is not Effect.NONE:
        return False
    if node.binding.op == "transpose":
        _, *dims = node.binding.arguments.values()
        return {x % node.rank for x in dims if type(x) is int} == {node.rank - 2, node.rank - 1}
    if node.binding.op == "permute":
        return tuple(node["dims"]) in ((1, 0), (0, 2, 1))
    return node.call.function is getattr and node.call.args[1] == "mT"


def _index_of(node: Node) -> Any:
    """What picks along the first dimension."""
    function, rest = node.call.function, node.call.args[1:]
    if function is Tensor.__getitem__:
        (index,) = rest
    elif function is Tensor.select and len(rest) == 2 and rest[0] == 0:
        index = rest[1]
    elif function is operations.indexed and rest[0] == 0 and len(rest[1]) == 1:
        (index,) = rest[1]
    else:
        return None
    is_vector = is_tensor(index) and index.rank == 1 and index.dtype in (torch.int32, torch.int64)
    return index if type(index) is int or is_vector else None

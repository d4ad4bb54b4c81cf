"""Gives calls that have several spellings the one that the op table and the later passes know."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.dispatch.call_info import Function
from remotetensor.graph.ir import operations
from remotetensor.graph.ir.binding import IMPLEMENTED
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import Info, TensorInfo
from remotetensor.graph.passes.matching import is_inner, is_op, is_tensor
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight


def spell_as_views(dag: Dag) -> None:
    """Indexing, assigning to an index, and attributes such as `T` and `shape`."""
    for node in dag.walk():
        function, (x, *rest) = node.call.function, node.call.args or [None]
        if not isinstance(x, Node) or node.call.kwargs or node.binding is IMPLEMENTED:
            continue
        if function is Tensor.__setitem__:
            _assign(dag, node, x, *rest)
        elif new := _respelled(dag, function, x, rest, node.info):
            node.replace_by(new)


def _respelled(dag: Dag, function: Function, x: Node, rest: Any, info: Info) -> Node | None:
    is_shape = x.call.function is Tensor.size and len(x.call.args) == 1 and not x.call.kwargs
    if is_shape and function is operator.getitem and type(rest[0]) is int:
        return dag.add(int, Tensor.size, x.call.args[0], rest[0])
    if not isinstance(x.info, TensorInfo) or not x.info.ordinary:
        return None
    attribute = rest[0] if function is getattr else None
    if attribute == "shape":
        return dag.add(info, Tensor.size, x)
    if not isinstance(info, TensorInfo):
        return None
    if function is Tensor.__getitem__:
        return _viewed(dag, x, rest[0], info) or _gathered(dag, x, rest[0], info)
    if function in (Tensor.t, torch.t) or attribute == "T":
        return dag.add(info, Tensor.permute, x, tuple(reversed(range(info.rank))))
    if attribute == "mT" and info.rank > 1:
        return dag.add(info, Tensor.transpose, x, -2, -1)
    return dag.add(info, Tensor.detach, x) if attribute == "data" else None


def is_int(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Node) and value.info is int)


def is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item == slice(None)


def spelled_out(index: Any, rank: int) -> list[Any]:
    """An index's items, one for each dimension and each None."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    at = next(i for i, item in enumerate(items) if item is ...)
    given = sum(item is not None for item in items) - 1
    return [*items[:at], *[slice(None)] * (rank - given), *items[at + 1 :]]


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return all(x is None or is_int(x) for x in (item.start, item.stop, item.step))
    return item is None or is_int(item)


def _viewed(dag: Dag, x: Node, index: Any, info: TensorInfo | None) -> Node | None:
    """Indexing by numbers and slices, as a chain of views."""
    items = spelled_out(index, x.rank)
    if not all(map(_is_basic, items)):
        return None
    view, shape, dim = x, list(x.shape), 0
    for item in items:
        call: Sequence[Any] = ()
        if item is None:
            shape.insert(dim, 1)
            call = (Tensor.unsqueeze, view, dim)
        elif is_int(item):
            del shape[dim]
            call = (Tensor.select, view, dim, item)
        elif not is_whole(item):
            shape[dim] = info.shape[dim] if info else object()
            call = (operations.sliced, view, dim, item.start, item.stop, item.step or 1)
        if call:
            view = dag.add(x.tensor.reshaped(shape), *call)
        dim += not is_int(item)
    if view is x:
        return dag.add(x.info, Tensor.view_as, x, x)
    view.info = info or view.info
    return view


def _gathered(dag: Dag, x: Node, index: Any, info: TensorInfo) -> Node | None:
    """Indexing of neighbouring dimensions by tensors of integers."""
    items = spelled_out(index, x.rank)
    dims = [dim for dim, item in enumerate(items) if not is_whole(item)]
    indices = items[dims[0] : dims[-1] + 1]
    infos = [item.info if isinstance(item, Node) else None for item in indices]
    # torch reads a 0-d index as a number, and gives a view.
    if all(isinstance(i, TensorInfo) and i.dtype == torch.int64 and i.rank > 0 for i in infos):
        return dag.add(info, operations.indexed, x, dims[0], indices)
    return None


def _assign(dag: Dag, node: Node, x: Node, index: Any, value: Any) -> None:
    if not x.tensor.ordinary or not (is_tensor(value) or type(value) in (int, float, bool)):
        return
    view = _viewed(dag, x, index, None)
    if view and not (is_tensor(value) and value.rank > view.rank):
        node.info = view.info
        node.become(Tensor.copy_ if is_tensor(value) else Tensor.fill_, view, value)


def spell_as_linear(dag: Dag) -> None:
    """Every matmul whose second operand is a matrix, or whose first is a quantized one."""
    for node in dag.walk():
        if node.effect is Effect.NONE and (operands := _as_linear(node)):
            input, matrix, bias = operands
            info = matrix.tensor.reshaped(matrix.shape[::-1])
            node.become(F.linear, input, dag.add(info, Tensor.permute, matrix, (1, 0)), bias)
        elif node.effect is Effect.NONE and node.binding.op in ("matmul", "mm"):
            _turn_around(dag, node)
        elif is_op(node, "view", "reshape"):
            _see_through_flattening(node)


def _as_linear(node: Node) -> tuple[Node, Node, Node | None] | None:
    if node.binding.op in ("matmul", "mm"):
        input, matrix = node.binding.arguments.values()
        is_linear = input.rank > 1 and matrix.rank == 2
        operands = (input, matrix, None) if is_linear else None
    elif node.binding.op == "addmm" and node["beta"] == node["alpha"] == 1:
        is_linear = node["input"].shape == node.shape[1:]
        operands = (node["mat1"], node["mat2"], node["input"]) if is_linear else None
    else:
        return None
    is_known = operands and (node.op or isinstance(operands[1].value, QuantizedWeight))
    return operands if is_known else None


def _turn_around(dag: Dag, node: Node) -> None:
    """`weight @ x` is `linear(x.mT, weight).mT`."""

    def transposed(x: Node) -> Node:
        info = x.tensor.reshaped((*x.shape[:-2], x.shape[-1], x.shape[-2]))
        return dag.add(info, Tensor.transpose, x, -2, -1)

    weight, x = node.binding.arguments.values()
    is_quantized = isinstance(weight.value, QuantizedWeight) and weight.rank == 2
    if is_quantized and x.rank > 1 and x.tensor.ordinary:
        rows = transposed(x)
        info = node.tensor.reshaped((*rows.shape[:-1], weight.shape[0]))
        node.become(Tensor.contiguous, transposed(dag.add(info, F.linear, rows, weight)))


def _see_through_flattening(node: Node) -> None:
    """`linear(x.view(-1, k)).view(*x.shape[:-1], n)` is `linear(x)`."""
    matmul = node["input"]
    is_linear = matmul.binding.op == "linear" and matmul.effect is Effect.NONE
    if not (is_linear and matmul.feeds_only(node)):
        return
    rows, weight, bias = matmul["input"], matmul["weight"], matmul["bias"]
    if weight.rank != 2 or (bias and bias.rank != 1):
        return
    if is_inner(rows, matmul, "view", "reshape"):
        shape = rows["input"].shape
        same_ends = shape[-1:] == rows.shape[-1:] and shape[:-1] == node.shape[:-1]
        if same_ends and node.shape[-1:] == matmul.shape[-1:]:
            node.become(F.linear, rows["input"], weight, bias)

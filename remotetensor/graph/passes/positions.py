"""Gives native spellings to the small calls that masks, caches and routers make in each step.

They would each leave the executor for torch, and break up its team of threads.
"""

from typing import Any

import torch
from torch import Tensor

from remotetensor.dispatch import imitations
from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.binding import IMPLEMENTED
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.graph.passes.spelling import is_int, is_whole, spelled_out

_FILLED: dict[Any, Any] = {
    torch.zeros: Tensor.new_zeros,
    torch.ones: Tensor.new_ones,
    torch.empty: Tensor.new_empty,
    torch.full: Tensor.new_full,
}
_MOST_ROWS = 8192  # Each assignment lists them all.
_NOTHING = torch.empty(0, dtype=torch.int64, device="cpu")


def spell_natively(dag: Dag) -> None:
    """For a graph on the host."""
    aliases = Aliases(dag)
    # A native call finds its device by an operand.
    like = dag.add_constant(TensorInfo((0,), torch.int64, (0,), (0,)), _NOTHING)
    for node in dag.walk():
        function, args, kwargs = node.call.function, node.call.args, node.call.kwargs
        if node.op or node.binding is IMPLEMENTED or not all(map(_is_ordinary, node.operands)):
            continue
        if function is Tensor.__setitem__:
            _assign_rows(dag, node, like, aliases)
        elif function in (torch.sort, Tensor.sort) and len(args) == 1 and not kwargs:
            is_vector = (args[0].dtype, args[0].rank) == (torch.int64, 1)
            if is_vector and _is_only_picked(node) and "argsort" not in imitations.withdrawn:
                node.become(operations.sorted_integers, *args)
        elif node.operands and _is_ordinary(node) and kwargs.keys() <= {"dtype", "device"}:
            _make(node, like)  # Without operands it is folded.
    if not like.users:
        dag.constants.remove(like)


def _is_ordinary(node: Node) -> bool:
    return node.info is int or (is_tensor(node) and node.tensor.ordinary)


def _is_only_picked(node: Node) -> bool:
    return all(user.binding.op == "pick" for user in node.users)


def _make(node: Node, like: Node) -> None:
    function, args = node.call.function, node.call.args
    if str(node.call.kwargs.get("device") or "cpu") != "cpu" or any(map(is_tensor, node.operands)):
        return
    if function in _FILLED:
        node.become(_FILLED[function], like, *args, dtype=node.dtype)
    elif function is torch.arange and all(map(is_int, args)) and node.dtype == torch.int64:
        start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        node.become(operations.integer_range, like, start, end, step)


def _assign_rows(dag: Dag, node: Node, like: Node, aliases: Aliases) -> None:
    """`x[:, positions] = rows`, where a position may count from the end."""
    x, index, rows = node.call.args
    picked: list[Any] = [x for x in enumerate(spelled_out(index, x.rank)) if not is_whole(x[1])]
    if len(picked) != 1 or not is_tensor(rows) or rows in aliases.group(x):
        return
    dim, positions = picked[0]
    if not is_tensor(positions) or (positions.dtype, positions.rank) != (torch.int64, 1):
        return
    shape = (*x.shape[:dim], *positions.shape, *x.shape[dim + 1 :])
    is_short = x.tensor.example_shape and x.tensor.example_shape[dim] <= _MOST_ROWS
    if is_short and (rows.dtype, rows.shape) == (x.dtype, shape):
        size = x.shape[dim] if type(x.shape[dim]) is int else dag.add(int, Tensor.size, x, dim)
        described = positions.tensor.reshaped
        every = dag.add(described([x.shape[dim]]), operations.integer_range, like, 0, size, 1)
        wrapped = dag.add(described(positions.shape), operations.indexed, every, 0, [positions])
        node.info = x.info
        node.become(Tensor.scatter_ if x.rank == 1 else Tensor.index_copy_, x, dim, wrapped, rows)

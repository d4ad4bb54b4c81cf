"""Adds calls to a graph, in the forms that the op table and the passes know."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch import disable_torch_function
from remotetensor.core import storage
from remotetensor.dispatch.call_info import Function
from remotetensor.graph.ir import effects, operations
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.info import Info, TensorInfo, describe
from remotetensor.graph.ir.values import substitute
from remotetensor.weights import WrappedWeight

# They change a tensor that the executor has already looked at, and not just its values.
_RESHAPING = """
    resize_ resize_as_ set_ as_strided_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_
    detach_ requires_grad_ setattr
"""


def record(
    dag: Dag, function: Function, args: Any, kwargs: Any, result: Any, operands: Any
) -> Node:
    """`result` and `operands` are fake tensors: those of the call's result and of its arguments."""
    info = describe(result)
    name = getattr(function, "__name__", "")
    if name.partition(".")[0] in _RESHAPING.split():
        dag.unsupported = f"{name} changes a tensor's shape or flags in place"
    if function is getattr and args[1] == "_base":
        dag.unsupported = "it asks for a view's base, which a native step does not keep"
    first = args[0] if args and isinstance(args[0], Node) else None
    if first and not kwargs and (node := _respelled(dag, function, first, args[1:], info)):
        return node
    node = dag.add(info, function, *args, **kwargs)
    if not node.op:
        ours, theirs = _storages(result), _storages(operands)
        node.shares_memory = None in ours | theirs or not ours.isdisjoint(theirs)
    if isinstance(info, TensorInfo):
        call = effects.call_info(node)
        written = (
            first
            if call.is_in_place and call.is_known and not call.is_operator
            else kwargs.get("out")
        )
        if isinstance(written, Node) and isinstance(written.info, TensorInfo):
            if written.info.shape == info.shape:
                return written
            dag.unsupported = f"{name} resizes a tensor"
    return node


def record_item(dag: Dag, sequence: Node, index: int, item: Any) -> Node:
    return record(dag, operator.getitem, (sequence, index), {}, item, item)


def _storages(value: Any) -> set[Hashable]:
    """None stands for memory that could be any. A wrapped weight's views are wrapped too."""
    found: set[Hashable] = set()

    def note(tensor: Tensor) -> None:
        if isinstance(tensor, WrappedWeight):
            found.add(WrappedWeight)
        else:
            found.add(tensor.untyped_storage() if storage.has_ordinary_memory(tensor) else None)

    with disable_torch_function():
        substitute(value, note, Tensor)
    return found


def _respelled(dag: Dag, function: Function, x: Node, rest: Any, info: Info) -> Node | None:
    if function is operator.getitem and type(rest[0]) is int:
        if x.function is Tensor.size and len(x.args) == 1 and not x.kwargs:
            return dag.add(int, Tensor.size, x.args[0], rest[0])
        if isinstance(x.info, tuple) and all(isinstance(item, TensorInfo) for item in x.info):
            return dag.add(info, operations.pick, x, rest[0])
    if not isinstance(x.info, TensorInfo) or not x.info.ordinary:
        return None
    if function is Tensor.__setitem__:
        return _assigned(dag, x, *rest)
    if function is getattr and rest[0] == "shape":
        return dag.add(info, Tensor.size, x)
    if not isinstance(info, TensorInfo):
        return None
    if function is Tensor.__getitem__:
        return _viewed(dag, x, rest[0], info) or _gathered(dag, x, rest[0], info)
    attribute = rest[0] if function is getattr else None
    if function in (Tensor.t, torch.t) or attribute == "T":
        return dag.add(info, Tensor.permute, x, tuple(reversed(range(info.rank))))
    if attribute == "mT" and info.rank > 1:
        return dag.add(info, Tensor.transpose, x, -2, -1)
    return dag.add(info, Tensor.detach, x) if attribute == "data" else None


def _is_int(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Node) and value.info is int)


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item == slice(None)


def _spelled_out(index: Any, rank: int) -> list[Any]:
    """An index's items, one for each dimension and each None."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    at = next(i for i, item in enumerate(items) if item is ...)
    given = sum(item is not None for item in items) - 1
    return [*items[:at], *[slice(None)] * (rank - given), *items[at + 1 :]]


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return all(x is None or _is_int(x) for x in (item.start, item.stop, item.step))
    return item is None or _is_int(item)


def _viewed(dag: Dag, x: Node, index: Any, info: TensorInfo | None) -> Node | None:
    """Indexing by numbers and slices, as a chain of views."""
    items = _spelled_out(index, x.tensor.rank)
    if not all(map(_is_basic, items)):
        return None
    view, shape, dim = x, list(x.tensor.shape), 0
    for item in items:
        call: Sequence[Any] = ()
        if item is None:
            shape.insert(dim, 1)
            call = (Tensor.unsqueeze, view, dim)
        elif _is_int(item):
            del shape[dim]
            call = (Tensor.select, view, dim, item)
        elif not _is_whole(item):
            shape[dim] = info.shape[dim] if info else object()
            call = (operations.sliced, view, dim, item.start, item.stop, item.step or 1)
        if call:
            view = dag.add(x.tensor.reshaped(shape), *call)
        dim += not _is_int(item)
    if view is x:
        return dag.add(x.info, Tensor.view_as, x, x)
    view.info = info or view.info
    return view


def _gathered(dag: Dag, x: Node, index: Any, info: TensorInfo) -> Node | None:
    """Indexing of neighbouring dimensions by tensors of integers."""
    items = _spelled_out(index, x.tensor.rank)
    dims = [dim for dim, item in enumerate(items) if not _is_whole(item)]
    indices = items[dims[0] : dims[-1] + 1]
    infos = [item.info if isinstance(item, Node) else None for item in indices]
    # torch reads a 0-d index as a number, and gives a view.
    if all(isinstance(i, TensorInfo) and i.dtype == torch.int64 and i.rank > 0 for i in infos):
        return dag.add(info, operations.indexed, x, dims[0], indices)
    return None


def _assigned(dag: Dag, x: Node, index: Any, value: Any) -> Node | None:
    is_tensor = isinstance(value, Node) and isinstance(value.info, TensorInfo)
    view = _viewed(dag, x, index, None) if is_tensor or type(value) in (int, float, bool) else None
    if view is None or (is_tensor and value.tensor.rank > view.tensor.rank):
        return None
    return dag.add(view.info, Tensor.copy_ if is_tensor else Tensor.fill_, view, value)

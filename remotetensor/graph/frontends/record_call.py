"""Adds a call to a graph as the user's code made it, with what its fake tensors tell."""

from collections.abc import Hashable
from typing import Any

from remotetensor._torch.modes import disable_torch_function
from remotetensor.core import storage
from remotetensor.dispatch.call_info import Function, tensors_in
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo, describe
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.weights import WrappedWeight

# In place, they change a tensor that the executor has already looked at, and not just its values.
_RESHAPING = {
    *("resize", "resize_as", "set", "as_strided", "squeeze", "unsqueeze", "t", "transpose"),
    *("swapaxes", "swapdims", "detach", "requires_grad"),
}


def record(
    dag: Dag, function: Function, args: Any, kwargs: Any, result: Any, operands: Any
) -> Node:
    """`result` and `operands` are fake tensors: those of the call's result and of its arguments."""
    node = dag.add(describe(result), function, *args, **kwargs)
    node.recorded, call = function, node.call
    ours, theirs = _storages(result), _storages(operands)
    node.shares_memory = None in ours | theirs or not ours.isdisjoint(theirs)
    if function is setattr or (call.is_in_place and call.name in _RESHAPING):
        dag.fallback_reason = f"{function.__name__} changes a tensor's shape or flags in place"
    if function is getattr and args[1] == "_base":
        dag.fallback_reason = "it asks for a view's base, which a native step does not keep"
    gives_first = args and call.is_in_place and call.is_known and not call.is_operator
    written: Node = args[0] if gives_first else kwargs.get("out")
    if isinstance(node.info, TensorInfo) and is_tensor(written):
        if written.shape == node.info.shape:
            return written
        dag.fallback_reason = f"{function.__name__} resizes a tensor"
    return node


def _storages(value: Any) -> set[Hashable]:
    """None stands for memory that could be any. A wrapped weight's views are wrapped too."""

    def memory(tensor: Any) -> Hashable:
        if isinstance(tensor, WrappedWeight):
            return WrappedWeight
        return tensor.untyped_storage() if storage.has_ordinary_memory(tensor) else None

    with disable_torch_function():
        return set(map(memory, tensors_in(value)))

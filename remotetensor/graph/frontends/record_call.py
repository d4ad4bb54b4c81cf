"""Adds a call to a graph as the user's code made it, with what its fake tensors tell."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from remotetensor._torch.modes import disable_torch_function
from remotetensor.core import storage
from remotetensor.dispatch.call_info import CallInfo, Function, tensors_in
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import Info, TensorInfo, describe
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.weights import WrappedWeight

# In place, they change a tensor that the executor has already looked at, and not just its values.
_RESHAPING = {
    *("resize", "resize_as", "set", "as_strided", "squeeze", "unsqueeze", "t", "transpose"),
    *("swapaxes", "swapdims", "detach", "requires_grad"),
}


@dataclasses.dataclass
class Outcome:
    """Of a call on fake tensors."""

    result: Any
    info: Info
    shares_memory: bool
    same_as: int | None = None
    """The position of the operand that is itself the result."""
    is_repeatable: bool = False
    """Whether it may stand for that of an equal call."""

    @staticmethod
    def of(result: Any, operands: Any) -> "Outcome":
        ours, theirs = _storages(result), _storages(operands)
        shares_memory = None in ours | theirs or not ours.isdisjoint(theirs)
        return Outcome(result, describe(result), shares_memory)


def changes_in_place(call: CallInfo[Any]) -> bool:
    """Whether it may change an operand's shape or flags."""
    return _reshapes(call) or call.kwargs.get("out") is not None or call.is_operator


def _reshapes(call: CallInfo[Any]) -> bool:
    return call.function is setattr or (call.name in _RESHAPING and call.is_in_place)


def record(dag: Dag, function: Function, args: Any, kwargs: Any, outcome: Outcome) -> Node:
    node = dag.add(outcome.info, function, *args, **kwargs)
    node.recorded, node.shares_memory, call = function, outcome.shares_memory, node.call
    if _reshapes(call):
        dag.fallback_reason = f"{function.__name__} changes a tensor's shape or flags in place"
    if function is getattr and args[1] == "_base":
        dag.fallback_reason = "it asks for a view's base, which a native step does not keep"
    gives_first = args and call.is_in_place and call.is_known and not call.is_operator
    written: Node = args[0] if gives_first else kwargs.get("out")
    if isinstance(node.info, TensorInfo) and is_tensor(written):
        # The call may have shown that a symbolic size is a number.
        keeps_shape = gives_first and written.tensor.example_shape == node.info.example_shape
        if keeps_shape or written.shape == node.info.shape:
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

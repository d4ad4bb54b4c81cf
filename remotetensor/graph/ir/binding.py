"""Finds a call's row of the op table, with the matcher and the routes that eager calls use."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from remotetensor._torch import enable_torch_function, make_subclass
from remotetensor.backend import native
from remotetensor.dispatch import overrides
from remotetensor.dispatch.call_info import Function
from remotetensor.graph.ir.info import TensorInfo
from remotetensor.graph.ir.values import substitute

if TYPE_CHECKING:
    from remotetensor.graph.ir.dag import Node

_ROWS = native.graph_overloads()


@dataclasses.dataclass
class Call:
    row: int
    op: str
    reported: str
    """Its name in a profile."""
    arguments: dict[str, Any]
    """Every parameter's value, in order, with the defaults filled in."""
    destination: Node | None
    in_place: bool
    refusal: str | None
    """Why the kernel cannot take it, if that is known before it runs."""


class _Intercepted(Exception):
    pass


class _Tensor(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise _Intercepted(func, args, kwargs or {})


class _Tensors(tuple[Any, ...]):
    pass


class _Int(int):
    pass


class _Float(float):
    pass


class _Other:
    pass


_STAND_INS = (_Tensor, _Tensors, _Int, _Float, _Other)
_EMPTY = torch.empty(0, device="cpu")


def _stand_in(node: Node) -> Any:
    """An object that has the Python type of the node's value, and leads back to the node."""
    made: Any
    if isinstance(node.info, TensorInfo):
        made = make_subclass(_Tensor, _EMPTY)
    elif isinstance(node.info, tuple) and all(isinstance(x, TensorInfo) for x in node.info):
        made = _Tensors([_EMPTY])
    else:
        made = _Int(1) if node.info is int else _Float(1) if node.info is float else _Other()
    made.node = node
    return made


def _with_stand_ins(value: Any) -> Any:
    return substitute(value, _stand_in)


def _with_nodes(value: Any) -> Any:
    return substitute(value, lambda made: made.node, _STAND_INS)


def as_dispatched(function: Function, args: Any, kwargs: Any) -> tuple[Function, Any, Any] | None:
    """The call as `__torch_function__` gets it: `2 * x` as `mul(x, 2)`, for example."""
    args, kwargs = _with_stand_ins((args, kwargs))
    try:
        with enable_torch_function():
            function(*args, **kwargs)
    except _Intercepted as intercepted:
        seen, args, kwargs = intercepted.args
        return seen, _with_nodes(args), _with_nodes(kwargs)
    except (TypeError, ValueError, RuntimeError):  # It looked at a stand-in before it dispatched.
        pass
    return None


def bind(node: Node) -> Call | None:
    assert node.function
    matched = native.match_call(node.function, *_with_stand_ins((node.args, node.kwargs)))
    if matched is None:
        return None
    row, reported, values, destination, in_place = matched
    op, parameters, dtypes = _ROWS[row]
    arguments = dict(zip(parameters, _with_nodes(values), strict=True))
    refusal = _refusal(node, op, arguments, dtypes)
    return Call(row, op, reported, arguments, _with_nodes(destination), in_place, refusal)


def _refusal(
    node: Node, op: str, arguments: dict[str, Any], dtypes: set[torch.dtype]
) -> str | None:
    if node.function in overrides.implemented:
        return "it has an implementation of yours"
    if node.is_on_cpu:
        return "its result is for the CPU"
    for info in (operand.info for operand in node.operands):
        if isinstance(info, TensorInfo) and not info.ordinary:
            return "an operand is not an ordinary tensor"
        if isinstance(info, TensorInfo) and info.dtype not in dtypes:
            return "no kernel for this dtype"
    if op == "batch_norm" and arguments["training"]:
        return "training updates the statistics in torch"
    drops = arguments["training"] and arguments["p"] if op == "dropout" else None
    return "random numbers come from torch" if drops or arguments.get("dropout_p") else None

"""Finds a call's overload in the op table, with the matcher and the routes that eager calls use."""

import dataclasses
from typing import Any

import torch

from remotetensor._torch.modes import enable_torch_function
from remotetensor._torch.tensors import make_subclass
from remotetensor.backend import native
from remotetensor.dispatch.call_info import CallInfo, Function
from remotetensor.graph.ir.values import TensorInfo, Value, substitute

_OVERLOADS = native.graph_overloads()


@dataclasses.dataclass
class Binding:
    """The overload that a call matches, if any."""

    fallback_reason: str | None
    """Why no kernel takes the call, if that is known before it runs."""
    overload: int | None = None
    op: str | None = None
    reported: str = ""
    """Its name in a profile."""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Every parameter's value, in order, with the defaults filled in."""
    destination: Any = None
    in_place: bool = False
    is_random: bool = False


UNMATCHED = Binding("no native kernel for this call")
IMPLEMENTED = Binding("it has an implementation of yours")


class _Intercepted(Exception):
    pass


class _StandIn:
    """An object that has the Python type of a value, and leads back to it."""

    value: Value


class _Tensor(torch.Tensor, _StandIn):
    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise _Intercepted(func, args, kwargs or {})


_STAND_INS: dict[Any, Any] = {x: type(x.__name__, (x, _StandIn), {}) for x in (tuple, int, float)}
_EMPTY = torch.empty(0, device="cpu")


def _stand_in(value: Value) -> Any:
    made: Any
    if isinstance(value.info, TensorInfo):
        made = make_subclass(_Tensor, _EMPTY)
    elif isinstance(value.info, tuple) and all(isinstance(x, TensorInfo) for x in value.info):
        made = _STAND_INS[tuple]([_EMPTY])
    else:
        made = _STAND_INS[value.info](1) if value.info in (int, float) else _StandIn()
    made.value = value
    return made


def _with_values(arguments: Any) -> Any:
    return substitute(arguments, lambda made: made.value, _StandIn)


def as_dispatched(function: Function, args: Any, kwargs: Any) -> Any:
    """The call as `__torch_function__` gets it, or None: `2 * x` as `mul(x, 2)`, for example."""
    args, kwargs = substitute((args, kwargs), _stand_in)
    try:
        with enable_torch_function():
            function(*args, **kwargs)
    except _Intercepted as intercepted:
        return _with_values(intercepted.args)
    except (TypeError, ValueError, RuntimeError):  # It looked at a stand-in before it dispatched.
        pass
    return None


def bind(call: CallInfo[Any], fallback_reason: str | None) -> Binding:
    matched = native.match_call(call.function, *substitute((call.args, call.kwargs), _stand_in))
    if matched is None:
        return UNMATCHED
    overload, reported, values, destination, in_place = _with_values(matched)
    op, parameters, dtypes = _OVERLOADS[overload]
    given = dict(zip(parameters, values, strict=True))
    drops = bool(given["training"] and given["p"] if op == "dropout" else given.get("dropout_p"))
    tensors = [x.info for x in call.operands if isinstance(x.info, TensorInfo)]
    if not all(x.ordinary for x in tensors):
        fallback_reason = "an operand is not an ordinary tensor"
    elif not all(x.dtype in dtypes for x in tensors):
        fallback_reason = "no kernel for this dtype"
    elif (op == "batch_norm" and given["training"]) or (op == "instance_norm" and call.written):
        fallback_reason = "training updates the statistics in torch"
    elif drops:
        fallback_reason = "random numbers come from torch"
    is_random = drops or op == "multinomial"
    return Binding(fallback_reason, overload, op, reported, given, destination, in_place, is_random)

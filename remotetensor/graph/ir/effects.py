"""What a call does besides giving a result. Whatever is not known to be harmless is not."""

import enum
import functools
import operator
import types
from typing import Any

import torch
import torch.nn.functional as F

from remotetensor.dispatch.call_info import CallInfo, Function
from remotetensor.graph.ir.binding import IMPLEMENTED, Binding
from remotetensor.graph.ir.values import Info


class Effect(enum.Enum):
    NONE = enum.auto()
    ORDERED = enum.auto()
    """It may draw random numbers, so it must run, and in its turn."""
    WRITES = enum.auto()


# Deterministic, though no operator's tags say so.
_DETERMINISTIC = {
    *(getattr, operator.getitem, torch.Tensor.__getitem__, torch.tensor, torch.as_tensor),
    *(F.pad, F.interpolate, F.grid_sample, torch.einsum, torch.split, torch.Tensor.split),
}


def effect_of(call: CallInfo[Any], binding: Binding, result: Info) -> tuple[Effect, list[Any]]:
    """With the operands that it may write to."""
    if binding is IMPLEMENTED or not (binding.op or call.is_known):
        return Effect.WRITES, call.operands
    if (written := call.written) or (call.is_operator and not call.operands):
        return Effect.WRITES, written
    if binding.op or call.is_operator:
        is_random = binding.is_random or call.is_operator
    else:
        is_random = result not in (int, float) and _may_be_random(call.function)
    return Effect.ORDERED if is_random else Effect.NONE, []


@functools.cache
def _may_be_random(function: Function) -> bool:
    packet: Any = getattr(torch.ops.aten, function.__name__, None)
    if not hasattr(packet, "overloads") or isinstance(function, types.FunctionType):
        return function not in _DETERMINISTIC
    tags = (getattr(packet, overload).tags for overload in packet.overloads())
    return any(torch.Tag.nondeterministic_seeded in some for some in tags)

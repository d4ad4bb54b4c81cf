"""What a call does besides giving a result. Whatever is not known to be harmless is not."""

from __future__ import annotations

import enum
import functools
import math
import operator
import types
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from remotetensor._torch import nn_builtins, written_arguments
from remotetensor.dispatch import overrides
from remotetensor.dispatch.call_info import Function, is_in_place
from remotetensor.graph.ir.values import values_in

if TYPE_CHECKING:
    from remotetensor.graph.ir.dag import Node


class Effect(enum.Enum):
    NONE = enum.auto()
    ORDERED = enum.auto()
    """It may draw random numbers, so it must run, and in its turn."""
    WRITES = enum.auto()


_NAMESPACES = (torch, torch.Tensor, F, nn_builtins, torch.linalg, torch.special, torch.fft)

# Parts of the names of functions that can update statistics or weights, yet have no underscore.
_STATEFUL = ("batch_norm", "instance_norm", "embedding", "fused_moving_avg", "rrelu_with_noise")

# Deterministic, though no operator of their name says so.
_DETERMINISTIC = {"__getitem__", "tensor", "as_tensor", "pad", "interpolate", "einsum", "split"}


def writes_first_argument(function: Function, kwargs: dict[str, Any]) -> bool:
    return is_in_place(function, kwargs) and is_understood(function)


def is_understood(function: Function) -> bool:
    """Whether it is a public function of torch's, whose name tells what it writes, or Python's."""
    name = getattr(function, "__name__", "")
    is_private = name.startswith("_") and not name.endswith("__")
    homes = (*_NAMESPACES, operator, math)
    found = any(getattr(home, name, None) is function for home in homes if name in _names(home))
    return (found and not is_private) or function is getattr


@functools.cache
def _names(namespace: Any) -> frozenset[str]:
    return frozenset(dir(namespace))


def _is_operator(function: Function) -> bool:
    """Whether it is of `torch.ops`, with a schema that can be trusted to say what it writes."""
    is_overload = hasattr(function, "overloadpacket") and function not in overrides.implemented
    return is_overload and not any(part in function.__name__ for part in _STATEFUL)


def written_by(node: Node) -> list[Node]:
    assert node.function
    if node.call and node.op:
        return [node.call.destination] if node.call.destination else []
    if _is_operator(node.function):
        return values_in(written_arguments(node.function, node.args, node.kwargs))
    if not (node.call or is_understood(node.function)) or node.function in overrides.implemented:
        return node.operands
    name = node.function.__name__
    if any(part in name for part in _STATEFUL) and not (node.call and node.call.op == "embedding"):
        return node.operands
    if writes_first_argument(node.function, node.kwargs):
        return values_in(node.args[0]) if node.args else node.operands
    return values_in(node.kwargs.get("out"))


def classify(node: Node) -> Effect:
    assert node.function
    if _is_operator(node.function):
        return Effect.WRITES if written_by(node) or not node.operands else Effect.ORDERED
    if written_by(node) or not (node.call or is_understood(node.function)):
        return Effect.WRITES
    if node.call:
        is_random = (node.call.refusal or "").startswith("random")
    else:
        is_random = node.info not in (int, float) and _may_be_random(node.function)
    return Effect.ORDERED if is_random else Effect.NONE


@functools.cache
def _may_be_random(function: Function) -> bool:
    name = function.__name__
    if name in _DETERMINISTIC or function in (getattr, operator.getitem):
        return False
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    if packet is None or isinstance(function, types.FunctionType):
        return True
    tags = (getattr(packet, overload).tags for overload in packet.overloads())
    return any(torch.Tag.nondeterministic_seeded in some for some in tags)

"""What a call does besides giving a result. Whatever is not known to be harmless is not."""

from __future__ import annotations

import enum
import functools
import operator
import types
from typing import TYPE_CHECKING, Any

import torch

from remotetensor.dispatch import overrides
from remotetensor.dispatch.call_info import CallInfo, Function
from remotetensor.graph.ir.values import Value

if TYPE_CHECKING:
    from remotetensor.graph.ir.dag import Node


class Effect(enum.Enum):
    NONE = enum.auto()
    ORDERED = enum.auto()
    """It may draw random numbers, so it must run, and in its turn."""
    WRITES = enum.auto()


# Deterministic, though no operator of their name says so.
_DETERMINISTIC = {"__getitem__", "tensor", "as_tensor", "pad", "interpolate", "einsum", "split"}


def call_info(node: Node) -> CallInfo[Any]:
    assert node.function
    return CallInfo(node.function, node.args, node.kwargs, Value)


def written_by(node: Node) -> list[Node]:
    if node.call and node.op:
        return [node.call.destination] if node.call.destination else []
    if node.function in overrides.implemented:
        return node.operands
    return call_info(node).written if node.call else call_info(node).may_write


def classify(node: Node) -> Effect:
    assert node.function
    info = call_info(node)
    if info.is_operator and node.function not in overrides.implemented:
        return Effect.WRITES if written_by(node) or not node.operands else Effect.ORDERED
    if written_by(node) or not (node.call or info.is_known):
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

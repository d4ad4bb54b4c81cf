"""Finds the objects of a call that need only be alike in another call."""

import enum
import functools
import logging
import types
from typing import Any

import torch

from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.state import objects
from remotetensor.weights import WrappedWeight

MAX_VALUES = 500_000

LRU_CACHE = type(functools.cache(int))


class Transparent:
    """A wrapper that, while its thread traces, does nothing but call what it wraps."""

    wrapped: Any


# An argument of these kinds must be the very same one. Any other need only be alike.
_CONSTANT_KINDS = (
    *(type, types.ModuleType, types.FunctionType, LRU_CACHE, torch.nn.Module, logging.Logger),
    *(enum.Enum, int, float, str, bytes, WrappedWeight, Transparent),
)


def find_variables(roots: list[Any]) -> dict[int, Any]:
    """By id, those of some objects and their contents that need only be alike in another call."""
    found: dict[int, Any] = {}
    for value in roots:
        if id(value) in found or objects.is_stateless(value):
            continue
        if not issubclass(type(value), _CONSTANT_KINDS) and (parts := objects.aspects_of(value)):
            found[id(value)] = value
            roots += (x for aspect in parts for x in aspect.read(value))
        if len(roots) > MAX_VALUES:
            raise GraphError(f"its arguments hold over {MAX_VALUES:,} values, too many to check")
    return found

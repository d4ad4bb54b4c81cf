"""Copies the state that a model's code may change."""

import collections
import copy
import functools
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from remotetensor._torch.modes import disable_torch_function
from remotetensor.graph.state import aspects, objects
from remotetensor.graph.state.code_names import is_framework
from remotetensor.model.calibration.stand_in import computing_dtype

CONTAINERS = (
    *(dict, list, set, bytearray, types.SimpleNamespace, threading.local),
    *(collections.OrderedDict, collections.defaultdict, collections.deque),
)
CACHED_FUNCTION: Any = type(functools.cache(len))

_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)

_MOST_ITEMS = 1 << 14  # Those of a larger container, such as a vocabulary, are shared.
_LARGEST_ARRAY = 64 << 20  # In bytes. A larger one is shared, read-only.


class Copier:
    """As `deepcopy`, but it runs no user's code, and shares what it cannot copy."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], kept: Iterable[Any] = ()) -> None:
        self._stand_in = stand_in
        self._copies: dict[int, tuple[Any, Any]] = {id(x): (x, x) for x in kept}
        self.new_modules: list[nn.Module] = []

    def copy(self, value: Any) -> Any:
        if type(value) in objects.VALUES:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._new(value)
        return self._copies[id(value)][1]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, collections.OrderedDict, list, set) and not 0 < len(value) <= _MOST_ITEMS:
            return value.copy()
        if issubclass(kind, Tensor):
            with disable_torch_function():
                return self._stand_in(value)
        if kind is torch.dtype:
            return computing_dtype(value)
        if issubclass(kind, torch.jit.ScriptModule):
            return copy.deepcopy(value).eval()
        if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            return copy.deepcopy(value)
        if kind is numpy.ndarray:
            is_small = value.nbytes <= _LARGEST_ARRAY
            return value.copy() if is_small else numpy.broadcast_to(value, value.shape)
        if kind is weakref.ref and (referent := value()) is not None:
            return weakref.ref(self.copy(referent))
        if kind is types.CellType:
            return self._cell(value)
        if objects.base_in_c(kind) is tuple:
            return tuple.__new__(kind, map(self.copy, value))
        return self._refilled(value) if _is_plain_data(value) else self._rebound(value)

    def _rebound(self, value: Any) -> Any:
        """A function, with copies of what it holds."""
        kind = type(value)
        if kind is types.MethodType:
            return kind(self.copy(value.__func__), self.copy(value.__self__))
        if kind is types.BuiltinMethodType:
            owner = self.copy(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is functools.partial:
            new = kind(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        elif kind is CACHED_FUNCTION:
            return functools.lru_cache(**value.cache_parameters())(self.copy(value.__wrapped__))
        elif _is_closure(value):
            held = map(self.copy, (value.__defaults__, value.__closure__))
            new = kind(value.__code__, value.__globals__, value.__name__, *held)
            new.__module__, new.__qualname__ = value.__module__, value.__qualname__
            new.__kwdefaults__ = self.copy(value.__kwdefaults__)
        else:
            return value
        self._copies[id(value)] = value, new
        vars(new).update(self.copy(vars(value)))
        return new

    def _cell(self, cell: types.CellType) -> types.CellType:
        new = types.CellType()
        self._copies[id(cell)] = cell, new
        for contents in aspects.CELL.read(cell):
            new.cell_contents = self.copy(contents)
        return new

    def _refilled(self, value: Any) -> Any:
        new = objects.base_in_c(type(value)).__new__(type(value))
        self._copies[id(value)] = value, new
        if isinstance(value, collections.deque):
            collections.deque.__init__(new, (), value.maxlen)
        if isinstance(value, nn.Module):
            self.new_modules.append(new)
        for aspect in objects.aspects_of(value) or ():
            items = aspect.read(value)
            if aspect is aspects.ATTRIBUTES:
                if items[1]:
                    aspect.read(new)[1].update(self.copy(items[1]))
            elif aspect.write and items:
                aspect.write(new, [self.copy(item) for item in items])
        return new


def _is_closure(value: Any) -> bool:
    """Torch's hold such things as its compiler."""
    has_cells = type(value) is types.FunctionType and bool(value.__closure__)
    return has_cells and not is_framework(value.__globals__.get("__name__"))


def _is_plain_data(value: Any) -> bool:
    """The standard library's queues, threads and files work only as themselves."""
    kind = type(value)
    base, package = objects.base_in_c(kind), str(kind.__module__).partition(".")[0]
    if hasattr(kind, "__del__") or objects.is_stateless(value):
        return False
    is_shared = package in sys.stdlib_module_names or package == "remotetensor"
    return base in CONTAINERS or (base is object and (package == "__main__" or not is_shared))

"""Runs a model's code so that nothing of it is seen, or remains.

The modules stay the same objects, since closures may hold them, but each has a copy of its state.
"""

import collections
import contextlib
import copy
import functools
import logging
import random
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn

from remotetensor import profiler
from remotetensor._torch.compiler import compiled_code_off
from remotetensor._torch.modes import (
    autocast_off,
    disable_torch_function,
    enable_torch_function,
    function_modes_off,
    modes_off,
)
from remotetensor._torch.modules import forward_hooks, global_hooks
from remotetensor.graph.state import aspects
from remotetensor.graph.state.code_names import is_framework, is_library
from remotetensor.model.transaction import Transaction, Undo

_Result = TypeVar("_Result")

_CONTAINERS = (
    *(dict, list, set, types.SimpleNamespace),
    *(collections.OrderedDict, collections.defaultdict, collections.deque),
)
_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)

_MOST_ITEMS = 1 << 14  # Those of a larger container, such as a vocabulary, are shared.

_seeding = threading.RLock()


def seeded(transaction: Transaction, action: Callable[[], _Result]) -> _Result:
    """Runs it from a fixed random state, and puts the user's back."""

    def run(undo: Undo) -> _Result:
        generator = torch.default_generator
        undo(functools.partial(generator.set_state, generator.get_state()))
        undo(functools.partial(random.setstate, random.getstate()))
        undo(functools.partial(numpy.random.set_state, numpy.random.get_state(legacy=False)))
        generator.manual_seed(0)
        random.seed(0)
        numpy.random.seed(0)
        return action()

    with _seeding:
        return transaction.temporarily(run)


def run_in_sandbox(
    transaction: Transaction, stand_in: Callable[[Tensor], Tensor], action: Callable[[], None]
) -> None:
    """Runs `action` while the model is in evaluation mode, with stand-ins for all its tensors."""

    def run(undo: Undo) -> None:
        modules = list(_python_modules(transaction.model))
        copier = _Copier(stand_in, modules)
        _mute_this_thread(undo)
        for module, state in [(module, copier.copy(vars(module))) for module in modules]:
            undo(functools.partial(_put_state, module, type(module), vars(module)))
            _put_state(module, type(module), state)
        _prepare_modules([*modules, *copier.new_modules])
        with enable_torch_function(), torch.no_grad(), profiler.unobserved():
            action()

    def run_alone() -> None:
        with function_modes_off(), modes_off(), autocast_off(), compiled_code_off():
            transaction.temporarily(run)

    seeded(transaction, run_alone)


def copied(value: Any, copy_tensor: Callable[[Tensor], Tensor]) -> Any:
    """An argument that a call may change."""
    return _Copier(copy_tensor, []).copy(value)


def _python_modules(model: nn.Module) -> Iterable[nn.Module]:
    return (x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule))


def _put_state(module: nn.Module, kind: type, state: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)  # A lazy module changes its class.
    object.__setattr__(module, "__dict__", state)


class _Copier:
    """As `deepcopy`, but it runs no user's code, and shares what it cannot copy."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], kept: list[nn.Module]) -> None:
        self._stand_in = stand_in
        self._copies: dict[int, tuple[Any, Any]] = {id(x): (x, x) for x in kept}
        self.new_modules: list[nn.Module] = []

    def copy(self, value: Any) -> Any:
        if type(value) in aspects.VALUES:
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
        if issubclass(kind, torch.jit.ScriptModule):
            return copy.deepcopy(value).eval()
        if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            return copy.deepcopy(value)
        if kind is numpy.ndarray and value.nbytes <= aspects.MAX_ARRAY_BYTES:
            return value.copy()
        if kind is weakref.ref and (referent := value()) is not None:
            return weakref.ref(self.copy(referent))
        if kind is types.MethodType:
            return kind(value.__func__, self.copy(value.__self__))
        if aspects.base_in_c(kind) is tuple:
            return tuple.__new__(kind, map(self.copy, value))
        return self._refilled(value) if _is_plain_data(value) else value

    def _refilled(self, value: Any) -> Any:
        new = aspects.base_in_c(type(value)).__new__(type(value))
        self._copies[id(value)] = value, new
        if isinstance(value, collections.deque):
            collections.deque.__init__(new, (), value.maxlen)
        if isinstance(value, nn.Module):
            self.new_modules.append(new)
        for aspect in aspects.aspects_of(value) or ():
            items = aspect.read(value)
            if aspect is aspects.ATTRIBUTES:
                if items[1]:
                    aspect.read(new)[1].update(self.copy(items[1]))
            elif aspect.write and items:
                aspect.write(new, [self.copy(item) for item in items])
        return new


def _is_plain_data(value: Any) -> bool:
    """The standard library's queues, threads and files work only as themselves."""
    kind = type(value)
    base, package = aspects.base_in_c(kind), str(kind.__module__).partition(".")[0]
    if hasattr(kind, "__del__") or aspects.is_stateless(value):
        return False
    is_shared = package in sys.stdlib_module_names or package == "remotetensor"
    return base in _CONTAINERS or (base is object and (package == "__main__" or not is_shared))


def _prepare_modules(modules: list[nn.Module]) -> None:
    """Leaves only the hooks that are a part of the model, such as pruning's."""
    homes = {type(module).__module__ for module in modules}
    libraries = {x.partition(".")[0] for x in homes if is_library(x) and not is_framework(x)}
    owners = set(map(id, modules))

    def is_models_own(hook: Any) -> bool:
        function = hook.func if isinstance(hook, functools.partial) else hook
        home = str(getattr(function, "__module__", ""))
        is_method = id(getattr(function, "__self__", None)) in owners
        return is_method or home.startswith("torch.nn.") or home.partition(".")[0] in libraries

    for module in modules:
        vars(module)["training"] = False  # A `train` method may merge weights.
        for hooks in forward_hooks(module):
            for key in [key for key, hook in hooks.items() if not is_models_own(hook)]:
                del hooks[key]


def _mute_this_thread(undo: Undo) -> None:
    """Its warnings, its logs and the hooks of all modules. Other threads keep theirs."""
    thread = threading.get_ident()

    def is_here(*_: object) -> bool:
        return threading.get_ident() == thread

    def is_elsewhere(_: object) -> bool:
        return not is_here()

    # `catch_warnings` is for all threads, and makes those that were shown once show again.
    rule: Any = ("ignore", types.SimpleNamespace(match=is_here), Warning, None, 0)
    filters: Any = warnings.filters
    undo(functools.partial(_discard, filters, rule))
    filters.insert(0, rule)

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    for handler in filter(None, (*handlers, logging.lastResort)):
        undo(functools.partial(handler.removeFilter, is_elsewhere))
        handler.addFilter(is_elsewhere)

    def unless_here(hook: Callable[..., Any], *args: Any) -> Any:
        return None if is_here() else hook(*args)

    for hooks in global_hooks():
        for key, hook in list(hooks.items()):
            undo(functools.partial(_put_back, hooks, key, hook))
            hooks[key] = functools.partial(unless_here, hook)


def _discard(items: list[Any], item: Any) -> None:
    with contextlib.suppress(ValueError):
        items.remove(item)


def _put_back(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook

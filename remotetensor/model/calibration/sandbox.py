"""Runs a model's code so that nothing of it is seen, or remains.

The modules stay the same objects, since closures may hold them, but each has a copy of its state.
"""

import contextlib
import functools
import logging
import random
import threading
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn

from remotetensor import profiler
from remotetensor._torch.compiler import turn_compiled_code_off
from remotetensor._torch.modes import (
    autocast_off,
    enable_torch_function,
    function_modes_off,
    modes_off,
)
from remotetensor._torch.modules import global_hooks
from remotetensor.graph.state.code_names import is_framework
from remotetensor.model.calibration.copier import CACHED_FUNCTION, CONTAINERS, Copier
from remotetensor.model.calibration.hooks import classes_of, users_hooks
from remotetensor.model.transaction import Transaction, Undo

_Result = TypeVar("_Result")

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
        copier = Copier(stand_in, [*modules, *(table[key] for table, key in users_hooks(modules))])
        turn_compiled_code_off(undo)
        _mute_this_thread(undo)
        # A logger's `warning_once` is such a method.
        _forget_cached_calls([*classes_of(modules), logging.Logger], undo)
        shared = {kind: _class_containers(kind) for kind in set(map(type, modules))}
        states = [copier.copy(shared[type(module)] | vars(module)) for module in modules]
        for module, state in zip(modules, states, strict=True):
            undo(functools.partial(_put_state, module, type(module), vars(module)))
            _put_state(module, type(module), state)
        modules += copier.new_modules
        for table, key in users_hooks(modules):
            table.pop(key, None)
        for module in modules:
            vars(module)["training"] = False  # A `train` method may merge weights.
        with enable_torch_function(), torch.no_grad(), profiler.unobserved():
            action()

    def run_alone() -> None:
        with function_modes_off(), modes_off(), autocast_off():
            transaction.temporarily(run)

    seeded(transaction, run_alone)


def _python_modules(model: nn.Module) -> Iterable[nn.Module]:
    return (x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule))


def _put_state(module: nn.Module, kind: type, state: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)  # A lazy module changes its class.
    object.__setattr__(module, "__dict__", state)


def _class_containers(kind: type) -> dict[str, Any]:
    """An instance gets copies, since `self.cache[key] = x` may mean its class's."""
    bases = [base for base in kind.__mro__[::-1] if not is_framework(base.__module__)]
    members = {name: x for base in bases for name, x in vars(base).items() if name[:2] != "__"}
    return {name: x for name, x in members.items() if type(x) in CONTAINERS}


def _forget_cached_calls(classes: Iterable[type], undo: Undo) -> None:
    """Empties the `functools` caches of their methods, if the pass adds to them."""

    def forget(cache: Any, misses: int) -> None:
        if cache.cache_info().misses != misses:
            cache.cache_clear()

    for member in [member for kind in classes for member in vars(kind).values()]:
        function: Any = member.fget if type(member) is property else member
        function = function.__func__ if type(function) in (staticmethod, classmethod) else function
        if type(function) is CACHED_FUNCTION:
            undo(functools.partial(forget, function, function.cache_info().misses))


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

"""Tells the hooks that are a part of a model, such as pruning's, from those of its users."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from remotetensor._torch.modules import forward_hooks
from remotetensor.graph.state import aspects
from remotetensor.graph.state.code_names import is_framework, is_library


def classes_of(modules: Sequence[nn.Module]) -> set[type]:
    """With their bases, but for torch's and Python's."""
    bases = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    return {base for base in bases if not is_framework(base.__module__)}


def users_hooks(modules: Sequence[nn.Module]) -> list[tuple[dict[int, Any], int]]:
    """Each as its table and its key there."""
    homes = {type(module).__module__ for module in modules}
    libraries = {x.partition(".")[0] for x in homes if is_library(x) and not is_framework(x)}
    scopes = tuple(f"{kind.__module__}.{kind.__qualname__}." for kind in classes_of(modules))
    owners = set(map(id, modules))

    def is_models_code(function: Any) -> bool:
        home = str(getattr(function, "__module__", ""))
        return (
            id(getattr(function, "__self__", None)) in owners
            or f"{home}.{getattr(function, '__qualname__', '')}".startswith(scopes)
            or home.startswith("torch.nn.")
            or home.partition(".")[0] in libraries
        )

    def is_models_own(hook: Any) -> bool:
        function = hook.func if isinstance(hook, functools.partial) else hook
        wrapped = (x for x in _functions_held(hook) if not is_library(x.__module__))
        return all(map(is_models_code, (function, *wrapped)))

    tables = (table for module in modules for table in forward_hooks(module))
    return [(table, key) for table in tables for key, x in table.items() if not is_models_own(x)]


def _functions_held(hook: Any) -> list[Callable[..., Any]]:
    """A model's `add_hook` method may have wrapped a user's."""
    if isinstance(hook, functools.partial):
        held = [*hook.args, *hook.keywords.values()]
    else:
        cells = getattr(hook, "__closure__", None) or ()
        held = [x for cell in cells for x in aspects.CELL.read(cell)]
    return [x for x in held if type(x) in (types.FunctionType, types.MethodType)]

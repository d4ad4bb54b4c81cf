"""Python functions that get a call on RemoteTensors before any kernel does."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from remotetensor import profiler
from remotetensor._torch import tree_leaves, untraced
from remotetensor.backend import native
from remotetensor.core.tensor import RemoteTensor, as_remote, npus_among
from remotetensor.dispatch.call_info import Function, map_new_tensors, name_of

_Implementation = TypeVar("_Implementation", bound=Function)

_handlers: dict[Function, Function] = {}

# The functions that `implements` was used on. A graph must call them, not fuse them.
implemented: set[Function] = set()


def handle(function: Function, handler: Function) -> None:
    """Puts `handler` in front of `function`'s earlier ones. It declines with NotImplemented."""
    earlier = _handlers.get(function)

    def in_turn(*args: Any, **kwargs: Any) -> Any:
        result = handler(*args, **kwargs)
        return earlier(*args, **kwargs) if result is NotImplemented and earlier else result

    _handlers[function] = in_turn
    native.set_handler(function, name_of(function), untraced(in_turn))


def run_handlers(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = _handlers.get(function)
    return handler(*args, **kwargs) if handler else NotImplemented


def _beside_operands(result: Any, operands: Any) -> Any:
    def place(tensor: torch.Tensor) -> torch.Tensor:
        npus = npus_among(x for x in tree_leaves(operands) if isinstance(x, torch.Tensor))
        return RemoteTensor.from_torch(tensor, npus[0]) if npus else as_remote(tensor)

    return map_new_tensors(place, result, operands)


def implements(torch_function: Function) -> Callable[[_Implementation], _Implementation]:
    """Registers a function to run in place of `torch_function` when it is given RemoteTensors.

    It takes the same arguments, and may return NotImplemented to decline. The latest registration
    is tried first. Inside it, calling `torch_function` reaches the implementation before it.
    """
    if not callable(torch_function):
        raise TypeError(f"implements takes a torch function, not {torch_function!r}")

    def register(implementation: _Implementation) -> _Implementation:
        state = threading.local()

        @functools.wraps(implementation)
        def run(*args: Any, **kwargs: Any) -> Any:
            if getattr(state, "running", False):
                return NotImplemented
            state.running = True
            try:
                result = implementation(*args, **kwargs)
            finally:
                state.running = False
            if result is NotImplemented:
                return result
            profiler.record_native(name_of(torch_function))
            return _beside_operands(result, (args, kwargs))

        handle(torch_function, run)
        implemented.add(torch_function)
        return implementation

    return register

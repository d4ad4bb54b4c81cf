"""Python functions that get a call on RemoteTensors before any kernel does."""

import threading
import types
from typing import Any, TypeVar

from remotetensor import profiler
from remotetensor._torch.compiler import untraced
from remotetensor.backend import native
from remotetensor.core.tensor import as_remote
from remotetensor.dispatch.call_info import Function, name_of, tensors_in
from remotetensor.dispatch.placement import place_results

_Implementation = TypeVar("_Implementation", bound=Function)

_handlers: dict[Function, tuple[Function, ...]] = {}
"""The latest comes first."""

implemented: set[Function] = set()
"""The functions that have a user's implementation. A graph must call them, not fuse them."""


def handle(function: Function, handler: Function) -> None:
    """Puts `handler` in front of `function`'s earlier ones. It declines with NotImplemented."""
    _set_handlers(function, (handler, *_handlers.get(function, ())))


def _set_handlers(function: Function, handlers: tuple[Function, ...]) -> None:
    _handlers[function] = handlers
    is_implemented = any(isinstance(handler, _UserHandler) for handler in handlers)
    (implemented.add if is_implemented else implemented.discard)(function)
    run = untraced(lambda *args, **kwargs: run_handlers(function, args, kwargs))
    native.set_handler(function, name_of(function), run if handlers else None)


def run_handlers(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    for handler in _handlers.get(function, ()):
        if (result := handler(*args, **kwargs)) is not NotImplemented:
            return result
    return NotImplemented


def redispatching(function: Function) -> Function:
    """A copy of a torch function written in Python, which does not hand itself to us.

    The calls inside it then reach our kernels one by one.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _UserHandler(threading.local):
    is_running = False

    def __init__(self, function: Function, implementation: Function) -> None:
        self._function, self._implementation = function, implementation

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_running:
            return NotImplemented
        with profiler.timed() as timer:
            try:
                self.is_running = True
                result = self._implementation(*args, **kwargs)
            finally:
                self.is_running = False
            if result is NotImplemented:
                return result
            profiler.record_native(name_of(self._function), timer)
        return place_results(result, tensors_in(args, kwargs), as_remote)


class Registration:
    """What `implements` gives: a decorator, and the handle that undoes what was registered."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._own: list[Function] = []

    def __call__(self, implementation: _Implementation) -> _Implementation:
        if not callable(implementation):
            raise TypeError(f"an implementation is a function, not {implementation!r}")
        self._own.append(handler := _UserHandler(self._function, implementation))
        handle(self._function, handler)
        return implementation

    def remove(self) -> None:
        """Leaves every other registration in force, earlier or later."""
        handlers = _handlers.get(self._function, ())
        _set_handlers(self._function, tuple(x for x in handlers if x not in self._own))
        self._own.clear()

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def implements(torch_function: Function, implementation: Function | None = None) -> Registration:
    """Registers a function to run in place of `torch_function` when it is given RemoteTensors.

    It takes the same arguments, and may return NotImplemented to decline. The latest registration
    is tried first. Inside it, calling `torch_function` reaches the implementation before it.

    Without `implementation`, the result is a decorator. Either way its `remove()` undoes the
    registration, as does the end of a `with` block on it.

    Graphs that call the function are compiled again, and do not fuse it. There it must give torch's
    shapes and dtypes, and may apply to plain inputs too. Its weights are never frozen.
    """
    if not callable(torch_function):
        raise TypeError(f"implements takes a torch function, not {torch_function!r}")
    registration = Registration(torch_function)
    if implementation is not None:
        registration(implementation)
    return registration

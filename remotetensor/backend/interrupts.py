"""Keeps Ctrl-C from landing where it would leave a model or a thread's settings half changed.

A press that is held back is raised as soon as the hold ends. The third press is never held back.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Generic, ParamSpec, TypeVar

from torch.overrides import TorchFunctionMode

from remotetensor._torch import function_mode_count
from remotetensor.backend import native

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")

held = native.InterruptsHeld
"""A context that holds Ctrl-C back."""

allow = native.allow_interrupt
"""Raises a press that is being held back. Call it only where an error does no harm."""


def between(items: Iterable[_T]) -> Iterator[_T]:
    """For a long loop in a hold: allows an interrupt before each item."""
    for item in items:
        allow()
        yield item


class Shielded(Generic[_T]):
    """A context whose entry and exit Ctrl-C cannot cut short, though it can stop the block."""

    def __init__(self, context: AbstractContextManager[_T]) -> None:
        self._context = context

    @native.uninterrupted
    def __enter__(self) -> _T:
        return self._context.__enter__()

    @native.uninterrupted
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        if kind is KeyboardInterrupt:
            _close_abandoned_contexts(frames)
        self._context.__exit__(kind, error, frames)


def _close_abandoned_contexts(frames: TracebackType | None) -> None:
    """One that was cut short closes when its traceback lets go of it, which must not be after an
    outer one has closed. Torch uses such a context to take a mode off its stack for a moment."""
    for frame, _ in traceback.walk_tb(frames):
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()


class Decorating(Shielded[_T]):
    """One that can also decorate a function, whose every call then runs in it."""

    def __init__(self, make: Callable[[], AbstractContextManager[_T]]) -> None:
        super().__init__(make())
        self._make = make

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Shielded(self._make()):
                return function(*args, **kwargs)

        return call


def context(generator: Callable[_P, Iterator[_T]]) -> Callable[_P, Decorating[_T]]:
    """As contextlib.contextmanager, for a context that Ctrl-C never leaves open."""
    make = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def shielded(*args: _P.args, **kwargs: _P.kwargs) -> Decorating[_T]:
        return Decorating(functools.partial(make, *args, **kwargs))

    return shielded


@context
def in_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """As `with mode`. Torch takes it off the stack during a call, and Ctrl-C may keep it off."""
    others = function_mode_count()
    mode.__enter__()
    try:
        yield
    finally:
        if function_mode_count() > others:
            mode.__exit__(None, None, None)

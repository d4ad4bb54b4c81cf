"""Keeps Ctrl-C from landing where it would leave a model or a thread's settings half changed.

A press that is held back is raised as soon as the hold ends. The third press is never held back.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

from remotetensor.backend import native

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")

held = native.InterruptsHeld
"""A context that holds Ctrl-C back."""

allow = native.allow_interrupt
"""Raises a press that is being held back. Long loops call it wherever an error does no harm."""


class Shielded(Generic[_T]):
    """`make(*args)`'s context, whose entry and exit Ctrl-C cannot cut short. Its block it can."""

    def __init__(self, make: Callable[..., AbstractContextManager[_T]], *args: Any) -> None:
        self._make, self._args = make, args

    @native.uninterrupted
    def __enter__(self) -> _T:
        self._context = self._make(*self._args)
        return self._context.__enter__()

    @native.uninterrupted
    def __exit__(self, *failure: Any) -> None:
        self._context.__exit__(*failure)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        """Decorates a function, whose every call then runs in the context."""

        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Shielded(self._make, *self._args):
                return function(*args, **kwargs)

        return call


def shielded(generator: Callable[_P, Iterator[_T]]) -> Callable[_P, Shielded[_T]]:
    """As contextlib.contextmanager, for a context that Ctrl-C never leaves open."""
    make = contextmanager(generator)

    @functools.wraps(generator)
    def context(*args: _P.args, **kwargs: _P.kwargs) -> Shielded[_T]:
        return Shielded(functools.partial(make, *args, **kwargs))

    return context

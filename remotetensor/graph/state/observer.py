"""Follows traced code through Python's profiling events, and stops it before it does harm."""

import contextlib
import copy
import gc
import importlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from remotetensor._torch import compiler, tracing
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.state import aspects, code_names, purity
from remotetensor.graph.state.snapshot import Snapshot, Unreadable

_IMPORTER = importlib.__import__.__globals__
_WEAK_CONTAINERS = ("weakref", "_weakrefset", "torch.utils.weak")
_LOOKUPS = (getattr, hasattr, setattr, delattr)
_ANSWER = aspects.called(lambda query: (query(),))

opaque_code = {torch.overrides.handle_torch_function.__code__, *compiler.FLAG_CODE}
"""The tracer's own, where neither it nor what it calls is any part of the traced code."""

transparent_code: set[types.CodeType] = set()
"""That of the wrappers that only pass a call on."""


class Stopped(BaseException):
    """Unwinds traced code, past its `except Exception`."""


class Observer:
    def __init__(self, snapshot: Snapshot, is_symbolic: Callable[[Any], bool]) -> None:
        self._snapshot, self._is_symbolic = snapshot, is_symbolic
        self.error: GraphError | None = None
        """Why it has stopped the code."""
        self._skipped: types.FrameType | None = None
        self._on_return = contextlib.ExitStack()
        self._operation: Any = None
        self._is_collecting = False
        self._queries: set[Any] = set()

    @contextlib.contextmanager
    def ignoring_collections(self) -> Iterator[None]:
        """The garbage collector runs finalizers in the midst of any code."""
        thread = threading.get_ident()

        def note(phase: str, _: object) -> None:
            if threading.get_ident() == thread:
                self._is_collecting = phase == "start"

        transparent_code.add(note.__code__)
        gc.callbacks.append(note)
        try:
            yield
        finally:
            gc.callbacks.remove(note)

    def saw_operation(self) -> None:
        self._operation = None

    def __call__(self, frame: types.FrameType, event: str, value: Any) -> None:
        if self._skipped is not None:
            if frame is self._skipped and event == "return":
                self._skipped = None
                self._on_return.close()
            return
        if self.error or self._is_collecting or frame.f_code in transparent_code:
            return
        try:
            if event == "call":
                self._enter(frame)
            elif event == "c_call":
                self._call_c(frame, value)
            elif event == "return":
                self._snapshot.add([value], (frame.f_back or frame).f_code)
            elif event == "c_return" and value is self._operation:
                raise GraphError(f"`{purity.name_of(value)}` cannot be recorded")
        except GraphError as error:
            self.error = _located(error, frame, event)
            if event != "c_call" or value.__name__ != "__exit__":  # It must undo what it began.
                raise Stopped from None

    def _enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code in opaque_code or tracing.is_operator_frame(frame):
            self._skipped = frame
        elif frame.f_globals is _IMPORTER:
            self._skipped = frame
            if code is not tracing.FROM_IMPORT:
                self._on_return.enter_context(self._filling_a_cache())
            else:
                self._on_return.enter_context(tracing.without_modes())
        elif code in self._snapshot.memoized:
            if any(map(self._is_symbolic, frame.f_locals.values())):
                raise GraphError(f"`{code.co_name}` would keep a symbolic value in its cache")
            self._skipped = frame
            self._on_return.enter_context(self._filling_a_cache())
        elif frame.f_globals.get("__name__") in _WEAK_CONTAINERS and not self._snapshot.knows(code):
            self._skipped = frame  # It is told that something has gone.
        else:
            self._snapshot.enter(frame)
            given = frame.f_locals.values()
            self._snapshot.add([x for x in given if issubclass(type(x), types.ModuleType)], code)

    @contextlib.contextmanager
    def _filling_a_cache(self) -> Iterator[None]:
        """That code runs for real, and what it changes stays so."""
        self._snapshot.is_outdated = True
        changed = {fact for fact, _ in self._snapshot.changes()}
        with tracing.without_modes():
            yield
        for fact, values in self._snapshot.changes():
            if fact not in changed:
                fact.values = values

    def _call_c(self, frame: types.FrameType, function: Any) -> None:
        if function in _LOOKUPS:
            self._snapshot.add(frame.f_locals.values(), frame.f_code)
        elif function is id or function is hash:
            self._refuse_identity(frame, function)
        elif purity.is_pure(function):
            return
        elif purity.is_torch_operation(function):
            self._operation = function
        elif function.__module__ is None or function not in purity.QUERIES:
            raise GraphError(f"it calls `{purity.name_of(function)}`, which a graph cannot repeat")
        elif function not in self._queries:
            self._queries.add(function)
            self._snapshot.note(function, _ANSWER)

    def _refuse_identity(self, frame: types.FrameType, function: Any) -> None:
        """It is another for each call's arguments and tensors. A deep copy does not keep it."""
        for name, value in () if frame.f_globals is vars(copy) else frame.f_locals.items():
            varies = id(value) in self._snapshot.variables and not isinstance(value, tuple)
            varies |= issubclass(type(value), torch.Tensor) and self._is_symbolic(value)
            if varies and code_names.may_be_argument(frame, name):
                raise GraphError(f"it takes the `{function.__name__}` of `{name}`")


def _located(error: GraphError, frame: types.FrameType, event: str) -> GraphError:
    line = None
    if event == "call" and isinstance(error, Unreadable):
        line = code_names.line_naming(frame.f_code, error.name)
    return located(error, [(frame, line or frame.f_lineno), *_callers(frame)])


def _callers(frame: types.FrameType) -> Iterator[tuple[types.FrameType, int]]:
    while frame.f_back:
        frame = frame.f_back
        yield frame, frame.f_lineno


def located(error: Exception, stack: list[tuple[types.FrameType, int]]) -> GraphError:
    """With the first line of the stack, from the innermost, that is not a framework's."""
    lines = (
        f" ({frame.f_code.co_filename}:{line})"
        for frame, line in stack
        if not code_names.is_framework(frame.f_globals.get("__name__"))
    )
    cause = str(error) if isinstance(error, GraphError) else f"{type(error).__name__}: {error}"
    return GraphError(cause + next(lines, ""))

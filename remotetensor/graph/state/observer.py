"""Follows traced code through Python's profiling events, and stops it before it does harm."""

import contextlib
import copy
import functools
import gc
import importlib
import re
import sys
import threading
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import torch

from remotetensor._torch import compiler, tracing
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.state import aspects, code_names, purity, stand_ins
from remotetensor.graph.state.aspects import Change
from remotetensor.graph.state.hazards import Unreadable
from remotetensor.graph.state.outsiders import Outsiders
from remotetensor.graph.state.snapshot import Snapshot

_IMPORTER = importlib.__import__.__globals__
_WEAK_CONTAINERS = ("weakref", "_weakrefset", *tracing.WEAK_CONTAINERS)
_ONLY_PASSING_ON = ("remotetensor.", "contextlib", "threading", torch.nn.Module.__module__)
_LOOKUPS = (getattr, hasattr, setattr, delattr)
_SETTERS = {getter: setter for setter, getter in tracing.SWITCHES.items()}
_SWITCH = aspects.ANSWER._replace(write=lambda getter, values: _SETTERS[getter](*values))

# A loop with a bare `except` would never end.
_MAX_STOPS = 100

opaque_code = {
    torch.overrides.handle_torch_function.__code__,
    *compiler.FLAG_CODE,
    tracing.NEW_FUNCTION,
}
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
        self.has_symbols = False
        self.formats_numbers: types.CodeType | None = None
        """The `__format__` of the tensors that stand in for the code's own."""
        self._skipped: types.FrameType | None = None
        self._on_return = contextlib.ExitStack()
        self.on_end = contextlib.ExitStack()
        self._operation: Any = None
        self._is_collecting = False
        self._queries: set[Any] = set()
        self._listing: set[types.CodeType] = set()
        self.outsiders = Outsiders(snapshot, is_symbolic)
        self._can_watch_lines = sys.gettrace() is None  # A debugger keeps its hook.
        self._stops = self._module_count = 0

    @contextlib.contextmanager
    def ignoring_collections(self) -> Iterator[None]:
        """The garbage collector runs finalizers in the midst of any code."""
        thread = threading.get_ident()

        def note(wanted: str, phase: str, _: object) -> None:
            if phase == wanted and threading.get_ident() == thread:
                self._is_collecting = phase == "start"

        transparent_code.add(note.__code__)
        # Around the callbacks of other libraries, which are no part of the traced code either.
        first, last = functools.partial(note, "start"), functools.partial(note, "stop")
        try:
            gc.callbacks[:] = [first, *gc.callbacks, last]
            yield
        finally:
            gc.callbacks[:] = [x for x in gc.callbacks if x is not first and x is not last]

    def saw_operation(self) -> None:
        self._operation = None

    def changes(self) -> list[Change]:
        """Those that the code has made, once it has ended."""
        self._on_return.close()  # Ctrl-C may have ended the events.
        with self.outsiders.possible_turn():
            changes = self._snapshot.changes()
        return self.outsiders.without_theirs(changes)

    def __call__(self, frame: types.FrameType, event: str, value: Any) -> None:
        if self._skipped is not None:
            if frame is self._skipped and event == "return":
                self._skipped = None
                self._on_return.close()
                if frame.f_globals is _IMPORTER and frame.f_code is not tracing.FROM_IMPORT:
                    self._note_import(value)
            return
        if self._is_collecting or frame.f_code in transparent_code:
            return
        try:
            if event == "call":
                self._enter(frame)
            elif event == "c_call":
                self._call_c(frame, value)
            elif event == "line":
                self._snapshot.add(value, frame.f_code)
            elif event == "return":
                self._snapshot.add([value], (frame.f_back or frame).f_code)
            elif event == "c_return" and value is self._operation:
                self._operation = None
                raise GraphError(f"`{purity.name_of(value)}` cannot be recorded")
        except GraphError as error:
            if event == "c_call":  # What was begun must be undone.
                is_cleanup = value.__name__ == "__exit__"
            else:
                is_cleanup = bool(self.error) and _is_frameworks(frame)
            self.error = self.error or _located(error, frame, event)
            if not is_cleanup:
                self._stops += 1
                if self._stops < _MAX_STOPS and event != "line":
                    _keep_profiling(frame)
                raise Stopped from None

    def _enter(self, frame: types.FrameType) -> None:
        code, outsiders = frame.f_code, self.outsiders
        if code in opaque_code or tracing.is_bookkeeping(frame) or _makes_a_type(frame):
            self._skipped = frame
            self._on_return.enter_context(outsiders.possible_turn())
        elif frame.f_globals is _IMPORTER or code in outsiders.handlers:
            self._module_count = len(sys.modules)
            self._let_run(frame)
        elif code in self._snapshot.memoized:
            if any(map(self._is_symbolic, frame.f_locals.values())):
                raise GraphError(f"`{code.co_name}` would keep a symbolic value in its cache")
            self._snapshot.is_outdated = True
            self._let_run(frame)
        elif frame.f_globals.get("__name__") in _WEAK_CONTAINERS and not self._snapshot.knows(code):
            self._skipped = frame  # It is told that something has gone.
        else:
            given = frame.f_locals.values()
            is_text = code.co_name in ("__repr__", "__format__") and _is_frameworks(frame)
            shown: Any = frame.f_locals.get("self") if is_text else None
            if is_text and issubclass(type(shown), torch.Tensor):
                info = shown.node.info if code is self.formats_numbers else None
                if info is None or info.rank or info.dtype.is_floating_point:
                    raise GraphError("it turns a tensor's values into text")
                self._skipped = frame  # It reads the value, which is guarded like any other.
                return
            if not self._snapshot.has_entered(frame):
                with outsiders.possible_turn():
                    self._snapshot.enter(frame, self._can_watch_lines)
                self._refuse_exact_comparisons(frame)
                if code_names.names_of(code).takes_any_name:
                    self._listing.add(code)
            if code in self._listing:
                self._snapshot.listed.update(map(id, given))
            if lines := self._snapshot.risky_lines.get(code):
                self._watch_lines(frame, lines)
            if code is stand_ins.MODULE_CALL:
                stand_ins.put_in(frame, self._snapshot, self.on_end)
            self._snapshot.add([x for x in given if issubclass(type(x), types.ModuleType)], code)

    def _watch_lines(self, frame: types.FrameType, lines: dict[int, list[str]]) -> None:
        outer = sys.gettrace()

        def see(frame: types.FrameType, event: str, _: object) -> Any:
            if event == "return":
                sys.settrace(outer)
            elif event == "line" and frame.f_lineno in lines:
                self(frame, event, lines[frame.f_lineno])
            return see

        frame.f_trace = see
        sys.settrace(lambda *_: None)  # Without one, Python calls no frame's own.

    def _refuse_exact_comparisons(self, frame: types.FrameType) -> None:
        """What stands in for a tensor or a size passes `isinstance`, but is of another class."""
        names = code_names.names_of(frame.f_code)
        is_users = not code_names.is_library(frame.f_globals.get("__name__"))
        imitated = {"Tensor", "type"} if is_users else set()
        imitated |= {"int", "float"} if self.has_symbols and not _is_frameworks(frame) else set()
        if names.exact_classes & imitated:
            raise Unreadable("type", "it may compare the class of a tensor: use `isinstance`")
        # Equal small ints are one object. The call is traced again, with its ints as they are.
        if is_users and names.compares_identities and self._snapshot.integers:
            raise GraphError("it may compare an int by `is`")

    def _let_run(self, frame: types.FrameType) -> None:
        """That code runs for real, and what it changes stays so."""
        self._skipped = frame
        self._on_return.enter_context(self.outsiders.turn())
        self._on_return.enter_context(tracing.without_modes())

    def _note_import(self, result: Any) -> None:
        if issubclass(type(result), types.ModuleType) and len(sys.modules) == self._module_count:
            self._snapshot.module(result.__name__)
        else:
            self._snapshot.is_outdated = True

    def _call_c(self, frame: types.FrameType, function: Any) -> None:
        if function in _LOOKUPS:
            self._look_up(frame)
        elif function is id or function is hash:
            self._refuse_identity(frame, function)
        elif purity.is_pure(function) or (purity.is_reentrant(function) and _is_frameworks(frame)):
            return
        elif purity.is_torch_operation(function):
            self._operation = function
        elif (query := tracing.SWITCHES.get(function, function)) not in purity.QUERIES:
            raise GraphError(f"it calls `{purity.name_of(function)}`, which a graph cannot repeat")
        elif query not in self._queries:
            self._queries.add(query)
            self._snapshot.note(query, _SWITCH if query in _SETTERS else aspects.ANSWER)

    def _look_up(self, frame: types.FrameType) -> None:
        """Python does not say what `getattr` is given, so it may be any of the frame's locals."""
        given = list(frame.f_locals.values())
        self._snapshot.add(given, frame.f_code)
        if code_names.names_of(frame.f_code).computes_names:
            self._snapshot.listed.update(map(id, given))
            if not code_names.is_library(frame.f_globals.get("__name__")):
                self._snapshot.note_globals(given)

    def _refuse_identity(self, frame: types.FrameType, function: Any) -> None:
        """It is another for each call's arguments and tensors. A deep copy does not keep it."""
        for name, value in () if frame.f_globals is vars(copy) else frame.f_locals.items():
            varies = id(value) in self._snapshot.variables and not isinstance(value, tuple)
            varies |= issubclass(type(value), torch.Tensor) and self._is_symbolic(value)
            if varies and code_names.may_be_argument(frame, name):
                raise GraphError(f"it takes the `{function.__name__}` of `{name}`")


def _is_frameworks(frame: types.FrameType) -> bool:
    return code_names.is_framework(frame.f_globals.get("__name__"))


def _makes_a_type(frame: types.FrameType) -> bool:
    """As `cast(Optional[int], x)` does, by way of a cache."""
    return frame.f_globals is vars(typing) and frame.f_code.co_name == "inner"


def _keep_profiling(frame: types.FrameType) -> None:
    """Python removes a profiler that raises, but the code's `except` and `finally` still run."""
    profiler, tracer = sys.getprofile(), sys.gettrace()
    frames = {x: x.f_trace for x in (frame, frame.f_back) if x}

    def resume(*_: Any) -> None:
        for each, own in frames.items():
            each.f_trace = own
        sys.settrace(tracer)
        sys.setprofile(profiler)

    for each in frames:
        each.f_trace = resume
    sys.settrace(lambda *_: None)


def _located(error: GraphError, frame: types.FrameType, event: str) -> GraphError:
    line = None
    if event == "call" and isinstance(error, Unreadable):
        naming = functools.partial(code_names.lines_naming, frame.f_code)
        line = min(naming({error.name}) or naming(code_names.COMPUTING_NAMES), default=None)
    return located(error, [(frame, line or frame.f_lineno), *_callers(frame)])


def _callers(frame: types.FrameType) -> Iterator[tuple[types.FrameType, int]]:
    while frame.f_back:
        frame = frame.f_back
        yield frame, frame.f_lineno


def located(error: Exception, stack: list[tuple[types.FrameType, int]]) -> GraphError:
    """With the first line of the stack, from the innermost, that is not a framework's."""
    text = str(error) if isinstance(error, GraphError) else f"{type(error).__name__}: {error}"
    if re.search(r":\d+\)$", text):  # It has its line.
        return GraphError(text)
    called = ""
    for frame, line in stack:
        if not _is_frameworks(frame):
            users = (x for x in stack if not code_names.is_library(x[0].f_globals.get("__name__")))
            places = dict.fromkeys([(frame, line), next(users, (frame, line))])
            where = ", from ".join(f"{x.f_code.co_filename}:{at}" for x, at in places)
            return GraphError(f"{text}{called} ({where})")
        if not str(frame.f_globals["__name__"]).startswith(_ONLY_PASSING_ON):
            name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
            called = f", in `{name.partition('.<locals>')[0]}`"
    return GraphError(text + called)

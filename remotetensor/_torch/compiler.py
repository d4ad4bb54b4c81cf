"""Dynamo, AOTAutograd, export and fake tensors. Their modules are imported at first use."""

import contextlib
import functools
import inspect
import logging
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from remotetensor._torch.lookup import COMPILE, GRAPHS, MissingInTorch, needed_for, private

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MOST_SHARED_ANSWERS = 4096

log_api_usage = private("torch._C._log_api_usage_once", COMPILE)
"""What Dynamo puts in a graph for calling a module."""


@needed_for(COMPILE)
def autocast_calls() -> tuple[Any, Any]:
    """What Dynamo puts in a graph to enter autocast, and to leave it."""
    return torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast


@functools.cache
@needed_for(GRAPHS)
def grad_mode_calls() -> tuple[Any, ...]:
    modes = torch.autograd.grad_mode
    return torch._C._set_grad_enabled, modes._enter_inference_mode, modes._exit_inference_mode


@needed_for(COMPILE)
def module_table_of(placeholder: Any) -> str | None:
    """ "parameters" or "buffers", if Dynamo took an input of its graph from those of a module."""
    from torch._dynamo.source import AttrSource

    source = getattr(placeholder, "_dynamo_source", None)  # Other callers' graphs have none.
    while isinstance(source, torch._guards.ChainedSource):
        if isinstance(source, AttrSource) and source.member in ("_parameters", "_buffers"):
            return source.member[1:]
        source = source.base
    return None


def ends_in_a_break(graph: torch.fx.GraphModule) -> bool:
    return bool(getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False))


class CompiledCall:
    """The running call of what `torch.compile` returned, as seen from inside one of its graphs."""

    _PLUMBING = ("torch._dynamo", "torch.nn.modules.module", "remotetensor", "torch.utils")

    def __init__(self) -> None:
        self.depth = 0
        """How many frames of the compiled code are running. A graph break adds one."""
        self._locals: dict[str, Any] = {}
        frame: types.FrameType | None = sys._getframe(1)
        while frame:
            home = frame.f_globals.get("__name__") or ""
            if frame.f_code.co_name == "compile_wrapper" and home == "torch._dynamo.eval_frame":
                self._locals = frame.f_locals
                break
            self.depth += not home.startswith(self._PLUMBING)
            frame = frame.f_back

    @property
    def owner(self) -> Any:
        """An object that stands for that result of `torch.compile`, and lives as long. Or None."""
        return self._locals.get("self")

    @property
    def arguments(self) -> list[Any]:
        return [self._locals.get("args"), self._locals.get("kwargs")]


@needed_for(COMPILE)
def drop_guards_on_parts(placeholders: Sequence[Any], wrappers: Sequence[int]) -> None:
    """Keeps Dynamo from flattening these inputs of the graph being compiled in every call."""
    from torch._dynamo.source import AttrSource, SubclassAttrListSource

    context = torch._guards.TracingContext.try_get()
    if context is None or not wrappers:
        return
    sources = [node._dynamo_source for node in placeholders]
    parts: set[Any] = {AttrSource(sources[index], "packed") for index in wrappers} - set(sources)
    parts |= {SubclassAttrListSource(sources[index]) for index in wrappers}
    guards = context.guards_context.dynamo_guards
    flattened = {(sources[index], "TENSOR_SUBCLASS_METADATA_MATCH") for index in wrappers}
    guards.inner = type(guards.inner)(
        guard
        for guard in guards.inner
        if guard.originating_source not in parts
        and (guard.originating_source, guard.create_fn_name()) not in flattened
    )


@needed_for(GRAPHS)
def new_fake_mode() -> tuple[Any, Any]:
    """With the environment that knows its symbolic sizes."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    _forget_earlier_environments(ShapeEnv)
    environment: Any = ShapeEnv()
    # It is only for logs, and imports most of Inductor. Torch 2.11 needs some frame all the same.
    environment._get_user_frame = inspect.currentframe
    mode = FakeTensorMode(shape_env=environment, static_shapes=True)
    mode.cache_enabled = False  # Filling it takes longer than the calls, which seldom repeat.
    return mode, environment


def _forget_earlier_environments(kind: type) -> None:
    """Torch memoizes their methods on the class, some without a limit, and so keeps them all."""
    for method in vars(kind).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()
    shared: Any = getattr(sys.modules[kind.__module__], "_maybe_evaluate_static_worker", None)
    if hasattr(shared, "cache_info") and shared.cache_info().currsize > _MOST_SHARED_ANSWERS:
        shared.cache_clear()


@contextlib.contextmanager
def running_on_fakes(mode: Any) -> Iterator[None]:
    """A call that fails only raises. Torch would also log its traceback."""
    thread, logger = threading.get_ident(), logging.getLogger(type(mode).__module__)

    def is_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_elsewhere)
    try:
        with mode, _dispatcher_for(mode):
            yield
    finally:
        logger.removeFilter(is_elsewhere)


@needed_for(GRAPHS)
def _dispatcher_for(mode: Any) -> Any:
    """Some operators take symbolic sizes only in the forms that they have in Python."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher() if mode.shape_env.var_to_range else contextlib.nullcontext()


@needed_for(GRAPHS)
def errors_without_values() -> tuple[type[Exception], ...]:
    """What a call on fake tensors raises if it cannot do without their values."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return (
        GuardOnDataDependentSymNode,
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedOperatorException,
    )


class _OnOneThread:
    """Torch's flag is one for the whole process."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return self._thread == threading.get_ident()

    def __or__(self, other: object) -> object:
        return bool(self) or other

    __ror__ = __or__


FLAG_CODE = (_OnOneThread.__bool__.__code__, _OnOneThread.__or__.__code__)
_flag_lock = threading.RLock()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true on this thread."""
    with _flag_lock:
        before = _set_compiling(_OnOneThread())
        try:
            yield
        finally:
            _set_compiling(before)


@needed_for(GRAPHS)
def is_compiling_flag(table: object, name: str) -> bool:
    return table is vars(torch.compiler) and name == "_is_compiling_flag"


@needed_for(GRAPHS)
def _set_compiling(value: Any) -> Any:
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, value
    return before


@needed_for(COMPILE)
def is_being_compiled() -> bool:
    """In torch 2.11, `is_compiling` is false in the code that Dynamo itself runs."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


_stance_lock = threading.RLock()
_users_stances: dict[object, Any] = {}
"""For each holder of the eager stance, the one that was in force before any of them."""


@needed_for(COMPILE)
def turn_compiled_code_off(on_end: Callable[[Callable[[], None]], object]) -> None:
    """Has what `torch.compile` returned run eagerly, until the function given to `on_end` runs.

    The stance is the whole process's. `set_stance` would leave it on for good after a Ctrl-C at
    its edge, or after two threads' blocks had overlapped.
    """
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:  # Nothing has been compiled.
        return
    holder = object()

    def release() -> None:
        with _stance_lock:
            if _users_stances.keys() == {holder}:
                frames._stance = _users_stances[holder]
            _users_stances.pop(holder, None)

    on_end(release)
    with _stance_lock:
        _users_stances[holder] = next(iter(_users_stances.values()), frames._stance)
        frames._stance = frames.DynamoStance("force_eager")


def is_being_exported() -> bool:
    """torch.export takes weights apart before it sets its flag, and again to decompose."""
    callers = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_stack(None))
    return torch.compiler.is_exporting() or torch.export.__name__ in callers


@needed_for(COMPILE)
def admit_to_compiled_graphs(subclass: type) -> None:
    """Lets AOTAutograd's graphs take a subclass that has no `__torch_dispatch__`.

    A graph's first run is checked under a dispatch mode that raises for every type not in a list.
    """
    from torch._functorch._aot_autograd import runtime_wrappers

    _skip_frames(hide_from_dynamo)  # Raises if our frames could not be hidden.
    names = vars(runtime_wrappers)
    if "HANDLED_TYPES" in names and subclass not in names["HANDLED_TYPES"]:
        names["HANDLED_TYPES"] += (subclass,)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from compiling a function's frames, and those that it calls.

    Unlike torch.compiler.disable it does not import Dynamo, and still lets it inline the function.
    """
    with contextlib.suppress(MissingInTorch):  # `admit_to_compiled_graphs` raises it in its turn.
        _skip_frames(function)


@needed_for(COMPILE)
def _skip_frames(function: Callable[..., Any]) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For Python code that the native module calls, perhaps in the middle of a graph break."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(*args, **kwargs)

    hide_from_dynamo(call)
    return call

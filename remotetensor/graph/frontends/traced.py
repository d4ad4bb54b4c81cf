"""`rt.trace`: a module or a function, replaced by its graphs."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from remotetensor._torch.compiler import compiling
from remotetensor._torch.tensors import tree_map_only
from remotetensor.backend import DeviceName, get_device
from remotetensor.graph.frontends.freezer import Freezer
from remotetensor.graph.frontends.trace_cache import EAGER, Pace, TraceCache
from remotetensor.graph.frontends.traced_graph import Call
from remotetensor.graph.frontends.tracer import thread
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.runtime import interpreter
from remotetensor.graph.runtime.runner import Runner
from remotetensor.graph.state.observer import transparent_code
from remotetensor.graph.state.variables import Transparent

_PATIENCE = 8


class Traced(Transparent):
    """Called like the function that it was traced from. Printing it shows its latest graph."""

    def __init__(
        self, function: Callable[..., Any], device: DeviceName | None, freeze: bool
    ) -> None:
        self.wrapped, self._freezer = function, Freezer(freeze)
        self._device = None if device is None else get_device(device)
        self._cache = TraceCache(function, self._freezer, _PATIENCE, Pace(), self._device)
        self._lock = threading.RLock()

    @property
    def traces(self) -> int:
        """How many graphs it has made."""
        return self._cache.traces

    def __str__(self) -> str:
        return str(self._cache.runners.latest or "graph that has not been traced yet")

    def __reduce__(self) -> Any:
        """A copy traces its own copy of the module, when it is first called."""
        return Traced, (self.wrapped, self._device and self._device.name, self._freezer.is_on)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or thread.is_tracing or interpreter.is_in_a_mode():
            return self.wrapped(*args, **kwargs)
        call = Call(args, kwargs)
        runner = self._cache.find(call)
        if runner is not None and not runner.source.changes_state:
            return self._run(runner, call)
        with self._lock:  # No other call may come between reading the state and changing it.
            return self._run(self.prepare(call), call)

    def prepare(self, call: Call) -> Runner | None:
        """The graph for a call. None if graphs keep missing."""
        cache = self._cache
        if (runner := cache.find(call)) or not (cache.may_trace() or self._differs_from_eager()):
            return runner
        try:
            cache.trace(call)
        except GraphError as error:
            try:
                with compiling():  # Libraries then avoid much that a graph cannot hold.
                    cache.trace(call)
            except GraphError:
                raise error from None
        return cache.find(call)

    def _differs_from_eager(self) -> bool:
        """By its device, or by frozen weights that the model has since changed."""
        return bool((self._device and not self._device.is_host) or self._freezer.changed())

    def _run(self, runner: Runner | None, call: Call) -> Any:
        result = self._cache.replay(runner, call) if runner else EAGER
        if result is not EAGER:
            return result
        args, kwargs = call.arguments
        if runner and not runner.source.changes_arguments:
            placed = dict(zip(map(id, call.inputs), runner.place(call.inputs), strict=True))
            args, kwargs = tree_map_only(
                torch.Tensor, lambda x: placed.get(id(x), x), call.arguments
            )
        return self.wrapped(*args, **kwargs)


transparent_code.add(Traced.__call__.__code__)


def trace(
    fn: Callable[..., Any],
    /,
    *examples: Any,
    device: DeviceName | None = None,
    freeze: bool = False,
    **keyword_examples: Any,
) -> Traced:
    """Compiles a module or a function for arguments like these. It changes none of them, nor `fn`.

    The device is by default that of the examples and weights. With `freeze` the weights are copied
    now, and may be folded and repacked; without it, each call reads them anew.

    Other shapes, ints, objects of the same structure and changes to Python state are followed, by
    tracing again if need be. A size that goes through `int`, `len`, `range` or a string gets a
    graph for each value, and the last 32 graphs are kept. A function that asks about gradients gets
    a trace for each answer. Before raising GraphError, it tries once more with
    `torch.compiler.is_compiling()` true, which makes libraries avoid much that a graph cannot hold.

    A frozen graph does not see writes to its weights, but freezes them all again if a parameter is
    replaced or changes its dtype or shape. Arguments, offloaded weights and buffers that a graph
    writes are never frozen. It gives gradients for its inputs only, and raises GraphError if those
    need a module's backward hook.
    """
    if not callable(fn):
        raise TypeError(f"trace takes a module or a function, not {type(fn).__name__}")
    traced = Traced(fn, device, freeze)
    traced.prepare(Call(examples, keyword_examples))
    return traced

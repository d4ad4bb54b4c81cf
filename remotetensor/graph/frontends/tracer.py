"""Traces one call: into a graph, the guards under which that holds, and its effects in Python."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import autocast_off, disable_torch_function
from remotetensor.backend import native
from remotetensor.core.tensor import RemoteTensor
from remotetensor.graph.frontends import trace_checks
from remotetensor.graph.frontends.history import Variation
from remotetensor.graph.frontends.proxy import Proxy
from remotetensor.graph.frontends.sizes import NUMBERS, on_range
from remotetensor.graph.frontends.trace_recorder import TraceRecorder
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.runtime import interpreter
from remotetensor.graph.state import integers
from remotetensor.graph.state.aspects import Change
from remotetensor.graph.state.observer import Stopped, located
from remotetensor.graph.state.replay import Replay
from remotetensor.graph.state.snapshot import Snapshot


class _Thread(threading.local):
    is_tracing = False
    passes_through = False
    """Whether modules leave capturing to one that they run inside."""


thread = _Thread()

# Two traces would take each other's changes to shared state for their own.
_one_at_a_time = threading.RLock()

GradientMode = tuple[bool, bool, list[bool]]
"""All that code can ask: if gradients are on, if inference mode is, and of each input."""


def gradient_mode_of(inputs: Sequence[Any], freeze: bool) -> GradientMode:
    enabled = torch.is_grad_enabled()
    # The function itself then serves the calls whose inputs need a gradient.
    is_moot = enabled and not freeze
    with disable_torch_function():
        flags = [x.requires_grad and not is_moot for x in inputs if type(x) is not int]
    return enabled, torch.is_inference_mode_enabled(), flags


@dataclasses.dataclass
class Trace:
    snapshot: Snapshot
    recorder: TraceRecorder
    mode: GradientMode
    changes: list[Change]
    """What the code left in the objects that it changed. They are as they were again."""
    outputs: list[Any]
    replay: Callable[[Sequence[Any], Sequence[Any]], Any]
    """Takes the outputs' values and the variables, makes those changes, and gives the result."""


def trace_call(
    function: Callable[..., Any],
    snapshot: Snapshot,
    varied: Variation,
    freeze: bool,
    copies_weights: bool = False,
) -> Trace:
    """With `copies_weights`, a tensor of the model's that is returned passes through the graph."""
    with _one_at_a_time:  # In a context of its own, because nothing can unset a variable.
        context = contextvars.copy_context()
        return context.run(_trace_call, function, snapshot, varied, freeze, copies_weights)


def _trace_call(
    function: Callable[..., Any],
    snapshot: Snapshot,
    varied: Variation,
    freeze: bool,
    copies_weights: bool,
) -> Trace:
    inputs = snapshot.inputs
    enabled, inference, flags = mode = gradient_mode_of(inputs, freeze)
    with torch.inference_mode(inference), interpreter.gradient_mode(enabled):
        recorder = TraceRecorder(snapshot, inputs)
        recorder.add_inputs(inputs, flags, varied.sizes)
        if not varied.may_unroll:
            on_range.set(recorder.refuse_to_unroll)
        symbols = [(place, recorder.integer(values)) for place, values in varied.integers]
        with integers.standing_in(snapshot, symbols) as args:
            changes = None
            try:
                with recorder.observer.outsiders.taking_turns():
                    run = functools.partial(_run, function, args, snapshot.arguments[1], recorder)
                    result = native.call_without_profiler(run)
                    changes = recorder.observer.changes()
                if torch.is_grad_enabled() != enabled or native.active_mode():
                    raise GraphError("it leaves a mode of torch's changed")
                outputs, replay = _replay_of(result, changes, snapshot, recorder, copies_weights)
                trace_checks.check(recorder, snapshot, changes)
            except (Exception, Stopped) as error:
                cause = recorder.observer.error or _with_line(recorder.error or error)
                raise cause from None
            finally:
                recorder.closed = True
                snapshot.undo(recorder.observer.changes() if changes is None else changes)
    return Trace(snapshot, recorder, mode, changes, outputs, replay)


def _with_line(error: BaseException) -> BaseException:
    if not isinstance(error, GraphError):
        return error
    return located(error, list(traceback.walk_tb(error.__traceback__))[::-1])


@contextlib.contextmanager
def _marking_thread() -> Iterator[None]:
    thread.is_tracing = True
    try:
        yield
    finally:
        thread.is_tracing = False


def _run(function: Callable[..., Any], args: Any, kwargs: Any, recorder: TraceRecorder) -> Any:
    observer = recorder.observer
    with (
        observer.on_end,
        autocast_off(),
        _marking_thread(),
        observer.ignoring_collections(),
        recorder,
    ):
        result = recorder.gradients.observe(function, args, kwargs)
    if error := recorder.observer.error or recorder.error or recorder.caught:
        raise error
    return result


def _replay_of(
    result: Any, changes: Any, snapshot: Snapshot, recorder: TraceRecorder, copies_weights: bool
) -> tuple[list[Any], Any]:
    in_result = False

    def is_output(value: Any) -> bool:
        if type(value) in NUMBERS or not isinstance(value, Tensor):
            return type(value) in NUMBERS
        return (in_result and copies_weights) or value not in snapshot

    def attributes_of(value: Any) -> dict[str, Any]:
        own = vars(value) if type(value) is Proxy else {}
        return {name: x for name, x in own.items() if name not in Proxy.__annotations__}

    replay = Replay(is_output, list(snapshot.variables), snapshot, attributes_of)
    for fact, values in changes:
        replay.add_change(fact, recorder.symbols.shared(values))
    in_result, in_state = True, set(map(id, replay.outputs))
    values, run = replay.finish(result)
    outputs: list[Any] = []
    for value in values:
        if type(value) in NUMBERS:
            outputs.append(recorder.symbols.node_for(value))
        elif type(value) is not Proxy and value not in snapshot and vars(value):
            raise GraphError("it gives an attribute to a tensor that outlives the call")
        elif id(value) in in_state and type(value) not in (Proxy, Tensor, RemoteTensor):
            raise GraphError(f"it makes a {type(value).__name__}, which outlives the call")
        else:
            outputs.append(recorder.proxy_for(value).node)
    # Nothing reads these, but the code may go another way if they raise.
    return outputs + [node for node in recorder.may_be_caught if not node.users], run

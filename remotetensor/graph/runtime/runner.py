"""Compiles what a frontend has captured, and runs it: in the executor, or call by call."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor.backend import device_of, is_capturing
from remotetensor.core import storage
from remotetensor.core.tensor import ORDINARY_TYPES, RemoteTensor, as_remote
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, GraphError
from remotetensor.graph.passes import freezing
from remotetensor.graph.passes.host_moves import why_not_on_one_device
from remotetensor.graph.runtime import guards, interpreter
from remotetensor.graph.runtime.lowering import Executable
from remotetensor.graph.runtime.replayer import Replayer
from remotetensor.weights import WrappedWeight


@dataclasses.dataclass
class Capture:
    """All that a frontend says of a graph. Compiling leaves it as it is."""

    dag: Dag
    outputs: Sequence[Any]
    frozen: freezing.FrozenConstants
    """It also gives the device."""
    freeze: bool
    rebuild: Callable[[Sequence[Any]], Any] = tuple
    """Puts the outputs' values in the structure that the caller gets."""
    serves: guards.InputGuard | None = None
    state_guards: list[guards.StateGuard] = dataclasses.field(default_factory=list)
    fallback: Callable[["Runner", Sequence[Any]], Any] | None = None
    """The code that was captured, if that should run in place of the interpreter."""
    temporaries: Callable[[list[Tensor]], Iterable[Tensor]] = lambda _: []
    """Of the constants that are returned, it picks those that each call must copy."""
    weights: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    """The inputs that are weights, by position."""
    live_inputs: Sequence[int] = ()
    """Those of them that are never frozen."""
    result_type: type = RemoteTensor
    may_need_gradients: bool = True
    is_interpreted: bool = True
    """False if `fallback` serves every call that the executor does not."""
    guards_layouts: bool = True
    """False if the frontend's own guards cover those of the constants."""
    may_append: bool = False
    """Whether the frontend's guards take a GrowingTensor for the tensor that it stands for."""
    is_recorded_on_host: bool = False
    """Whether its tensors are to be on the graph's device, though the recorded ones were not."""
    source: Any = None
    """What the frontend keeps with the graph."""


class Runner:
    """One graph, for one device."""

    def __init__(self, capture: Capture) -> None:
        recorded, self.device = capture.dag, capture.frozen.device
        if is_capturing():  # Its constants would not be computed.
            raise GraphError("a graph cannot be made while a device's stream is being captured")
        relocates = self.device.is_discrete and capture.is_recorded_on_host
        # Torch has otherwise put each value where the code wants it.
        self._may_move = relocates or not self.device.is_discrete
        self._rebuild, self._result_type = capture.rebuild, capture.result_type
        self._fallback = capture.fallback or Runner.interpret
        self._may_need_gradients, self.source = capture.may_need_gradients, capture.source
        self._lacks_gradients, self.last_used = recorded.lacks_gradients, 0
        same_calls = guards.same_implementations({node.recorded for node in recorded.nodes})

        dag = recorded.copy(capture.outputs)
        self.interpreted = Dag()
        may_differ = any(node.for_gradients for node in recorded.nodes)
        if capture.may_need_gradients and (capture.is_interpreted or may_differ):
            self.interpreted = recorded.copy(capture.outputs, for_gradients=True)
        calls = (self.interpreted.nodes or dag.nodes) if capture.may_need_gradients else ()
        self.enables_gradients = any(node.gradients for node in calls)
        is_placed = self.device.is_host or not self._may_move
        why_spread = None if is_placed else why_not_on_one_device(dag)
        self._has_one_device = self._may_move and why_spread is None
        why_not_here = self.device.supports_graphs().reason
        self.fallback_reason = why_not_here or recorded.fallback_reason or why_spread

        for index, weight in () if self.fallback_reason else capture.weights.items():
            dag.inputs[index].value = weight
        self.live_constants = guards.SameLayouts(self._take_weights(capture, dag))
        self._executable = None
        if not self.fallback_reason:
            self._executable = Executable.of(dag, capture.frozen, capture.may_append, relocates)
        layouts = [self.live_constants] if capture.guards_layouts else []
        self.serves = capture.serves
        self._guards: list[guards.StateGuard] = [same_calls, *capture.state_guards, *layouts]
        if capture.freeze:
            self._guards.append(capture.frozen.stays_frozen())

    def _take_weights(self, capture: Capture, dag: Dag) -> list[Tensor]:
        """Freezes or copies those that must be, in both graphs. Gives the constants left live."""
        aliases = Aliases(dag)
        self.written_inputs = [i for i, x in enumerate(dag.inputs) if x in aliases.written]
        self.addressed_inputs = [i for i, x in enumerate(dag.inputs) if x in aliases.addressed]
        self._written, self._addressed, returned = (
            {id(node.value) for node in dag.sources if node in some}
            for some in (aliases.written, aliases.addressed, aliases.returned - aliases.written)
        )
        nodes = (*dag.constants, *self.interpreted.constants)
        constants: dict[int, Any] = {id(node.value): node.value for node in nodes}
        plain = [x for x in constants.values() if not isinstance(x, WrappedWeight)]
        temporaries = set(map(id, capture.temporaries([x for x in plain if id(x) in returned])))
        capture.frozen.keep_live(
            [x.value for x in dag.sources if x.value is not None and id(x.value) in self._written]
        )
        live = {
            key for key, x in constants.items() if not capture.freeze or capture.frozen.is_live(x)
        }
        given = {dag.inputs[index] for index in capture.live_inputs}
        for each in (dag, self.interpreted):
            for node in each.sources:
                key, whole = id(node.value), id(node.value) in self._addressed
                if node.value is None or not node.users or key in self._written or node in given:
                    continue
                if capture.freeze and not capture.frozen.is_live(node.value):
                    values = capture.frozen.of(node.value, whole, self._has_one_device)
                    node = freezing.freeze(each, node, values)
                if key in (returned if node.is_constant else temporaries):
                    freezing.copy_in_each_call(each, node, whole)
        return [x for key, x in constants.items() if key in live]

    def __str__(self) -> str:
        return str(self._executable or f"graph that runs call by call: {self.fallback_reason}")

    @property
    def replayer(self) -> Replayer | None:
        """If its device can capture it."""
        return self._executable.replayer if self._executable else None

    def is_stale(self) -> bool:
        for holds in self._guards:  # noqa: SIM110
            if not holds():
                return True
        return False

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if self._executable is None or (self._may_need_gradients and self._needs_gradients(inputs)):
            return self._fallback(self, inputs)
        return self._rebuild(self._executable(inputs, self._result_type))

    def interpret(self, inputs: Sequence[Tensor]) -> Any:
        if self._lacks_gradients and self._needs_gradients(inputs):
            raise GraphError(
                "a gradient is needed through a custom autograd.Function that could not be "
                "recorded. That happens under a profiler, and from torch 2.14 on in rt.Graph or "
                "through an `apply` that was stored earlier: use rt.trace without `freeze`"
            )
        results = interpreter.interpret(self.interpreted, self.place(inputs), self._settled)
        return self._rebuild(results)

    def place(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs as RemoteTensors, on the graph's device unless it needs their very memory."""
        staying = {*self.written_inputs, *self.addressed_inputs}
        return [self._placed(x, self._may_move and i not in staying) for i, x in enumerate(inputs)]

    def _needs_gradients(self, inputs: Sequence[Any]) -> bool:
        is_on = self.enables_gradients or torch.is_grad_enabled()
        sources = (*inputs, *self.live_constants.tensors) if is_on else ()
        return any(type(x) is not int and x.requires_grad for x in sources)

    def _settled(self, value: Any) -> Any:
        """What the interpreter takes for a constant, or for a value that it has made of nothing."""
        move = self._has_one_device and id(value) not in self._addressed
        return value if id(value) in self._written else self._placed(value, move)

    def _placed(self, value: Any, move: bool) -> Any:
        is_usual = type(value) in ORDINARY_TYPES
        if not is_usual or interpreter.is_in_a_mode() or not storage.has_ordinary_memory(value):
            return value
        with interpreter.gradient_mode(self.enables_gradients or None):
            if move and device_of(value) != self.device:
                return RemoteTensor.from_torch(value, self.device)
            return as_remote(value)

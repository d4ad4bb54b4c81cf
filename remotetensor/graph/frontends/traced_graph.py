"""A trace's graph with its guards: it tells whether it serves a call, and then stands in for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor.backend import native
from remotetensor.core import storage
from remotetensor.graph.frontends.freezer import Freezer
from remotetensor.graph.frontends.sizes import Size
from remotetensor.graph.frontends.tracer import Trace, gradient_mode_of
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.state import aspects, flags
from remotetensor.graph.state.guards import StateGuards
from remotetensor.weights import WrappedWeight

_UNUSUAL_LAYOUT = aspects.called(
    lambda x: (repr((x.shape, x.dtype, x.device, storage.has_ordinary_memory(x) and x.stride())),)
)


class Call:
    """Its arguments, and what the guards of the graph that serves it have found in them."""

    __slots__ = ("arguments", "inputs", "variables")

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.arguments = (args, kwargs)
        self.inputs: list[Any]
        """Its tensors, and then its ints that are symbolic."""
        self.variables: list[Any]


class TracedGraph:
    def __init__(
        self, trace: Trace, freezer: Freezer, frozen: FrozenConstants, is_recorded_on_host: bool
    ) -> None:
        freeze = freezer.is_on
        snapshot, recorder = trace.snapshot, trace.recorder
        dag, inputs = recorder.dag, snapshot.inputs
        self.calls = 0
        self.replay = trace.replay
        self.weights: list[Any] = [node.value for node in dag.constants if node.value in snapshot]
        written = Aliases(dag).written.intersection(dag.sources)
        self.writes_tensors = bool(written)
        self.changes_arguments = any(id(x.subject) in snapshot.variables for x, _ in trace.changes)
        self.changes_state = any(id(x.subject) not in snapshot.variables for x, _ in trace.changes)
        has_effects = self.writes_tensors or bool(trace.changes)
        self.is_repeatable = not has_effects and all(
            x.effect is not Effect.ORDERED for x in dag.nodes
        )
        """Whether running the call twice does no more than running it once."""

        snapshot.note(torch.get_default_dtype, aspects.ANSWER)
        frozen.keep_live([node.value for node in written if node.value is not None])
        in_arguments = (x.values for x in snapshot.facts if id(x.subject) in snapshot.variables)
        given = [x for values in in_arguments for x in values if issubclass(type(x), WrappedWeight)]
        frozen.keep_live(given)
        stamped, same_weights = freezer.stamp(self.weights)
        snapshot.facts += stamped
        laid_out = {id(x.subject) for x in stamped if x.aspect.reading is native.Reading.LAYOUT}
        for tensor in (*inputs, *self.weights):
            if isinstance(tensor, WrappedWeight):
                continue  # Its layout changes only with its attributes.
            if not aspects.LAYOUT.read(tensor)[0]:
                snapshot.note(tensor, _UNUSUAL_LAYOUT)
            elif id(tensor) not in snapshot.variables and id(tensor) not in laid_out:
                snapshot.note(tensor, aspects.LAYOUT)
        flags.overlook_unnamed(snapshot, trace.changes)
        self.state = StateGuards(snapshot, with_gradients=freeze and not freezer.follows_writes)
        self._positions = [
            i for i, x in enumerate(snapshot.variables.values()) if isinstance(x, Tensor | Size)
        ]
        self._kinds, numbers = native.input_layouts(inputs)
        self._fits = recorder.symbols.finish(numbers)
        self._on_inputs: list[Callable[[Sequence[Tensor]], bool]] = [*same_weights]
        if recorder.gradients.was_read:  # Otherwise the graph serves every gradient mode.
            mode = trace.mode
            self._on_inputs.append(lambda given: gradient_mode_of(given, freeze) == mode)
        if same_values := recorder.values.compile(frozen, freeze, is_recorded_on_host):
            self._on_inputs.append(same_values)

    def needs_gradients(self, inputs: Sequence[Tensor]) -> bool:
        return any(type(x) is not int and x.requires_grad for x in (*inputs, *self.weights))

    def serves(self, call: Call) -> bool:
        variables = self.state.bind(call.arguments)
        if variables is None:
            return False
        inputs = [variables[position] for position in self._positions]
        kinds, numbers = native.input_layouts(inputs)
        if kinds != self._kinds or not self._fits(numbers) or not self.state.hold():
            return False
        for holds in self._on_inputs:
            if not holds(inputs):
                return False
        call.variables, call.inputs = variables, inputs
        return True

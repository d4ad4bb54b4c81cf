"""Turns a graph into the native executor's plan, and runs that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from remotetensor import profiler
from remotetensor._torch.modes import autocast_off, disable_torch_function
from remotetensor._torch.tensors import increment_versions
from remotetensor.backend import Device, device_of, native, wait_for_queues
from remotetensor.core.tensor import ORDINARY_TYPES, RemoteTensor
from remotetensor.graph.ir import operations, printing
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo, substitute
from remotetensor.graph.passes import discrete, pipeline
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.runtime.counters import Counters
from remotetensor.graph.runtime.replayer import Replayer
from remotetensor.graph.runtime.torch_steps import TorchSteps

_NO_SLOT = _WHOLE = -1


class Step(NamedTuple):
    """As in csrc/graph/plan.h."""

    reads: list[int]
    overload: int | None = None
    literals: tuple[Any, ...] = ()
    bindings: Sequence[tuple[int, int, int]] = ()
    destination: int = _NO_SLOT
    in_place: bool = False
    donated: int = _NO_SLOT
    channels_last: bool = False


def _step(
    node: Node, slots: dict[Node, int], known: dict[Any, tuple[Any, ...]], may_be_native: bool
) -> Step:
    """Steps with equal literals share the tuple in `known`, and so the native copy of it."""
    reads = [slots[operand] for operand in node.operands]
    binding = node.binding
    if not (node.op and may_be_native):
        return Step(reads)
    literals, bindings = [], []
    for parameter, value in enumerate(binding.arguments.values()):
        if isinstance(value, Node):
            bindings.append((parameter, _WHOLE, slots[value]))
            value = None
        elif isinstance(value, list | tuple):
            bound = [(item, x) for item, x in enumerate(value) if isinstance(x, Node)]
            bindings += [(parameter, item, slots[x]) for item, x in bound]
            has_tensors = any(isinstance(x.info, TensorInfo) for _, x in bound)
            value = None if has_tensors else substitute(value, lambda _: 0)
        literals.append(value)
    donated: Any = node["residual"] if node.op in ("packed_linear", "packed_conv2d") else None
    return Step(
        reads,
        binding.overload,
        known.setdefault((binding.overload, repr(literals)), tuple(literals)),
        bindings,
        slots.get(binding.destination, _NO_SLOT),
        binding.in_place,
        slots.get(donated, _NO_SLOT),
        channels_last=node.op == "packed_conv2d",
    )


class Executable:
    """A graph that is ready to run on its device, where no gradient is needed."""

    def __init__(self, dag: Dag, device: Device, relocates: bool = False) -> None:
        """With `relocates`, it was recorded on the host, for a discrete device."""
        self._dag, self._device = dag, device
        unwrapped = [node for node in dag.constants if node.wrapper and node.users]
        used = [node.wrapper or node for node in dag.constants if node.users]
        given = list(dict.fromkeys([*dag.inputs, *used]))
        self._constants: list[Any] = [node.value for node in given[len(dag.inputs) :]]
        sources = [*given, *unwrapped]
        slots = {node: slot for slot, node in enumerate((*sources, *dag.nodes))}
        # A wrapper may be given other parts at any time, so they are looked up in each call.
        self._wrappers = [slots[node.wrapper] for node in unwrapped if node.wrapper]
        self._parts = [node.part for node in unwrapped]

        aliases = Aliases(dag)
        # torch notes its own writes, except in a replay.
        pool = device.graph_pool
        writers = (node for node in dag.nodes if node.op or (pool and node.call.is_known))
        targets = [x for node in writers for x in node.written]
        written = {alias for target in targets for alias in aliases.group(target)}
        self._written = [slots[node] for node in sources if node in written]
        self._returned = [slots[node] for node in sources if node in aliases.returned]
        self._outputs_are_flat = list(dag.output.call.args) == dag.output.operands
        known: dict[Any, tuple[Any, ...]] = {}
        # Torch lets go of the GIL while it waits for a value, and the executor would not.
        waiting = [node for node in dag.nodes if device.is_discrete and node.op == "item"]
        steps = tuple(_step(node, slots, known, node not in waiting) for node in dag.nodes)
        outputs = [slots[node] for node in dag.output.operands]
        growing = [slots[node["input"]] for node in dag.nodes if node.op == "append"]
        self._plan = native.Plan(device.name, len(sources), steps, outputs, growing)
        self._torch_steps = TorchSteps(dag, device)
        self._calls_directly = device.is_discrete and not relocates

        read, staying = [x for x in sources if x.users], written | aliases.addressed
        self._movable = [slots[x] for x in read if relocates and x not in staying]
        self.replayer = self._counters = None
        if pool:
            if (counters := Counters(dag)).inputs:
                self._counters, read = counters, [x for x in read if x not in counters.inputs]
            # Weights are read in place, also those that Dynamo passes as inputs.
            copied = {x for x in dag.inputs if x.value is None} - staying
            roles = [[slots[x] for x in read if (x in copied) is y] for y in (True, False)]
            self.replayer = Replayer(dag, device, pool, roles[0], roles[1], self._written)

    @staticmethod
    def of(dag: Dag, frozen: FrozenConstants, may_append: bool, relocates: bool) -> "Executable":
        """Rewrites the graph by every pass, and lowers it."""
        device = frozen.device

        def evaluate(part: Dag) -> Any:
            return Executable(part, device, relocates)([])

        with profiler.unobserved(), autocast_off(), torch.inference_mode(False), torch.no_grad():
            pipeline.optimize(dag, frozen, evaluate, may_append, relocates)
        if device.is_discrete:
            device.wait_for_queue()  # Any stream may read the constants from now on.
        executable = Executable(dag, device, relocates)
        for node in dag.inputs:
            node.value = None  # The graph must not keep a model alive.
        return executable

    def __str__(self) -> str:
        declined = dict.fromkeys(self._torch_steps.declined, "the kernel declined these arguments")
        for node in self._dag.nodes:
            if node.op and (reason := discrete.takes(self._device, node.op, node.operands).reason):
                declined[node] = reason
        listing = printing.listing(self._dag, self._device.name, declined)
        return f"{listing}\n{self.replayer}" if self.replayer else listing

    def __call__(self, inputs: Sequence[Any], result_type: type = RemoteTensor) -> Any:
        """Results that are not the inputs themselves are of `result_type`."""
        sources = (*inputs, *self._constants)
        if self._wrappers:
            sources += tuple(map(getattr, map(sources.__getitem__, self._wrappers), self._parts))
        if self._written:
            _announce_writes([sources[slot] for slot in self._written])
        if self._movable:
            sources = self._uploaded(sources)
        results = self.replayer(self._run, sources) if self.replayer else self._run(sources)
        if self._counters:
            self._counters.correct(results, inputs)

        passed_through = {id(sources[slot]) for slot in self._returned}
        other_type = torch.Tensor if result_type is RemoteTensor else RemoteTensor
        for index, result in enumerate(results):
            if type(result) is other_type and id(result) not in passed_through:
                results[index] = _retyped(result, result_type, self._dag.output.operands[index])
        if self._outputs_are_flat:
            return results
        by_node = dict(zip(self._dag.output.operands, results, strict=True))
        return self._dag.output.run(by_node.__getitem__)

    def _run(self, sources: tuple[Any, ...]) -> list[Any]:
        steps = self._torch_steps
        if not profiler.is_open():
            is_direct = self._calls_directly and not profiler.is_listening()
            return self._plan.run(sources, steps.call_directly if is_direct else steps.call, None)
        wait_for_queues()
        results = self._plan.run(sources, steps.call_from_origin, self._report)
        profiler.charge("graph")
        return results

    def _uploaded(self, sources: tuple[Any, ...]) -> tuple[Any, ...]:
        placed = list(sources)
        with disable_torch_function():
            for slot in self._movable:
                x = sources[slot]
                if type(x) in ORDINARY_TYPES and x.is_cpu and device_of(x) is not self._device:
                    placed[slot] = RemoteTensor.from_torch(x, self._device)
        return tuple(placed)

    def _report(self, times: list[tuple[int, int, int]]) -> None:
        """Takes the index, start and end of some steps. A simulated device's come one at a time."""
        steps = [(self._dag.nodes[index], start, end) for index, start, end in times]
        profiler.record_steps(
            [
                (node.binding.reported, node.origin, start, end)
                for node, start, end in steps
                if node.op not in operations.BOOKKEEPING
            ]
        )
        last = steps[-1][0]
        with profiler.coming_from(last.origin):
            profiler.charge(last.binding.reported)


def _announce_writes(tensors: list[torch.Tensor]) -> None:
    with disable_torch_function():
        if not torch.is_inference_mode_enabled() and any(t.is_inference() for t in tensors):
            raise RuntimeError(
                "the graph updates an inference tensor in place, outside inference mode: clone it"
            )
        increment_versions(tensors)


def _retyped(result: torch.Tensor, result_type: type, node: Node) -> torch.Tensor:
    if node.op and node.tensor.ordinary:
        result.__class__ = result_type
    elif node.tensor.ordinary:  # A function of the user's may have kept its result.
        with disable_torch_function():
            return result.as_subclass(result_type)
    return result

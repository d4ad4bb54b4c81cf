"""Turns a graph into the native executor's plan, and runs that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from remotetensor import profiler
from remotetensor._torch.modes import autocast_off, disable_torch_function, enable_torch_function
from remotetensor._torch.tensors import increment_versions
from remotetensor.backend import Device, device_of, host, native
from remotetensor.core.tensor import RemoteTensor
from remotetensor.graph.ir import operations, printing
from remotetensor.graph.ir.aliases import Aliases, viewed_by
from remotetensor.graph.ir.binding import UNMATCHED
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo, substitute
from remotetensor.graph.passes import pipeline
from remotetensor.graph.passes.freezing import FrozenConstants

_NO_SLOT = _WHOLE = -1
_NESTED = (Node, list, tuple, dict, slice)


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


def _step(node: Node, slots: dict[Node, int], known: dict[Any, tuple[Any, ...]]) -> Step:
    """Steps with equal literals share the tuple in `known`, and so the native copy of it."""
    reads = [slots[operand] for operand in node.operands]
    binding = node.binding
    if not node.op:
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


def _caller(node: Node) -> Callable[[list[Any]], Any]:
    """Makes a node's call on its operands' values, without a search where they come first."""
    function, args, kwargs = node.call.function, node.call.args, node.call.kwargs
    count = len(node.operands)
    leads = list(map(id, args[:count])) == list(map(id, node.operands))
    rest = args[count:]
    if leads and not any(isinstance(x, _NESTED) for x in (*rest, *kwargs.values())):
        return lambda values: function(*values, *rest, **kwargs)
    return lambda values: node.run(dict(zip(node.operands, values, strict=True)).__getitem__)


class Executable:
    """A graph that is ready to run on its device, where no gradient is needed."""

    def __init__(self, dag: Dag, device: Device) -> None:
        self._dag, self._device = dag, device
        opened = [node for node in dag.constants if node.wrapper and node.users]
        used = [node.wrapper or node for node in dag.constants if node.users]
        given = list(dict.fromkeys([*dag.inputs, *used]))
        self._constants: list[Any] = [node.value for node in given[len(dag.inputs) :]]
        sources = [*given, *opened]
        slots = {node: slot for slot, node in enumerate((*sources, *dag.nodes))}
        # A wrapper may be given other parts at any time, so they are looked up in each call.
        self._wrappers = [(slots[node.wrapper], node.part) for node in opened if node.wrapper]

        aliases = Aliases(dag)
        # torch notes its own writes.
        targets = [x for node in dag.nodes if node.op for x in node.written]
        written = {alias for target in targets for alias in aliases.group(target)}
        self._written = [slots[node] for node in sources if node in written]
        self._returned = [slots[node] for node in sources if node in aliases.returned]
        self._outputs_are_flat = list(dag.output.call.args) == dag.output.operands
        known: dict[Any, tuple[Any, ...]] = {}
        steps = tuple(_step(node, slots, known) for node in dag.nodes)
        outputs = [slots[node] for node in dag.output.operands]
        growing = [slots[node["input"]] for node in dag.nodes if node.op == "append"]
        self._plan = native.Plan(device.name, len(sources), steps, outputs, growing)
        self._declined: set[Node] = set()
        self._calls: dict[int, Callable[[list[Any]], Any]] = {}

    @staticmethod
    def of(dag: Dag, frozen: FrozenConstants, may_append: bool) -> "Executable":
        """Rewrites the graph by every pass, and lowers it."""
        with profiler.unobserved(), autocast_off(), torch.inference_mode(False), torch.no_grad():
            pipeline.optimize(
                dag, frozen, lambda part: Executable(part, frozen.device)([]), may_append
            )
        for node in dag.inputs:
            node.value = None  # The graph must not keep a model alive.
        return Executable(dag, frozen.device)

    def __str__(self) -> str:
        return printing.listing(self._dag, self._device.name, self._declined)

    def __call__(self, inputs: Sequence[Any], result_type: type = RemoteTensor) -> Any:
        """Results that are not the inputs themselves are of `result_type`."""
        sources = (*inputs, *self._constants)
        if self._wrappers:
            sources += tuple([getattr(sources[slot], part) for slot, part in self._wrappers])
        if self._written:
            _announce_writes([sources[slot] for slot in self._written])
        if profiler.is_open():
            results = self._plan.run(sources, self._call_torch_from_origin, self._report)
            profiler.charge("graph")
        else:
            results = self._plan.run(sources, self._call_torch, None)

        passed_through = {id(sources[slot]) for slot in self._returned}
        other_type = torch.Tensor if result_type is RemoteTensor else RemoteTensor
        for index, result in enumerate(results):
            if type(result) is other_type and id(result) not in passed_through:
                results[index] = _retyped(result, result_type, self._dag.output.operands[index])
        if self._outputs_are_flat:
            return results
        by_node = dict(zip(self._dag.output.operands, results, strict=True))
        return self._dag.output.run(by_node.__getitem__)

    def _call_torch_from_origin(self, index: int, values: list[Any]) -> Any:
        with profiler.coming_from(self._dag.nodes[index].origin):
            return self._call_torch(index, values)

    def _call_torch(self, index: int, values: list[Any]) -> Any:
        """Makes a step's call as eager code would: it is placed, reported or refused likewise."""
        node = self._dag.nodes[index]
        if node.op and node.op not in operations.BOOKKEEPING:
            self._declined.add(node)
        call = self._calls.get(index) or self._calls.setdefault(index, _caller(node))
        if not (self._device.is_host and RemoteTensor in map(type, values)):
            by_node = dict(zip(node.operands, values, strict=True))
            if not self._make_reportable(node, by_node) and profiler.is_listening():
                call = profiler.falling_back(node.call.name, "no native kernel")(call)
            values = list(by_node.values())
        with enable_torch_function():
            result = call(values)
        is_placed = self._device.is_host or node.is_on_host
        if is_placed or not isinstance(node.info, TensorInfo) or viewed_by(node):
            return result
        stays = not node.info.ordinary or device_of(result) == self._device
        return result if stays else RemoteTensor.from_torch(result, self._device)

    def _make_reportable(self, node: Node, values: dict[Node, Any]) -> bool:
        """A call that has no operand on the graph's device would go unnoticed. False if it must."""
        tensors = [operand for operand, x in values.items() if isinstance(x, torch.Tensor)]
        remote = [x for x in values.values() if isinstance(x, RemoteTensor)]
        if not tensors or any(self._device in (host(), device_of(x)) for x in remote):
            return True
        is_usual = node.binding is not UNMATCHED or node.call.is_known
        if self._device.is_host and is_usual and tensors[0].tensor.ordinary:
            with disable_torch_function():
                values[tensors[0]] = values[tensors[0]].as_subclass(RemoteTensor)
            return True
        return False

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

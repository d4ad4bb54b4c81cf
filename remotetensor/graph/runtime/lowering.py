"""Turns a graph into the native executor's plan, and runs that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from remotetensor import profiler
from remotetensor._torch import disable_torch_function, enable_torch_function, increment_versions
from remotetensor.backend import (
    Device,
    device_of,
    host,
    native,
)
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import name_of
from remotetensor.graph.ir import effects, operations, printing
from remotetensor.graph.ir.aliases import Aliases, viewed_by
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.info import TensorInfo
from remotetensor.graph.ir.values import substitute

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


def _step(node: Node, slots: dict[Node, int], known: dict[Any, tuple[Any, ...]]) -> Step:
    """Steps with equal literals share the tuple in `known`, and so the native copy of it."""
    reads = [slots[operand] for operand in node.operands]
    if not (node.call and node.op):
        return Step(reads)
    literals, bindings = [], []
    for parameter, value in enumerate(node.call.arguments.values()):
        if isinstance(value, Node):
            bindings.append((parameter, _WHOLE, slots[value]))
            value = None
        elif isinstance(value, list | tuple):
            bound = [(item, x) for item, x in enumerate(value) if isinstance(x, Node)]
            bindings += [(parameter, item, slots[x]) for item, x in bound]
            has_tensors = any(isinstance(x.info, TensorInfo) for _, x in bound)
            value = None if has_tensors else substitute(value, lambda _: 0)
        literals.append(value)
    donated = node["residual"] if node.op in ("packed_linear", "packed_conv2d") else None
    return Step(
        reads,
        node.call.row,
        known.setdefault((node.call.row, repr(literals)), tuple(literals)),
        bindings,
        slots[node.call.destination] if node.call.destination else _NO_SLOT,
        node.call.in_place,
        slots[donated] if donated else _NO_SLOT,
        channels_last=node.op == "packed_conv2d",
    )


class Executable:
    """A graph that is ready to run on its device, where no gradient is needed."""

    def __init__(self, dag: Dag, device: Device) -> None:
        self._dag, self._device = dag, device
        used = [node for node in dag.constants if node.users]
        constants = [node for node in used if not node.wrapper]
        opened = [node for node in used if node.wrapper]
        self._constants: tuple[Any, ...] = tuple(node.value for node in constants)
        # A wrapper may be given other parts at any time, so they are looked up in each call.
        given = {node: index for index, node in enumerate((*dag.inputs, *constants))}
        self._wrappers: list[tuple[int | None, Any]] = [
            (given.get(node.wrapper), node.wrapper.value) for node in opened if node.wrapper
        ]

        sources = [*dag.inputs, *constants, *opened]
        slots = {node: slot for slot, node in enumerate((*sources, *dag.nodes))}
        aliases = Aliases(dag)
        # torch notes its own writes.
        targets = [node.call.destination for node in dag.nodes if node.op and node.call]
        written = {alias for target in targets if target for alias in aliases.group(target)}
        self._written = [slots[node] for node in sources if node in written]
        self._returned = [slots[node] for node in sources if aliases.is_returned(node)]
        outputs = dag.output.operands
        self._outputs_are_flat = list(dag.output.args) == outputs
        known: dict[Any, tuple[Any, ...]] = {}
        steps = tuple(_step(node, slots, known) for node in dag.nodes)
        self._plan = native.Plan(
            device.name, len(sources), steps, [slots[node] for node in outputs]
        )
        self._declined: set[Node] = set()

    def __str__(self) -> str:
        return printing.listing(self._dag, self._device.name, self._declined)

    def __call__(self, inputs: Sequence[Any], result_type: type = RemoteTensor) -> Sequence[Any]:
        """Results that are not the inputs themselves are of `result_type`."""
        given = (*inputs, *self._constants)
        parts = [(weight if at is None else given[at]).packed for at, weight in self._wrappers]
        sources = (*given, *parts)
        written = [sources[slot] for slot in self._written]
        if written:
            _announce_writes(written)
        observed = profiler.is_open()
        results, native_steps = self._plan.run(sources, self._call_torch, observed)
        if observed:
            self._report(native_steps)

        passed_through = {id(sources[slot]) for slot in self._returned}
        other_type = torch.Tensor if result_type is RemoteTensor else RemoteTensor
        for index, result in enumerate(results):
            if type(result) is other_type and id(result) not in passed_through:
                results[index] = _retyped(result, result_type, self._dag.output.operands[index])
        if self._outputs_are_flat:
            return results
        by_node = dict(zip(self._dag.output.operands, results, strict=True))
        rebuilt: Sequence[Any] = substitute(self._dag.output.args, by_node.__getitem__)
        return rebuilt

    def _call_torch(self, index: int, values: list[Any]) -> Any:
        """Makes a step's call as eager code would: it is placed, reported or refused likewise."""
        node = self._dag.nodes[index]
        assert node.function
        if node.op and node.op not in operations.BOOKKEEPING:
            self._declined.add(node)
        by_node = dict(zip(node.operands, values, strict=True))
        self._make_reportable(node, by_node)
        args, kwargs = substitute((node.args, node.kwargs), by_node.__getitem__)
        with enable_torch_function():
            result = node.function(*args, **kwargs)
        is_placed = self._device.is_host or node.is_on_cpu
        if is_placed or not isinstance(node.info, TensorInfo) or viewed_by(node):
            return result
        stays = not node.info.ordinary or device_of(result) == self._device
        return result if stays else RemoteTensor.from_torch(result, self._device)

    def _make_reportable(self, node: Node, values: dict[Node, Any]) -> None:
        """A call that has no operand on the graph's device would go unnoticed."""
        assert node.function
        tensors = [operand for operand, x in values.items() if isinstance(x, torch.Tensor)]
        remote = [x for x in values.values() if isinstance(x, RemoteTensor)]
        if not tensors or any(self._device in (host(), device_of(x)) for x in remote):
            return
        is_usual = tensors[0].tensor.ordinary and (node.call or effects.call_info(node).is_known)
        if self._device.is_host and is_usual:
            with disable_torch_function():
                values[tensors[0]] = values[tensors[0]].as_subclass(RemoteTensor)
        else:
            profiler.record_fallback(name_of(node.function), "no native kernel")

    def _report(self, native_steps: list[int]) -> None:
        profiler.charge("graph")
        for index in native_steps:
            call = self._dag.nodes[index].call
            if call and call.op not in operations.BOOKKEEPING:
                profiler.record_native(call.reported)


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

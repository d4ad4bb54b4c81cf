"""Makes the calls of the steps that no kernel takes."""

from collections.abc import Callable
from typing import Any

import torch

from remotetensor import profiler
from remotetensor._torch.modes import disable_torch_function, enable_torch_function
from remotetensor.backend import Device, device_of, host
from remotetensor.core.tensor import ORDINARY_TYPES, RemoteTensor
from remotetensor.dispatch.call_info import Function, instances_in
from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import viewed_by
from remotetensor.graph.ir.binding import IMPLEMENTED, UNMATCHED
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo, substitute

_Call = Callable[[list[Any]], Any]

_PLAIN = frozenset((*ORDINARY_TYPES, int, float))


def _caller(node: Node, function: Function) -> _Call:
    """Calls it with a node's arguments, given its operands' values. Only lists are searched."""
    positions = {operand: index for index, operand in enumerate(node.operands)}
    count, names = len(node.call.args), list(node.call.kwargs)
    given = [*node.call.args, *node.call.kwargs.values()]
    flat = [(at, positions[x]) for at, x in enumerate(given) if isinstance(x, Node)]
    nested = [
        at for at, x in enumerate(given) if not isinstance(x, Node) and instances_in([x], Node)
    ]
    if not nested and flat == [(at, at) for at in range(len(positions))] and len(flat) <= count:
        rest, kwargs = given[len(flat) : count], node.call.kwargs
        return lambda values: function(*values, *rest, **kwargs)

    def call(values: list[Any]) -> Any:
        filled = given.copy()
        for at, index in flat:
            filled[at] = values[index]
        for at in nested:
            filled[at] = substitute(given[at], lambda x: values[positions[x]])
        return function(*filled[:count], **dict(zip(names, filled[count:], strict=True)))

    return call


class TorchSteps:
    def __init__(self, dag: Dag, device: Device) -> None:
        self._nodes, self._device = dag.nodes, device
        self.declined: set[Node] = set()
        """Those that a kernel might have taken."""
        self._calls: dict[int, _Call] = {}
        self._direct_calls: dict[int, _Call | None] = {}

    def call_from_origin(self, index: int, values: list[Any]) -> Any:
        with profiler.coming_from(self._nodes[index].origin):
            return self.call(index, values)

    def call(self, index: int, values: list[Any]) -> Any:
        """Makes a step's call as eager code would: it is placed, reported or refused likewise."""
        node = self._nodes[index]
        if index not in self._calls:
            self._calls[index] = self._prepare(node, node.call.function)
        call = self._calls[index]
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

    def call_directly(self, index: int, values: list[Any]) -> Any:
        """On a discrete device, with dispatch off: that would only ask the device once more."""
        if index not in self._direct_calls:
            self._direct_calls[index] = self._prepare_direct(self._nodes[index])
        call = self._direct_calls[index]
        if call and _PLAIN.issuperset(map(type, values)):
            return call(values)
        return self.call(index, values)

    def _prepare(self, node: Node, function: Function) -> _Call:
        if node.op and node.op not in operations.BOOKKEEPING:
            self.declined.add(node)
        return _caller(node, function)

    def _prepare_direct(self, node: Node) -> _Call | None:
        infos = [x.info for x in (node, *node.operands)]
        is_ordinary = all(x.ordinary for x in infos if isinstance(x, TensorInfo))
        if node.binding is IMPLEMENTED or not (is_ordinary and (node.op or node.call.is_known)):
            return None
        is_attention = node.op == "scaled_dot_product_attention" and node["query"].rank == 4
        if is_attention and node["query"].shape[-2] == 1 and type(node["key"].shape[-2]) is not int:
            return self._prepare(node, self._device.attend_to_growing_cache)
        return self._prepare(node, node.call.function)

    def _make_reportable(self, node: Node, values: dict[Node, Any]) -> bool:
        """A call that has no operand on the graph's device would go unnoticed. False if it must."""
        tensors = [operand for operand, x in values.items() if isinstance(x, torch.Tensor)]
        remote = [x for x in values.values() if isinstance(x, RemoteTensor)]
        if not tensors or any(self._device in (host(), device_of(x)) for x in remote):
            return True
        if self._device.is_discrete:
            tensors = [x for x in tensors if x.tensor.ordinary] or tensors
        is_usual = node.binding is not UNMATCHED or node.call.is_known
        if not self._device.is_mapped and is_usual and tensors[0].tensor.ordinary:
            with disable_torch_function():
                values[tensors[0]] = values[tensors[0]].as_subclass(RemoteTensor)
            return True
        return False

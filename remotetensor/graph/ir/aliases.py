"""Which values may share memory, and who could tell if that memory were arranged differently."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch

from remotetensor._torch.modes import disable_torch_function
from remotetensor.core import storage
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.operations import CASTS, VIEWS
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.weights import WrappedWeight


def viewed_by(node: Node) -> list[Node]:
    """The operands in whose memory a node's result may lie."""
    if node.effect is Effect.WRITES or (node.shares_memory and not node.op):
        return [x for x in node.operands if isinstance(x.info, TensorInfo | tuple)]
    is_needless_cast = node.op in CASTS and node["input"].dtype == node.dtype
    may_be_unchanged = is_needless_cast or node.op in ("contiguous", "dropout", "laid_out")
    return [node["input"]] if may_be_unchanged or node.binding.op in VIEWS else []


def memory_of(tensor: Any) -> Hashable:
    if isinstance(tensor, WrappedWeight):
        return id(tensor.shared)
    is_stored = isinstance(tensor, torch.Tensor) and storage.has_storage(tensor)
    return tensor.untyped_storage() if is_stored else None


def _sharing_storage(sources: list[Node], written: set[Node]) -> list[Node]:
    """The constants that lie in the storage of a written one, such as earlier views of a buffer."""
    if written.isdisjoint(sources):
        return []
    with disable_torch_function():
        storages = {node: memory_of(node.value) for node in sources}
    changed = {storages[node] for node in written & storages.keys()} - {None}
    return [node for node, memory in storages.items() if memory in changed]


class Aliases:
    """An analysis of a graph as it is now. A node added later counts as a value of its own."""

    def __init__(self, dag: Dag) -> None:
        self._groups: dict[Node, list[Node]] = {}
        for node in dag.nodes:
            if node.users:
                for operand in viewed_by(node):
                    self._join(node, operand)
        targets = [x for node in dag.nodes if not node.for_gradients for x in node.written]
        self.written = self._closure(targets)
        self.written |= self._closure(_sharing_storage(dag.sources, self.written))
        # Two sources may overlap, which nothing in the graph would show.
        overlapping = () if self.written.isdisjoint(dag.sources) else dag.sources
        self.changing = self.written | self._closure(overlapping)
        self.returned = self._closure(dag.output.operands)
        onlookers = [node for node in dag.nodes if not node.op or node.inherits_layout]
        shown = self._closure(x for node in onlookers for x in node.operands)
        self.observed = self.written | self.returned | shown
        """These must have torch's strides, and share memory exactly as in torch."""
        addressing = [node for node in onlookers if node.call.addresses_storage]
        self.addressed = self._closure(x for node in addressing for x in node.operands)
        """A copy of one of these must have its offset and strides, and all of its storage."""

    def group(self, node: Node) -> list[Node]:
        return self._groups.setdefault(node, [node])

    def _join(self, a: Node, b: Node) -> None:
        small, large = sorted((self.group(a), self.group(b)), key=len)
        if small is not large:
            large += small
            self._groups.update(dict.fromkeys(small, large))

    def _closure(self, nodes: Iterable[Node]) -> set[Node]:
        groups = {id(group): group for group in map(self.group, nodes)}
        return {member for group in groups.values() for member in group}

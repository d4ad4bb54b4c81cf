"""Which values may share memory, and who could tell if that memory were arranged differently."""

from collections.abc import Hashable

from torch import Tensor

from remotetensor._torch import disable_torch_function
from remotetensor.core import storage
from remotetensor.graph.ir import effects
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.info import TensorInfo
from remotetensor.graph.ir.operations import CASTS, VIEWS
from remotetensor.weights import WrappedWeight

# Parts of the names of functions that address their operand's storage, and not its elements.
_ADDRESSING = ("as_strided", "_reshape_alias")


def viewed_by(node: Node) -> list[Node]:
    """The operands in whose memory a node's result may lie."""
    if node.op is None or node.effect is effects.Effect.WRITES:
        shares = node.shares_memory or node.effect is effects.Effect.WRITES
        return [x for x in node.operands if shares and isinstance(x.info, TensorInfo | tuple)]
    may_be_unchanged = node.op in CASTS and node["input"].tensor.dtype == node.tensor.dtype
    if node.op in VIEWS or may_be_unchanged or node.op in ("contiguous", "dropout", "laid_out"):
        return [node["input"]]
    return []


def _addresses_storage(node: Node) -> bool:
    return any(part in getattr(node.function, "__name__", "") for part in _ADDRESSING)


def _memory_of(tensor: Tensor | None) -> Hashable:
    if isinstance(tensor, WrappedWeight):
        return id(tensor.shared)
    return (
        tensor.untyped_storage()
        if tensor is not None and storage.is_in_host_memory(tensor)
        else None
    )


def _sharing_storage(sources: list[Node], written: set[Node]) -> list[Node]:
    """The constants that lie in the storage of a written one, such as earlier views of a buffer."""
    if written.isdisjoint(sources):
        return []
    with disable_torch_function():
        storages = {node: _memory_of(node.value) for node in sources}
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
        writers = [
            x for x in dag.nodes if x.effect is effects.Effect.WRITES and not x.for_gradients
        ]
        self._written = self._closure([x for node in writers for x in effects.written_by(node)])
        self._returned = self._closure(dag.output.operands)
        onlookers = [node for node in dag.nodes if not node.op or node.inherits_layout]
        self._shown = self._closure([x for node in onlookers for x in node.operands])
        addressing = [node for node in onlookers if _addresses_storage(node)]
        self._addressed = self._closure([x for node in addressing for x in node.operands])
        sources = [*dag.inputs, *dag.constants]
        self._written |= self._closure(_sharing_storage(sources, self._written))
        # Two sources may overlap, which nothing in the graph would show.
        self._changing = self._written
        if not self._written.isdisjoint(sources):
            self._changing = self._written | self._closure(sources)

    def group(self, node: Node) -> list[Node]:
        return self._groups.setdefault(node, [node])

    def is_written(self, node: Node) -> bool:
        return node in self._written

    def may_change(self, node: Node) -> bool:
        return node in self._changing

    def is_returned(self, node: Node) -> bool:
        return node in self._returned

    def is_addressed(self, node: Node) -> bool:
        """Whether a copy of it must have its offset and strides, and all of its storage."""
        return node in self._addressed

    def is_observed(self, node: Node) -> bool:
        """Whether it must have torch's strides, and share memory exactly as in torch."""
        return node in self._written or node in self._returned or node in self._shown

    def _join(self, a: Node, b: Node) -> None:
        small, large = sorted((self.group(a), self.group(b)), key=len)
        if small is not large:
            large += small
            self._groups.update(dict.fromkeys(small, large))

    def _closure(self, nodes: list[Node]) -> set[Node]:
        groups = {id(group): group for group in map(self.group, nodes)}
        return {member for group in groups.values() for member in group}

"""Computes once whatever is the same in every call.

Without `freeze` that is only what depends on no tensor, such as a mask made from `arange`.
"""

import functools
import hashlib
import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remotetensor._torch.modes import enable_torch_function
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.fallback.moves import moved
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.passes.freezing import FrozenConstants, freeze
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.weights import WrappedWeight

_LONGEST_KEPT_MASK = 128

Evaluate = Callable[[Dag], Sequence[torch.Tensor]]
"""Runs a graph that has no inputs."""


def fold_quantized_views(dag: Dag, frozen: FrozenConstants) -> None:
    """A view of a frozen quantized weight becomes a constant, or it would be taken for floats."""
    wrapped = {x for x in dag.constants if x.is_constant and isinstance(x.value, WrappedWeight)}
    if not wrapped:
        return
    mark_constant(dag)
    digests = _digests(dag)
    for node in dag.walk():
        if not node.is_constant or wrapped.isdisjoint(node.operands):
            continue
        if isinstance(node.info, tuple):
            wrapped.add(node)
        elif isinstance(value := value_of(node), WrappedWeight):
            wrapped.add(freeze(dag, node, frozen.views.setdefault(digests[node], value)))


def value_of(node: Node) -> Any:
    """That of one constant node, for a pass that cannot wait for `fold`."""

    @functools.cache
    def evaluate(node: Node) -> Any:
        return node.value if node.is_source else node.run(evaluate)

    with enable_torch_function():
        return evaluate(node)


def mark_constant(dag: Dag) -> None:
    aliases, weightless = Aliases(dag), set[Node]()
    lengths = {size for x in dag.inputs if is_tensor(x) for size in x.shape if type(size) is int}
    for node in dag.nodes:
        # What is written or returned must be new in each call.
        is_shared = node in aliases.written or node in aliases.returned
        is_pure = node.effect is Effect.NONE and node.info is not None and not is_shared
        node.is_constant = is_pure and all(operand.is_constant for operand in node.operands)
        if node.is_constant and weightless.issuperset(node.operands):
            weightless.add(node)
            node.is_constant = not _is_large_mask(node, lengths)
    dag.nodes.sort(key=lambda node: not node.is_constant)  # So that any node can use any of them.


def _is_large_mask(node: Node, lengths: set[int]) -> bool:
    """Each length's graph would keep one, of its length squared."""
    rows, columns = node.shape[-2:] if is_tensor(node) and node.rank > 1 else (0, 0)
    return rows == columns and rows in lengths and rows > _LONGEST_KEPT_MASK


def fold(dag: Dag, frozen: FrozenConstants, evaluate: Evaluate) -> None:
    """Replaces each constant tensor that the rest of the graph reads by its values."""
    digests = _digests(dag)
    tensors = [node for node in dag.nodes if node.is_constant and isinstance(node.info, TensorInfo)]
    values: dict[Node, Any] = {x: frozen.derived.get(digests[x]) for x in tensors if _is_needed(x)}
    if missing := [node for node, value in values.items() if value is None]:
        for node, new in zip(missing, evaluate(dag.copy(missing, only_constant=True)), strict=True):
            may_be_elsewhere = frozen.device.is_discrete and not node.tensor.ordinary
            moves = type(new) is RemoteTensor and not may_be_elsewhere
            values[node] = moved(new, frozen.device) if moves else new
            frozen.derived[digests[node]] = values[node]
    for node, value in values.items():
        node.replace_by(dag.add_constant(node.info, value))
    dag.drop_dead()
    dag.constants = [node for node in dag.constants if node.users]


def _is_needed(node: Node) -> bool:
    # A constant number or tuple is worked out in each call, from constants.
    return any(
        not user.is_constant or (not isinstance(user.info, TensorInfo) and _is_needed(user))
        for user in node.users
    )


def _digests(dag: Dag) -> dict[Node, bytes]:
    # An id could be used again while something that was derived from its tensor lives on.
    frozen = (node for node in dag.constants if node.is_constant)
    digests = {x: vars(x.value).setdefault("digest", uuid.uuid4().bytes) for x in frozen}
    for node in dag.nodes:
        if node.is_constant:
            arguments = node.arguments_with(digests.__getitem__)
            call = (id(node.call.function), arguments, torch.get_default_dtype())
            digests[node] = hashlib.blake2b(pickle.dumps(call)).digest()
    return digests

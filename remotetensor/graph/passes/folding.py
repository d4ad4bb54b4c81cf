"""Computes once whatever is the same in every call.

Without `freeze` that is only what depends on no tensor, such as a mask made from `arange`.
"""

import hashlib
import pickle
from typing import Any

import torch

from remotetensor import profiler
from remotetensor._torch import enable_torch_function, inference_mode
from remotetensor.backend import (
    Device,
    device_of,
)
from remotetensor.core.tensor import RemoteTensor
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.info import TensorInfo, describe
from remotetensor.graph.ir.values import substitute
from remotetensor.graph.runtime.frozen import Snapshot, copy_in_each_call
from remotetensor.graph.runtime.lowering import Executable
from remotetensor.weights import WrappedWeight


def freeze(dag: Dag, snapshot: Snapshot) -> None:
    """Replaces the weights that the graph only reads by copies."""
    aliases = Aliases(dag)
    for node in (*dag.inputs, *dag.constants):
        if node.value is not None and node.users and not aliases.is_written(node):
            value = snapshot.of(node.value, aliases.is_addressed(node))
            frozen = dag.add_constant(describe(value), value, node.name)
            frozen.fixed = value is not node.value
            node.replace_by(frozen)
            if frozen.fixed and aliases.is_returned(node):
                copy_in_each_call(dag, frozen, aliases.is_addressed(node))


def fold_quantized_views(dag: Dag, snapshot: Snapshot) -> None:
    """A view of a frozen quantized weight becomes a constant, or it would be taken for floats."""
    wrapped = {x for x in dag.constants if x.fixed and isinstance(x.value, WrappedWeight)}
    if not wrapped:
        return
    mark_fixed(dag)
    digests = _digests(dag)
    for node in dag.walk():
        if not node.fixed or wrapped.isdisjoint(node.operands):
            continue
        if isinstance(node.info, tuple):
            wrapped.add(node)
        elif isinstance(value := value_of(node), WrappedWeight):
            value = snapshot.views.setdefault(digests[node], value)
            view = dag.add_constant(describe(value), value)
            view.fixed = True
            wrapped.add(view)
            node.replace_by(view)


def value_of(node: Node) -> Any:
    """That of one fixed node, for a pass that cannot wait for `fold`."""
    values: dict[Node, Any] = {}

    def evaluate(node: Node) -> Any:
        if node.function and node not in values:
            args, kwargs = substitute((node.args, node.kwargs), evaluate)
            values[node] = node.function(*args, **kwargs)
        return values.get(node, node.value)

    with profiler.unobserved(), inference_mode(False), torch.no_grad(), enable_torch_function():
        return evaluate(node)


def mark_fixed(dag: Dag) -> None:
    aliases = Aliases(dag)
    for node in dag.nodes:
        # What is written or returned must be new in each call.
        is_shared = aliases.is_written(node) or aliases.is_returned(node)
        is_pure = node.effect is Effect.NONE and node.info is not None and not is_shared
        node.fixed = is_pure and all(operand.fixed for operand in node.operands)
    dag.nodes.sort(key=lambda node: not node.fixed)  # So that any node can use any of them.


def fold(dag: Dag, snapshot: Snapshot) -> None:
    """Replaces each fixed tensor that the rest of the graph reads by a constant."""
    digests = _digests(dag)
    needed = [
        node
        for node in dag.nodes
        if node.fixed and isinstance(node.info, TensorInfo) and _is_needed(node)
    ]
    values = {node: snapshot.derived.get(digests[node]) for node in needed}
    missing = [node for node in needed if values[node] is None]
    if missing:
        values |= zip(missing, _evaluate(dag, missing, snapshot.device), strict=True)
    for node, value in values.items():
        assert value is not None
        snapshot.derived[digests[node]] = value
        node.replace_by(dag.add_constant(node.info, value))
    dag.drop_dead()
    dag.constants = [node for node in dag.constants if node.users]


def _is_needed(node: Node) -> bool:
    # A fixed number or tuple is worked out in each call, from constants.
    return any(
        not user.fixed or (not isinstance(user.info, TensorInfo) and _is_needed(user))
        for user in node.users
    )


def _digests(dag: Dag) -> dict[Node, bytes]:
    digests = {node: b"%d" % id(node.value) for node in dag.constants}
    for node in dag.nodes:
        if node.fixed:
            arguments = substitute((node.args, node.kwargs), digests.__getitem__)
            call = (id(node.function), arguments, torch.get_default_dtype())
            digests[node] = hashlib.blake2b(pickle.dumps(call)).digest()
    return digests


def _evaluate(dag: Dag, nodes: list[Node], device: Device) -> list[torch.Tensor]:
    part = dag.copy(tuple(nodes), only_fixed=True)
    with profiler.unobserved(), inference_mode(False), torch.no_grad():
        return [_placed(value, device) for value in Executable(part, device)([])]


def _placed(value: torch.Tensor, device: Device) -> torch.Tensor:
    is_elsewhere = type(value) is RemoteTensor and device_of(value) is not device
    return RemoteTensor.from_torch(value, device) if is_elsewhere else value

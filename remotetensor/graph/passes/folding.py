"""Computes once whatever is the same in every call.

Without `freeze` that is only what depends on no tensor, such as a mask made from `arange`.
"""

import hashlib
import pickle

import torch

from remotetensor import profiler
from remotetensor.graph.aliases import Aliases
from remotetensor.graph.effects import Effect
from remotetensor.graph.info import TensorInfo, describe
from remotetensor.graph.ir import Dag, Node
from remotetensor.graph.lowering import Executable
from remotetensor.graph.snapshot import Snapshot
from remotetensor.graph.values import substitute
from remotetensor.tensor import RemoteTensor
from remotetensor.torch_internals import inference_mode


def freeze(dag: Dag, snapshot: Snapshot) -> None:
    """Replaces the weights that the graph only reads by copies."""
    aliases = Aliases(dag)
    for node in (*dag.inputs, *dag.constants):
        if node.value is not None and node.users and not aliases.is_written(node):
            value = snapshot.of(node.value)
            frozen = dag.add_constant(describe(value), value, node.name)
            frozen.fixed = value is not node.value
            if aliases.is_returned(node) and type(value) is RemoteTensor:
                # The caller may write to a result, which must not change later calls.
                frozen = dag.add(frozen.info, torch.Tensor.clone, frozen)
                dag.nodes.insert(0, dag.nodes.pop())
            node.replace_by(frozen)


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


def _evaluate(dag: Dag, nodes: list[Node], device: str) -> list[torch.Tensor]:
    part = dag.copy(tuple(nodes), only_fixed=True)
    with profiler.unobserved(), inference_mode(False), torch.no_grad():
        return [_placed(value, device) for value in Executable(part, device)([])]


def _placed(value: torch.Tensor, device: str) -> torch.Tensor:
    is_elsewhere = type(value) is RemoteTensor and value.remote_device != device
    return RemoteTensor.from_torch(value, device) if is_elsewhere else value

"""`x.cpu()` and `device="cpu"` in a graph that runs on another device."""

import torch

from remotetensor.dispatch.fallback.moves import target_of
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node


def _moves_to_host(node: Node) -> bool:
    kind = target_of(node.call)
    return node.call.function is torch.Tensor.cpu or bool(kind and kind.is_host)


def why_not_on_one_device(dag: Dag) -> str | None:
    """A graph has one device, so it can give a tensor to the CPU but not go on with it there."""
    aliases, on_host = Aliases(dag), set[Node]()
    for node in dag.nodes:
        if _moves_to_host(node):
            on_host.add(node)
            goes_on = bool(node.operands) and any(user is not dag.output for user in node.users)
        else:
            if node.operands and on_host.issuperset(node.operands):
                on_host.add(node)
            goes_on = node in on_host and node in aliases.returned
        if goes_on:
            return "it goes on with a tensor that it has put on the CPU"
    return None


def leave_results_on_host(dag: Dag) -> None:
    for node in filter(_moves_to_host, dag.output.operands):
        node.is_on_host = node.shares_memory = True
        node.left_to_torch = "its result is for the CPU"
        node.rebind()

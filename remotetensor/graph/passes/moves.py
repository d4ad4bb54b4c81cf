"""`x.cpu()` and `device="cpu"` in a graph that runs on another device."""

import torch

from remotetensor.dispatch.call_info import CallInfo
from remotetensor.dispatch.fallback.moves import target_of
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node


def _names_cpu(node: Node) -> bool:
    """As for any RemoteTensor, only a string does: to torch, an NPU's tensor is the CPU's too."""
    if not node.function:
        return False
    kind = target_of(CallInfo(node.function, node.args, node.kwargs, Node))
    return node.function is torch.Tensor.cpu or bool(kind and kind.is_host)


def why_not_on_one_device(dag: Dag) -> str | None:
    """A graph has one device, so it can give a tensor to the CPU but not go on with it there."""
    aliases, on_cpu = Aliases(dag), set[Node]()
    for node in dag.nodes:
        if _names_cpu(node):
            on_cpu.add(node)
            goes_on = bool(node.operands) and any(user is not dag.output for user in node.users)
        else:
            if node.operands and on_cpu.issuperset(node.operands):
                on_cpu.add(node)
            goes_on = node in on_cpu and aliases.is_returned(node)
        if goes_on:
            return "it goes on with a tensor that it has put on the CPU"
    return None


def leave_results_on_cpu(dag: Dag) -> None:
    for node in filter(_names_cpu, dag.output.operands):
        assert node.function
        node.is_on_cpu = node.shares_memory = True
        node.become(node.function, *node.args, **node.kwargs)

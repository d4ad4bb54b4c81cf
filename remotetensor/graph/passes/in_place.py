"""`y += z` and `relu_(y)` become ordinary calls where nothing else can see `y`, so they fuse."""

import torch
import torch.nn.functional as F

from remotetensor.graph.ir.aliases import viewed_by
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.passes.formulas import COMPARISONS
from remotetensor.graph.passes.matching import is_tensor

_HOMES = (torch.Tensor, F, torch)


def remove_local_writes(dag: Dag) -> None:
    later = {*dag.nodes, dag.output}
    for node in dag.nodes:
        later.remove(node)
        target = node.binding.destination if node.op and node.binding.in_place else None
        if target is None or target.tensor.order is None:
            continue
        is_scan = node.op in ("cumsum", "cumprod") and not target.dtype.is_floating_point
        if is_scan or (node.op in COMPARISONS and target.dtype != torch.bool):
            continue  # Out of place, these give another dtype.
        dtypes = {operand.dtype for operand in node.operands if is_tensor(operand)}
        if len(dtypes) == 1 and _is_private(target, later) and _make_pure(node):
            target.replace_by(node, later)
    dag.drop_dead()


def _is_private(target: Node, later: set[Node]) -> bool:
    """Whether its memory is the graph's own, and no other view of it is used later."""
    pending, seen = [target], {target}
    while pending:
        node = pending.pop()
        is_used_later = node is not target and not later.isdisjoint(node.users)
        if node.is_source or node.effect is Effect.WRITES or is_used_later:
            return False
        earlier = [x for x in node.users if x not in later and not (x.op and not x.users)]
        views = [user for user in earlier if node in viewed_by(user)]
        new = {*viewed_by(node), *views} - seen
        seen |= new
        pending += new
    return True


def _make_pure(node: Node) -> bool:
    """Calls whichever function of its operation reaches the same overload, and writes nothing."""
    call, overload = node.call, node.binding.overload
    kwargs = {key: x for key, x in call.kwargs.items() if key != "inplace"}
    for function in filter(None, (getattr(home, str(node.op), None) for home in _HOMES)):
        node.become(function, *call.args, **kwargs)
        if node.binding.overload == overload and node.effect is not Effect.WRITES:
            return True
    node.become(call.function, *call.args, **call.kwargs)
    return False

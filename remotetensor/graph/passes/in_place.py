"""`y += z` and `relu_(y)` become ordinary calls where nothing else can see `y`, so they fuse."""

from typing import Any

import torch
import torch.nn.functional as F

from remotetensor.graph.ir.aliases import viewed_by
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.passes.matching import is_tensor


def remove_local_writes(dag: Dag) -> None:
    later = {*dag.nodes, dag.output}
    for node in dag.nodes:
        later.remove(node)
        target = node.call.destination if node.op and node.call and node.call.in_place else None
        if target is None or target.tensor.order is None:
            continue
        if node.op in ("cumsum", "cumprod") and not target.tensor.dtype.is_floating_point:
            continue  # Out of place, these widen integers.
        dtypes = {operand.tensor.dtype for operand in node.operands if is_tensor(operand)}
        if len(dtypes) == 1 and _is_private(target, later) and _make_pure(node):
            for user in later.intersection(target.users):
                user.replace_operand(target, node)
    dag.drop_dead()


def _is_private(target: Node, later: set[Node]) -> bool:
    """Whether its memory is the graph's own, and no other view of it is used later."""
    pending, seen = [target], {target}
    while pending:
        node = pending.pop()
        is_used_later = node is not target and not later.isdisjoint(node.users)
        if not node.function or node.effect is Effect.WRITES or is_used_later:
            return False
        earlier = [x for x in node.users if x not in later and not (x.op and not x.users)]
        views = [user for user in earlier if node in viewed_by(user)]
        new = {*viewed_by(node), *views} - seen
        seen |= new
        pending += new
    return True


def _make_pure(node: Node) -> bool:
    original, args, kwargs, op = node.function, node.args, node.kwargs, node.op
    assert original
    twin: Any = original
    if not kwargs.get("inplace"):
        name = original.__name__
        is_method = getattr(torch.Tensor, name, None) is original
        name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
        home = torch.Tensor if is_method else torch if hasattr(torch, name) else F
        twin = getattr(home, name, None)
    if twin:
        node.become(twin, *args, **{key: x for key, x in kwargs.items() if key != "inplace"})
        if node.op == op:
            return True
        node.become(original, *args, **kwargs)
    return False

"""A `cat` onto an input, whose result is kept for the next call, appends in place."""

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.matching import is_op, is_tensor

# These fail on some strides that torch's result would not have had.
_STRICT_VIEWS = ("view", "view_as")


def append_in_place(dag: Dag) -> None:
    aliases, inputs = Aliases(dag), set(dag.inputs)
    for node in dag.walk():
        if not is_op(node, "cat") or not node.tensor.is_contiguous or node.inherits_layout:
            continue
        pieces, dim = node["tensors"], node["dim"]
        if not isinstance(pieces, list | tuple) or len(pieces) != 2 or type(dim) is not int:
            continue
        if not all(is_tensor(x) and (x.dtype, x.rank) == (node.dtype, node.rank) for x in pieces):
            continue
        old, dim = pieces[0], dim % node.rank
        kept = _kept_rows(dag, node, dim, aliases)
        # Otherwise this graph could not take its own result.
        may_follow = kept and (type(old.shape[dim]) is not int or kept.shape == old.shape)
        if may_follow and old in inputs and _is_only_extended(old, node):
            node.become(operations.appended, *pieces, dim)


def _is_only_extended(old: Node, cat: Node) -> bool:
    others = (user for user in old.users if user is not cat)
    return cat["tensors"][1] is not old and all(user.op in ("size", "numel") for user in others)


def _kept_rows(dag: Dag, cat: Node, dim: int, aliases: Aliases) -> Node | None:
    """The graph's one result that lies in the cat's memory, if nothing can tell where that is.

    It is all of the cat, or a run of its rows, as a sliding window keeps.
    """
    group = aliases.group(cat)
    users = [user for member in group for user in member.users if user is not dag.output]
    is_exposed = (not x.op or x.op in _STRICT_VIEWS or x.inherits_layout for x in users)
    results = [member for member in group if dag.output in member.users]
    if cat in aliases.written or any(is_exposed) or len(results) != 1:
        return None
    kept = results[0]
    is_run = is_op(kept, "slice") and (kept["input"], kept["dim"], kept["step"]) == (cat, dim, 1)
    return kept if kept is cat or is_run else None

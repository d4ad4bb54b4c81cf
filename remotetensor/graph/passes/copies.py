"""Removes the calls that change nothing, and the copies and transposes that nobody could miss."""

from torch import Tensor

from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.operations import CASTS
from remotetensor.graph.passes.matching import as_list, either_way, is_number, is_op, is_tensor

_RESHAPES = ("reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")


def remove_copies(dag: Dag, keeps_layouts: bool = False) -> None:
    """`keeps_layouts` is for a graph with steps in torch, whose fast kernels need dense rows."""
    aliases = Aliases(dag)
    for node in dag.walk():
        if _returns_its_input(node):
            node.replace_by(node["input"])
        elif node not in aliases.observed:
            _simplify_view(node)
            source = _same_values(node)
            lays_out = keeps_layouts and node.op in ("clone", "contiguous")
            if source and lays_out and not source.tensor.is_contiguous:
                continue
            if source and source not in aliases.changing:
                node.replace_by(source)


def _returns_its_input(node: Node) -> bool:
    if not is_op(node, "dropout", *CASTS) or node["input"].dtype != node.dtype:
        return False
    return not node.get("copy") and not node.get("memory_format")


def _simplify_view(node: Node) -> None:
    # Other passes may change the strides that a view relies on. A reshape views when it can.
    if is_op(node, "view"):
        node.become(Tensor.reshape, node["input"], as_list(node["size"]))
    elif is_op(node, "view_as"):
        node.become(Tensor.reshape_as, node["input"], node["other"])
    inner = node["input"] if is_op(node, "reshape", "permute", "transpose") else None
    if inner is None or inner.epoch != node.epoch:
        return
    if node.op == "reshape" and is_op(inner, *_RESHAPES):
        node.become(Tensor.reshape, inner["input"], node["shape"])
    elif (outer := _permutation(node)) is not None and (first := _permutation(inner)) is not None:
        node.become(Tensor.permute, inner["input"], [first[dim] for dim in outer])


def _permutation(node: Node) -> list[int] | None:
    if not is_op(node, "permute", "transpose") or len(node.operands) > 1 or not node.rank:
        return None
    order = list(range(node.rank))
    if node.op == "permute":
        return [order[dim] for dim in as_list(node["dims"])]
    a, b = node["dim0"], node["dim1"]
    order[a], order[b] = order[b], order[a]
    return order


def _same_values(node: Node) -> Node | None:
    """An operand that equals the node, in shape and dtype too."""
    source = None
    if is_op(node, "clone", "detach", "expand", *_RESHAPES):
        source = node["input"]
    elif is_op(node, "contiguous"):
        # Several readers of a strided tensor might each make their own copy.
        is_needless = node["input"].tensor.is_contiguous or len(node.users) == 1
        source = node["input"] if is_needless else None
    elif (order := _permutation(node)) is not None:
        source = node["input"] if order == sorted(order) else None
    elif is_op(node, "mul"):
        source = next((x for x, one in either_way(node) if is_number(one) and one == 1), None)
    if source is None or not is_tensor(source):
        return None
    is_same = (source.shape, source.dtype) == (node.shape, node.dtype)
    return source if is_same else None

"""A compiled graph as text: one line for each kernel, and for each call of torch."""

from collections.abc import Collection
from typing import Any

from remotetensor.dispatch.call_info import name_of
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.info import TensorInfo
from remotetensor.graph.ir.operations import BOOKKEEPING
from remotetensor.graph.ir.values import substitute


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def listing(dag: Dag, device: str, declined: Collection[Node]) -> str:
    """`declined` holds the nodes that a kernel has turned down while the graph ran."""
    names = {node: _Name(node.name or f"c{i}") for i, node in enumerate(dag.constants)}
    names |= {node: _Name(node.name) for node in dag.inputs}
    lines: list[str] = []
    fused = in_torch = 0
    for node in dag.nodes:
        if node.op == "laid_out":  # It copies only if a kernel chose other strides than torch's.
            names[node] = names[node["input"]]
        elif node.op in BOOKKEEPING and node.operands and node.info not in (int, float):
            # A view costs nothing, and goes by the name of what it views.
            names[node] = _Name(names[node.operands[0]].rstrip("'") + "'")
        elif node.op in BOOKKEEPING:
            names[node] = _Name("size")
        else:
            names[node] = _Name(f"%{len(lines)}")
            described = f": {node.info}" if isinstance(node.info, TensorInfo) else ""
            line = f"  {names[node]}{described} = {_call(node, names)}"
            if not node.op or node in declined:
                line += f"  # calls torch: {_reason(node)}"
                in_torch += 1
            elif node.fuses:
                line += f"  # fused: {', '.join(node.fuses)}"
                fused += 1
            lines.append(line)
    results = ", ".join(map(repr, substitute(dag.output.args, names.__getitem__)))
    counts = f"{len(lines) - in_torch} native ({fused} fused), {in_torch} in torch"
    return "\n".join([f"graph on {device}: {counts}", *lines, f"  return {results}"])


def _call(node: Node, names: dict[Node, _Name]) -> str:
    assert node.function
    args, kwargs = substitute((node.args, node.kwargs), names.__getitem__)
    shown: list[Any] = list(args)
    while shown and shown[-1] is None:
        shown.pop()
    words = [*map(repr, shown), *(f"{key}={x!r}" for key, x in kwargs.items() if x is not None)]
    writes = node.call and node.call.in_place
    return f"{node.op or name_of(node.function)}{'_' * bool(writes)}({', '.join(words)})".replace(
        "__(", "_("
    )


def _reason(node: Node) -> str:
    if node.call:
        return node.call.refusal or "the kernel declined these arguments"
    return "no native kernel for this call"

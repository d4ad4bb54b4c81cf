"""A compiled graph as text: one line for each kernel, and for each call of torch."""

from collections.abc import Mapping

from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.operations import BOOKKEEPING
from remotetensor.graph.ir.values import TensorInfo, substitute


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def listing(dag: Dag, device: str, declined: Mapping[Node, str]) -> str:
    """`declined` has the nodes that match an overload but that no kernel takes, with why."""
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
                reason = node.binding.fallback_reason or declined[node]
                line += f"  # calls torch: {reason}"
                in_torch += 1
            elif node.fuses:
                line += f"  # fused: {', '.join(node.fuses)}"
                fused += 1
            lines.append(line)
    results = ", ".join(map(repr, substitute(dag.output.call.args, names.__getitem__)))
    counts = f"{len(lines) - in_torch} native ({fused} fused), {in_torch} in torch"
    return "\n".join([f"graph on {device}: {counts}", *lines, f"  return {results}"])


def _call(node: Node, names: dict[Node, _Name]) -> str:
    args, kwargs = node.arguments_with(names.__getitem__)
    while args and args[-1] is None:
        args = args[:-1]
    words = [*map(repr, args), *(f"{key}={x!r}" for key, x in kwargs.items() if x is not None)]
    name = (node.op or node.call.name).removesuffix("_") + "_" * node.binding.in_place
    return f"{name}({', '.join(words)})"

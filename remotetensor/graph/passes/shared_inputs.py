"""Matmuls of one input, such as attention's three, become one matmul."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from remotetensor.backend import Device
from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.passes import discrete, epilogues, formulas
from remotetensor.graph.passes.fused_matmul import FusedMatmul
from remotetensor.graph.passes.matching import either_way, is_inner, is_op, is_tensor, names_of

# As many widths as a call's list of ints can hold.
_MOST_LAYERS = 8


def merge_matmuls(dag: Dag, device: Device | None = None) -> None:
    """Float weights are joined, so they must be constant."""
    for group in _groups(dag, device, _float_kind):
        weight, bias = _joined(dag, [node["weight"] for node in group]), None
        if given := next(filter(None, (node["bias"] for node in group)), None):
            bias = _joined(dag, [x["bias"] or _zeros(dag, given, x.shape[-1]) for x in group])
        _share_out(dag.add(_wide_info(group), F.linear, group[0]["input"], weight, bias), group)


def merge_quantized_matmuls(dag: Dag, device: Device | None = None) -> None:
    """Quantized weights are read where they lie. A lone matmul can then take an epilogue."""

    def is_native(node: Any) -> bool:
        is_matmul = is_op(node, "quantized_linear")
        return is_matmul and bool(discrete.takes(device, "fused_quantized_linear", node.operands))

    for node in dag.walk():
        for gate, up in either_way(node) if is_op(node, "mul") and _can_move(node) else ():
            if is_native(up) and _merge_gate(node, gate, up, device):
                break
    for group in _groups(
        dag, device, lambda x: _bias_kind(x) if is_native(x) else None, _MOST_LAYERS
    ):
        wide = dag.add(_wide_info(group), operations.fused_quantized_linear, *_layers(group))
        _share_out(wide, group)
    for node in dag.walk():
        if is_native(node):
            node.become(operations.fused_quantized_linear, *_layers([node]))


def _merge_gate(node: Node, gate: Any, up: Any, device: Device | None) -> bool:
    """`activation(linear(x)) * linear(x)` never stores its two factors apart."""
    if gate is up or not (is_tensor(gate) and is_inner(up, node, "quantized_linear")):
        return False
    steps = [node]
    while gate.feeds_only(steps[0]) and len(gate.operands) == 1 and _can_move(gate):
        steps.insert(0, gate)
        (gate,) = gate.operands
    if not is_inner(gate, steps[0], "quantized_linear") or gate["input"] is not up["input"]:
        return False
    is_alike = all((x.shape, x.dtype) == (up.shape, up.dtype) for x in (gate, *steps))
    if not is_alike or (gate["bias"] is None) != (up["bias"] is None):
        return False
    matmul = FusedMatmul(gate["input"], gate["packed"])
    if not all(epilogues.add_activation(matmul, x.operands[0], x, device) for x in steps[:-1]):
        return False
    node.fuses, node.origin = names_of(gate, up, *steps), gate.origin.shared_with([up.origin])
    options = {"activation": matmul.activation, "gated": True}
    node.become(operations.fused_quantized_linear, *_layers([gate, up]), **options)
    return True


def _can_move(node: Node) -> bool:
    return not (node.is_constant or node.inherits_layout) and formulas.is_fusible(node)


def _groups(
    dag: Dag, device: Device | None, kind_of: Callable[[Node], Any], most: int | None = None
) -> Iterator[list[Node]]:
    """Each set of matmuls of one input and kind, during a walk that has reached its first."""
    aliases = Aliases(dag)
    groups = defaultdict(list)
    for node in dag.walk():
        kind = None if node.is_constant else kind_of(node)
        # Each result becomes a slice of the wide one, with other strides than torch's.
        if (
            kind is not None
            and node not in aliases.observed
            and discrete.can_be_a_slice(device, node)
        ):
            groups[node["input"], node.epoch, kind].append(node)

    by_first = {group[0]: group[:most] for group in groups.values() if len(group) > 1}
    return (by_first[node] for node in dag.walk() if node in by_first)


def _float_kind(node: Node) -> Any:
    if not is_op(node, "linear") or node.rank == 0:
        return None
    weight, bias = node["weight"], node["bias"]
    has_plain_bias = bias is None or (bias.is_constant and bias.shape == node.shape[-1:])
    can_merge = weight.rank == 2 and weight.is_constant and has_plain_bias
    return weight.shape[1:] if can_merge else None


def _bias_kind(node: Node) -> Any:
    """Whether it has a bias. Its operands must be ready by the time that the group's first runs."""
    bias = node["bias"]
    return bias is not None if bias is None or bias.is_constant or bias.is_source else None


def _layers(group: list[Node]) -> tuple[Any, ...]:
    names = ("packed", "format", "rows", "bias")
    *matrices, biases = (tuple(x[name] for x in group) for name in names)
    return group[0]["input"], *matrices, biases if biases[0] else None


def _wide_info(group: list[Node]) -> TensorInfo:
    width = sum(node.shape[-1] for node in group)
    return group[0].tensor.reshaped((*group[0].shape[:-1], width))


def _share_out(wide: Node, group: list[Node]) -> None:
    wide.fuses = ("linear",) * len(group)
    wide.origin = wide.origin.shared_with(node.origin for node in group)
    start = 0
    for node in group:
        stop = start + node.shape[-1]
        node.become(operations.sliced, wide, wide.rank - 1, start, stop, 1)
        start = stop


def _joined(dag: Dag, pieces: list[Node]) -> Node:
    shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
    return dag.add(pieces[0].tensor.reshaped(shape), torch.cat, pieces)


def _zeros(dag: Dag, like: Node, size: int) -> Node:
    return dag.add(like.tensor.reshaped([size]), torch.Tensor.new_zeros, like, size)

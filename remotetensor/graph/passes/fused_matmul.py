"""A matmul or convolution with its epilogue, as the passes that rewrite one see it."""

import dataclasses
from typing import Any

import torch

from remotetensor.dispatch.call_info import Function
from remotetensor.graph.ir import operations
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import Size, TensorInfo
from remotetensor.graph.passes.folding import value_of
from remotetensor.graph.passes.matching import is_op

_EPILOGUE = ("bias", "scale", "residual", "activation", "inner_bias")
_LARGEST_FOLDED_SCALE = 2.0**15
_WEIGHT_RANKS = {
    f"{prefix}{name}": rank
    for name, rank in {"linear": 2, "conv2d": 4, "conv3d": 5}.items()
    for prefix in ("", "fused_")
}
_FUSED = {2: operations.fused_linear, 4: operations.fused_conv2d, 5: operations.fused_conv3d}


def can_be_folded(scale: Node) -> bool:
    """Multiplied into a bias or a weight, it must not overflow where their sum would not."""
    if not scale.is_constant or scale.dtype == torch.float16:
        return False
    return bool((value_of(scale).abs() < _LARGEST_FOLDED_SCALE).all())


def combined(dag: Dag, function: Function, a: Node | None, b: Node | None) -> Any:
    """`function(a, b)`, of the shape of `a`, or whichever of them there is."""
    if not (a and b):
        return a or b
    return dag.add(TensorInfo(a.shape, torch.promote_types(a.dtype, b.dtype)), function, a, b)


@dataclasses.dataclass
class FusedMatmul:
    """`activation((input x weight + inner_bias) * scale + bias + residual)`"""

    input: Node
    weight: Node
    bias: Node | None = None
    scale: Node | None = None
    residual: Node | None = None
    activation: str | None = None
    inner_bias: Node | None = None
    geometry: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A convolution's other arguments. Empty for a linear layer."""
    rows: int | None = None
    """Those of a quantized matrix, whose bytes are then the `weight`. It takes no scale."""
    format: int | None = None

    @property
    def channels(self) -> tuple[Size, ...]:
        """The shape of a bias."""
        return self.weight.shape[:1] if self.rows is None else (self.rows,)

    @property
    def op(self) -> str:
        """The operation that it is stored as."""
        return _FUSED[self.weight.rank].__name__ if self.rows is None else "fused_quantized_linear"

    @staticmethod
    def of(node: Any) -> "FusedMatmul | None":
        if is_op(node, "fused_quantized_linear") and len(node["rows"]) == 1:
            x, (packed,), (format,), (rows,), biases, *epilogue = node.binding.arguments.values()
            residual, activation, _ = epilogue
            bias = biases and biases[0]
            return FusedMatmul(
                x, packed, bias, None, residual, activation, rows=rows, format=format
            )
        if not is_op(node, *_WEIGHT_RANKS):
            return None
        given = dict(node.binding.arguments)
        geometry = {key: given.pop(key) for key in operations.GEOMETRY if key in given}
        matmul = FusedMatmul(**given, geometry=geometry)

        is_usual = (
            matmul.weight.rank == _WEIGHT_RANKS[node.op]
            and (matmul.input.rank == matmul.weight.rank or not geometry)
            and (matmul.bias is None or matmul.bias.shape == matmul.channels)
            and 0 not in matmul.input.shape + matmul.weight.shape
            and not isinstance(geometry.get("padding"), str)
        )
        return matmul if is_usual else None

    def store_in(self, node: Node) -> None:
        if self.rows is not None:
            layers = (self.weight,), (self.format,), (self.rows,), self.bias and (self.bias,)
            epilogue = {"residual": self.residual, "activation": self.activation}
            node.become(operations.fused_quantized_linear, self.input, *layers, **epilogue)
            return
        function = _FUSED[self.weight.rank]
        epilogue = {name: getattr(self, name) for name in _EPILOGUE}
        node.become(function, self.input, self.weight, **epilogue, **self.geometry)

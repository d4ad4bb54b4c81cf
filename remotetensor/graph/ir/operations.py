"""The functions that only graphs call, and their routes to the op table.

Each body is what the kernel computes, in torch. It runs when a device declines the kernel.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import device_for, native
from remotetensor.dispatch.call_info import Function
from remotetensor.dispatch.kernels import kernel
from remotetensor.graph.ir import programs
from remotetensor.weights.quantized import expert_kernels, kernels

_TORCH_VIEWS = """
    view view_as reshape reshape_as flatten unflatten expand expand_as permute transpose squeeze
    unsqueeze narrow select unfold detach split chunk unbind
"""
VIEWS = frozenset((*_TORCH_VIEWS.split(), "slice", "pick"))
_CASTS = "to type type_as float double half bfloat16 long int short char byte bool"
CASTS = frozenset(_CASTS.split())
GEOMETRY = ("stride", "padding", "dilation", "groups")
SIZE_ARITHMETIC: dict[Function, str] = {
    operator.add: "size_add",
    operator.sub: "size_sub",
    operator.mul: "size_mul",
    operator.floordiv: "size_floordiv",
    operator.mod: "size_mod",
    torch.sym_max: "size_max",
    torch.sym_min: "size_min",
    torch.sym_sum: "size_sum",
}
# Neither a profile nor a printed graph shows these.
BOOKKEEPING = VIEWS | {"size", "numel", "item", *SIZE_ARITHMETIC.values()}

_ONLY_IN_GRAPHS = "size numel item histc repeat_interleave roll"
for _name in (*_TORCH_VIEWS.split(), *_ONLY_IN_GRAPHS.split()):
    for _function in filter(None, (getattr(home, _name, None) for home in (torch, Tensor))):
        native.route_in_graphs(_function, _name, _name)
for _function, _name in (SIZE_ARITHMETIC | {operator.getitem: "pick"}).items():
    native.route_in_graphs(_function, _name, _name)


def routed(op: str, reported: str | None = None) -> Callable[[Function], Function]:
    def route(function: Function) -> Function:
        native.route_in_graphs(function, op, reported or op)
        return function

    return route


@routed("slice")
def sliced(input: Tensor, dim: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return input[(slice(None),) * dim + (slice(start, stop, step),)]


@routed("index", "getitem")
def indexed(input: Tensor, dim: int, indices: Sequence[Tensor]) -> Tensor:
    """Indexes consecutive dimensions, from `dim` on, by tensors."""
    return input[(slice(None),) * dim + tuple(indices)]


@routed("append", "cat")
def appended(input: Tensor, rows: Tensor, dim: int) -> Tensor:
    """The kernel writes only the new rows, where `input` has room after it."""
    return torch.cat((input, rows), dim)


@routed("integer_range", "arange")
def integer_range(like: Tensor, start: int, end: int, step: int) -> Tensor:
    return torch.arange(start, end, step, device=like.device)


@routed("sort_integers", "sort")
def sorted_integers(input: Tensor) -> Any:
    return torch.sort(input)


@routed("attention_over_cache", "scaled_dot_product_attention")
def attention_over_cache(*args: Any, **kwargs: Any) -> Tensor:
    """The kernel does not read the keys and values that the mask hides at either end."""
    return F.scaled_dot_product_attention(*args, **kwargs)


@routed("laid_out", "contiguous")
def laid_out(input: Tensor, order: Sequence[int]) -> Tensor:
    """Dense, with its dimensions in `order` from the outermost."""
    return input.permute(*order).contiguous().permute([order.index(i) for i in range(len(order))])


@routed("row_program", "fused")
def row_program(
    inputs: Sequence[Tensor], program: str, dtype: torch.dtype, per_row: bool
) -> Tensor:
    """`per_row` says that the last dimension of the result is 1, though the inputs' is not."""
    return programs.evaluate(program, inputs).to(dtype, copy=True)


_fused_rows = kernel("fused_rows", "fused")


def _activated(x: Tensor, program: str) -> Tensor:
    """A device that has left a large matmul to torch may still have a kernel for this."""
    result = NotImplemented
    if device_for([x]).is_discrete:
        with disable_torch_function():
            result = _fused_rows([x], program, out=torch.empty_like(x))
    return programs.evaluate(program, [x]) if result is NotImplemented else result


def _finish(out: Tensor, channels: Sequence[int], **epilogue: Any) -> Tensor:
    result, activation = out, epilogue["activation"]
    for name, apply in (("inner_bias", torch.add), ("scale", torch.mul), ("bias", torch.add)):
        if (vector := epilogue.get(name)) is not None:
            result = apply(result, vector.view(channels))
    result = result if epilogue["residual"] is None else result + epilogue["residual"]
    return (_activated(result, activation) if activation else result).to(out.dtype)


@routed("fused_linear", "linear")
def fused_linear(input: Tensor, weight: Tensor, **epilogue: Any) -> Tensor:
    """`activation((input @ weight.T + inner_bias) * scale + bias + residual)`"""
    bias = epilogue.get("bias")
    is_plain = bias is not None and bias.dtype == input.dtype and epilogue.get("scale") is None
    product = F.linear(input, weight, epilogue.pop("bias") if is_plain else None)
    return _finish(product, [-1], **epilogue)


@routed("fused_conv2d", "conv2d")
def fused_conv2d(input: Tensor, weight: Tensor, **given: Any) -> Tensor:
    geometry = {name: given.pop(name) for name in GEOMETRY}
    return _finish(F.conv2d(input, weight, **geometry), [-1, 1, 1], **given)


@routed("fused_conv3d", "conv3d")
def fused_conv3d(input: Tensor, weight: Tensor, **given: Any) -> Tensor:
    geometry = {name: given.pop(name) for name in GEOMETRY}
    return _finish(F.conv3d(input, weight, **geometry), [-1, 1, 1, 1], **given)


@routed("group_norm", "instance_norm")
def normalized_channels(
    input: Tensor, channels: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Instance norm, whose kernel keeps the input's layout."""
    return F.instance_norm(input, weight=weight, bias=bias, eps=eps)


@routed("quantized_linear", "linear")
def quantized_linear(
    input: Tensor, packed: Tensor, format: int, rows: int, bias: Tensor | None
) -> Any:
    return kernels.linear_operator(input, packed, format, rows, bias)


@routed("fused_quantized_linear", "linear")
def fused_quantized_linear(
    input: Tensor,
    packed: Sequence[Tensor],
    formats: Sequence[int],
    rows: Sequence[int],
    biases: Sequence[Tensor] | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
) -> Tensor:
    """The matmuls of several layers, side by side, and then the epilogue.

    Or, if `gated`, the first of two with the activation, times the second.
    """
    each_bias: Sequence[Tensor | None] = biases or [None for _ in rows]
    layers = zip(packed, formats, rows, each_bias, strict=True)
    outputs = [quantized_linear(input, *layer) for layer in layers]
    up = outputs.pop() if gated else None
    joined = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    out = _finish(joined, [-1], residual=residual, activation=activation)
    return out if up is None else out * up


@routed("quantized_experts", "grouped_mm")
def quantized_grouped_mm(*operands: Any) -> Any:
    return expert_kernels.over_columns(*operands)


@routed("quantized_experts", "bmm")
def quantized_bmm(*operands: Any) -> Any:
    return expert_kernels.over_columns(*operands)


@routed("quantized_embedding", "embedding")
def quantized_embedding(
    input: Tensor, packed: Tensor, format: int, rows: int, cols: int, dtype: torch.dtype
) -> Any:
    return kernels.embedding_operator(input, packed, format, rows, cols, dtype)


def _only_native(op: str, reported: str) -> Function:
    def function(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"a frozen graph's {reported} cannot read one of its operands, which may be "
            "misaligned, lazily negated or a tensor subclass: clone it first"
        )

    function.__name__ = op
    return routed(op, reported)(function)


# Their weights are in layouts that only the kernels know.
pack_linear = _only_native("pack_linear", "linear")
pack_conv2d = _only_native("pack_conv2d", "conv2d")
packed_linear = _only_native("packed_linear", "linear")
packed_conv2d = _only_native("packed_conv2d", "conv2d")

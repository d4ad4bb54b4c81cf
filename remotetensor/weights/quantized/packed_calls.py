"""The calls that use a quantized weight as it is: matmuls and look-ups.

csrc/bindings/weights.cpp knows which calls suit a weight, and runs the usual ones by itself. They
come here when they need a gradient, have a handler, span devices or are watched. `cls` is
`QuantizedWeight`, which lists them.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.modes import (
    dispatch_mode_count,
    enable_torch_function,
    is_watched,
    without_gradients,
)
from remotetensor._torch.tensors import to_copy
from remotetensor.backend import device_for, native
from remotetensor.core import storage
from remotetensor.core.tensor import ORDINARY_TYPES, RemoteTensor, as_remote
from remotetensor.dispatch.autograd.support import (
    Formula,
    are_on_host,
    formulas_are_safe,
    runs_kernels,
    without_autocast,
)
from remotetensor.dispatch.call_info import Function
from remotetensor.dispatch.kernels import Kernel, kernel
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.layout import Layout
from remotetensor.weights.quantized import kernels
from remotetensor.weights.quantized.packing import FLOATS, PANEL_ROWS

aten = torch.ops.aten

# `F.embedding` passes on all of its options, and only such a call is known for a lookup.
PLAIN_LOOKUP = {
    "padding_idx": None,
    "max_norm": None,
    "norm_type": 2.0,
    "scale_grad_by_freq": False,
    "sparse": False,
}
_INDICES = (torch.int64, torch.int32)
# Without its kernel, the backward pass dequantizes this many weights at a time.
_SLAB_WEIGHTS = 1 << 22

_backward = kernel("quantized_linear_backward", "linear_backward")


class _QuantizedMatmul(Formula):
    """The gradients are those of a matmul with the dequantized weight."""

    @staticmethod
    def forward(
        ctx: Any,
        result: Callable[[], Tensor],
        input: Tensor,
        packed: Tensor,
        format: int,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.format, ctx.cols = format, input.size(-1)
        return result()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (packed,) = ctx.saved_tensors
        grad_input = grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_input = _input_gradient(grad, packed, ctx.format, ctx.cols)
        if ctx.needs_input_grad[4]:
            grad_bias = _as_rows(grad).sum(0)
        return None, grad_input, None, None, grad_bias


def _as_rows(grad: Tensor) -> Tensor:
    return as_remote(grad).reshape(grad.shape[:-1].numel(), grad.size(-1))


def _input_gradient(grad: Tensor, packed: Tensor, format: int, cols: int) -> Any:
    if runs_kernels() and are_on_host(grad, packed):
        found = _backward(grad, packed, format, cols)
        if found is not NotImplemented:
            return found
    panels = max(1, _SLAB_WEIGHTS // (PANEL_ROWS * cols))
    slabs = zip(packed.split(panels), _as_rows(grad).split(panels * PANEL_ROWS, 1), strict=True)
    total: Any = None
    for slab, columns in slabs:
        weight = kernels.dequantize_operator(slab, format, columns.size(1), cols, grad.dtype)
        part = columns.mm(weight)
        total = part if total is None else total.float() + part
    return total.to(grad.dtype).view(*grad.shape[:-1], cols)


def _matmul_kernel(name: str) -> Kernel:
    def with_gradient(
        input: Tensor, packed: Tensor, format: int, rows: int, bias: Any, *checks: Any
    ) -> Any:
        if not formulas_are_safe():
            return NotImplemented
        result = without_gradients(run, input, packed, format, rows, bias, *checks)
        if result is NotImplemented:
            return result
        return _QuantizedMatmul.apply(lambda: result, input, packed, format, bias)

    run = kernel("quantized_linear", name, with_gradient)
    return run


def _on_bytes(function: Function, run: Kernel, cls: Any, *args: Any, **kwargs: Any) -> Any:
    operands = native.packed_operands(function, args, kwargs)
    return NotImplemented if operands is None else run(*operands)


def _by_operator(
    input: Tensor,
    packed: Tensor,
    format: int,
    rows: int,
    bias: Tensor | None,
    cols: int,
    dtype: torch.dtype,
) -> Any:
    """A recorded operator cannot decline when it runs, so its operands are checked here."""
    fits = input.dim() > 0 and input.size(-1) == cols and (bias is None or bias.shape == (rows,))
    if not fits or not all(
        not isinstance(x, WrappedWeight)
        and storage.has_ordinary_memory(x)
        and (x.dtype, x.device) == (dtype, packed.device)
        for x in (input, bias)
        if x is not None
    ):
        return NotImplemented
    return kernels.linear_operator(input, packed, format, rows, bias)


def _matmul(
    function: Function, run: Kernel, rank: int | None, cls: Any, *args: Any, **kwargs: Any
) -> Any:
    """The weight is either operand. The other has this rank, if one is given."""
    if kwargs or len(args) != 2 or type(args[0]) is not cls:
        return _on_bytes(function, run, cls, *args, **kwargs)
    weight, other = args
    if run is not _by_operator and type(other) not in ORDINARY_TYPES:
        return NotImplemented  # Its transpose would be a plain tensor, and its class lose its turn.
    if not _is_dense(other) or other.dim() == 0 or rank not in (None, other.dim()):
        return NotImplemented
    if other.dim() == 1:
        return _on_bytes(F.linear, run, cls, other, weight)
    result = _on_bytes(F.linear, run, cls, other.mT, weight)
    if result is NotImplemented:
        return result
    with nullcontext() if run is _by_operator else enable_torch_function():
        return result.mT.contiguous()


def _is_dense(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and not isinstance(value, WrappedWeight)
    return is_plain and storage.has_ordinary_memory(value)


def _bmm(cls: Any, *operands: Tensor) -> Any:
    """For some strides of its other operand, torch's matmul expands the weight into a batch."""
    first, second = operands
    if first.dim() != 3 or second.dim() != 3 or not 0 < first.size(0) == second.size(0):
        return NotImplemented
    weights = second if isinstance(second, WrappedWeight) else first
    if weights.size(0) > 1 and weights.stride(0) != 0:
        return NotImplemented
    matrices = (x[0] if x is weights else x for x in operands)
    return _matmul(torch.matmul, _by_operator, None, cls, *matrices)


def _look_up(run: Kernel, cls: Any, weight: Any, input: Any, padding: Any = None, *_: Any) -> Any:
    if not _is_dense(input) or input.dtype not in _INDICES:
        return NotImplemented
    options = PLAIN_LOOKUP | {"padding_idx": padding}
    return _on_bytes(F.embedding, run, cls, input, weight, **options)


def _index(run: Kernel, cls: Any, weight: Any, indices: list[Tensor | None]) -> Any:
    """`weight[index]`, whose result has the layouts of both."""
    index: Any = indices[0] if len(indices) == 1 and weight.dim() == 2 else None
    if not (_is_dense(index) and index.dtype in _INDICES and weight.is_contiguous()):
        return NotImplemented
    steps = [x for x, size in zip(index.stride(), index.shape, strict=True) if x and size > 1]
    if index.device != weight.device or steps != sorted(steps, reverse=True):
        return NotImplemented
    rows = torch.where(index < 0, index.long() + weight.size(0), index)
    return _look_up(run, cls, weight, rows)


def _get_item(cls: Any, weight: Any, index: Any) -> Any:
    """Spares the usual case the way through torch's operators. A 0-d index gives a view."""
    is_usual = type(weight) is cls and type(index) in ORDINARY_TYPES and not is_watched()
    if not (is_usual and index.dim() and device_for([weight, index]).is_host):
        return NotImplemented
    return _index(kernels.embedding, cls, weight, [index])


def _index_select(cls: Any, weight: Any, dim: int, index: Tensor) -> Any:
    if dim not in (0, -2) or index.dim() != 1:
        return NotImplemented
    return _look_up(kernels.embedding_operator, cls, weight, index)


def _converted(cls: Any, weight: Any, **options: Any) -> Any:
    """`Module.to(dtype)` leaves the weight quantized: only what it dequantizes to changes."""
    dtype = options.get("dtype") or weight.dtype
    if type(weight) is not cls or dtype not in FLOATS:
        return NotImplemented
    if (options.get("device") or weight.device) != weight.device:
        return NotImplemented
    if options.get("memory_format") not in (None, torch.preserve_format):
        return NotImplemented
    layout = Layout.of(weight)._replace(offset=0, dtype=dtype)
    if type(weight.packed) is RemoteTensor and not dispatch_mode_count():
        return weight.pass_attributes_to(weight.copied().shallow_copy(layout))
    return weight.pass_attributes_to(weight.shallow_copy(layout, packed=weight.packed.clone()))


def _matmuls(name: str, rank: int | None, *functions: Function) -> dict[Function, Kernel]:
    run = _matmul_kernel(name)
    return {function: partial(_matmul, function, run, rank) for function in functions}


FUNCTIONS: dict[Any, Kernel] = {
    F.linear: partial(_on_bytes, F.linear, _matmul_kernel("linear")),
    F.embedding: partial(_on_bytes, F.embedding, kernels.embedding),
    Tensor.__getitem__: _get_item,
    **dict.fromkeys(
        [torch.addmm, Tensor.addmm], partial(_on_bytes, torch.addmm, _matmul_kernel("addmm"))
    ),
    **_matmuls("mv", 1, torch.mv, Tensor.mv),
    **_matmuls("mm", 2, torch.mm, Tensor.mm),
    **_matmuls("matmul", None, torch.matmul, Tensor.matmul, Tensor.__matmul__),
}
OPERATORS: dict[Any, Kernel] = {
    aten.linear.default: partial(_on_bytes, F.linear, _by_operator),
    aten.addmm.default: partial(_on_bytes, torch.addmm, _by_operator),
    aten.mv.default: partial(_matmul, torch.mv, _by_operator, 1),
    aten.mm.default: partial(_matmul, torch.mm, _by_operator, 2),
    aten.bmm.default: _bmm,
    aten.embedding.default: partial(_look_up, kernels.embedding_operator),
    aten.index.Tensor: partial(_index, kernels.embedding_operator),
    aten.index_select.default: _index_select,
    to_copy: _converted,
}

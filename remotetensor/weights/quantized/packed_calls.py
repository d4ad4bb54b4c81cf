"""The calls that use a quantized weight as it is: matmuls and look-ups.

`cls` is `QuantizedWeight`, which lists them. Only a frozen weight is served: writing a trainable
tensor into one makes it need a gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.modes import dispatch_mode_count
from remotetensor._torch.tensors import to_copy
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, as_remote
from remotetensor.dispatch.autograd.support import formulas_are_safe, without_autocast
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.layout import Layout
from remotetensor.weights.quantized import kernels
from remotetensor.weights.quantized.kernels import Kernel
from remotetensor.weights.quantized.packing import FLOATS, PANEL_ROWS

aten = torch.ops.aten

_INDICES = (torch.int64, torch.int32)
# The backward pass dequantizes this many weights at a time.
_SLAB_WEIGHTS = 1 << 22


class _QuantizedMatmul(torch.autograd.Function):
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
        flat = as_remote(grad).reshape(grad.shape[:-1].numel(), grad.size(-1))
        grad_input = None
        if ctx.needs_input_grad[1]:
            panels = max(1, _SLAB_WEIGHTS // (PANEL_ROWS * ctx.cols))
            slabs = zip(packed.split(panels), flat.split(panels * PANEL_ROWS, 1), strict=True)
            total: Any = None
            for slab, columns in slabs:
                weight = kernels.dequantize_operator(
                    slab, ctx.format, columns.size(1), ctx.cols, grad.dtype
                )
                part = columns.mm(weight)
                total = part if total is None else total.float() + part
            grad_input = total.to(grad.dtype).view(*grad.shape[:-1], ctx.cols)
        return None, grad_input, None, None, flat.sum(0) if ctx.needs_input_grad[4] else None


def _matmul_kernel(name: str) -> Kernel:
    def with_gradient(
        input: Tensor, packed: Tensor, format: int, rows: int, bias: Any, *checks: Any
    ) -> Any:
        if not formulas_are_safe():
            return NotImplemented
        with torch.no_grad():
            result = run(input, packed, format, rows, bias, *checks)
        if result is NotImplemented:
            return result
        return _QuantizedMatmul.apply(lambda: result, input, packed, format, bias)

    run = kernels.kernel("quantized_linear", name, with_gradient)
    return run


def _multiply(
    run: Kernel, transposed: bool, cls: Any, input: Any, weight: Any, bias: Any = None, **more: Any
) -> Any:
    """input @ weight + bias if `transposed`, and otherwise as `F.linear`."""
    if more or type(weight) is not cls or weight.requires_grad or weight.transposed != transposed:
        return NotImplemented
    format, rows, cols, dtype = weight.matrix
    return run(input, weight.packed, format, rows, bias, cols, dtype)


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


def _matmul(run: Kernel, rank: int | None, cls: Any, *args: Any, **more: Any) -> Any:
    if more or len(args) != 2 or (rank and args[0].dim() != rank):
        return NotImplemented
    return _multiply(run, True, cls, *args)


def _addmm(run: Kernel, cls: Any, *args: Any, beta: Any = 1, alpha: Any = 1, **more: Any) -> Any:
    if more or len(args) != 3 or beta != 1 or alpha != 1 or args[1].dim() != 2:
        return NotImplemented
    return _multiply(run, True, cls, args[1], args[2], args[0])


def _bmm(cls: Any, input: Tensor, weights: Tensor) -> Any:
    """For some strides of the input, torch's matmul expands the weight into a batch."""
    if input.dim() != 3 or weights.dim() != 3 or not 0 < input.size(0) == weights.size(0):
        return NotImplemented
    if weights.size(0) > 1 and weights.stride(0) != 0:
        return NotImplemented
    return _multiply(_by_operator, True, cls, input, weights[0])


def _look_up(run: Kernel, cls: Any, weight: Any, input: Any, padding: Any = 0, *_: Any) -> Any:
    if type(weight) is not cls or weight.requires_grad or weight.transposed:
        return NotImplemented
    format, rows, cols, dtype = weight.matrix
    is_index = isinstance(input, Tensor) and input.dtype in _INDICES and not input.is_nested
    if not is_index or not -rows <= (padding or 0) < rows:
        return NotImplemented
    return run(input, weight.packed, format, rows, cols, dtype)


def _embedding(cls: Any, input: Any, weight: Any, **options: Any) -> Any:
    """`F.embedding` passes on all of its options, by keyword."""
    if options["max_norm"] is not None:
        return NotImplemented
    return _look_up(kernels.embedding, cls, weight, input, options["padding_idx"])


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


FUNCTIONS: dict[Any, Kernel] = {
    F.linear: partial(_multiply, _matmul_kernel("linear"), False),
    F.embedding: _embedding,
    **dict.fromkeys([torch.addmm, Tensor.addmm], partial(_addmm, _matmul_kernel("addmm"))),
    **dict.fromkeys([torch.mm, Tensor.mm], partial(_matmul, _matmul_kernel("mm"), 2)),
    **dict.fromkeys(
        [torch.matmul, Tensor.matmul, Tensor.__matmul__],
        partial(_matmul, _matmul_kernel("matmul"), None),
    ),
}
OPERATORS: dict[Any, Kernel] = {
    aten.linear.default: partial(_multiply, _by_operator, False),
    aten.addmm.default: partial(_addmm, _by_operator),
    aten.mm.default: partial(_matmul, _by_operator, 2),
    aten.bmm.default: _bmm,
    aten.embedding.default: partial(_look_up, kernels.embedding_operator),
    to_copy: _converted,
}

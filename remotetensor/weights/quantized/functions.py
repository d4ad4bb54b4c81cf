"""The calls that use a quantized weight as it is: products and look-ups."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch import dispatch_mode_count, to_copy
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, as_remote
from remotetensor.dispatch.autograd.support import formulas_are_safe, without_autocast
from remotetensor.weights import Layout, WrappedWeight
from remotetensor.weights.quantized import kernels
from remotetensor.weights.quantized.kernels import Kernel
from remotetensor.weights.quantized.packing import FLOATS, PANEL_ROWS
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight

aten = torch.ops.aten

# The backward pass dequantizes this many weights at a time.
_SLAB_WEIGHTS = 1 << 22


class _Product(torch.autograd.Function):
    """The gradients are those of a product with the dequantized weight."""

    @staticmethod
    def forward(
        ctx: Any, result: Callable[[], Tensor], input: Tensor, packed: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.cols = input.size(-1)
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
                weight = kernels.dequantize_operator(slab, columns.size(1), ctx.cols, grad.dtype)
                part = columns.mm(weight)
                total = part if total is None else total.float() + part
            grad_input = total.to(grad.dtype).view(*grad.shape[:-1], ctx.cols)
        return None, grad_input, None, flat.sum(0) if ctx.needs_input_grad[3] else None


def _product_kernel(name: str) -> Kernel:
    def with_gradient(input: Tensor, packed: Tensor, rows: int, bias: Any, *checks: Any) -> Any:
        if not formulas_are_safe():
            return NotImplemented
        with torch.no_grad():
            result = run(input, packed, rows, bias, *checks)
        if result is NotImplemented:
            return result
        return _Product.apply(lambda: result, input, packed, bias)

    run = kernels.kernel("quantized_linear", name, with_gradient)
    return run


def _is_frozen(weight: Any) -> bool:
    """Writing a trainable tensor into a quantized weight makes it need a gradient."""
    return type(weight) is QuantizedWeight and not weight.requires_grad


def _multiply(run: Kernel, input: Any, weight: Any, bias: Any, transposed: bool) -> Any:
    """input @ weight + bias if `transposed`, and otherwise input @ weight.T + bias."""
    if not _is_frozen(weight) or weight.transposed != transposed:
        return NotImplemented
    rows, cols, dtype = weight.matrix
    return run(input, weight.packed, rows, bias, cols, dtype)


def _by_operator(
    input: Tensor, packed: Tensor, rows: int, bias: Tensor | None, cols: int, dtype: torch.dtype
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
    return kernels.linear_operator(input, packed, rows, bias)


def _linear(run: Kernel) -> Kernel:
    return lambda input, weight, bias=None, **more: (
        NotImplemented if more else _multiply(run, input, weight, bias, False)
    )


def _matmul(run: Kernel, rank: int | None = None) -> Kernel:
    def matmul(*args: Any, **more: Any) -> Any:
        if more or len(args) != 2 or (rank and args[0].dim() != rank):
            return NotImplemented
        return _multiply(run, args[0], args[1], None, True)

    return matmul


def _addmm(run: Kernel) -> Kernel:
    def addmm(*args: Any, beta: Any = 1, alpha: Any = 1, **more: Any) -> Any:
        if more or len(args) != 3 or beta != 1 or alpha != 1 or args[1].dim() != 2:
            return NotImplemented
        return _multiply(run, args[1], args[2], args[0], True)

    return addmm


def _bmm(input: Tensor, weights: Tensor) -> Any:
    """For some strides of the input, torch's matmul expands the weight into a batch."""
    if input.dim() != 3 or weights.dim() != 3 or not 0 < input.size(0) == weights.size(0):
        return NotImplemented
    if weights.size(0) > 1 and weights.stride(0) != 0:
        return NotImplemented
    return _multiply(_by_operator, input, weights[0], None, True)


def _look_up(run: Kernel, index: Any, weight: Any) -> Any:
    if not _is_frozen(weight) or weight.transposed or not isinstance(index, Tensor):
        return NotImplemented
    if index.dtype not in (torch.int64, torch.int32) or index.is_nested:
        return NotImplemented
    return run(index, weight.packed, *weight.matrix)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: Any,
    **__: Any,
) -> Any:
    if type(weight) is not QuantizedWeight or max_norm is not None:
        return NotImplemented
    if not -weight.matrix[0] <= (padding_idx or 0) < weight.matrix[0]:
        return NotImplemented
    return _look_up(kernels.embedding, input, weight)


def _converted(weight: Tensor, **options: Any) -> Any:
    """`Module.to(dtype)` leaves the weight quantized: only what it dequantizes to changes."""
    dtype = options.get("dtype") or weight.dtype
    if type(weight) is not QuantizedWeight or dtype not in FLOATS:
        return NotImplemented
    if (options.get("device") or weight.device) != weight.device:
        return NotImplemented
    if options.get("memory_format") not in (None, torch.preserve_format):
        return NotImplemented
    layout = Layout.of(weight)._replace(offset=0, dtype=dtype)
    if type(weight.packed) is RemoteTensor and not dispatch_mode_count():
        return weight.hand_on(weight.copied().twin(layout))
    return weight.hand_on(weight.twin(layout, packed=weight.packed.clone()))


def install() -> None:
    matmul, mm, addmm = map(_product_kernel, ("matmul", "mm", "addmm"))
    QuantizedWeight.FUNCTIONS = {
        F.linear: _linear(_product_kernel("linear")),
        F.embedding: _embedding,
        **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm(addmm)),
        **dict.fromkeys([torch.mm, Tensor.mm], _matmul(mm, rank=2)),
        **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul(matmul)),
    }
    QuantizedWeight.OPERATORS = {
        aten.linear.default: _linear(_by_operator),
        aten.addmm.default: _addmm(_by_operator),
        aten.mm.default: _matmul(_by_operator, rank=2),
        aten.bmm.default: _bmm,
        aten.embedding.default: lambda weight, index, *_: _look_up(
            kernels.embedding_operator, index, weight
        ),
        to_copy: _converted,
    }

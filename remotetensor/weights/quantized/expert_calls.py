"""The matmuls that use a quantized stack of experts as it is, or a view or a selection of one.

They all end in `bmm` or `grouped_mm`, which are served as operators. So autograd has torch's own
formulas, and those multiply by the stack again.
"""

import math
import string
from typing import Any, NamedTuple

import torch
from torch import Tensor

from remotetensor._torch.modes import enable_torch_function, jit_tracing
from remotetensor._torch.tensors import grouped_mm, grouped_mm_function
from remotetensor.core import storage
from remotetensor.core.tensor import ORDINARY_TYPES
from remotetensor.dispatch.kernels import Kernel
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.layout import Layout, dense_strides
from remotetensor.weights.quantized import expert_kernels

aten = torch.ops.aten


class _Experts(NamedTuple):
    """The matrices on the right of a matmul."""

    stack: Any
    over_columns: bool
    """Whether it sums along their blocks."""
    chosen: Tensor | None = None
    """Which of the stack's they are, unless they are all of them, in order."""

    def flipped(self) -> "_Experts":
        return self._replace(over_columns=not self.over_columns)

    def numbers(self) -> Tensor:
        packed = self.stack.packed
        return (
            torch.arange(len(packed), device=packed.device) if self.chosen is None else self.chosen
        )


def _experts_in(weight: Any) -> _Experts | None:
    if not isinstance(weight, WrappedWeight) or weight.dim() < 3:
        return None
    whole: Any = weight if hasattr(weight, "packed") else weight.whole()
    stack = getattr(whole, "stack", whole)
    if not hasattr(stack, "packed") or stack.dim() != 3:
        return None
    experts = _Experts(stack, stack.transposed, getattr(whole, "chosen", None))
    if whole is weight:
        return experts
    if (found := Layout.of(weight).among_matrices(Layout.of(whole))) is None:
        return None
    if found.places != (whole.shape[:-2], dense_strides(whole.shape[:-2]), 0):
        experts = experts._replace(chosen=experts.numbers().as_strided(*found.places))
    return experts.flipped() if found.is_transposed else experts


def _is_input(x: Any, experts: _Experts) -> bool:
    """A recorded operator cannot decline when it runs, so its operands are checked first."""
    _, rows, cols, dtype = experts.stack.matrix
    return (
        isinstance(x, Tensor)
        and not isinstance(x, WrappedWeight)
        and storage.has_ordinary_memory(x)
        and x.dim() > 1
        and (x.dtype, x.device) == (dtype, experts.stack.device)
        and x.size(-1) == (cols if experts.over_columns else rows)
    )


def _multiply(input: Tensor, experts: _Experts, offs: Tensor | None = None) -> Any:
    stack, over_columns, chosen = experts
    format, rows, cols, _ = stack.matrix
    order = None if stack.order is None else _orders_for(input, experts, offs)
    if over_columns:
        input = input if order is None else input.gather(-1, order)
        return expert_kernels.over_columns(input, stack.packed, format, rows, offs, chosen)
    out = expert_kernels.over_rows(input, stack.packed, format, cols, offs, chosen)
    return out if order is None else out.scatter(-1, order, out)


def _orders_for(input: Tensor, experts: _Experts, offs: Tensor | None) -> Any:
    """For each row of the input, the order in which its expert's columns are stored."""
    order = experts.stack.order
    if offs is None:
        return order[experts.numbers()].unsqueeze(1).expand(-1, input.size(1), -1)
    return order[
        torch.bucketize(torch.arange(len(input), device=input.device), offs[:-1], right=True)
    ]


def _grouped_operands(
    input: Any = None,
    mat2: Any = None,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    **more: Any,
) -> tuple[Tensor, _Experts, Tensor] | None:
    experts = _experts_in(mat2)
    if more or bias is not None or experts is None or experts.chosen is not None:
        return None
    has_ends = isinstance(offs, Tensor) and (offs.shape, offs.dtype) == (
        mat2.shape[:1],
        torch.int32,
    )
    fits = _is_input(input, experts) and input.dim() == 2 and out_dtype in (None, input.dtype)
    return (input, experts, offs) if has_ends and fits and mat2.dim() == 3 else None


def _grouped_mm(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if operands := _grouped_operands(*args, **kwargs):
        return _multiply(*operands)
    return _bmm(cls, *args) if len(args) == 2 and not kwargs else NotImplemented


def _grouped_mm_directly(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Saves a decoded token the way through torch's dispatcher."""
    if not (operands := _grouped_operands(*args, **kwargs)):
        return NotImplemented
    input, (stack, over_columns, _), offs = operands
    needs_gradient = stack.requires_grad or (input.requires_grad and torch.is_grad_enabled())
    if needs_gradient or not over_columns or stack.order is not None:
        return NotImplemented
    format, rows, _, _ = stack.matrix
    return expert_kernels.multiply(input, stack.packed, format, rows, offs, None)


def _bmm(cls: Any, first: Tensor, second: Tensor) -> Any:
    if first.dim() != 3 or second.dim() != 3 or first.size(0) != second.size(0):
        return NotImplemented
    if (experts := _experts_in(second)) and _is_input(first, experts):
        return _multiply(first, experts)
    if (experts := _experts_in(first)) and _is_input(second.mT, experts.flipped()):
        out = _multiply(second.mT, experts.flipped()).mT
        return out.flatten(1).view(out.shape)
    return NotImplemented


def _baddbmm(cls: Any, bias: Tensor, *operands: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta != 1 or alpha != 1 or bias.dtype != operands[0].dtype:
        return NotImplemented
    out = _bmm(cls, *operands)
    return out if out is NotImplemented else out + bias.expand_as(out)


def _frozen_experts_in(weight: Any) -> _Experts | None:
    """TorchScript's tracer would keep the sizes and the indices of this one call."""
    experts = _experts_in(weight)
    return None if experts is None or weight.requires_grad or jit_tracing() else experts


def _broadcast(input: Tensor, experts: _Experts) -> Tensor:
    """`input @ experts`. Torch would copy the matrices to broadcast them."""
    stack, over_columns, chosen = experts
    numbers = experts.numbers()
    spread, _ = torch.broadcast_tensors(numbers, numbers.new_empty(input.shape[:-2]))
    batch = spread.shape
    with enable_torch_function():
        if chosen is not None or spread.numel() != numbers.numel():
            stack = stack[spread.flatten()]
        flat = input.expand(*batch, -1, -1).reshape(batch.numel(), *input.shape[-2:])
        out = torch.bmm(flat, stack if experts.stack.transposed == over_columns else stack.mT)
        return out.view(*batch, *out.shape[1:])


def _matmul(cls: Any, *args: Any, **more: Any) -> Any:
    if more or len(args) != 2 or not all(type(x) in ORDINARY_TYPES or _experts_in(x) for x in args):
        return NotImplemented
    first, second = args
    if (experts := _frozen_experts_in(second)) and _is_input(first, experts):
        return _broadcast(first, experts)
    if (experts := _frozen_experts_in(first)) and second.dim() > 1:
        with enable_torch_function():
            flipped = second.mT
        if _is_input(flipped, experts.flipped()):
            out = _broadcast(flipped, experts.flipped())
            with enable_torch_function():
                return out.mT.contiguous()
    return NotImplemented


def _einsum(cls: Any, equation: Any, *operands: Any) -> Any:
    """Of an input and experts, one of whose matrices' dimensions is summed and the other kept."""
    if len(operands) != 2 or not isinstance(equation, str) or equation.count(",") != 1:
        return NotImplemented
    given, arrow, kept = equation.replace(" ", "").partition("->")
    terms = sorted(
        zip(operands, given.split(","), strict=False),
        key=lambda x: type(x[0]) not in ORDINARY_TYPES,
    )
    (input, ours), (weight, theirs) = terms
    if (
        not arrow
        or type(input) not in ORDINARY_TYPES
        or not (experts := _frozen_experts_in(weight))
    ):
        return NotImplemented
    if "..." in ours and "..." in kept:
        unused = "".join(x for x in string.ascii_letters if x not in equation)
        ours, kept = (x.replace("...", unused[: input.dim() + 3 - len(ours)]) for x in (ours, kept))
    if not all(
        x.isalpha() and len(set(x)) == len(x) == y.dim()
        for y, x in ((input, ours), (weight, theirs))
    ):
        return NotImplemented
    *batch, summed, new = list(theirs)
    if new in ours:
        summed, new, experts = new, summed, experts.flipped()
    sizes = dict(zip(ours, input.shape, strict=True))
    fits = sizes.get(summed) == weight.size(theirs.index(summed)) and input.dtype == weight.dtype
    if not fits or summed in kept or new in ours:
        return NotImplemented
    rows = [x for x in ours if x not in theirs]
    with enable_torch_function():
        flat = input.permute([ours.index(x) for x in (*batch, *rows, summed) if x in ours])
        count = math.prod(sizes[x] for x in rows)
        flat = flat.reshape(*(sizes.get(x, 1) for x in batch), count, sizes[summed])
    out = _broadcast(flat, experts)
    with enable_torch_function():
        out = out.view(*out.shape[:-2], *(sizes[x] for x in rows), out.size(-1))
        return torch.einsum(f"{''.join([*batch, *rows, new])}->{kept}", out).contiguous()


FUNCTIONS: dict[Any, Kernel] = {
    grouped_mm_function: _grouped_mm_directly,
    torch.einsum: _einsum,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
}
OPERATORS: dict[Any, Kernel] = {
    aten.bmm.default: _bmm,
    aten.baddbmm.default: _baddbmm,
    grouped_mm: _grouped_mm,
    # Under torch.compile it stands in for `grouped_mm`, which compiles only in bfloat16.
    "transformers::grouped_mm_fallback": _grouped_mm,
}

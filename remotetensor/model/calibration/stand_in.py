"""Takes a weight's place during calibration, and reports what is multiplied by it.

It reads the weight only while an operator needs it, as aligned float32 on the host. So the results
do not depend on where the weight is, and half types do not need a processor that has them.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.compiler import untraced
from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import grouped_mm
from remotetensor.backend import host, mapped_device_of
from remotetensor.core import storage
from remotetensor.model.calibration.matmuls import addmm, linear, mm
from remotetensor.weights.assigning import AssignableWeight
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.layout import Layout
from remotetensor.weights.operators import torch_dispatch
from remotetensor.weights.protocols import PortableWeight
from remotetensor.weights.writes import Write

aten = torch.ops.aten

# The order of a BLAS library's sums depends on the alignment of its operands.
_ALIGNMENT = 64


class Listener(Protocol):
    def on_batch(self, shape: torch.Size, is_sequence_first: bool) -> None:
        """Tells the shape of an input that the next matmuls will have flattened."""

    def on_matmul(self, weight: "StandIn", input: Tensor, groups: Tensor | None) -> None:
        """Before `input @ weight`. `groups` has the end of each matrix's rows of the input."""

    def on_look_up(self, table: "StandIn", index: Tensor) -> Tensor:
        """Returns the index to use."""


@dataclass
class Original:
    tensor: Tensor
    listener: Listener
    written: Tensor | None = None
    """The values that the model has given it during the pass."""
    chosen: Tensor | None = None
    """For `stack[chosen]`, whose copy of an expert for each token might not fit in memory."""


def computing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def host_values(tensor: Tensor) -> Tensor:
    """A plain tensor, which may be on the same memory. Dispatch is off."""
    if isinstance(tensor, WrappedWeight):
        tensor = tensor.read_values()
    return tensor.detach().cpu()


def _operand(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value.borrow()
    # Some models name a half type in their code.
    return value.to(computing_dtype(value.dtype)) if type(value) is Tensor else value


def _matmul(operator: Any, first: int, _: type, *args: Any, **kwargs: Any) -> Any:
    """`first` is the position of the left factor."""
    left, right = args[first : first + 2]
    if isinstance(right, StandIn):
        if right.dim() > 1:
            right.original.listener.on_matmul(right, _operand(left), None)
    elif isinstance(left, StandIn):
        input = right.mT if right.dim() > 1 else right[None]
        left.original.listener.on_matmul(left.transposed(), _operand(input), None)
    return operator(*map(_operand, args), **kwargs)


def _grouped_matmul(_: type, input: Tensor, weights: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(weights, StandIn) and weights.dim() == 3:
        weights.original.listener.on_matmul(weights, _operand(input), args[0] if args else None)
    return grouped_mm(*map(_operand, (input, weights, *args)), **kwargs)


def _select(_: type, stack: Tensor, *args: Any) -> Any:
    """`index_select` or `index`, of whole experts."""
    match args:
        case (0, Tensor() as index) | ([Tensor() as index],) if type(index) is Tensor:
            is_list = index.dim() == 1 and index.dtype == torch.int64 and len(index) > 0
            is_stack = isinstance(stack, StandIn) and stack.dim() == 3 and stack.source is None
            if is_list and is_stack and (original := stack.original).chosen is None:  # type: ignore[attr-defined]
                selection = replace(original, chosen=torch.arange(len(stack))[index])
                layout = Layout.of(stack).stacked((len(index),))
                return StandIn.make(layout, stack.device, original=selection)
    return NotImplemented


def _batched_matmul(kind: type, left: Any, right: Any) -> Any:
    """By a selection, it multiplies each expert once."""
    if isinstance(left, StandIn) and not isinstance(right, StandIn):
        return _batched_matmul(kind, right.mT, left.transposed()).mT.contiguous()
    chosen = right.original.chosen if isinstance(right, StandIn) else None
    if chosen is None or len(left) != len(chosen) or right.stride(0) != right.whole().stride(0):
        return _matmul(torch.bmm, 0, kind, left, right)
    stack = StandIn.of(right.original.tensor, right.original.listener)
    stack.original.written = right.original.written
    input, (shape, strides, offset, dtype) = _operand(left), Layout.of(right)
    order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=len(stack))
    matrices = stack.alias(Layout((len(stack), *shape[1:]), strides, offset, dtype))
    rows, ends = input[order].flatten(0, 1), counts.cumsum(0) * input.size(1)
    stack.original.listener.on_matmul(matrices, rows, ends)  # type: ignore[arg-type]
    result = input.new_empty(*input.shape[:2], shape[2])
    for expert in chosen.unique().tolist():
        matrix = stack.alias(Layout(shape[1:], strides[1:], offset + expert * strides[0], dtype))
        result[chosen == expert] = input[chosen == expert] @ _operand(matrix)
    return result


def _look_up(_: type, table: Tensor, index: Tensor, *__: Any) -> Any:
    """Only the rows that it takes are widened."""
    if not isinstance(table, StandIn) or table.source is not None:
        return NotImplemented
    index = table.original.listener.on_look_up(table, index)
    return F.embedding(index, host_values(table.current_tensor())).to(table.dtype)


def _torch_function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """To have one also keeps torch's attention layers from their fused operators."""
    with disable_torch_function():
        if args and type(args[0]) is Tensor and args[0].dim() == 3:
            is_sequence_first = func is F.multi_head_attention_forward
            for stand_in in (x for x in args if isinstance(x, StandIn)):
                stand_in.original.listener.on_batch(args[0].shape, is_sequence_first)
        # Before an operator first reaches a subclass, torch spends a second on imports.
        kwargs, weight = kwargs or {}, args[1] if len(args) > 1 else None
        if isinstance(weight, StandIn) and weight.dim() == 2:
            if func is F.linear and args[0].dim():
                weight.original.listener.on_matmul(weight.transposed(), _operand(args[0]), None)
                return linear(*map(_operand, args), **kwargs)
            if func is F.embedding and kwargs["max_norm"] is None and weight.source is None:
                return _look_up(StandIn, weight, args[0])
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            args = (args[0].read_values(), *args[1:])
        return func(*args, **kwargs)


class StandIn(AssignableWeight, PortableWeight):
    """It is contiguous, whatever the weight is. Writes to it do not reach the weight."""

    SETTINGS = ("original",)
    OPERATORS: ClassVar = {
        aten.mm.default: partial(_matmul, mm, 0),
        aten.addmm.default: partial(_matmul, addmm, 1),
        aten.mv.default: partial(_matmul, aten.mv, 0),
        aten.bmm.default: _batched_matmul,
        **dict.fromkeys([aten.index.Tensor, aten.index_select.default], _select),
        **{op.default: partial(_matmul, op, 1) for op in (aten.baddbmm, aten.addmv)},
        aten.embedding.default: _look_up,
        grouped_mm: _grouped_matmul,
    }
    FALLBACK_REASON = "a weight is read for calibration"

    __torch_function__: Any = classmethod(_torch_function)
    __torch_dispatch__: Any = classmethod(untraced(torch_dispatch))

    original: Original

    @staticmethod
    def of(tensor: Tensor, listener: Listener) -> "StandIn":
        blank = torch.empty(tensor.shape, dtype=computing_dtype(tensor.dtype), device="meta")
        original = Original(tensor, listener)
        return StandIn.make(Layout.of(blank), host().torch_device, original=original)

    @property
    def remote_device(self) -> str:
        return host().name

    def viewed(self, layout: Layout) -> WrappedWeight:
        return self.shallow_copy(layout)

    def transposed(self) -> "StandIn":
        shape, strides, *rest = Layout.of(self)
        swapped = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (shape, strides))
        return self.alias(Layout(*swapped, *rest))  # type: ignore[arg-type, return-value]

    def current_tensor(self) -> Tensor:
        tensor = self.original.tensor if self.original.written is None else self.original.written
        return tensor if self.original.chosen is None else host_values(tensor)[self.original.chosen]

    def borrow(self) -> Tensor:
        """Its values, perhaps on the weight's own memory. A view reads only the rows it spans."""
        tensor, whole, layout = self.current_tensor(), self.whole(), Layout.of(self)
        if layout.dtype == whole.dtype and self.numel():
            step, span = whole.stride(0), storage.span_bytes(self) // layout.dtype.itemsize
            first, end = layout.offset // step, -(-(layout.offset + span) // step)
            tensor = tensor[first:end] if end - first < len(tensor) else tensor
            layout = layout._replace(offset=layout.offset - first * step)
        values = host_values(tensor).to(whole.dtype).contiguous()
        if values.data_ptr() % _ALIGNMENT or values.storage_offset() or mapped_device_of(values):
            values = values.clone()
        return layout.view_of(values)

    def read_values(self) -> Tensor:
        return self.borrow().clone()

    def write_values(self, values: Tensor, write: Write) -> None:
        self.original.written, self.original.chosen = values.clone(), None

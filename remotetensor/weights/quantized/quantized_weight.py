"""One quantized weight."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from remotetensor import backend, profiler
from remotetensor._torch.modes import disable_torch_function, inference_mode, views_tracked
from remotetensor._torch.tensors import increment_versions
from remotetensor.backend import Device, device_of, get_device, host, native
from remotetensor.core import storage
from remotetensor.core.interrupts import uninterrupted
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.weights.base import Encoding, WrappedWeight, copy_to
from remotetensor.weights.layout import Layout, dense_strides
from remotetensor.weights.quantized import (
    expert_calls,
    expert_views,
    kernels,
    packed_calls,
    packing,
)
from remotetensor.weights.quantized.formats import FORMATS, check_format
from remotetensor.weights.quantized.moments import Moments, for_each_matrix
from remotetensor.weights.quantized.packing import FLOATS, PANEL_ROWS, Blocks
from remotetensor.weights.quantized.selected_experts import SELECTIONS, ExpertsView
from remotetensor.weights.quantized.updates import requantize
from remotetensor.weights.routing import RoutedWeight, in_turn
from remotetensor.weights.writes import Write


class QuantizedWeight(RoutedWeight):
    """A float matrix, or a stack of experts' matrices, that is stored as integers.

    `rt.quantize` and `rt.accelerate` make them.

    - Matmuls and look-ups, also by a transpose, a range of rows or an expert, use the integers. Any
      other read dequantizes the rows that it spans.
    - A write keeps the format if that holds each block's change to within 5%. Otherwise the weight,
      or the whole stack, becomes int8 or frozen floats. A new weight is rounded to the format. So
      is a tuned checkpoint that has moved by half a step (a third in int4): `assign=True` keeps it.
    - `state_dict()` and `cpu()` give the floats of that moment, and a write to them reaches the
      weight. `to_torch()`, pickles and exports are copies, and `numpy()` is read-only.
    - `deepcopy`, moves and casts keep it quantized, except to float64.
    - `resize_`, `set_`, `t_`, DLPack, its raw storage and `torch.jit.save` raise. So do `Module.to`
      while a view or a `torch.compile` graph holds it, a widening write through a view that another
      compiler took, and PEFT's DoRA on an embedding or a Conv1D.
    """

    PARTS: ClassVar[tuple[str, ...]] = ("packed",)
    SETTINGS = ("block_format", "transposed")
    DERIVED = ("format", "matrix")
    FUNCTIONS = in_turn(packed_calls.FUNCTIONS, expert_calls.FUNCTIONS, expert_views.FUNCTIONS)
    OPERATORS = in_turn(
        expert_calls.OPERATORS, expert_views.OPERATORS, SELECTIONS, packed_calls.OPERATORS
    )
    FALLBACK_REASON = "a quantized weight has to be dequantized"

    packed: Tensor
    """A [rows, cols] matrix in the layout of csrc/common/quantized.h. Blocks run along `cols`.
    A stack's has a first dimension for its experts."""
    order: Tensor | None = None
    """That of the stored columns, if it is not the input's. See reordered.py."""
    block_format: str
    """The name of its row in the table of formats."""
    format: str
    """Either "int8" or "int4"."""
    transposed: bool
    """Whether this tensor's shape is [cols, rows], as the weight of GPT-2's Conv1D is."""
    matrix: tuple[int, int, int, torch.dtype]
    """The format's number, the rows, the columns and the dtype, as the kernels take them."""

    @classmethod
    def make(cls, layout: Layout, device: torch.device, **fields: Any) -> "QuantizedWeight":
        shape = layout.shape[:-3:-1] if fields["transposed"] else layout.shape[-2:]
        format = FORMATS[fields["block_format"]]
        derived = {"format": format.family, "matrix": (format.number, *shape, layout.dtype)}
        return super().make(layout, device, **fields | derived)

    @staticmethod
    def of_packed(
        packed: Tensor,
        block_format: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        transposed: bool,
        device: Device,
    ) -> "QuantizedWeight":
        """A contiguous weight. It keeps `packed` itself if that is on the device."""
        with inference_mode(False):
            if not isinstance(packed, RemoteTensor) or device_of(packed) is not device:
                packed = RemoteTensor.from_torch(packed, device)
            layout = Layout(tuple(shape), dense_strides(shape), 0, dtype)
            settings = {"block_format": block_format, "transposed": transposed}
            return QuantizedWeight.make(layout, packed.device, packed=packed, **settings)

    def encoding(self) -> Encoding:
        panel, settings = tuple(self.packed.shape[1:]), {x: getattr(self, x) for x in self.SETTINGS}

        def decode(data: Tensor, layout: Layout) -> Tensor:
            packed = wrap(data.view(-1, *panel))
            return QuantizedWeight.make(layout, data.device, packed=packed, **settings)

        rows_together = 1 if self.dim() == 3 else 0 if self.transposed else PANEL_ROWS
        return Encoding(self.format, decode, rows_together)

    def read_values(self) -> Tensor:
        # From a mapped device the packed bytes are fetched: the floats might not fit there.
        packed, (format, rows, cols, dtype) = kernels.fetched(self.packed), self.matrix
        if self.dim() == 2:
            values = kernels.dequantize_operator(packed, *self.matrix)
        else:
            padded = packed.size(0) * packed.size(1) * PANEL_ROWS
            values = kernels.dequantize_operator(packed.flatten(0, 1), format, padded, cols, dtype)
            values = values.unflatten(0, (packed.size(0), -1))[:, :rows].contiguous()
        facing: Tensor = values.mT if self.transposed else values
        return facing.contiguous() if self.is_contiguous() else facing

    def blocks(self) -> Blocks:
        """Its matrix taken apart, on the host."""
        packed = self.packed.detach().cpu()
        return packing.unpack(packed, FORMATS[self.block_format], *self.matrix[1:3])

    def _updated(self, values: Tensor, write: Write) -> Tensor:
        """On the host, and as wide as the values need. A float one may be `values` itself."""
        values = values.detach().cpu()
        matrix = (values.mT if self.transposed else values).flatten(0, -2)
        new = requantize(self.blocks(), matrix, write)
        if new is None:
            return Layout.of(self).arrange(values)
        with inference_mode(False):
            packed = RemoteTensor.from_torch(packing.pack(new, values.shape[:-2]), host())
            return self.shallow_copy(packed=packed, block_format=new.format.name)

    def write_values(self, values: Tensor, write: Write) -> None:
        new = self._updated(values, write)
        increment_versions([self.packed])  # First, or Ctrl-C could hide the write from a graph.
        if isinstance(new, QuantizedWeight) and new.block_format == self.block_format:
            self.shared.part_from_readers()
            self.packed.copy_(new.packed)
            profiler.record_transfer(host(), device_of(self), self.packed.nbytes)
        else:
            wider, warns = self._beside(new), getattr(new, "format", None) != self.format
            uninterrupted(lambda: self._leave_for(wider, warns))

    def _leave_for(self, wider: Tensor, warns: bool) -> None:
        self.widen(wider, warns)
        # Whatever took these bytes, such as a graph, must fail and not give the old values.
        self.packed.data = self.packed.new_empty(0, 0, 0)

    def from_float(self, values: Tensor) -> Tensor | None:
        if values.dim() != self.dim() or why_not_quantizable(values):
            return None
        if values.shape != self.shape:
            new = quantize(values, self.format, self.remote_device, transposed=self.transposed)
            return self.pass_attributes_to(new)
        with disable_torch_function():
            converted = self.shallow_copy(Layout.of(self)._replace(offset=0, dtype=values.dtype))
            updated = self._beside(converted._updated(values, Write.OVERWRITE))
        if getattr(updated, "format", None) != self.format:
            self.shared.widening.warn()
        return self.pass_attributes_to(updated) if isinstance(updated, WrappedWeight) else updated

    def _beside(self, weight: Tensor) -> Tensor:
        """A copy on its device, or streamed to it."""
        overflow = self.shared.widening.overflow
        if overflow and (streamed := overflow(self, weight)) is not None:
            return streamed
        return copy_to(weight, self.remote_device)

    def viewed(self, layout: Layout) -> WrappedWeight:
        own = Layout.of(self)
        if len(own.shape) == 3 and layout != own and layout.dtype == own.dtype:
            view = self._experts_viewed(layout, own)
            return super().viewed(layout) if view is None else view
        if len(layout.shape) != 2 or layout == own or layout.dtype != own.dtype:
            return super().viewed(layout)
        if layout == own._replace(shape=own.shape[::-1], strides=own.strides[::-1]):
            return self.shallow_copy(layout, transposed=not self.transposed)
        # Whole panels are a packed matrix too, such as the thirds of an attention's projection.
        start, panel = layout.offset - own.offset, own.strides[0] * PANEL_ROWS
        first, rest = start // panel, start % panel  # A symbolic size has no `divmod`.
        rows, end = layout.shape[0], first * PANEL_ROWS + layout.shape[0]
        if (
            not self.transposed
            and (layout.shape[1], layout.strides, rest) == (own.shape[1], own.strides, 0)
            and own.strides[1] == 1
            and rows > 0
            and first >= 0
            and (end == own.shape[0] or (end < own.shape[0] and rows % PANEL_ROWS == 0))
        ):
            with views_tracked():
                panels = self.packed[first : -(-end // PANEL_ROWS)]
            return self.shallow_copy(layout, packed=_remote(panels))
        return super().viewed(layout)

    def part_holding(self, view: Layout) -> WrappedWeight:
        own = Layout.of(self)
        is_known = all(type(x) is int for x in (*view.shape, *view.strides, *own.shape))
        if not is_known or view.dtype != own.dtype or 0 in view.shape or own.offset:
            return self
        last = view.offset + sum((n - 1) * x for n, x in zip(view.shape, view.strides, strict=True))
        if last >= math.prod(own.shape):
            return self
        rows, cols = own.shape[-2:]
        if own.strides[:-2] == (size := rows * cols,):  # A stack: the experts that it spans.
            first, count = view.offset // size, last // size - view.offset // size + 1
            experts = own.stacked((count,) if count > 1 else ())._replace(offset=first * size)
            return self if experts == own else self.viewed(experts)
        if self.transposed or own.strides != (cols, 1):
            return self
        start, end = (at // cols // PANEL_ROWS * PANEL_ROWS for at in (view.offset, last))
        shape = (min(end + PANEL_ROWS, rows) - start, cols)
        return self.viewed(own._replace(shape=shape, offset=start * cols))

    def _experts_viewed(self, layout: Layout, own: Layout) -> WrappedWeight | None:
        """One expert, a run of them, or whole panels of their rows."""
        if found := layout.among_matrices(own):
            shape, strides, first = found.places
            transposed = self.transposed != found.is_transposed
            if shape == own.shape[:1] and strides == (1,):
                return self.shallow_copy(layout, transposed=transposed)
            if shape and (strides != (1,) or not shape[0]):
                return ExpertsView.of(self, layout)
            run = slice(first, first + shape[0]) if shape else first
            with views_tracked():
                parts = {name: _remote(getattr(self, name)[run]) for name in self.PARTS}
            return self.shallow_copy(layout, transposed=transposed, **parts)
        count, rows, cols = own.shape
        if self.transposed or self.order is not None or rows % PANEL_ROWS or own.strides[2] != 1:
            return None
        with views_tracked():
            panels = _remote(self.packed.flatten(0, 1))
        matrix = self.shallow_copy(
            own._replace(shape=(count * rows, cols), strides=(cols, 1)), packed=panels
        )
        view = matrix.viewed(layout)
        return view if isinstance(view, QuantizedWeight) else None


native.set_quantized_type(QuantizedWeight)


def _remote(view: Tensor) -> Tensor:
    return wrap(view) if type(view) is Tensor else view


def why_not_quantizable(x: Tensor) -> str | None:
    if x.dim() not in (2, 3) or x.numel() == 0:
        return (
            f"it is not a matrix with elements, or a stack of them: its shape is {tuple(x.shape)}"
        )
    if x.dtype not in FLOATS:
        return f"it is {x.dtype}, not float32, bfloat16 or float16"
    if x.is_meta or not storage.has_ordinary_memory(x):
        return "it is sparse, or on the meta device"
    return None


def quantize(
    x: Tensor,
    format: str,
    device: backend.DeviceName | None = None,
    *,
    transposed: bool = False,
    label: str = "this tensor",
    moments: Moments = None,
) -> QuantizedWeight:
    """Quantizes a float matrix to "int8" or "int4", on a device: by default, the one it is on.

    The result is a frozen weight for `F.linear(input, weight)` and `F.embedding`, or with
    `transposed` for `input @ weight`. Its `to_torch()` dequantizes it. Errors call it `label`.
    A 3-d tensor is a stack of experts' matrices.

    `moments` describes the inputs, so that the rounding changes the outputs less. It is each input
    feature's mean square, or else the mean of `x.outer(x)`, with which int4 uses error feedback.
    A stack takes one for all its experts, or a list with one, or None, for each.

    To put the result in a module, assign `nn.Parameter(weight, requires_grad=False)`, and call
    `accelerate` again so that the `state_dict` holds floats.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"quantize takes a torch.Tensor, not {type(x).__name__}")
    check_format(format)
    if reason := why_not_quantizable(x):
        raise ValueError(f"cannot quantize {label}: {reason}")
    target = get_device(device_of(x) if device is None else device)
    values = x.to_torch() if isinstance(x, RemoteTensor) else x
    values = values.mT if transposed else values
    each = for_each_matrix(moments, values.shape, label)
    if x.dim() == 2:
        packed = kernels.from_float(values, format, label, *each)
    else:
        packed = kernels.stack_from_float(values, format, label, each)
    return QuantizedWeight.of_packed(packed, format, x.shape, x.dtype, transposed, target)

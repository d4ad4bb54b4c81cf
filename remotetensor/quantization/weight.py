"""One quantized weight."""

from typing import Any

import torch
from torch import Tensor

from remotetensor import backend, interrupts, profiler, storage
from remotetensor.quantization import kernels, packing
from remotetensor.quantization.packing import BITS, BLOCK_COLS, FLOATS, PANEL_ROWS
from remotetensor.tensor import RemoteTensor, adopt
from remotetensor.torch_internals import (
    autocast_off,
    dispatch_off,
    increment_versions,
    inference_mode,
    modes_off,
    views_tracked,
)
from remotetensor.wrapped import Layout, WrappedWeight

# The span of a block must be a float32 too.
_LARGEST = 1e37


class QuantizedWeight(WrappedWeight):
    """A float matrix that is stored as integers. `rt.quantize` and `rt.accelerate` make them."""

    PARTS = ("packed",)
    SETTINGS = ("format", "transposed")

    packed: Tensor
    """A [rows, cols] matrix in the layout of csrc/common/quantized.h. Blocks run along `cols`."""
    format: str
    """Either "int8" or "int4"."""
    transposed: bool
    """Whether this tensor's shape is [cols, rows], as the weight of GPT-2's Conv1D is."""
    matrix: tuple[int, int, torch.dtype]
    """Rows, columns and dtype, kept at hand because a tensor's own metadata is slow to read."""

    @classmethod
    def make(cls, layout: Layout, device: torch.device, **fields: Any) -> "QuantizedWeight":
        shape = layout.shape[::-1] if fields["transposed"] else layout.shape
        return super().make(layout, device, **fields | {"matrix": (*shape, layout.dtype)})

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"matrix": self.matrix}

    @staticmethod
    def of_packed(
        packed: Tensor, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool, device: str
    ) -> "QuantizedWeight":
        """A contiguous weight. It keeps `packed` itself if that is on the device."""
        with inference_mode(False):
            if not isinstance(packed, RemoteTensor) or packed.remote_device != device:
                packed = RemoteTensor.from_torch(packed, device)
            return QuantizedWeight.make(
                Layout(tuple(shape), (shape[1], 1), 0, dtype),
                packed.device,
                packed=packed,
                format=packing.format_of(packed),
                transposed=transposed,
            )

    def matrix_size(self) -> tuple[int, int]:
        """The rows and the columns of the packed matrix."""
        return self.matrix[:2]

    def read_values(self) -> Tensor:
        # From an NPU the packed bytes are fetched: the floats might not fit there.
        values: Tensor = kernels.dequantize_operator(kernels.fetched(self.packed), *self.matrix)
        values = values.t() if self.transposed else values
        return values.contiguous() if self.is_contiguous() else values

    def write_values(self, values: Tensor) -> None:
        # Blocks that still hold their values keep their bytes, so no rounding builds up in them.
        changed = values != self.read_values()
        if self.transposed:
            values, changed = values.t(), changed.t()
        rows, cols = self.matrix_size()
        changed = torch.nn.functional.pad(changed, (0, -cols % BLOCK_COLS))
        changed = changed.reshape(rows, -1, BLOCK_COLS).any(2)
        if not changed.any():
            return
        fresh = _packed(values, self.format, "the value written to a quantized weight")
        new = packing.unpack(fresh.to(self.device), rows, cols)
        old = packing.unpack(self.packed, rows, cols)
        codes = new.codes.where(packing.per_weight(changed, cols), old.codes)
        scales = new.scales.where(changed, old.scales)
        offsets = None
        if new.offsets is not None and old.offsets is not None:
            offsets = new.offsets.where(changed, old.offsets)
        self.packed.copy_(packing.pack(packing.Blocks(codes, scales, offsets)))
        increment_versions([self.packed])
        profiler.record_transfer("cpu", self.remote_device, self.packed.nbytes)

    def holding(self, values: Tensor) -> "QuantizedWeight | None":
        if why_not_quantizable(values):
            return None
        if values.shape != self.shape or values.dtype != self.dtype:
            return quantize(values, self.format, self.remote_device, transposed=self.transposed)
        twin = self.copied()
        with dispatch_off():
            twin.write_values(values.to(self.device))
        return twin

    def viewed(self, layout: Layout) -> WrappedWeight:
        own = Layout.of(self)
        if len(layout.shape) != 2 or layout == own or layout.dtype != own.dtype:
            return super().viewed(layout)
        if layout == own._replace(shape=own.shape[::-1], strides=own.strides[::-1]):
            return self.twin(layout, transposed=not self.transposed)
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
            return self.twin(layout, packed=adopt(panels) if type(panels) is Tensor else panels)
        return super().viewed(layout)

    def fallback_reason(self) -> str:
        return "a quantized weight has to be dequantized"


def why_not_quantizable(x: Tensor) -> str | None:
    if x.dim() != 2 or x.numel() == 0:
        return f"it is not a matrix with elements: its shape is {tuple(x.shape)}"
    if x.dtype not in FLOATS:
        return f"it is {x.dtype}, not float32, bfloat16 or float16"
    if x.is_meta or not storage.has_ordinary_memory(x):
        return "it is sparse, or on the meta device"
    return None


def check_format(format: object) -> None:
    if not isinstance(format, str) or format not in BITS:
        raise ValueError(f"the format of weights is 'int8' or 'int4', not {format!r}")


def _packed(matrix: Tensor, format: str, label: str) -> Tensor:
    """Quantizes on the CPU, so that every device gets the same bytes."""
    with interrupts.held(), dispatch_off(), modes_off(), autocast_off(), inference_mode(False):
        matrix = matrix.detach().cpu().resolve_neg()
        # GPT-2's mapped checkpoints are misaligned, and a plain tensor may be in an NPU's memory.
        if matrix.data_ptr() % matrix.element_size() or backend.native.npu_holding(matrix):
            matrix = matrix.clone()
        if not all(abs(float(extreme)) <= _LARGEST for extreme in matrix.aminmax()):
            raise ValueError(
                f"cannot quantize {label}: it holds NaN or infinity, or a value beyond {_LARGEST}"
            )
        packed: Tensor = kernels.quantize_rows(matrix, BITS[format])
    if packed is NotImplemented:
        raise RuntimeError(f"cannot quantize {label} inside a tracer or a torch.func transform")
    return packed


def quantize(
    x: Tensor,
    format: str,
    device: backend.DeviceName | None = None,
    *,
    transposed: bool = False,
    label: str = "this tensor",
) -> QuantizedWeight:
    """Quantizes a float matrix to "int8" or "int4", on a device: by default, the one it is on.

    The result is a frozen weight for `F.linear(input, weight)` and `F.embedding`, or with
    `transposed` for `input @ weight`. Its `to_torch()` dequantizes it. Errors call it `label`.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"quantize takes a torch.Tensor, not {type(x).__name__}")
    check_format(format)
    if reason := why_not_quantizable(x):
        raise ValueError(f"cannot quantize {label}: {reason}")
    if device is None:
        device = x.remote_device if isinstance(x, RemoteTensor) else x.device
    name = backend.resolve_device(device)
    values = x.to_torch() if isinstance(x, RemoteTensor) else x
    packed = _packed(values.t() if transposed else values, format, label)
    return QuantizedWeight.of_packed(packed, x.shape, x.dtype, transposed, name)

"""The native operations on packed matrices: directly, and as operators that tracers can record."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.compiler import untraced
from remotetensor._torch.modes import (
    autocast_off,
    disable_torch_function,
    inference_mode,
    modes_off,
    without_gradients,
)
from remotetensor.backend import mapped_device_of
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.kernels import Kernel, kernel
from remotetensor.weights.quantized import packing, signature
from remotetensor.weights.quantized.formats import FORMATS
from remotetensor.weights.quantized.moments import Objective, objective_of

# The span of a block must be a float32 too.
_LARGEST = 1e37


quantize_rows = kernel("quantize_rows", "quantize")
dequantize_rows = kernel("dequantize_rows", "dequantize")
embedding = kernel("quantized_embedding", "embedding")

_library = torch.library.Library("remotetensor", "FRAGMENT")


def define(schema: str, run: Kernel, in_torch: Kernel, describe: Kernel) -> Any:
    @untraced
    def implementation(*args: Any) -> Tensor:
        # Autograd and autocast have had their turn by now.
        with autocast_off(), disable_torch_function():
            result: Tensor = without_gradients(run, *args)
            if result is NotImplemented:
                result = without_gradients(lambda: in_torch(*map(fetched, args)))
        result.__class__ = Tensor
        return result

    name = _library.define(schema)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"remotetensor::{name}", describe, lib=_library)
    return getattr(torch.ops.remotetensor, name).default


def fetched(value: Any) -> Any:
    """A tensor where torch computes: itself, unless it is on a mapped device."""
    is_away = isinstance(value, RemoteTensor) and mapped_device_of(value)
    return value.to_torch() if is_away else value


dequantize_operator = define(
    "dequantize_rows(Tensor packed, int format, int rows, int cols, ScalarType dtype) -> Tensor",
    dequantize_rows,
    packing.dequantize,
    lambda packed, format, rows, cols, dtype: packed.new_empty((rows, cols), dtype=dtype),
)
embedding_operator = define(
    "quantized_embedding(Tensor input, Tensor packed, int format, int rows, int cols, "
    "ScalarType dtype) -> Tensor",
    embedding,
    lambda input, *matrix: F.embedding(input, packing.dequantize(*matrix)),
    lambda input, packed, format, rows, cols, dtype: packed.new_empty(
        (*input.shape, cols), dtype=dtype
    ),
)
linear_operator = define(
    "quantized_linear(Tensor input, Tensor packed, int format, int rows, Tensor? bias=None)"
    " -> Tensor",
    kernel("quantized_linear", "linear"),
    lambda input, packed, format, rows, bias=None: F.linear(
        input, dequantize_operator(packed, format, rows, input.size(-1), input.dtype), bias
    ).contiguous(),
    lambda input, packed, format, rows, bias=None: input.new_empty((*input.shape[:-1], rows)),
)


def is_in_range(matrix: Tensor) -> bool:
    return all(abs(float(extreme)) <= _LARGEST for extreme in matrix.aminmax())


def from_float(matrix: Tensor, format: str, label: str, moments: Tensor | None = None) -> Tensor:
    """Packs it on the CPU, so that every device gets the same bytes. Errors call it `label`."""
    with disable_torch_function(), modes_off(), autocast_off(), inference_mode(False):
        matrix = matrix.detach().cpu().resolve_neg()
        # GPT-2's mapped checkpoints are misaligned, and a plain tensor may be on a mapped device.
        if matrix.data_ptr() % matrix.element_size() or mapped_device_of(matrix):
            matrix = matrix.clone()
        if not is_in_range(matrix):
            raise ValueError(
                f"cannot quantize {label}: it holds NaN or infinity, or a value beyond {_LARGEST}"
            )
        (rows, cols), objective = matrix.shape, Objective()
        if moments is not None:
            can_sign = rows * -(-cols // packing.BLOCK_COLS) >= signature.BLOCKS_NEEDED
            objective = objective_of(moments.detach().cpu().float(), format == "int4" and can_sign)
        packed: Tensor = quantize_rows(matrix, FORMATS[format].number, *objective)
        if packed is NotImplemented:
            raise RuntimeError(f"cannot quantize {label} inside a tracer or a torch.func transform")
        if objective.feedback is not None:
            blocks = packing.unpack(packed.detach(), FORMATS[format], rows, cols)
            packed.copy_(packing.pack(signature.signed(blocks, matrix)))
    return packed


def stack_from_float(
    stack: Tensor, format: str, label: str, moments: list[Tensor | None]
) -> Tensor:
    """Likewise, with the moments of each of its matrices."""
    with disable_torch_function(), modes_off(), autocast_off(), inference_mode(False):
        pairs = zip(stack.detach(), moments, strict=True)
        packed = torch.stack([from_float(matrix, format, label, own) for matrix, own in pairs])
        if format == "int4" and any(x is not None and x.dim() == 2 for x in moments):
            blocks = packing.unpack(packed, FORMATS[format], *stack.shape[1:])
            if blocks.scales.numel() >= signature.BLOCKS_NEEDED:  # An update sees one matrix.
                original = stack.detach().cpu().flatten(0, 1)
                packed = packing.pack(signature.signed(blocks, original), stack.shape[:1])
    return packed

"""The native operations on packed matrices: directly, and as operators that tracers can record."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch import autocast_off, disable_torch_function, untraced
from remotetensor.backend import mapped_device_of, native
from remotetensor.core.tensor import RemoteTensor
from remotetensor.weights.quantized import packing

Kernel = Callable[..., Any]


def kernel(op: str, reported_as: str, gradient: Kernel | None = None) -> Kernel:
    """An operation of the native table. It gives NotImplemented if the gate refuses the call."""

    def refused(*_: Any) -> Any:
        return NotImplemented

    native.route_to_op(refused, op, reported_as, False, False, None)
    if gradient:
        native.set_gradient(refused, reported_as, untraced(gradient))
    call = native.torch_function
    return lambda *args: call(RemoteTensor, refused, (), args)


quantize_rows = kernel("quantize_rows", "quantize")
dequantize_rows = kernel("dequantize_rows", "dequantize")
embedding = kernel("quantized_embedding", "embedding")

_library = torch.library.Library("remotetensor", "FRAGMENT")


def _define(schema: str, run: Kernel, in_torch: Kernel, describe: Kernel) -> Any:
    @untraced
    def implementation(*args: Any) -> Tensor:
        # Autograd and autocast have had their turn by now.
        with torch.no_grad(), autocast_off(), disable_torch_function():
            result: Tensor = run(*args)
            if result is NotImplemented:
                result = in_torch(*map(fetched, args))
        result.__class__ = Tensor
        return result

    name = _library.define(schema)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"remotetensor::{name}", describe, lib=_library)
    return getattr(torch.ops.remotetensor, name).default


def fetched(value: Any) -> Any:
    """A tensor where torch computes: itself, unless it is on an NPU."""
    return (
        value.to_torch() if isinstance(value, RemoteTensor) and mapped_device_of(value) else value
    )


dequantize_operator = _define(
    "dequantize_rows(Tensor packed, int rows, int cols, ScalarType dtype) -> Tensor",
    dequantize_rows,
    packing.dequantize,
    lambda packed, rows, cols, dtype: packed.new_empty((rows, cols), dtype=dtype),
)
embedding_operator = _define(
    "quantized_embedding(Tensor input, Tensor packed, int rows, int cols, ScalarType dtype)"
    " -> Tensor",
    embedding,
    lambda input, *matrix: F.embedding(input, packing.dequantize(*matrix)),
    lambda input, packed, rows, cols, dtype: packed.new_empty((*input.shape, cols), dtype=dtype),
)
linear_operator = _define(
    "quantized_linear(Tensor input, Tensor packed, int rows, Tensor? bias=None) -> Tensor",
    kernel("quantized_linear", "linear"),
    lambda input, packed, rows, bias=None: F.linear(
        input, dequantize_operator(packed, rows, input.size(-1), input.dtype), bias
    ).contiguous(),
    lambda input, packed, rows, bias=None: input.new_empty((*input.shape[:-1], rows)),
)

"""Matmuls with a packed stack of matrices: directly, and as operators that tracers can record.

An input is [n, k] with `offs`, as for `F.grouped_mm`. Otherwise it is [batch, m, k], as for `bmm`,
and `chosen` may name the expert for each of the batch.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function, enable_torch_function
from remotetensor.backend import device_of
from remotetensor.core import factories
from remotetensor.core.tensor import as_remote, wrap
from remotetensor.dispatch.kernels import kernel
from remotetensor.weights.quantized import kernels

_grouped_mm = kernel("quantized_experts", "grouped_mm")
_bmm = kernel("quantized_experts", "bmm")


def multiply(
    input: Tensor, packed: Tensor, format: int, rows: int, offs: Any, chosen: Tensor | None
) -> Any:
    """Sums over the matrices' columns. NotImplemented if the device declines."""
    return (_bmm if offs is None else _grouped_mm)(input, packed, format, rows, offs, chosen)


def _places(count: int, offs: Tensor | None, chosen: Tensor | None) -> Iterator[tuple[int, Any]]:
    """Each expert that has work, and where that lies along the input's first dimension."""
    if offs is not None:
        ends = offs.tolist()
        spans = enumerate(zip([0, *ends], ends, strict=False))
        yield from ((expert, slice(first, end)) for expert, (first, end) in spans if first < end)
        return
    places: dict[int, list[int]] = {}
    for place, expert in enumerate(range(count) if chosen is None else chosen.tolist()):
        places.setdefault(expert, []).append(place)
    for expert, (first, *others) in places.items():
        yield expert, [first, *others] if others else slice(first, first + 1)


def _by_expert(
    matmul: Callable[[Tensor, Tensor], Tensor], input: Tensor, packed: Tensor, width: int, *how: Any
) -> Tensor:
    places, device = list(_places(len(input), *how)), device_of(packed).name
    out = factories.zeros((*input.shape[:-1], width), dtype=input.dtype, device=device)
    with enable_torch_function():
        input, packed = as_remote(input), as_remote(packed)
        for expert, place in places:
            if isinstance(place, slice):
                out[place].copy_(matmul(input[place], packed[expert]))
            else:
                index = torch.tensor(place, device=out.device)
                out.index_copy_(0, index, matmul(input.index_select(0, index), packed[expert]))
    return out


def _call(operator: Any, *args: Any) -> Tensor:
    with disable_torch_function():
        return wrap(operator(*args))


def _multiply_each(input: Tensor, packed: Tensor, format: int, rows: int, *how: Any) -> Tensor:
    def matmul(x: Tensor, matrix: Tensor) -> Tensor:
        return _call(kernels.linear_operator, x, matrix, format, rows)

    return _by_expert(matmul, input, packed, rows, *how)


def _multiply_dequantized(
    input: Tensor, packed: Tensor, format: int, cols: int, *how: Any
) -> Tensor:
    def matmul(x: Tensor, matrix: Tensor) -> Tensor:
        return x @ _call(kernels.dequantize_operator, matrix, format, x.size(-1), cols, x.dtype)

    return _by_expert(matmul, input, packed, cols, *how)


def _describe(input: Tensor, packed: Tensor, format: int, width: int, *_: Any) -> Tensor:
    return input.new_empty((*input.shape[:-1], width))


_SCHEMA = (
    "(Tensor input, Tensor packed, int format, int width, Tensor? offs, Tensor? chosen) -> Tensor"
)
over_columns = kernels.define(f"quantized_experts{_SCHEMA}", multiply, _multiply_each, _describe)
over_rows = kernels.define(
    f"dequantized_experts{_SCHEMA}", _multiply_dequantized, _multiply_dequantized, _describe
)
"""As a backward pass does. Blocks do not run that way, so it dequantizes each expert in turn."""

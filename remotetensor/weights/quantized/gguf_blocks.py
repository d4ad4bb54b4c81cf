"""ggml's quantized types, moved into our formats.

A type with one scale for 32 weights is held exactly. Most of those with one for 16 are rounded to
int8. The functions here take uint8 [blocks, bytes], in ggml's blocks of 32 to 256 weights.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import inference_mode
from remotetensor.backend import host
from remotetensor.core import storage
from remotetensor.core.tensor import wrap
from remotetensor.weights.quantized import kernels, packing
from remotetensor.weights.quantized.formats import FORMATS
from remotetensor.weights.quantized.packing import BLOCK_COLS, PANEL_ROWS, Blocks
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight

# The codes, scales and any offsets, each in the weights' order and in any shape.
Parts = tuple[Tensor, ...]

# The temporaries of this many bytes of the file stay in the cache.
_CHUNK_BYTES = 1 << 19


def _gguf() -> Any:
    import gguf

    return gguf


def _half(data: Tensor, at: int) -> Tensor:
    return data[:, at : at + 2].view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest `bits` bits first, then their next ones, and so on."""
    runs = data.reshape(-1, run)
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(fields, 1).view(len(data), -1).view(torch.int8)


def _q4_0(data: Tensor) -> Parts:
    scales = _half(data, 0)
    return _fields(data[:, 2:], 4, 16), scales, torch.full_like(scales, 8)


def _q4_1(data: Tensor) -> Parts:
    return _fields(data[:, 4:], 4, 16), _half(data, 0), _half(data, 2)


def _five_bits(data: Tensor) -> Tensor:
    """The top bits of 32 codes, in order, and then their nibbles."""
    # Spreads a byte's bits over the eight bytes of a word, the lowest first.
    bits = data[:, :4].long() * 0x0101010101010101 & 0x8040201008040201 - (1 << 64)
    return _fields(data[:, 4:], 4, 16) | bits.view(torch.uint8).clamp_(max=1).view(torch.int8) << 4


def _q5_0(data: Tensor) -> Parts:
    return _five_bits(data[:, 2:]) - 16, _half(data, 0)


def _q5_1(data: Tensor) -> Parts:
    return _five_bits(data[:, 4:]), _half(data, 0), _half(data, 2)


def _q8_0(data: Tensor) -> Parts:
    return data[:, 2:].view(torch.int8), _half(data, 0)


def _k_factors(data: Tensor) -> Parts:
    """Eight scales and eight minima of 6 bits, which two float16 factors multiply."""
    first, last = data[:, 4:12].unflatten(1, (2, 4)), _fields(data[:, 12:16], 4, 4)
    steps = torch.cat([first & 63, last.view(-1, 2, 4) | first >> 6 << 4], 2).float()
    return steps[:, 0] * _half(data, 0), -steps[:, 1] * _half(data, 2)


def _q4_k(data: Tensor) -> Parts:
    return _fields(data[:, 16:], 4, 32), *_k_factors(data)


def _q5_k(data: Tensor) -> Parts:
    return _fields(data[:, 48:], 4, 32) | _fields(data[:, 16:48], 1, 32) << 4, *_k_factors(data)


def _q3_k(data: Tensor) -> Parts:
    """A 3-bit code times its 6-bit scale runs from -124 to 128, so its negation fits a byte."""
    codes = (_fields(data[:, 32:96], 2, 32) | _fields(data[:, :32], 1, 32) << 2) - 4
    steps = (_fields(data[:, 96:104], 4, 8) | _fields(data[:, 104:108], 2, 4) << 4) - 32
    return codes.view(-1, 16) * -steps.view(-1, 1), -_half(data, 108).expand(-1, 8)


def _q6_k(data: Tensor) -> Parts:
    """Of two halves' scales, the larger is four of our steps: that half keeps its codes."""
    codes = (_fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32) << 4) - 32
    halves = (data[:, 192:208].view(torch.int8) * _half(data, 208).float()).view(-1, 2, 1)
    first, second = halves.split(1, 1)
    scales = (first.where(first.abs() >= second.abs(), second) / 4).bfloat16()
    steps = codes.view(-1, 2, 16) * (halves / scales).nan_to_num_(0)
    return steps.round_().clamp_(-128, 127).to(torch.int8), scales


def _iq4_levels(data: Tensor) -> Tensor:
    levels = torch.tensor(_gguf().quants.IQ4_NL.kvalues, dtype=torch.int8, device=data.device)
    return levels.index_select(0, _fields(data, 4, 16).flatten().int())


def _iq4_nl(data: Tensor) -> Parts:
    return _iq4_levels(data[:, 2:]), _half(data, 0)


def _iq4_xs(data: Tensor) -> Parts:
    steps = (_fields(data[:, 4:8], 4, 1) | _fields(data[:, 2:4], 2, 1) << 4) - 32
    return _iq4_levels(data[:, 8:]), steps * _half(data, 0).float()


def dequantize(kind: str, data: Tensor) -> Tensor:
    """The float32 values of whole blocks, as the gguf package computes them."""
    gguf = _gguf()
    values = gguf.dequantize(data.reshape(1, -1).numpy(), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(values).view(*data.shape[:-1], -1)


def _by_scales(kind: str, scales_of: Callable[[Tensor], Tensor], data: Tensor) -> Parts:
    """The gguf package has these types' tables of whole numbers. Dividing gives them back."""
    values = dequantize(kind, data).view(len(data), -1, BLOCK_COLS)
    scales = scales_of(data).expand(values.shape[:2])
    return (values / scales.unsqueeze(2)).nan_to_num_(0).round_().to(torch.int8), scales


def _odd(data: Tensor, steps: Tensor, divisor: int) -> Tensor:
    return _half(data, 0).float() * (2 * steps + 1) / divisor


_SCALES: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "IQ1_S": ("int8_f32", lambda x: _odd(x, x[:, 35::2] >> 4 & 7, 8)),
    "IQ2_XXS": ("int8_f32", lambda x: _odd(x, x[:, 9::8] >> 4, 8)),
    "IQ3_XXS": ("int8_f32", lambda x: _odd(x, x[:, 69::4] >> 4, 4)),
    "IQ3_S": ("int8_f32", lambda x: _odd(x, _fields(x[:, 106:], 4, 1), 1)),
    "TQ1_0": ("int8_f16", lambda x: _half(x, 52)),
    "TQ2_0": ("int8_f16", lambda x: _half(x, 64)),
    "MXFP4": ("int8", lambda x: (x[:, :1].double() - 128).exp2().float()),
}

_DECODERS: dict[str, tuple[str, Callable[[Tensor], Parts]]] = {
    "Q4_0": ("int4_f16_zero", _q4_0),
    "Q4_1": ("int4_f16", _q4_1),
    "Q4_K": ("int4_f32", _q4_k),
    "Q5_0": ("int8_f16", _q5_0),
    "Q5_1": ("int8_f32", _q5_1),
    "Q5_K": ("int8_f32", _q5_k),
    "Q8_0": ("int8_f16", _q8_0),
    "Q3_K": ("int8_f16", _q3_k),
    "Q6_K": ("int8", _q6_k),
    "IQ4_NL": ("int8_f16", _iq4_nl),
    "IQ4_XS": ("int8_f32", _iq4_xs),
    **{kind: (format, partial(_by_scales, kind, f)) for kind, (format, f) in _SCALES.items()},
}

QUANTIZED_KINDS = (*_DECODERS, "Q2_K", "IQ1_M", "IQ2_XS", "IQ2_S", "NVFP4")
"""The last ones go through floats and our own quantizer."""


def _pack(kind: str, data: Tensor, label: str) -> Tensor:
    """Of some rows."""
    if kind not in _DECODERS:
        return kernels.from_float(dequantize(kind, data), "int8", label)
    gguf, (name, decode) = _gguf(), _DECODERS[kind]
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    format = FORMATS[name]
    codes, *factors = (x.reshape(len(data), -1) for x in decode(data.view(-1, block_bytes)))
    if not all(map(kernels.is_in_range, factors)):
        raise ValueError(f"{label} has a scale that is NaN, infinite or out of range")
    scales, *offsets = (x.to(format.factors).contiguous() for x in factors)
    zeros = None if format.offsets == "none" else torch.zeros_like(scales)
    return packing.pack(Blocks(format, codes, scales, offsets[0] if offsets else zeros))


def weight_from_blocks(kind: str, data: Tensor, dtype: torch.dtype, label: str) -> QuantizedWeight:
    """On the host, from the uint8 rows of a matrix or a stack. Errors call it `label`."""
    *experts, rows, row_bytes = data.shape
    name = _DECODERS[kind][0] if kind in _DECODERS else "int8"
    step = max(1, _CHUNK_BYTES // (PANEL_ROWS * row_bytes))
    matrices = data.view(-1, rows, row_bytes)
    chunks = (_pack(kind, x, label) for matrix in matrices for x in matrix.split(step * PANEL_ROWS))
    first = next(chunks)
    size = (*experts, -(-rows // PANEL_ROWS), *first.shape[1:])
    with inference_mode(False):
        packed = storage.empty_like(torch.empty(size, dtype=torch.uint8, device="meta"), host())
    places = (
        x for matrix in packed.view(len(matrices), -1, *first.shape[1:]) for x in matrix.split(step)
    )
    for place, chunk in zip(places, itertools.chain([first], chunks), strict=True):
        place.copy_(chunk)
    shape = (*experts, rows, first.size(1) * BLOCK_COLS)
    return QuantizedWeight.of_packed(wrap(packed), name, shape, dtype, False, host())

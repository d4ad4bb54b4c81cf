"""Single operations and fused formulas, against the bandwidth of a plain copy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import remotetensor as rt
from benchmarks.gpu.target import Target
from benchmarks.statements import fallback_row
from benchmarks.suite import Row, Section, below_floor, joined, timing_cells
from benchmarks.whole_models import WARM_UP_CALLS
from remotetensor.testing.agreement import FLOAT32_TOLERANCE, plain_tensors, relative_error
from remotetensor.testing.checks.case import dtype_name

DTYPES = (torch.bfloat16, torch.float32, torch.float16)
BANDWIDTH_FLOOR = 0.85


@dataclass(frozen=True)
class Kernel:
    name: str
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    target: Target
    dtype: torch.dtype
    is_traced: bool = False

    @torch.inference_mode()
    def measure(self, seconds: float) -> Row:
        plain = [self.target.randn(*shape, dtype=self.dtype) for shape in self.shapes]
        ours = list(map(rt.RemoteTensor.from_torch, plain))
        function = rt.trace(self.function, *ours) if self.is_traced else self.function
        try:
            with rt.strict():
                function(*ours)
        except rt.FallbackError as error:
            return fallback_row(error)
        for _ in range(WARM_UP_CALLS):
            result = function(*ours)
        # In a half type torch rounds at every step, and its cumsum ends several percent off.
        error_found = relative_error(result, self.function(*(x.float() for x in plain)))
        calls = [partial(self.function, *plain), partial(function, *ours)]
        times = self.target.seconds(calls, seconds)
        moved = sum(x.nbytes for x in plain_tensors([plain, result]))
        theirs, share = (moved / each / self.target.copy_bandwidth for each in times)
        cells = {"torch's share": f"{theirs:.0%}", "Our share": f"{share:.0%}"}
        return Row(
            timing_cells(*times) | cells | {"Error": f"{error_found:.0e}"},
            joined(
                below_floor(times[0] / times[1], 0.95),
                f"under {BANDWIDTH_FLOOR:.0%}" if share < BANDWIDTH_FLOOR else "",
            ),
            error_found < max(FLOAT32_TOLERANCE, 4 * torch.finfo(self.dtype).eps),
        )


def _rows(target: Target, length: int) -> tuple[int, int]:
    """An operand that no cache holds, even in a half type."""
    length = target.size(length)
    return max(2, target.cold_bytes // 2 // length), length


def _operations(target: Target, dtype: torch.dtype) -> Iterator[Kernel]:
    kernel, square = partial(Kernel, target=target, dtype=dtype), _rows(target, 8192)
    for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "exp", "sin", "sum"):
        yield kernel(name, getattr(F, name, None) or getattr(torch, name), [square])
    for name in ("add", "mul", "lt"):
        yield kernel(name, getattr(torch, name), [square, square])
    yield kernel("add a row", torch.add, [square, square[1:]])
    yield kernel("mul by a column", torch.mul, [square, (square[0], 1)])
    for name in ("sum", "amax", "argmax", "var", "cumsum"):
        for dim, lines in enumerate(("columns", "rows")):
            yield kernel(f"{name} of {lines}", partial(getattr(torch, name), dim=dim), [square])
    for length in (128, 768, 4096, 65536):
        rows = _rows(target, length)
        yield kernel(f"softmax {rows[1]}", partial(F.softmax, dim=1), [rows])
        yield kernel(f"layer_norm {rows[1]}", _layer_norm, [rows, rows[1:], rows[1:]])
        yield kernel(
            f"rms_norm {rows[1]}", lambda x, w: F.rms_norm(x, w.shape, w), [rows, rows[1:]]
        )
    for count in (1, 4):
        yield kernel(f"linear, {count} x {square[1]}", F.linear, [(count, square[1]), square])


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _residual_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _layer_norm(x + residual, weight, bias)


def _spelled_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.unflatten(-1, (-1, cos.shape[-1])).transpose(0, 1)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _formulas(target: Target, dtype: torch.dtype) -> Iterator[Kernel]:
    kernel = partial(Kernel, target=target, dtype=dtype, is_traced=True)
    narrow, wide = _rows(target, 768), _rows(target, 4096)
    yield kernel("gelu(x + bias)", lambda x, bias: F.gelu(x + bias), [wide, wide[1:]])
    yield kernel("silu(gate) * up", lambda gate, up: F.silu(gate) * up, [wide, wide])
    yield kernel("layer_norm(x + residual)", _residual_norm, [narrow] * 2 + [narrow[1:]] * 2)
    yield kernel("RMS norm as Llama spells it", _spelled_rms_norm, [wide, wide[1:]])
    for head in (target.size(64), target.size(128)):
        yield kernel(f"rotary, heads of {head}", _rotary, [wide, (wide[0], head), (wide[0], head)])
    yield kernel(
        "softmax(x / 8 + mask)", lambda x, mask: (x / 8 + mask).softmax(-1), [narrow, narrow[1:]]
    )


def sections(target: Target) -> list[Section]:
    caption = "A share is of the copy bandwidth, counting each operand and the result once."
    return [
        Section(f"{title} in {dtype_name(dtype)}", list(kernels(target, dtype)), 0.05, caption)
        for dtype in DTYPES
        for title, kernels in (("Operations", _operations), ("Formulas by `rt.trace`", _formulas))
    ]

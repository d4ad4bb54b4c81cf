"""Every native operation, on a million elements."""

import argparse
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import torch

import remotetensor as rt
from benchmarks.statements import fallback_row, measure_statement
from benchmarks.suite import Row, Section, below_floor, timing_cells

DTYPE_NAMES = ["float32", "float64", "bfloat16", "float16", "int32", "int64"]
SIDE = 1000


def _values(*shape: int) -> Callable[[torch.dtype], torch.Tensor]:
    def make(dtype: torch.dtype) -> torch.Tensor:
        if dtype == torch.bool:
            return torch.rand(shape) < 0.5
        return (torch.randn(shape) * (1 if dtype.is_floating_point else 100)).to(dtype)

    return make


def _between(
    low: float, high: float, shape: tuple[int, ...] = (SIDE, SIDE)
) -> Callable[[torch.dtype], torch.Tensor]:
    return lambda dtype: torch.empty(shape).uniform_(low, high).to(dtype)


OPERANDS: dict[str, Callable[[torch.dtype], torch.Tensor]] = {
    "x": _values(SIDE, SIDE),
    "y": _values(SIDE, SIDE),
    "z": _values(SIDE, SIDE),
    "row": _values(SIDE),
    "column": _values(SIDE, 1),
    "flat": _values(SIDE * SIDE),
    "batch": _values(16, 250, 250),
    "square": _values(250, 250),
    "image": _values(1, 64, 125, 125),
    "signal": _values(1, 64, 125 * 125),
    "channels": _values(64),
    "filters1d": _values(64, 64, 3),
    "filters2d": _values(64, 64, 3, 3),
    "depthwise": _values(64, 1, 3, 3),
    "heads": _values(8, 8, 250, 64),
    "sequence": _values(250, 16, 256),
    "w_in": _between(-0.1, 0.1, (3 * 256, 256)),
    "w_out": _between(-0.1, 0.1, (256, 256)),
    # Operands inside a function's domain.
    "positive": _between(1, 8),
    "unit": _between(-0.99, 0.99),
    "near_one": _between(0.999, 1.001),
    "variance": _between(0.5, 2, (64,)),
    # `equal`, `all` and `any` may stop at the first counter-example, so these have none.
    "ones": _between(1, 1),
    "other_ones": _between(1, 1),
    "zeros": _between(0, 0),
    "mask": lambda dtype: torch.rand(SIDE, SIDE) < 0.5,
    "bags": lambda dtype: torch.randint(SIDE, (SIDE // 10, 10)),
    "order": lambda dtype: torch.randperm(SIDE),
    "ids": lambda dtype: torch.randint(SIDE, (SIDE,)),
    "index": lambda dtype: torch.randint(SIDE, (SIDE, SIDE)),
    # Operands that are awkward for vectors.
    "timestamps": _between(1.7e9, 1.701e9),
    "negative": _between(-30, -2),
    "with_infinities": lambda dtype: _values(SIDE, SIDE)(dtype) / (torch.rand(SIDE, SIDE) < 0.9),
    "m3": _values(100_000, 3, 3),
    "m4": _values(60_000, 4, 4),
    "points": _values(300_000, 3),
    "narrow": _values(10_000, 4),
    "many_ids": lambda dtype: torch.randint(10_000, (25_000, 10)),
    "few_ids": lambda dtype: torch.tensor([2, 0]),
    "pixels": _values(4, 62, 62, 64),
}


@dataclass(frozen=True)
class Operation:
    statement: str
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"`{textwrap.shorten(self.statement, width=56, placeholder=' ...)')}`"

    def measure(self, seconds: float) -> Row:
        names = compile(self.statement, self.name, "eval").co_names
        operands = {name: OPERANDS[name](self.dtype) for name in names if name in OPERANDS}
        try:
            result = measure_statement(self.statement, operands, seconds)
        except rt.FallbackError as error:
            return fallback_row(error)
        cells = timing_cells(result.torch_seconds, result.our_seconds)
        speedup = result.torch_seconds / result.our_seconds
        return Row(
            cells | {"Error": f"{result.error:.0e}"}, below_floor(speedup, 1.0), result.agrees
        )


def _each(template: str, names: str) -> list[str]:
    return [template.format(name) for name in names.split()]


def _reductions(operand: str, names: str) -> list[str]:
    dims = ("", "dim=-1", "dim=0")
    return [f"{operand}.{name}({dim})" for name in names.split() for dim in dims]


ARITHMETIC = [
    *_each("x.{}(y)", "add sub mul maximum minimum"),
    *_each("x.{}(positive)", "div fmod remainder"),
    *_each("x.{}()", "neg abs sign"),
    *_each("x + {}", "2 row column y.T"),
    "x.pow(2)",
    "positive.pow(positive)",
    "x.clamp(-1, 1)",
    "torch.where(mask, x, y)",
    "x.masked_fill(mask, 0)",
]
MORE_ARITHMETIC = [
    "positive.reciprocal()",
    "x.lerp(y, 0.3)",
    "x.addcmul(y, z)",
    "x.addcdiv(y, positive)",
    "x.atan2(y)",
]
COMPARISON = [*_each("x.{}(y)", "eq ne lt le gt ge isclose"), "ones.equal(other_ones)"]
LOGICAL = [*_each("x.bitwise_{}(y)", "and or xor"), "x.bitwise_not()"]
SHIFTS = ["x << positive", "x >> positive"]
MATH = [
    *_each("x.{}()", "exp erf sin cos tan atan sinh cosh tanh asinh ceil floor round trunc frac"),
    *_each("positive.{}()", "log log1p sqrt rsqrt lgamma acosh"),
    *_each("unit.{}()", "asin acos atanh"),
]
ACTIVATIONS = [
    *_each("F.{}(x)", "relu relu6 leaky_relu elu silu mish sigmoid hardsigmoid hardswish softplus"),
    *_each("F.gelu(x, approximate='{}')", "none tanh"),
]
REDUCTIONS = [
    *_reductions("x", "sum mean min max amin amax argmin argmax var std norm"),
    *_reductions("near_one", "prod"),
    *_reductions("ones", "all"),
    *_reductions("zeros", "any"),
    "x.dist(y)",
    *_each("x.cumsum(dim={})", "-1 0"),
    "flat.cumsum(dim=0)",
    *_each("near_one.cumprod(dim={})", "-1 0"),
]
NORMALIZATION = [
    *_each("F.{}(x, dim=-1)", "softmax log_softmax normalize"),
    *_each("F.{}(x, dim=0)", "softmax log_softmax normalize"),
    f"F.layer_norm(x, ({SIDE},), row, row)",
    f"F.rms_norm(x, ({SIDE},), row)",
    "F.group_norm(image, 32, channels, channels)",
    "F.batch_norm(image, channels, variance, channels, channels)",
]
MATMULS = [
    "F.linear(x, y, row)",
    "batch.matmul(square)",
    "x.mm(y)",
    "batch.bmm(batch)",
    "x.mv(row)",
    "flat.dot(flat)",
    "row.outer(row)",
    "z.addmm(x, y)",
    "row.addmv(x, row)",
    "x.addr(row, row)",
    "batch.baddbmm(batch, batch)",
    "square.addbmm(batch, batch)",
]
NETWORKS = [
    "F.conv1d(signal, filters1d)",
    "F.conv2d(image, filters2d)",
    "F.conv2d(image, depthwise, groups=64)",
    *_each("F.{}(image, 2)", "max_pool2d avg_pool2d"),
    "F.adaptive_avg_pool2d(image, 7)",
    "F.embedding(ids, x)",
    "F.embedding_bag(bags, x)",
    "F.conv_transpose2d(image, filters2d, stride=2)",
    "F.scaled_dot_product_attention(heads, heads, heads)",
    (
        "F.multi_head_attention_forward(sequence, sequence, sequence, 256, 4, w_in, None, None, "
        "None, False, 0.0, w_out, None, training=False, need_weights=False)"
    ),
]
DATA_MOVEMENT = [
    "x.copy_(y)",
    "x.clone()",
    "x.T.contiguous()",
    "x.fill_(3)",
    "x.zero_()",
    "F.pad(image, (1, 1, 1, 1))",
    *_each("torch.{}([x, y], dim=0)", "cat stack"),
    *_each("torch.{}([x, y], dim=-1)", "cat stack"),
    *_each("x.index_select({}, ids)", "0 1"),
    "x.index_copy(0, order, y)",
    *_each("x.gather({}, index)", "0 1"),
]
AWKWARD_VALUES = [
    *_each("timestamps.{}(60)", "remainder fmod floor_divide"),
    *_each("timestamps.{}()", "sin cos tan"),
    "negative.lgamma()",
    "with_infinities.pow(positive)",
    "positive.pow(-2)",
]
AWKWARD_SHAPES = [
    "m3 @ m3",
    "m4 @ m4",
    "m4 @ m4[..., :1]",
    "points @ m3[0]",
    "F.embedding(many_ids, narrow)",
    "F.embedding_bag(many_ids, narrow)",
    *_each("{}.index_select(-1, few_ids)", "points m4"),
    "F.group_norm(pixels.permute(0, 3, 1, 2), 32, channels, channels)",
    "near_one[:, ::2].prod(dim=1)",
    *_each("points.{}(dim=0)", "sum argmax cumsum"),
    "points.cumsum(dim=1)",
]


def sections(options: argparse.Namespace) -> list[Section]:
    dtype = getattr(torch, options.dtype)

    def section(family: str, statements: list[str], dtype: torch.dtype = dtype) -> Section:
        title = f"{family}, {str(dtype).removeprefix('torch.')}"
        return Section(title, [Operation(s, dtype) for s in statements], seconds=0.3)

    casts = [f"x.to(torch.{name})" for name in DTYPE_NAMES if name != options.dtype]
    for_every_dtype = [
        section("Arithmetic", ARITHMETIC),
        section("Comparison", COMPARISON),
        section("Bitwise", LOGICAL + SHIFTS, torch.int32 if dtype.is_floating_point else dtype),
        section("Bitwise", LOGICAL, torch.bool),
        section("Data movement", DATA_MOVEMENT + casts),
    ]
    if not dtype.is_floating_point:
        return for_every_dtype
    return [
        *for_every_dtype,
        section("More arithmetic", MORE_ARITHMETIC),
        section("Math", MATH),
        section("Activations", ACTIVATIONS),
        section("Reductions", REDUCTIONS),
        section("Normalization", NORMALIZATION),
        section("Matmuls", MATMULS),
        section("Networks", NETWORKS),
        section("Awkward values", AWKWARD_VALUES),
        section("Awkward shapes", AWKWARD_SHAPES),
    ]

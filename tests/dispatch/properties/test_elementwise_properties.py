"""Elementwise operations and casts."""

import math
import operator

import pytest
import torch

import remotetensor as rt
from remotetensor.testing.agreement import BIT_EXACT, CANCELLING
from remotetensor.testing.checks.case import ALL_DTYPES, FLOATS, INTEGERS, NUMBERS
from remotetensor.testing.checks.elementwise import OVERLOADS

from .operands import assert_as_torch, examples, special_values

ALL_OVERLOADS = [overload for family in OVERLOADS.values() for overload in family]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
WRITABLE = ["dense", "permuted", "channels last", "offset", "stepped", "odd strides"]


def with_specials(draw, shape, dtype, **layouts):
    x = draw.sprinkled(draw.random(dtype)(*shape), special_values(dtype))
    return draw.laid_out(x, **layouts)


@examples(210)
def test_any_operation_in_any_layout(draw):
    overload = draw.choice(ALL_OVERLOADS)
    random, shape = draw.random(draw.choice(overload.dtypes)), draw.any_shape(least_rank=0)
    shapes = [shape, *(draw.broadcast_from(shape) for _ in overload.domains[1:])]
    operands = [d.sample(random, *s) for d, s in zip(overload.domains, shapes, strict=True)]
    assert_as_torch(overload.function, [draw.laid_out(x) for x in operands], overload.tolerance)


@pytest.mark.parametrize(
    "overload", ALL_OVERLOADS, ids=lambda overload: f"{overload.name} {overload.form}".strip()
)
def test_every_combination_of_special_values(overload):
    for dtype in overload.dtypes:
        axes = [special_values(domain.dtype or dtype) for domain in overload.domains]
        if not dtype.is_floating_point and overload.domains[-1].nonzero:
            # The lowest integer over -1 stops the process in torch.
            axes[-1] = axes[-1][(axes[-1] != 0) & (axes[-1] != -1)]
        if overload.tolerance is CANCELLING and len(axes) > 1 and dtype.is_floating_point:
            # Whether a product overflows on the way depends on the processor's fused multiply-add.
            axes = [axis[axis.abs() != torch.finfo(dtype).max] for axis in axes]
        grids = torch.meshgrid([torch.arange(len(axis)) for axis in axes], indexing="ij")
        operands = [axis[grid.flatten()] for axis, grid in zip(axes, grids, strict=True)]
        if overload.name in ("fmod", "remainder"):
            # Where the quotient overflows, torch's vector code gives NaN. Ours is exact.
            overflows = (operands[0] / operands[1]).isinf() & (operands[1] != 0)
            operands = [x[~overflows] for x in operands]
        assert_as_torch(overload.function, operands, overload.tolerance)


@examples(100)
def test_arithmetic_is_bit_exact_across_dtypes(draw):
    shape = draw.any_shape()
    x = with_specials(draw, shape, draw.choice(NUMBERS))
    y = with_specials(draw, draw.broadcast_from(shape), draw.choice(NUMBERS))
    assert_as_torch(draw.choice(ARITHMETIC), draw.permutation([x, y]), BIT_EXACT)


def test_an_expanded_operand_that_is_promoted_decides_the_strides_as_a_dense_one():
    x, y = torch.arange(5, dtype=torch.int32).expand(25, 5), torch.arange(125).view(5, 25).T
    assert_as_torch(operator.mul, [x, y], BIT_EXACT)


@examples(50)
def test_arithmetic_with_a_number_is_bit_exact(draw):
    x = with_specials(draw, draw.any_shape(), draw.choice(NUMBERS))
    number = draw.choice([0, -0.0, 1, -7, 0.1, 1e-3, 1234.5, math.inf, math.nan])
    assert_as_torch(draw.choice(ARITHMETIC), [x, number], BIT_EXACT)


@examples(70)
def test_writing_in_place_changes_only_the_view(draw):
    method = draw.choice([torch.Tensor.add_, torch.Tensor.mul_, torch.Tensor.copy_])
    shape, dtype = draw.any_shape(), draw.choice(NUMBERS)

    def memory_afterwards(x, y):
        count = x.untyped_storage().nbytes() // x.element_size()
        return method(x, y).as_strided([count], [1], 0)

    x = with_specials(draw, shape, dtype, layouts=WRITABLE)
    y = with_specials(draw, draw.broadcast_from(shape), dtype)
    assert_as_torch(memory_afterwards, [x, y], BIT_EXACT)


@examples(140)
def test_casts_are_bit_exact(draw):
    source, target = draw.choice(ALL_DTYPES), draw.choice(ALL_DTYPES)
    if source.is_floating_point and not target.is_floating_point and target != torch.bool:
        # A float outside the integer's range has no defined cast.
        x = draw.tensor(draw.any_shape(), source, low=-127 if target.is_signed else 0, high=127)
    else:
        x = with_specials(draw, draw.any_shape(), source)
    assert_as_torch(lambda x: x.to(target, copy=True), [x], BIT_EXACT)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_every_half_value_widens_and_every_tie_rounds_as_in_torch(half):
    values = torch.arange(-(2**15), 2**15).short().view(half)
    assert_as_torch(torch.Tensor.float, [values], BIT_EXACT)
    ties = (values[:-1].double() + values[1:].double()) / 2
    for wide in [ties.float(), ties]:
        near = torch.stack([wide.nextafter(wide * 0), wide, wide.nextafter(wide * 2)])
        assert_as_torch(lambda x: x.to(half), [near], BIT_EXACT)


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_that_are_representable_are_exact(dtype):
    info = torch.finfo(dtype)
    limit = int(2 / info.eps)
    powers = [(b, e, b**e) for b in range(-4096, 4097) for e in range(int(math.log2(limit)) + 1)]
    powers = [(b, e, result) for b, e, result in powers if max(abs(b), abs(result)) <= limit]
    powers += [(result, 1 / e, b) for b, e, result in powers if b > 0 and e in (2, 4, 8)]
    powers += [(b / 4, e, result / 4**e) for b, e, result in powers if e in (2, 3, 4)]
    lowest, highest = int(math.log2(info.tiny * info.eps)), math.frexp(info.max)[1]
    powers += [(2, k, 2.0**k) for k in range(lowest, highest)]
    base, exponent, expected = torch.tensor(powers, dtype=torch.float64).to(dtype).T
    with rt.strict():
        actual = rt.RemoteTensor.from_torch(base) ** exponent
    assert [powers[i] for i in (actual.to_torch() != expected).nonzero()] == []


def test_powers_with_a_number_are_exact():
    with rt.strict():
        assert (10 ** rt.arange(11.0)).tolist() == [10**k for k in range(11)]
        assert (rt.arange(60.0) ** 4).tolist() == [k**4 for k in range(60)]


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    "divide",
    [operator.floordiv, operator.mod, torch.fmod, lambda x, y: x.div(y, rounding_mode="trunc")],
)
def test_integer_division_by_zero_raises(divide, dtype):
    x = rt.ones(70, dtype=dtype)
    for divisor in [0, rt.arange(69, -1, -1, dtype=dtype)]:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            divide(x, divisor)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_lowest_integer_over_minus_one_wraps_around(dtype):
    lowest = torch.iinfo(dtype).min
    x, divisor = rt.full([9], lowest, dtype=dtype), rt.full([9], -1, dtype=dtype)
    with rt.strict():
        assert (x // divisor).tolist() == [lowest] * 9
        assert (x % divisor).tolist() == [0] * 9

"""Rounding errors and special values of the vectorized elementary functions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from common import run_script
from mpmath import mp  # type: ignore[import-untyped, unused-ignore]

import remotetensor as rt

# float64 gets fewer points because its reference, mpmath, is slow.
POINTS_PER_RANGE = {torch.float32: 20_000, torch.float64: 60}
REFERENCE_BITS = 120


@dataclass(frozen=True)
class Function:
    name: str
    max_ulps: float
    arity: int = 1


FUNCTIONS = [
    Function("exp", 1.5),
    Function("expm1", 2.5),
    Function("log", 1),
    Function("log1p", 2),
    Function("sin", 2),
    Function("cos", 2),
    Function("tan", 4),
    Function("asin", 2.5),
    Function("acos", 1.5),
    Function("atan", 2.5),
    Function("sinh", 2),
    Function("cosh", 2),
    Function("tanh", 1.5),
    Function("asinh", 2),
    Function("acosh", 2.5),
    Function("atanh", 2.5),
    Function("erf", 2),
    Function("lgamma", 5),  # Within 4, except below -2, where the error is libm's.
    Function("atan2", 2.5, arity=2),
    Function("pow", 1.5, arity=2),
    Function("fmod", 0, arity=2),
]

MPMATH_SPELLINGS: dict[str, Callable[..., Any]] = {
    "lgamma": lambda x: mp.loggamma(x).real,
    "pow": lambda x, y: mp.power(x, y).real,
    "fmod": math.fmod,
}

each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.fixture(autouse=True, scope="module")
def single_threaded_torch() -> Iterator[None]:
    """On a busy machine, waking torch's threads takes longer than these small references do."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run_natively(operation: Callable[..., Any], *arguments: torch.Tensor) -> torch.Tensor:
    with rt.strict():
        result: torch.Tensor = operation(*map(rt.RemoteTensor.from_torch, arguments)).to_torch()
    return result


def sample_points(dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Shuffled, so that lanes of one vector take different paths."""
    generator = torch.Generator().manual_seed(seed)
    info = torch.finfo(dtype)

    def uniform(low: float, high: float) -> torch.Tensor:
        points = torch.empty(POINTS_PER_RANGE[dtype], dtype=torch.float64)
        return points.uniform_(low, high, generator=generator)

    subnormal_exponent = math.log2(info.tiny * info.eps)
    sizes = torch.cat(
        [
            uniform(0, 1),
            uniform(0, 10),
            uniform(0, 20).round(),
            uniform(0, 1.2 * math.log(info.max)),
            uniform(-24, 24).exp2(),
            uniform(subnormal_exponent, math.log2(info.max)).exp2(),
            uniform(0, info.tiny),
            1 + uniform(-1, 1) * uniform(math.log2(info.eps), 0).exp2(),
            uniform(0, 20).exp2().round() * (math.pi / 2),
        ]
    )
    signs = 2 * torch.randint(2, sizes.shape, generator=generator) - 1
    return (sizes * signs)[torch.randperm(len(sizes), generator=generator)].to(dtype)


def special_points(dtype: torch.dtype) -> torch.Tensor:
    info = torch.finfo(dtype)
    subnormal = 4 * info.tiny * info.eps  # torch's log1p rounds the very smallest one to zero.
    sizes = [0, subnormal, info.tiny, 0.5, 1, 2, 3, 1 / info.eps + 1, info.max, math.inf]
    points = torch.tensor([*sizes, math.nan], dtype=dtype)
    return torch.cat([points, -points])


def torch_reference(function: Function, arguments: list[torch.Tensor]) -> torch.Tensor:
    """In float64. Strided operands keep torch off its SIMD loops, which can overflow early."""
    strided = [argument.double().repeat_interleave(2)[::2] for argument in arguments]
    result: torch.Tensor = getattr(torch, function.name)(*strided)
    return result


def absolute_errors(
    function: Function, arguments: list[torch.Tensor], actual: torch.Tensor
) -> torch.Tensor:
    if actual.dtype == torch.float32:
        return (actual - torch_reference(function, arguments)).abs()
    exact = MPMATH_SPELLINGS.get(function.name) or getattr(mp, function.name)
    rows = torch.stack([actual, *arguments], dim=1).tolist()
    with mp.workprec(REFERENCE_BITS):
        errors = [float(abs(value - exact(*map(mp.mpf, point)))) for value, *point in rows]
    return torch.tensor(errors, dtype=torch.float64)


def ulp_of(values: torch.Tensor) -> torch.Tensor:
    info = torch.finfo(values.dtype)
    exponents = torch.frexp(values.abs().clamp(min=info.tiny)).exponent
    return (exponents - 1).double().exp2() * info.eps


def assert_matches_reference(function: Function, arguments: list[torch.Tensor]) -> None:
    actual = run_natively(getattr(torch, function.name), *arguments)
    expected = torch_reference(function, arguments).to(actual.dtype)

    is_special = ~expected.isfinite() | (expected == 0)
    for argument in arguments:
        is_special |= ~argument.isfinite() | (argument == 0)
    torch.testing.assert_close(
        actual[is_special], expected[is_special], atol=0, rtol=0, equal_nan=True
    )
    is_number = ~expected.isnan()
    assert torch.equal(actual[is_number].signbit(), expected[is_number].signbit())

    ordinary = [argument[~is_special] for argument in arguments]
    ulps = absolute_errors(function, ordinary, actual[~is_special]) / ulp_of(expected[~is_special])
    worst_point = [argument[ulps.argmax()].item() for argument in ordinary]
    assert ulps.max() <= function.max_ulps, f"at {worst_point}"


@each_dtype
@each_function
def test_error_over_the_whole_range(function: Function, dtype: torch.dtype) -> None:
    arguments = [sample_points(dtype, seed) for seed in range(function.arity)]
    assert_matches_reference(function, arguments)


@each_dtype
@each_function
def test_special_values(function: Function, dtype: torch.dtype) -> None:
    grids = torch.meshgrid([special_points(dtype)] * function.arity, indexing="ij")
    assert_matches_reference(function, [grid.flatten() for grid in grids])


@each_dtype
@each_function
def test_lanes_are_independent(function: Function, dtype: torch.dtype) -> None:
    operation = getattr(torch, function.name)
    arguments = [sample_points(dtype, seed) for seed in range(function.arity)]
    order = arguments[0].argsort()
    shuffled = run_natively(operation, *arguments)
    in_order = run_natively(operation, *(argument[order] for argument in arguments))
    torch.testing.assert_close(shuffled[order], in_order, atol=0, rtol=0, equal_nan=True)


@each_dtype
def test_pow_with_results_near_overflow_and_underflow(dtype: torch.dtype) -> None:
    """There the exponent magnifies the logarithm's error most."""
    base = torch.linspace(0.5, 2, 10 * POINTS_PER_RANGE[dtype], dtype=dtype)
    exponent = 0.99 * math.log(torch.finfo(dtype).max) / base.log()
    exponent[::2] *= -1
    assert_matches_reference(next(f for f in FUNCTIONS if f.name == "pow"), [base, exponent])


def test_lgamma_beside_its_negative_zeros_and_poles() -> None:
    centres = torch.tensor([-2.4570247, -2.7476826, -3.1435809, -3.9552943, -4.0393618, -2, -9])
    neighbours = centres.view(torch.int32)[:, None] + torch.arange(-99, 100, dtype=torch.int32)
    lgamma = next(f for f in FUNCTIONS if f.name == "lgamma")
    assert_matches_reference(lgamma, [neighbours.view(torch.float32).flatten()])


@each_dtype
def test_inverse_square_of_many_elements_is_torchs(dtype: torch.dtype) -> None:
    values = torch.cat([sample_points(dtype, 0)[:500], special_points(dtype)])
    x: Any = rt.RemoteTensor.from_torch(values.repeat(67, 1, 1))
    for view in (x, x.transpose(0, 2), x[..., 1:]):
        expected = view.to_torch() ** -2
        with rt.strict():
            results = view**-2, view.clone().pow_(-2)
        for actual in results:
            torch.testing.assert_close(actual.to_torch(), expected, atol=0, rtol=0, equal_nan=True)
        assert results[0].stride() == expected.stride()


def test_a_tensor_of_minus_two_is_an_ordinary_exponent() -> None:
    """The square of this base overflows, and its power does not."""
    x, exponent = torch.full((20,), 2.0**65), torch.tensor(-2.0)
    with rt.strict():
        powers = [rt.RemoteTensor.from_torch(x).pow(y) for y in (-2, exponent)]
    assert [y.tolist() for y in powers] == [[0.0] * 20, [2.0**-130] * 20]


@each_dtype
def test_gelu_error_is_small_next_to_its_input(dtype: torch.dtype) -> None:
    x = torch.linspace(-10, 10, 10 * POINTS_PER_RANGE[dtype], dtype=dtype)
    expected = x * torch.special.erfc(-x.double() / math.sqrt(2)) / 2
    errors = (run_natively(F.gelu, x) - expected).abs()
    assert (errors <= 2.5 * torch.finfo(dtype).eps * x.abs()).all()


@each_dtype
def test_gelu_is_relu_in_the_far_tails(dtype: torch.dtype) -> None:
    x = torch.tensor([-1e30, -100, -9, 9, 100, 1e30, math.nan], dtype=dtype)
    torch.testing.assert_close(run_natively(F.gelu, x), x.relu(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.skipif("baseline" not in rt.backend.native.instruction_sets(), reason="needs x86")
@pytest.mark.slow
def test_without_fused_multiply_add_steps_overflow_where_torchs_do() -> None:
    run_script("""
        import os
        os.environ.update(ATEN_CPU_CAPABILITY="default", REMOTETENSOR_ISA="baseline")
        import torch
        import remotetensor as rt

        def results(x):
            return [(-x).add(x, alpha=2), (-x).addcmul(x, x * 0 + 2), x.lerp(x / 2, 4.0)]

        x = torch.tensor([3e38, 1.0] * 20)
        with rt.strict():
            ours = [y.tolist() for y in results(rt.RemoteTensor.from_torch(x))]
        assert ours == [y.tolist() for y in results(x)]
    """)

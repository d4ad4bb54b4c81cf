"""Reductions, scans, softmax and the norms."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt
from remotetensor.testing.agreement import EQUAL, Tolerance
from remotetensor.testing.checks.case import FLOATS, NUMBERS, NUMBERS_AND_BOOL, remote_with_layout

from .operands import assert_as_torch, examples, special_values

SPECIALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40]


def some_dims(draw, rank):
    return draw.permutation(range(rank))[: draw.integer(1, rank)]


def one_dim(draw, shape):
    return draw.integer(-len(shape), len(shape) - 1)


@examples(100)
def test_sums_over_any_dims(draw):
    function = draw.choice([torch.sum, torch.mean, torch.linalg.vector_norm])
    shape = draw.any_shape()
    dtype = draw.choice(NUMBERS_AND_BOOL if function is torch.sum else FLOATS)
    dims = some_dims(draw, len(shape))
    terms = math.prod(shape[dim] for dim in dims) if function is torch.sum else 1
    x = draw.tensor(shape, dtype, SPECIALS, low=-1, high=1)
    call = partial(function, dim=dims, keepdim=draw.flag())
    assert_as_torch(call, [x], Tolerance(32, floor=math.sqrt(terms)))


@examples(40)
def test_variance_is_not_spoilt_by_the_mean(draw):
    shape, mean = draw.any_shape(), draw.choice([0, 100])
    x = draw.tensor(shape, draw.choice(FLOATS), SPECIALS, low=mean - 1, high=mean + 1)
    function = draw.choice([torch.var, torch.std])
    call = partial(function, dim=some_dims(draw, len(shape)), correction=0, keepdim=draw.flag())
    assert_as_torch(call, [x], Tolerance(256, floor=1))


@examples(140)
def test_extremes_and_their_first_places(draw):
    shape, dtype = draw.any_shape(), draw.choice(NUMBERS)
    x = draw.laid_out(draw.sprinkled(draw.random(dtype)(*shape), special_values(dtype)))
    name = draw.choice(["amin", "amax", "all", "any", "min", "max", "argmin", "argmax"])
    dim = some_dims(draw, len(shape)) if name in ("amin", "amax") else one_dim(draw, shape)
    if name.startswith("arg") and draw.flag():
        dim = None
    assert_as_torch(partial(getattr(torch, name), dim=dim, keepdim=draw.flag()), [x], EQUAL)


@examples(70)
def test_scans_and_products(draw):
    function = draw.choice([torch.cumsum, torch.cumprod, torch.prod])
    shape, dtype = draw.any_shape(), draw.choice(NUMBERS_AND_BOOL)
    dim = one_dim(draw, shape)
    bounds = {"low": 0.99, "high": 1.01} if dtype.is_floating_point else {}
    x = draw.tensor(shape, dtype, SPECIALS[:-1], **bounds)
    if function is not torch.cumsum and shape[dim] > 513 and dtype.is_floating_point:
        x = x.sign() if dtype.itemsize == 2 else x.clamp(0.9999, 1.0001)  # Stays in range.
    assert_as_torch(function, [x, dim], Tolerance(4 + shape[dim] * (function is torch.prod)))


@examples(80)
def test_softmax(draw):
    shape, spread = draw.any_shape(), draw.choice([1, 8, 60])
    x = draw.tensor(shape, draw.choice(FLOATS), SPECIALS, low=-spread, high=spread)
    if draw.flag():
        assert_as_torch(F.softmax, [x, one_dim(draw, shape)], Tolerance(32 + 2 * spread))
    else:
        assert_as_torch(F.log_softmax, [x, one_dim(draw, shape)], Tolerance(32, floor=1))


def spread_rows(draw, shape, dtype):
    """Norms magnify the rounding of a row whose elements nearly agree, so these alternate."""
    steps = 3 * (torch.arange(math.prod(shape)).view(shape) % 2)
    x = (draw.random(dtype)(*shape, low=0, high=1) + steps).to(dtype)
    layouts = ["dense", "permuted", "channels last", "offset", "stepped", "odd strides"]
    return draw.laid_out(draw.sprinkled(x, torch.tensor([math.nan])), layouts)


@examples(70)
def test_layer_norm_and_rms_norm(draw):
    shape, dtype = draw.shape(draw.integer(1, 3), draw.choice([500, 80_000])), draw.choice(FLOATS)
    trailing = shape[draw.integer(0, len(shape) - 1) :]
    weight, bias = (draw.tensor(trailing, dtype) if draw.flag() else None for _ in range(2))
    arguments = [spread_rows(draw, shape, dtype), trailing, weight]
    if draw.flag():
        assert_as_torch(F.layer_norm, [*arguments, bias], Tolerance(64, floor=1))
    else:
        assert_as_torch(F.rms_norm, [*arguments, 1e-6], Tolerance(64, floor=1))


@examples(40)
def test_batch_norm_and_group_norm(draw):
    groups, dtype = draw.integer(1, 3), draw.choice(FLOATS)
    channels = groups * draw.size(33)
    shape = [draw.integer(1, 3), channels, *draw.shape(draw.integer(0, 1), 17), 1 + draw.size(33)]
    x = spread_rows(draw, shape, dtype)
    mean, variance, weight, bias = (draw.tensor([channels], dtype, low=0.5) for _ in range(4))
    if draw.flag():
        assert_as_torch(F.batch_norm, [x, mean, variance, weight, bias], Tolerance(64, floor=1))
    else:
        assert_as_torch(F.group_norm, [x, groups, weight, bias], Tolerance(64, floor=1))


@examples(30)
def test_group_norm_of_channels_last_images(draw):
    groups, dtype = draw.size(33), draw.choice(FLOATS)
    channels = groups * (1 + draw.size(17))
    shape = [draw.integer(1, 3), *draw.shape(draw.integer(2, 3), 100_000 // channels), channels]
    steps = 3 * (torch.arange(channels) % 2)
    x = draw.sprinkled(draw.random(dtype)(*shape, low=0, high=1) + steps, torch.tensor([math.nan]))
    weight, bias = (draw.tensor([channels], dtype) for _ in range(2))
    arguments = [x.movedim(-1, 1), groups, *([weight, bias] if draw.flag() else [])]
    # torch's kernel for this layout takes the variance from a sum of squares, which rounds more.
    assert_as_torch(F.group_norm, arguments, Tolerance(1024, floor=1))


LONG = 2**21


@pytest.mark.parametrize(
    ("total", "terms"),
    [
        pytest.param(lambda x: x.sum(), LONG, id="sum"),
        pytest.param(lambda x: x.view(-1, 16).sum(0), LONG / 16, id="columns"),
        pytest.param(lambda x: x.view(-1, 4)[:, :3].sum(), LONG * 3 / 4, id="short runs"),
        pytest.param(lambda x: x.mean(), 1, id="mean"),
        pytest.param(lambda x: x.norm(), LONG**0.5, id="norm"),
        pytest.param(lambda x: x.cumsum(0)[-1], LONG, id="cumsum"),
        pytest.param(lambda x: x.dot(torch.ones_like(x)), LONG, id="dot"),
        pytest.param(lambda x: x.view(2, 1, -1) @ x.new_ones(2, LONG // 2, 1), LONG / 2, id="bmm"),
        pytest.param(lambda x: x.new_ones(2, 1, LONG // 16) @ x.view(2, -1, 8), LONG / 16, id="T"),
        pytest.param(lambda x: (x * 0).softmax(0) * x, 1 / LONG, id="softmax"),
        pytest.param(lambda x: F.adaptive_avg_pool2d(x.view(1, 1024, -1), 1), 1, id="pool"),
    ],
)
def test_long_sums_keep_their_accuracy(total, terms):
    """Added one by one in float32, these would be off by a percent."""
    x = rt.full([LONG], 0.1)
    with rt.strict():
        result = total(x).to_torch()
    torch.testing.assert_close(result, torch.full_like(result, 0.1 * terms), rtol=3e-5, atol=0)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("shape", [(1_000_000,), (500_000, 8)])
def test_long_products_of_factors_near_one_keep_their_accuracy(shape, step):
    """Multiplied in short chains of float32, these come out low by 2e-4."""
    x = torch.empty(shape).uniform_(0.999, 1.001, generator=torch.Generator().manual_seed(0))
    with rt.strict():
        result = rt.RemoteTensor.from_torch(x)[::step].prod(0).to_torch()
    torch.testing.assert_close(result.double(), x[::step].double().prod(0), rtol=2e-7, atol=0)


def exact_powers_of_two(draw, dtype):
    """Exponents in the whole range of the dtype, whose sum along dimension 0 is small."""
    largest = int(math.log2(torch.finfo(dtype).max)) - 1
    shape = [draw.size(8193), *draw.shape(draw.integer(0, 2), 33)]
    random = draw.random(torch.int64)
    exponents = random.indices(*shape, below=largest)
    pairs = torch.stack([exponents, -exponents], dim=1).flatten(0, 1)
    return torch.cat([pairs, random.indices(1, *shape[1:], below=9) - 4])


@examples(40)
def test_a_product_in_range_never_overflows_on_the_way(draw):
    dtype = draw.choice(FLOATS)
    exponents = exact_powers_of_two(draw, dtype)
    x = draw.laid_out(-exponents.double().exp2().to(dtype), ["dense", "permuted", "stepped"])
    with rt.strict():
        result = remote_with_layout(x).prod(0).to_torch()
    assert torch.equal(result, -exponents.sum(0).double().exp2().to(dtype))


@pytest.mark.usefixtures("on_each_instruction_set")
@pytest.mark.parametrize(("dtype", "power"), [(torch.float32, 126), (torch.float64, 1022)])
def test_a_short_rows_product_never_overflows_on_the_way(dtype, power):
    for half in range(1, 80):
        x = torch.tensor([2.0**power] * half + [2.0**-power] * half + [3.0], dtype=dtype)
        with rt.strict():
            assert rt.RemoteTensor.from_torch(x).prod().item() == 3


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_of_special_values(dtype):
    values = special_values(dtype)
    pairs = torch.cartesian_prod(values, values)
    for x in (pairs, F.pad(pairs, (20, 30), value=1)):
        assert_as_torch(torch.prod, [x, 1], Tolerance(1, signed_zeros=True))
        assert_as_torch(torch.prod, [x.T.contiguous(), 0], Tolerance(1, signed_zeros=True))


@examples(30)
def test_a_sum_in_range_never_overflows_on_the_way(draw):
    dtype, count = draw.choice([torch.float32, torch.float64]), draw.size(8193)
    huge = 2.0 ** (127 if dtype == torch.float32 else 1023)
    column = torch.tensor([huge, -huge] * count + [huge], dtype=dtype)
    tiny = torch.full_like(column, torch.finfo(dtype).tiny)
    x = torch.stack([column, tiny, column.abs(), tiny - math.inf] * draw.size(9), dim=1)
    with rt.strict():
        result = remote_with_layout(draw.laid_out(x, ["dense", "permuted", "stepped"])).sum(0)
    expected = [huge, tiny[0].item() * len(x), math.inf, -math.inf]
    assert result.tolist() == expected * (x.shape[1] // 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("share", [1e-30, 1e-20, 0.7])
def test_equal_elements_have_no_variance(dtype, share):
    """Even where their sum rounds by much, or overflows."""
    x = rt.full([2, 32, 5, 7], share * torch.finfo(dtype).max, dtype=dtype)
    images = x.contiguous(memory_format=torch.channels_last)
    with rt.strict():
        results = [x.var(), x.std(1), F.layer_norm(x, [5, 7]), F.group_norm(images, 4)]
    assert [result.to_torch().count_nonzero() for result in results] == [0] * 4


@examples(10)
def test_sums_do_not_depend_on_the_thread_count(draw):
    x = rt.RemoteTensor.from_torch(draw.tensor(draw.permutation([draw.size(9), 70001]), FLOATS[0]))
    dim, results = draw.choice([0, 1, None]), []
    for threads in [1, 2, 5]:
        torch.set_num_threads(threads)
        with rt.strict():
            results.append(x.sum(dim).to_torch())
    assert all(torch.equal(result, results[0]) for result in results)

"""Quantizing one matrix, and the kernels that use it, on every instruction set."""

import math

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, randn, relative_error

import remotetensor as rt
from remotetensor.weights.quantized import packing
from remotetensor.weights.quantized.formats import FORMATS
from weights.quantized.support import assert_near, each_format, random_blocks, weight_of

pytestmark = pytest.mark.usefixtures("on_each_instruction_set")

each_dtype = pytest.mark.parametrize("dtype", packing.FLOATS, ids=str)


def linear(x, weight, bias=None):
    with rt.strict(), rt.profile() as profile:
        result = F.linear(x, weight, bias)
    assert profile.native == {"linear": 1}
    assert type(result) is rt.RemoteTensor
    return result.to_torch()


def exact_weight(rows, cols, format, zero_columns):
    """Rounding would not leave an int4 weight exactly zero."""
    blocks = random_blocks(FORMATS[format], rows, cols)
    blocks.codes[:, zero_columns] = 0 if format == "int8" else 8
    return weight_of(blocks._replace(offsets=None if format == "int8" else -8 * blocks.scales))


@each_format
@each_dtype
@pytest.mark.parametrize(
    ("rows", "cols"), [(1, 1), (3, 7), (16, 32), (33, 65), (20, 3100), (50, 3100)]
)
def test_matmuls_of_any_size(format, dtype, rows, cols):
    weight = rt.quantize(randn(rows, cols).to(dtype), format)
    for count in (1, 2, 3, 5, 8, 13, 301):
        x, bias = randn(count, cols, seed=1).to(dtype), randn(rows, seed=2).to(dtype)
        expected = F.linear(x.float(), weight.to_torch().float(), bias.float())
        assert_near(linear(x, weight, bias), expected.to(dtype), rows * cols)


@each_format
def test_inputs_of_any_layout(format):
    weight = rt.quantize(randn(20, 40), format)
    wide = randn(3, 40, 80)
    inputs = [wide[0, 0, :40], wide[..., ::2], wide.mT, wide[0, :1, 1:41].expand(7, 40)]
    for x in inputs:
        bias = randn(40)[::2]
        assert_near(linear(x, weight, bias), F.linear(x, weight.to_torch(), bias))
    assert F.linear(torch.empty(0, 3, 40), weight).shape == (0, 3, 20)


@each_format
def test_the_other_orientation(format):
    values, x, bias = randn(70, 20), randn(4, 70, seed=1), randn(20)
    weight = rt.quantize(values, format, transposed=True)
    assert_equal(weight.to_torch(), rt.quantize(values.T, format).to_torch().T)
    with rt.strict(), rt.profile() as profile:
        results = [torch.addmm(bias, x, weight), x @ weight, x.mm(weight), F.linear(x, weight.T)]
    assert profile.native == {"addmm": 1, "matmul": 1, "mm": 1, "linear": 1}
    for result, added in zip(results, (bias, 0, 0, 0), strict=True):
        assert_near(result, x @ weight.to_torch() + added)


@each_format
@each_dtype
def test_kernels_and_plain_torch_read_the_bytes_alike(format, dtype):
    weight = rt.quantize(randn(37, 75).to(dtype), format)
    packed = weight.packed.to_torch()
    assert_equal(weight.to_torch(), packing.dequantize(packed, *weight.matrix))
    # This also shows that the padding is all zeros.
    assert_equal(packing.pack(weight.blocks()), packed)
    index = torch.tensor([[36, 0], [17, 17]], dtype=torch.int32).T
    with rt.strict(), rt.profile() as profile:
        rows = F.embedding(index, weight)
    assert profile.native == {"embedding": 1}
    assert_equal(rows, F.embedding(index, weight.to_torch()))


def test_int8_is_within_half_a_step_and_is_stable():
    values = randn(32, 96) * torch.logspace(-30, 30, 32)[:, None]
    restored = rt.quantize(values, "int8").to_torch()
    steps = values.view(32, 3, 32).abs().amax(2, keepdim=True) / 127
    assert ((restored - values).view(32, 3, 32).abs() <= 0.505 * steps).all()
    assert_equal(rt.quantize(restored, "int8").to_torch(), restored)


def test_int4_beats_rounding_between_the_extremes():
    values = randn(256, 32)
    low, high = values.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    rounded = ((values - low) / step).round() * step + low
    assert relative_error(rt.quantize(values, "int4").to_torch(), values) < 0.92 * relative_error(
        rounded, values
    )


@each_format
@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e8, 1e25])
def test_accuracy_does_not_depend_on_the_scale(format, scale):
    values, x = randn(20, 70), randn(3, 70, seed=1)
    weight = rt.quantize(values * scale, format)
    assert relative_error(weight.to_torch(), values * scale) < (0.007 if format == "int8" else 0.08)
    assert_near(linear(x / scale, weight), F.linear(x / scale, weight.to_torch()))


@each_format
@each_dtype
def test_zero_constant_tiny_and_huge_rows_stay_finite(format, dtype):
    limits = torch.finfo(dtype)
    values = randn(6, 40).clamp(-1, 1).to(dtype)
    values[0], values[1], values[2] = 0, 0.75, limits.tiny * limits.eps
    values[3] *= limits.tiny
    values[4] *= min(limits.max, 9e36)
    restored = rt.quantize(values, format).to_torch()
    assert restored.isfinite().all()
    assert not restored[0].any()
    assert relative_error(restored[1], values[1]) < 0.005
    assert relative_error(restored[4], values[4]) < 0.1
    x = torch.stack([values[0], values[2], values[3], values[5]])
    result = linear(x, rt.quantize(values[:4], format))
    assert result.isfinite().all()
    assert not result[0].any()


@each_format
@pytest.mark.parametrize("count", [1, 12])
def test_extreme_codes_do_not_saturate(format, count):
    values = torch.ones(16, 4096)
    values[1::2], values[:, ::32] = -1, -1
    weight = rt.quantize(values, format)
    for x in (torch.ones(count, 4096), -torch.ones(count, 4096)):
        assert_near(linear(x, weight), F.linear(x, weight.to_torch()))


SMALL_AND_LARGE = pytest.mark.parametrize(("rows", "cols"), [(16, 32), (70, 250), (270, 250)])
FEATURES = {
    "one": slice(5, 6),
    "the last": slice(-1, None),
    "neighbours": slice(3, 6),
    "one in each block": slice(7, None, 32),
    "every eighth": slice(None, None, 8),
}


@each_format
@SMALL_AND_LARGE
@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
def test_large_features_leave_the_others_their_precision(format, rows, cols, features):
    weight = exact_weight(rows, cols, format, zero_columns=features)
    for count in (1, 9, 43):
        for size in (1e3, 1e5, -1e37):
            x = randn(count, cols, seed=1)
            x[:, features] = size
            # The result comes from the small features alone.
            assert relative_error(linear(x, weight), F.linear(x, weight.to_torch())) < 0.01


@each_format
def test_large_features_are_found_among_values_of_many_sizes(format):
    weight = exact_weight(270, 256, format, zero_columns=FEATURES["one in each block"])
    x = F.gelu(randn(9, 256) * 2 - 2)
    x[:, FEATURES["one in each block"]] = 1e4
    assert relative_error(linear(x, weight), F.linear(x, weight.to_torch())) < 0.01


@each_format
def test_each_block_of_the_input_has_its_own_scale(format):
    weight, x = exact_weight(270, 256, format, zero_columns=slice(32, None)), randn(9, 256)
    x[:, 32:] *= 1e6 if format == "int8" else 1e4  # Offsets cancel only as floats do.
    assert relative_error(linear(x, weight), F.linear(x, weight.to_torch())) < 0.01


@each_format
@SMALL_AND_LARGE
def test_an_outlier_is_multiplied_exactly(format, rows, cols):
    weight, x = rt.quantize(randn(rows, cols), format), randn(43, cols) * 1e-9
    x[range(43), [7 * row % cols for row in range(43)]] = randn(43, seed=1).exp()
    assert relative_error(linear(x, weight), F.linear(x, weight.to_torch())) < 1e-6


@SMALL_AND_LARGE
@pytest.mark.parametrize("size", [1e-30, 1e-32, 1e-36, 1e-39])
def test_tiny_inputs_keep_their_precision(rows, cols, size):
    weight, x = rt.quantize(randn(rows, cols) * 1e25, "int8"), randn(9, cols) * size
    assert_near(linear(x, weight), F.linear(x, weight.to_torch()), rows * cols)


def test_an_input_of_nothing_but_outliers():
    weight, x = rt.quantize(randn(8, 512), "int8"), (randn(600, 512).abs() + 1) * 2e33
    assert relative_error(linear(x, weight), F.linear(x, weight.to_torch())) < 1e-6


@each_format
@SMALL_AND_LARGE
def test_what_is_not_finite_gives_what_torch_gives(format, rows, cols):
    weight, x = exact_weight(rows, cols, format, zero_columns=slice(2, 3)), randn(9, cols)
    x[0, -1], x[1, 2], x[2, 5], x[3, 5:7], x[4], x[5] = (math.inf,) * 2 + (-math.inf,) * 3 + (0,)
    x[6, 1] = math.nan
    result, expected = linear(x, weight), F.linear(x, weight.to_torch())
    assert expected[0].isinf().any()
    assert_equal(result[:7], expected[:7])
    assert_near(result[7:], expected[7:], rows * cols)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@SMALL_AND_LARGE
def test_every_format_is_multiplied_and_looked_up(format, rows, cols):
    blocks = random_blocks(format, rows, cols)
    weight, values = weight_of(blocks), blocks.values(torch.float32)
    assert (weight.block_format, weight.format) == (format.name, f"int{format.bits}")
    assert_equal(weight.to_torch(), values)
    with rt.strict():
        assert_equal(F.embedding(torch.arange(rows), weight), values)
    for count in (1, 3, 9, 43):
        x = randn(count, cols)
        x[:, 1] = 30
        assert_near(linear(x, weight), F.linear(x, values), rows * cols)

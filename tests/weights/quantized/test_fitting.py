"""The moments of a matrix's inputs make its outputs more exact, and no moments make them bad."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, randn, relative_error

import remotetensor as rt
from remotetensor.weights.quantized import packing

from .support import correlated_inputs, each_format, moments_of

pytestmark = pytest.mark.usefixtures("on_each_instruction_set")

each_kind = pytest.mark.parametrize("kind", ["squares", "products"])


def fitted(values, format="int4", moments=None, **options):
    return rt.quantize(values, format, moments=moments, **options).to_torch()


def output_error(values, x, format="int4", moments=None):
    return relative_error(F.linear(x, fitted(values, format, moments)), F.linear(x, values))


@each_format
def test_mean_squares_make_the_heavy_columns_exact(format):
    values, x = randn(50, 200), randn(400, 200, seed=1)
    x[:, ::20] *= 20
    plain = output_error(values, x[200:], format)
    assert output_error(values, x[200:], format, moments_of(x[:200], "squares")) < 0.6 * plain


@pytest.mark.parametrize("cols", [200, 64, 31])
@pytest.mark.parametrize(("samples", "most"), [(2000, 0.75), (40, 0.95), (1, 1.05)])
def test_error_feedback_beats_mean_squares_on_other_inputs(cols, samples, most):
    values, x = randn(75, cols), correlated_inputs(500 + samples, cols)
    weighted, fed_back = (
        output_error(values, x[:500], moments=moments_of(x[500:], kind))
        for kind in ("squares", "products")
    )
    assert fed_back < most * weighted


def hostile_inputs():
    x, column = randn(8, 100), torch.arange(100)
    return {
        "tiny": x * 1e-22,
        "huge": x * 1e18,
        "one column": x * (column == 5),
        "two huge columns": torch.where(column < 2, x * 1e15, x),
        "an idle half": x * (column % 2),
        "every size": x * torch.logspace(-20, 18, 100)[column * 37 % 100],
        "equal columns": x[:, :1].expand(-1, 100),
        "equal but for their size": x[:, :1] * torch.logspace(-3, 3, 100)[column * 37 % 100],
    }


@each_format
@each_kind
@pytest.mark.parametrize("inputs", hostile_inputs())
def test_no_moments_give_a_bad_fit(format, kind, inputs):
    values, moments = randn(37, 100), moments_of(hostile_inputs()[inputs], kind)
    plain = relative_error(fitted(values, format), values)
    assert relative_error(fitted(values, format, moments), values) < 1.5 * plain


@each_format
@each_kind
def test_blocks_of_any_size_keep_their_accuracy_side_by_side(format, kind):
    sizes = torch.tensor([1e-30, 2e36, 0, 1, 1e-8, 0, 1e20]).repeat_interleave(32)
    values = randn(20, 224) * sizes
    values[:, 160:192] = 3
    result = fitted(values, format, moments_of(correlated_inputs(100, 224), kind))
    errors, largest = (packing.by_block(x).abs().amax(2) for x in (result - values, values))
    assert (errors <= (0.006 if format == "int8" else 0.7) * largest).all()
    assert (result[:, 160:192] - 3).abs().max() < 0.012


@each_format
@pytest.mark.parametrize("shape", [(100,), (100, 100)])
def test_moments_of_zero_say_nothing(format, shape):
    values = randn(37, 100)
    assert_equal(fitted(values, format, torch.zeros(shape)), fitted(values, format))


def test_a_matrix_that_no_inputs_have_is_used_for_its_diagonal():
    values, moments = randn(37, 100), 10 * randn(100, 100)
    moments.diagonal().abs_()
    assert_equal(fitted(values, moments=moments), fitted(values, moments=moments.diagonal()))


@each_kind
def test_int8_stays_within_half_a_step_and_is_stable(kind):
    values = randn(32, 96) * torch.logspace(-30, 30, 32)[:, None]
    moments = moments_of(correlated_inputs(100, 96), kind)
    restored = fitted(values, "int8", moments)
    steps = values.view(32, 3, 32).abs().amax(2, keepdim=True) / 120
    assert ((restored - values).view(32, 3, 32).abs() <= 0.505 * steps).all()
    assert_equal(
        fitted(restored, "int8", moments.flip(0) if kind == "squares" else moments), restored
    )


@each_kind
def test_weights_that_lie_on_a_grid_stay_there(kind):
    values = (torch.arange(40 * 64).view(40, 64) * 7 % 16 - 8) / 4
    assert_equal(fitted(values, moments=moments_of(correlated_inputs(100, 64), kind)), values)


@each_format
@each_kind
@pytest.mark.parametrize("dtype", packing.FLOATS)
def test_the_bytes_depend_on_neither_the_layout_nor_the_threads(format, kind, dtype):
    values, moments = randn(70, 75).to(dtype), moments_of(correlated_inputs(100, 75), kind)
    weight, threads = rt.quantize(values, format, moments=moments), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            other = rt.quantize(values.T.contiguous(), format, transposed=True, moments=moments)
    finally:
        torch.set_num_threads(threads)
    assert_equal(other.packed, weight.packed)
    # This shows that the padding is all zeros.
    assert_equal(packing.pack(weight.blocks()), weight.packed)


@pytest.mark.parametrize(
    ("moments", "error", "message"),
    [
        ([1.0] * 40, TypeError, "list, not a float tensor"),
        (torch.ones(40, dtype=torch.int64), TypeError, "torch.int64"),
        (torch.ones(8), ValueError, r"\(40,\) or \(40, 40\), not \(8,\)"),
        (-torch.ones(40), ValueError, "negative"),
        (torch.full((40,), torch.inf), ValueError, "infinity"),
        (torch.full((40, 40), torch.nan).triu(1), ValueError, "NaN"),
    ],
)
def test_bad_moments_are_refused(moments, error, message):
    with pytest.raises(error, match=f"cannot quantize w: .*{message}"):
        rt.quantize(randn(8, 40), "int4", label="w", moments=moments)

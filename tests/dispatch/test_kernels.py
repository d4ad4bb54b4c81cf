"""The cases of remotetensor.checks: that they pass, and that they leave nothing out."""

import math

import pytest
import torch

import remotetensor as rt
from remotetensor import backend
from remotetensor.testing.agreement import BIT_EXACT, ROUNDED, SUMMED
from remotetensor.testing.checks import CASES
from remotetensor.testing.checks.case import (
    BOOL,
    FLOATS,
    INTEGERS,
    Random,
    compare_with_torch,
    remote_with_layout,
)

OPERATIONS = sorted({case.operation for case in CASES})

# What the project promises to run natively, whatever the op table says today.
PROMISED = {
    FLOATS + INTEGERS: """
        add sub mul div neg abs sign pow fmod remainder maximum minimum clamp where masked_fill
        eq ne lt le gt ge isclose equal
        """,
    INTEGERS + BOOL: "bitwise_and bitwise_or bitwise_xor bitwise_not",
    INTEGERS: "bitwise_left_shift bitwise_right_shift",
    FLOATS: """
        reciprocal lerp addcmul addcdiv atan2
        exp log log1p sqrt rsqrt erf lgamma sin cos tan asin acos atan sinh cosh tanh asinh acosh
        atanh ceil floor round trunc frac
        relu relu6 leaky_relu elu gelu silu mish sigmoid hardsigmoid hardswish softplus
        sum mean prod min max amin amax argmin argmax all any var std norm dist cumsum cumprod
        softmax log_softmax layer_norm rms_norm batch_norm normalize
        linear matmul mm bmm mv dot outer addmm addmv addr baddbmm addbmm
        conv1d conv2d max_pool2d avg_pool2d adaptive_avg_pool2d embedding
        scaled_dot_product_attention multi_head_attention_forward
        """,
    FLOATS + INTEGERS + BOOL: "copy_ clone contiguous to fill_ zero_ cat stack index_select gather",
}

REPORTED_AS = {
    "rsub": "sub",
    "rdiv": "div",
    "vector_norm": "norm",
    "linalg_norm": "norm",
    "multi_head_attention_forward": "scaled_dot_product_attention",
}


def cases_of(operation):
    return [case for case in CASES if case.operation == operation]


def checked_dtypes(operation):
    return {dtype for case in cases_of(operation) for dtype in case.dtypes}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_kernel_agrees_with_torch(on_each_instruction_set, operation):
    with rt.profile() as profile:
        failures = [case.failure(dtype) for case in cases_of(operation) for dtype in case.dtypes]
    assert not any(failures), "\n".join(filter(None, failures))
    if operation != "dropout":  # It gives its input back.
        assert profile.native[REPORTED_AS.get(operation, operation.rstrip("_"))] > 0


def test_every_native_operation_has_a_case():
    assert set(backend.native.operations()) - set(OPERATIONS) == set()


def test_every_promised_operation_has_a_case_in_each_dtype():
    promised = {(name, d) for ds, names in PROMISED.items() for name in names.split() for d in ds}
    assert {(name, dtype) for name, dtype in promised if dtype not in checked_dtypes(name)} == set()


def runs_natively(case, dtype):
    arguments = case.arguments(Random(dtype))
    remote = [remote_with_layout(x) if isinstance(x, torch.Tensor) else x for x in arguments]
    try:
        with rt.strict():
            case.function(*remote)
    except RuntimeError:  # A FallbackError, or what torch raises for the dtype.
        return False
    return True


def test_no_dtype_that_runs_natively_is_left_unchecked():
    """The op table admits some dtypes that an operation then refuses, such as bool for `neg`."""
    unchecked = {
        (name, dtype)
        for name, dtypes in backend.native.operations().items()
        for dtype in dtypes - checked_dtypes(name)
        if any(runs_natively(case, dtype) for case in cases_of(name))
    }
    assert unchecked == set()


@pytest.mark.parametrize(
    ("spoil", "tolerance", "complaint"),
    [
        (lambda x: x * (1 + 2**-23), BIT_EXACT, "elements differ"),
        (lambda x: x * (1 + 1e-5), ROUNDED, "elements differ"),
        (lambda x: x + 1e-3, SUMMED, "6 of 6 elements differ"),
        (lambda x: x.masked_fill(x == 0, -0.0), BIT_EXACT, "[0, 0] is -0.0"),
        (lambda x: x.masked_fill(x == 4, math.nan), SUMMED, "[1, 1] is nan"),
        (lambda x: x.masked_fill(x == 4, math.inf), SUMMED, "[1, 1] is inf"),
        (lambda x: x.double(), SUMMED, "torch.float64"),
        (lambda x: x[None], SUMMED, "shape [1, 2, 3]"),
        (lambda x: x.T.contiguous().T, SUMMED, "strides [1, 2]"),
        (lambda x: x.cummax(-1).values, SUMMED, "cummax would fall back"),
    ],
)
def test_the_comparison_notices(spoil, tolerance, complaint):
    def copy(x):
        return spoil(x.clone()) if isinstance(x, rt.RemoteTensor) else x.clone()

    assert complaint in compare_with_torch(copy, [torch.arange(6.0).view(2, 3)], tolerance)


def test_the_comparison_notices_that_no_kernel_ran():
    assert compare_with_torch(lambda x: x.cpu() + 1, [torch.ones(3)], SUMMED) == "no kernel ran"

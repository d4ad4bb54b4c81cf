"""The operators of op_db that have kernels, in all their forms."""

import pytest
import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from .databases import UNINITIALIZED, samples_of, with_dtypes
from .native import NATIVE_OPERATORS, PARTLY_NATIVE, has_kernel, short_name
from .operands import map_tensors, plain_copy, tensors_in, upstream_gradient

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

MAIN_DTYPES = [torch.float32, torch.bfloat16, torch.int64]
ALL_DTYPES = [*MAIN_DTYPES, torch.float16, torch.float64, torch.int32, torch.bool]


def compare(checker, op, function, sample, **more_kwargs):
    checker.compare(
        function,
        (sample.input, *sample.args),
        sample.kwargs | more_kwargs,
        defined=op.name not in UNINITIALIZED,
        elementwise=isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo),
    )


def assert_agreed_natively(checker, op, dtype, every_call=True):
    checker.assert_agreed()
    if not has_kernel(op, dtype):
        return
    assert checker.counts["native"] + checker.counts["partly native"] > 0, checker.reasons
    if every_call and short_name(op) not in PARTLY_NATIVE:
        assert not checker.reasons


@with_dtypes(NATIVE_OPERATORS, ALL_DTYPES)
def test_samples(checker, op, dtype):
    for sample in samples_of(op, dtype):
        compare(checker, op, op, sample)
    assert_agreed_natively(checker, op, dtype)


@with_dtypes(NATIVE_OPERATORS, MAIN_DTYPES)
def test_noncontiguous_samples(checker, op, dtype):
    for sample in samples_of(op, dtype):
        compare(checker, op, op, sample.noncontiguous())
    assert_agreed_natively(checker, op, dtype)


def _reversed_layout(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def _channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


@with_dtypes(NATIVE_OPERATORS, [torch.float32])
def test_permuted_samples(checker, op, dtype):
    for sample in samples_of(op, dtype):
        for permute in (_reversed_layout, _channels_last):
            args = map_tensors(permute, (sample.input, *sample.args))
            if not all(tensor.is_contiguous() for tensor in tensors_in(args)):
                permuted = type(sample)(args[0], args=args[1:], kwargs=sample.kwargs)
                compare(checker, op, op, permuted)
    if not checker.counts["calls"]:
        pytest.skip("no sample has two dimensions to permute")
    checker.assert_agreed()


def _has_more_samples(op):
    are_too_large = op.name == "nn.functional.grid_sample"
    return op.reference_inputs_func is not None and not are_too_large


@with_dtypes(list(filter(_has_more_samples, NATIVE_OPERATORS)), MAIN_DTYPES)
def test_reference_samples(checker, op, dtype):
    samples = samples_of(op, dtype, reference=True)
    for sample in samples[:: 1 + len(samples) // 200]:
        if all(tensor.numel() < 100_000 for tensor in tensors_in((sample.input, sample.args))):
            compare(checker, op, op, sample)
    # Some of these samples mix in dtypes that have no kernels.
    assert_agreed_natively(checker, op, dtype, every_call=False)


def _other_names(op):
    names = [op.method_variant, op.operator_variant]
    names += [name for alias in op.aliases for name in (alias.op, alias.method_variant)]
    return [name for name in names if name is not None]


@with_dtypes(list(filter(_other_names, NATIVE_OPERATORS)), [torch.float32, torch.int64])
def test_methods_operators_and_aliases(checker, op, dtype):
    for sample in samples_of(op, dtype)[:12]:
        for function in _other_names(op):
            compare(checker, op, function, sample)
    assert_agreed_natively(checker, op, dtype)


def _in_place_names(op):
    names = [op.inplace_variant, op.inplace_operator_variant]
    names += [alias.inplace_variant for alias in op.aliases]
    return [name for name in names if name is not None]


@with_dtypes(list(filter(_in_place_names, NATIVE_OPERATORS)), MAIN_DTYPES)
def test_in_place(checker, op, dtype):
    samples = samples_of(op, dtype)
    for sample in samples:
        for function in _in_place_names(op):
            compare(checker, op, function, sample)
        compare(checker, op, _in_place_names(op)[0], sample.noncontiguous())
    result = op(*plain_copy((samples[0].input, *samples[0].args)), **samples[0].kwargs)
    if torch.can_cast(result.dtype, dtype):
        assert_agreed_natively(checker, op, dtype)
    else:
        checker.assert_agreed(may_all_raise=True)  # As a sine does not fit an integer.


_OUTPUTS = [
    lambda like: torch.ones(like.shape, dtype=like.dtype),
    lambda like: torch.ones(*like.shape, 2, dtype=like.dtype)[..., 0],
    lambda like: torch.ones(0, dtype=like.dtype),
    lambda like: torch.ones(1, dtype=like.dtype),
    lambda like: torch.ones(like.shape, dtype=torch.float64),
    lambda like: torch.ones(like.shape, dtype=torch.int32),
]


# op_db leaves the flag set for `equal`, which returns a Python bool.
_WITH_OUT = [op for op in NATIVE_OPERATORS if op.supports_out and op.name != "equal"]


@with_dtypes(_WITH_OUT, [torch.float32, torch.int64])
def test_out(checker, op, dtype):
    """Into a fitting tensor, a strided one, two that must be resized and two of other dtypes."""
    samples = samples_of(op, dtype)
    for sample in samples[:: 1 + len(samples) // 12]:
        result = op(*plain_copy((sample.input, *sample.args)), **sample.kwargs)
        for make in _OUTPUTS:
            out = tuple(map(make, result)) if isinstance(result, tuple) else make(result)
            compare(checker, op, op, sample, out=out)
    checker.assert_agreed()
    if samples and not isinstance(result, tuple):  # Writing two outputs is left to torch.
        assert_agreed_natively(checker, op, dtype, every_call=False)


def _with_gradients(op):
    def run(*args, **kwargs):
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        result = op(*args, **kwargs)
        results = result if isinstance(result, tuple) else [result]
        outputs = [tensor for tensor in results if tensor is not None and tensor.requires_grad]
        weights = [upstream_gradient(output) for output in outputs]
        if not outputs:
            return result
        # Not autograd.grad: torch promises a layout only for what it accumulates in `.grad`.
        torch.autograd.backward(outputs, weights)
        return result, [tensor.grad for tensor in inputs]

    return run


@with_dtypes([op for op in NATIVE_OPERATORS if op.supports_autograd], MAIN_DTYPES[:2])
def test_gradients(checker, op, dtype):
    samples = samples_of(op, dtype, requires_grad=True)
    for sample in samples[:: 1 + len(samples) // 40]:
        compare(checker, op, _with_gradients(op), sample)
    checker.assert_agreed()
    if short_name(op) in ("linear", "matmul", "mm", "bmm"):
        assert checker.counts["native"] + checker.counts["partly native"] > 0


@pytest.mark.parametrize(
    "op", [op for op in NATIVE_OPERATORS if op.error_inputs_func], ids=lambda op: op.full_name
)
def test_errors(checker, op):
    for error in op.error_inputs("cpu"):
        sample = error.sample_input
        # An output that outgrows one of our buffers leaves it, and then overlaps nothing.
        checker.compare(op, (sample.input, *sample.args), sample.kwargs, growable=op.name == "cat")
    checker.assert_agreed(may_all_raise=True)

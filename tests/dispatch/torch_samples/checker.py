"""Runs one call on plain tensors and on RemoteTensors, and compares all that can be seen of it."""

import functools
from collections import Counter

import torch

import remotetensor as rt

from .operands import float64_copy, map_tensors, plain_copy, remote_copy, tensors_in

# (relative, absolute): those of torch.testing.assert_close, but tighter for float64.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-11, 1e-11),
}
ERROR_MARGIN = 2


def _outcome(function, args, kwargs):
    torch.default_generator.manual_seed(1)
    try:
        return function(*args, **kwargs)
    except (NameError, SyntaxError):
        raise  # The test's own mistake, which both sides would share.
    except Exception as error:
        return error


def _leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _values(tensor):
    tensor = tensor.to_torch() if isinstance(tensor, rt.RemoteTensor) else tensor
    tensor = tensor.detach().to_dense()
    is_half_complex = tensor.is_complex() and tensor.element_size() == 4  # Those have no `equal`.
    return tensor.cfloat() if is_half_complex else tensor


def _compare_values(ours, theirs, in_float64, elementwise):
    """Where a float is not close to torch's, the float64 result decides. True if it had to."""
    if torch.equal(ours, theirs):
        return False
    if ours.dtype not in _TOLERANCES:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
        return False
    rtol, atol = _TOLERANCES[ours.dtype]
    agrees = torch.isclose(ours.double(), theirs.double(), rtol, atol, equal_nan=True)
    if agrees.all():
        return False
    exact = in_float64(0).double()
    agrees |= torch.isclose(ours.double(), exact.to(ours.dtype).double(), rtol, atol, True)
    allowed = _finite((theirs - exact).abs())
    if not elementwise:
        # Sums in another order err in other places, so the whole tensor shares one bound: twice
        # torch's worst error, or twice what rounding the inputs or the largest result would do.
        input_rounding = torch.finfo(torch.promote_types(ours.dtype, torch.float32)).eps
        bounds = [allowed, in_float64(input_rounding) - exact, torch.finfo(ours.dtype).eps * exact]
        allowed = ERROR_MARGIN * max(_finite(bound).abs().max() for bound in bounds)
    wrong = ~(agrees | ((ours - exact).abs() <= allowed))
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} values: ours {ours[wrong][:3].tolist()}, "
        f"torch {theirs[wrong][:3].tolist()}, float64 {exact[wrong][:3].tolist()}"
    )
    return True


def _finite(tensor):
    return tensor.nan_to_num(0, 0, 0)


def _compare_errors(actual, expected):
    ours, theirs = (
        repr(outcome).replace("RemoteTensor", "Tensor")
        if isinstance(outcome, Exception)
        else "a result"
        for outcome in (actual, expected)
    )
    assert ours == theirs, f"ours gave {ours}, torch {theirs}"


def _compare_numbers(ours, theirs):
    both_nan = ours != ours and theirs != theirs
    assert type(ours) is type(theirs) and (ours == theirs or both_nan), f"{ours!r} != {theirs!r}"


def _properties(tensor, operands):
    relation = _relation(tensor, operands)
    return tensor.dtype, tensor.shape, _strides(tensor), tensor.requires_grad, relation


def _relation(result, operands):
    """For each operand, whether the result is that very tensor, and whether it shares memory."""
    return [
        (result is operand, result.untyped_storage() is operand.untyped_storage())
        for operand in operands
        if operand.layout == result.layout == torch.strided
    ]


def _describe(operands):
    return map_tensors(lambda t: f"{t.dtype}{list(t.shape)}/{_strides(t)}", operands)


def _strides(tensor):
    return tensor.stride() if tensor.layout == torch.strided else None


class Checker:
    """Compares calls, and counts how they ran."""

    def __init__(self):
        self.counts = Counter()
        self.reasons = Counter()  # Why the calls that torch accepts fell back.
        self.mismatches = []
        self.last_error = None

    def compare(self, function, args, kwargs=None, **options):
        """Notes any difference from torch in `mismatches`, so that one does not hide the next."""
        operands = (tuple(args), dict(kwargs or {}))
        try:
            self._compare(function, operands, **options)
        except AssertionError as error:
            self.mismatches.append(f"{error}\n    for {_describe(operands)}")

    def assert_agreed(self, *, may_all_raise=False):
        """Raising alike says nothing of values, so some call must have given a result."""
        assert not self.mismatches, "\n".join(
            [f"{len(self.mismatches)} calls differ", *self.mismatches[:5]]
        )
        assert may_all_raise or self.counts["calls"] > self.counts["errors"], (
            f"none of {self.counts['calls']} calls gave a result: {self.last_error!r}"
        )

    def _compare(self, function, operands, *, defined=True, elementwise=False, growable=False):
        plain, remote = plain_copy(operands), remote_copy(operands, growable)
        expected = _outcome(function, *plain)
        with rt.profile() as profile:
            actual = _outcome(function, *remote)
        self.counts["calls"] += 1
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            self.counts["errors"] += 1
            self.last_error = expected
            return _compare_errors(actual, expected)
        if profile.native:
            self.counts["partly native" if profile.fallback else "native"] += 1
        self.reasons.update(reason for by_op in profile.reasons.values() for reason in by_op)

        @functools.cache
        def in_float64(index, jitter):
            wide = float64_copy(operands, jitter)
            result = _outcome(function, *wide)
            assert not isinstance(result, Exception), f"values differ, and float64 gives {result!r}"
            return _values((_leaves(result) + tensors_in(wide))[index])

        if isinstance(expected, list | tuple):
            assert type(actual) is type(expected), f"ours gave a {type(actual)}"
        plain, remote = tensors_in(plain), tensors_in(remote)
        # The operands come last: what a call writes to them is part of its result.
        ours, theirs = _leaves(actual) + remote, _leaves(expected) + plain
        assert len(ours) == len(theirs), "the number of results differs"
        gives_remote = any(isinstance(tensor, rt.RemoteTensor) for tensor in remote)
        refereed = False
        for index, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            if not isinstance(their, torch.Tensor):
                _compare_numbers(our, their)
                continue
            seen = _properties(our, remote), _properties(their, plain)
            assert seen[0] == seen[1], f"result {index}: ours {seen[0]}, torch {seen[1]}"
            if gives_remote and their.layout == torch.strided and their.is_cpu:
                assert isinstance(our, rt.RemoteTensor), f"result {index} is a plain tensor"
            if defined and their.is_cpu:
                exact = functools.partial(in_float64, index)
                refereed |= _compare_values(_values(our), _values(their), exact, elementwise)
        self.counts["judged in float64"] += refereed

"""A user's own implementations of torch functions."""

import sys

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, remote

import remotetensor as rt


def test_it_runs_for_remote_tensors_only_and_counts_as_native(implements):
    implements(torch.flip)(lambda x, dims: torch.full((1,), 7))
    x = rt.arange(2)
    with rt.profile() as profile, rt.strict():
        result = torch.flip(x, dims=[0])
    assert (type(result), result.tolist(), profile.native) == (rt.RemoteTensor, [7], {"flip": 1})
    assert torch.flip(torch.arange(2), [0]).tolist() == [1, 0]


def test_declining_reaches_the_kernel(implements):
    implements(torch.neg)(lambda x: x if x.dim() == 2 else NotImplemented)
    vector, matrix = rt.ones(1), rt.ones(1, 1)
    with rt.strict():
        assert (torch.neg(vector).item(), torch.neg(matrix).item()) == (-1, 1)


def test_calling_the_function_inside_reaches_the_implementation_before(implements):
    implements(torch.abs)(lambda x: torch.abs(x) + 1)
    implements(torch.abs)(lambda x: torch.abs(x) * 10)
    assert torch.abs(rt.tensor(-2)).item() == 30


def test_an_exception_passes_through_and_leaves_it_registered(implements):
    implements(F.softsign)(lambda x: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            F.softsign(rt.ones(1))


def test_every_tensor_of_a_result_is_on_the_device(implements):
    implements(torch.aminmax)(lambda x: torch.aminmax(x.to_torch()))
    result = torch.aminmax(rt.arange(3))
    assert type(result.min) is type(result.max) is rt.RemoteTensor


def test_a_plain_out_is_returned_as_it_is(implements):
    implements(torch.sinc)(lambda x, out: out.fill_(3))
    out = torch.zeros(1)
    assert torch.sinc(rt.ones(1), out=out) is out


def test_a_view_method_can_be_implemented(implements):
    implements(torch.Tensor.unbind)(lambda x: "mine")
    assert rt.ones(2).unbind() == "mine"


def test_gradients_flow_through_it(implements):
    implements(torch.expm1)(lambda x: x.to_torch() * 3)
    x = torch.ones(2, requires_grad=True)
    torch.expm1(remote(x)).sum().backward()
    assert_close(x.grad, torch.full((2,), 3.0))


def test_the_decorator_returns_the_function_and_checks_its_argument():
    def decline(*args, **kwargs):
        return NotImplemented

    assert rt.implements(torch.i0)(decline) is decline
    with pytest.raises(TypeError, match="torch function"):
        rt.implements("relu")


def test_a_result_goes_to_a_quantized_weights_npu(implements):
    implements(torch.kron)(lambda x, weight: torch.ones(1))
    weight = rt.quantize(torch.ones(2, 2), "int8", "npu:1")
    assert torch.kron(torch.ones(1), weight).remote_device == "npu:1"


def test_a_with_block_undoes_it():
    x = rt.ones(1)
    with rt.implements(torch.neg, lambda x: x * 5):
        assert torch.neg(x).item() == 5
    with rt.profile() as profile:
        assert torch.neg(x).item() == -1
    assert profile.native == {"neg": 1}


def test_removing_one_leaves_the_others_in_their_order():
    first, second, third = (
        rt.implements(torch.abs, lambda x, digit=digit: torch.abs(x) * 10 + digit)
        for digit in (1, 2, 3)
    )
    x = rt.tensor(-9)
    with first, third:
        assert torch.abs(x).item() == 9123
        second.remove()
        second.remove()
        assert torch.abs(x).item() == 913
    assert torch.abs(x).item() == 9


def test_removing_it_keeps_our_own_handling_of_the_function():
    rt.implements(torch.Tensor.cpu, lambda x: "mine").remove()
    assert type(rt.ones(1, device="npu").cpu()) is torch.Tensor


def test_a_function_regains_its_shortcut_when_the_last_registration_is_removed():
    x, calls = rt.ones(2), []
    with rt.implements(torch.Tensor.squeeze, lambda x: "mine"):
        assert x.squeeze() == "mine"
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        x.squeeze()
    finally:
        sys.setprofile(None)
    assert calls == []


def test_an_implementation_may_remove_itself():
    registration = rt.implements(torch.signbit)
    registration(lambda x: registration.remove() or "mine")
    assert torch.signbit(rt.ones(1)) == "mine"
    assert torch.signbit(rt.ones(1)).tolist() == [False]


class _Spy(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.call = func, args
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "expression",
    ["x<1", "x<=y", "y>x", "1>=x", "x==y", "x!=1", "~x", "x&y", "y|x", "2+x", "2-x", "2.5*x"],
)
def test_an_operators_shortcut_makes_the_call_that_torch_would(expression):
    names = {"x": rt.tensor([0, 1, 2]), "y": torch.tensor([2, 1, 0])}
    with rt.strict():
        result = eval(expression, names)
    with _Spy() as spy:
        expected = eval(expression, names)
    assert type(result) is rt.RemoteTensor and result.tolist() == expected.tolist()
    function, args = spy.call
    with rt.implements(function, lambda *given: [*map(id, given)]):
        assert eval(expression, names)[0] == id(args[0])

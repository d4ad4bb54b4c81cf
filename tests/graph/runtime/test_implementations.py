"""A graph follows `rt.implements`, whenever that is done or undone."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, mlp, randn, remote
from torch import Tensor, nn

import remotetensor as rt
from graph.support import CLOSE, in_every_way, native_calls

X, WEIGHT, INDEX = remote(randn(3, 8)), remote(randn(8, 8, seed=1)), torch.tensor([2, 0])
QUANTIZED = rt.quantize(randn(8, 32), "int8")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def shifted(function):
    return lambda *args, **kwargs: function(*args, **kwargs) + 100


CALLS = {
    "fused": (torch.tanh, lambda x: torch.tanh(F.linear(x, WEIGHT)) * 2),
    "quantized": (F.linear, lambda x: F.linear(x.repeat(1, 4), QUANTIZED).relu()),
    "a view": (Tensor.t, lambda x: x.t() * 2),
    "indexing": (Tensor.__getitem__, lambda x: x[1:] + x[INDEX]),
}


@in_every_way("dynamic")
@pytest.mark.parametrize("name", CALLS)
def test_the_next_call_follows_a_registration_and_its_removal(make, name):
    implemented, function = CALLS[name]
    run, expected = make(function, X), function(X)
    assert_close(run(X), expected, **CLOSE)
    with rt.profile() as before:
        run(X)
    with rt.implements(implemented, shifted(implemented)):
        assert not torch.allclose(function(X), expected)
        assert_close(run(X), function(X), **CLOSE)
    with rt.profile() as after:
        assert_close(run(X), expected, **CLOSE)
    assert after.native == before.native


@in_every_way("dynamic", "built")  # By hand, a call on a real tensor is made at once.
def test_what_was_folded_is_computed_again(make):
    function = lambda x: x @ torch.exp(WEIGHT)  # noqa: E731
    run = make(function, X)
    run(X)
    with rt.implements(torch.exp, shifted(torch.exp)):
        assert_close(run(X), function(X), **CLOSE)


@in_every_way("dynamic", "frozen")
def test_a_graph_that_was_made_under_a_registration_is_fused_after_it(make):
    function = lambda x: torch.tanh(x * 2) + 1  # noqa: E731
    with rt.implements(torch.tanh, shifted(torch.tanh)):
        run = make(function, X)
        assert_close(run(X), function(X))
    assert_close(run(X), function(X))
    assert native_calls(run, X) == {"fused": 1}


@in_every_way("dynamic")
def test_the_calls_that_passes_write_are_not_the_users(make):
    function = lambda x: (x @ WEIGHT).mul_(2)[1]  # noqa: E731
    expected = function(X)
    with (
        rt.implements(F.linear, shifted(F.linear)),
        rt.implements(Tensor.mul, shifted(Tensor.mul)),
        rt.implements(Tensor.select, shifted(Tensor.select)),
    ):
        assert_close(make(function, X)(X), expected, **CLOSE)


def test_a_trace_does_not_open_an_implemented_attention():
    layer = rt.accelerate(nn.MultiheadAttention(8, 2).eval())
    function = lambda x: layer(x, x, x, need_weights=False)[0]  # noqa: E731
    run, expected = rt.trace(function, X), function(X)
    with rt.implements(F.multi_head_attention_forward, lambda query, *_, **__: (query * 3, None)):
        assert_close(run(X), X * 3)
    assert_close(run(X), expected, **CLOSE)


@in_every_way("dynamic")
def test_a_graph_that_does_not_call_the_function_is_left_alone(make):
    model = mlp()
    run = make(model, X)
    run(X)
    model[0].weight.neg_()
    expected = run(X)  # A frozen one would change if it were frozen again.
    with rt.implements(torch.flip, shifted(torch.flip)):
        assert_close(run(X), expected, rtol=0, atol=0)
    assert getattr(run, "traces", 1) == 1

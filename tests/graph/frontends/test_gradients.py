"""Gradients, and what a function asks about them, are as in torch."""

import sys

import pytest
import torch
from common import assert_close, mlp, randn, small_transformer

import remotetensor as rt
from graph.support import built, compiled, in_every_way, native_calls
from remotetensor._torch.custom_functions import APPLY_IS_PYTHON

WEIGHT = randn(4, 4, seed=1)


class Rounded(torch.autograd.Function):
    """The straight-through estimator."""

    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


class Split(torch.autograd.Function):
    """It has two results, calls another, and reads `unused` only for its gradient."""

    @staticmethod
    def forward(ctx, x, weight, unused):
        ctx.save_for_backward(weight)
        return Rounded.apply(x) @ weight, x.exp()

    @staticmethod
    def backward(ctx, first, second):
        return first @ ctx.saved_tensors[0] + 5 * second, None, first * 7


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


CUSTOM = {
    "one": lambda x: Rounded.apply(x * 3) + x,
    "last": lambda x: Rounded.apply(Rounded.apply(x * 3)),
    "identity": lambda x: Reversed.apply(x, 0.5) * x,
    "several results": lambda x: torch.mul(*Split.apply(x, WEIGHT, x.sin())),
    "in place": lambda x: DoubledInPlace.apply(x.sin()) + x,
}


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    result = function(x)
    return result, torch.autograd.grad(result.square().sum(), x)


def assert_gradient_or_refusal(run, function, x, is_seen):
    if is_seen or APPLY_IS_PYTHON:
        assert_close(with_gradient(run, x), with_gradient(function, x))
    else:
        with pytest.raises(rt.GraphError, match=r"custom autograd\.Function"):
            with_gradient(run, x)


@in_every_way("dynamic")
@pytest.mark.parametrize("name", CUSTOM)
def test_a_custom_function_keeps_its_backward(make, name, request):
    function, x = CUSTOM[name], randn(3, 4)
    apply = vars(torch.autograd.Function)["apply"]
    run = make(function, x)
    assert_gradient_or_refusal(run, function, x, is_seen="built" not in request.node.name)
    assert_close(run(x), function(x))
    assert native_calls(run, x)
    assert sys.getprofile() is None and vars(torch.autograd.Function)["apply"] is apply


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_apply_that_was_stored_earlier_causes_no_wrong_gradient(mode):
    rounded, x = Rounded.apply, randn(3, 4)
    function = lambda x: rounded(x * 3) + x  # noqa: E731
    with mode():
        run = rt.trace(function, x, freeze=True)
    assert_gradient_or_refusal(run, function, x, is_seen=False)


def test_a_custom_function_gets_frozen_weights_whatever_mode_it_was_traced_in():
    weight, x = WEIGHT.clone().requires_grad_(), randn(3, 4)
    function = lambda x: Split.apply(x, weight, x)[0]  # noqa: E731
    expected = with_gradient(function, x)
    with torch.inference_mode():
        run = rt.trace(function, x, freeze=True)
    weight.data.zero_()
    assert_close(with_gradient(run, x), expected)
    assert run.traces == 1


def test_a_profiler_is_left_in_place_and_causes_no_wrong_gradient():
    def profiler(*_):
        pass

    x = randn(3, 4)
    sys.setprofile(profiler)
    try:
        asking = rt.trace(lambda x: x + torch.is_grad_enabled(), x)
        custom = built(CUSTOM["one"], x)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    with torch.no_grad():
        assert_close((asking(x), custom(x)), (x, CUSTOM["one"](x)))
    with pytest.raises(rt.GraphError, match="under a profiler"):
        with_gradient(custom, x)


def test_a_frozen_trace_keeps_a_tensors_hook():
    def function(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(lambda grad: grad * 10)
        return y.sin()

    run = rt.trace(function, x := randn(3), freeze=True)
    assert_close(with_gradient(run, x), with_gradient(function, x))


def test_a_modules_backward_hook_runs_or_is_refused():
    layer, x = torch.nn.Tanh(), randn(3)
    layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 10,))
    assert_close(with_gradient(rt.trace(layer, x), x), with_gradient(layer, x))
    with pytest.raises(rt.GraphError, match="backward hook"):
        with_gradient(rt.trace(layer, x, freeze=True), x)


def enabling(x):
    with torch.enable_grad():
        y = x.sin()
        with torch.no_grad():
            scale = x.exp()
        return y * scale


def differentiating(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad((x @ WEIGHT).sin().sum(), x)[0]


@in_every_way("dynamic")
@torch.no_grad()
def test_enable_grad_records_under_no_grad(make):
    x = randn(3, 4).requires_grad_()
    run = make(enabling, x)
    ones = torch.ones(3, 4)
    assert_close(torch.autograd.grad(run(x), x, ones), torch.autograd.grad(enabling(x), x, ones))
    assert not torch.is_grad_enabled()
    assert native_calls(run, x.detach())
    assert_close(make(differentiating, x)(x), differentiating(x))


QUESTIONS = {
    "grad mode": lambda x: x + torch.is_grad_enabled(),
    "inference mode": lambda x: x + torch.is_inference_mode_enabled(),
    "an input": lambda x: x + x.requires_grad,
    "a result": lambda x: x + (x * 2).requires_grad,
    "enable_grad": enabling,
    "no_grad": lambda x: torch.no_grad()(torch.sin)(x) * x,
    "a new leaf": lambda x: x.detach() * torch.ones(4, requires_grad=True),
}
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("traced_in", MODES)
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_trace_follows_the_mode_of_each_call(name, traced_in, freeze):
    function = QUESTIONS[name]
    with traced_in():
        run = rt.trace(function, randn(4), freeze=freeze)
    for mode in MODES:
        for x in (randn(4), randn(4).requires_grad_()):
            with mode():
                actual, expected = run(x), function(x)
            assert_close(actual, expected)
            assert actual.requires_grad == expected.requires_grad
    assert_close(*(with_gradient(lambda x, f=f: f(x) + x, randn(4)) for f in (run, function)))


def test_a_weight_says_whether_it_is_trainable():
    weight = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        run = rt.trace(lambda x: x + weight.requires_grad, torch.zeros(2))
        assert run(torch.zeros(2)).tolist() == [1, 1]


def test_one_trace_serves_every_mode_of_a_model_that_does_not_ask():
    model, inputs = small_transformer("llama")
    run = rt.trace(model, freeze=True, **inputs)
    for mode in MODES:
        with mode(), rt.strict():
            run(**inputs)
    assert run.traces == 1


@in_every_way("built")
@pytest.mark.parametrize(
    "write", [lambda w: w[0].zero_(), lambda w: w.T[1:].mul_(2), lambda w: w.view(-1)[::3].add_(1)]
)
@torch.no_grad()
def test_a_view_of_a_parameter_can_be_written(make, write):
    model, reference, x = mlp(), mlp(), randn(3, 8)

    def function(x, model=model):
        write(model[0].weight)
        return model(x)

    run = make(function, x)
    for _ in range(2):
        assert_close(run(x), function(x, reference))
    assert_close(model.state_dict(), reference.state_dict())
    assert native_calls(run, x)["linear"] == 2


def test_a_parameter_that_was_written_through_a_view_still_gets_its_gradient():
    def function(weight, x):
        with torch.no_grad():
            weight[0].zero_()
        return (x @ weight).sum()

    weight, x = WEIGHT.clone().requires_grad_(), torch.ones(4)
    compiled(function)(weight, x).backward()
    assert_close(weight.grad, torch.ones(4, 4))


def test_a_function_may_be_defined_by_the_traced_code():
    def function(x):  # torch.masked does this.
        class Floored(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.floor())
            backward = staticmethod(lambda ctx, grad: 3 * grad)

        return Floored.apply(x).exp()

    x = randn(4).requires_grad_()
    with torch.no_grad():
        traced = rt.trace(function, x)
        assert_close(traced(x), function(x))
    assert traced.traces == 1
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (traced, function)))

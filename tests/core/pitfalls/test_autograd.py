"""Autograd's bookkeeping: versions, refusals, hooks, checkpointing and higher derivatives."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, gradients, mlp, randn, remote, with_reference
from torch.utils.checkpoint import checkpoint

import remotetensor as rt

WRITES = [
    "x.add_(1)",
    "x *= 2",
    "x.zero_()",
    "x[1:].fill_(3)",
    "x.copy_(x + 1)",
    "F.relu(x, inplace=True)",
    "torch.exp(x + 1, out=x)",
    "x.addmm_(x + 1, x + 2)",
]


@pytest.mark.parametrize("write", WRITES)
def test_a_native_write_to_a_saved_tensor_is_caught(write):
    x = remote(randn(3, 3))
    loss = (x * rt.ones(3, requires_grad=True)).sum()
    version = x._version
    with rt.strict():
        exec(write, {"torch": torch, "F": F, "x": x})
    assert x._version == version + 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("write", WRITES)
def test_a_leaf_that_needs_a_gradient_cannot_be_written(write):
    x = rt.ones(3, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"leaf Variable|automatic differentiation"):
        exec(write, {"torch": torch, "F": F, "x": x})


def test_a_view_made_without_gradients_cannot_be_written_with_them():
    base = rt.ones(3, requires_grad=True) * 2
    with torch.no_grad():
        view = base[1:]
    with pytest.raises(RuntimeError, match="no_grad mode"):
        view.mul_(2)


def test_writing_a_differentiable_value_into_a_buffer_is_recorded():
    source, buffer = rt.ones(2, requires_grad=True), rt.zeros(4)
    buffer[:2].copy_(source)
    buffer[2:] += source * 2
    buffer.sum().backward()
    assert source.grad.tolist() == [3, 3]


def test_a_products_result_can_be_changed_in_place():
    models = with_reference(mlp())
    for model in models:
        for x in (randn(8), randn(2, 3, 8)):
            model(x).mul_(2).relu_().sum().backward()
    assert_close(*map(gradients, models))


def test_hooks_fire_as_in_torch_even_if_registered_before_accelerate():
    outcomes = []
    for convert in (rt.accelerate, lambda model: model):
        model, seen = mlp(), []
        model[0].weight.register_hook(lambda grad: grad * 2)
        convert(model)
        model[0].bias.register_post_accumulate_grad_hook(lambda p, s=seen: s.append(p.grad.clone()))
        model[3].register_full_backward_hook(lambda _, into, out, s=seen: s.append(into[0]))
        result = model(randn(3, 8))
        result.retain_grad()
        result.register_hook(lambda grad: grad + 1)
        result.square().sum().backward()
        outcomes.append([seen, result.grad, gradients(model)])
    assert len(outcomes[0][0]) == 2
    assert_close(*outcomes)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    outcomes = []
    for model in with_reference(mlp()):
        x = randn(3, 8).requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        outcomes.append([x.grad, gradients(model)])
    assert_close(*outcomes)


def test_saved_tensor_hooks():
    models = with_reference(mlp())
    for model in models:
        with torch.autograd.graph.save_on_cpu():
            model(randn(3, 8)).square().sum().backward()
    assert_close(*map(gradients, models))


def test_a_gradient_penalty_needs_second_derivatives():
    models = with_reference(mlp().double())
    for model in models:
        x = randn(3, 8).double().requires_grad_()
        [slope] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_close(*map(gradients, models))


@pytest.mark.parametrize("vectorize", [False, True])
def test_hessians(vectorize):
    def hessian(model):
        x = randn(8).double()
        return torch.autograd.functional.hessian(lambda x: model(x).sum(), x, vectorize=vectorize)

    assert_close(*map(hessian, with_reference(mlp().double())))


@pytest.mark.parametrize(
    "run",
    [
        lambda loss, x: loss.backward(),
        lambda loss, x: torch.autograd.backward([loss], inputs=[x]),
        lambda loss, x: torch.autograd.grad(loss, x),
    ],
)
def test_the_backward_pass_runs_with_dispatch_on(run):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    x = rt.ones(2, requires_grad=True)
    loss = Sine.apply(x).sum()
    with rt.profile() as profile:
        run(loss, x)
    assert profile.native["cos"] == 1

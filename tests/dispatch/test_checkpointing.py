"""`torch.utils.checkpoint` keeps the native kernels, and gives torch's gradients."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import remotetensor as rt


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 8), nn.GELU())


def gradients(model, run):
    torch.manual_seed(1)
    x = torch.randn(8, 8, requires_grad=True)
    run(model, x)
    return [x.grad, *(p.grad for p in model.parameters())]


def profile_beside_torch(run):
    plain = block()
    ours = rt.accelerate(copy.deepcopy(plain))
    with rt.profile() as profile:
        actual = gradients(ours, run)
    torch.testing.assert_close(actual, gradients(plain, run))
    return profile


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "early_stop": False},
    ],
)
def test_both_passes_are_native(options):
    profile = profile_beside_torch(lambda m, x: checkpoint(m, x, **options).sum().backward())
    assert profile.native["linear"] == 4
    assert profile.native["matmul"] == 4
    assert "linear" not in profile.fallback


def test_a_retained_graph_is_recomputed_natively_each_time():
    def run(model, x):
        loss = checkpoint(model, x, use_reentrant=False).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    assert profile_beside_torch(run).native["linear"] == 6


def nested(model, x):
    def outer(x):
        return model[3:](checkpoint(model[:3], x, use_reentrant=False))

    checkpoint(outer, x, use_reentrant=False).sum().backward()


def with_a_gradient_inside(model, x):
    def penalized(x):
        y = model(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return model(y + slope)

    checkpoint(penalized, x, use_reentrant=False).sum().backward()


def backward_without_torch_function(model, x):
    loss = checkpoint(model, x, use_reentrant=False).sum()
    with torch._C.DisableTorchFunctionSubclass():
        loss.backward()


@pytest.mark.parametrize("run", [nested, with_a_gradient_inside, backward_without_torch_function])
def test_unusual_checkpoints(run):
    assert profile_beside_torch(run).native["linear"] >= 2


def under_vmap(y, x):
    return torch.vmap(lambda grad: torch.autograd.grad(y, x, grad)[0])(torch.randn(2, 8, 8))


def under_forward_ad(y, x):
    with forward_ad.dual_level():
        (slope,) = torch.autograd.grad(y, x, forward_ad.make_dual(*torch.randn(2, 8, 8)))
        return forward_ad.unpack_dual(slope).tangent


@pytest.mark.parametrize("differentiate", [under_vmap, under_forward_ad])
def test_a_transform_around_the_backward_pass_alone(differentiate):
    def run(model, x):
        x.grad = (
            differentiate(checkpoint(model[2:], x, use_reentrant=False), x).mean(0).expand(8, 8)
        )

    assert profile_beside_torch(run).native["linear"] == 2


def test_a_second_pass_that_makes_other_calls_raises():
    passes = iter([lambda x: x @ x, lambda x: x * x])
    x = rt.randn(4, 4).requires_grad_()
    loss = checkpoint(lambda x: next(passes)(x), x, use_reentrant=False).sum()
    with pytest.raises(RuntimeError, match="both passes"):
        loss.backward()


def test_the_input_is_freed_without_a_collection():
    model = rt.accelerate(block())
    x = rt.randn(8, 8).requires_grad_() * 2
    watch = weakref.ref(x)
    gc.disable()
    try:
        checkpoint(model, x, use_reentrant=False).sum().backward()
        del x
        assert watch() is None
    finally:
        gc.enable()

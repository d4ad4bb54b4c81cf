"""Streamed float weights learn as plain ones do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remotetensor as rt

from .support import LAYER, WIDTH, allocated, assert_close, offloaded, stack, tiny_llama


def model_pair(plain, budget, route):
    model = rt.accelerate(copy.deepcopy(plain), max_memory=budget, **route)
    assert offloaded(model) and all(weight.requires_grad for weight in offloaded(model))
    return model, plain


def assert_same_gradients(model, plain):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert_close(ours.grad.to_dense(), theirs.grad.to_dense())


@pytest.mark.parametrize(
    "options", [{}, {"foreach": True}, {"fused": True}], ids=["single", "foreach", "fused"]
)
def test_a_language_model_follows_torchs_steps(route, options):
    models = model_pair(tiny_llama(), "128KiB", route)
    streamed = len(offloaded(models[0]))
    for model in models:
        tokens = torch.arange(12, device=model.device).view(2, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, **options)
        for _ in range(2):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert_same_gradients(*models)
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert_close(ours, theirs)
    assert len(offloaded(models[0])) == streamed


USES = {
    "fallback": lambda w, x: x * w,
    "transposed": lambda w, x: x @ w.t(),
    "a part": lambda w, x: F.linear(x, w[8:24]),
    "twice": lambda w, x: F.linear(F.linear(x, w), w),
    "a copy": lambda w, x: (w.to_torch() if isinstance(w, rt.RemoteTensor) else w) * 2,
    "look-up": lambda w, x: F.embedding(torch.tensor([1, 5, 1, 63], device=x.device), w, -1),
    "sparse": lambda w, x: F.embedding(torch.tensor([1, 5], device=x.device), w, sparse=True),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_gives_torchs_gradient(route, use):
    models = model_pair(stack(6), 3 * LAYER, route)
    for model in models:
        x = torch.linspace(-1, 1, WIDTH, device=model[-1].weight.device).expand(WIDTH, -1)
        USES[use](model[-1].weight, x).square().sum().backward()
    assert_same_gradients(*models)


def test_a_gradient_penalty(route):
    models = model_pair(stack(6), 3 * LAYER, route)
    for model in models:
        x = torch.linspace(-1, 1, WIDTH, device=model[0].weight.device).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_gradients(*models)


def test_the_gradients_of_streamed_weights_are_not_kept_on_the_npu():
    before = allocated("npu")
    model = rt.accelerate(stack(), "npu", max_memory=3 * LAYER)
    model(torch.ones(WIDTH)).sum().backward()
    assert all(weight.grad.any() for weight in offloaded(model))
    assert allocated("npu") - before < 6 * LAYER


def test_freezing_and_thawing_leave_a_weight_streamed():
    model = rt.accelerate(stack(), max_memory=3 * LAYER).requires_grad_(False)
    weights = offloaded(model)
    assert not model(torch.ones(WIDTH)).requires_grad
    model.requires_grad_()(torch.ones(WIDTH)).sum().backward()
    assert weights and all(type(w) is rt.OffloadedWeight and w.grad.any() for w in weights)


def test_an_optimizer_and_a_hook_from_before_accelerate_go_on_working():
    models, seen = (stack(6), stack(6)), []
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    models[0][-1].weight.register_hook(seen.append)
    for step in range(2):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(torch.ones(WIDTH)).square().sum().backward()
            optimizer.step()
        if not step:
            rt.accelerate(models[0], max_memory=3 * LAYER)
    assert len(seen) == 2 and type(models[0][-1].weight) is rt.OffloadedWeight
    assert_same_gradients(*models)
    assert_close(models[0][-1].weight, models[1][-1].weight)


@pytest.mark.parametrize("change", [rt.restore, nn.Module.cpu, nn.Module.double])
def test_gradients_go_with_their_weights(route, change):
    models = model_pair(stack(6), 3 * LAYER, route)
    for model in models:
        model(torch.ones(WIDTH, device=model[0].weight.device)).sum().backward()
        change(model)
    assert_same_gradients(*models)

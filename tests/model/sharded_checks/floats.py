"""Sharded float models train and compute as torch's do, on our kernels."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from common import assert_close, assert_equal, randn, relative_error
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import remotetensor as rt
from model.sharded_checks.support import (
    TOKENS,
    adam,
    after,
    backward,
    before,
    both,
    bytes_held,
    check,
    folder,
    fsdp,
    fsdp_in_bfloat16,
    local,
    matmuls,
    mesh,
    narrow,
    network,
    tensor_parallel,
    train,
    values,
    whole,
)

EVERY_WAY = [(order, shard) for order in (before, after) for shard in (fsdp, tensor_parallel, both)]


@check(*EVERY_WAY)
def training_is_native_and_torchs(order, shard):
    ours, theirs = order(shard, network()), shard(network())
    with rt.profile() as profile:
        backward(ours, shard is fsdp)
    assert matmuls(profile) == 15, profile
    backward(theirs, shard is fsdp)
    for x, y in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert getattr(x.grad, "placements", None) == getattr(y.grad, "placements", None)
        assert_close(local(x.grad), local(y.grad))
    assert bytes_held(ours) < 0.52 * bytes_held(network())
    with rt.profile() as profile:
        norms = [train(x, adam(x), shard is fsdp) for x in (ours, theirs)]
    assert profile.native["adamw"] == 2
    for model in (ours, theirs):
        train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), shard is fsdp)
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)
    assert_close(values(ours), values(theirs))

    rt.restore(ours)
    with rt.profile() as profile:
        assert_close(ours(TOKENS) + 0, theirs(TOKENS) + 0)
    assert not profile.native and not profile.fallback
    assert not any(isinstance(local(x), rt.RemoteTensor) for x in ours.parameters())
    assert all(x.requires_grad for x in ours.parameters())


@check((fsdp,), (tensor_parallel,))
def a_model_that_has_run_is_taken_and_recomputed(shard):
    ours, theirs = shard(network()), shard(network())
    for model in (ours, theirs):
        model[1].is_recomputed = True
        train(model, adam(model), shard is fsdp, steps=1)
        with torch.no_grad():
            model(TOKENS)  # FSDP2 leaves the outermost weights gathered.
    rt.accelerate(ours)
    with torch.no_grad(), rt.profile() as profile:
        ours(TOKENS)
    assert profile.native["linear"] == 5
    for model in (ours, theirs):
        backward(model, shard is fsdp)
    gradients = [[local(x.grad) for x in model.parameters()] for model in (ours, theirs)]
    assert_close(*gradients)


@check(("forward",), ("backward",))
def a_checkpoints_passes_may_run_in_different_modes(counted):
    """The operands are square, so that torch cannot tell if one takes another's place."""
    gradients = []
    for model in (rt.accelerate(narrow(8)), narrow(8)):
        modes = {counted: FlopCounterMode(display=False)}
        with modes.get("forward", contextlib.nullcontext()):
            loss = checkpoint(model, randn(8, 8), use_reentrant=False).square().sum()
        with modes.get("backward", contextlib.nullcontext()):
            loss.backward()
        gradients.append([local(x.grad) for x in model.parameters()])
    assert_close(*gradients)


@check()
def mixed_precision():
    ours, theirs = before(fsdp_in_bfloat16, network()), fsdp_in_bfloat16(network())
    with rt.profile() as profile:
        backward(ours, True)
    backward(theirs, True)
    assert matmuls(profile) == 15
    assert relative_error(local(ours[1].up.weight.grad), local(theirs[1].up.weight.grad)) < 0.03
    ours, theirs = after(tensor_parallel, network()), tensor_parallel(network())
    with torch.autocast("cpu"):
        assert_close(ours(TOKENS) + 0, theirs(TOKENS) + 0, atol=0.05, rtol=0.05)


@check()
def a_tensor_parallel_model_is_copied_converted_and_compiled():
    ours, theirs = (
        copy.deepcopy(x).double() for x in (after(tensor_parallel, network()), network())
    )
    with rt.profile() as profile:
        assert_close(ours(TOKENS) + 0, theirs(TOKENS))
    assert profile.native["linear"] == 5
    x = randn(2, 64).double()
    assert_close(torch.compile(ours[1].up, backend="eager")(x), ours[1].up(x))


@check()
def a_weight_that_changes_before_the_backward_pass_raises():
    model = after(tensor_parallel, network())
    loss = model(TOKENS).sum()
    with torch.no_grad():
        model[3].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@check((before, fsdp), (after, fsdp), (after, tensor_parallel))
def training_resumes_from_a_checkpoint(order, shard):
    path = folder(f"resumed-{order.__name__}-{shard.__name__}")
    model = order(shard, network())
    train(model, optimizer := adam(model), shard is fsdp, steps=1)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    train(model, optimizer, shard is fsdp, steps=1)
    for other, compare in (
        (order(shard, network(1)), assert_equal),
        (shard(network(1)), assert_close),
    ):
        state = dict(zip("mo", get_state_dict(other, resumed := adam(other)), strict=True))
        dcp.load(state, checkpoint_id=path)
        set_state_dict(other, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        train(other, resumed, shard is fsdp, steps=1)
        compare(values(other), values(model))


class ByKeyword(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, bias=self.bias)


@check()
def other_layers_dtensors_are_reported():
    model = distribute_module(nn.Sequential(nn.Conv1d(2, 2, 1), ByKeyword(3, 3)), mesh())
    with pytest.warns(UserWarning, match=r"torch: 0\.weight \(a DTensor outside"):
        rt.accelerate(model)
    x = DTensor.from_local(randn(2, 3, seed=dist.get_rank()), mesh(), [Shard(0)])
    with rt.profile() as profile:
        assert_close(whole(model[1](x)), whole(F.linear(x, model[1].weight, model[1].bias)))
    assert profile.native["linear"] == 1
    model = fully_shard(nn.Linear(2, 2, dtype=torch.cfloat), mesh=mesh())
    with pytest.warns(UserWarning, match=r"weight, bias \(no kernel takes torch\.complex64"):
        rt.accelerate(model)


class Multiplies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight, self.bias = nn.Parameter(randn(8, 8)), nn.Parameter(randn(8))

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


@check()
def a_layers_own_matmuls_are_native_or_reported():
    def shard(_, layer, on):
        layer.weight = nn.Parameter(distribute_tensor(layer.weight, on, [Shard(0)]))

    x = DTensor.from_local(randn(4, 8, seed=1), mesh(), [Replicate()])
    for function, fallback in [
        (lambda x, w, b: x @ w.T, None),
        (lambda x, w, b: torch.mm(x, w.t()) + b, None),
        (lambda x, w, b: torch.addmm(b.redistribute(placements=[Shard(0)]), x, w.T), None),
        (lambda x, w, b: x @ w, "matmul"),  # The input has to be divided first.
        (lambda x, w, b: torch.einsum("ik,jk->ij", x, w), "einsum"),
    ]:
        ours, theirs = (distribute_module(Multiplies(function), mesh(), shard) for _ in range(2))
        with rt.profile() as profile:
            result = rt.accelerate(ours)(x)
        assert matmuls(profile) == (not fallback), profile
        assert not fallback or profile.fallback[fallback] == 1, profile
        assert_close(whole(result), whole(expected := theirs(x)))
        for each in result, expected:
            whole(each).square().sum().backward()
        assert_close(whole(ours.weight.grad), whole(theirs.weight.grad))

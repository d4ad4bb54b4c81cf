"""Shards that are quantized or streamed, and the options that sharding rules out."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import assert_close, assert_equal, randn, relative_error
from torch import nn
from torch.distributed.fsdp import fully_shard

import remotetensor as rt
from model.sharded_checks.support import (
    TOKENS,
    after,
    backward,
    before,
    bytes_held,
    check,
    folder,
    fsdp,
    local,
    matmuls,
    mesh,
    narrow,
    network,
    tensor_parallel,
    values,
)


@check()
def an_empty_shard_is_frozen_with_the_quantized_ones():
    model = narrow(1)
    for _ in range(2):
        rt.accelerate(model, weights="int8")
        assert [x.requires_grad for x in model.parameters()] == [False, True] * 2
    assert relative_error(model(randn(2, 8)) + 0, narrow(1)(randn(2, 8)) + 0) < 0.01
    assert all(x.requires_grad for x in rt.restore(model).parameters())


@check((before,), (after,))
def quantized_shards_that_the_user_freezes_stay_frozen(order):
    model = order(tensor_parallel, network(), weights="int8")
    model[1].requires_grad_(False)
    model[3].weight.requires_grad = False
    for name, parameter in rt.restore(model.float()).named_parameters():
        assert parameter.requires_grad != name.startswith(("1.", "3.weight")), name


@check((before, "int8"), (before, "int4"), (after, "int8"), (after, "int4"))
def shards_are_quantized(order, weights):
    model = order(tensor_parallel, network(), weights=weights)
    alone = rt.accelerate(network(), weights=weights)
    formats = [[getattr(local(x), "format", None) for x in y.parameters()] for y in (model, alone)]
    assert formats[0] == formats[1] and weights in formats[0]
    assert bytes_held(model) < 0.65 * bytes_held(alone)  # Rows come in panels of 16.
    if order is before or weights == "int8":
        assert_equal(values(model), values(alone))
    floats = network()
    floats.load_state_dict(values(model))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode(), rt.profile() as profile:
            result = model(TOKENS) + 0
        assert matmuls(profile) == 5, profile
        assert relative_error(result, floats(TOKENS)) < 0.01
    backward(model, False)
    backward(floats, False)
    assert relative_error(model[1].norm.weight.grad, floats[1].norm.weight.grad) < 0.02

    path = folder(f"quantized-{order.__name__}-{weights}")
    dcp.save(model.state_dict(), checkpoint_id=path)
    for seed, tolerance in (0, 0), (1, 2e-3):  # Into other weights, the values are rounded again.
        other = order(tensor_parallel, network(seed), weights=weights)
        dcp.load(state := other.state_dict(), checkpoint_id=path)
        other.load_state_dict(state)
        assert_close(values(other), values(model), atol=tolerance, rtol=0)
        assert [getattr(local(x), "format", None) for x in other.parameters()] == formats[0]

    rt.restore(model)
    assert {type(local(x)) for x in model.parameters()} == {torch.Tensor, nn.Parameter}
    assert all(x.requires_grad for x in model.parameters())
    assert_close(model(TOKENS) + 0, floats(TOKENS))


@check()
def a_cut_through_blocks_keeps_the_values_and_says_so():
    alone = rt.accelerate(network(hidden=96), weights="int4")
    with pytest.warns(UserWarning, match="cuts through the blocks") as caught:
        model = tensor_parallel(copy.deepcopy(alone))
    assert caught[0].filename == tensor_parallel.__code__.co_filename
    assert_equal(values(model), values(alone))
    assert local(rt.accelerate(model, weights="int4")[1].down.weight).format


@check((before,), (after,))
def weights_are_streamed(order):
    model = order(tensor_parallel, network(), max_memory="40KiB")
    assert order is before or any(type(local(x)) is rt.OffloadedWeight for x in model.parameters())
    with torch.no_grad():
        assert_close(model(TOKENS) + 0, network()(TOKENS))


REFUSED = [
    (fsdp, {"weights": "int8"}, "gathers float weights"),
    (fsdp, {"max_memory": "40KiB"}, "gathers float weights"),
    *((shard, {"device": "npu"}, "CPU only") for shard in (fsdp, tensor_parallel)),
    *(
        (shard, {"compile": True}, "cannot hold its collectives")
        for shard in (fsdp, tensor_parallel)
    ),
]


@check()
def what_cannot_work_raises():
    for shard, options, message in REFUSED:
        for order in (before, after):
            with pytest.raises(ValueError, match=message):
                order(shard, network(), **options)
    model = tensor_parallel(network())
    parameters = list(model.parameters())
    with pytest.raises(ValueError, match="needs the whole model"):
        rt.accelerate(model, weights="int4", calibration=TOKENS)
    with pytest.raises(ValueError, match=r"torch\.distributed\.checkpoint"):
        rt.save(model, folder("refused"))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_close(model(TOKENS) + 0, network()(TOKENS))


@check()
def frozen_quantized_weights_stay_out_of_fsdp():
    model = network()
    model[1].requires_grad_(False)
    rt.accelerate(model, weights="int8")
    floats = rt.restore(copy.deepcopy(model))
    for each in (model, floats):
        fully_shard(each, mesh=mesh(), ignored_params=set(each[1].parameters()))
        backward(each, True)
    assert model[1].up.weight.format == "int8"
    assert relative_error(local(model[0].weight.grad), local(floats[0].weight.grad)) < 0.02


class Summed(nn.Linear):
    def forward(self, x):
        dist.all_reduce(result := super().forward(x))
        return result


@check()
def one_rank_alone_can_quantize():
    """Any collective would hang here, or be paired with the barrier."""
    sharded, by_hand = tensor_parallel(network()), nn.Sequential(*network(), Summed(51, 64))
    if dist.get_rank() == 0:
        assert local(rt.accelerate(sharded, weights="int4")[1].up.weight).format == "int4"
        with pytest.raises(ValueError, match="communicates with other ranks"):
            rt.accelerate(by_hand, weights="int4", calibration=TOKENS)
        assert rt.accelerate(by_hand, weights="int4")[1].up.weight.format == "int4"
    dist.barrier()

"""What each of two ranks checks for test_sharding.py. Arguments: a folder, and parts of names."""

import contextlib
import copy
import datetime
import functools
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from common import assert_close, assert_equal, randn, relative_error
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaForCausalLM
from transformers.distributed import DistributedConfig

import remotetensor as rt

CHECKS = {}
TOKENS = torch.randint(50, (4, 6), generator=torch.Generator().manual_seed(0))


def check(*variants):
    def register(function):
        for variant in variants or [()]:
            name = "-".join([function.__name__, *(getattr(x, "__name__", str(x)) for x in variant)])
            CHECKS[name] = functools.partial(function, *variant)
        return function

    return register


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


@functools.cache
def grid():
    return init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))


def folder(name):
    return Path(sys.argv[1]) / name


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(64),
            nn.Linear(64, hidden),
            nn.Linear(hidden, 64),
        )
        self.is_recomputed = False

    def branch(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, x):
        if self.is_recomputed:
            return x + checkpoint(self.branch, x, use_reentrant=False)
        return x + self.branch(x)


def network(seed=0, hidden=128):
    """It has five linear layers, and the last does not divide between two ranks."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(50, 64), Block(hidden), Block(hidden), nn.Linear(64, 51))


def fsdp(model, on=None, **options):
    for part in (model[1], model[2], model):
        fully_shard(part, mesh=on or mesh(), **options)
    return model


def fsdp_in_bfloat16(model):
    return fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def tensor_parallel(model, on=None):
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "[12].up": ColwiseParallel(),
        "[12].down": RowwiseParallel(),
        "3": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, on or mesh(), plan)


def both(model):
    return fsdp(tensor_parallel(model, grid()["tensor"]), grid()["data"])


def before(shard, model, **options):
    return shard(rt.accelerate(model, **options))


def after(shard, model, **options):
    return rt.accelerate(shard(model), **options)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def values(model):
    return {name: whole(x).detach().clone() for name, x in model.state_dict().items()}


def local(x):
    with torch.no_grad():
        return x.to_local() if isinstance(x, DTensor) else x


def bytes_held(model):
    shards = (getattr(local(x), "packed", local(x)) for x in model.parameters())
    return sum(x.untyped_storage().nbytes() for x in shards)


def backward(model, is_data_parallel):
    tokens = TOKENS.chunk(2)[dist.get_rank()] if is_data_parallel else TOKENS
    F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()


def train(model, optimizer, is_data_parallel, steps=2):
    """Returns the gradients' norms. Torch clips DTensors and plain tensors only apart."""
    norms = []
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model, is_data_parallel)
        backward(model, is_data_parallel)
        matrices = [x for x in model.parameters() if x.dim() == 2]
        norms.append(whole(nn.utils.clip_grad_norm_(matrices, 0.5)).item())
        optimizer.step()
    return norms


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)


def matmuls(profile):
    return sum(profile.native.get(name, 0) for name in ("linear", "matmul"))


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


def narrow(hidden):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, hidden), nn.Tanh(), nn.Linear(hidden, 8))
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    return parallelize_module(model, mesh(), plan)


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
    assert caught[0].filename == __file__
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


def save_models():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **sizes, **heads))
    model.save_pretrained(folder("llama"))
    rt.save_pretrained(rt.accelerate(model, weights="int4"), folder("int4"))
    config = transformers.MixtralConfig(num_local_experts=4, **sizes, **heads)
    transformers.MixtralForCausalLM(config).save_pretrained(folder("mixtral"))


def split(**sizes):
    return {"distributed_config": DistributedConfig(**sizes or {"tp_size": 2})}


@check(("tp_size",), ("fsdp_size",))
def transformers_shards(kind):
    cls, path = LlamaForCausalLM, folder("llama")
    theirs = cls.from_pretrained(path, **split(**{kind: 2}))
    theirs(TOKENS, labels=TOKENS).loss.backward()
    gradients = [local(x.grad) for x in theirs.parameters()]
    prompt = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS), "max_new_tokens": 2}
    expected = theirs.generate(**prompt)
    for ours in (
        rt.accelerate(cls.from_pretrained(path, **split(**{kind: 2}))),
        rt.from_pretrained(path, **split(**{kind: 2})),
    ):
        with rt.profile() as profile:
            ours(TOKENS, labels=TOKENS).loss.backward()
        assert matmuls(profile) >= 24, profile
        assert_close([local(x.grad) for x in ours.parameters()], gradients)
        with rt.profile() as profile:
            tokens = ours.generate(**prompt)
        assert profile.native["linear"] == 16
        assert_equal(tokens, expected)


@check(("int8",), ("int4",), ("saved",))
def from_pretrained_gives_each_rank_its_part_of_the_quantized_model(weights):
    path = folder("llama")
    if weights == "saved":
        alone, model = (rt.from_pretrained(folder("int4"), **x) for x in ({}, split()))
        with pytest.raises(ValueError, match=r"open it with rt\.from_pretrained"):
            LlamaForCausalLM.from_pretrained(folder("int4"), **split())
    else:
        alone, model = (rt.from_pretrained(path, weights=weights, **x) for x in ({}, split()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert bytes_held(model) < 0.55 * bytes_held(alone)
    for name, value in values(model).items():
        # A column's importance is relative to the others in its shard.
        is_refitted = weights == "int4" and ("o_proj" in name or "down_proj" in name)
        assert (value != alone.state_dict()[name]).float().mean() <= 0.2 * is_refitted, name
    with torch.no_grad(), rt.profile() as profile:
        logits = model(TOKENS).logits + 0
    assert profile.native["linear"] == 8
    assert relative_error(logits, alone(TOKENS).logits) < 0.02
    assert relative_error(model(TOKENS).logits + 0, logits) < 0.01


@check()
def from_pretrained_calibrates_shards_on_examples():
    path = folder("llama")
    options = {"weights": "int4", "calibration": TOKENS}
    fitted, alone = (values(rt.from_pretrained(path, **options, **x)) for x in (split(), {}))
    usual = values(rt.from_pretrained(path, weights="int4"))
    name = "model.layers.0.mlp.up_proj.weight"
    # Each shard has a signature of its own in its scales.
    assert relative_error(fitted[name], alone[name]) < relative_error(usual[name], alone[name]) / 8


@check()
def experts_are_divided_and_quantized():
    alone, model = (
        rt.from_pretrained(folder("mixtral"), weights="int4", **x)
        for x in ({}, split(tp_size=2, ep_size=2))
    )
    assert bytes_held(model) < 0.55 * bytes_held(alone)
    with torch.no_grad(), rt.profile() as profile:
        logits = model(TOKENS).logits + 0
    assert profile.native["grouped_mm"] == 2
    assert relative_error(logits, alone(TOKENS).logits) < 0.02


def on_rank(rank, path, *words):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{path}/store", timeout, 2, rank)
    warnings.filterwarnings("error", "remotetensor|a shard|a quantized|no weight")
    for name, run in CHECKS.items():
        if not words or any(word in name for word in words):
            if rank == 0:
                print(name, flush=True)
            run()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    save_models()
    # Forked ranks share the seconds that the imports took.
    torch.multiprocessing.start_processes(on_rank, tuple(sys.argv[1:]), 2, start_method="fork")
    print("all passed")

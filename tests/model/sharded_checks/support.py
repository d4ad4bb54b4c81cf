"""The registry of checks, a small network, and the ways to shard and train it."""

import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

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


def narrow(hidden):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, hidden), nn.Tanh(), nn.Linear(hidden, 8))
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    return parallelize_module(model, mesh(), plan)

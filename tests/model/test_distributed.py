"""Two ranks on loopback, with gloo."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Before any process group exists, or it keeps that alive until exit.
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import remotetensor as rt

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *loopback, *arguments], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_the_example_reaches_torchs_weights(device):
    assert float(re.search(r"within (\S+)", torchrun(EXAMPLE, device))[1]) < 1e-5


def test_collectives_and_ddps_options():
    assert torchrun(__file__).count("passed") == 2


def check_collectives(device):
    rank = dist.get_rank()

    def mine(size=2):
        return rt.full((size,), rank + 1.0, device=device)

    summed, sent, pieces, joined, exchanged, scattered = (
        mine(),
        mine(),
        [mine(), mine()],
        mine(4),
        mine(),
        mine(),
    )
    dist.all_reduce(summed, async_op=True).wait()
    dist.broadcast(sent, 1)
    dist.all_gather(pieces, mine())
    dist.all_gather_into_tensor(joined, mine())
    dist.all_to_all_single(exchanged, mine())
    dist.scatter(scattered, [mine() * 5, mine() * 7] if rank == 0 else None)
    passed = mine()
    (dist.recv if rank else dist.send)(passed, 1 - rank)
    results = [summed, sent, *pieces, joined, exchanged, scattered, passed]
    expected = [[3, 3], [2, 2], [1, 1], [2, 2], [1, 1, 2, 2], [1, 2], [5 + 2 * rank] * 2, [1, 1]]
    assert [result.tolist() for result in results] == expected
    assert {result.remote_device for result in results} == {device}


def check_training(device, options, frozen_base=False, **accelerating):
    torch.manual_seed(dist.get_rank())
    plain = nn.Sequential(
        *(nn.Linear(32, 32) for _ in range(4)), nn.BatchNorm1d(32), nn.Linear(32, 1)
    )
    plain[1:4].requires_grad_(not frozen_base)
    model = rt.accelerate(copy.deepcopy(plain), device, **accelerating)
    batches = torch.randn(4, 8, 32)
    for network in (plain, model):
        parallel = DistributedDataParallel(network, **options)
        optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], lr=0.01)
        for step, x in enumerate(batches):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            parallel(x).square().mean().backward()
            if step > 1:
                with parallel.no_sync():
                    parallel(x * 0).sum().mul(0).backward()
            optimizer.step()
    assert model[0].weight.grad.remote_device == device
    ours = {
        name: value.cpu() for name, value in model.state_dict().items() if "running" not in name
    }
    torch.testing.assert_close(
        ours, {name: plain.state_dict()[name] for name in ours}, rtol=1e-4, atol=1e-4
    )


if __name__ == "__main__":
    rt.npu.configure(precision="float32")
    dist.init_process_group("gloo")
    for name in ("cpu", "npu:1"):
        check_collectives(name)
        for option in ("gradient_as_bucket_view", "find_unused_parameters", "broadcast_buffers"):
            check_training(name, {option: True})
        check_training(name, {}, frozen_base=True, max_memory="10KiB")
    dist.destroy_process_group()
    print("passed")

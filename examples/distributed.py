"""Data-parallel training of an accelerated model, beside the same in plain torch.

torchrun --nproc-per-node 2 examples/distributed.py [DEVICE]
"""

import sys

import torch
import torch.distributed as dist

# Imported lazily, this would keep the process group, whose threads can then abort at exit.
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import remotetensor as rt


def train(device: str | None) -> torch.Tensor:
    """Returns the trained weights, end to end."""
    torch.manual_seed(dist.get_rank())  # Each rank starts from other weights, and sees other data.
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 1))
    if device:
        rt.accelerate(model, device)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.02, momentum=0.9)
    for _ in range(20):
        x = torch.randn(32, 16)
        optimizer.zero_grad()
        F.mse_loss(parallel(x), x.sin().mean(1, keepdim=True)).backward()
        optimizer.step()
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def main() -> None:
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    rt.npu.configure(precision="float32")
    dist.init_process_group("gloo")
    distance = (train(device) - train(None)).abs().max()
    dist.all_reduce(distance, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {device} end within {distance:.1e} of plain torch")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

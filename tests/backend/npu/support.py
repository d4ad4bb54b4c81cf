import torch
from torch import nn

import remotetensor as rt


def on_npu(x, device="npu"):
    return rt.RemoteTensor.from_torch(x, device)


def allocated(device="npu"):
    return rt.memory_stats(device).allocated


def small_network():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))


def bits(x):
    return x.contiguous().view(-1).view(torch.uint8)

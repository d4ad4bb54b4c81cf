"""A model whose modules can be told apart in a profile, and each way to make a graph of it."""

import inspect

import torch
from torch import nn

import remotetensor as rt
from remotetensor.graph import compile_graph


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.activation = nn.Linear(width, width), nn.ReLU()

    def forward(self, x):
        return self.activation(self.up(x)).cummax(-1).values


FALLBACK_LINE = f"{__file__}:{inspect.getsourcelines(Block.forward)[1] + 1}"


class Network(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(width), Block(width)]), nn.Linear(width, 16)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


GRAPHS = {
    "compile": lambda model, x, device: rt.accelerate(model, device, compile=True),
    "freeze": lambda model, x, device: rt.accelerate(model, device, freeze=True),
    "trace": lambda model, x, device: rt.trace(rt.accelerate(model, device), x),
    "torch.compile": lambda model, x, device: torch.compile(
        rt.accelerate(model, device), backend=compile_graph
    ),
}


def warmed_up(kind, model, x, device="cpu"):
    with torch.no_grad():
        run = GRAPHS[kind](model, x, device)
        for _ in range(4):
            run(x)
    return run


def profiled(run, *inputs):
    with rt.profile() as profile, torch.no_grad():
        run(*inputs)
    return profile


def calls_of(costs):
    return {name: cost.calls for name, cost in costs.items()}

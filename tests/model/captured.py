"""Small models to capture, and the check that their graphs are replayed."""

import torch
from common import assert_close, randn
from torch import nn

import remotetensor as rt

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
X = randn(4, 64)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        """A residual block."""
        return x + self.down(self.up(x).relu()) * scale


class Net(nn.Module):
    def __init__(self, block=Block, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(block() for _ in range(2))

    def forward(self, x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x, scale)
        return x


class Printing(Net):
    def forward(self, x):
        x = self.layers[0](x)
        print("halfway")
        return self.layers[1](x)


class PrintingBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def forward(self, x, scale):
        print("block")
        return self.inner(x, scale)


def captured(model=None, **settings):
    return rt.accelerate(model or Net(), compile=True, **settings)


def warm(model=None, **settings):
    model = captured(model, **settings)
    for _ in range(3):
        model(X)
    return model


def assert_replays(model, reference=None, x=X, call=None, **tolerances):
    before, expected = rt.explain(model).replays, (reference or Net())(x)
    for _ in range(4):
        assert_close((call or model)(x), expected, **(tolerances or CLOSE))
    assert rt.explain(model).replays >= before + 2, rt.explain(model)


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]

import torch
from torch import nn

import remotetensor as rt

VOCABULARY, WIDTH = 50, 32


class Language(nn.Module):
    """Its features differ widely in size, so that their moments change the rounding."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.gain = nn.Parameter(torch.randn(WIDTH).exp())
        self.up, self.gate = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64)
        self.down = nn.Linear(64, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, attention_mask=None):
        x = self.within(self.embed(ids) * self.gain)
        return self.head(x + self.down(self.up(x) * self.gate(x).relu()))

    def within(self, x):
        return x


def language(within, **attributes):
    """With a step of its own after the embedding."""
    model = type("Language", (Language,), {"within": within})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def tokens(*shape, seed=0):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def int4(model, **options):
    return rt.accelerate(model, weights="int4", **options)


def values(model):
    return {name: x.cpu().clone() for name, x in model.state_dict().items()}


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[x], other[x]) for x in one)


def mean_square(x):
    return x.detach().flatten(0, -2).square().mean(0)


def mean_product(x):
    x = x.detach().flatten(0, -2)
    return x.T @ x / len(x)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)

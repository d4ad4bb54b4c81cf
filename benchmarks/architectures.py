"""Models that only torch.nn is needed for, at the widths of their papers."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.GroupNorm(32, inputs),
            nn.SiLU(),
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.GroupNorm(32, outputs),
            nn.SiLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.skip(x), self.body(x))


class UNet(nn.Module):
    """Pools on the way down, and comes up by transposed convolutions."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        self.down = nn.ModuleList(_Residual(narrow, wide) for narrow, wide in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in steps)
        self.merge = nn.ModuleList(_Residual(2 * narrow, narrow) for narrow, _ in steps)
        self.head = nn.Conv2d(widths[0], 3, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.stem(image), []
        for block in self.down:
            skips.append(x)
            x = block(F.max_pool2d(x, 2))
        for up, merge in zip(reversed(self.up), reversed(self.merge), strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        return torch.tanh(self.head(x))


class Tagger(nn.Module):
    """Labels each token, from a bidirectional recurrent network."""

    def __init__(self, layer: type[nn.GRU | nn.LSTM], width: int = 256) -> None:
        super().__init__()
        self.embedding = nn.Embedding(20_000, 300)
        self.recurrent = layer(300, width, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 45)

    def forward(self, input_ids: Tensor) -> Tensor:
        states, _ = self.recurrent(self.embedding(input_ids))
        return F.log_softmax(self.head(states), dim=-1)


def _perceptron(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(*step), nn.ReLU()) for step in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))


class Recommender(nn.Module):
    """DLRM: bags of embeddings, their pairwise dot products, and two perceptrons."""

    COUNTS, FIELDS, VALUES = 13, 26, 5000

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(self.VALUES, width) for _ in range(self.FIELDS))
        self.bottom = _perceptron(self.COUNTS, 512, 256, width)
        self.pairs = torch.tril_indices(self.FIELDS + 1, self.FIELDS + 1, -1)
        self.top = _perceptron(width + self.pairs.size(1), 512, 512, 256)
        self.head = nn.Linear(256, 1)

    def forward(self, counts: Tensor, categories: Tensor) -> Tensor:
        dense = self.bottom(counts)
        sparse = [bag(ids) for bag, ids in zip(self.bags, categories, strict=True)]
        features = torch.stack([dense, *sparse], dim=1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return torch.sigmoid(self.head(self.top(torch.cat([dense, products], dim=1))))

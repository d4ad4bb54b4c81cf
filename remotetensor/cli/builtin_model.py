"""The model that `bench` runs when none is named: a text encoder in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

from remotetensor.cli.workload import Workload

# The sizes of a small sentence encoder such as MiniLM.
VOCABULARY, WIDTH, HEADS, LAYERS = 8192, 384, 12, 6
DESCRIPTION = f"built-in transformer encoder ({LAYERS} layers of width {WIDTH}, random weights)"


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.feed_forward = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.feed_forward_norm = nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.query_key_value(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.projection(attended))
        hidden: torch.Tensor = self.feed_forward_norm(x + self.feed_forward(x))
        return hidden


class Encoder(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(length, WIDTH))
        self.layers = nn.Sequential(*(EncoderLayer() for _ in range(LAYERS)))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = self.layers(self.tokens(input_ids) + self.positions)
        return hidden


def builtin_workload(batch: int, length: int, dtype: torch.dtype) -> Workload:
    model = Encoder(length).to(dtype).eval()
    return Workload(model, {"input_ids": torch.randint(VOCABULARY, (batch, length))})

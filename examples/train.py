"""Trains one small network twice, in plain torch and accelerated, and compares the losses."""

import copy
import math

import torch
from torch import nn

import remotetensor as rt


def two_spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.arange(count) % 2
    radius = torch.rand(count)
    angle = 2 * math.pi * radius + math.pi * labels
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return points + 0.02 * torch.randn(count, 2), labels


def train(model: nn.Module, points: torch.Tensor, labels: torch.Tensor) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
    return loss.item()


def main() -> None:
    torch.manual_seed(0)
    points, labels = two_spirals(512)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)
    )
    accelerated = rt.accelerate(copy.deepcopy(model))

    print(f"torch         loss {train(model, points, labels):.5f}")
    with rt.profile() as profile:
        print(f"remotetensor  loss {train(accelerated, points, labels):.5f}")
    print(f"\n{profile}")


if __name__ == "__main__":
    main()

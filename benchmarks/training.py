"""A forward and a backward pass, without the optimizer."""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import ModelBenchmark
from benchmarks.suite import Section
from benchmarks.workloads import MINILM, pretrained
from remotetensor.cli.workload import Inputs, Workload
from remotetensor.testing.agreement import plain_tensors, relative_error


def _gradients(model: nn.Module, loss: torch.Tensor) -> list[torch.Tensor | None]:
    torch.autograd.backward(loss)
    gradients = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return gradients


def _gradient_error(actual: object, expected: object) -> float:
    """Over all parameters at once: some gradients, such as a key's bias, are only rounding."""

    def joined(gradients: object) -> torch.Tensor:
        return torch.cat([gradient.flatten() for gradient in plain_tensors(gradients)])

    return relative_error(joined(actual), joined(expected))


def _minilm(*, dropout: bool) -> Workload:
    workload = pretrained(MINILM, batch=4, length=32)
    target = torch.randn(4, 32, 384)

    def step(model: nn.Module, inputs: Inputs) -> object:
        return _gradients(model, F.mse_loss(model(**inputs).last_hidden_state, target))

    return Workload(workload.model.train(dropout), workload.inputs, step, _gradient_error)


def _convolutional_network() -> Workload:
    def stage(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    def step(model: nn.Module, inputs: Inputs) -> object:
        return _gradients(model, F.cross_entropy(model(inputs["images"]), inputs["labels"]))

    model = nn.Sequential(
        stage(3, 32), stage(32, 64), stage(64, 128), nn.Flatten(), nn.Linear(128 * 4 * 4, 10)
    )
    inputs = {"images": torch.randn(16, 3, 32, 32), "labels": torch.randint(10, (16,))}
    return Workload(model, inputs, step, _gradient_error)


def sections(options: argparse.Namespace) -> list[Section]:
    benchmarks = [
        ModelBenchmark("all-MiniLM-L6-v2 4x32, dropout", partial(_minilm, dropout=True), 1.15),
        ModelBenchmark("all-MiniLM-L6-v2 4x32, no dropout", partial(_minilm, dropout=False), 1.15),
        ModelBenchmark("3-layer convolutional network 16x3x32x32", _convolutional_network),
    ]
    caption = "Forward and backward. The error is that of all gradients, from the same seed."
    return [Section("Training", benchmarks, seconds=5, caption=caption)]

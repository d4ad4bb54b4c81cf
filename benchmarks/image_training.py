"""Whole AdamW steps of convolutional networks."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import remotetensor as rt
from benchmarks.models import ModelBenchmark
from benchmarks.suite import Row, Section
from remotetensor.cli.workload import Inputs, Workload
from remotetensor.testing.agreement import plain_tensors, relative_error

CLASSES = 10
# One ReLU that rounding switches moves a deep network's gradients by about a thousandth.
GRADIENT_TOLERANCE = 2e-2


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.body(x) + self.shortcut(x)
        return result


def _normed(inputs: int, outputs: int, taps: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _head(features: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, CLASSES)]


def small_network() -> nn.Module:
    stages = (
        nn.Sequential(_normed(inputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2))
        for inputs, outputs in ((3, 32), (32, 64), (64, 128))
    )
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(128 * 4 * 4, CLASSES))


def resnet_18() -> nn.Module:
    layers = [_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // inputs
        body = nn.Sequential(
            _normed(inputs, outputs, 3, stride), nn.ReLU(inplace=True), _normed(outputs, outputs, 3)
        )
        shortcut = nn.Identity() if stride == 1 else _normed(inputs, outputs, 1, stride)
        layers += [Residual(body, shortcut), nn.ReLU(inplace=True)]
        inputs = outputs
    return nn.Sequential(*layers, *_head(inputs))


def mobilenet_v2() -> nn.Module:
    relu = partial(nn.ReLU6, inplace=True)
    layers = [_normed(3, 32, 3, 2), relu(), _normed(32, 32, 3, 1, 32), relu(), _normed(32, 16, 1)]
    inputs = 16
    stages = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = 6 * inputs
            filtered = (_normed(inputs, wide, 1), relu(), _normed(wide, wide, 3, stride, wide))
            body = nn.Sequential(*filtered, relu(), _normed(wide, outputs, 1))
            layers.append(Residual(body, nn.Identity()) if inputs == outputs else body)
            inputs = outputs
    return nn.Sequential(*layers, _normed(inputs, 1280, 1), relu(), *_head(1280))


def steps(network: Callable[[], nn.Module], batch: int, side: int) -> Workload:
    """A step gives its loss and the running statistics."""

    @cache
    def optimizer_of(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(model: nn.Module, inputs: Inputs) -> object:
        optimizer = optimizer_of(model)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs["images"]), inputs["labels"])
        torch.autograd.backward(loss)
        optimizer.step()
        return [loss, *model.buffers()]

    torch.manual_seed(0)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))
    return Workload(network(), {"images": images, "labels": labels}, step, _joint_error)


def _joint_error(actual: object, expected: object) -> float:
    def joined(results: object) -> Tensor:
        return torch.cat([result.double().flatten() for result in plain_tensors(results)])

    return relative_error(joined(actual), joined(expected))


def _gradient_errors(workload: Workload) -> list[float]:
    """Torch's and ours, in the first step, from torch's in float64."""

    def gradients(model: nn.Module, dtype: torch.dtype = torch.float32) -> object:
        inputs = workload.inputs | {"images": workload.inputs["images"].to(dtype)}
        workload.step(model.to(dtype), inputs)
        return [parameter.grad for parameter in model.parameters()]

    exact = gradients(workload.copy_of_model(), torch.float64)
    models = (workload.copy_of_model(), rt.accelerate(workload.copy_of_model()))
    return [_joint_error(gradients(model), exact) for model in models]


@dataclass(frozen=True)
class StepBenchmark(ModelBenchmark):
    def measure(self, seconds: float) -> Row:
        torchs, ours = _gradient_errors(self.build())
        row = super().measure(seconds)
        cells = row.cells | {"Gradients, torch / ours": f"{torchs:.0e} / {ours:.0e}"}
        return replace(row, cells=cells, agrees=row.agrees and ours < GRADIENT_TOLERANCE)


def sections(options: argparse.Namespace) -> list[Section]:
    benchmarks = [
        StepBenchmark("3-layer network 16x3x32x32", partial(steps, small_network, 16, 32), 1.2),
        StepBenchmark("ResNet-18 8x3x128x128", partial(steps, resnet_18, 8, 128)),
        StepBenchmark("MobileNetV2 8x3x128x128", partial(steps, mobilenet_v2, 8, 128)),
    ]
    caption = (
        "The error is that of the loss and the running statistics. Gradients are compared with "
        "float64's, because rounding switches a few ReLUs in torch's float32 as it does in ours."
    )
    return [Section("AdamW steps of convolutional networks", benchmarks, 5, caption)]

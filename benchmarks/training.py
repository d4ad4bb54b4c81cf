"""Forward and backward passes, and whole steps with the optimizer."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import SMOLLM, ModelBenchmark
from benchmarks.suite import Section
from benchmarks.workloads import MINILM, pretrained, story_tokens
from remotetensor.cli.pretrained import load_pretrained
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


def _with_adamw(model: nn.Module, inputs: Inputs, loss: Callable[..., torch.Tensor]) -> Workload:
    """Each copy of the model gets an optimizer. A step gives the gradients and the new weights."""
    optimizers: WeakKeyDictionary[nn.Module, torch.optim.AdamW] = WeakKeyDictionary()
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def step(model: nn.Module, inputs: Inputs) -> object:
        if model not in optimizers:
            optimizers[model] = torch.optim.AdamW(map(model.get_parameter, names), lr=1e-5)
        optimizer = optimizers[model]
        trained = optimizer.param_groups[0]["params"]
        torch.autograd.backward(loss(model, inputs))
        optimizer.step()
        gradients = [parameter.grad for parameter in trained]
        optimizer.zero_grad()
        return gradients, trained

    def error(actual: Any, expected: Any) -> float:
        return max(map(_gradient_error, actual, expected))

    return Workload(model.train(), inputs, step, error)


def _minilm_step(*, checkpointed: bool = False) -> Workload:
    workload = pretrained(MINILM, batch=8, length=48)
    model: Any = workload.model
    target = torch.randn(8, 48, 384)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return _with_adamw(model, workload.inputs, lambda m, x: F.mse_loss(m(**x)[0], target))


def _lora_step(batch: int, length: int) -> Workload:
    import peft

    model = load_pretrained(SMOLLM, torch.float32, "AutoModelForCausalLM")
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # They start at zero, which leaves half the gradients zero.
            nn.init.normal_(parameter, std=0.01)
    tokens = story_tokens(SMOLLM, batch * length).view(batch, length)
    return _with_adamw(model, {"input_ids": tokens, "labels": tokens}, lambda m, x: m(**x).loss)


def sections(options: argparse.Namespace) -> list[Section]:
    benchmarks = [
        ModelBenchmark("all-MiniLM-L6-v2 4x32, dropout", partial(_minilm, dropout=True), 1.15),
        ModelBenchmark("all-MiniLM-L6-v2 4x32, no dropout", partial(_minilm, dropout=False), 1.15),
        ModelBenchmark("3-layer convolutional network 16x3x32x32", _convolutional_network),
    ]
    caption = "Forward and backward. The error is that of all gradients, from the same seed."
    steps = [
        ModelBenchmark("all-MiniLM-L6-v2 8x48, dropout", _minilm_step, 1.8),
        ModelBenchmark(
            "all-MiniLM-L6-v2 8x48, checkpointed", partial(_minilm_step, checkpointed=True), 1.5
        ),
        ModelBenchmark("SmolLM2-135M 1x128, LoRA, int8", partial(_lora_step, 1, 128), 1.5, "int8"),
        ModelBenchmark("SmolLM2-135M 4x128, LoRA, int8", partial(_lora_step, 4, 128), 1.5, "int8"),
    ]
    about_steps = (
        "Forward, backward and AdamW. The error is that of the gradients or of the new weights. "
        "LoRA has rank 8 on the queries and values: torch is timed on float32 weights, and the "
        "error is from torch on the dequantized ones."
    )
    return [
        Section("Training", benchmarks, seconds=5, caption=caption),
        Section("Whole steps", steps, seconds=8, caption=about_steps),
    ]

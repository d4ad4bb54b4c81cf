"""Runs one model in plain torch and accelerated: do they agree, and which is faster?"""

import copy
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from timeit import Timer
from typing import Any

import torch

import remotetensor as rt
from remotetensor._torch.tensors import tree_map_only
from remotetensor.backend import Device, DeviceName, get_device
from remotetensor.cli.timing import median_seconds
from remotetensor.model.explain import Explanation
from remotetensor.testing.agreement import FLOAT32_TOLERANCE, model_tolerance, relative_error
from remotetensor.testing.precision import precise_activations

Inputs = dict[str, Any]
"""A call's arguments by name: tensors, or what else a user's model takes."""

# From torch on the same, dequantized weights. 16-bit activations account for about 1e-4.
QUANTIZED_TOLERANCE = 1e-2
# 8-bit activations add about 1% in each matmul, and a deep model gathers several times that.
ROUNDED_TOLERANCE = 0.2


class Positional(str):
    """The name of an input that is passed by its position."""


def arguments(inputs: Inputs) -> tuple[list[Any], Inputs]:
    args = [x for name, x in inputs.items() if isinstance(name, Positional)]
    return args, dict(itertools.islice(inputs.items(), len(args), None))


def infer(model: torch.nn.Module, inputs: Inputs) -> object:
    args, kwargs = arguments(inputs)
    with torch.inference_mode():
        return model(*args, **kwargs)


def convert_floats(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return _map(inputs, lambda x: x.to(dtype) if x.is_floating_point() else x)


def _map(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
    return {name: tree_map_only(torch.Tensor, change, x) for name, x in inputs.items()}


def stored_formats(model: torch.nn.Module) -> list[str]:
    return sorted({x for p in model.parameters() if (x := getattr(p, "format", None))})


def dtype_of(model: torch.nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


@dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    inputs: Inputs
    step: Callable[[torch.nn.Module, Inputs], object] = infer
    error: Callable[[object, object], float] = relative_error
    quantized: torch.nn.Module | None = None
    """The model as it came, if that was quantized. `model` then has its dequantized floats."""

    @staticmethod
    def of(model: torch.nn.Module, inputs: Inputs) -> "Workload":
        """From a model that may be accelerated, which is no baseline."""
        quantized = copy.deepcopy(model) if stored_formats(model) else None
        if any(isinstance(x, rt.RemoteTensor) for x in model.parameters()):
            make_plain(model)
        return Workload(model, inputs, quantized=quantized)

    def copy_of_model(self) -> torch.nn.Module:
        """The one to accelerate."""
        return copy.deepcopy(self.model if self.quantized is None else self.quantized)

    def run(self) -> object:
        return self.step(self.model, self.inputs)

    def run_seeded(self) -> object:
        """Some models draw random numbers, for dropout or masking, or change their inputs."""
        torch.manual_seed(0)
        return self.step(self.model, copy.deepcopy(self.inputs))

    def to(self, device: Device) -> "Workload":
        """Moves the model itself. A step then waits for the device, so that it can be timed."""

        def step(model: torch.nn.Module, inputs: Inputs) -> object:
            result = self.step(model, inputs)
            device.synchronize()
            return result

        inputs = _map(self.inputs, lambda x: x.to(device.torch_device))
        return replace(self, model=self.model.to(device.torch_device), inputs=inputs, step=step)


@dataclass(frozen=True)
class Measurement:
    torch_seconds: float
    our_seconds: float
    accelerate_seconds: float
    error: float
    tolerance: float
    native: dict[str, int]
    fallback: dict[str, int]
    torch_bytes: int
    our_bytes: int
    rounding_error: float
    """What 8-bit activations changed, which `error` leaves out."""
    error_from_float: float
    """Includes what quantizing changed, which `error` leaves out."""
    explanation: Explanation

    @property
    def speedup(self) -> float:
        return self.torch_seconds / self.our_seconds

    @property
    def rounding_tolerance(self) -> float:
        return ROUNDED_TOLERANCE + self.tolerance

    @property
    def agrees(self) -> bool:
        return self.error < self.tolerance and self.rounding_error < self.rounding_tolerance


def run_side_by_side(
    plain: Workload,
    seconds: float,
    device: DeviceName | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
    weights: str | None = None,
    compile: bool = False,
    freeze: bool = False,
) -> Measurement:
    """Accelerates a copy of the model, checks it against the original and times both."""
    device = get_device(device)
    if not (device.is_host or device.is_mapped):  # Torch can run there itself.
        plain = plain.to(device)
    ours = replace(plain, model=plain.copy_of_model())
    start = time.perf_counter()
    rt.accelerate(ours.model, device, weights=weights, compile=compile, freeze=freeze)
    accelerate_seconds = time.perf_counter() - start

    for _ in range(2 if compile or freeze else 0):  # So that it is the graph that is checked.
        ours.run_seeded()
        plain.run_seeded()  # A model may keep a state.
    expected = plain.run_seeded()
    tolerance = max(_tolerance(plain, expected), model_tolerance(device))
    with rt.profile() as profile:
        actual = ours.run_seeded()
    error = error_from_float = plain.error(actual, expected)
    rounding_error = 0.0
    if stored_formats(ours.model):
        dequantized = replace(plain, model=rt.restore(copy.deepcopy(ours.model)))
        with precise_activations():
            precise = ours.run_seeded()
        error = plain.error(precise, dequantized.run_seeded())
        rounding_error = relative_error(actual, precise, exact_integers=False)  # Ties may turn.
        tolerance = max(tolerance, QUANTIZED_TOLERANCE)
        del dequantized

    contenders = [Timer(plain.run), Timer(ours.run)]
    torch_seconds, our_seconds = median_seconds(contenders, seconds, on_progress)
    return Measurement(
        torch_seconds=torch_seconds,
        our_seconds=our_seconds,
        accelerate_seconds=accelerate_seconds,
        error=error,
        tolerance=tolerance,
        native=dict(profile.native),
        fallback=dict(profile.fallback),
        torch_bytes=weight_bytes(plain.model),
        our_bytes=weight_bytes(ours.model),
        rounding_error=rounding_error,
        error_from_float=error_from_float,
        explanation=rt.explain(ours.model),
    )


def make_plain(model: torch.nn.Module) -> None:
    """In torch's own memory: a weight mapped from a file can be misaligned, and flatter us."""
    rt.restore(model)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()


def weight_bytes(model: torch.nn.Module) -> int:
    def size(weight: torch.Tensor) -> int:
        if isinstance(weight, rt.OffloadedWeight):
            return weight.stored.size
        return (weight.packed if isinstance(weight, rt.QuantizedWeight) else weight).nbytes

    return sum(map(size, model.parameters()))


def _tolerance(plain: Workload, expected: object) -> float:
    """In a half type, rounding grows with a model's depth and outliers, so measure torch's own.

    A result at most twice as far from float32 as torch's is within three such distances of torch's.
    """
    dtype = dtype_of(plain.model)
    if dtype not in (torch.bfloat16, torch.float16):
        return FLOAT32_TOLERANCE
    widened = replace(
        plain,
        model=copy.deepcopy(plain.model).float(),
        inputs=_map(plain.inputs, lambda x: x.float() if x.dtype == dtype else x),
    )
    torch_error = plain.error(expected, widened.run_seeded())
    # The cap keeps the check meaningful where torch's half-precision result has overflowed.
    return min(3 * max(torch_error, torch.finfo(dtype).eps), 0.25)

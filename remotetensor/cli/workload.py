"""Runs one model in plain torch and accelerated: do they agree, and which is faster?"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from timeit import Timer

import torch

import remotetensor as rt
from remotetensor.backend import Device, DeviceName, get_device
from remotetensor.cli.timing import median_seconds
from remotetensor.model.explain import Explanation
from remotetensor.testing.agreement import FLOAT32_TOLERANCE, model_tolerance, relative_error
from remotetensor.testing.precision import precise_activations

Inputs = dict[str, torch.Tensor]

# From torch on the same, dequantized weights. 16-bit activations account for about 1e-4.
QUANTIZED_TOLERANCE = 1e-2
# 8-bit activations add about 1% in each matmul, and a deep model gathers several times that.
ROUNDED_TOLERANCE = 0.2


def infer(model: torch.nn.Module, inputs: Inputs) -> object:
    with torch.inference_mode():
        return model(**inputs)


@dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    inputs: Inputs
    step: Callable[[torch.nn.Module, Inputs], object] = infer
    error: Callable[[object, object], float] = relative_error

    def run(self) -> object:
        return self.step(self.model, self.inputs)

    def run_seeded(self) -> object:
        """Some models draw random numbers, for dropout or masking."""
        torch.manual_seed(0)
        return self.run()

    def to(self, device: Device) -> "Workload":
        """Moves the model itself. A step then waits for the device, so that it can be timed."""

        def step(model: torch.nn.Module, inputs: Inputs) -> object:
            result = self.step(model, inputs)
            device.synchronize()
            return result

        inputs = {name: x.to(device.torch_device) for name, x in self.inputs.items()}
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
    expected = plain.run_seeded()
    tolerance = max(_tolerance(plain, expected), model_tolerance(device))

    ours = replace(plain, model=copy.deepcopy(plain.model))
    start = time.perf_counter()
    rt.accelerate(ours.model, device, weights=weights, compile=compile, freeze=freeze)
    accelerate_seconds = time.perf_counter() - start

    for _ in range(2 if compile or freeze else 0):  # So that it is the graph that is checked.
        ours.run_seeded()
    with rt.profile() as profile:
        actual = ours.run_seeded()
    error = error_from_float = plain.error(actual, expected)
    rounding_error = 0.0
    if weights:
        with precise_activations():
            precise = ours.run_seeded()
        dequantized = replace(plain, model=rt.restore(copy.deepcopy(ours.model)))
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


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(
        (p.packed if isinstance(p, rt.QuantizedWeight) else p).nbytes for p in model.parameters()
    )


def _tolerance(plain: Workload, expected: object) -> float:
    """In a half type, rounding grows with a model's depth and outliers, so measure torch's own.

    A result at most twice as far from float32 as torch's is within three such distances of torch's.
    """
    dtype = next(p.dtype for p in plain.model.parameters() if p.is_floating_point())
    if dtype not in (torch.bfloat16, torch.float16):
        return FLOAT32_TOLERANCE
    widened = replace(
        plain,
        model=copy.deepcopy(plain.model).float(),
        inputs={name: x.float() if x.dtype == dtype else x for name, x in plain.inputs.items()},
    )
    torch_error = plain.error(expected, widened.run_seeded())
    # The cap keeps the check meaningful where torch's half-precision result has overflowed.
    return min(3 * max(torch_error, torch.finfo(dtype).eps), 0.25)

"""Runs a model in torch and on a device, and finds where the numbers part."""

import copy
import dataclasses
import math
from typing import Any, NamedTuple

import torch

from remotetensor import backend
from remotetensor._torch import tree_map_only
from remotetensor.backend import interrupts
from remotetensor.core.tensor import RemoteTensor
from remotetensor.model.accelerate import accelerate, restore
from remotetensor.model.placement import home_of
from remotetensor.model.quantizing import Widths
from remotetensor.model.tensors import require_module
from remotetensor.testing.agreement import (
    HALF_TOLERANCE,
    float32_tolerance,
    plain_tensors,
    tensor_error,
)
from remotetensor.testing.device_mode.mode import unchecked_placement
from remotetensor.testing.recording import Place, Recorder
from remotetensor.weights.identity import standing_in

# Relative errors that sound models stay within, in every operation.
_BFLOAT16_TOLERANCE = 1e-1
_QUANTIZED_TOLERANCES = {"int8": 1e-1, "int4": 5e-1}


class Step(NamedTuple):
    """One operation's result, beside torch's."""

    module: str
    """As in `named_modules`: "" is the model itself."""
    op: str
    error: float
    """The norm of the difference over the norm of torch's. Infinite for an overflow or a NaN."""

    def __str__(self) -> str:
        size = (
            f"error {self.error:.1e}"
            if math.isfinite(self.error)
            else "not finite where torch's is, or of another shape"
        )
        return f"{self.op} in {self.module or 'the model itself'}: {size}"


@dataclasses.dataclass(frozen=True)
class Comparison:
    steps: tuple[Step, ...] = dataclasses.field(repr=False)
    """In the order that they ran. The last is the model's output."""
    tolerance: float

    @property
    def first_divergence(self) -> Step | None:
        return next((step for step in self.steps if step.error > self.tolerance), None)

    @property
    def ok(self) -> bool:
        return self.first_divergence is None

    @property
    def worst(self) -> Step:
        return max(self.steps, key=lambda step: step.error)

    @property
    def output_error(self) -> float:
        return self.steps[-1].error

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"every result is within {self.tolerance:.0e}; the furthest is {self.worst}"
        return f"the first result past {self.tolerance:.0e} is {self.first_divergence}"


def compare(
    model: torch.nn.Module,
    *args: Any,
    device: backend.DeviceName | None = None,
    weights: Widths | None = None,
    tolerance: float | None = None,
    **kwargs: Any,
) -> Comparison:
    """Calls copies of the model, plain and accelerated, on copies of the arguments.

    `device` and `weights` are `accelerate`'s. The default tolerance suits their precision.
    """
    require_module(model)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"the tolerance must be zero or more, not {tolerance!r}")
    name = home_of(model) if device is None else backend.resolve_device(device)

    expected: dict[Place, list[torch.Tensor]] = {}
    steps = []

    def remember(place: Place, values: list[torch.Tensor]) -> None:
        expected[place] = [value.clone() for value in values]

    def check(place: Place, values: list[torch.Tensor]) -> None:
        if reference := expected.pop(place, None):
            steps.append(Step(place.module, place.op, _error(values, reference)))

    expected_output = _run(_plain_copy(model), args, kwargs, remember)
    twin = accelerate(_plain_copy(model), name, weights=weights)
    output = _run(twin, args, kwargs, check)
    steps.append(Step("", "output", _error(output, expected_output)))
    return Comparison(
        tuple(steps), _tolerance(model, name, weights) if tolerance is None else tolerance
    )


def _plain_copy(model: torch.nn.Module) -> torch.nn.Module:
    """The weights go straight to the host: the device may have no room for a second set."""
    copies: dict[int, Any] = {}
    for weight in model.parameters():
        if isinstance(weight, RemoteTensor):
            values = weight.to_torch().detach().clone()
            copies[id(weight)] = standing_in(values, weight)
    with interrupts.held():
        return restore(copy.deepcopy(model, copies))


def _run(model: torch.nn.Module, args: Any, kwargs: Any, on_result: Any) -> list[torch.Tensor]:
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), (args, kwargs))
    with interrupts.held():
        args, kwargs = copy.deepcopy(inputs)
    # Both runs draw the same random numbers, and the caller's are not used up.
    with (
        interrupts.Shielded(torch.random.fork_rng(devices=[])),
        interrupts.Shielded(torch.no_grad()),
        unchecked_placement(),
        interrupts.in_mode(Recorder(on_result)),
    ):
        output = model(*args, **kwargs)
    return list(plain_tensors(output))


def _error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    if len(actual) != len(expected):
        return math.inf
    errors = [0.0]
    for ours, torchs in zip((value.cpu() for value in actual), expected, strict=True):
        if ours.is_floating_point() or ours.is_complex() or ours.shape != torchs.shape:
            errors.append(tensor_error(ours, torchs))
        else:
            # A near-tie may fall either way, so indices and masks count by the share that differs.
            errors.append(int((ours != torchs).sum()) / max(ours.numel(), 1))
    return max(errors)


def _tolerance(model: torch.nn.Module, device: str, weights: Widths | None) -> float:
    dtypes = {parameter.dtype for parameter in model.parameters()}
    return max(
        float32_tolerance(device),
        HALF_TOLERANCE * (torch.float16 in dtypes),
        _BFLOAT16_TOLERANCE * (torch.bfloat16 in dtypes),
        *(limit * (width in str(weights)) for width, limit in _QUANTIZED_TOLERANCES.items()),
    )

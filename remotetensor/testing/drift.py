"""Runs a model in torch and on a device, and finds where the numbers part."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from remotetensor import backend
from remotetensor._torch.tensors import tree_map_only
from remotetensor.core.tensor import RemoteTensor
from remotetensor.model.accelerate import accelerate, restore
from remotetensor.model.destination import home_of
from remotetensor.model.parameters import require_module
from remotetensor.model.quantizing import QuantizationConfig
from remotetensor.testing.agreement import model_tolerance, plain_tensors, relative_error
from remotetensor.testing.recording import Place, Recorder
from remotetensor.testing.simulation.rules import unchecked_placement
from remotetensor.weights.identity import standing_in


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
    weights: QuantizationConfig | None = None,
    tolerance: float | None = None,
    **kwargs: Any,
) -> Comparison:
    """Calls copies of the model, plain and accelerated, on copies of the arguments.

    `device` and `weights` are `accelerate`'s. The default tolerance suits their precision.
    That is 1e-4 in float32, 2e-2 with float16, 0.1 with bfloat16 or int8, and 0.5 with int4. An
    error is the norm of the difference over that of torch's result, so it includes what earlier
    operations passed on. Every intermediate result is held, so use a small batch. To see what
    quantizing costs, give the float model and `weights`.
    """
    require_module(model)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"the tolerance must be zero or more, not {tolerance!r}")
    device = home_of(model) if device is None else backend.get_device(device)

    expected: dict[Place, list[torch.Tensor]] = {}
    steps = []

    def remember(place: Place, values: list[torch.Tensor]) -> None:
        expected[place] = [value.clone() for value in values]

    def check(place: Place, values: list[torch.Tensor]) -> None:
        if reference := expected.pop(place, None):
            steps.append(Step(place.module, place.op, _error(values, reference)))

    expected_output = _run(_plain_copy(model), args, kwargs, remember)
    output = _run(accelerate(_plain_copy(model), device, weights=weights), args, kwargs, check)
    steps.append(Step("", "output", _error(output, expected_output)))
    if tolerance is None:
        formats = weights.values() if isinstance(weights, Mapping) else [weights]
        tolerance = model_tolerance(device, [*formats, *(x.dtype for x in model.parameters())])
    return Comparison(tuple(steps), tolerance)


def _plain_copy(model: torch.nn.Module) -> torch.nn.Module:
    """The weights go straight to the host: the device may have no room for a second set."""
    copies: dict[int, Any] = {}
    for weight in model.parameters():
        if isinstance(weight, RemoteTensor):
            values = weight.to_torch().detach().clone()
            copies[id(weight)] = standing_in(values, weight)
    return restore(copy.deepcopy(model, copies))


def _run(model: torch.nn.Module, args: Any, kwargs: Any, on_result: Any) -> list[torch.Tensor]:
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), (args, kwargs))
    args, kwargs = copy.deepcopy(inputs)
    # Both runs draw the same random numbers, and the caller's are not used up.
    with torch.random.fork_rng([]), torch.no_grad(), unchecked_placement(), Recorder(on_result):
        output = model(*args, **kwargs)
    return list(plain_tensors(output))


def _error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    # A near-tie may fall either way, so indices and masks need not be exact.
    return relative_error(actual, expected, exact_integers=False) if actual or expected else 0.0

"""What `profile` finds on any device: does the model fit, what falls back, and what drifts."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

import remotetensor as rt
from remotetensor.backend import Device
from remotetensor.backend.sizes import format_size
from remotetensor.cli.usage import UsageError
from remotetensor.cli.workload import Workload, arguments, infer

_SHOWN = 4


def measure(
    plain: Workload,
    device: Device,
    weights: str | None,
    warm_up: int = 0,
    calls: int = 1,
    **graphs: Any,
) -> tuple[rt.Profile, int, int]:
    """The profile of some calls, the bytes of the weights, and the most bytes in use."""
    before = rt.memory_stats(device).allocated
    model = rt.accelerate(plain.copy_of_model(), device, weights=weights, **graphs)
    for _ in range(warm_up):
        infer(model, plain.inputs)
    resident = rt.memory_stats(device).allocated - before  # With a frozen graph's copies.
    rt.reset_peak_memory(device)
    with rt.profile() as profile:
        for _ in range(calls):
            infer(model, plain.inputs)
    return profile, resident, rt.memory_stats(device).peak - before


def fit(weights: int, peak: int, capacity: int) -> str:
    return (
        f"{'Yes' if peak <= capacity else 'No'}: it needs {format_size(peak)} of "
        f"{format_size(capacity)}. Weights take {format_size(weights)}, and activations "
        f"{format_size(peak - weights)}."
    )


def fallbacks(profile: rt.Profile) -> str:
    fallen = sum(profile.fallback.values())
    lines = [f"{fallen} of {fallen + sum(profile.native.values())} calls."]
    if work := profile.multiply_adds + profile.host_multiply_adds:
        lines[0] += f" {profile.multiply_adds / work:.1%} of multiply-adds are native."
    lines += [
        f"  {name} x{count}: {Counter(profile.reasons[name]).most_common(1)[0][0]}"
        for name, count in Counter(profile.fallback).most_common(_SHOWN)
    ]
    if len(profile.fallback) > _SHOWN:
        lines.append(f"  and {len(profile.fallback) - _SHOWN} other operations")
    return "\n".join(lines)


class _Unpacking(torch.nn.Module):
    """For inputs whose names `compare` would take for its own, such as `weights`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.model(*args, **kwargs)


def drift(plain: Workload, device: Device, weights: str | None) -> str:
    model, (args, kwargs) = plain.model, arguments(plain.inputs)
    if kwargs.keys() & inspect.signature(rt.testing.compare).parameters.keys():
        model, args, kwargs = _Unpacking(model), [args, kwargs], {}
    found = rt.testing.compare(model, *args, device=device, weights=weights, **kwargs)
    start = "The" if plain.quantized is None else "With dequantized weights, the"
    return f"{start} output's error is {found.output_error:.1e}; {found}."


def write_trace(export: Callable[[str], object], path: str) -> None:
    try:
        export(path)
    except OSError as error:
        raise UsageError(f"cannot write {path!r}: {error.strerror}") from error

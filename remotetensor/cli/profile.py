"""Run a model on a simulated NPU: does it fit, what falls back, what drifts, how long it takes."""

import argparse
import copy
from collections import Counter
from collections.abc import Iterable, Mapping

import torch

import remotetensor as rt
from remotetensor.backend import Device
from remotetensor.backend.npu.settings import PRECISIONS
from remotetensor.backend.sizes import format_size, parse_size
from remotetensor.cli import workload_options
from remotetensor.cli.display import format_seconds, make_console, print_facts
from remotetensor.cli.usage import UsageError
from remotetensor.cli.workload import Workload
from remotetensor.profiler.usage import Cost

# The model runs in a device this large, so that one that does not fit is measured all the same.
_ROOM_FOR_ANY_MODEL = "1024TiB"
_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_options.add_arguments(parser, default_device="npu")
    parser.add_argument(
        "--preset",
        choices=list(rt.npu.PRESETS),
        default="meteor-lake",
        help="the NPU to simulate (default: meteor-lake)",
    )
    parser.add_argument("--memory", default="4GiB", help="the NPU's capacity (default: 4GiB)")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="float16",
        help="the type that the NPU multiplies in (default: float16)",
    )
    parser.add_argument("--trace", metavar="FILE", help="write a Chrome trace, for Perfetto")


def run(options: argparse.Namespace) -> int:
    device = workload_options.chosen_device(options)
    try:
        capacity = parse_size(options.memory, "--memory")
    except ValueError as error:
        raise UsageError(str(error)) from error
    plain = workload_options.load_workload(options)

    with (
        rt.npu.configure(options.preset, memory=_ROOM_FOR_ANY_MODEL, precision=options.precision),
        make_console(stderr=True).status("Running the model"),
    ):
        profile, weights, peak = _measure(plain, device, options.weights)
        drift = rt.testing.compare(
            plain.model, device=device, weights=options.weights, tolerance=None, **plain.inputs
        )

    facts = workload_options.describe(options, plain) | {
        "Device": device.name,
        "Does it fit?": _fit(weights, peak, device.memory_stats().capacity),
        "What falls back?": _fallbacks(profile),
        "Where does it drift?": f"The output's error is {drift.output_error:.1e}; {drift}.",
        "How long?": "Only the NPU is simulated. `bench` measures this device.",
    }
    if device.is_simulated:
        facts["Device"] += f": a simulated {options.preset}, {options.precision} matmuls"
        facts |= {"Does it fit?": _fit(weights, peak, capacity), "How long?": _time(profile)}
    print_facts(facts)
    if options.trace:
        try:
            profile.export_chrome_trace(options.trace)
        except OSError as error:
            raise UsageError(f"cannot write {options.trace!r}: {error.strerror}") from error
    return 0


def _measure(plain: Workload, device: Device, weights: str | None) -> tuple[rt.Profile, int, int]:
    """The profile of one call, the bytes of the weights, and the most bytes in use."""
    before = rt.memory_stats(device).allocated
    model = rt.accelerate(copy.deepcopy(plain.model), device, weights=weights)
    resident = rt.memory_stats(device).allocated - before
    rt.reset_peak_memory(device)
    with rt.profile() as profile, torch.inference_mode():
        model(**plain.inputs)
    return profile, resident, rt.memory_stats(device).peak - before


def _fit(weights: int, peak: int, capacity: int) -> str:
    return (
        f"{'Yes' if peak <= capacity else 'No'}: it needs {format_size(peak)} of "
        f"{format_size(capacity)}. Weights take {format_size(weights)}, and activations "
        f"{format_size(peak - weights)}."
    )


def _fallbacks(profile: rt.Profile) -> str:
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


def _time(profile: rt.Profile) -> str:
    def costliest(costs: Mapping[str, Cost], names: Iterable[str], count: int) -> str:
        ranked = sorted(names, key=lambda name: -costs[name].simulated_seconds)[:count]
        shares = (costs[name].simulated_seconds / profile.simulated_seconds for name in ranked)
        return ", ".join(f"{name} {share:.0%}" for name, share in zip(ranked, shares, strict=True))

    names = list(profile.modules)[1:]
    leaves = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
    return "\n".join(
        [
            f"{format_seconds(profile.simulated_seconds)}, simulated (not validated on hardware).",
            f"  {format_size(profile.bytes_to_device)} to the device, "
            f"{format_size(profile.bytes_to_host)} to the host",
            f"  Operations: {costliest(profile.operations, profile.operations, _SHOWN)}",
            f"  Modules: {costliest(profile.modules, leaves, 2)}",
        ]
    )

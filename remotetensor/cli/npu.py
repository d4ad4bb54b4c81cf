"""`profile` on the simulated NPU: its options, and the whole of its report."""

import argparse
from collections.abc import Iterable, Mapping

import remotetensor as rt
from remotetensor.backend import Device
from remotetensor.backend.npu.settings import PRECISIONS
from remotetensor.backend.sizes import format_size, parse_size
from remotetensor.cli import findings, workload_options
from remotetensor.cli.display import format_seconds, make_console, print_facts
from remotetensor.cli.usage import UsageError
from remotetensor.profiler.usage import Cost

# The model runs in a device this large, so that one that does not fit is measured all the same.
_ROOM_FOR_ANY_MODEL = "1024TiB"
_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(options: argparse.Namespace, device: Device) -> int:
    """Loads the model, prints the report, and writes the trace that `options.trace` names."""
    try:
        capacity = parse_size(options.memory, "--memory")
    except ValueError as error:
        raise UsageError(str(error)) from error
    plain = workload_options.load_workload(options)

    with (
        rt.npu.configure(options.preset, memory=_ROOM_FOR_ANY_MODEL, precision=options.precision),
        make_console(stderr=True).status("Running the model"),
    ):
        profile, weights, peak = findings.measure(plain, device, options.weights)
        drift = findings.drift(plain, device, options.weights)

    facts = workload_options.describe(options, plain) | {
        "Device": f"{device.name}: a simulated {options.preset}, {options.precision} matmuls",
        "Does it fit?": findings.fit(weights, peak, capacity),
        "What falls back?": findings.fallbacks(profile),
        "Where does it drift?": drift,
        "How long?": _time(profile),
    }
    print_facts(facts)
    if options.trace:
        findings.write_trace(profile.export_chrome_trace, options.trace)
    return 0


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

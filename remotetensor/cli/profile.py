"""Show where a model's time goes and what falls back, or how it would fare on a simulated NPU."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from remotetensor.backend import Device, host
from remotetensor.cli import findings, npu, workload_options
from remotetensor.cli.display import format_seconds, make_console, print_facts
from remotetensor.cli.usage import UsageError, positive_int

_CALLS = 10

# A graph is captured in the second call, and its first replay is checked against an eager call.
_WARM_UP = 3

_AddArguments = Callable[[argparse.ArgumentParser], None]


def _add_measuring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compile", action="store_true", help="capture the model as a graph")
    parser.add_argument(
        "--freeze", action="store_true", help="as --compile, and let the graph repack the weights"
    )
    parser.add_argument(
        "--calls", type=positive_int, default=_CALLS, help=f"how many to time (default: {_CALLS})"
    )


def _defaults_of(add: _AddArguments) -> dict[str, Any]:
    add(parser := argparse.ArgumentParser())
    return vars(parser.parse_args([]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_options.add_arguments(
        parser, default_device="npu, or cpu with --compile, --freeze or --calls"
    )
    parser.add_argument(
        "--threads", type=positive_int, help="for torch and for us (default: torch's choice)"
    )
    parser.add_argument("--trace", metavar="FILE", help="write a Chrome trace, for Perfetto")
    for add in (_add_measuring_arguments, npu.add_arguments):
        add(parser)
        parser.set_defaults(device=None, **dict.fromkeys(_defaults_of(add)))  # See `_fill_in`.


def _fill_in(options: argparse.Namespace, add: _AddArguments) -> list[str]:
    """Gives a group of options their defaults, and names those of them that the user gave."""
    given = []
    for name, default in _defaults_of(add).items():
        if getattr(options, name) is None:
            setattr(options, name, default)
        else:
            given.append(f"--{name.replace('_', '-')}")
    return given


def run(options: argparse.Namespace) -> int:
    for_measuring = _fill_in(options, _add_measuring_arguments)
    for_simulating = _fill_in(options, npu.add_arguments)
    if options.device is None:
        options.device = host().name if for_measuring and not for_simulating else "npu"
    device = workload_options.chosen_device(options)
    if misplaced := for_measuring if device.is_simulated else for_simulating:
        kind = "real devices" if device.is_simulated else "the simulated NPU"
        raise UsageError(f"{misplaced[0]} is for {kind}, and the device is {device.name!r}.")
    if options.threads:
        torch.set_num_threads(options.threads)
    return npu.run(options, device) if device.is_simulated else _measure(options, device)


def _measure(options: argparse.Namespace, device: Device) -> int:
    plain = workload_options.load_workload(options)
    graphs = {"compile": options.compile, "freeze": options.freeze}
    with make_console(stderr=True).status("Running the model"):
        profile, weights, peak = findings.measure(
            plain, device, options.weights, _WARM_UP, options.calls, **graphs
        )
        drift = findings.drift(plain, device, options.weights)

    each = format_seconds((profile.seconds + profile.other_seconds) / options.calls)
    facts = workload_options.describe(options, plain) | {
        "Device": f"{device.name}, threads: {torch.get_num_threads()}",
        "Does it fit?": findings.fit(weights, peak, device.memory_stats().capacity),
        "Where does it drift?": drift,
        "How long?": f"{each} a call, measured. The tables sum {options.calls} of them.",
    }
    print_facts(facts)
    print(f"\n{profile}")
    if options.trace:
        findings.write_trace(profile.export_chrome_trace, options.trace)
    return 0

"""Run a model on a simulated NPU: does it fit, what falls back, what drifts, how long it takes."""

import argparse

from remotetensor.cli import findings, npu, workload_options
from remotetensor.cli.display import make_console, print_facts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_options.add_arguments(parser, default_device="npu")
    npu.add_arguments(parser)
    parser.add_argument("--trace", metavar="FILE", help="write a Chrome trace, for Perfetto")


def run(options: argparse.Namespace) -> int:
    device = workload_options.chosen_device(options)
    if device.is_simulated:
        return npu.run(options, device)
    plain = workload_options.load_workload(options)
    with make_console(stderr=True).status("Running the model"):
        profile, weights, peak = findings.measure(plain, device, options.weights)
        drift = findings.drift(plain, device, options.weights)

    facts = workload_options.describe(options, plain) | {
        "Device": device.name,
        "Does it fit?": findings.fit(weights, peak, device.memory_stats().capacity),
        "What falls back?": findings.fallbacks(profile),
        "Where does it drift?": drift,
        "How long?": "Only the NPU is simulated. `bench` measures this device.",
    }
    print_facts(facts)
    if options.trace:
        findings.write_trace(profile.export_chrome_trace, options.trace)
    return 0

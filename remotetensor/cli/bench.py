"""Time a model in plain torch and accelerated, and check that the results agree."""

import argparse
import sys
from collections import Counter

import torch

from remotetensor import backend
from remotetensor.cli import workload_options
from remotetensor.cli.display import format_seconds, make_progress, print_facts
from remotetensor.cli.usage import positive_float, positive_int
from remotetensor.cli.workload import dtype_of, run_side_by_side
from remotetensor.testing.checks.case import dtype_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_options.add_arguments(parser, default_device="cpu")
    parser.add_argument(
        "--compile", action="store_true", help="capture the model as a graph, and print that"
    )
    parser.add_argument(
        "--freeze", action="store_true", help="as --compile, and let the graph repack the weights"
    )
    parser.add_argument(
        "--threads", type=positive_int, help="for torch and for us (default: torch's choice)"
    )
    parser.add_argument(
        "--seconds", type=positive_float, default=5.0, help="how long to time for (default: 5)"
    )


def run(options: argparse.Namespace) -> int:
    device = workload_options.chosen_device(options)
    if options.threads:
        torch.set_num_threads(options.threads)

    workload = workload_options.load_workload(options)
    with make_progress() as progress:
        task = progress.add_task("Checking results", total=1)

        def show_progress(fraction: float) -> None:
            progress.update(task, description="Timing", completed=fraction, refresh=True)

        measured = run_side_by_side(
            workload,
            options.seconds,
            device,
            show_progress,
            options.weights,
            options.compile,
            options.freeze,
        )
    if options.compile or options.freeze:
        print(*measured.explanation.latest.values(), measured.explanation, sep="\n")

    verdict = "agrees with torch" if measured.agrees else "DIFFERS from torch"
    is_quantized = options.weights or workload.quantized is not None
    verdict += " on the dequantized weights" if is_quantized else ""
    dtype = dtype_name(dtype_of(workload.model))
    facts = workload_options.describe(options, workload) | {
        "Setting": f"{dtype} on {device}, {backend.native.instruction_set()}, "
        f"threads: {torch.get_num_threads()}",
        "Relative error": f"{measured.error:.1e}, {verdict} (limit {measured.tolerance:.1e})",
    }
    if is_quantized:
        before, after = measured.torch_bytes / 1e6, measured.our_bytes / 1e6
        sizes = f"{after:.1f} MB as {options.weights or 'stored'}, from {before:.1f} MB"
        facts["Activation rounding"] = (
            f"{measured.rounding_error:.1e} more, from 8-bit activations "
            f"(limit {measured.rounding_tolerance:.1e})"
        )
        if workload.quantized is None:
            facts["Quantization error"] = f"{measured.error_from_float:.1e}, from the float model"
        facts["Size"] = f"{sizes} ({before / after:.2f}x smaller)" if after else sizes
    note = " (the simulator's own speed: see `profile`)" if device.is_simulated else ""
    facts |= {
        "Native calls": _describe_calls(measured.native),
        "Fallback calls": _describe_calls(measured.fallback),
        "torch": format_seconds(measured.torch_seconds),
        "remotetensor": format_seconds(measured.our_seconds),
        "Speed-up": f"{measured.speedup:.2f}x{note}",
    }
    print_facts(facts)
    if not measured.agrees:
        print("error: the accelerated model's results differ from torch's.", file=sys.stderr)
    return 0 if measured.agrees else 1


def _describe_calls(counts: dict[str, int], shown: int = 5) -> str:
    if not counts:
        return "0"
    commonest = [f"{name} {count}" for name, count in Counter(counts).most_common(shown)]
    rest = ", ..." if len(counts) > shown else ""
    return f"{sum(counts.values())} ({', '.join(commonest)}{rest})"

"""Time a model in plain torch and accelerated, and check that the results agree."""

import argparse
import sys
from collections import Counter

import torch

from remotetensor import backend
from remotetensor.cli import workload_options
from remotetensor.cli.comparison import Comparison, Workload, compare
from remotetensor.cli.display import format_seconds, make_progress, print_facts
from remotetensor.cli.usage import positive_float, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_options.add_arguments(parser, default_device="cpu")
    parser.add_argument(
        "--compile", action="store_true", help="fuse the model into a graph, and print the graph"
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
    compiles = options.compile or options.freeze
    compile_options = {"freeze": options.freeze, "print": True} if compiles else None
    with make_progress() as progress:
        task = progress.add_task("Checking results", total=1)

        def show_progress(fraction: float) -> None:
            progress.update(task, description="Timing", completed=fraction, refresh=True)

        comparison = compare(
            workload, options.seconds, device, show_progress, options.weights, compile_options
        )

    _print_report(options, device, workload, comparison)
    if not comparison.agrees:
        print("error: the accelerated model's results differ from torch's.", file=sys.stderr)
    return 0 if comparison.agrees else 1


def _print_report(
    options: argparse.Namespace, device: str, workload: Workload, comparison: Comparison
) -> None:
    verdict = "agrees with torch" if comparison.agrees else "DIFFERS from torch"
    if options.weights:
        verdict += " on the dequantized weights"
    print_facts(
        {
            **workload_options.describe(options, workload),
            "Setting": f"{options.dtype} on {device}, {backend.instruction_set()}, "
            f"threads: {torch.get_num_threads()}",
            "Relative error": f"{comparison.error:.1e}, {verdict} "
            f"(limit {comparison.tolerance:.1e})",
            **(_describe_weights(options.weights, comparison) if options.weights else {}),
            "Native calls": _describe_calls(comparison.native),
            "Fallback calls": _describe_calls(comparison.fallback),
            "torch": format_seconds(comparison.torch_seconds),
            "remotetensor": format_seconds(comparison.our_seconds),
            "Speed-up": f"{comparison.speedup:.2f}x"
            + (" (the simulator's own speed: see `profile`)" if device.startswith("npu") else ""),
        }
    )


def _describe_weights(format: str, comparison: Comparison) -> dict[str, str]:
    before, after = comparison.torch_bytes, comparison.our_bytes
    return {
        "Quantization error": f"{comparison.error_from_float:.1e}, relative to the float model",
        "Size": f"{after / 1e6:.1f} MB as {format}, from {before / 1e6:.1f} MB "
        f"({before / after:.2f}x smaller)",
    }


def _describe_calls(counts: dict[str, int], shown: int = 5) -> str:
    if not counts:
        return "0"
    commonest = [f"{name} {count}" for name, count in Counter(counts).most_common(shown)]
    rest = ", ..." if len(counts) > shown else ""
    return f"{sum(counts.values())} ({', '.join(commonest)}{rest})"

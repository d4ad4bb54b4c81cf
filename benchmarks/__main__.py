"""Time remotetensor beside plain torch. Exits with 1 if a result differs; slow rows are flagged."""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks import (
    ceilings,
    families,
    kernels,
    models,
    npu,
    offload,
    operations,
    overhead,
    peers,
    quantization,
    training,
)
from benchmarks.report import print_header, print_section
from benchmarks.suite import Row, Section
from remotetensor.cli.display import make_progress
from remotetensor.cli.info import describe_machine
from remotetensor.cli.usage import Parser, UsageError, exit_status, positive_float, positive_int

SUITES = {
    "models": models,
    "families": families,
    "training": training,
    "quantization": quantization,
    "npu": npu,
    "offload": offload,
    "kernels": kernels,
    "operations": operations,
    "overhead": overhead,
    "peers": peers,
}
# The peers need packages of their own.
DEFAULT_SUITES = [name for name in SUITES if name != "peers"]


def parse_options() -> argparse.Namespace:
    parser = Parser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: all but peers)",
    )
    parser.add_argument(
        "-k", dest="keyword", default="", help="only rows with this text in their name or title"
    )
    parser.add_argument(
        "--seconds", type=positive_float, help="how long to time each row (default: by suite)"
    )
    parser.add_argument("--threads", type=positive_int, help="for both sides (default: torch's)")
    parser.add_argument(
        "--dtype",
        choices=operations.DTYPE_NAMES,
        default="float32",
        help="the operands' type in `operations` (default: float32)",
    )
    parser.add_argument(
        "--exports",
        type=Path,
        default=Path("build/exports"),
        help="where `peers` keeps the models that it exports (default: build/exports)",
    )
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for the docs")
    options = parser.parse_args()
    # argparse's `choices` rejects an empty list before Python 3.12.
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    return options


def measure(section: Section, seconds: float | None) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    with make_progress() as progress:
        task = progress.add_task(section.title, total=len(section.benchmarks))
        for benchmark in section.benchmarks:
            progress.update(task, description=benchmark.name, completed=len(rows), refresh=True)
            torch.manual_seed(0)
            rows[benchmark.name] = benchmark.measure(seconds or section.seconds)
    return rows


def main() -> int:
    options = parse_options()
    if options.threads:
        torch.set_num_threads(options.threads)
    sections = [
        selected
        for name in options.suites or DEFAULT_SUITES
        for section in SUITES[name].sections(options)
        if (selected := section.matching(options.keyword)).benchmarks
    ]
    if not sections:
        raise UsageError(f"no benchmark has {options.keyword!r} in its name. Try a shorter -k.")

    print_header(describe_machine() | ceilings.describe(), options.markdown)
    all_agree = True
    for section in sections:
        rows = measure(section, options.seconds)
        print_section(section, rows, options.markdown)
        all_agree &= all(row.agrees for row in rows.values())
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(exit_status(main))

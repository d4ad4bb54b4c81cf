"""The options and the loop that the two benchmark commands share."""

import argparse
import traceback
from collections.abc import Callable, Iterable

import torch

from benchmarks.report import print_header, print_section
from benchmarks.suite import Benchmark, Row, Section, median_row
from remotetensor.cli.display import make_progress
from remotetensor.cli.info import describe_machine
from remotetensor.cli.usage import UsageError, first_line, positive_float, positive_int


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-k", dest="keyword", default="", help="only rows with this text in their name or title"
    )
    parser.add_argument(
        "--seconds", type=positive_float, help="how long to time each row (default: by suite)"
    )
    parser.add_argument(
        "--runs", type=positive_int, default=1, help="measure each table that often: give medians"
    )
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for the docs")


def run_sections(
    sections: Iterable[Section],
    describe_ceilings: Callable[[], dict[str, str]],
    options: argparse.Namespace,
) -> int:
    """Measures and prints the rows that the options select, and returns the exit status."""
    matches = (section.matching(options.keyword) for section in sections)
    selected = [section for section in matches if section.benchmarks]
    if not selected:
        raise UsageError(f"no benchmark has {options.keyword!r} in its name. Try a shorter -k.")
    print_header(describe_machine() | describe_ceilings(), options.markdown)
    all_agree = True
    for section in selected:
        runs = [_measure(section, options.seconds) for _ in range(options.runs)]
        rows = {name: median_row([run[name] for run in runs]) for name in runs[0]}
        print_section(section, rows, options.markdown)
        all_agree &= all(row.agrees for row in rows.values())
    return 0 if all_agree else 1


def _measure(section: Section, seconds: float | None) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    with make_progress() as progress:
        task = progress.add_task(section.title, total=len(section.benchmarks))
        for benchmark in section.benchmarks:
            progress.update(task, description=benchmark.name, completed=len(rows), refresh=True)
            torch.manual_seed(0)
            rows[benchmark.name] = _row(benchmark, seconds or section.seconds)
    return rows


def _row(benchmark: Benchmark, seconds: float) -> Row:
    try:
        return benchmark.measure(seconds)
    except UsageError:
        raise
    except Exception as error:  # The run fails, but keeps its other rows.
        traceback.print_exc()
        return Row({}, f"FAILED: {first_line(error)}", agrees=False)

"""Run every native kernel against torch on this machine."""

import argparse
import difflib
from collections.abc import Iterator, Sequence

import torch

from remotetensor import backend, npu
from remotetensor.cli.display import make_console, make_progress, print_facts
from remotetensor.cli.usage import UsageError, first_line
from remotetensor.cli.workload_options import chosen_device
from remotetensor.testing.checks.case import Case, dtype_name
from remotetensor.testing.checks.devices import cases_for

_MOST_FAILURES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operations", nargs="*", metavar="OPERATION", help="such as conv2d (default: all)"
    )
    parser.add_argument("--device", help="one of the devices that `info` lists (default: cpu)")
    parser.add_argument(
        "--list", action="store_true", help="print the operations and their dtypes, and run nothing"
    )


def run(options: argparse.Namespace) -> int:
    device = chosen_device(options)
    cases = _chosen_cases(options.operations, device)
    if options.list:
        print_facts(_dtypes_by_operation(cases))
        return 0
    with npu.configure(precision="float32"):  # Rounding to half is no fault of a kernel's.
        failures = list(_failures(cases, device))

    console = make_console()
    for failure in failures[:_MOST_FAILURES_SHOWN]:
        console.print(f"FAILED {failure}", soft_wrap=True)
    if (hidden := len(failures) - _MOST_FAILURES_SHOWN) > 0:
        console.print(f"... and {hidden} more. Name an operation to see only its failures.")
    total = sum(len(case.dtypes) for case in cases)
    verdict = f"{len(failures)} of {total} checks failed" if failures else ""
    print_facts(
        {
            "Device": device.name,
            "Instruction set": backend.native.instruction_set(),
            "Threads": str(torch.get_num_threads()),
            "Operations": str(len({case.operation for case in cases})),
            "Result": verdict or f"all {total} checks agree with torch {torch.__version__}",
        }
    )
    return 1 if failures else 0


def _chosen_cases(names: Sequence[str], device: backend.Device) -> list[Case]:
    cases = cases_for(device)
    known = {case.operation for case in cases}
    for name in names:
        if name not in known:
            similar = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {similar[0]!r}?" if similar else "name none to check them all"
            raise UsageError(f"there is no native operation {name!r} on {device}: {advice}")
    return [case for case in cases if not names or case.operation in names]


def _dtypes_by_operation(cases: Sequence[Case]) -> dict[str, str]:
    names: dict[str, set[str]] = {}
    for case in cases:
        names.setdefault(case.operation, set()).update(map(dtype_name, case.dtypes))
    return {operation: ", ".join(sorted(names[operation])) for operation in sorted(names)}


def _failures(cases: Sequence[Case], device: backend.Device) -> Iterator[str]:
    with make_progress() as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            name, is_new = case.operation, done == 0 or case.operation != cases[done - 1].operation
            progress.update(task, description=f"{name:28}", completed=done, refresh=is_new)
            for dtype in case.dtypes:
                try:
                    yield from filter(None, [case.failure(dtype, device)])
                except Exception as error:  # One broken kernel must not hide the others.
                    yield f"{name} ({case.variant}) in {dtype_name(dtype)}: {first_line(error)}"

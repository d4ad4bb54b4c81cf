"""Time the CUDA device beside torch eager, on random weights. Exits with 1 if a result differs."""

import sys

from benchmarks.gpu import memory_bound, models, quantized, streaming
from benchmarks.gpu.target import Target
from benchmarks.running import add_run_options, run_sections
from remotetensor.cli.usage import Parser, exit_status
from remotetensor.cli.workload_options import chosen_device

SUITES = {
    "memory-bound": memory_bound.sections,
    "quantized": quantized.sections,
    "streaming": streaming.sections,
    "bert": models.bert_sections,
    "generate": models.generation_sections,
}


def main(arguments: list[str] | None = None) -> int:
    parser = Parser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)"
    )
    add_run_options(parser)
    parser.add_argument("--device", default="cuda", help="a GPU, or cpu (default: cuda)")
    parser.add_argument(
        "--tiny", action="store_true", help="shrink everything, to test the benchmarks themselves"
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    device = chosen_device(options)
    if device.is_mapped:
        parser.error(f"torch cannot run on {device}, so there is nothing to compare with")
    target = Target(device.torch_device, options.tiny)
    sections = [section for name in options.suites or SUITES for section in SUITES[name](target)]
    with target.current():
        return run_sections(sections, target.describe, options)


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""Time remotetensor beside plain torch. Exits with 1 if a result differs; slow rows are flagged."""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks import (
    capture,
    ceilings,
    csv_files,
    families,
    gguf_files,
    hub,
    image_training,
    kernels,
    models,
    npu,
    offload,
    operations,
    overhead,
    peers,
    published,
    quality,
    quantization,
    random_models,
    scaling,
    sharded,
    simulation,
    training,
    vision,
)
from benchmarks.peers import generation
from benchmarks.running import add_run_options, run_sections
from remotetensor.cli.usage import Parser, exit_status, positive_int

SUITES = {
    "models": models,
    "capture": capture,
    "families": families,
    "random-models": random_models,
    "scaling": scaling,
    "vision": vision,
    "training": training,
    "sharded": sharded,
    "image-training": image_training,
    "quantization": quantization,
    "npu": npu,
    "npu-published": published,
    "simulation": simulation,
    "offload": offload,
    "hub": hub,
    "kernels": kernels,
    "operations": operations,
    "overhead": overhead,
    "csv": csv_files,
    "peers": peers,
    "generation": generation,
    "quality": quality,
    "gguf": gguf_files,
}
# The peers need packages of their own.
WITH_PEERS = ("peers", "generation", "quality", "gguf")
DEFAULT_SUITES = [name for name in SUITES if name not in WITH_PEERS]


def parse_options() -> argparse.Namespace:
    parser = Parser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: all but {', '.join(WITH_PEERS)})",
    )
    add_run_options(parser)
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
        help="where the peers' converted models are kept (default: build/exports)",
    )
    options = parser.parse_args()
    # argparse's `choices` rejects an empty list before Python 3.12.
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    return options


def main() -> int:
    options = parse_options()
    if options.threads:
        torch.set_num_threads(options.threads)
    suites = [SUITES[name] for name in options.suites or DEFAULT_SUITES]
    sections = [section for suite in suites for section in suite.sections(options)]
    return run_sections(sections, ceilings.describe, options)


if __name__ == "__main__":
    sys.exit(exit_status(main))

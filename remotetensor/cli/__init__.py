"""The command line. A subcommand is a module with `add_arguments(parser)` and `run(options)`."""

from collections.abc import Sequence

import remotetensor as rt
from remotetensor.cli import bench, check, info, profile, quantize
from remotetensor.cli.usage import Parser, exit_status

SUBCOMMANDS = {
    "info": info,
    "bench": bench,
    "profile": profile,
    "quantize": quantize,
    "check": check,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="remotetensor",
        description="Run PyTorch models on faster kernels.",
        epilog="Start with `remotetensor bench`. For a command's options, put --help after it.",
    )
    parser.add_argument("--version", action="version", version=rt.__version__)
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, module in SUBCOMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        )

    def run() -> int:
        options = parser.parse_args(arguments)
        return int(SUBCOMMANDS[options.command].run(options))

    return exit_status(run)

"""Counts the instructions in the innermost loops of CUDA kernels. It needs cuobjdump, but no GPU.

    python tools/count_instructions.py remotetensor/backend/_native*.so multiply_panels

A loop is known by its address and its mix of instructions. Both sides of a branch are counted.
"""

import argparse
import re
import subprocess
from collections import Counter
from collections.abc import Iterator

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)([^;]*);")


def innermost_loops(listing: str) -> Iterator[tuple[int, Counter[str]]]:
    """The address at which each begins, and its opcodes."""
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in _INSTRUCTION.findall(listing)]
    jumps = [(int(rest.split()[-1], 16), at) for at, opcode, rest in code if opcode == "BRA"]
    loops = [(first, last) for first, last in jumps if first < last]
    for first, last in loops:
        if not any(first <= inner and end < last for inner, end in loops):
            yield first, Counter(opcode for at, opcode, _ in code if first <= at <= last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a cubin, an object file or a library")
    parser.add_argument("kernel", help="a regular expression for part of its mangled name")
    parser.add_argument("--arch", default="sm_90")
    options = parser.parse_args()
    command = ["cuobjdump", "-sass", "-arch", options.arch, options.file]
    for function in subprocess.check_output(command, text=True).split("Function : ")[1:]:
        name, listing = function.split("\n", 1)
        if re.search(options.kernel, name):
            print(name)
            for address, opcodes in innermost_loops(listing):
                mix = ", ".join(f"{count} {opcode}" for opcode, count in opcodes.most_common())
                print(f"  {address:#06x} {opcodes.total():5}: {mix}")


if __name__ == "__main__":
    main()

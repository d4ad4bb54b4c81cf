"""The file systems that this process sees."""

import os
import re
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")


class Mount(NamedTuple):
    device: int
    root: Path
    """The folder of its file system that appears at `point`."""
    point: Path
    kind: str
    source: str
    options: list[str]


def read_system_file(path: Path) -> str:
    """Empty if it cannot be read: kernels and sandboxes differ in what they show."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def mounts() -> list[Mount]:
    return [_parse(line) for line in read_system_file(PROC / "self/mountinfo").split("\n") if line]


def _parse(line: str) -> Mount:
    where, what = line.split(" - ", 1)
    _, _, device, root, point, *_ = map(_unescape, where.split(" "))
    kind, source, options = map(_unescape, what.split(" ", 2))
    number = os.makedev(*map(int, device.split(":")))
    return Mount(number, Path(root), Path(point), kind, source, options.split(","))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)

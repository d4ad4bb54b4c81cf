"""Picks, from a stack, the lines of source that are worth showing to a user."""

import functools
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

Line = tuple[str, int]
"""A file, and a line's number in it."""

_FRAMEWORKS = (Path(torch.__file__).parent, Path(__file__).parents[1])
_GENERATED = ("<frozen ", "<eval_with_key>")


@functools.lru_cache(1024)
def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


@functools.lru_cache(1024)
def _is_frameworks(file: str) -> bool:
    """Python's, torch's or ours. Packages may be installed inside Python's own folder."""
    path = Path(file)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(file)
    return is_pythons or file.startswith(_GENERATED) or any(map(path.is_relative_to, _FRAMEWORKS))


def telling_lines(stack: Iterable[Line]) -> tuple[Line, ...]:
    """From the innermost: the line that made a call and, if that is a library's, the user's."""
    in_library: tuple[Line, ...] = ()
    for line in stack:
        if _is_frameworks(line[0]):
            continue
        if not _is_installed(line[0]):
            return (*in_library, line)
        in_library = in_library or (line,)
    return in_library


def format_lines(lines: Iterable[Line]) -> str:
    return ", from ".join(f"{file}:{number}" for file, number in lines)

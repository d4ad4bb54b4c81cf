"""Measures resident memory."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")


def resident_bytes(key: str) -> int:
    """VmRSS is what the process has now, and VmHWM the most that it has had."""
    found = re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def in_new_process(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Its peak memory is then the function's alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()

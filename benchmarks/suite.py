"""What a suite is made of. A suite is a module whose `sections(options)` lists its tables."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from remotetensor.cli.display import format_seconds


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    shortfall: str = ""  # A missed target or an unexpected fallback.
    agrees: bool = True


_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def median_row(runs: Sequence[Row]) -> Row:
    """Each cell is the median by its first figure. One run that fails or differs spoils the row."""
    if spoilt := [run for run in runs if not run.agrees]:
        return spoilt[0]
    middle = len(runs) // 2
    cells = {
        column: sorted((run.cells[column] for run in runs), key=_first_figure)[middle]
        for column in runs[0].cells
    }
    return Row(cells, sorted((run.shortfall for run in runs), key=len)[middle])


def _first_figure(cell: str) -> float:
    found = re.search(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?) ?(\w*)", cell.replace(",", ""))
    return float(found[1]) * _UNITS.get(found[2], 1) if found else 0


class Benchmark(Protocol):
    @property
    def name(self) -> str: ...

    def measure(self, seconds: float) -> Row: ...


@dataclass(frozen=True)
class Section:
    title: str
    benchmarks: Sequence[Benchmark]
    seconds: float  # For each row, unless --seconds is given.
    caption: str = ""

    def matching(self, keyword: str) -> "Section":
        keyword = keyword.lower()
        if keyword in self.title.lower():
            return self
        return replace(self, benchmarks=[b for b in self.benchmarks if keyword in b.name.lower()])


def timing_cells(torch_seconds: float, our_seconds: float) -> dict[str, str]:
    return {
        "torch": format_seconds(torch_seconds),
        "Ours": format_seconds(our_seconds),
        "Speed-up": f"{torch_seconds / our_seconds:.2f}x",
    }


def calls_cell(native: Mapping[str, int], fallback: Mapping[str, int]) -> dict[str, str]:
    return {"Native / fallback": f"{sum(native.values())} / {sum(fallback.values())}"}


def below_floor(speedup: float, floor: float | None) -> str:
    return f"under {floor}x" if floor is not None and speedup < floor else ""


def joined(*shortfalls: str) -> str:
    return ", ".join(filter(None, shortfalls))

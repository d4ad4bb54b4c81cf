"""What a suite is made of. A suite is a module whose `sections(options)` lists its tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from remotetensor.cli.display import format_seconds


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    shortfall: str = ""  # A missed target or an unexpected fallback.
    agrees: bool = True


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

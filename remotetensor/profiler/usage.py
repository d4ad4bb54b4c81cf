"""What a profile keeps: measured times, and a simulated device's clock and counters."""

import dataclasses
from typing import NamedTuple

from remotetensor.backend.device import Usage

NATIVE = "native"


class Site(NamedTuple):
    """One row of a profile's table."""

    operation: str
    ran_in: str
    """`native`, or `torch: ` and the reason for a fallback, or what else did the work."""
    line: str
    """For a fallback, the file and the line that called it."""


class Span(NamedTuple):
    """One call on the measured timeline, in nanoseconds."""

    site: Site
    modules: tuple[str, ...]
    start: int
    end: int


class Event(NamedTuple):
    """One on the simulated timeline."""

    name: str
    modules: tuple[str, ...]
    """Those that it ran inside, outermost first."""
    usage: Usage


@dataclasses.dataclass
class Cost:
    """The sum over some operations. The first two are measured, and the rest simulated."""

    calls: int = 0
    seconds: float = 0.0
    simulated_seconds: float = 0.0
    launches: int = 0
    multiply_adds: int = 0
    """On the device."""
    host_multiply_adds: int = 0
    """In the calls that fell back."""
    dma_bytes: int = 0
    """Between the device's memory and its tiles."""
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    peak_memory: int = 0
    """The most bytes that the devices held while one of the operations ran."""

    def add(self, usage: Usage) -> None:
        self.simulated_seconds += usage.seconds
        self.launches += usage.launches
        self.multiply_adds += usage.multiply_adds
        self.host_multiply_adds += usage.host_multiply_adds
        self.dma_bytes += usage.dma_bytes
        self.bytes_to_device += usage.bytes_to_device
        self.bytes_to_host += usage.bytes_to_host
        self.peak_memory = max(self.peak_memory, usage.peak_memory)


@dataclasses.dataclass
class ModuleCost(Cost):
    own_seconds: float = 0.0
    """The part of `seconds` that was in none of its submodules."""

"""What a profile keeps of a simulated device's clock and counters."""

import dataclasses
from typing import NamedTuple

from remotetensor.backend.device import Usage


class Event(NamedTuple):
    name: str
    modules: tuple[str, ...]
    """Those that it ran inside, outermost first."""
    usage: Usage


@dataclasses.dataclass
class Cost:
    """The sum over some operations on a simulated device."""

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

"""What the simulated NPU's clock and counters report."""

import dataclasses
from typing import NamedTuple


class Usage(NamedTuple):
    """One operation's share. All times are simulated; compute and DMA overlap."""

    seconds: float
    launch_seconds: float
    compute_seconds: float
    dma_seconds: float
    to_device_seconds: float
    to_host_seconds: float
    host_seconds: float
    launches: int
    multiply_adds: int
    host_multiply_adds: int
    dma_bytes: int
    bytes_to_device: int
    bytes_to_host: int
    peak_memory: int


class Event(NamedTuple):
    name: str
    modules: tuple[str, ...]
    """Those that it ran inside, outermost first."""
    usage: Usage


@dataclasses.dataclass
class Cost:
    """The sum over some operations on an NPU."""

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
    """The most bytes that the NPUs held while one of the operations ran."""

    def add(self, usage: Usage) -> None:
        self.simulated_seconds += usage.seconds
        self.launches += usage.launches
        self.multiply_adds += usage.multiply_adds
        self.host_multiply_adds += usage.host_multiply_adds
        self.dma_bytes += usage.dma_bytes
        self.bytes_to_device += usage.bytes_to_device
        self.bytes_to_host += usage.bytes_to_host
        self.peak_memory = max(self.peak_memory, usage.peak_memory)

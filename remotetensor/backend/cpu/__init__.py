"""The host: its processor, and its memory."""

import os

from remotetensor.backend import _native as native
from remotetensor.backend.cpu import host_memory
from remotetensor.backend.device import Device, GraphPass
from remotetensor.backend.registry import register

if _isa := os.environ.get("REMOTETENSOR_ISA"):
    try:
        native.select_instruction_set(_isa)
    except ValueError as error:
        raise ImportError(f"REMOTETENSOR_ISA: {error}") from None


@register
class Cpu(Device):
    kind = "cpu"
    is_host = True
    graph_passes = ~GraphPass(0)

    def __init__(self, index: int) -> None:
        self.index, self.name = index, self.kind

    def free_memory(self) -> int:
        stats = self.memory_stats()
        return host_memory.available_memory() + stats.reserved - stats.allocated

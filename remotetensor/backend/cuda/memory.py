"""A GPU's memory, all of which is torch's: so graphs, `record_stream` and sharing work on it."""

import threading
import weakref
from typing import Any

import torch

from remotetensor._torch.modes import disable_torch_function, modes_off
from remotetensor.backend.device import Device, MemoryStats


class InTorchMemory(Device):
    """What `torch.cuda` answers, for a real GPU or a simulated one."""

    is_discrete = True

    def allocate(self, size: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size, device=self.name)

    def memory_stats(self) -> MemoryStats:
        stats = torch.cuda.memory_stats(self.index)
        # Only torch's default allocator knows the sizes before their rounding.
        held = "requested" if stats.get("requested_bytes.all.peak") else "allocated"
        names = f"{held}_bytes.all.current", "reserved_bytes.all.current", f"{held}_bytes.all.peak"
        allocated, reserved, peak = (stats.get(name, 0) for name in names)
        if held == "requested" and (
            stats["active_bytes.all.current"] > stats["allocated_bytes.all.current"]
        ):
            allocated = self._requested_by_live_blocks()
        return MemoryStats(allocated, reserved, peak, torch.cuda.mem_get_info(self.index)[1])

    def _requested_by_live_blocks(self) -> int:
        """Torch's count includes a freed block that waits for a stream, until it next allocates."""
        snapshot: Any = torch.cuda.memory_snapshot
        segments = (x for x in snapshot(include_traces=False) if x["device"] == self.index)
        blocks = (block for segment in segments for block in segment["blocks"])
        return sum(x["requested_size"] for x in blocks if x["state"] == "active_allocated")

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


def record_stream(memory: torch.UntypedStorage, stream: torch.cuda.Stream) -> None:
    """Once it is freed, torch reuses it only after the work that the stream then has."""
    with disable_torch_function(), modes_off():
        torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory).record_stream(stream)


class Buffers:
    """Those that we have allocated. Each is recorded on every stream that RemoteTensors have used.

    So their users need no `record_stream`, and freeing one waits for nothing.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._streams: list[torch.cuda.Stream] = []

    def add(self, memory: torch.UntypedStorage) -> None:
        with self._lock:
            self._live.add(memory)
            for stream in self._streams:
                record_stream(memory, stream)

    def add_stream(self, stream: torch.cuda.Stream) -> None:
        with self._lock:
            self._streams.append(stream)
            for memory in list(self._live):
                record_stream(memory, stream)

    def size(self) -> int:
        with self._lock:
            return sum(memory.nbytes() for memory in self._live)

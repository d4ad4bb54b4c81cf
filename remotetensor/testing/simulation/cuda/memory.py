"""A simulated GPU's accounts. The bytes themselves are the host's."""

import dataclasses
import threading
from typing import Any

import torch

from remotetensor.backend.sizes import format_size

# As in torch's caching allocator.
_BLOCK, _SEGMENT = 512, 2 << 20


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclasses.dataclass
class _Counter:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.peak = max(self.peak, self.current)
        self.allocated += max(amount, 0)
        self.freed += max(-amount, 0)


class Memory:
    def __init__(self, index: int, capacity: int) -> None:
        self.index, self.capacity, self.fraction = index, capacity, 1.0
        self._lock = threading.RLock()  # The collector may free a block in the middle of a change.
        self._failures = 0
        self._counters = [_Counter() for _ in range(4)]
        self.allocated, self.reserved, self._requested, self._blocks = self._counters

    @property
    def free(self) -> int:
        return int(self.capacity * self.fraction) - self.allocated.current

    def require(self, size: int) -> None:
        if size and _rounded(size, _BLOCK) > self.free:
            self._failures += 1
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {format_size(size)}. GPU {self.index} has "
                f"a total capacity of {format_size(self.capacity)} of which "
                f"{format_size(max(self.free, 0))} is free. It is simulated: `memory` in "
                "simulate_cuda sets the capacity."
            )

    def change(self, size: int) -> None:
        """Takes a block, or with a negative size gives one back."""
        sign = (size > 0) - (size < 0)
        with self._lock:
            self.require(max(size, 0))
            self._requested.add(size)
            self._blocks.add(sign)
            self.allocated.add(sign * _rounded(abs(size), _BLOCK))
            self.reserved.add(max(self._needed() - self.reserved.current, 0))

    def _needed(self) -> int:
        return min(_rounded(self.allocated.current, _SEGMENT), self.capacity)

    def empty_cache(self) -> None:
        with self._lock:
            self.reserved.add(self._needed() - self.reserved.current)

    def reset_peak(self) -> None:
        for counter in self._counters:
            counter.peak = counter.current

    def reset_totals(self) -> None:
        self._failures = 0
        for counter in self._counters:
            counter.allocated = counter.freed = 0

    def stats(self) -> dict[str, Any]:
        """All that `memory_summary` reads. There is one pool, and nothing fragments."""
        none = dataclasses.asdict(_Counter())
        counters = {
            **dict.fromkeys(["allocated_bytes", "active_bytes"], self.allocated),
            **dict.fromkeys(["allocation", "active", "segment"], self._blocks),
            **dict.fromkeys(["inactive_split", "inactive_split_bytes"], _Counter()),
            "reserved_bytes": self.reserved,
            "requested_bytes": self._requested,
        }
        pools = {
            name: dict.fromkeys(["all", "large_pool"], dataclasses.asdict(x)) | {"small_pool": none}
            for name, x in counters.items()
        }
        others = {"num_ooms": self._failures, "num_alloc_retries": 0, "max_split_size": -1}
        return pools | others | {"oversize_allocations": none, "oversize_segments": none}


class Block:
    """The mark on a storage that puts it on a GPU. Its bytes are freed along with that."""

    size = 0

    def __init__(self, memory: Memory, size: int) -> None:
        self.memory = memory
        memory.change(size)
        self.size = size

    def __del__(self) -> None:
        self.memory.change(-self.size)

"""What every device answers. The rest of the package asks these, and never a device's name."""

import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from remotetensor.backend import _native as native
from remotetensor.backend.graph_pool import GraphPool


class MemoryStats(NamedTuple):
    """A device's memory, in bytes."""

    allocated: int
    """Held by live tensors."""
    reserved: int
    """Taken from the device: what is allocated, and freed buffers kept for reuse."""
    peak: int
    """The most that was allocated since `reset_peak_memory`."""
    capacity: int


class Usage(NamedTuple):
    """A simulated device's clock and counters. Compute and DMA overlap."""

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


class Support(NamedTuple):
    """True if a device can do something, and otherwise false, with the reason."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


class GraphPass(enum.Flag):
    """The passes that only some devices have kernels for."""

    APPEND_IN_PLACE = enum.auto()
    MERGE_QUANTIZED_MATMULS = enum.auto()
    PACK_WEIGHTS = enum.auto()
    SKIP_UNUSED_SLOTS = enum.auto()


Arrival = Callable[[], torch.UntypedStorage]
"""Waits for a transfer, and gives the memory that it filled."""

_current = threading.local()


class Device:
    """A subclass is a kind of device, and each device of that kind is its only instance there.

    The defaults use the native device of the same name.
    """

    kind: ClassVar[str]
    is_host: ClassVar[bool] = False
    is_mapped: ClassVar[bool] = False
    """Whether torch takes its memory for the host's, so that it is we who keep tensors on it."""
    is_discrete: ClassVar[bool] = False
    """Whether torch knows it too, and has kernels and an allocator for it."""
    is_simulated: ClassVar[bool] = False
    graph_passes: ClassVar[GraphPass] = GraphPass(0)
    longest_fused_row: ClassVar[int | None] = None
    """Along longer rows, its kernels for single operations are faster than a row program."""

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"{self.kind}:{index}"

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> "Device":
        return self

    @property
    def torch_device(self) -> torch.device:
        """The device that torch reports for its tensors."""
        return torch.device("cpu" if self.is_mapped else self.name)

    # Which devices there are

    @classmethod
    def available(cls) -> Support:
        return Support()

    @classmethod
    def describe(cls) -> str | None:
        """What `remotetensor info` says of the kind, beyond its devices' names."""
        return (reason := cls.available().reason) and f"absent: {reason}"

    @classmethod
    def count(cls) -> int:
        return 1

    @classmethod
    def current_index(cls) -> int:
        """Of the one that the bare kind names. As on CUDA, each thread starts on the first."""
        return getattr(_current, cls.kind, 0)

    def make_current(self) -> None:
        setattr(_current, self.kind, self.index)

    def initialize(self) -> None:
        """Called whenever a user names it."""

    # What it runs

    def supports(self, op: str) -> Support:
        """Whether it has a kernel for an operation. That may still decline some arguments."""
        return Support(native.supports(self.name, op))

    def supports_call(
        self, op: str, operands: Sequence[tuple[Sequence[int], torch.dtype]]
    ) -> Support:
        """Likewise, for tensors of these shapes and dtypes."""
        return Support(native.supports_call(self.name, op, operands))

    def matmul_dtype(self) -> torch.dtype:
        """What it rounds the operands of a float32 matmul to."""
        return torch.float32

    def step_with_number(
        self, step: str, index: int, number: float, dtype: torch.dtype
    ) -> tuple[str, float]:
        """The elementwise step and the number that give torch's result on this device.

        That is for `step` on tensors of `dtype`, with a Python number as its operand at `index`.
        A parameter such as `alpha` is no operand, and is used as it is.
        """
        return native.step_with_number(self.is_discrete, step, index, number, dtype)

    def supports_graphs(self) -> Support:
        """Whether the native executor runs its graphs. Otherwise they run call by call."""
        return Support()

    @property
    def graph_pool(self) -> GraphPool | None:
        """If it can capture a graph's launches, and replay them as one."""
        return None

    @classmethod
    def is_capturing(cls) -> bool:
        """Whether what the calling thread launches on a discrete kind is recorded, and not run."""
        return False

    def attend_to_growing_cache(self, *args: Any, **kwargs: Any) -> Tensor:
        """Torch's attention, for a graph whose keys have another length in each call."""
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    def record_fallback(self, size: int, multiply_adds: Callable[[], int]) -> None:
        """Told, if it is mapped, that the host has run a call on `size` bytes of its tensors."""

    @classmethod
    def take_usage(cls) -> Usage | None:
        """What a simulated kind has spent for the calling thread since it was last asked."""
        return None

    # Memory

    def allocate(self, size: int) -> torch.UntypedStorage:
        """An uninitialized buffer of `size` bytes."""
        return native.allocate(self.name, size).untyped_storage()

    def memory_stats(self) -> MemoryStats:
        return MemoryStats(*native.memory_stats(self.name))

    def bytes_in_buffers(self) -> int:
        """What is allocated, less what others keep there, such as a library's workspace."""
        return self.memory_stats().allocated

    def reset_peak_memory(self) -> None:
        native.reset_peak_memory(self.name)

    def free_memory(self) -> int:
        """The bytes that can still be allocated."""
        stats = self.memory_stats()
        return stats.capacity - stats.reserved

    def empty_cache(self) -> None:
        native.empty_cache(self.name)

    # Transfers

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """As `target.copy_(source)`, for a plain target on this device."""
        return target.copy_(source)

    def pin(self, data: Tensor) -> Tensor:
        """Flat bytes of the host's, in the memory that this device reads fastest."""
        return data

    def prefetch(self, size: int, fill: Callable[[torch.UntypedStorage], object]) -> Arrival:
        """Starts `fill`, which copies `size` bytes into a buffer that lasts for one use."""
        fill(memory := self.allocate(size))
        return lambda: memory

    def wait_for_prefetches(self) -> None:
        """Afterwards the sources of those that were started may be written to."""

    def notice_stream(self) -> bool:
        """Told of a stream, the current one, that is new to it. True once it has taken note."""
        return False

    def synchronize(self) -> None:
        native.synchronize(self.name)

    def wait_for_queue(self) -> None:
        """Waits for the calling thread's work, so that a clock on the host can time it."""
        self.synchronize()

"""The simulated NPUs."""

from collections.abc import Callable

import torch

from remotetensor.backend import _native as native
from remotetensor.backend.device import Arrival, Device, Usage
from remotetensor.backend.npu import settings
from remotetensor.backend.registry import register


@register
class Npu(Device):
    kind = "npu"
    is_mapped = True
    is_simulated = True

    @classmethod
    def count(cls) -> int:
        return 2

    @classmethod
    def take_usage(cls) -> Usage | None:
        return Usage(*used) if (used := native.take_npu_usage()) else None

    def matmul_dtype(self) -> torch.dtype:
        return torch.float16 if settings.settings().precision == "float16" else torch.float32

    def record_fallback(self, size: int, multiply_adds: Callable[[], int]) -> None:
        native.record_fallback(size, multiply_adds())

    def prefetch(self, size: int, fill: Callable[[torch.UntypedStorage], object]) -> Arrival:
        def arrive() -> torch.UntypedStorage:
            fill(memory)  # Only the clock runs ahead, so no write in between is missed.
            native.finish_prefetch(size)
            return memory

        memory = self.allocate(size)
        native.start_prefetch(size)
        return arrive

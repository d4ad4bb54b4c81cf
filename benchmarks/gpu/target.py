"""The measured device's clock and limits. A CPU can stand in, to test the benchmarks."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from timeit import Timer

import torch
from torch import Tensor

from remotetensor.cli.timing import median_seconds

Call = Callable[[], object]

_TINY_FACTOR = 32


class _QueueTimer(Timer):
    """Waits once for all of a turn's calls, so launching one overlaps running the last."""

    def __init__(self, call: Call, wait: Call) -> None:
        super().__init__(call)
        self._wait = wait

    def timeit(self, number: int = 1) -> float:
        self._wait()
        start = time.perf_counter()
        super().timeit(number)
        self._wait()
        return time.perf_counter() - start


@dataclass(frozen=True)
class Target:
    device: torch.device
    is_tiny: bool

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.is_gpu else nullcontext()

    def size(self, real: int) -> int:
        return max(1, real // _TINY_FACTOR) if self.is_tiny else real

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    @property
    def cold_bytes(self) -> int:
        """Several times the L2 cache of a GPU: an H100 has 50 MB."""
        return 4096 if self.is_tiny else 256 << 20

    def seconds(self, calls: Sequence[Call], seconds: float) -> list[float]:
        """Each call's time, as one of many in a queue."""
        wait = torch.get_device_module(self.device).synchronize
        return median_seconds([_QueueTimer(call, wait) for call in calls], seconds)

    def without_launches(self, call: Call) -> Call:
        """On a GPU, the replay of a CUDA graph of the call, whose operands must stay alive."""
        if not self.is_gpu:
            return call
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph.replay

    def pinned(self, x: Tensor) -> Tensor:
        return x.pin_memory() if self.is_gpu else x

    @cached_property
    def copy_bandwidth(self) -> float:
        """Bytes read and written per second."""
        return 2 * self._copy_rate(self.randn(2 * self.cold_bytes))

    @cached_property
    def link_bandwidth(self) -> float:
        """Bytes per second from pinned host memory."""
        return self._copy_rate(self.pinned(torch.ones(self.cold_bytes, dtype=torch.uint8)))

    def _copy_rate(self, source: Tensor) -> float:
        copy = partial(torch.empty_like(source, device=self.device).copy_, source, True)
        return source.nbytes / self.seconds([copy], 0.01 if self.is_tiny else 0.2)[0]

    def describe(self) -> dict[str, str]:
        facts = {
            "Measured on": str(self.device),
            "Copy bandwidth": f"{self.copy_bandwidth / 1e9:.0f} GB/s, read plus written",
            "Link bandwidth": f"{self.link_bandwidth / 1e9:.1f} GB/s, from pinned memory",
        }
        return facts | ({"Sizes": "tiny, so the figures mean nothing"} if self.is_tiny else {})

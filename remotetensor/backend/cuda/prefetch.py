"""Copies to a GPU on a stream of their own, beside the kernels that use earlier ones."""

import collections
import weakref
from collections.abc import Callable

import torch

from remotetensor.backend.cuda.memory import record_stream
from remotetensor.backend.device import Arrival


class Prefetcher:
    """Its buffers belong to the stream that computes, where torch reuses them with no wait."""

    def __init__(self, index: int) -> None:
        self._index = index
        # Torch hands out its few streams of each priority in turn. At 0 or -1, a graph's capture
        # might be given this one too.
        self.stream = torch.cuda.Stream(index, priority=-2)
        self._copies: collections.deque[torch.cuda.Event] = collections.deque(maxlen=2)

    def start(
        self, memory: torch.UntypedStorage, fill: Callable[[torch.UntypedStorage], object]
    ) -> Arrival:
        """`memory` has just been allocated, on the current stream."""
        home = torch.cuda.current_stream(self._index)

        def arrive() -> torch.UntypedStorage:
            current = torch.cuda.current_stream(self._index)
            current.wait_event(copied)
            if current != home:
                record_stream(memory, current)
            if_abandoned.detach()
            return memory

        # Recording the copy's stream every time would keep each buffer until the GPU caught up.
        if_abandoned = weakref.finalize(arrive, record_stream, memory, self.stream)
        if_abandoned.atexit = False
        # The memory may last have held a weight that a kernel in the queue has yet to read.
        self.stream.wait_stream(home)
        with torch.cuda.stream(self.stream):
            fill(memory)
            copied = self.stream.record_event()
            if not torch.cuda.is_current_stream_capturing():
                self._keep_pace(copied)
        return arrive

    def _keep_pace(self, copied: torch.cuda.Event) -> None:
        """Copies from a file hold pinned memory until they run, so only two may be waiting."""
        if len(self._copies) == self._copies.maxlen:
            self._copies[0].synchronize()
        self._copies.append(copied)

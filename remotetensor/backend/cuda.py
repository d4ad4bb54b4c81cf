"""NVIDIA GPUs. Importing this does not touch the driver."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from remotetensor._torch.modes import is_watched
from remotetensor.backend import _native as native
from remotetensor.backend.device import Device, Support
from remotetensor.backend.registry import register


@register
class Cuda(Device):
    kind = "cuda"
    is_discrete = True

    @classmethod
    @functools.cache
    def available(cls) -> Support:
        if native.cuda_architectures() and torch.version.cuda is None:
            return Support(
                f"torch {torch.__version__} was built without CUDA: install a CUDA build of torch"
            )
        count, reason = native.cuda_availability()
        if count and not torch.cuda.is_available():
            return Support(
                f"torch, which was built for CUDA {torch.version.cuda}, cannot use this driver"
            )
        return Support(None if count else reason)

    @classmethod
    @functools.cache
    def count(cls) -> int:
        return native.cuda_availability()[0]

    @classmethod
    def describe(cls) -> str:
        names = map(torch.cuda.get_device_name, range(cls.count() if cls.available() else 0))
        built = f"(kernels built for {native.cuda_architectures()})"
        return super().describe() or f"{', '.join(names)} {built}"

    @classmethod
    def current_index(cls) -> int:
        return torch.cuda.current_device()

    def initialize(self) -> None:
        torch.cuda.init()  # Our kernels run on its streams.

    def supports_graphs(self) -> Support:
        return Support("on CUDA, each operation is a kernel of its own")

    def allocate(self, size: int) -> torch.UntypedStorage:
        with torch.cuda.device(self.index):
            # A graph keeps only torch's memory alive between replays.
            if size == 0 or torch.cuda.is_current_stream_capturing():
                return torch.UntypedStorage(size, device=self.name)
        try:
            return super().allocate(size)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # The pool has emptied its own.
        return super().allocate(size)

    def free_memory(self) -> int:
        torch.cuda.empty_cache()  # The driver counts what is cached as in use.
        self.empty_cache()
        return torch.cuda.mem_get_info(self.index)[0]

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """From pageable memory, it does not wait for the GPU."""
        # Pinned memory may be the target of a copy that is still in the GPU's queue.
        is_upload = source.is_cpu and not (source.requires_grad or source.is_pinned())
        if is_upload and not is_watched() and native.upload(target, source):
            return target
        return target.copy_(source)

    def pin(self, data: Tensor) -> Tensor:
        return data.pin_memory()

    def wait_for_queue(self) -> None:
        with torch.cuda.device(self.index):
            # Waiting would spoil a capture. Other streams, such as a prefetch's, keep running.
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream().synchronize()

    @functools.cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.index)

    def prefetch(self, size: int, copy: Callable[[], object]) -> Callable[[], object]:
        # The memory may last have held a weight that a kernel in the queue has yet to read.
        self._copy_stream.wait_stream(torch.cuda.current_stream(self.index))
        with torch.cuda.stream(self._copy_stream):
            copy()
        copied = self._copy_stream.record_event()
        return lambda: torch.cuda.current_stream(self.index).wait_event(copied)

"""NVIDIA GPUs. Importing this does not touch the driver."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from remotetensor._torch.cuda.graphs import flash_attention
from remotetensor._torch.modes import is_watched
from remotetensor.backend import _native as native
from remotetensor.backend.cuda.graphs import CudaGraphs
from remotetensor.backend.cuda.memory import Buffers, InTorchMemory
from remotetensor.backend.cuda.prefetch import Prefetcher
from remotetensor.backend.device import Arrival, GraphPass, Support
from remotetensor.backend.registry import register


@register
class Cuda(InTorchMemory):
    kind = "cuda"
    graph_passes = GraphPass.APPEND_IN_PLACE | GraphPass.MERGE_QUANTIZED_MATMULS
    longest_fused_row = 16384  # What one block of threads holds.

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._buffers, self._graphs = Buffers(), CudaGraphs(index)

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
        return self.available()

    @property
    def graph_pool(self) -> CudaGraphs:
        return self._graphs

    @classmethod
    def is_capturing(cls) -> bool:
        return CudaGraphs.is_capturing()

    def attend_to_growing_cache(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """On recent GPUs torch prefers cuDNN, which makes a plan for each length and stride."""
        given = query, key, value, attn_mask, dropout_p, is_causal
        is_plain = attn_mask is None and not dropout_p and query.size(-1) % 8 == 0
        if is_plain and can_use_flash_attention(SDPAParams(*given, enable_gqa)):
            return flash_attention(query, key, value, is_causal, scale)
        return super().attend_to_growing_cache(*given, scale=scale, enable_gqa=enable_gqa)

    def empty_cache(self) -> None:
        self._graphs.give_back()
        super().empty_cache()

    def allocate(self, size: int) -> torch.UntypedStorage:
        self._buffers.add(memory := self._take(size))
        return memory

    def _take(self, size: int) -> torch.UntypedStorage:
        # The native device keeps the count for `testing.fail_allocation`.
        if (left := native.fail_allocation(self.name, 0)) == 1:
            raise torch.OutOfMemoryError(f"out of memory on {self} (an injected failure)")
        if left:
            native.fail_allocation(self.name, left - 1)
        try:
            return super().allocate(size)
        except torch.OutOfMemoryError:
            if not self._graphs.give_back():  # Torch cannot free what replays hold.
                raise
        return super().allocate(size)

    def notice_stream(self) -> bool:
        if not torch.cuda.is_initialized():  # In a forked child, calls on the host must still work.
            return False
        with torch.cuda.device(self.index):
            if is_watched() or torch.cuda.is_current_stream_capturing():
                return False
            stream = torch.cuda.current_stream()
        # Another library's stream has its address for an id. Its owner may destroy it.
        if not stream.cuda_stream or stream.stream_id != stream.cuda_stream:
            self._buffers.add_stream(stream)
        return True

    def bytes_in_buffers(self) -> int:
        return self._buffers.size()

    def free_memory(self) -> int:
        self.empty_cache()  # The driver counts what is cached as in use.
        stats, share = self.memory_stats(), torch.cuda.get_per_process_memory_fraction(self.index)
        allowed = max(int(share * stats.capacity) - stats.reserved, 0)
        return min(torch.cuda.mem_get_info(self.index)[0], allowed)

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """From pageable memory, it does not wait for the GPU."""
        # Pinned memory may be the target of a copy that is still in the GPU's queue.
        is_upload = source.is_cpu and not (source.requires_grad or source.is_pinned())
        if is_upload and not is_watched() and native.upload(target, source):
            return target
        return target.copy_(source)

    def pin(self, data: Tensor) -> Tensor:
        try:
            pinned = native.pinned(self.index, data.nbytes)
        except torch.OutOfMemoryError:
            return data  # Copies from it are slower, and no less right.
        return pinned.copy_(data)

    def wait_for_queue(self) -> None:
        with torch.cuda.device(self.index):
            # Waiting would spoil a capture. Other streams, such as a prefetch's, keep running.
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream().synchronize()

    @functools.cached_property
    def _prefetcher(self) -> Prefetcher:
        return Prefetcher(self.index)

    def prefetch(self, size: int, fill: Callable[[torch.UntypedStorage], object]) -> Arrival:
        return self._prefetcher.start(self._take(size), fill)

    def wait_for_prefetches(self) -> None:
        self._prefetcher.stream.synchronize()

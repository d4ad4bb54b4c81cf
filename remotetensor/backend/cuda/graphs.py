"""CUDA graphs, as torch captures them."""

import contextlib
import ctypes
import functools
import gc
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from remotetensor._torch.cuda.graphs import abandon_pool, kernel_settings
from remotetensor.backend.graph_pool import GraphPool

_T = TypeVar("_T")

# Of the GPU's memory. A graph that needs more is not bound by its launches.
_SHARE = 16


class CudaGraphs(GraphPool):
    def __init__(self, index: int) -> None:
        """It does not touch the driver."""
        super().__init__()
        self._index = index
        self._last_stream: torch.cuda.Stream | None = None
        self._capturing: tuple[Any, torch.cuda.Stream] | None = None
        """The id of the memory in torch's allocator, and the stream to capture on."""
        self._latest: torch.cuda.CUDAGraph | None = None
        """That id is valid only while some graph has it."""

    @functools.cached_property
    def _finished(self) -> torch.cuda.Event:
        return torch.cuda.Event()

    def limit(self) -> int:
        return int(torch.cuda.get_device_properties(self._index).total_memory // _SHARE)

    @staticmethod
    def is_capturing() -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def settings(self) -> Hashable:
        return kernel_settings()

    def capture(self, run: Callable[[], _T]) -> tuple[Callable[[], object], _T]:
        _require_torchs_cache()
        # cuBLAS keeps a workspace for each stream, and torch frees it when any graph that was
        # captured there dies. So nothing but these captures may run on this one: the workspace then
        # lies in their memory. Torch lends 32 streams of each priority in turn. Programs take 0, -1
        # or the highest.
        memory, stream = self._capturing or (
            torch.cuda.graph_pool_handle(),
            torch.cuda.Stream(self._index, priority=-2),
        )
        self._capturing = None  # After a failure, torch would not take that id again.
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._index)
        reserved = torch.cuda.memory_reserved(self._index)
        stream.wait_stream(caller)
        with torch.cuda.device(self._index), torch.cuda.stream(stream), _without_collections():
            try:
                _begin(graph, memory)
                result = run()
            finally:
                if torch.cuda.is_current_stream_capturing():
                    self._end(graph, memory)
        caller.wait_stream(stream)
        self.size += max(torch.cuda.memory_reserved(self._index) - reserved, 0)
        self._capturing, self._latest = (memory, stream), graph
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph, memory: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Versions of torch differ in how much they then undo, and when. So the graph is never
            # destroyed, and all is undone here.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
            with contextlib.suppress(RuntimeError):
                abandon_pool(self._index, memory)
            # Before 2.13, the random generator refuses all use until some capture has ended well.
            target = torch.empty(1, device=torch.device("cuda", self._index))
            _begin(trivial := torch.cuda.CUDAGraph(), None)
            try:
                target.zero_()
            finally:
                trivial.capture_end()
            raise

    def in_order(self, work: Callable[[], _T]) -> _T:
        stream = torch.cuda.current_stream(self._index)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_event(self._finished)
        try:
            return work()
        finally:
            self._finished.record(stream)
            self._last_stream = stream

    def wait(self) -> None:
        self._finished.synchronize()
        torch.cuda.current_stream(self._index).synchronize()  # It has this turn's work.

    def release(self) -> None:
        self._capturing = self._latest = None
        torch.cuda.empty_cache()


def _require_torchs_cache() -> None:
    """What another allocator gives during a capture need not exist until the graph is launched."""
    is_off = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"
    if is_off or torch.cuda.get_allocator_backend() != "native":
        raise RuntimeError("it needs torch's default caching allocator")


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Garbage may hold someone's CUDA graph, and destroying one would spoil the capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _begin(graph: torch.cuda.CUDAGraph, memory: Any) -> None:
    """Before 2.13 the first graph makes the generator's tensors, and each later one writes them."""
    begin = functools.partial(graph.capture_begin, pool=memory, capture_error_mode="thread_local")
    try:
        with torch.inference_mode(False):
            begin()
    except RuntimeError as error:
        if "inference tensor" not in str(error):
            raise
        with torch.inference_mode():  # Left as it is, the generator would refuse all use.
            begin()

"""CUDA graphs, as torch captures them."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from remotetensor._torch.cuda import abandon_pool, kernel_settings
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
        # cuBLAS keeps a workspace for each stream, and torch frees it when any graph that was
        # captured there dies. So nothing but these captures may run on this one: the workspace then
        # lies in their memory. Few programs use the streams of high priority.
        memory, stream = self._capturing or (
            torch.cuda.graph_pool_handle(),
            torch.cuda.Stream(self._index, priority=-1),
        )
        self._capturing = None  # After a failure, torch would not take that id again.
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._index)
        reserved = torch.cuda.memory_reserved(self._index)
        stream.wait_stream(caller)
        with torch.cuda.device(self._index), torch.cuda.stream(stream):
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
            _begin(trivial := torch.cuda.CUDAGraph(), None)
            try:
                torch.zeros(1, device=torch.device("cuda", self._index))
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


def _begin(graph: torch.cuda.CUDAGraph, memory: Any) -> None:
    # It may make the generator's tensors, which later captures write to in any mode.
    with torch.inference_mode(False):
        graph.capture_begin(pool=memory, capture_error_mode="thread_local")

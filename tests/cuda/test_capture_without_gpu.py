"""What the CUDA device asks of `torch.cuda` to capture and replay, told to a stand-in for it."""

import contextlib
import gc
import itertools
import types

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from remotetensor._torch.cuda.graphs import kernel_settings
from remotetensor.backend import cuda
from remotetensor.backend.cuda import graphs


@pytest.fixture
def gpu(monkeypatch):
    state = types.SimpleNamespace(log=[], capturing=False, is_spoilt=False, ids=itertools.count())

    state.seed = torch.zeros(1)

    class Stream:
        def __init__(self, *_, **__):
            self.wait_stream = lambda _: None
            self.wait_event = lambda _: state.log.append(("wait", self))

    class Graph:
        replay = None

        def capture_begin(self, pool, capture_error_mode):
            assert state.stream is not state.first and capture_error_mode == "thread_local"
            state.seed.fill_(0)
            assert torch.is_inference_mode_enabled() == state.seed.is_inference()
            state.capturing = True
            state.log.append(("begin", pool))

        def capture_end(self):
            is_spoilt, state.capturing, state.is_spoilt = state.is_spoilt, False, False
            if is_spoilt:
                raise RuntimeError("operation failed due to a previous error during capture")
            state.log.append("end")

    @contextlib.contextmanager
    def using(stream):
        before, state.stream = state.stream, stream
        try:
            yield
        finally:
            state.stream = before

    state.first = state.stream = Stream()
    for name, value in {
        "Stream": Stream,
        "CUDAGraph": Graph,
        "Event": lambda: types.SimpleNamespace(record=lambda x: state.log.append(("record", x))),
        "stream": using,
        "device": contextlib.nullcontext,
        "current_stream": lambda _: state.stream,
        "graph_pool_handle": lambda: next(state.ids),
        "get_allocator_backend": lambda: "native",
        "memory_reserved": lambda _: len(state.log),
        "is_current_stream_capturing": lambda: state.capturing,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "empty", lambda size, device: torch.ones(size))
    monkeypatch.delenv("PYTORCH_NO_CUDA_MEMORY_CACHING", raising=False)
    monkeypatch.setattr(graphs, "abandon_pool", lambda _, x: state.log.append(("abandon", x)))
    return state


def test_captures_share_their_memory(gpu):
    pool = graphs.CudaGraphs(0)
    with torch.inference_mode():
        assert [pool.capture(lambda: 7)[1] for _ in range(2)] == [7, 7]
    assert gpu.log == [("begin", 0), "end"] * 2
    assert pool.size == 4 and gpu.stream is gpu.first


@pytest.mark.parametrize(
    "is_spoilt, undoing", [(False, ["end"]), (True, [("abandon", 0), ("begin", None), "end"])]
)
def test_a_failed_capture_is_ended_and_undone(gpu, is_spoilt, undoing):
    def fail():
        gpu.is_spoilt = is_spoilt
        raise RuntimeError("operation not permitted")

    pool = graphs.CudaGraphs(0)
    with pytest.raises(RuntimeError):
        pool.capture(fail)
    assert gpu.stream is gpu.first and not gpu.capturing
    pool.capture(int)
    assert gpu.log == [("begin", 0), *undoing, ("begin", 1), "end"]


def test_a_capture_may_follow_the_users_own_in_inference_mode(gpu):
    with torch.inference_mode():
        gpu.seed = torch.zeros(1)
    assert graphs.CudaGraphs(0).capture(torch.is_inference_mode_enabled)[1] is False
    assert gpu.log == [("begin", 0), "end"]


def test_no_garbage_is_collected_during_a_capture(gpu):
    before = gc.isenabled()
    assert graphs.CudaGraphs(0).capture(gc.isenabled)[1] is False
    assert gc.isenabled() == before


@pytest.mark.parametrize("allocator, uncached", [("cudaMallocAsync", "0"), ("native", "1")])
def test_other_allocators_get_no_capture(gpu, monkeypatch, allocator, uncached):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: allocator)
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", uncached)
    with pytest.raises(RuntimeError, match="default caching allocator"):
        graphs.CudaGraphs(0).capture(int)
    assert gpu.log == []


def test_a_replay_on_another_stream_waits_for_the_last(gpu):
    pool, first, second = graphs.CudaGraphs(0), gpu.first, torch.cuda.Stream()
    for stream in (first, first, second):
        with torch.cuda.stream(stream):
            pool.take_turn(gpu.log.append, "work")
    once = ["work", ("record", first)]
    assert gpu.log == [*once, *once, ("wait", second), "work", ("record", second)]


@contextlib.contextmanager
def _with_tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("changed", [_with_tf32, lambda: sdpa_kernel(SDPBackend.MATH)])
def test_a_replay_depends_on_torchs_settings(changed):
    before = kernel_settings()
    with changed():
        assert len({before, kernel_settings()}) == 2
    assert kernel_settings() == before


@pytest.mark.parametrize("width, is_masked, is_flash", [(8, 0, True), (8, 1, False), (6, 0, False)])
def test_a_growing_cache_gets_flash_attention_if_it_can(monkeypatch, width, is_masked, is_flash):
    monkeypatch.setattr(cuda, "can_use_flash_attention", lambda _: True)
    monkeypatch.setattr(cuda, "flash_attention", lambda *given: given[3:])
    query, key = torch.randn(1, 4, 1, width), torch.randn(1, 2, 5, width)
    given = query, key, key, torch.randn(1, 5) if is_masked else None
    result = cuda.Cuda(0).attend_to_growing_cache(*given, scale=0.5, enable_gqa=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*given, scale=0.5, enable_gqa=True)
    assert result == (False, 0.5) if is_flash else torch.equal(result, expected)

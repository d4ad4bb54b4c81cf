"""Streaming, streams and captures beside torch's allocator. These need a GPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import remotetensor as rt
from remotetensor import backend

pytestmark = pytest.mark.gpu

MIB = 1 << 20


@pytest.mark.parametrize("from_file", [False, True])
@torch.no_grad()
def test_streaming_settles_into_reusing_its_buffers(from_file, tmp_path):
    model = nn.Sequential(*(nn.Linear(3072, 3072) for _ in range(12)))  # 36 MiB each
    x = torch.randn(64, 3072, device="cuda")
    expected = copy.deepcopy(model).cuda()(x)
    rt.accelerate(model, "cuda", max_memory=110 * MIB, offload_dir=tmp_path if from_file else None)
    for _ in range(3):
        model(x)
    rt.reset_peak_memory("cuda")
    before = torch.cuda.memory_stats()
    for _ in range(3):
        result = model(x)
    after = torch.cuda.memory_stats()
    for name in ("num_device_alloc", "num_device_free", "num_sync_all_streams"):
        assert after[name] == before[name], name
    assert after["allocated_bytes.all.peak"] - before["allocated_bytes.all.current"] < 80 * MIB
    assert_close(result.to_torch(), expected)


def test_pinned_memory_is_ours_and_torch_knows_it_for_pinned():
    data = torch.randint(255, (MIB + 1,), dtype=torch.uint8)
    pinned = backend.get_device("cuda").pin(data)
    assert type(pinned) is torch.Tensor and pinned.is_pinned()
    assert torch.equal(pinned.to("cuda", non_blocking=True).cpu(), data)


@pytest.mark.parametrize("read", [torch.sum, lambda x: x.double().sum()], ids=["ours", "torchs"])
def test_a_freed_buffer_waits_for_a_stream_that_reads_it(read):
    x, side = rt.ones(MIB, device="cuda"), torch.cuda.Stream()
    square = torch.ones(8192, 8192, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(4):
            square @ square
        total = read(x)
    held = rt.memory_stats("cuda").allocated - x.nbytes
    del x
    assert rt.memory_stats("cuda").allocated == held
    successors = [rt.zeros(MIB, device="cuda") for _ in range(8)]
    side.synchronize()
    assert total.item() == len(successors[0])


@pytest.mark.parametrize("on_this_thread", [False, True])
def test_memory_that_goes_during_a_capture_does_not_spoil_it(on_this_thread):
    x, graph = rt.ones(512, device="cuda"), torch.cuda.CUDAGraph()
    x + 1
    pinned = backend.get_device("cuda").pin(torch.zeros(MIB, dtype=torch.uint8))
    held = [rt.empty(100 * MIB, device="cuda"), pinned]
    del pinned

    def work():
        held.clear()
        layer = rt.accelerate(nn.Linear(512, 512), "cuda")
        return layer(rt.ones(1, 512).to("cuda")).cpu()

    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, capture_error_mode="thread_local"):
        held.clear() if on_this_thread else pool.submit(work).result()
        result = x + 1
    graph.replay()
    assert result.tolist() == [2] * 512


def test_a_workspace_of_torchs_is_no_leak_but_a_buffer_is():
    with rt.testing.no_leaks("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        rt.ones(64, 64, device="cuda").matmul(rt.ones(64, 64, device="cuda"))
    kept = []
    with pytest.raises(AssertionError, match="256 bytes"), rt.testing.no_leaks("cuda"):
        kept.append(rt.ones(64, device="cuda"))

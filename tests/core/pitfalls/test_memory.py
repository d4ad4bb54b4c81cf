"""Memory stays bounded, and running out of it is survivable."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from common import mlp, randn, run_script

import remotetensor as rt

MIB = 1 << 20


def test_thousands_of_shapes_do_not_grow_the_cache_without_bound():
    rt.empty_cache()
    before = rt.memory_stats().reserved
    for size in range(1, 4000):
        rt.empty(size * 4099, dtype=torch.uint8)  # 30 GiB in all, never touched.
    assert rt.memory_stats().reserved - before < 512 * MIB


def test_calls_leak_neither_buffers_nor_objects():
    model, x = rt.accelerate(mlp()), randn(3, 8)

    def census_after(calls):
        for _ in range(calls):
            model(x).view(-1).max(0).values.backward()
            with torch.no_grad(), pytest.raises(RuntimeError):
                model(x).cummax(-1).values.to(torch.half).T @ x
        sys._clear_type_cache()  # It keeps up to thousands of the names that were looked up.
        gc.collect()
        return rt.memory_stats().allocated, sys.getallocatedblocks(), sys.getrefcount(x)

    before, after = census_after(200), census_after(1000)
    assert (after[0], after[2]) == (before[0], before[2])
    assert after[1] - before[1] < 500


@pytest.mark.parametrize(
    "exhaust", [lambda: rt.empty(1 << 44), lambda: rt.ones(1).expand(1 << 22, 1 << 22) + 1]
)
def test_the_device_works_after_running_out_of_memory(exhaust):
    with pytest.raises(torch.OutOfMemoryError, match=f"{4 << 44} bytes.* in use.* available"):
        exhaust()
    with rt.profile() as profile:
        assert (rt.ones(3) + 1).tolist() == [2, 2, 2]
    assert profile.native == {"add": 1}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_the_process_holds_one_copy_of_the_weights_and_stays_flat():
    printed = run_script("""
        import random, re, torch, remotetensor as rt

        def mebibytes(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(40)))
        before = mebibytes("VmRSS")
        rt.accelerate(model)
        print(mebibytes("VmRSS") - before, mebibytes("VmHWM") - before)

        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        rt.accelerate(layer.eval().requires_grad_(False))
        random.seed(0)
        for calls in (200, 1000):
            for _ in range(calls):
                layer(torch.ones(random.randint(1, 4), random.randint(1, 128), 64))
            stats = rt.memory_stats()
            print(mebibytes("VmRSS"), stats.reserved >> 20, stats.allocated)
    """)
    moved, warm, later = ([int(n) for n in line.split()] for line in printed.splitlines())
    assert max(moved) < 40  # The weights take 160.
    assert later[0] - warm[0] < 16
    assert later[1] - warm[1] < 8
    assert later[2] == warm[2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_new_block_can_get_a_huge_page_and_is_freed_on_its_own():
    def mapping_of(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(x, 16) for x in line.split()[0].split("-"))
            if start <= address < end:
                return start, end

    rt.empty_cache()
    blocks = []
    for number in range(10):  # More than one run of 64 MiB.
        blocks.append(rt.empty(7_000_001, dtype=torch.uint8))
        last = blocks[-1].data_ptr() + 7_000_000
        assert mapping_of(last)[1] > last | (2 * MIB - 1)
        blocks[-1].fill_(number)
    del blocks[::2]
    rt.empty_cache()
    assert [(x.min().item(), x.max().item()) for x in blocks] == [(n, n) for n in range(1, 10, 2)]

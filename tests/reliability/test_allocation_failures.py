"""Each allocation of a call fails in turn. The call says so, leaks nothing, and then works."""

import gc
import itertools
import random
import sys

import pytest
import torch
from common import run_script

import remotetensor as rt
from reliability import workloads
from reliability.failures import SOURCES, fail_nth
from remotetensor.testing.checks import CASES


def allocated():
    return sum(rt.memory_stats(device).allocated for device in workloads.DEVICES)


def seeded(work, seed, *args):
    return lambda: work(random.Random(seed), *args)


def fail_each_allocation(work, sources=SOURCES, most=12):
    """Returns how many failures there were. Past `most` in a row, it takes ever longer steps."""
    work()
    before, failures = allocated(), 0
    for source in sources:
        for nth in itertools.chain(range(1, most), (most << i for i in itertools.count())):
            fail_nth(source, nth)
            try:
                work()
                was_raised = False
            except torch.OutOfMemoryError as error:
                was_raised = "injected" in str(error)
            finally:
                was_injected = fail_nth(source, 0) == 0
            assert was_raised == was_injected, f"allocation {nth} of {source}"
            if not was_injected:
                break
            failures += 1
    if allocated() > before:
        gc.collect()
    assert allocated() <= before
    return failures


@pytest.fixture(autouse=True)
def three_threads(keeps_thread_count):
    torch.set_num_threads(3)


@pytest.mark.parametrize("name", workloads.IN_PLACE)
@pytest.mark.parametrize("device", ["cpu", "npu:1"])
def test_nothing_is_written_twice(name, device):
    for seed in range(3):
        assert fail_each_allocation(seeded(workloads.in_place, seed, name, device))


@pytest.fixture(scope="module")
def models():
    with rt.npu.configure(precision="float32"):
        return workloads.Models()


def test_each_graph(models):
    for graph in models.graphs:
        assert fail_each_allocation(seeded(models.graph, 0, graph))


@pytest.mark.parametrize("seeds", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_each_kind_of_work(models, seeds):
    for work, seed in itertools.product(models.all_work(), range(seeds)):
        assert fail_each_allocation(seeded(work, seed), most=4 * seeds)


@pytest.mark.slow
def test_the_scratch_of_every_kernel():
    def failures(case):
        def work():
            assert case.failure(case.dtypes[0]) is None

        return fail_each_allocation(work, ["scratch"], most=3)

    assert sum(map(failures, CASES)) > 100


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_system_itself_runs_out():
    run_script(
        """
        import resource, pytest, torch, remotetensor as rt

        def leave_room(size):
            pages = int(open("/proc/self/statm").read().split()[0])
            limit = pages * resource.getpagesize() + size
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

        torch.set_num_threads(1)
        x = rt.zeros(2**22)  # Its softmax takes 16 MiB, and 32 MiB of scratch.
        leave_room(24 << 20)
        with pytest.raises(torch.OutOfMemoryError, match="scratch"):
            x.softmax(0)
        with pytest.raises(torch.OutOfMemoryError):
            rt.empty(2**24)

        leave_room(1 << 30)
        rt.empty(2**24)  # It stays in the cache, which has to make way for the scratch.
        leave_room(8 << 20)
        assert x.softmax(0)[5] == 2**-22
        """
    )

"""Mixed work on several threads while allocations fail. SOAK_ROUNDS and SOAK_SEED vary it."""

import gc
import linecache
import logging
import os
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import remotetensor as rt
from reliability.failures import SOURCES, Injector
from reliability.services import Captured, Simulated
from reliability.support import ambient_state
from reliability.workloads import DEVICES, Models

THREADS = 3
STEPS = 25
"""Of each thread in each round."""
MIB = 2**20


@pytest.fixture(autouse=True)
def no_debug_logs():
    """pytest would keep each record that torch logs in a trace, with all that it refers to."""
    logging.disable(logging.DEBUG)
    yield
    logging.disable(logging.NOTSET)


class Footprint(NamedTuple):
    allocated: int
    reserved: int
    resident: int
    objects: int
    python_blocks: int
    graphs: int
    replays: int


def footprint(service):
    linecache.clearcache()  # Whatever formats a traceback keeps the text of each file in it.
    gc.collect()
    reports = [rt.explain(model) for model in service.captured]
    stats = [rt.memory_stats(device) for device in DEVICES]
    statm = Path("/proc/self/statm")
    pages = int(statm.read_text().split()[1]) if sys.platform == "linux" else 0
    return Footprint(
        sum(each.allocated for each in stats),
        sum(each.reserved for each in stats),
        pages * os.sysconf("SC_PAGE_SIZE"),
        len(gc.get_objects()),
        sys.getallocatedblocks(),
        sum(report.graphs for report in reports),
        sum(report.replays for report in reports),
    )


class Soak:
    def __init__(self, models, failures):
        """`failures` is the share of the steps that make some allocation fail."""
        self.seed, self.models, self.injector = os.environ.get("SOAK_SEED", "0"), models, Injector()
        self.failures = failures
        self.work = self.models.all_work()
        self.finished, self.ran_out = Counter(), Counter()

    def run(self, rounds):
        for number in rounds:
            seeds = [f"{self.seed} {number} {thread}" for thread in range(THREADS)]
            try:
                with self.models.context(number), ThreadPoolExecutor(THREADS) as new_threads:
                    for finished, ran_out in new_threads.map(self._run_thread, seeds):
                        self.finished += finished
                        self.ran_out += ran_out
            finally:
                self.injector.disarm()
        self.models.finish_passes()

    def _run_thread(self, seed):
        chance, finished, ran_out = random.Random(seed), Counter(), Counter()
        before = torch.is_grad_enabled(), torch._C._is_torch_function_enabled()
        for step, work in enumerate(chance.choices([*self.work], self.work.values(), k=STEPS)):
            if chance.random() < 0.2:
                torch.set_num_threads(chance.randint(1, 4))
            if chance.random() < self.failures:
                self.injector.arm(chance.choice(SOURCES), chance.randint(1, 16))
            try:
                work(random.Random(f"{seed} {step}"))
                finished[work.__name__] += 1
            except torch.OutOfMemoryError as error:
                assert "injected" in str(error)
                ran_out[work.__name__] += 1
            assert (torch.is_grad_enabled(), torch._C._is_torch_function_enabled()) == before
        return finished, ran_out


def soaked(soak, usual_rounds):
    """Checks that its memory is flat. Gives the rounds, and the footprints before and after."""
    # While pytest's handlers are on this logger, torch collects and keeps a stack for each guard.
    logging.getLogger("torch.__trace").handlers.clear()
    rounds, before = int(os.environ.get("SOAK_ROUNDS", usual_rounds)), ambient_state()
    idle = footprint(soak.models)
    soak.run(range(rounds // 2))  # Caches fill, ours and torch's.
    warm = footprint(soak.models)
    soak.run(range(rounds // 2, rounds))
    last = footprint(soak.models)
    print(f"\nidle: {idle}\nhalf way: {warm}\nat the end: {last}")
    print(f"finished: {soak.finished}\nran out: {soak.ran_out}\ninjected: {soak.injector.injected}")

    assert ambient_state() == before
    assert len(soak.finished) == len(soak.work)
    # However long the soak, the same margins hold.
    assert last.reserved < warm.reserved + 32 * MIB
    assert last.resident < warm.resident + 64 * MIB
    # A rare shape, as with a size of 1, may get its graph late. Nothing else may grow.
    late = last.graphs - warm.graphs
    assert 0 <= last.allocated - warm.allocated <= 16_384 * late
    assert last.objects < warm.objects + 400 + 20_000 * late
    assert last.python_blocks < warm.python_blocks + 2000 + 40_000 * late
    return rounds, idle, last


@pytest.mark.slow
def test_kernels_weights_and_graphs(keeps_thread_count):
    rounds, idle, last = soaked(soak := Soak(Models(), 0.25), 24)
    injected = soak.injector.injected
    assert min(injected[source] for source in SOURCES) >= rounds // 2
    # One call may meet two failures, in two threads of a kernel or while it cleans up.
    assert 0.9 * injected.total() <= soak.ran_out.total() <= injected.total()
    assert last.allocated == idle.allocated


@pytest.mark.slow
def test_captured_models_and_generation(keeps_thread_count):
    _, _, last = soaked(soak := Soak(service := Captured(), 0.1), 4)
    assert last.replays > soak.finished.total() / 2
    assert last.graphs <= 10 * len(service.captured)


@pytest.mark.slow
def test_simulated_devices(keeps_thread_count):
    _, idle, last = soaked(Soak(Simulated(), 0), 4)
    assert last.allocated == idle.allocated

"""Mixed work on several threads while allocations fail. SOAK_ROUNDS and SOAK_SEED vary it."""

import gc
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
from reliability.support import ambient_state
from reliability.workloads import DEVICES, Models

THREADS = 3
STEPS = 25
"""Of each thread in each round."""
MIB = 2**20


class Footprint(NamedTuple):
    allocated: int
    reserved: int
    resident: int
    objects: int
    python_blocks: int


def footprint():
    gc.collect()
    stats = [rt.memory_stats(device) for device in DEVICES]
    statm = Path("/proc/self/statm")
    pages = int(statm.read_text().split()[1]) if sys.platform == "linux" else 0
    return Footprint(
        sum(each.allocated for each in stats),
        sum(each.reserved for each in stats),
        pages * os.sysconf("SC_PAGE_SIZE"),
        len(gc.get_objects()),
        sys.getallocatedblocks(),
    )


class Soak:
    def __init__(self, seed):
        self.seed, self.models, self.injector = seed, Models(), Injector()
        self.work = self.models.all_work()
        self.finished, self.ran_out = Counter(), Counter()

    def run(self, rounds):
        for number in rounds:
            seeds = [f"{self.seed} {number} {thread}" for thread in range(THREADS)]
            try:
                with ThreadPoolExecutor(THREADS) as new_threads:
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
            if chance.random() < 0.25:
                self.injector.arm(chance.choice(SOURCES), chance.randint(1, 16))
            try:
                work(random.Random(f"{seed} {step}"))
                finished[work.__name__] += 1
            except torch.OutOfMemoryError as error:
                assert "injected" in str(error)
                ran_out[work.__name__] += 1
            assert (torch.is_grad_enabled(), torch._C._is_torch_function_enabled()) == before
        return finished, ran_out


@pytest.mark.slow
def test_soak(keeps_thread_count):
    rounds = int(os.environ.get("SOAK_ROUNDS", "24"))
    soak, before = Soak(os.environ.get("SOAK_SEED", "0")), ambient_state()
    idle = footprint()
    soak.run(range(rounds // 2))  # Caches fill, ours and torch's.
    warm = footprint()
    soak.run(range(rounds // 2, rounds))
    last = footprint()
    print(f"\nidle: {idle}\nhalf way: {warm}\nat the end: {last}")
    print(f"finished: {soak.finished}\nran out: {soak.ran_out}\ninjected: {soak.injector.injected}")

    assert ambient_state() == before
    assert len(soak.finished) == len(soak.work)
    injected = soak.injector.injected
    assert min(injected[source] for source in SOURCES) >= rounds // 2
    # One call may meet two failures, in two threads of a kernel or while it cleans up.
    assert 0.9 * injected.total() <= soak.ran_out.total() <= injected.total()

    assert last.allocated == warm.allocated == idle.allocated
    # However long the soak, the same margins hold.
    assert last.reserved < warm.reserved + 32 * MIB
    assert last.resident < warm.resident + 64 * MIB
    assert last.objects < warm.objects + 400
    assert last.python_blocks < warm.python_blocks + 2000

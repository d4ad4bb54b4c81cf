"""The memory functions."""

import gc

import pytest
import torch
from torch import nn

import remotetensor as rt

MIB = 1 << 20


@pytest.fixture
def baseline():
    gc.collect()
    rt.empty_cache()
    rt.reset_peak_memory()
    return rt.memory_stats()


def test_a_buffer_is_counted_until_its_last_view_dies(baseline):
    view = rt.empty(MIB, dtype=torch.uint8)[5:].to_torch()
    assert rt.memory_stats("cpu").allocated == baseline.allocated + MIB
    del view
    assert rt.memory_stats("cpu").allocated == baseline.allocated


def test_the_peak_lasts_until_it_is_reset(baseline):
    rt.ones(MIB) + 1
    rt.synchronize("cpu")
    assert rt.memory_stats().peak == baseline.allocated + 8 * MIB < baseline.capacity
    rt.reset_peak_memory("cpu")
    assert rt.memory_stats().peak == baseline.allocated


def test_a_freed_buffer_is_reused_until_the_cache_is_emptied(baseline):
    assert len({rt.empty(MIB).data_ptr() for _ in range(3)}) == 1
    assert rt.memory_stats().reserved == baseline.reserved + 4 * MIB
    rt.empty_cache("cpu")
    assert rt.memory_stats().reserved == baseline.reserved


def test_a_model_takes_the_size_of_its_weights_and_restore_gives_it_back(baseline):
    layer = nn.Linear(512, 512, bias=False)
    model = rt.accelerate(nn.Sequential(layer, layer))
    assert rt.memory_stats().peak == baseline.allocated + MIB
    rt.restore(model)
    assert rt.memory_stats()[:2] == baseline[:2]

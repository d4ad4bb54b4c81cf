import gc

import pytest
import torch

import remotetensor as rt


@pytest.fixture(autouse=True)
def default_settings():
    torch.manual_seed(0)
    with rt.npu.configure():
        yield


@pytest.fixture
def room():
    """`room(n)` leaves `n` free bytes on npu:0, whatever other tests still hold there."""
    gc.collect()
    return lambda size: rt.npu.configure(memory=rt.memory_stats("npu").reserved + size)

import pytest
import torch

from graph.discrete import stand_in


@pytest.fixture(autouse=True)
def _without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def device():
    with stand_in.in_use() as device:
        yield device


@pytest.fixture
def pool(device):
    return device.graph_pool

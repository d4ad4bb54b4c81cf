"""Fixtures for every folder. Pytest puts this one on the path, so all can import `common`."""

import pytest
import torch

from remotetensor import backend


@pytest.fixture(params=backend.instruction_sets())
def on_each_instruction_set(request):
    before = backend.instruction_set()
    backend.select_instruction_set(request.param)
    yield
    backend.select_instruction_set(before)


@pytest.fixture
def keeps_thread_count():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)

"""Fixtures for every folder. Pytest puts this one on the path, so all can import `common`."""

import pytest
import torch

import remotetensor as rt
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


@pytest.fixture
def implements():
    """rt.implements, for implementations that decline once the test is over."""
    over = []

    def register(function):
        return lambda implementation: rt.implements(function)(
            lambda *args, **kwargs: NotImplemented if over else implementation(*args, **kwargs)
        )

    yield register
    over.append(True)

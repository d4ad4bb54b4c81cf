"""Fixtures for every folder. Pytest puts this one on the path, so all can import `common`."""

import contextlib
import gc

import pytest
import torch

import remotetensor as rt
from remotetensor import backend


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Many tests collect garbage, which takes a second if it has to walk torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=backend.native.instruction_sets())
def on_each_instruction_set(request):
    before = backend.native.instruction_set()
    backend.native.select_instruction_set(request.param)
    yield
    backend.native.select_instruction_set(before)


@pytest.fixture
def keeps_thread_count():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture
def implements():
    """rt.implements, undone once the test is over."""
    with contextlib.ExitStack() as stack:
        yield lambda function: stack.enter_context(rt.implements(function))


@pytest.fixture
def allocated():
    """Gives the CPU's bytes in use, after a collection."""

    def measure():
        gc.collect()
        return rt.memory_stats("cpu").allocated

    return measure

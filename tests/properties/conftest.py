"""Every property runs on each instruction set of this machine, with the same examples each time.

To search for longer, and at random: `FUZZ_EXAMPLES=5000 pytest tests/properties`.
"""

import pytest
import torch

from remotetensor import backend


@pytest.fixture(autouse=True, params=backend.instruction_sets())
def on_each_instruction_set(request):
    level, threads = backend.instruction_set(), torch.get_num_threads()
    backend.select_instruction_set(request.param)
    yield
    backend.select_instruction_set(level)
    torch.set_num_threads(threads)

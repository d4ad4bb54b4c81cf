"""Every property runs on each instruction set of this machine, with the same examples each time.

To search for longer, and at random: `FUZZ_EXAMPLES=5000 pytest tests/dispatch/properties`.
"""

import pytest
import torch


@pytest.fixture(autouse=True)
def restored_threads(on_each_instruction_set):
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)

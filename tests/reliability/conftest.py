import os
import signal

import pytest
import torch

import remotetensor as rt


@pytest.fixture(autouse=True)
def exact_npu():
    torch.manual_seed(0)
    with rt.npu.configure(precision="float32"):
        yield


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(params=["few", pytest.param("many", marks=pytest.mark.slow)])
def points(request):
    """How many different points to press Ctrl-C at."""
    return 6 if request.param == "few" else int(os.environ.get("INTERRUPT_POINTS", "30"))

import pytest

import remotetensor as rt


@pytest.fixture(scope="module")
def gpus():
    with rt.testing.simulate_cuda(devices=2, memory="256MiB"):
        yield

import gc

import pytest
import torch

from remotetensor.backend.cuda import Cuda


@pytest.fixture(autouse=True)
def gpu_if_marked(request):
    if request.node.get_closest_marker("gpu"):
        if reason := Cuda.available().reason:
            pytest.skip(reason)
        torch.manual_seed(0)
        gc.collect()

"""Kernels cut their work by the number of threads, also where the outer dimension is small."""

import math

import pytest
import torch
import torch.nn.functional as F
from common import randn

from remotetensor.testing.agreement import Tolerance
from remotetensor.testing.checks.case import compare_with_torch

LONG = 150_001


def _masked(x):
    x[:, : LONG // 2] = -math.inf
    return x


def _spoiled(x):
    x[0, -1], x[1] = math.nan, -math.inf
    return x


def _depthwise(x, weight):
    return F.conv2d(x, weight, padding=(0, 2), groups=len(weight))


CALLS = {
    "layer_norm": (F.layer_norm, lambda: (randn(1, LONG) + 9, [LONG], randn(LONG), randn(LONG))),
    "rms_norm": (F.rms_norm, lambda: (randn(2, LONG), [LONG], randn(LONG))),
    "group_norm": (F.group_norm, lambda: (randn(1, 6, 50_001), 2, randn(6), randn(6, seed=1))),
    "group_norm of vectors": (F.group_norm, lambda: (randn(5, 60), 3, randn(60), randn(60))),
    "softmax": (F.softmax, lambda: (randn(2, LONG), 1)),
    "softmax with masked pieces": (F.softmax, lambda: (_masked(randn(1, LONG)), 1)),
    "softmax of nothing finite": (F.softmax, lambda: (_spoiled(randn(2, LONG)), 1)),
    "log_softmax": (F.log_softmax, lambda: (_masked(randn(1, LONG)), 1)),
    "cumsum": (torch.cumsum, lambda: (randn(700, 203), 0)),
    "argmax": (torch.argmax, lambda: (randn(700, 203), 0)),
    "add": (torch.add, lambda: (randn(LONG), randn(LONG, seed=1))),
    "max_pool2d": (F.max_pool2d, lambda: (randn(1, 3, 201, 203), 3, 2, 1, 2)),
    "avg_pool2d": (F.avg_pool2d, lambda: (randn(1, 19, 67, 69), 5, 1, 2)),
    "depthwise, one row": (
        _depthwise,
        lambda: (randn(1, 1, 2001, 37).permute(0, 3, 1, 2), randn(37, 1, 1, 5)),
    ),
}


@pytest.fixture(params=[1, 3, 16])
def threads(request, keeps_thread_count):
    torch.set_num_threads(request.param)


@pytest.mark.parametrize("name", CALLS)
def test_any_number_of_threads_gives_torchs_result(threads, name):
    function, arguments = CALLS[name]
    assert compare_with_torch(function, arguments(), Tolerance(64, floor=None)) is None

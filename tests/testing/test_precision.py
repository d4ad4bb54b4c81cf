from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from common import randn, relative_error

import remotetensor as rt


def test_precise_activations_hold_in_graphs_and_only_for_this_block_and_thread():
    x, weight = randn(8, 512), rt.quantize(randn(4096, 512), "int4")
    expected = F.linear(x, weight.to_torch())

    def eager(x):
        return F.linear(x, weight)

    def is_precise(run):
        with torch.no_grad():
            return relative_error(run(x), expected) < 3e-4

    for run in (eager, rt.trace(eager, x)):
        assert not is_precise(run)
        with rt.testing.precise_activations(), ThreadPoolExecutor() as pool:
            with rt.testing.precise_activations():
                assert is_precise(run)
            assert is_precise(run)
            assert not pool.submit(is_precise, run).result()
        assert not is_precise(run)

"""A graph with large weights holds torch's threads between the calls that torch takes."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn

import remotetensor as rt
from graph.support import CLOSE

# More than any L2 cache.
UP, DOWN = randn(4096, 512) / 23, randn(512, 4096, seed=1) / 64
X = randn(2, 512, seed=2)


@pytest.fixture(params=[1, 2, 5])
def threads(request, keeps_thread_count):
    torch.set_num_threads(request.param)


def block(x, rows):
    hidden = F.linear(x, UP).relu().cummax(-1).values
    return F.linear(hidden, DOWN)[rows] + 1


def test_a_team_makes_way_for_torch_and_outlives_an_error(threads):
    rows = torch.tensor([1, 0])
    run = rt.trace(block, X, rows)
    with pytest.raises(IndexError):
        run(X, rows + 2)
    with rt.profile() as profile:
        assert_close(run(X, rows), block(X, rows), **CLOSE)
    assert profile.native["linear"] == 2 and profile.fallback == {"cummax": 1}


def test_each_calling_thread_leads_its_own_team(threads):
    weights = [rt.quantize(UP, "int8"), rt.quantize(DOWN, "int4")]
    function = lambda x: x + F.linear(F.linear(x, weights[0]).relu(), weights[1])  # noqa: E731
    run, inputs = rt.trace(function, X), [X * scale for scale in range(12)]
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(run, inputs)), [function(x) for x in inputs], **CLOSE)


def test_a_signal_handler_runs_outside_the_team(threads):
    def chain(x):
        for _ in range(100):
            x = F.linear(F.linear(x, UP), DOWN).tanh()
        return x

    def handler(*_):
        torch._lazy_clone(X.clone()).add_(1)  # Torch refuses this in a parallel region.
        raise TimeoutError

    x = X.repeat(16, 1)
    run = rt.trace(chain, x)
    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            while True:
                run(x)
    finally:
        signal.signal(signal.SIGALRM, before)

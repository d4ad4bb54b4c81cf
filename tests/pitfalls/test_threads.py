"""Calls from many Python threads, and the end of the interpreter."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import remotetensor as rt
from pitfalls.support import assert_close, convnet, randn, run_script, twins


def test_many_threads_share_a_model():
    model, reference = twins(convnet().eval())
    inputs = [randn(2, 3, 8 + seed, 8, seed=seed) for seed in range(64)]

    def run(x):
        with torch.no_grad(), rt.profile() as profile:
            result = model(x).sort().values
        assert (profile.native["conv2d"], profile.fallback) == (1, {"sort": 1})
        return result

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, inputs))
    assert_close(results, [reference(x).sort().values for x in inputs])


def test_a_long_kernel_releases_the_gil():
    x, go, ran = rt.ones(512, 512), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Only a release of the GIL now lets the other thread run.
    try:
        other.start()
        go.set()
        with rt.strict():
            assert any((x @ x) is not None and ran for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_buffers_are_freed_on_other_threads():
    gc.collect()
    before = rt.memory_stats().allocated
    batches = [[rt.ones(1000 + size) for size in range(50)] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(list.clear, batches))
    assert rt.memory_stats().allocated == before


def test_the_interpreter_exits_cleanly_while_daemon_threads_are_in_our_kernels():
    # The threads free no tensors and call nothing of torch's: both abort plain torch at exit.
    run_script("""
        import threading, torch, remotetensor as rt

        x = rt.randn(200, 200)
        torch.kept_to_the_end = x + 1
        started = threading.Barrier(4)

        def work(out):
            started.wait()
            while True:
                torch.mm(x, x, out=out).neg_()

        for _ in range(3):
            threading.Thread(target=work, args=[x.clone()], daemon=True).start()
        started.wait()
    """)

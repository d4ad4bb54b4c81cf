"""Calls from many Python threads, and the end of the interpreter."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from common import assert_close, convnet, randn, run_script, with_reference

import remotetensor as rt


def test_many_threads_share_a_model():
    model, reference = with_reference(convnet().eval())
    inputs = [randn(2, 3, 8 + seed, 8, seed=seed) for seed in range(64)]

    def run(x):
        with torch.no_grad(), rt.profile() as profile:
            result = model(x).cummax(-1).values
        assert (profile.native["conv2d"], profile.fallback) == (1, {"cummax": 1})
        return result

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, inputs))
    assert_close(results, [reference(x).cummax(-1).values for x in inputs])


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


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_is_in_our_kernel():
    # One long call: a thread that is inside torch at exit aborts the process, with or without us.
    printed = run_script("""
        import os, sys, threading, time, torch, remotetensor as rt

        class SlowExit:
            def __del__(self, sleep=time.sleep, write=os.write):
                sleep(3)  # The kernel ends meanwhile, and asks for the GIL back.
                write(1, b"lingered")

        sys.modules["slow_exit"] = SlowExit()
        torch.kept_to_the_end = rt.ones(3) + 1
        x = rt.full([20_000_000], -5.5)
        written = x.numpy()
        threading.Thread(target=x.lgamma_, daemon=True).start()
        while written[0] == -5.5:
            time.sleep(0.001)
    """)
    assert printed == "lingered"

"""A real Ctrl-C, sent to another process in the middle of long work."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from common import assert_close, mlp, randn
from graph.support import compiled
from weights.offloaded.support import tiny_llama

import remotetensor as rt
from reliability.support import ambient_state, on_another_thread

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def repeated(run, expected):
    def work():
        start = time.monotonic()
        while time.monotonic() < start + 100:
            run()

    return work, lambda: assert_close(run(), expected, **CLOSE)


def eager():
    x = randn(300, 300)
    ours = rt.RemoteTensor.from_torch(x, "npu")

    def run():
        return ours @ ours

    return repeated(run, x @ x)


def backward():
    def run(model):
        return torch.autograd.grad(model(randn(4000, 8)).square().mean(), model.parameters())

    model = rt.accelerate(mlp())
    return repeated(lambda: run(model), run(mlp()))


def torch_compile():
    x, model = randn(20_000, 8), mlp().requires_grad_(False)
    fast = compiled(rt.accelerate(copy.deepcopy(model)))
    fast(x)
    return repeated(lambda: fast(x), model(x))


def generate_while_streaming():
    def run(model):
        return model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8, do_sample=False)

    model = rt.accelerate(tiny_llama(), "npu", max_memory="200KiB")
    return repeated(lambda: run(model), run(tiny_llama()))


def one_long_graph():
    """A single native call, which counts the steps that it gets through."""
    steps, weight, done = 600, torch.eye(1024), rt.zeros(1)

    def function(x):
        for _ in range(steps):
            x = x @ weight
            done.add_(1)
        return x

    def check():
        assert done.item() < steps
        assert_close(traced(x[:1]), x[:1])

    x = randn(2048, 1024)
    traced = rt.trace(function, x)
    return lambda: traced(x), check


SCENARIOS = (eager, backward, torch_compile, generate_while_streaming, one_long_graph)


def be_interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rt.npu.configure(precision="float32")
    for scenario in SCENARIOS:
        work, check = scenario()
        before = ambient_state()
        # Ctrl-C can beat the exit of torch's own no_grad, which `generate` uses.
        with pytest.raises(KeyboardInterrupt) as kept, torch.enable_grad():
            print(scenario.__name__, flush=True)
            work()
        assert ambient_state() == before, kept
        on_another_thread(check)


def test_ctrl_c_stops_the_work_and_leaves_the_library_usable(request):
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.be_interrupted()"]
    path = os.pathsep.join([str(request.path.parents[1]), *sys.path])
    stopped = []
    with contextlib.ExitStack() as stack:
        child = stack.enter_context(
            subprocess.Popen(
                command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": path}
            )
        )
        stack.callback(child.kill)
        for _ in SCENARIOS:
            stopped.append(child.stdout.readline().strip())
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
        assert child.wait(120) == 0, stopped
    assert stopped == [scenario.__name__ for scenario in SCENARIOS]

"""`accelerate(compile=True)`: which calls are captured, on any thread."""

import copy
import gc
import inspect
import itertools
import math
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common import assert_close, gradients, randn
from torch import nn

import remotetensor as rt
from model.captured import (
    CLOSE,
    Block,
    Net,
    Printing,
    PrintingBlock,
    X,
    assert_replays,
    attributes,
    captured,
    warm,
)
from remotetensor.graph.frontends import trace_cache
from remotetensor.model import capture, captured_forward, turnstile


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def test_a_call_is_captured_once_it_repeats():
    model, counts = captured(), []
    for length in (5, 5, 9, 12, 30):
        assert_close(model(randn(length, 64)), Net()(randn(length, 64)), **CLOSE)
        counts.append(rt.explain(model).replays)
    assert counts == [0, 1, 1, 2, 3]
    assert rt.explain(model).graphs == 2


def test_hooks_on_the_model_run_once_a_call_around_its_graph():
    model, seen = warm(), []
    model.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    model.register_forward_hook(lambda _, args, result: seen.append(1) or -result)
    assert_replays(model, lambda x: -Net()(x * 2))
    assert len(seen) == 4


def test_a_hook_inside_is_followed_as_it_comes_and_goes():
    model, reference = warm(), Net()
    hooks = [m.layers[0].up.register_forward_hook(lambda *a: -a[2]) for m in (model, reference)]
    assert_replays(model, reference)
    hooks[0].remove()
    assert_replays(model)


def test_what_cannot_be_captured_runs_once_a_call_with_its_submodules_captured(capsys):
    model = captured(Printing())
    for _ in range(8):
        assert_close(model(X), Net()(X), **CLOSE)
    assert capsys.readouterr() == ("halfway\n" * 8, "")
    explanation = rt.explain(model)
    line = Printing.forward.__code__.co_firstlineno + 2
    assert list(explanation.reasons) == [""]
    assert "print" in explanation.reasons[""]
    assert f"{inspect.getfile(Printing)}:{line}" in explanation.reasons[""]
    assert list(explanation.captured) == ["layers.0", "layers.1"]
    assert explanation.graphs == 2
    assert explanation.replays == sum(explanation.captured.values()) >= 10
    assert str(explanation).splitlines() == [
        f"graphs: 2, replays: {explanation.replays}",
        *(f"  {name}: {count} replays" for name, count in explanation.captured.items()),
        f"  the model runs eagerly: {explanation.reasons['']}",
    ]


def test_the_insides_of_a_layer_are_wrapped_only_once_it_is_declined(capsys):
    model = captured(Net(PrintingBlock))
    assert list(capture.captured_forwards(model)) == ["", "layers.0", "layers.1"]
    for _ in range(8):
        model(X)
    assert capsys.readouterr().out == "block\n" * 16
    assert list(rt.explain(model).captured) == ["layers.0.inner", "layers.1.inner"]


def test_a_submodule_of_one_call_is_left_alone():
    class Doubling(nn.Module):
        def forward(self, x):
            return x * 2

    model = captured(nn.ModuleDict({"small": Doubling(), "large": Block()}))
    for _ in range(3):
        assert_close(model["small"](X), X * 2)
        model["large"](X)
    assert "forward" not in vars(model["small"])
    assert (list(rt.explain(model).captured), rt.explain(model).reasons) == (["large"], {})


def test_the_models_own_error_is_raised_and_is_not_held_against_it():
    model = captured()
    for _ in range(5):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(randn(4, 3))
    assert_replays(model)
    assert rt.explain(model).reasons == {}


def test_graphs_that_keep_missing_give_way():
    model = captured()
    for step in range(40):
        assert_close(model(X, step / 40), Net()(X, step / 40), **CLOSE)
    assert "keep missing" in rt.explain(model).reasons[""]
    assert capture.captured_forwards(model)[""].graphs <= 4


@pytest.mark.parametrize(("calls", "graphs"), [(3, 4), (8, 7)])
def test_only_graphs_that_are_much_used_earn_more_traces(monkeypatch, calls, graphs):
    for name, value in {"CAPACITY": 4, "_REPAYING": 6, "_REST": math.inf}.items():
        monkeypatch.setattr(trace_cache, name, value)
    model = captured(Block())
    for scale in range(7):
        for _ in range(calls):
            model(X, scale + 0.5)
    assert rt.explain(model).graphs == graphs


def test_a_trace_leaves_the_garbage_collector_as_it_was():
    thresholds = gc.get_threshold()
    assert rt.explain(warm()).graphs and rt.explain(warm(Printing())).reasons
    assert gc.get_threshold() == thresholds != (thresholds[0], trace_cache._SELDOM, thresholds[2])


def set_clock(monkeypatch, *intervals):
    """The wrapper's timer advances by these, in turn, each time that it is read."""
    readings = itertools.accumulate(itertools.cycle(intervals))
    clock = types.SimpleNamespace(perf_counter=readings.__next__, monotonic=lambda: 0)
    monkeypatch.setattr(captured_forward, "time", clock)
    monkeypatch.setattr(captured_forward, "_SETTLED", 4)


@pytest.mark.parametrize(("replay", "eager"), [(1, 2), (2, 1)])
def test_a_graph_that_loses_to_eager_calls_gives_way(monkeypatch, replay, eager):
    set_clock(monkeypatch, 0, replay, 0, eager)
    model, reference = captured(Net().layers[0]), Net().layers[0]
    for _ in range(20):
        assert_close(model(X), reference(X), **CLOSE)
    assert ("forward" in vars(model)) == (replay < eager)
    assert ("slower" in str(rt.explain(model))) == (replay > eager)
    assert (rt.explain(model).replays == 19) == (replay < eager)
    assert attributes(pickle.loads(pickle.dumps(copy.deepcopy(model)))) == attributes(reference)
    assert attributes(rt.restore(model)) == attributes(reference)


@pytest.mark.parametrize("seconds", [1e-5, 1e-2])
def test_a_brief_forward_that_cannot_be_captured_loses_its_wrapper(monkeypatch, capsys, seconds):
    set_clock(monkeypatch, seconds)
    model = captured(Printing())
    for _ in range(40):
        model(X)
    assert capsys.readouterr().out == "halfway\n" * 40
    assert ("forward" in vars(model)) == (seconds > 1e-3)
    assert "print" in rt.explain(model).reasons[""]


@pytest.mark.parametrize("freeze", [False, True])
def test_training_steps_run_eagerly_and_inference_resumes(freeze):
    model, reference = captured(freeze=freeze), Net()
    for _ in range(4):
        assert_replays(model, reference)
        replays = rt.explain(model).replays
        for each in (model, model, model, reference, reference, reference):
            each.zero_grad()
            with torch.enable_grad():
                each(X).square().mean().backward()
            torch.optim.SGD(each.parameters(), lr=0.1).step()
        assert_close(gradients(model), gradients(reference), **CLOSE)
        assert rt.explain(model).replays == replays
        assert "gradient" in rt.explain(model).reasons[""]
    with torch.enable_grad():
        assert_replays(model.requires_grad_(False), reference)
        assert rt.explain(model).reasons == {}
        x, y = X.clone().requires_grad_(), X.clone().requires_grad_()
        (model(x).sum() + reference(y).sum()).backward()
    assert_close(x.grad, y.grad, **CLOSE)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("setting", [{"weights": "int4"}, {"device": "npu"}], ids=str)
def test_quantized_weights_and_the_npu(setting, freeze):
    model, eager = captured(freeze=freeze, **setting), rt.accelerate(Net(), **setting)
    assert_replays(model, eager, rtol=0.01, atol=0.01)
    assert model(X).remote_device == eager(X).remote_device


def test_offloaded_weights_run_eagerly():
    model = warm(max_memory=40_000)
    assert_close(model(X), Net()(X), **CLOSE)
    assert "offloaded" in rt.explain(model).reasons[""]


def test_autocast_runs_eagerly():
    model = warm()
    with torch.autocast("cpu"):
        assert_close(model(X), Net()(X), rtol=0.02, atol=0.02)
    assert "autocast" in rt.explain(model).reasons[""]
    assert_replays(model)


@pytest.mark.parametrize("freeze", [False, True])
def test_threads_share_a_model(freeze):
    model, reference = captured(freeze=freeze), Net()

    @torch.no_grad()
    def work(seed):
        for step in range(20):
            x = randn(2 + (seed + step) % 5, 64, seed=step)
            assert_close(model(x), reference(x), **CLOSE)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert rt.explain(model).replays > 20


def test_threads_lose_no_change_to_a_modules_state():
    class Remembering(Block):
        def forward(self, x, outputs):
            self.last = y = super().forward(x)
            outputs.append(y)

    model = captured(Remembering())
    reference = copy.deepcopy(model)

    @torch.no_grad()
    def work(seed):
        x, outputs = randn(4, 64, seed=seed), []
        for _ in range(20):
            model(x, outputs)
            assert_close(outputs.pop(), Block.forward(reference, x), **CLOSE)
            assert not outputs

    work(0)
    assert rt.explain(model).replays > 10
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert type(model.last) is rt.RemoteTensor


def test_a_forward_that_waits_for_its_own_thread_does_not_hang(monkeypatch):
    class Delegating(Net):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(torch.no_grad()(super().forward), x).result()

    monkeypatch.setattr(turnstile, "LONGEST_WAIT", 0.02)
    model = captured(Delegating())
    for _ in range(8):
        assert_close(model(X), Net()(X), **CLOSE)
    assert "another thread" in rt.explain(model).reasons["layers.0"]


def test_a_thread_is_alone_until_it_is_done():
    gate, order = turnstile.Turnstile(), []

    def enter():
        gate.inside.append(threading.get_ident())
        gate.admit(threading.get_ident())
        order.append("entered")

    def action():
        other.start()
        other.join(0.05)
        order.append("done")

    other = threading.Thread(target=enter)
    enter()
    gate.run_alone(action, True, None)
    other.join()
    assert order == ["entered", "done", "entered"]
    assert gate.run_alone(list, False, "crowded") == "crowded"

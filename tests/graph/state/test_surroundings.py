"""A trace among other threads, signals, profilers and debuggers."""

import cProfile
import gc
import pstats
import signal
import sys
import threading
import time

import pytest
import torch
from common import assert_close, randn
from torch import nn

import remotetensor as rt
from remotetensor.graph.frontends.fakes import Fakes
from remotetensor.graph.runtime.runner import Runner
from remotetensor.graph.state.snapshot import Snapshot


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.last, self.log = 2, None, []

    def forward(self, x):
        self.last = y = x * self.scale
        return y.sin() + 1


@pytest.fixture
def meanwhile(monkeypatch):
    """Does something once, in the middle of a trace or just before a graph runs."""

    def arrange(action, owner=Fakes, name="run", after=1):
        original, calls = getattr(owner, name), []

        def interrupted(*args):
            calls.append(None)
            if len(calls) == after + 1:
                action()
            return original(*args)

        monkeypatch.setattr(owner, name, interrupted)

    return arrange


@pytest.fixture
def on_another_thread():
    go, done, actions = threading.Event(), threading.Event(), []

    def work():
        go.wait()
        for action in actions:
            action()
        done.set()

    def run(action):
        actions.append(action)
        go.set()
        done.wait()

    (thread := threading.Thread(target=work)).start()
    yield run
    go.set()
    thread.join()


def assert_kept_and_followed(model, traced):
    assert (model.scale, model.last, model.log) == (3, None, ["seen"])
    x = randn(3)
    assert_close(traced(x), (x * 3).sin() + 1)
    assert_close(model.last, x * 3)
    assert (model.log, traced.traces) == (["seen"], 1)


def change(model):
    model.scale = 3
    model.log.append("seen")


@pytest.mark.parametrize(
    "moment", [(Fakes, "like", 0), (Fakes, "run", 1), (Snapshot, "changes", 0)], ids=lambda x: x[1]
)
def test_what_another_thread_changes_during_a_trace_stays(moment, meanwhile, on_another_thread):
    model = Stateful()
    meanwhile(lambda: on_another_thread(lambda: change(model)), *moment)
    assert_kept_and_followed(model, rt.trace(model, randn(3)))


def test_what_a_signals_handler_changes_during_a_trace_stays(meanwhile):
    model = Stateful()
    before = signal.signal(signal.SIGUSR1, lambda *_: change(model))
    try:
        meanwhile(lambda: signal.raise_signal(signal.SIGUSR1))
        traced = rt.trace(model, randn(3))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_kept_and_followed(model, traced)


def test_a_replay_assigns_only_what_the_code_did(meanwhile):
    model = Stateful()
    traced = rt.trace(model, randn(3))
    meanwhile(lambda: change(model), Runner, "__call__", after=0)
    traced(randn(3))
    assert model.scale == 3
    assert_close(model.last, randn(3) * 2)


def test_another_thread_is_not_told_that_it_is_compiling(meanwhile, on_another_thread):
    def function(x):
        return x.sin().cos() if torch.compiler.is_compiling() else x * float(x)

    seen = []
    ask = lambda: seen.append(bool(torch.compiler.is_compiling()))  # noqa: E731
    meanwhile(lambda: (ask(), on_another_thread(ask)))
    rt.trace(function, randn(1))
    assert seen == [True, False]


def test_ctrl_c_leaves_everything_as_it_was(meanwhile):
    model, x = rt.accelerate(Stateful(), compile=True), randn(3)
    model(x)
    last = model.last
    meanwhile(lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert model.last is last
    assert sys.getprofile() is None
    assert not torch.overrides.has_torch_function((x,))
    for _ in range(3):
        assert_close(model(x), (x * 2).sin() + 1)
    assert rt.explain(model).replays


def landmark():
    pass


def trace_and_decline():
    model = Stateful()
    traced = rt.trace(model, randn(3))
    with pytest.raises(rt.GraphError, match="time"):
        rt.trace(lambda x: x + time.time(), randn(3))
    model.scale = 3
    assert_close(traced(randn(3)), model(randn(3)))
    landmark()


@pytest.mark.parametrize("hook", ["profile", "trace"])
def test_a_profiler_or_a_debugger_goes_on(hook):
    install, before, seen = getattr(sys, f"set{hook}"), getattr(sys, f"get{hook}")(), set()
    install(lambda frame, *_: seen.add(frame.f_code))
    try:
        trace_and_decline()
    finally:
        install(before)
    assert landmark.__code__ in seen


def test_cprofile_goes_on():
    with cProfile.Profile() as profile:
        trace_and_decline()
    assert "landmark" in pstats.Stats(profile).get_stats_profile().func_profiles


def test_what_another_thread_writes_while_the_traced_python_runs_is_kept():
    class Busy(nn.Module):
        writes = 0

        def forward(self, x):
            for step in range(30_000):  # Several of Python's switch intervals, under a profiler.
                abs(step)
            return x.sin() + 1

    model, done, writes = rt.accelerate(Busy(), compile=True), threading.Event(), []

    def write():
        while not done.wait(0.02):
            model.writes += 1
            writes.append(None)

    interval, writer = sys.getswitchinterval(), threading.Thread(target=write)
    writer.start()
    try:
        with torch.no_grad():
            model(torch.ones(2)), model(torch.ones(2))
    finally:
        done.set()
        writer.join()
    assert model.writes == len(writes) > 0
    assert sys.getswitchinterval() == interval


def test_a_fast_tokenizers_output_is_an_argument_until_its_encodings_are_read():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    texts = [["a b a"] * 2, ["b b a b"] * 3, ["b a b a a b"] * 5, ["a a"] * 4]
    batches = [tokenizer(text, return_tensors="pt") for text in texts]

    def function(batch):
        return (lambda input_ids, **_: input_ids * 2)(**batch) + batch.attention_mask

    traced = rt.trace(function, batches[0])
    for batch in batches:
        with rt.profile() as profile:
            assert_close(traced(batch), function(batch))
        assert profile.native
    assert traced.traces == 2
    with pytest.raises(rt.GraphError, match=r"Encoding.*test_surroundings.py:\d+"):
        rt.trace(lambda batch: batch.input_ids + len(batch[0]), batches[0])
    assert sys.gettrace() is None


def test_another_librarys_garbage_collection_callback_is_no_part_of_the_trace():
    def function(x):
        cycles = [[] for _ in range(50)]
        return x + len(cycles)

    times, thresholds = [], gc.get_threshold()
    gc.callbacks.append(callback := lambda *_: times.append(time.perf_counter()))
    gc.set_threshold(20, 1 << 20)
    try:
        traced = rt.trace(function, x := randn(3))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)
    assert times
    assert_close(traced(x), x + 50)
    assert traced.traces == 1


def test_looking_for_a_handlers_changes_is_not_taken_for_the_codes_own_reads():
    layer, x = nn.Linear(3, 3), randn(3)

    def function(x):
        x = x + layer.bias.requires_grad
        with torch.autocast("cpu", enabled=False):
            return layer(layer(x).sin()).cos()

    usual = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        traced = rt.trace(function, x)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    facts = traced._cache.runners.latest.source.state.facts
    assert sum(fact.subject is layer.bias for fact in facts) <= 3
    assert_close(traced(x), function(x))

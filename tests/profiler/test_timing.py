"""Measured time. Where an amount matters, the clock is one that only the test moves."""

import contextlib
import gc
import json
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import remotetensor as rt
from profiler.support import FALLBACK_LINE, Network, calls_of, profiled
from remotetensor.backend import native
from remotetensor.profiler import listening, report, timing
from remotetensor.profiler.source_lines import telling_lines


@pytest.fixture
def spend(monkeypatch):
    now = [0]
    for module in (listening, timing):
        monkeypatch.setattr(module, "monotonic_ns", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds * 10**9)


def seconds_of(costs):
    return {name: cost.seconds for name, cost in costs.items()}


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("options", [{}, {"device": "npu"}, {"weights": "int8"}])
def test_every_operation_and_module_has_its_time(options):
    model = rt.accelerate(Network(128), **options)
    profile = profiled(model, rt.ones(4, 128, device=options.get("device")))
    assert calls_of(profile.operations) == {"linear": 3, "relu": 2, "cummax": 2}
    inner = {f"blocks.{i}.{name}": 1 for i in (0, 1) for name in ("up", "activation")}
    assert calls_of(profile.modules) == inner | {
        "Network": 7,
        "blocks.0": 3,
        "blocks.1": 3,
        "head": 1,
    }
    assert all(x.seconds > 0 for x in (*profile.operations.values(), *profile.modules.values()))
    total = pytest.approx(profile.seconds)
    assert sum(seconds_of(profile.operations).values()) == total
    assert sum(cost.own_seconds for cost in profile.modules.values()) == total
    assert profile.modules["Network"].seconds == total
    assert {site.line for site in profile.sites} == {"", FALLBACK_LINE}


def test_a_call_is_timed_without_those_inside_it_and_the_costliest_come_first(spend):
    def in_torch(x):
        return x.apply_(lambda value: spend(3) or value)

    def flip(x, dims):
        spend(2)
        return in_torch(x)

    model = nn.Sequential(Calling(torch.exp), Calling(lambda x: torch.flip(x, [0])))
    with rt.implements(torch.flip, flip), rt.profile() as profile:
        model(rt.ones(1))
        spend(7)
    assert seconds_of(profile.operations) == {"exp": 0, "apply": 3, "flip": 2}
    assert seconds_of(profile.modules) == {"Sequential": 5, "0": 0, "1": 5}
    assert (profile.seconds, profile.other_seconds) == (5, 7)
    operations, modules = (part.splitlines() for part in str(profile).split("\n\n"))
    assert [line.split()[:5] for line in operations[1:4]] == [
        ["3000.000", "ms", "60.0%", "apply", "1"],
        ["2000.000", "ms", "40.0%", "flip", "1"],
        ["0.000", "ms", "0.0%", "exp", "1"],
    ]
    assert operations[4].endswith("5000.000 ms, and 7000.000 ms between operations")
    assert modules[1].split() == ["5000.000", "ms", "100.0%", "5000.000", "ms", "1"]


def test_a_call_that_raises_is_timed_and_nested_profiles_agree(spend):
    def fail(_):
        spend(4)
        raise KeyError("mine")

    x = rt.ones(1)
    with rt.profile() as outer:
        with pytest.raises(KeyError, match="mine"), rt.profile() as inner:
            x.apply_(fail)
        x.apply_(lambda value: spend(1) or value)
    assert (inner.operations["apply"].seconds, outer.operations["apply"].seconds) == (4, 5)


def test_each_thread_times_its_own_calls():
    def run(count):
        return profiled(lambda x: [x.exp() for _ in range(count)], rt.ones(512))

    with rt.profile() as profile, ThreadPoolExecutor(2) as pool:
        assert [x.operations["exp"].calls for x in pool.map(run, (30, 50))] == [30, 50]
    assert (profile.calls, profile.seconds) == (0, 0)


@pytest.mark.parametrize(
    "differentiate", [lambda y, w: y.backward(), lambda y, w: torch.autograd.grad(y, w)]
)
def test_the_backward_pass_is_timed_and_is_no_fallback(spend, differentiate):
    weight = rt.ones(4, 4, requires_grad=True)
    product = rt.ones(2, 4) @ weight
    product.register_hook(lambda _: spend(2))
    loss = product.sum()
    with rt.profile() as profile:
        differentiate(loss, weight)
    assert (profile.operations["backward"].calls, profile.operations["backward"].seconds) == (1, 2)
    assert profile.operations["matmul"].calls == 1
    assert not profile.fallback


def test_transfers_and_reads_of_offloaded_weights_are_timed():
    assert profiled(rt.ones(4).to, "npu").operations["transfer"].seconds > 0
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    model = rt.accelerate(layers, "npu", max_memory="1MiB")
    profile = profiled(model, torch.ones(1, 256))
    assert profile.operations["stream"].seconds > 0
    assert profile.operations["linear"].calls == 8


@pytest.mark.parametrize("capturing", [False, True])
def test_a_gpu_is_waited_for_around_each_call_unless_it_is_capturing(spend, monkeypatch, capturing):
    queue = []
    stream = types.SimpleNamespace(synchronize=lambda: (spend(sum(queue)), queue.clear()))
    monkeypatch.setattr(native, "discrete_devices", lambda: ["cuda:0"])
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    x = rt.ones(1)
    with rt.profile() as profile:
        queue.append(10)
        x.apply_(lambda value: queue.append(3) or value)
    assert (profile.seconds, profile.other_seconds) == ((0, 0) if capturing else (3, 10))


def test_a_librarys_fallback_names_the_users_line_too():
    stack = [(torch.nn.functional.__file__, 1), (json.__file__, 2), (rt.__file__, 3)]
    library = [("/x/site-packages/a/inner.py", 4), ("/x/site-packages/a/outer.py", 5)]
    users = [("/project/train.py", 6), ("/project/main.py", 7)]
    assert telling_lines(stack + library + users) == (library[0], users[0])
    assert telling_lines(stack + users + library) == (users[0],)


def test_a_profile_keeps_no_tensor_or_model_alive():
    class Dropping(nn.Module):
        def forward(self, x):
            made = x.exp()
            made.cummax(0)
            gone = weakref.ref(made)
            del made
            assert gone() is None
            return x.exp()

    model = Dropping()
    gc.disable()
    try:
        with rt.profile() as profile:
            kept = [weakref.ref(model(rt.ones(2))), weakref.ref(model)]
            del model
        assert [ref() for ref in kept] == [None, None]
    finally:
        gc.enable()
    assert profile.modules["Dropping"].calls == 3


def trace_of(profile, folder):
    profile.export_chrome_trace(folder / "trace.json")
    records = json.loads((folder / "trace.json").read_text())["traceEvents"]
    titles = {r["pid"]: r["args"]["name"] for r in records if r["name"] == "process_name"}
    return titles, [r for r in records if r["ph"] == "X"]


def test_a_long_run_keeps_all_sums_and_only_the_end_of_its_timeline(monkeypatch, tmp_path):
    monkeypatch.setattr(report, "_EVENTS_KEPT", 5)
    profile = profiled(lambda x: ([x.exp() for _ in range(20)], x.tanh()), rt.ones(2))
    titles, spans = trace_of(profile, tmp_path)
    assert calls_of(profile.operations) == {"exp": 20, "tanh": 1}
    assert [span["name"] for span in spans] == ["exp"] * 4 + ["tanh"]
    assert list(titles.values()) == ["Measured time (without the first 16 calls)"]


def test_the_trace_has_the_cpus_calls_inside_their_modules(tmp_path):
    model, name = rt.accelerate(nn.Sequential(Network())), 'a "\x1b[b]\n</script>'
    model.add_module(name, nn.Tanh())
    profile = profiled(model, torch.ones(2, 32))
    _, spans = trace_of(profile, tmp_path)
    calls = [span for span in spans if span["cat"] == "measured operations"]
    modules = {span["name"]: span for span in spans if span["cat"] == "measured modules"}
    assert [x["name"] for x in calls] == ["linear", "relu", "cummax"] * 2 + ["linear", "tanh"]
    assert calls[2]["args"] == {
        "ran_in": "torch: no native kernel",
        "line": FALLBACK_LINE,
        "module": "0.blocks.0",
    }
    for call in calls:
        module = modules[call["args"]["module"]]
        assert module["ts"] <= call["ts"] < module["ts"] + module["dur"]
    assert name in modules
    assert "\x1b" not in str(profile)


def test_measured_and_simulated_time_stay_apart(spend, tmp_path):
    x = rt.ones(1, device="npu")
    profile = profiled(lambda: x.exp().apply_(lambda value: spend(9) or value))
    assert profile.seconds == 9
    assert 0 < profile.simulated_seconds < 1
    measured, simulated = str(profile).split("\n\n")
    assert "measured time" in measured and "simulated" not in measured
    assert "simulated time" in simulated and "9000" not in simulated
    titles, spans = trace_of(profile, tmp_path)
    assert {titles[span["pid"]] for span in spans if span["dur"] > 1e6} == {"Measured time"}
    assert "NPU (simulated time)" in {titles[span["pid"]] for span in spans}


def test_two_models_keep_their_modules_apart():
    teacher, student = (rt.accelerate(nn.Sequential(nn.Linear(2, 2))) for _ in range(2))
    with rt.profile() as profile, torch.no_grad():
        teacher(student(teacher(torch.ones(2))))
    calls = {name: cost.calls for name, cost in pickle.loads(pickle.dumps(profile)).modules.items()}
    assert calls == {"Sequential": 2, "0": 2, "Sequential#2": 1, "Sequential#2.0": 1}

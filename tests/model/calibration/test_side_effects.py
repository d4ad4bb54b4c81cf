"""Calibration leaves no trace, and nothing of the caller's state changes its result."""

import collections
import contextlib
import functools
import logging
import random
import threading
import types
import warnings

import numpy
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import remotetensor as rt
from model.calibration.support import WIDTH, Language, int4, language, same, tokens, values


@pytest.fixture(params=["made up", "given"])
def run(request, moments):
    examples = None if request.param == "made up" else DataLoader(tokens(8, 9), 4, shuffle=True)

    def quantize(model, **options):
        moments.clear()
        int4(model, calibration=examples, **options)
        assert next(x for name, x in moments.items() if name.endswith("up.weight")) is not None
        return model

    return quantize


class Memory:
    __slots__ = ("items",)

    def __init__(self):
        self.items = collections.deque([0], 2)


def test_the_models_state_is_as_it_was(run):
    def within(self, x):
        self.calls += 1
        self.added = x
        self.register_buffer("made", x)
        self.cache["rows"].append(x)
        self.memory.items.append(1)
        self.settings.table += 1
        self.settings.array += 1
        self.gain.mul_(2)
        self.gain.data = self.gain + 1
        self.matrix[0].add_(1)
        self.matrix.data = self.matrix * 2
        self.norm.train()
        x = x + torch.rand(1, generator=self.generator) + self.limited(torch.tensor(0))
        return self.lazy(self.norm(x.flatten(0, 1))).view_as(x)

    table, array, rows = torch.zeros(2), numpy.zeros(2), []
    model = language(
        within,
        calls=0,
        cache={"rows": rows},
        memory=Memory(),
        settings=types.SimpleNamespace(table=table, array=array),
        matrix=nn.Parameter(torch.ones(2, 2)),
        norm=nn.BatchNorm1d(WIDTH).eval(),
        generator=torch.Generator(),
        limited=nn.Embedding(2, WIDTH, max_norm=0.1),
        lazy=nn.LazyLinear(WIDTH),
    )
    kept = [model.gain, model.matrix, model.limited.weight, *model.norm.buffers()]
    before, state = [x.detach().clone() for x in kept], model.generator.get_state()
    names = set(vars(model))
    run(model)
    assert all(map(torch.equal, kept, before)) and torch.equal(model.generator.get_state(), state)
    assert set(vars(model)) == names and not hasattr(model, "made") and model.calls == 0
    assert model.cache["rows"] is rows and not rows and list(model.memory.items) == [0]
    assert model.settings.table is table and not table.any() and not array.any()
    assert model.training and model.up.training and not model.norm.training
    assert all(x.grad is None for x in model.parameters())
    assert type(model.lazy) is nn.LazyLinear
    assert model.lazy(torch.ones(3)).shape == (WIDTH,)


def test_state_that_is_no_plain_attribute_is_as_it_was(run):
    def first_input():
        first, seen = None, []

        def remember(x, also=seen):
            nonlocal first
            first = x if first is None else first
            also.append(x)
            return first

        return remember, seen

    def within(self, x):
        self.of_the_class["x"] = self.local.x = x
        self.bytes[0] = 1
        self.note(x)
        self.append(x)
        return self.remember(x)

    (remember, seen), noted, appended = first_input(), [], []
    model = language(
        within,
        remember=remember,
        note=functools.partial(list.append, noted),
        append=appended.append,
        local=threading.local(),
        bytes=bytearray(1),
    )
    type(model).of_the_class = {}
    run(model)
    assert not (seen or noted or appended or model.of_the_class or vars(model.local))
    assert model.bytes == b"\0" and model.remember("later") == "later"


def test_a_large_array_is_not_written_to():
    def count(self, x):
        self.counts[0] += 1
        return x

    assert not int4(language(count, counts=numpy.zeros(1 << 24))).counts[0]


def test_a_cached_method_forgets_the_pass(run):
    model = language(lambda self, x: x * self.ones()).bfloat16()
    type(model).ones = functools.cache(lambda self: torch.ones_like(self.gain))
    assert run(model).ones().dtype == torch.bfloat16


def test_a_message_that_is_logged_once_is_not_used_up(run, caplog, monkeypatch):
    once = functools.cache(lambda self, message: self.warning(message))
    monkeypatch.setattr(logging.Logger, "once", once, raising=False)
    model = run(language(lambda _, x: logging.getLogger("model").once("careful") or x))
    assert not caplog.messages
    model(tokens(2)), model(tokens(2))
    assert caplog.messages == ["careful"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_script_module_is_not_run():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    with pytest.warns(UserWarning, match="no weight was quantized"):
        int4(model, calibration=torch.randn(5, 4))
    assert model.state_dict()["1.num_batches_tracked"] == 0


def test_it_runs_in_evaluation_mode(run):
    dropping = language(lambda self, x: self.drop(x), drop=nn.Dropout(0.9))
    assert same(values(run(dropping)), values(run(Language())))


def test_the_users_hooks_neither_fire_nor_change(run):
    model, fired = Language(), []
    handle = model.up.register_forward_hook(lambda *_: fired.append("after"))
    model.up.register_forward_pre_hook(lambda *_: fired.append("before"))
    with register_module_forward_hook(lambda *_: fired.append("global")):
        run(model)
        assert not fired
        handle.remove()
        model.up(torch.ones(WIDTH))
    model.gate(torch.ones(WIDTH))
    assert fired == ["before", "global"]


def test_hooks_that_compute_a_weight_run(run):
    def pruned(is_stale):
        model = language(lambda self, x: self.first(x), first=nn.Linear(WIDTH, WIDTH))
        prune.l1_unstructured(model.first, "weight", 0.5)
        if is_stale:
            model.first.weight = torch.zeros(WIDTH, WIDTH)
        return model

    stale = run(pruned(True))
    assert same(values(stale), values(run(pruned(False)))) and not stale.first.weight.any()


class Tapped(Language):
    def __init__(self):
        super().__init__()
        self.taps = {}
        self.embed.register_forward_hook(lambda _, __, x: self.taps.update(embedded=x))

    def add_hook(self, callback):
        self.up.register_forward_hook(lambda _, __, x: callback(x))

    def within(self, x):
        return x + self.taps["embedded"]


def test_hooks_that_the_model_made_for_itself_run(run, capsys):
    model = Tapped()
    model.add_hook(lambda x: print("fired"))
    assert not run(model).taps and not capsys.readouterr().out


def test_a_half_type_that_the_model_holds_is_widened_too(run):
    def within(self, x):
        return self.conv(x.to(self.kind).mT).mT

    run(language(within, kind=torch.bfloat16, conv=nn.Conv1d(WIDTH, WIDTH, 1)).bfloat16())


def noisy():
    return language(lambda _, x: x + torch.randn(WIDTH) + random.random() + numpy.random.rand())


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), repr(numpy.random.get_state())


def test_random_numbers_are_seeded_and_the_users_are_kept(run):
    results = []
    for seed in (1, 2):
        model = noisy()
        torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
        before = random_state()
        results.append(values(run(model)))
        assert random_state() == before
    assert same(*results)


MODES = {
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "strict": rt.strict,
}


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_mode_changes_nothing(run, mode):
    expected, model = values(run(noisy())), noisy()
    with MODES[mode]():
        run(model)
    assert same(values(model), expected)


@pytest.mark.parametrize("examples", [None, tokens(4, 9)])
def test_a_default_device_changes_nothing(examples):
    expected, model = values(int4(noisy(), calibration=examples)), noisy()
    with torch.device("meta"):
        int4(model, calibration=examples)
        assert torch.empty(1).is_meta
    assert same(values(model), expected)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_profile_does_not_see_it(run, device):
    profiles = []
    for quantize in (run, lambda model: int4(model)):
        model = Language() if quantize is run else language(lambda *_: 1 / 0)
        rt.accelerate(model, device)
        with rt.profile() as profile:
            quantize(model)
        profiles.append((profile.native, profile.fallback, profile.bytes_to_device))
    assert profiles[0] == profiles[1]


def test_only_other_threads_warn_log_and_fire_hooks_meanwhile(run, caplog):
    fired = []

    def speak(name):
        warnings.warn(name, stacklevel=1)
        logging.getLogger("model").error(name)
        nn.Identity()(name)

    def within(_, x):
        speak("this")
        (other := threading.Thread(target=speak, args=["other"])).start()
        other.join()
        return x

    with (
        pytest.warns(UserWarning) as caught,
        register_module_forward_hook(lambda _, args, result: fired.append(result)),
    ):
        filters = list(warnings.filters)
        run(language(within))
        assert warnings.filters == filters
        speak("later")
    for heard in ([str(x.message) for x in caught], caplog.messages, fired):
        assert set(heard) == {"other", "later"}


def test_a_captured_model_counts_no_call(run):
    model = run(rt.accelerate(Language(), compile=True))
    assert rt.explain(model) == rt.explain(run(Language(), compile=True))


def test_a_compiled_model_compiles_nothing(run):
    graphs = []
    run(torch.compile(Language(), backend=lambda graph, _: graphs.append(graph) or graph))
    assert not graphs


def test_an_interrupt_leaves_the_model_as_it_was(run):
    def interrupt(self, x):
        self.gain.zero_()
        raise KeyboardInterrupt

    model = language(interrupt)
    before, state = values(model), random_state()
    with contextlib.suppress(KeyboardInterrupt):
        run(model)
    assert same(values(model), before) and random_state() == state and model.training
    assert {type(x) for x in model.parameters()} == {nn.Parameter}

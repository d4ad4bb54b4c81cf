"""Ctrl-C at any point of a change to a model or a file leaves it as it was, or changed whole."""

import copy
import gc
import signal
import threading
import time

import pytest
import torch
from common import assert_equal, plain
from safetensors.torch import save_file
from weights.offloaded.support import files_in, on_meta
from weights.quantized.support import TOKENS, Network, assert_near, dequantized, formats, network

import remotetensor as rt
from reliability.support import interrupt_everywhere
from remotetensor.model import transaction

SETTINGS = [
    {},
    {"device": "npu"},
    {"weights": "int4"},
    {"max_memory": 16_000},
    {"device": "npu", "weights": "int8", "max_memory": 9_000},
]
each_setting = pytest.mark.parametrize("settings", SETTINGS, ids=str)


def contents(model):
    return {name: plain(value).clone() for name, value in model.state_dict().items()}


def forms(model):
    return [
        (type(x), getattr(x, "remote_device", None), x.requires_grad)
        for x in (*model.parameters(), *model.buffers())
    ] + [len(module._state_dict_hooks) for module in model.modules()]


def assert_is_one_of(model, *states):
    """It is whole, it runs, and `restore` gives back a model that can be trained."""
    values = contents(model)
    assert any(all(torch.equal(values[name], state[name]) for name in state) for state in states)
    assert model.head.weight is model.embed.weight
    with torch.no_grad():
        actual = model(TOKENS)
        assert_near(actual, (restored := dequantized(model))(TOKENS))
    assert all(type(p) is torch.nn.Parameter and p.requires_grad for p in restored.parameters())


@each_setting
def test_accelerate(settings, points):
    finished = rt.accelerate(network(), **settings)
    before, after = contents(network()), contents(finished)

    def prepare():
        model = network()
        parameters = list(map(id, model.parameters()))

        def check():
            assert forms(model) in (forms(network()), forms(finished))
            assert_is_one_of(model, before, after)
            rt.accelerate(model, **settings)
            assert_equal(contents(model), after)
            assert list(map(type, model.parameters())) == list(map(type, finished.parameters()))
            assert formats(model) == formats(finished)
            assert list(map(id, model.parameters())) == parameters  # An optimizer may hold them.

        return lambda: rt.accelerate(model, **settings), check

    interrupt_everywhere(prepare, points)


@each_setting
def test_restore(settings, points):
    def prepare():
        model = rt.accelerate(network(), **settings)
        before, was = contents(model), forms(model)

        def check():
            assert forms(model) in (was, forms(network()))
            assert_is_one_of(model, before)
            assert {type(p) for p in rt.restore(model).parameters()} == {torch.nn.Parameter}

        return lambda: rt.restore(model), check

    interrupt_everywhere(prepare, points)


def test_a_move_keeps_views_tied(points):
    def prepare():
        model, values = torch.nn.Module(), torch.arange(12.0)
        model.register_buffer("whole", values.clone())
        model.register_buffer("tail", model.whole[6:])
        outside = model.whole[2:4]

        def check():
            assert type(model.whole) is type(model.tail)
            model.whole.add_(1)
            assert_equal([model.tail.cpu(), outside.cpu()], [values[6:] + 1, values[2:4] + 1])

        return lambda: rt.accelerate(model, "npu"), check

    interrupt_everywhere(prepare, points)


def test_a_checkpoint_fills_all_of_a_model_or_none(tmp_path, points):
    class Tying(Network):
        def tie_weights(self):
            self.head.weight = self.embed.weight

    save_file({k: x.clone() for k, x in contents(network()).items()}, path := tmp_path / "model")

    def prepare():
        model = on_meta(Tying)
        model.gain = network().gain
        held = list(model.parameters())

        def check():
            assert list(map(id, model.parameters())) == list(map(id, held))
            assert len({parameter.is_meta for parameter in held}) == 1
            assert_is_one_of(rt.accelerate(model, **options), contents(network()))

        return lambda: rt.accelerate(model, **options), check

    options = {"checkpoint": path, "max_memory": 16_000}
    interrupt_everywhere(prepare, points)


def test_offloading_leaves_no_file_behind(tmp_path, points):
    def prepare():
        models = [network()]

        def action():
            rt.accelerate(models[0], max_memory=16_000, offload_dir=tmp_path)

        return action, lambda: rt.restore(models.pop())

    interrupt_everywhere(prepare, points)
    gc.collect()
    # A press just as a file opens or closes can lose its descriptor, but never with data in it.
    assert not list(tmp_path.iterdir()) and not any(x.stat().st_size for x in files_in(tmp_path))


def test_save_leaves_the_old_file_or_the_new(tmp_path, points):
    path, model = tmp_path / "model.safetensors", rt.accelerate(network(1), weights="int8")
    rt.save(model, path)
    new = path.read_bytes()

    def prepare():
        path.write_bytes(b"the old file")

        def check():
            assert path.read_bytes() in (b"the old file", new)
            assert list(tmp_path.iterdir()) == [path]

        return lambda: rt.save(model, path), check

    interrupt_everywhere(prepare, points)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_load_leaves_all_the_old_weights_or_all_the_new(weights, tmp_path, points):
    saved, template = rt.accelerate(network(1), weights=weights), network()
    rt.save(saved, tmp_path / "model.safetensors")

    def prepare():
        model = copy.deepcopy(template)
        return (
            lambda: rt.load(model, tmp_path / "model.safetensors", "npu"),
            lambda: assert_is_one_of(model, contents(template), contents(saved)),
        )

    interrupt_everywhere(prepare, points)


def pressing_in(monkeypatch, owner, name):
    """Has a function press Ctrl-C three times, on whichever thread it runs, and then go on."""
    real = getattr(owner, name)

    def pressing(*args):
        for _ in range(3):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.01)  # Presses that come together count as one.
        return real(*args)

    monkeypatch.setattr(owner, name, pressing)


def test_presses_during_the_commit_wait_for_it(monkeypatch):
    model, finished = network(), rt.accelerate(network(), weights="int8")
    pressing_in(monkeypatch, transaction, "become")
    with pytest.raises(KeyboardInterrupt):
        rt.accelerate(model, weights="int8")
    assert forms(model) == forms(finished)
    assert_is_one_of(model, contents(finished))


def test_presses_during_the_rollback_wait_for_it(monkeypatch):
    model = rt.accelerate(network(), "npu")
    before = forms(model), contents(model)
    pressing_in(monkeypatch, transaction, "_move_back")
    with pytest.raises(KeyboardInterrupt):
        rt.accelerate(model, weights="int8", max_memory=100)
    assert_equal((forms(model), contents(model)), before)


def test_a_process_that_can_start_no_thread_still_commits(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    assert len(formats(rt.accelerate(network(), weights="int8"))) == 4


def test_the_signal_handler_stays_the_users(monkeypatch):
    presses = []
    signal.signal(signal.SIGINT, lambda *_: presses.append(True))
    pressing_in(monkeypatch, transaction.Transaction, "move")
    rt.accelerate(network())
    assert len(presses) == 3

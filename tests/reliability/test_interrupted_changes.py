"""Ctrl-C at any point of a change to a model or a file loses nothing."""

import copy
import gc
import signal

import pytest
import torch
from common import assert_equal, plain
from weights.offloaded.support import files_in
from weights.quantized.support import TOKENS, assert_near, dequantized, formats, network

import remotetensor as rt
from reliability.support import interrupt_everywhere
from remotetensor.weights.quantized import kernels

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
        before = contents(model)

        def check():
            assert_is_one_of(model, before)
            assert {type(p) for p in rt.restore(model).parameters()} == {torch.nn.Parameter}

        return lambda: rt.restore(model), check

    interrupt_everywhere(prepare, points)


def test_offloading_leaves_no_file_behind(tmp_path, points):
    def prepare():
        models = [network()]

        def action():
            rt.accelerate(models[0], max_memory=16_000, offload_dir=tmp_path)

        return action, lambda: rt.restore(models.pop())

    interrupt_everywhere(prepare, points)
    gc.collect()
    assert not list(tmp_path.iterdir()) and not files_in(tmp_path)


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


def test_quantizing_stops_at_the_next_weight(monkeypatch):
    quantize_rows, calls = kernels.quantize_rows, []

    def pressing(*args):
        calls.append(signal.raise_signal(signal.SIGINT))
        return quantize_rows(*args)

    monkeypatch.setattr(kernels, "quantize_rows", pressing)
    model = network()
    with pytest.raises(KeyboardInterrupt):
        rt.accelerate(model, weights="int8")
    assert len(calls) == 1
    assert {type(p) for p in model.parameters()} == {torch.nn.Parameter}

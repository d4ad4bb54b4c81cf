"""Ctrl-C at any point of a write to a quantized or offloaded weight leaves it done or undone."""

import signal
import threading

import pytest
import torch
from common import assert_equal, plain, randn
from torch import nn
from weights.quantized.support import assert_near

import remotetensor as rt
from reliability.support import interrupt_everywhere
from remotetensor.weights import identity
from remotetensor.weights.offloaded.files import Mapping

pytestmark = pytest.mark.filterwarnings("ignore:a quantized weight was given")

X, NOISE = randn(3, 32), randn(32, 32, seed=1)


def load(layer):
    with torch._C._InferenceMode(False):  # It mends torch's own `no_grad`, if that is cut short.
        layer.load_state_dict({"weight": NOISE})


SETTINGS = {
    "quantized": {"weights": "int4"},
    "offloaded": {"max_memory": 4096},
    "both": {"weights": "int8", "max_memory": 2048},
}
WRITES = {
    "a load": load,
    "an update that widens": lambda layer: layer.weight.add_(NOISE, alpha=1e-4),
    "a row of its data": lambda layer: layer.weight.data[3].add_(NOISE[0]),
    "new data": lambda layer: setattr(layer.weight, "data", NOISE.double()),
}


def layers(setting):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3)))
    return rt.accelerate(model.requires_grad_(False), **SETTINGS[setting])


def values_of(weight):
    return plain(weight.detach().clone())


def assert_is_whole(layer, weight, *states):
    values = values_of(layer.weight)
    assert any(x.dtype == values.dtype and torch.equal(x, values) for x in states)
    assert layer.weight is weight and isinstance(weight, nn.Parameter)
    x = X.to(values.dtype)
    assert_near(layer(x).float(), (x @ values.T).float())
    weight.zero_()
    assert not layer(x).any()


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_write_is_done_or_undone(setting, write, points):
    finished = layers(setting)[1]
    assert isinstance(finished.weight, rt.QuantizedWeight | rt.OffloadedWeight)
    before = values_of(finished.weight)
    WRITES[write](finished)
    after = values_of(finished.weight)

    def prepare():
        layer = layers(setting)[1]
        weight, view = layer.weight, layer.weight.T

        def check():
            if write != "new data":
                assert_equal(values_of(view).T, values_of(weight))
            assert_is_whole(layer, weight, before, after)

        return lambda: WRITES[write](layer), check

    interrupt_everywhere(prepare, points // 2)


def press_after(patch, owner, name):
    """On whichever thread that function runs."""
    real = getattr(owner, name)

    def pressing(*args):
        result = real(*args)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return result

    patch.setattr(owner, name, pressing)


def test_a_press_while_a_weight_changes_its_class_waits_for_that(monkeypatch):
    layer, finished = (layers("quantized")[1] for _ in range(2))
    weight = layer.weight
    WRITES["an update that widens"](finished)
    press_after(monkeypatch, identity, "standing_in")
    with pytest.raises(KeyboardInterrupt):
        WRITES["an update that widens"](layer)
    assert type(weight) is rt.RemoteTensor
    assert_is_whole(layer, weight, values_of(finished.weight))


def test_a_press_while_a_weight_moves_in_its_file_leaves_its_aliases_with_it(monkeypatch):
    layer = layers("offloaded")[1]
    entry = layer.state_dict()["weight"]
    press_after(monkeypatch, Mapping, "point_at")
    with pytest.raises(KeyboardInterrupt):
        layer.weight.copy_(NOISE)
    assert_equal([entry.clone(), values_of(layer.weight)], [NOISE, NOISE])

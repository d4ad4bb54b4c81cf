"""An `accelerate`, a `load` or a `restore` that fails leaves the model bit for bit as it was."""

import itertools

import pytest
import torch
from common import assert_equal, randn
from torch import nn
from weights.offloaded.support import stack

import remotetensor as rt
from remotetensor.core import moving

STARTS = {
    "plain": None,
    "cpu": {},
    "npu": {"device": "npu"},
    "int8": {"weights": "int8"},
    "int8 on the npu": {"device": "npu", "weights": "int8"},
    "offloaded": {"max_memory": 60_000},
    "offloaded on the npu": {"device": "npu", "max_memory": 60_000},
}
each_start = pytest.mark.parametrize("start", STARTS)
each_device = pytest.mark.parametrize("device", ["cpu", "npu"])


def started(start):
    model = stack(6)
    return model if STARTS[start] is None else rt.accelerate(model, **STARTS[start])


@torch.no_grad()
def described(model):
    tensors = [
        (id(p), type(p), p.requires_grad, getattr(p, "remote_device", None), p.cpu().clone())
        for p in model.parameters()
    ]
    hooks = [len(module._state_dict_hooks) for module in model.modules()]
    return tensors, hooks, model(randn(2, 64)).cpu().clone()


@each_start
@each_device
@pytest.mark.parametrize("fault", ["budget", "folder", "pattern", "nan"])
def test_accelerate(start, device, fault, tmp_path):
    model, file = started(start), tmp_path / "file"
    file.touch()
    if fault == "nan":
        model.append(nn.Linear(64, 64).requires_grad_(False))[-1].weight[0, 0] = torch.nan
    error, options = {
        "budget": (rt.BudgetError, {"max_memory": 1000}),
        "folder": (OSError, {"max_memory": 9000, "offload_dir": file / "folder"}),
        "pattern": (ValueError, {"weights": {"*": "int4", "absent": None}}),
        "nan": (ValueError, {}),
    }[fault]
    before = described(model)
    with pytest.raises(error):
        rt.accelerate(model, device, **{"weights": "int4"} | options)
    assert_equal(described(model), before)


@each_start
@each_device
@pytest.mark.parametrize("options", [{}, {"weights": "int4"}, {"max_memory": 40_000}], ids=str)
def test_accelerate_without_memory_at_any_point(start, device, options):
    for nth in range(1, 1000, 3):
        model = started(start)
        before = described(model)
        try:
            with rt.testing.fail_allocation(nth, device):
                rt.accelerate(model, device, **options)
            break
        except torch.OutOfMemoryError:
            pass
        assert_equal(described(model), before)
    assert model[0].weight.remote_device.startswith(device)


@each_start
@pytest.mark.parametrize("weights", [None, "int8"])
def test_load(start, weights, tmp_path):
    other = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    rt.save(rt.accelerate(other, weights=weights), tmp_path / "model")
    model = started(start)
    before = described(model)
    with pytest.raises(rt.BudgetError):
        rt.load(model, tmp_path / "model", max_memory=1000)
    assert_equal(described(model), before)


@pytest.mark.parametrize("start", list(STARTS)[1:])
@pytest.mark.parametrize("successes", [0, 3])
def test_restore(start, successes, monkeypatch):
    model, real, calls = started(start), moving._Span.copy_to, itertools.count()
    if "int8" in start:
        with pytest.warns(UserWarning, match="wider"):
            model[0].weight.data.add_(1e-4)  # It is now a float that is held frozen.

    def failing(*args):
        if next(calls) == successes:
            raise MemoryError
        return real(*args)

    before = described(model)
    monkeypatch.setattr(moving._Span, "copy_to", failing)
    with pytest.raises(MemoryError):
        rt.restore(model)
    assert_equal(described(model), before)
    assert all(type(p) is nn.Parameter and p.requires_grad for p in rt.restore(model).parameters())


def test_the_device_is_left_as_empty_as_it_was():
    model = started("plain")
    with rt.testing.no_leaks("npu"), rt.testing.fail_allocation(8), pytest.raises(RuntimeError):
        rt.accelerate(model, "npu", weights="int4")


def test_a_model_on_the_meta_device_stays_there(tmp_path):
    import safetensors.torch

    safetensors.torch.save_file(stack(6).state_dict(), path := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = stack(6)
    with pytest.raises(rt.BudgetError):
        rt.accelerate(model, checkpoint=path, max_memory=1000)
    assert all(type(p) is nn.Parameter and p.is_meta for p in model.parameters())


def test_quantizing_on_a_full_device_takes_the_room_of_the_floats():
    with rt.npu.configure(memory=110_000):
        model = rt.accelerate(stack(6), "npu", max_memory=105_000)
        rt.accelerate(model, weights="int8")
        assert all(type(layer.weight) is rt.QuantizedWeight for layer in model)

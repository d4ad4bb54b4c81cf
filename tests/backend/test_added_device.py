"""A device that the package has never heard of works through the `Device` interface alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_equal, gradients, mlp, randn, run_script
from torch import nn

import remotetensor as rt
from remotetensor import backend
from remotetensor.backend import registry

CAPACITY = 1 << 22

for index in range(2):
    backend.native.add_device(f"toy:{index}", bytearray(CAPACITY), ["linear", "add", "relu"])


class Toy(backend.Device):
    kind = "toy"
    is_mapped = True

    def __init__(self, index):
        super().__init__(index)
        self.fallbacks, self.prefetches = [], []

    @classmethod
    def count(cls):
        return 2

    def record_fallback(self, size, multiply_adds):
        self.fallbacks.append(size)

    def prefetch(self, size, fill):
        self.prefetches.append(size)
        return super().prefetch(size, fill)


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setattr(registry, "_kinds", dict(registry._kinds))
    backend.register(Toy)
    device = backend.get_device("toy")
    device.fallbacks.clear()
    device.prefetches.clear()
    return device


def test_it_is_listed_and_named():
    assert rt.devices()[-2:] == ["toy:0", "toy:1"]
    assert rt.ones(2, device="toy").remote_device == "toy:0"
    with pytest.raises(ValueError, match=r"no device 'toy:2'.*'toy:1'"):
        rt.ones(2, device="toy:2")


def test_it_says_beforehand_what_it_supports(toy):
    assert toy.supports("linear")
    assert not toy.supports("tanh")
    assert "no kernel" in toy.supports("tanh").reason


def test_its_memory_is_counted_and_runs_out():
    before = rt.memory_stats("toy").allocated
    held = rt.empty(1024, device="toy")
    assert rt.memory_stats("toy").allocated - before == held.nbytes
    with pytest.raises(torch.OutOfMemoryError, match="toy:0"):
        rt.empty(CAPACITY, device="toy")


def test_tensors_move_to_it_from_it_and_between_devices():
    x = randn(3, 4)
    moved = rt.RemoteTensor.from_torch(x)
    for name in ("toy:0", "toy:1", "npu:0", "toy:0", "cpu"):
        moved = moved.to(name)
        assert moved.remote_device == name
        assert_equal(moved, x)


def test_it_runs_its_own_operations_and_torch_runs_the_rest(toy):
    x = randn(3, 4)
    resident = rt.RemoteTensor.from_torch(x, "toy")
    with rt.profile() as profile:
        result = torch.tanh(resident + resident)
    assert (profile.native, profile.fallback) == ({"add": 1}, {"tanh": 1})
    assert list(profile.reasons["tanh"]) == [toy.supports("tanh").reason]
    assert toy.fallbacks == [2 * x.nbytes]
    assert result.remote_device == "toy:0"
    assert_equal(result, torch.tanh(x + x))


@pytest.mark.parametrize("other", ["toy:1", "npu:0"])
@pytest.mark.parametrize("function", [torch.add, torch.mul])
def test_its_tensors_do_not_mix_with_another_devices(function, other):
    with pytest.raises(RuntimeError, match="on the same device"):
        function(rt.ones(2, device="toy"), rt.ones(2, device=other))


def test_a_model_trains_on_it_and_comes_back():
    reference, x = mlp(), randn(5, 8)
    model = rt.accelerate(copy.deepcopy(reference), "toy")
    with rt.profile() as profile:
        model(x).sum().backward()
    reference(x).sum().backward()
    assert profile.native["linear"] == 2
    assert {gradient.remote_device for gradient in gradients(model)} == {"toy:0"}
    assert_close(gradients(model), gradients(reference))
    assert_equal(rt.restore(model)(x), reference(x))


@torch.no_grad()
def test_a_quantized_model_runs_on_it():
    layer, x = nn.Sequential(nn.Linear(128, 128)), randn(5, 128)
    rt.accelerate(layer, "toy", weights="int8")
    weight, bias = layer[0].weight, layer[0].bias
    assert isinstance(weight, rt.QuantizedWeight)
    result = layer(x)
    assert weight.remote_device == result.remote_device == "toy:0"
    assert_close(result, F.linear(x, weight.dequantize().cpu(), bias.cpu()), atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_model_larger_than_its_budget_streams_through_it(toy):
    reference, x = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))), randn(5, 128)
    model = rt.accelerate(copy.deepcopy(reference), "toy", max_memory=300_000)
    for _ in range(2):
        assert_close(model(x), reference(x))
    assert toy.prefetches


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: rt.trace(model, x),
        lambda model, x: torch.compile(model, backend="remotetensor"),
    ],
    ids=["trace", "compile"],
)
@torch.no_grad()
def test_graphs_run_on_it(capture):
    reference, x = mlp(), rt.RemoteTensor.from_torch(randn(5, 8), "toy")
    graph = capture(rt.accelerate(copy.deepcopy(reference), "toy"), x)
    graph(x)
    with rt.profile() as profile:
        result = graph(x)
    assert profile.native
    assert result.remote_device == "toy:0"
    assert_close(result, reference(x.cpu()))


@pytest.mark.slow
def test_it_can_be_torchs_device():
    printed = run_script("""
        import torch
        from remotetensor import backend
        from remotetensor.testing.simulation.mapped.devices import device_mode

        @backend.register
        class Toy(backend.Device):
            kind, is_mapped = "toy", True

        backend.native.add_device("toy:0", bytearray(1 << 16), ["add"])
        with device_mode(Toy):
            x = torch.ones(2, device="toy")
            print((x + x).device, (x + x).tolist())
            try:
                x + torch.ones(2)
            except RuntimeError as error:
                print(error)
    """)
    assert printed.startswith("toy:0 [2.0, 2.0]\nExpected all tensors to be on the same device")

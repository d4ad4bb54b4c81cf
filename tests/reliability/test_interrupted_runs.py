"""Ctrl-C at any point of a computation is raised, leaves nothing on, and harms no later run."""

import copy

import pytest
import torch
from common import assert_close, convnet, gradients, mlp, randn, remote
from weights.offloaded.support import tiny_llama
from weights.quantized.support import TOKENS, dequantized, network

import remotetensor as rt
from reliability.support import interrupt_everywhere, on_another_thread

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
each_device = pytest.mark.parametrize("device", ["cpu", "npu"])


def interrupt_and_repeat(run, expected, points, compare=None):
    def check():
        actual = on_another_thread(run)
        compare(actual, expected) if compare else assert_close(actual, expected, **CLOSE)

    interrupt_everywhere(lambda: (run, check), points)


@each_device
def test_eager_calls(device, points):
    def compute(x):
        y = (x @ x.t()).softmax(-1).erfinv().t().reshape(-1)
        grown = torch.add(y, 1, out=x.new_empty(0)).resize_(30)[:25]
        return torch.cat([grown, x[:0].sum(1), y.sort().values]).cpu()

    x = randn(5, 4) / 4
    interrupt_and_repeat(lambda: compute(remote(x, device)), compute(x), points)


@each_device
def test_training(device, points):
    reference, x = convnet(), randn(2, 3, 8, 8)
    model = rt.accelerate(copy.deepcopy(reference), device)

    def step(model):
        model.zero_grad()
        model(x).square().sum().backward()
        return gradients(model)

    interrupt_and_repeat(lambda: step(model), step(reference), points)


@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "int8"},
        {"weights": "int4", "device": "npu"},
        {"max_memory": 16_000},
        {"max_memory": 28_000, "device": "npu"},
        {"max_memory": 9_000, "device": "npu", "weights": "int8"},
    ],
    ids=str,
)
def test_quantized_and_offloaded_weights(settings, points):
    model = rt.accelerate(network().requires_grad_(False), **settings)
    assert any(isinstance(p, rt.OffloadedWeight | rt.QuantizedWeight) for p in model.parameters())

    def run(model):
        model.norm.weight.requires_grad_().grad = None
        model.gain.requires_grad_().grad = None
        model(TOKENS).square().sum().backward()
        return torch.cat([model.gain.grad.cpu(), (model.up.weight[3] * 2).cpu()])

    def compare(actual, expected):
        assert_close(actual, expected, rtol=2e-2, atol=2e-3 * float(expected.abs().max()))

    interrupt_and_repeat(lambda: run(model), run(dequantized(model)), points, compare)


@pytest.mark.parametrize("settings", [{"weights": "int8"}, {"max_memory": 16_000}], ids=str)
def test_a_write_to_such_a_weight_is_whole_or_absent(settings, points):
    model = rt.accelerate(network(), **settings)
    weight = model.up.weight
    assert isinstance(weight, rt.OffloadedWeight | rt.QuantizedWeight)

    def prepare():
        before = weight.to_torch()

        def check():
            after = weight.to_torch()
            assert torch.equal(after, before) or torch.allclose(after, -before, atol=2e-3)

        return lambda: weight.data.neg_(), check

    interrupt_everywhere(prepare, points)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"device": "npu", "max_memory": 200_000}], ids=str)
def test_generate(settings):
    def generate(model):
        with torch.no_grad():
            return model.generate(TOKENS[:1], max_new_tokens=2, do_sample=False).cpu()

    reference = tiny_llama()
    model = rt.accelerate(copy.deepcopy(reference), **settings)
    with torch.no_grad():  # `generate` turns gradients off by torch's means, which Ctrl-C can beat.
        interrupt_and_repeat(lambda: generate(model), generate(reference), 20)


@each_device
def test_running_a_graph(device, points):
    model, x = mlp().requires_grad_(False), randn(3, 8)

    def function(x):
        return model(model(x).tanh().erfinv().repeat(1, 2))

    traced = rt.trace(function, x, device=device)
    interrupt_and_repeat(lambda: traced(x), function(x), points)


@pytest.mark.parametrize("freeze", [False, True])
def test_tracing(freeze, points):
    class Caching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 4).requires_grad_(False)

        def forward(self, x):
            self.latest = self.layer(x).tanh()
            return self.latest * self.layer.bias.exp()

    model, x = Caching(), randn(3, 8)
    expected = copy.deepcopy(model)(x)

    def prepare():
        traced = copy.copy(template)  # It has traced nothing yet.

        def check():
            assert not hasattr(model, "latest")
            assert_close(on_another_thread(lambda: traced(x)), expected, **CLOSE)

        return lambda: traced(x), check

    template = rt.trace(model, x, freeze=freeze)
    interrupt_everywhere(prepare, points)

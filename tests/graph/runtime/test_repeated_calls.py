"""Nothing that one call does, and no change between calls, may spoil a later call."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn
from torch import nn

import remotetensor as rt
from graph.support import assert_like_torch, compiled

WEIGHT, BIASES = randn(16, 8), randn(4, 16)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def accumulate(x):
    total = torch.ones(4, 8) * 2
    total[0] += x[0]
    return [total + x]


FUNCTIONS = {
    "a constant": lambda x: [x + 1, torch.ones(3, 3) * 2],
    "a reduced constant": lambda x: [x + 1, (torch.ones(3, 3) * 2).sum(-1)],
    "a function of a weight": lambda x: [x + 1, WEIGHT * 2],
    "a written constant": accumulate,
    "an integer scan in place": lambda x: [(x.int() * 2).cumsum_(1)],
    "a matrix of biases": lambda x: [
        F.linear(x.view(2, 2, 8).view(4, 8), WEIGHT, BIASES).view(2, 2, 16)
    ],
    "a vector of weights": lambda x: [F.linear(x[:1].view(-1, 8), WEIGHT[0]).view(1, 1)],
}
WAYS = {
    "traced": rt.trace,
    "frozen": lambda function, x: rt.trace(function, x, freeze=True),
    "compiled": lambda function, x: compiled(function),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_call_is_unaffected_by_the_last_one_and_its_results(name, way):
    x = randn(4, 8)
    run = WAYS[way](FUNCTIONS[name], x)
    for result in run(x):
        result.zero_()
    assert_like_torch(run, FUNCTIONS[name], x)


def test_a_returned_view_does_not_expose_a_frozen_weight():
    x = randn(4, 8)
    run = rt.trace(lambda x: (x @ WEIGHT.T, WEIGHT[0]), x, freeze=True)
    run(x)[1].zero_()
    assert_close(run(x), (x @ WEIGHT.T, WEIGHT[0]), rtol=1e-4, atol=1e-4)


def test_an_earlier_view_of_a_written_buffer_is_not_frozen():
    buffer = torch.zeros(8)
    head = buffer[:4]

    def count(x):
        buffer.add_(1)
        return x + head

    run = rt.trace(count, torch.zeros(4), freeze=True)
    assert [run(torch.zeros(4))[0].item() for _ in range(2)] == [1, 2]


def swap_hook(module):
    module.handle.remove()
    module.register_forward_hook(lambda module, inputs, output: output * 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "bias", nn.Parameter(torch.ones(8))),
        lambda module: module.to(memory_format=torch.channels_last),
        swap_hook,
    ],
)
def test_a_changed_module_is_traced_again(change):
    module, x = nn.Conv2d(3, 8, 3, bias=False), randn(2, 3, 6, 6)
    module.handle = module.register_forward_hook(lambda module, inputs, output: output * 2)
    run = rt.trace(module, x)
    change(module)
    assert_like_torch(run, module, x)
    assert run.traces == 2


def test_folded_constants_follow_the_default_dtype():
    def thirds(index):
        return index * (torch.ones(3) / 3)

    run = rt.trace(thirds, torch.arange(3))
    torch.set_default_dtype(torch.float64)
    try:
        assert_like_torch(run, thirds, torch.arange(3), rtol=1e-12, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_tracing_leaves_no_proxy_in_a_modules_cache():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = {}

        def forward(self, x):
            return x + self.cache.setdefault(len(x), torch.arange(len(x)))

    module = Caching()
    run = rt.trace(module, torch.ones(3))
    assert module.cache == {}
    assert run(torch.ones(3)).tolist() == module(torch.ones(3)).tolist() == [1, 2, 3]


def test_a_storage_offset_is_not_guessed():
    with pytest.raises(rt.GraphError, match="storage_offset"):
        rt.trace(lambda x: x + x.storage_offset(), torch.ones(4)[1:])

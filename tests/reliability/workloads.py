"""Pieces of work in random shapes and places. Each checks its result, or runs out of memory."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from common import assert_close, assert_equal, convnet, mlp, plain, relative_error, remote
from torch import nn
from weights.quantized.support import TOKENS, dequantized, network

import remotetensor as rt
from remotetensor.testing.checks import CASES

DEVICES = ("cpu", "npu:0", "npu:1")
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def values(chance, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(chance.getrandbits(32)))


def size(chance, largest):
    """Small sizes are the commonest, and the large ones are split among threads."""
    return int(largest ** chance.random()) + chance.randrange(2)


def _linear(chance):
    rows, cols, depth = (size(chance, 400) for _ in range(3))
    return F.linear, [(rows, depth), (cols, depth), (cols,)]


def _convolution(chance):
    channels, side, taps = size(chance, 32), 3 + size(chance, 32), chance.choice([1, 3])
    groups = chance.choice([1, channels])
    shapes = [(size(chance, 3), channels, side, side), (channels, channels // groups, taps, taps)]
    return lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1, groups=groups), 2), shapes


def _attention(chance):
    heads, features, keys = size(chance, 4), size(chance, 64), size(chance, 200)
    shapes = [(1, heads, length, features) for length in (size(chance, 100), keys, keys)]
    return F.scaled_dot_product_attention, shapes


def _rows(chance):
    shape = (size(chance, 600), 3 + size(chance, 600))
    return lambda x, y: F.layer_norm(x * y.sigmoid(), shape[1:]).softmax(0).sum(1), [shape, shape]


def _with_fallbacks(chance):
    shape = (size(chance, 200), size(chance, 200))
    return lambda x, y: torch.cat([x.t().reshape(-1), y.sinc().flatten()]).flip(0), [shape, shape]


def eager(chance):
    make = chance.choice([_linear, _convolution, _attention, _rows, _with_fallbacks])
    (function, shapes), device = make(chance), chance.choice(DEVICES)
    operands = [values(chance, *shape) for shape in shapes]
    ours = [remote(x, device) for x in operands]
    if make is not _convolution and chance.random() < 0.4:  # A near tie may pool either way.
        operands, ours = ([x.requires_grad_() for x in xs] for xs in (operands, ours))
    actual, expected = function(*ours), function(*operands)
    assert actual.remote_device == device
    assert_close(actual, expected, **CLOSE)
    if expected.requires_grad:
        actual.sin().sum().backward()
        expected.sin().sum().backward()
        assert_close([x.grad for x in ours], [x.grad for x in operands], rtol=1e-2, atol=1e-2)


def any_kernel(chance):
    case = chance.choice(CASES)
    assert case.failure(chance.choice(case.dtypes)) is None


# Doing any of these twice gives another result.
IN_PLACE = {
    "add_": lambda x, y: x.add_(y, alpha=2),
    "add_ of another dtype": lambda x, y: x.add_(y.double()),
    "sub_ of a transpose": lambda x, y: x.t().sub_(y.t().contiguous()),
    "out=": lambda x, y: torch.mul(x, y, out=x),
    "addmm_": lambda x, y: x.addmm_(y, y[: y.size(1)]),
    "addmm with out=": lambda x, y: torch.addmm(x, y, y[: y.size(1)], out=x),
    "cumsum_": lambda x, y: x.cumsum_(0),
    "softmax with out=": lambda x, y: torch.softmax(x, 1, out=x),
    "silu": lambda x, y: F.silu(x, inplace=True),
    "a fallback": lambda x, y: x.sinc_(),
    "an indexed add": lambda x, y: x.index_add_(0, torch.arange(len(x)), y),
    "batch norm's statistics": lambda x, y: F.batch_norm(y, x[0], x[1], training=True),
}


def in_place(chance, name=None, device=None):
    """An error may leave some elements written, but none is ever written twice."""
    name, cols = name or chance.choice(list(IN_PLACE)), size(chance, 200)
    before, other = (values(chance, 2, cols + 1 + size(chance, 200), cols)).unbind()
    expected, x = before.clone(), remote(before, device or chance.choice(DEVICES))
    IN_PLACE[name](expected, other)
    try:
        IN_PLACE[name](x, remote(other, x.remote_device))
    except torch.OutOfMemoryError:
        assert (plain(x).isclose(expected, **CLOSE) | (plain(x) == before)).all(), name
        raise
    assert_close(x, expected, **CLOSE)


class Service:
    """Work for a soak. `all_work` gives each kind, with how often to choose it."""

    captured = ()
    """The models whose graphs are counted."""

    def context(self, number):
        """It is entered around that round's threads."""
        return contextlib.nullcontext()

    def finish_passes(self):
        pass


class Models(Service):
    """The work on models, which all threads share."""

    def __init__(self):
        self._small = [(mlp(), (8,)), (convnet().eval(), (3, 8, 8))]
        self._network = network().requires_grad_(False)
        self._wrapped = []
        for device in DEVICES:
            for settings in ({"weights": "int8"}, {"max_memory": 28_000}):
                self._wrap(device, settings)
        self._wrap("cpu", {"weights": "int4"})
        self._wrap("npu:1", {"weights": "int4", "max_memory": 8_000})
        self.graphs = [self._traced("cpu", 0, False), self._traced("cpu", 1, True)]
        self.graphs += [self._traced("npu:0", 1, False), self._traced("npu:1", 0, True)]
        self.graphs += [self._wide_graph(weights) for weights in (None, "int8")]

    def _wide_graph(self, weights):
        """Its weights are larger than a core's cache, so its threads stay together as a team."""
        layers = [nn.Linear(640, 2048), nn.SiLU(), nn.Linear(2048, 640), nn.RMSNorm(640)]
        model = rt.accelerate(nn.Sequential(*layers).requires_grad_(False), weights=weights)
        example = torch.ones(3, 640)
        return rt.trace(model, example), dequantized(model), example

    def _wrap(self, device, settings):
        model = rt.accelerate(copy.deepcopy(self._network), device, **settings)
        self._wrapped.append((model, dequantized(model)))

    def _traced(self, device, index, freeze):
        model, shape = self._small[index]

        def function(x):
            return (model(x) * x.mean()).sinc().softmax(-1)

        with torch.no_grad():
            example = torch.ones(5, *shape)
            return rt.trace(function, example, device=device, freeze=freeze), function, example

    def wrapped_weights(self, chance):
        model, reference = chance.choice(self._wrapped)
        tokens = (values(chance, size(chance, 4), size(chance, 40)) * 100).long() % 50
        assert relative_error(model(tokens), reference(tokens)) < 2e-2

    def graph(self, chance, which=None):
        traced, function, example = which or chance.choice(self.graphs)
        x = values(chance, *example.shape)
        with torch.no_grad():
            assert_close(traced(x), function(x), **CLOSE)

    def new_graph(self, chance):
        traced, function, x = self._traced(chance.choice(DEVICES), 0, chance.random() < 0.5)
        with torch.no_grad():
            assert_close(traced(x), function(x), **CLOSE)

    def training(self, chance):
        original, shape = chance.choice(self._small)
        model, reference = copy.deepcopy(original), copy.deepcopy(original)
        x = values(chance, size(chance, 32), *shape)
        rt.accelerate(model, chance.choice(DEVICES))
        for each in (model, reference):
            each(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.01).step()
        assert_close(rt.restore(model).state_dict(), reference.state_dict(), **CLOSE)

    def moving(self, chance):
        """Whether or not it has run out of memory, the model keeps its weights."""
        model = copy.deepcopy(self._network)
        try:
            for device in chance.sample(DEVICES, 2):
                rt.accelerate(model, device, max_memory=chance.choice([None, 28_000]))
        finally:
            assert_equal(rt.restore(model).state_dict(), self._network.state_dict())

    def finish_passes(self):
        """A pass that failed leaves the weight that it had fetched ahead on the device."""
        for model, _ in self._wrapped:
            model(TOKENS)

    def all_work(self):
        return {
            eager: 30,
            any_kernel: 10,
            in_place: 15,
            self.wrapped_weights: 15,
            self.graph: 15,
            self.new_graph: 1,
            self.training: 4,
            self.moving: 2,
        }

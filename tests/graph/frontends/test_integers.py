"""An int that varies between calls is an input of one graph, and the others stay constants."""

import copy
import dataclasses
import types

import numpy
import pytest
import torch
from common import assert_close, randn

import remotetensor as rt
from graph.state.programs import ModelPair, Program, unload

X = randn(12, 4)
Box = types.SimpleNamespace


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield
    unload()


def traced_on(function, calls):
    """Compares each call's result, and what it leaves in its arguments. A graph must serve all."""
    traced = rt.trace(function, *copy.deepcopy(calls[0]))
    traced.wrapped = None
    for arguments in calls:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        actual, expected = traced(*ours), function(*theirs)
        assert_close(actual, expected)
        assert type(actual) is type(expected) or isinstance(expected, torch.Tensor)
        assert [x for x in ours if not isinstance(x, torch.Tensor)] == [
            x for x in theirs if not isinstance(x, torch.Tensor)
        ]
    return traced


def integer_inputs(traced):
    return sum(x.info is int for x in traced._cache.runners.latest.interpreted.inputs)


# Each has the graphs that these values need, after the first, which is for one value.
VALUES = (3, 4, 7, 2, 0, -3, 1, 6)
USES = {
    "operand": (lambda x, n: x * n + (n - 1), 1),
    "division": (lambda x, n: x * (n // 2) + n % 3, 1),
    "result": (lambda x, n: 2 * n, 1),
    "position": (lambda x, n: torch.arange(len(x)) + n, 1),
    "tensor": (lambda x, n: x + torch.full((4,), n), 1),
    "index": (lambda x, n: x[n] + x[:, n // 2].sum(), 1),
    "comparison": (lambda x, n: x + 1 if n > 3 else x - 1, 2),
    "truth": (lambda x, n: x + 1 if n else x - 1, 2),
    "value": (lambda x, n: x + 1 if (torch.arange(4) + n).sum() > 12 else x - 1, 2),
    "slice": (lambda x, n: x[n : n + 2] * 2, 2),
    "shape": (lambda x, n: x.new_ones(n + 3, 1) * x[0], 2),
    "loop": (lambda x, n: x + sum(range(n)), 7),
    "exact class": (lambda x, n: x * n + (type(n) is int), 7),
    "NumPy's operand": (lambda x, n: x * int((numpy.int8([99]) * n)[0]), 7),
    "NumPy's element": (lambda x, n: x * (numpy.array([n]).dtype == int), 7),
    "identity": (lambda x, n: x + 1 if n is VALUES[-2] else x - 1, 7),
    "divisor": (lambda x, n: x * (50 // (2 * n - 1)), 3),
    "negative divisor": (lambda x, n: x * (n // 2 // -3) + n % -4 // -2, 1),
}


@pytest.mark.parametrize("name", USES)
def test_an_argument_is_used_as(name):
    function, graphs = USES[name]
    assert traced_on(function, [(X, n) for n in VALUES]).traces - 1 == graphs


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int


def _in_attribute(x, box):
    box.n += 2
    return x * box.n


def _in_item(x, table):
    table[0] += 2
    return x * table[0]


@pytest.mark.parametrize(
    ("function", "holder"),
    [
        (_in_attribute, lambda n: Box(n=n)),
        (_in_attribute, Slotted),
        (_in_item, lambda n: [n, 5]),
        (_in_item, lambda n: {7: 5, 0: n}),
    ],
)
def test_an_argument_holds_it_and_gets_its_new_value(function, holder):
    traced = traced_on(function, [(X, holder(n)) for n in (*VALUES, 2**40)])
    assert traced.traces <= 2 and integer_inputs(traced) == 1


@pytest.mark.parametrize("other", [True, 2.5, torch.tensor(3)])
def test_only_an_int_takes_its_place(other):
    calls = [(torch.arange(3), n) for n in (2, 3, other, 4)]
    assert traced_on(lambda x, n: x * n + isinstance(n, bool), calls).traces == 3


@pytest.mark.parametrize("sign", [1, -1])
def test_a_quotient_is_divided_by_a_negative_int(sign):
    calls = [(X, n, k) for n in (5, -8, -7, 4) for k in (-2, -3)]
    traced_on(lambda x, n, k: x * (sign * (n // 3) // (sign * k)), calls)


def test_equal_ints_share_a_symbol_until_they_differ():
    def step(x, layers):
        for layer in layers:
            layer.seen += len(x[:1])
        return x * layers[0].seen + layers[-1].seen

    calls = [(X, [Box(seen=n, window=9) for _ in range(30)]) for n in (300, 301, 302, 303)]
    traced = traced_on(step, calls)
    assert (traced.traces, integer_inputs(traced)) == (1, 1)
    assert len(traced._cache.runners.latest.interpreted.output.call.args) == 2
    calls[-1][1][-1].seen = 8
    assert integer_inputs(traced_on(step, calls)) == 2


def test_an_int_that_was_a_size_need_not_stay_one():
    calls = [(X[:rows], n) for rows, n in ((3, 3), (4, 4), (6, 6), (6, 5), (8, 2))]
    assert traced_on(lambda x, n: x * n + x.size(0), calls).traces == 3


def test_an_index_may_be_written_to_or_be_out_of_range():
    def put(x, n):
        x[n, 1:] = n
        return x + 1

    def probe(x, n):
        try:
            x[n]
        except IndexError:
            return x - 1
        return x + 1

    assert traced_on(put, [(X, n) for n in VALUES]).traces == 2
    traced = rt.trace(probe, X, 1)
    for n in (2, 3, 12, -13, 4):
        assert_close(traced(X, n), probe(X, n))


def test_a_step_of_zero_raises_torchs_error():
    traced = traced_on(lambda x, n: x[::n] + 1, [(X, 2), (X, 3)])
    traced.wrapped = lambda x, n: x[::n] + 1
    with pytest.raises(ValueError, match="step"):
        traced(X, 0)


def test_a_dimension_is_a_constant_to_the_passes():
    traced = traced_on(lambda x, dim: (x - x.mean(dim, keepdim=True)).relu(), [(X, 0), (X, 1)])
    assert "1 native (1 fused)" in str(traced)


def test_a_failed_trace_leaves_the_int():
    def step(x, box):
        box.n += 1
        return x * (box.n if box.n < 5 else x.sum().item())

    traced, box = rt.trace(step, X, Box(n=1)), Box(n=9)
    with pytest.raises(rt.GraphError):
        traced(X, box)
    assert type(box.n) is int and box.n == 9


COUNTERS = {
    "attribute": Program("self.n = 0", "self.n += 1\nx = x * self.n", "self.n = -n", "self.n"),
    "global": Program("N = 0", "global N\nN += len(x)\nx = x * N", "N = -n", "N"),
    "nonlocal": Program(
        "def make(k):\n def f():\n  nonlocal k; k += 1; return k\n return f\nf = make(0)",
        "x = x * f()",
        "f()",
        "f.__closure__[0].cell_contents",
    ),
    "list": Program("self.l = [4, 0]", "self.l[1] -= 1\nx = x * self.l[1]", "", "self.l"),
    "replaced object": Program(
        "self.a = Box(n=0)", "self.a = Box(n=self.a.n + 1)\nx = x * self.a.n", "", "self.a"
    ),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_model_counts_its_own_steps_in(name):
    pair = ModelPair([COUNTERS[name]]).accelerate()
    for step in range(10):
        pair.call()
        if step == 6:
            pair.change(step)
    report = rt.explain(pair.model)
    extra = name == "replaced object"  # Like an argument's, its int must be seen to differ.
    assert (report.graphs, report.replays) == (1 + extra, 9 - extra), report

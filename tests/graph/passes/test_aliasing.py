"""Writes, shared memory and random numbers are as in torch, by every way of making a graph."""

import random

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn

import remotetensor as rt
from graph.support import assert_like_torch, compiled

WEIGHT, FILTERS = randn(8, 8, seed=2) / 3, randn(8, 8, 3, 3, seed=3) / 8


@pytest.fixture(params=["trace", "frozen", "compile"])
def make(request):
    def make(function, *examples):
        if request.param != "compile":
            return rt.trace(function, *examples, freeze=request.param == "frozen")
        torch.compiler.reset()
        return compiled(function, fullgraph=True)

    return make


def assignments(x, y):
    z = torch.zeros(4, 8)
    z[1:3] += x[:2]
    z[0, ::2] = 5
    x[y > 0] = 0
    x[torch.tensor([0, 2])] = z[:2]
    torch.mul(x, 2, out=y)
    return z


def reshaped_in_place(x, y):
    z = x + y
    z.t_().unsqueeze_(0)
    return z * 2


def random_numbers(x, y):
    torch.rand(3)
    noise = torch.randn_like(F.linear(x, WEIGHT).mT)
    return F.dropout(x + y, 0.5) + torch.rand(8), noise, torch.empty(3).uniform_()


CASES = [
    assignments,
    reshaped_in_place,
    random_numbers,
    lambda x, y: (x * 2) + (x.add_(y) * 3),
    lambda x, y: (
        x.index_copy_(0, torch.tensor([1]), y[:1]).sum(),
        y.index_fill(1, torch.tensor([1]), 2),
    ),
    lambda x, y: (x + y)[1:].as_strided((2, 2), (8, 1), 3),
    lambda x, y: (x.mT * 2 + 1, (x.mT + y.mT).softmax(-1), (x + y).view(torch.int32)),
    lambda x, y: (x[:0] @ WEIGHT + 1, (x[:0] + 1).relu().sum(-1), x.sum() * 2 + y[0, 0]),
]


@pytest.mark.parametrize("function", CASES)
def test_calls_match_torch_again_and_again(make, function):
    x, y = randn(4, 8), randn(4, 8, seed=1)
    run = make(function, x, y)
    for _ in range(2):
        assert_like_torch(run, function, x, y)


def test_results_share_memory_as_in_torch(make):
    def function(x):
        y = x + 1
        return x, x[1], x.clone(), x * 1, y, y[2], torch.zeros(2)

    run = make(function, x := torch.zeros(3, 2))
    same, row, copy, matmul, y, y_row, zeros = run(x)
    assert same is x
    for result in (row, copy, matmul, y_row, zeros):
        result += 10
    assert_close((x[:, 0], y[:, 0]), (torch.tensor([0.0, 10, 0]), torch.tensor([1.0, 1, 11])))
    assert_close(run(x)[-1], torch.zeros(2))
    assert_close(y[:, 0], torch.tensor([1.0, 1, 11]))


def test_inputs_that_overlap(make):
    def function(x, y):
        before = y.clone()
        x.add_(1)
        return before + y

    run, memory = make(function, torch.zeros(3), torch.zeros(3)), torch.zeros(4)
    assert_close(run(memory[:3], memory[1:]), torch.tensor([1.0, 1, 0]))


def test_a_write_is_noticed_by_autograd(make):
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (x * weight).sum()
    make(lambda x: x.mul_(2) + 1, x)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# Each takes two [2, 8, 8, 8] tensors, and gives one.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a.relu(),
    lambda a, b: torch.where(b > 0.123, a, -a),
    lambda a, b: a - b.mean(-1, keepdim=True),
    lambda a, b: a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 0.1),
    lambda a, b: a.softmax(-1),
    lambda a, b: F.layer_norm(a, [8], WEIGHT[0], WEIGHT[1], 0.1),
    lambda a, b: F.linear(a, WEIGHT),
    lambda a, b: F.linear(a, WEIGHT.T, WEIGHT[0]) + b,
    lambda a, b: F.conv2d(a, FILTERS, padding=1),
    lambda a, b: F.conv2d(a, FILTERS, WEIGHT[0], padding=1) + b,
    lambda a, b: F.batch_norm(a, WEIGHT[0], WEIGHT[1].exp()),
    lambda a, b: torch.cat((-a[..., 4:], a[..., :4]), -1),
    lambda a, b: a.transpose(1, 3),
    lambda a, b: a.permute(0, 3, 1, 2),
    lambda a, b: a.reshape(2, -1).view(a.shape),
    lambda a, b: a.contiguous(),
    lambda a, b: a.clone(),
    lambda a, b: a.flip(2),
    lambda a, b: a.movedim(1, 2),
    lambda a, b: a.add_(b.tanh()),
    lambda a, b: a.relu_(),
    lambda a, b: (a[1].mul_(0.5), a)[1],
    lambda a, b: a.copy_(b.sin()),
    lambda a, b: torch.ones(2, 8, 8, 8),
]


def random_function(seed):
    choices = random.Random(seed)
    steps = [
        (
            choices.choice(STEPS),
            choices.randrange(max(count - 3, 0), count),
            choices.randrange(count),
        )
        for count in range(2, 14)
    ]
    other = choices.randrange(14)

    def function(*inputs):
        values = list(inputs)
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        return values[-1], values[other]

    return function


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_mixtures_of_fusible_calls_views_and_writes(seeds):
    inputs = randn(2, 8, 8, 8), randn(2, 8, 8, 8, seed=1)
    for seed in seeds:
        function = random_function(seed)
        traced = rt.trace(function, *inputs, freeze=seed % 2 == 0)
        try:
            assert_like_torch(traced, function, *inputs)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}:\n{traced}") from error

"""The small calls of masks, caches and routers stay in the executor, and give torch's results."""

import pytest
import torch
from common import assert_equal, randn

import remotetensor as rt
from graph.support import assert_like_torch, native_calls


def n_of(x):
    return x.size(1)


def _assigned(x, positions):
    y = x.clone()
    y[:, positions] = x[:, :2] * 2
    return y


def _inverse_order(x):
    order = torch.sort((x[0] * 2).long())[1]
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(n_of(x))
    return inverse


NATIVE = {
    "range": lambda x: torch.arange(n_of(x), device=x.device),
    "range with steps": lambda x: torch.arange(-3, n_of(x), 4) + torch.arange(2, n_of(x)).sum(),
    "zeros": lambda x: torch.zeros(2, n_of(x), dtype=torch.bool),
    "ones": lambda x: torch.ones((n_of(x), 1), device="cpu") * 3,
    "full": lambda x: torch.full((2, n_of(x)), n_of(x)),
    "repeat": lambda x: x.t().repeat(2, 1, 3),
    "repeat once": lambda x: x.repeat((1, 1)).add_(1),
    "interleaved": lambda x: (x.t().repeat_interleave(2, 0), torch.repeat_interleave(x, 3, dim=-1)),
    "roll": lambda x: (x.roll(-1, dims=-1), x.t().roll(23, 0), torch.roll(x, n_of(x), 1)),
    "sort": lambda x: tuple(torch.sort((x[1] * 2).long())),
    "histogram": lambda x: torch.histc(x.t(), bins=7, min=-1, max=0.9),
    "assignment": lambda x: _assigned(x, torch.tensor([-1, 1])),
    "inverse order": _inverse_order,
}
IN_TORCH = {
    "range of floats": lambda x: torch.arange(0, n_of(x), 0.5),
    "descending range": lambda x: torch.arange(n_of(x), 0, -2),
    "named results": lambda x: torch.sort(x.long(), 0, descending=True).values,
    "roll of everything": lambda x: (x.roll(2), x.roll((1, 2), (0, 1))),
    "interleaved flat": lambda x: x.repeat_interleave(2),
    "empty repeat": lambda x: x.repeat(0, 2),
    "histogram of its own range": lambda x: torch.histc(x, 4, 0, 0),
    "assignment by a mask": lambda x: _assigned(x, torch.arange(n_of(x)) < 2),
}


@pytest.mark.parametrize("name", NATIVE | IN_TORCH)
def test_it_gives_torchs_result(name):
    function = (NATIVE | IN_TORCH)[name]
    traced = rt.trace(function, randn(3, 5))
    traced.wrapped = None  # It would stand in for a graph that raised.
    for length in (6, 8, 7):
        assert_like_torch(traced, function, randn(3, length, seed=length))
    if name in NATIVE:
        assert native_calls(traced, randn(3, 7))


@pytest.mark.parametrize(("length", "least"), [(17, -1), (500, 0), (5000, 9), (40, 2**24), (0, 0)])
def test_equal_integers_are_left_in_torchs_order(length, least):
    def sort(x):
        return tuple(torch.sort(x))

    x = torch.arange(length) ** 2 % 7 + least
    assert_equal(rt.trace(sort, x)(x), sort(x))


@pytest.mark.parametrize("bins", [2, 7, 60, 128, 257])
def test_a_value_on_an_edge_is_counted_in_torchs_bin(bins):
    def count(x):
        return torch.histc(x, bins=bins, min=0, max=bins - 1)

    odd = torch.tensor([-1, torch.nan, torch.inf, bins])
    x = torch.cat([torch.arange(bins), torch.linspace(0, bins - 1, bins + 1), odd])
    traced = rt.trace(count, x)
    assert_equal(traced(x), count(x))
    assert native_calls(traced, x) == {"histc": 1}


def test_a_position_out_of_range_raises_and_writes_nothing():
    def assign(x, positions):
        x[positions] = torch.ones(2, 4)

    traced = rt.trace(assign, x := torch.zeros(3, 4), torch.tensor([0, 1]))
    for wrong in (3, -4):
        with pytest.raises(IndexError):
            traced(x, torch.tensor([0, wrong]))
    assert not x.any()

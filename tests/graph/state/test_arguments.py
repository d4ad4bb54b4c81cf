"""Arguments that are alike, but that alias or change otherwise than the traced ones."""

import numpy
import pytest
import torch
from common import assert_close, randn

import remotetensor as rt


def test_an_array_that_was_an_argument_may_change(replays):
    first, x = numpy.ones(3, "f"), randn(3)
    traced = rt.trace(lambda x, array: x * torch.tensor(array), x, first)
    first += 1
    assert_close(traced(x, numpy.ones(3, "f")), x)
    assert (len(replays), traced.traces) == (1, 1)


def test_a_graph_does_not_keep_an_arguments_memory():
    with pytest.raises(rt.GraphError, match="memory of an array"):
        rt.trace(lambda x, array: x * torch.from_numpy(array), randn(3), numpy.ones(3, "f"))


@pytest.mark.parametrize(
    "arguments",
    [lambda x, kept: (x, x), lambda x, kept: (x, x[:]), lambda x, kept: (kept, x)],
    ids=["the same", "overlapping", "also state"],
)
def test_arguments_may_alias_otherwise(arguments, replays):
    def make():
        kept = randn(3, seed=1)
        return kept, lambda a, b: a.add_(1) + b * (2 if a is b else 3) + kept

    (ours, function), (theirs, reference) = make(), make()
    traced = rt.trace(function, randn(3), randn(3))
    assert_close(traced(*arguments(randn(3), ours)), reference(*arguments(randn(3), theirs)))
    assert_close(ours, theirs)
    assert len(replays) == 1

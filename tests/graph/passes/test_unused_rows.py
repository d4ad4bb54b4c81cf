"""Layers compute only the rows that a slice keeps, wherever no one could tell."""

import pytest
import torch.nn.functional as F
from common import randn

import remotetensor as rt
from graph.support import after, assert_like_torch, in_every_way
from remotetensor.graph.passes import copies, quantized_ops, unused_rows

UP, DOWN, GAIN = randn(12, 8), randn(8, 12), randn(8)
POSITIONS, PER_TEXT, MIXER = randn(6, 8), randn(2, 1, 8), randn(6, 6)


def block(x, up=UP):
    hidden = F.linear(F.layer_norm(x, [8], GAIN), up).relu()
    return (x + F.linear(hidden, DOWN) * PER_TEXT + POSITIONS).view(2, -1, 8)


def positions_multiplied(function, **tolerances):
    """For each matmul, once the pass has run. The result is compared with the function's."""
    counts = []

    def count(dag):
        counts.extend(x.shape[-2] for x in dag.nodes if x.binding.reported == "linear")

    passes = [quantized_ops.open_weights, copies.remove_copies, unused_rows.skip, count]
    after(passes, function, randn(2, 6, 8), **tolerances)
    return counts


def shared_with_another_reader(x):
    hidden = F.linear(x, UP)
    return F.linear(hidden, DOWN)[:, -1] * 2, hidden.sum()


def written_in_between(x):
    result = F.linear(x, UP)
    x.add_(1)
    return result[:, 0] * 2


CASES = {
    "last": (lambda x: block(x)[:, -1:] * 2, [1, 1]),
    "first": (lambda x: block(x)[:, 0] * 2, [1, 1]),
    "from the end": (lambda x: block(x)[:, -1] * block(x)[:, -3], [1, 1, 1, 1]),
    "every other": (lambda x: block(x)[:, 1::2] * 2, [3, 3]),
    "one text": (lambda x: block(x)[1] * 2, [6, 6]),
    "most": (lambda x: block(x)[:, 1:] * 2, [6, 6]),
    "features": (lambda x: block(x)[..., :2] * 2, [6, 6]),
    "returned": (lambda x: block(x)[:, -1], [6, 6]),
    "normalized across": (lambda x: F.linear(block(x).softmax(1), UP)[:, 0] * 2, [6, 6, 1]),
    "mixed across": (lambda x: F.linear(MIXER @ block(x), UP)[:, 0] * 2, [6, 6, 1]),
    "as a weight": (lambda x: F.linear(y := F.linear(x[0], UP), y)[:1] * 2, [6, 6]),
    "shared": (shared_with_another_reader, [6, 1]),
    "written": (written_in_between, [6]),
}


@pytest.mark.parametrize("name", CASES)
def test_which_rows_are_multiplied(name):
    function, expected = CASES[name]
    assert positions_multiplied(function) == expected


def test_a_quantized_layer():
    up = rt.quantize(UP, "int8")
    assert positions_multiplied(lambda x: block(x, up)[:, -1] * 2, rtol=1e-2, atol=1e-2) == [1, 1]


@in_every_way()
def test_whole_graphs(make, monkeypatch):
    def score(x):
        return F.linear(block(x)[:, -1:], UP)

    def skip_and_count(dag, skip=unused_rows.skip):
        skip(dag)
        positions.extend(x.shape[-2] for x in dag.walk() if x.binding.reported == "linear")

    x, positions = randn(2, 6, 8), []
    monkeypatch.setattr(unused_rows, "skip", skip_and_count)
    assert_like_torch(make(score, x), score, x)
    assert positions == [1, 1, 1]

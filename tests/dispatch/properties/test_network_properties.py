"""Pooling, attention and indexing."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt
from remotetensor.testing.agreement import BIT_EXACT, EQUAL, Tolerance
from remotetensor.testing.checks.case import ALL_DTYPES, FLOATS, Random

from .operands import assert_as_torch, examples

SPECIALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40]
AVERAGED = Tolerance(32, floor=3)


def images(draw, least_sizes):
    leading = [draw.integer(1, 2)] * draw.flag() + [draw.size(33)]
    sizes = [least + draw.size(33) - 1 for least in least_sizes]
    return draw.tensor(leading + sizes, draw.choice(FLOATS), SPECIALS)


@examples(80)
def test_sliding_pools(draw):
    window, stride = ([draw.integer(1, 4) for _ in range(2)] for _ in range(2))
    padding = [draw.integer(0, size // 2) for size in window]
    if draw.flag():
        dilation = draw.integer(1, 2)
        x = images(draw, [dilation * size for size in window])
        assert_as_torch(F.max_pool2d, [x, window, stride, padding, dilation, draw.flag()], EQUAL)
    else:
        options = [draw.flag(), draw.flag(), draw.choice([None, 3])]
        arguments = [images(draw, window), window, stride, padding, *options]
        assert_as_torch(F.avg_pool2d, arguments, AVERAGED)


@examples(30)
def test_adaptive_pool(draw):
    arguments = [images(draw, [1, 1]), [draw.size(9), draw.size(9)]]
    assert_as_torch(F.adaptive_avg_pool2d, arguments, AVERAGED)


def attention_mask(draw, shape, dtype):
    """With whole rows and long runs of keys hidden, as padding and sliding windows hide them."""
    shape = [size if draw.flag() else 1 for size in shape[:2]] * draw.flag() + shape[2:]
    random = draw.random(dtype)
    visible = random.mask(*shape)
    visible[..., : draw.integer(0, shape[-1])] = draw.flag()
    visible[..., draw.integer(0, shape[-1]) :] = draw.flag()
    visible[..., draw.integer(0, shape[-2] - 1), :] = False
    if draw.flag():
        return draw.laid_out(visible)
    return draw.laid_out(random(*shape).masked_fill(~visible, -math.inf))


@examples(140)
def test_attention(draw):
    dtype, batch = draw.choice(FLOATS), draw.integer(1, 2)
    key_heads, group = draw.integer(1, 2), draw.choice([1, 1, 3])
    heads, features = key_heads * group, draw.size(65)
    queries = draw.size(draw.choice([5, 257]))
    keys = draw.size(min(1025, 4_000_000 // (batch * heads * queries * max(features, 16))))
    shapes = [
        [batch, heads, queries, features],
        [batch, key_heads, keys, features],
        [batch, key_heads, keys, features if draw.flag() else draw.size(33)],
    ]
    operands = [draw.tensor(shape, dtype, low=-1, high=1) for shape in shapes]
    kind = draw.choice(["plain", "causal", "masked", "masked"])
    if kind == "masked":
        operands.append(attention_mask(draw, [batch, heads, queries, keys], dtype))
    call = partial(
        F.scaled_dot_product_attention,
        is_causal=kind == "causal",
        scale=draw.choice([None, 1.5]),
        enable_gqa=group > 1,
    )
    assert_as_torch(call, operands, Tolerance(64, floor=1))


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("dtype", FLOATS)
class TestAttentionNumerics:
    @pytest.fixture
    def operands(self, dtype, queries):
        random = Random(dtype)
        return [random(1, 2, positions, 16, low=-1, high=1) for positions in (queries, 700, 700)]

    def test_a_query_that_sees_nothing_gives_zeros(self, operands, queries):
        mask = torch.zeros(queries, 700, dtype=torch.bool)
        mask[1:, 650] = True
        with rt.strict():
            out = F.scaled_dot_product_attention(*map(rt.RemoteTensor.from_torch, operands), mask)
        assert not out.to_torch()[:, :, 0].any()
        assert torch.equal(out.to_torch()[:, :, -1], operands[2][:, :, 650])

    def test_the_lowest_float_masks_as_in_torch(self, operands, queries, dtype):
        mask = torch.full((queries, 700), torch.finfo(dtype).min, dtype=dtype)
        mask[1:, 600:] = 0
        # In float16 the sum with so large a number keeps 8 bits of the score.
        tolerance = Tolerance(10_000 if dtype == torch.float16 else 64, floor=1)
        assert_as_torch(F.scaled_dot_product_attention, [*operands, mask], tolerance)

    def test_huge_scores_do_not_overflow(self, operands):
        call = partial(F.scaled_dot_product_attention, scale=1e9)
        assert_as_torch(call, operands, Tolerance(64, floor=1))

    def test_the_smallest_normal_weights_count(self, operands, queries, dtype):
        mask = torch.zeros(queries, 700, dtype=dtype)
        mask[:, 5] = -700 if dtype == torch.float64 else -80
        operands[2][:, :, 5, 0] = math.inf
        with rt.strict():
            out = F.scaled_dot_product_attention(*map(rt.RemoteTensor.from_torch, operands), mask)
        assert (out.to_torch()[..., 0] == math.inf).all()

    @pytest.mark.parametrize("poisoned", range(3))
    def test_nan_reaches_the_outputs_that_depend_on_it(self, operands, poisoned):
        operands[poisoned][0, 1, 1, 3] = math.nan
        assert_as_torch(F.scaled_dot_product_attention, operands, Tolerance(64, floor=1))


@examples(80)
def test_indexing(draw):
    shape = draw.any_shape()
    x = draw.tensor(shape, draw.choice(ALL_DTYPES), SPECIALS)
    dim, random = draw.integer(0, len(shape) - 1), draw.random(torch.int64)
    count = draw.size(150_000 * shape[dim] // x.numel())
    if draw.flag():
        index = draw.laid_out(random.indices(count, below=shape[dim]))
        index = index.to(draw.choice([torch.int64, torch.int32]))
        assert_as_torch(torch.index_select, [x, dim, index], BIT_EXACT)
    else:
        sizes = [count if i == dim else max(1, n - draw.flag()) for i, n in enumerate(shape)]
        index = draw.laid_out(random.indices(*sizes, below=shape[dim]))
        assert_as_torch(torch.gather, [x, dim, index], BIT_EXACT)


@examples(20)
def test_embedding(draw):
    table = draw.tensor(draw.shape(2, 20_000), draw.choice(ALL_DTYPES), SPECIALS)
    index = draw.random(torch.int64).indices(*draw.shape(draw.integer(0, 2), 33), below=len(table))
    assert_as_torch(F.embedding, [draw.laid_out(index), table], BIT_EXACT)


@examples(60)
def test_embedding_bag(draw):
    table = draw.tensor([draw.size(33), draw.size(97)], draw.choice(FLOATS[:2]), SPECIALS)
    index = draw.random(torch.int64).indices(draw.size(513), below=len(table))
    starts = draw.random(torch.int64).indices(draw.size(257), below=len(index)).sort().values
    mode, skipped = draw.choice(["sum", "mean", "max"]), draw.choice([None, 0])
    call = partial(F.embedding_bag, mode=mode, padding_idx=skipped)
    assert_as_torch(call, [index, table, starts - starts[0]], Tolerance(64, floor=len(index)))


@examples(50)
def test_joining(draw):
    shape, dtype = draw.shape(draw.integer(1, 4), draw.choice([300, 40_000])), draw.choice(FLOATS)
    function, dim = draw.choice([torch.cat, torch.stack]), draw.integer(0, len(shape) - 1)
    pieces = []
    for _ in range(draw.integer(1, 3)):
        pieces.append(draw.tensor(shape, draw.choice([dtype, dtype, torch.int32]), SPECIALS))
        if function is torch.cat:
            shape[dim] = draw.size(shape[dim])
    assert_as_torch(lambda *pieces: function(pieces, dim), pieces, BIT_EXACT)

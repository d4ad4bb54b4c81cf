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


@examples(40)
def test_attention_of_few_queries_over_a_cache_with_room_to_spare(draw):
    dtype, key_heads = draw.choice(FLOATS), draw.integer(1, 3)
    group, queries = draw.choice([(1, 1), (3, 1), (7, 1), (1, 7), (19, 1), (5, 4)])
    keys, features = draw.size(700), draw.choice([8, 64, 80, 128])
    random = draw.random(dtype)
    operands = [
        random(2, key_heads * group, queries, features, low=-1, high=1),
        *(random(2, key_heads, 700, features, low=-1, high=1)[:, :, :keys] for _ in range(2)),
    ]
    if draw.flag():
        operands.append(attention_mask(draw, [2, key_heads * group, queries, keys], dtype))
    call = partial(F.scaled_dot_product_attention, enable_gqa=True)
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

    @pytest.mark.parametrize("hiding", [False, -math.inf, "lowest"])
    def test_only_a_static_caches_hidden_runs_go_unread(self, operands, queries, dtype, hiding):
        if hiding == "lowest":
            hiding = torch.finfo(torch.float32).min
        mask = visible = torch.zeros(1, 2, queries, 700, dtype=torch.bool)
        visible[:, 0, :, 100:150] = visible[:, 1, 0, 450:500] = visible[:, 1, 1:, 470:570] = True
        if hiding is not False:
            mask = torch.where(visible, 0, hiding).to(torch.promote_types(dtype, torch.float32))

        def step(query, keys, values, mask):
            keys[:, :, 100] = values[:, :, 100] = 0.5
            return F.scaled_dot_product_attention(query, keys, values, mask)

        traced = rt.trace(step, *operands, mask)
        expected = traced(*operands, mask).to_torch()
        torch.testing.assert_close(expected, step(*operands, mask), atol=0.02, rtol=0.02)
        for x in operands[1:]:
            x[:, :, :64] = x[:, :, 608:] = x[:, 0, 192:] = x[:, 1, :416] = math.nan
        read_only = rt.trace(F.scaled_dot_product_attention, *operands, mask)
        with rt.strict():
            assert torch.equal(traced(*operands, mask).to_torch(), expected)
            remote = map(rt.RemoteTensor.from_torch, operands)
            results = F.scaled_dot_product_attention(*remote, mask), read_only(*operands, mask)
        for result in (*results, step(*operands, mask)):
            assert result.isnan().all()

    @pytest.mark.parametrize("term", [-1e4, -1e9])
    def test_a_huge_score_outweighs_a_moderate_mask(self, operands, queries, dtype, term):
        query, key, _ = operands
        query.fill_(1), key[:, :, 690].fill_(2)
        mask = torch.zeros(queries, 700, dtype=torch.promote_types(dtype, torch.float32))
        mask[:, 50:] = term
        with rt.strict():
            remote = map(rt.RemoteTensor.from_torch, operands)
            out = F.scaled_dot_product_attention(*remote, mask, scale=-term)
        assert torch.equal(out.to_torch()[:, :, 0], operands[2][:, :, 690])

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

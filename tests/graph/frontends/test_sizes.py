"""One graph serves every size that takes the same path through Python, and no other size."""

import copy
import gc
import math
import random

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import remotetensor as rt
from graph.support import assert_like_torch
from remotetensor.graph.frontends import fakes


def graphs_for(function, inputs, **options):
    """How many it took for these calls, after one that shows the sizes to vary. All must run."""
    first, *others = [x if type(x) is tuple else (x,) for x in inputs]
    with torch.no_grad():
        traced = rt.trace(function, *first, **options)
    traced.wrapped = None  # It would stand in for a graph that raised.
    for given in others:
        assert_like_torch(traced, function, *given)
    return traced.traces - 1


def matrices(*shapes):
    return [randn(*shape, seed=i) for i, shape in enumerate(shapes)]


def rows(*lengths):
    return matrices(*((3 + i % 2, length) for i, length in enumerate(lengths)))


def n_of(x):
    return x.shape[-1]


# Each has the graphs that these lengths need.
LENGTHS = (6, 8, 9, 12, 5, 14, 7)
ON_ROWS = {
    "views": (lambda x: x.t().reshape(-1, x.size(0))[1:].unsqueeze(0) * 2, 1),
    "factories": (lambda x: x + torch.arange(n_of(x)) + x.new_ones(x.size(0), 1), 1),
    "operand": (lambda x: x.sum(-1) / n_of(x) + x.numel(), 1),
    "negative arithmetic": (lambda x: x * ((3 - n_of(x)) // 4) + (-n_of(x) % 5), 1),
    "square": (lambda x: x.new_ones(n_of(x) ** 2), 1),
    "padding": (lambda x: F.pad(x, (1, n_of(x) // 2)), 1),
    "comparison": (lambda x: x + 1 if n_of(x) > 8 else x - 1, 2),
    "membership": (lambda x: x + 1 if n_of(x) in (9, 100) else x - 1, 2),
    "parity": (lambda x: x + 1 if n_of(x) % 2 else x - 1, 2),
    "truth": (lambda x: x + bool(n_of(x) - 9), 2),
    "min": (lambda x: x * min(n_of(x), 10), 2),
    "abs": (lambda x: x * abs(n_of(x) - 8), 2),
    "divmod": (lambda x: x * divmod(n_of(x), 4)[0] + divmod(50, n_of(x))[1], 1),
    "slice past the end": (lambda x: x[:, :10] * 2, 2),
    "slice from before the start": (lambda x: x[:, -10:] * 2, 2),
    "slice that just fits": (lambda x: x[..., -14:] * 2 + x[None, 0, -14:-1].sum(), 1),
    "position": (lambda x: x[:, n_of(x) - 2] * 2, 1),
    "scale": (lambda x: x * n_of(x) ** -0.5, 1),
    "reciprocal": (lambda x: x * (1 / n_of(x)) + 0.5 * n_of(x) / 3, 1),
    "ceiling": (lambda x: x.new_ones(math.ceil(n_of(x) / 4), math.floor(n_of(x) / 2)), 1),
    "returned": (lambda x: (x + 1, n_of(x) - 1, n_of(x) / 7, x.shape), 1),
    "copied": (lambda x: x * copy.deepcopy(n_of(x)) * copy.copy(1 / n_of(x)), 1),
    "isinstance": (lambda x: x + isinstance(n_of(x), int) + isinstance(n_of(x) / 2, float), 1),
}
PINNING = {
    "range": lambda x: sum(x[:, i] for i in range(n_of(x))),
    "len": lambda x: x * len(x.t()),
    "format": lambda x: x * len(f"{n_of(x)}") + int(f"{n_of(x):03d}"),
    "hash": lambda x: x * {6: 2, 8: 3}.get(n_of(x), 4),
    "index": lambda x: x * list(range(20))[n_of(x)] + len([0] * n_of(x)),
    "square root": lambda x: x / math.sqrt(n_of(x)),
    "int": lambda x: x[:, : int(n_of(x) * 0.5)] + round(n_of(x) / 4),
    "float compared": lambda x: x + (n_of(x) / 2 > 4.2) - (n_of(x) / 3),
    "float made a shape": lambda x: F.interpolate(x[None], scale_factor=n_of(x) / 4),
    "bits": lambda x: x * (n_of(x) & 3) + (1 << n_of(x)) + n_of(x).bit_length(),
    "numel of a shape": lambda x: x * x.shape[1:].numel(),
    "as data": lambda x: x + torch.tensor([n_of(x), 1]).sum() + torch.tensor(1 / n_of(x)),
    "chunks": lambda x: [piece + 1 for piece in x.split(4, -1)],
}


@pytest.mark.parametrize("name", ON_ROWS)
def test_each_path_has_one_graph(name):
    function, count = ON_ROWS[name]
    assert graphs_for(function, rows(*LENGTHS)) == count


@pytest.mark.parametrize("name", PINNING)
def test_what_cannot_stay_symbolic_misses(name):
    graphs_for(PINNING[name], rows(6, 8, 9, 13, 8))


def test_division_by_a_size_that_is_zero_raises():
    traced = rt.trace(lambda x: (x + 1, 7 // (n_of(x) - 5))[0], randn(3, 7))
    traced(randn(3, 8))
    with pytest.raises(ZeroDivisionError):
        traced(randn(3, 5))


def test_sizes_of_zero_and_one_have_graphs_of_their_own():
    def function(x):
        return x.squeeze(-1) * 2, x.sum(-1)

    assert graphs_for(function, matrices((3, 4), (2, 5), (3, 1), (4, 1), (3, 0), (4, 6))) == 3


def test_a_computed_size_may_become_one_or_zero():
    def function(x):
        return (x[:, 4:].squeeze(-1) + 1).t(), x[:, : n_of(x) // 5] * x[:, :1]

    graphs_for(function, rows(12, 11, 5, 4, 3, 9, 15))


def test_broadcasting_against_one_misses():
    shapes = [((3, 4), (3, 4)), ((2, 5), (2, 5)), ((2, 5), (1, 5)), ((3, 1), (3, 6))]
    pairs = [tuple(matrices(*pair)) for pair in (*shapes, ((7, 2), (7, 2)))]
    assert graphs_for(lambda a, b: torch.relu(a * b + a), pairs) == 3


def test_sizes_that_were_equal_by_coincidence_come_apart():
    def function(x):
        return x.t() + x.size(0) - 2 * x.size(1), x.new_ones(x.size(1))

    assert graphs_for(function, matrices((3, 3), (4, 4), (5, 5), (4, 6), (7, 2), (6, 6))) == 2


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 3),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[..., 1:-1],
    "stepped": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_has_one_graph_and_gives_torchs_strides(name):
    def function(x):
        return x * 2 + 1, x.flatten(1).sin(), x.stride(-1), x.is_contiguous()

    shapes = [(2, 3, 4, 6), (3, 6, 5, 8), (4, 2, 3, 10), (2, 5, 7, 12)]
    inputs = [LAYOUTS[name](x) for x in matrices(*shapes)]
    traced = rt.trace(function, inputs[0])
    for x in (*inputs[1:], randn(3, 4, 5, 6)):
        (*ours, step, is_contiguous), (*theirs, _, _) = traced(x), function(x)
        assert_close(ours, theirs)
        assert [y.stride() for y in ours] == [y.stride() for y in theirs]
        assert (step, is_contiguous) == (x.stride(-1), x.is_contiguous())
    assert traced.traces == 3


def test_a_view_that_is_dense_only_in_the_example():
    def function(x):
        return (x * 2)[:, :6].relu_(), (x + 1)[:, :6].contiguous().view(-1)

    graphs_for(function, rows(9, 6, 8, 11, 6))


def test_a_size_whose_expression_keeps_growing_is_fixed_and_the_others_are_not():
    def function(x):
        for k in (2, 3, 4, 5):
            x = F.pad(x, (0, (k - n_of(x) % k) % k + 1))
        return x + 1

    assert graphs_for(function, matrices((2, 6), (3, 7), (4, 7), (3, 9))) == 2


def test_a_size_kept_in_state_is_a_plain_number():
    class Keeps(nn.Module):
        def forward(self, x, notes):
            notes["length"], notes["scale"] = n_of(x), n_of(x) ** -0.5
            return x + 1

    traced = rt.trace(Keeps(), randn(2, 3), {})
    for x in rows(4, 9, 16):
        traced(x, notes := {})
        assert notes == {"length": n_of(x), "scale": n_of(x) ** -0.5}
        assert list(map(type, notes.values())) == [int, float]
    assert traced.traces == 2


def _executable(traced):
    return traced._cache.runners.latest._executable


@pytest.mark.parametrize("freeze", [False, True])
def test_no_mask_of_length_squared_is_kept(freeze):
    def function(x):
        at = torch.arange(x.size(-2))
        return F.scaled_dot_product_attention(x, x, x, (at[:, None] - at).abs() < 9)

    traced = rt.trace(function, randn(1, 2, 200, 8), freeze=freeze)
    for length in (200, 210, 150):
        assert_like_torch(traced, function, randn(1, 2, length, 8))
        assert all(x.numel() <= length for x in _executable(traced)._constants)
    assert traced.traces == 2


def test_causal_attention_stays_causal():
    def function(x):
        scale = x.size(2) ** -0.5
        return F.scaled_dot_product_attention(x, x, x, is_causal=x.size(2) > 1, scale=scale)

    inputs = matrices((2, 2, 5, 8), (3, 2, 7, 8), (2, 2, 70, 8))
    traced = rt.trace(function, inputs[0])
    for x in inputs:
        assert_like_torch(traced, function, x)
    (attention,) = (x for x in _executable(traced)._dag.nodes if "attention" in str(x.op))
    assert traced.traces == 2 and attention["is_causal"] and attention["attn_mask"] is None


def test_frozen_convolutions_serve_other_image_sizes():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)),
        nn.Conv2d(32, 16, 1),
    ).eval()
    images = matrices((2, 3, 20, 24), (3, 3, 64, 56), (2, 3, 9, 7), (4, 3, 33, 81))
    # Torch 2.11's own rule for pooling branches on whether a size is even.
    assert graphs_for(model, images, freeze=True) == (1 if torch.__version__ >= "2.13" else 3)


def test_layers_that_repeat_are_run_on_fake_tensors_once(monkeypatch):
    def runs_for(depth):
        model = nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(8, 8), nn.GELU())))
        runs.clear()
        graphs_for(model, matrices((2, 3, 8), (4, 5, 8)))
        return len(runs)

    runs, run = [], fakes.Fakes._run
    monkeypatch.setattr(fakes.Fakes, "_run", lambda *args: runs.append(1) or run(*args))
    assert runs_for(6) == runs_for(2) > 0


def test_a_tensor_that_is_reshaped_in_place_leaves_one_of_the_same_shape_alone():
    def function(x):
        a, b = x + 1, x + 2
        same = a.contiguous()
        a.unsqueeze_(0)
        return a * a.dim(), b * b.dim(), same.dim()

    assert_like_torch(rt.trace(function, randn(2, 3), freeze=True), function, randn(2, 3))


def _writes_to_one_of_two(x):
    a, b = x.flatten() + 1, x.flatten() + 2
    a[1:].add_(b[:-1])
    return a, b


def _counts_two_masks(x):
    return x[x > -9] + x[x == x.max()]


def _writes_to_numbers(x):
    a, b = torch.tensor(2), torch.tensor(2)
    a[...] = 3
    b[...] = 3
    return x.new_ones(a), x.new_ones(b)


@pytest.mark.parametrize("function", [_writes_to_one_of_two, _counts_two_masks, _writes_to_numbers])
def test_tensors_of_one_layout_are_told_apart(function):
    graphs_for(function, rows(5, 6, 7))


STEPS = [
    lambda x, k: x.transpose(0, -1),
    lambda x, k: x[..., :k],
    lambda x, k: x[k - 2 :],
    lambda x, k: x[:, ::k],
    lambda x, k: x[..., : n_of(x) // k + 1],
    lambda x, k: x.contiguous(),
    lambda x, k: (x + k).relu_(),
    lambda x, k: x * x.size(0) - x.sum(1, keepdim=True),
    lambda x, k: x.softmax(-1),
    lambda x, k: torch.cat([x, x[..., :k]], -1),
    lambda x, k: F.pad(x, (0, -n_of(x) % k)),
    lambda x, k: x.flatten(0, 1)[None],
    lambda x, k: x.unflatten(-1, (k, n_of(x) // k)).sum(-2) if n_of(x) % k == 0 else x + 1,
    lambda x, k: x.sin() if x.size(0) > x.size(1) else x.cos(),
    lambda x, k: x @ x.mT * (n_of(x) + 1) ** -0.5,
    lambda x, k: x + torch.ones(x.shape[1:]).tril(k - 3),
    lambda x, k: x.roll(n_of(x) // k, -1),
]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 24))]
)
def test_random_programs_agree_with_torch_at_random_shapes(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(STEPS), rng.randint(2, 4)) for _ in range(4)]

    def function(x):
        for step, k in steps:
            x = step(x, k)
        return x * 1.5, x.shape

    shapes = [[rng.choice((1, 2, 3, 4, 5, 6, 7, 8, 9)) for _ in range(3)] for _ in range(8)]
    graphs_for(function, matrices(*shapes), freeze=bool(seed % 2))


def test_the_symbols_of_dropped_graphs_are_freed():
    def environments_after_a_trace():
        graphs_for(lambda x: x + 1 if x.size(0) > x.size(1) else x, matrices((3, 4), (5, 6)))
        gc.collect()
        return sum(type(x) is ShapeEnv for x in gc.get_objects())

    assert environments_after_a_trace() >= environments_after_a_trace()

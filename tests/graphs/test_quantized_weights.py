"""Graphs over quantized weights: their views, and changes to them between calls."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn, remote, small_transformer
from torch import nn

import remotetensor as rt
from graphs.support import CLOSE, compiled, in_every_way, native_calls

X = randn(3, 32)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


VIEWS = {
    "transposed": lambda x, w: x @ w.T + x @ w.t() + x @ w.transpose(0, 1),
    "whole panels": lambda x, w: F.linear(x, w[16:48]).relu() + F.linear(x, w[:32]),
    "pieces": lambda x, w: sum(F.linear(x, piece) for piece in w.chunk(2)),
    "odd slices": lambda x, w: F.linear(x[:, 1:], w[3:30, 1:]) + F.linear(x, w[5:59:2]),
    "reshaped": lambda x, w: x @ w.view(32, 64) + w[:, 0],
    "filters": lambda x, w: F.conv2d(x.view(3, 32, 1, 1), w[..., None, None]),
    "detached": lambda x, w: F.linear(x, w.detach()) + F.linear(x, w.data.float()),
    "of a constant": lambda x, w: x[:, :16] + F.linear(X, w[:16]) - F.linear(X, w[16:32]),
    "computed": lambda x, w: F.linear(x, w * 2) + F.linear(x, w.T.contiguous().T),
    "looked up": lambda x, w: x + F.embedding(x[:, 0].gt(0).long(), w[16:]),
}
SQUARE_VIEWS = [VIEWS[name] for name in ("transposed", "filters", "detached", "computed")]


@in_every_way()
@pytest.mark.parametrize("name", VIEWS)
def test_views_of_a_quantized_weight(make, name):
    weight = rt.quantize(randn(64, 32, seed=1) / 6, "int8")
    function = lambda x: VIEWS[name](x, weight)  # noqa: E731
    assert_close(make(function, X)(X), function(X), rtol=1e-3, atol=1e-3)


def test_frozen_views_are_read_as_bytes_and_shared_by_every_shape():
    layer = nn.TransformerDecoderLayer(32, 4, 64, batch_first=True).eval()
    rt.accelerate(layer, weights="int4")
    run = rt.trace(layer, X[None], X[None, :2], freeze=True)
    for x in (X[None], randn(2, 5, 32)):
        with rt.strict():
            result = run(x, x[:, :2])
        assert_close(result, layer(x, x[:, :2]), rtol=1e-3, atol=1e-3)
    assert "packed_linear" not in str(run)


def test_a_returned_view_does_not_expose_the_frozen_weight():
    weight = rt.quantize(randn(16, 32), "int8")
    run = rt.trace(lambda x: (F.linear(x, weight), weight.T), X, freeze=True)
    run(X)[1].zero_()
    assert_close(run(X), (F.linear(X, weight), weight.T), **CLOSE)


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_an_embedding_compiles_with_dynamic_sizes(padding_idx):
    torch.compiler.reset()
    model = rt.accelerate(nn.Sequential(nn.Embedding(50, 32, padding_idx)), weights="int8")
    run = compiled(model, dynamic=True)
    for ids in (torch.arange(6).view(2, 3), torch.arange(20).view(4, 5)):
        assert_close(run(ids), model(ids))
        assert native_calls(run, ids) == {"embedding": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_quantized_transformer_compiles_with_dynamic_sizes(name):
    torch.compiler.reset()
    model, inputs = small_transformer(name)
    rt.accelerate(model, weights="int8")
    assert_close(
        compiled(model, dynamic=True)(**inputs)[0], model(**inputs)[0], rtol=1e-3, atol=1e-3
    )


def test_weights_of_other_widths_can_be_arguments():
    torch.compiler.reset()
    run = compiled(lambda x, weight: F.linear(x, weight) + 1, dynamic=True)
    for width in (30, 31, 50):
        weight = rt.quantize(randn(width, 32), "int8")
        assert_close(run(X, weight), F.linear(X, weight) + 1, **CLOSE)


@in_every_way("frozen", "compiled")
def test_a_graph_follows_a_weight_through_every_kind(make):
    model = rt.accelerate(nn.Sequential(nn.Linear(32, 32)), weights="int8")
    weight, values = model[0].weight, [randn(32, 32, seed=seed) for seed in range(3)]
    function = lambda x: model(x).relu()  # noqa: E731
    run = make(function, X)
    changes = [
        lambda: None,
        lambda: setattr(weight, "data", rt.quantize(values[0], "int4")),
        lambda: setattr(weight, "data", rt.quantize(values[1], "int8", transposed=True)),
        lambda: weight.requires_grad_().copy_(values[2]),
        lambda: rt.accelerate(model, weights="int4"),
        lambda: rt.restore(model),
    ]
    for change in changes:
        change()
        assert_close(run(X), function(X), rtol=1e-3, atol=1e-3)


@in_every_way("frozen", "dynamic")
def test_a_graph_of_floats_follows_them_when_they_are_quantized(make):
    model = rt.accelerate(nn.Sequential(nn.Linear(32, 32)))
    function = lambda x: model(x).relu()  # noqa: E731
    run = make(function, X)
    before = run(X)
    rt.accelerate(model, weights="int4")
    assert not torch.allclose(function(X), before, atol=1e-3)
    assert_close(run(X), function(X), **CLOSE)


def turn_into(weight, other):
    """The very same object changes its class, which no dictionary's version shows to Dynamo."""
    kept = {name: value for name, value in vars(weight).items() if name == "_is_param"}
    torch._C._swap_tensor_impl(weight, other)
    for name in ("__class__", "__dict__"):
        mine, theirs = getattr(weight, name), getattr(other, name)
        object.__setattr__(weight, name, theirs)
        object.__setattr__(other, name, mine)
    vars(weight).update(kept)


def widenings(weight):
    yield
    for seed, format in enumerate(["int8", None, "int4"]):
        values = randn(32, 32, seed=seed) / 6
        turn_into(weight, rt.quantize(values, format) if format else remote(values))
        yield


@in_every_way("frozen")
@pytest.mark.parametrize("first", ["int4", None])
def test_a_graph_stays_fused_as_a_weight_is_widened_in_place(make, first):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    run = make(rt.accelerate(model, weights=first), X)
    for _ in widenings(model[0].weight):
        assert_close(run(X), model(X), rtol=1e-3, atol=1e-3)
        assert native_calls(run, X) == {"linear": 2}


@in_every_way("frozen", "built")
@pytest.mark.parametrize("first", ["int4", None])
def test_the_views_that_a_graph_takes_follow_a_widened_weight(make, first):
    model = rt.accelerate(nn.Sequential(nn.Linear(32, 32)), weights=first)
    function = lambda x: [view(x, model[0].weight) for view in SQUARE_VIEWS]  # noqa: E731
    run = make(function, X)
    for _ in widenings(model[0].weight):
        assert_close(run(X), function(X), rtol=1e-3, atol=1e-3)


@in_every_way("frozen", "built")
def test_a_graph_reads_what_it_has_written_to_a_quantized_weight(make):
    def model():
        weight, other = (rt.quantize(randn(32, 32, seed=seed) / 6, "int8") for seed in (1, 2))

        def function(x):
            before = F.linear(x, weight)
            weight.mul_(-2)
            return before, F.linear(x, weight), F.linear(x, other).relu()

        return function

    run, reference = make(model(), X), model()
    for _ in range(2):
        assert_close(run(X), reference(X), rtol=1e-3, atol=1e-3)


def test_a_frozen_trace_keeps_its_copy_of_a_widened_weight_for_new_shapes():
    layer = rt.accelerate(nn.Sequential(nn.Linear(32, 32)), weights="int8")
    run, expected = rt.trace(layer, X, freeze=True), layer(X)
    turn_into(layer[0].weight, remote(randn(32, 32)))
    assert_close((run(X), run(X[:2])), (expected, expected[:2]), **CLOSE)

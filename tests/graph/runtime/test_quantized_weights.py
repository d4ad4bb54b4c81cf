"""Graphs over quantized weights: their views, and changes to them between calls."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn, small_transformer
from torch import nn

import remotetensor as rt
from graph.support import CLOSE, compiled, in_every_way, native_calls

pytestmark = pytest.mark.filterwarnings("ignore:a quantized weight was given an update")

X, NUDGES = randn(3, 32), randn(64, 32, seed=7) * 3e-3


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


@in_every_way()
@pytest.mark.parametrize("name", VIEWS)
def test_views_of_a_quantized_weight(make, name):
    weight = rt.quantize(randn(64, 32, seed=1) / 6, "int8")
    function = lambda x: VIEWS[name](x, weight)  # noqa: E731
    assert_close(make(function, X)(X), function(X), rtol=1e-3, atol=1e-3)


@in_every_way()
def test_indexing_by_a_tensor_reads_only_those_rows(make):
    weight = rt.quantize(randn(64, 32), "int8")
    index = torch.tensor([[3, 63, 0], [-1, -64, 3]])
    run = make(lambda index: weight[index], index)
    with rt.strict():
        result = run(index)
    assert torch.equal(result, weight.to_torch()[index])
    assert native_calls(run, index)["embedding"] == 1
    for outside in (64, -65):
        with pytest.raises(IndexError):
            run(torch.full_like(index, outside))


def test_indexing_by_a_tensor_stays_in_the_executor():
    weight = rt.quantize(randn(64, 32), "int4")
    run = rt.trace(lambda index: weight[index], torch.tensor([3, -1]))
    assert "quantized_embedding(" in str(run)


def test_frozen_views_are_read_as_bytes_and_shared_by_every_shape():
    layer = nn.TransformerDecoderLayer(32, 4, 64, batch_first=True).eval()
    rt.accelerate(layer, weights="int4")
    run = rt.trace(layer, X[None], X[None, :2], freeze=True)
    for x in (X[None], randn(2, 5, 32)):
        with rt.strict():
            result = run(x, x[:, :2])
        assert_close(result, layer(x, x[:, :2]), rtol=1e-3, atol=1e-3)
    assert "packed_linear" not in str(run)


@in_every_way()
@pytest.mark.parametrize("finish", [lambda y: y, torch.relu_], ids=["returned", "written"])
def test_a_matmul_is_not_taken_for_a_view_of_its_weight(make, finish):
    model = two_layers("int8")
    run = make(lambda x: finish(model[2](model[0](x))), X)
    assert_close(run(X), finish(model[2](model[0](X))), **CLOSE)
    assert native_calls(run, X) == {"linear": 2}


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


@in_every_way("frozen")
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


def nudge(weight):
    weight.add_(NUDGES.view(-1)[: weight.numel()].view(weight.shape))


# Each is too fine for the format. Through an alias, the weight itself changes only at its next use.
WIDENINGS = {
    "directly": nudge,
    "through data": lambda weight: nudge(weight.data),
    "through a view": lambda weight: nudge(weight.T[3:9]),
}
widening = pytest.mark.parametrize("widen", WIDENINGS.values(), ids=WIDENINGS)


def two_layers(format):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    return rt.accelerate(model, weights=format)


@in_every_way("frozen")
@widening
def test_a_graph_stays_fused_as_a_weight_is_widened_and_made_small_again(make, widen):
    model = two_layers("int4")
    run, weight = make(model, X), model[0].weight
    run(X)
    for change, format in (
        (widen, None),
        (lambda _: rt.accelerate(model, weights="int4"), "int4"),
        (lambda w: w.data.copy_(w.to_torch() + randn(32, 32).sign() / 50), "int8"),
        (widen, None),
    ):
        change(weight)
        with rt.strict(), rt.profile() as profile:
            result = run(X)  # Before anything else has used the weight.
        assert_close(result, model(X), **CLOSE)
        assert (getattr(weight, "format", None), profile.native) == (format, {"linear": 2})


@in_every_way()
@widening
def test_a_graph_can_be_made_right_after_a_widening(make, widen):
    model = two_layers("int8")
    widen(model[0].weight)
    assert_close(make(model, X)(X), model(X), **CLOSE)


@in_every_way("frozen", "dynamic")  # Dynamo cannot give symbolic sizes to `kept`.
@widening
def test_views_follow_a_widened_weight(make, widen):
    weight = rt.quantize(randn(64, 32, seed=1) / 6, "int8")
    kept, names = weight[16:48], ("transposed", "whole panels", "pieces", "odd slices", "filters")
    function = lambda x: [F.linear(x, kept), *(VIEWS[name](x, weight) for name in names)]  # noqa: E731
    run = make(function, X)
    run(X)
    widen(weight)
    assert_close(run(X), function(X), **CLOSE)
    assert type(weight) is rt.RemoteTensor


@in_every_way("frozen", "built")
@widening
def test_a_widened_weight_can_be_an_argument(make, widen):
    weight = rt.quantize(randn(64, 32, seed=1) / 6, "int8")
    function = lambda x, weight: F.linear(x, weight).relu()  # noqa: E731
    run = make(function, X, weight)
    run(X, weight)
    widen(weight)
    assert_close(run(X, weight), function(X, weight), **CLOSE)


@in_every_way("built", "dynamic", "compiled frozen")  # Dynamo leaves the write out of the graph.
@widening
def test_a_graph_reads_a_weight_that_it_has_itself_widened(make, widen):
    def made():
        model = two_layers("int8")
        weight, kept = model[0].weight, model[0].weight[:16]

        def function(x):
            before = model(x)
            widen(weight)
            return before, model(x), F.linear(x, kept)

        return function

    run, reference = make(made(), X), made()
    for _ in range(2):
        assert_close(run(X), reference(X), **CLOSE)


@widening
def test_a_frozen_trace_keeps_its_copy_of_a_widened_weight_for_new_shapes(widen):
    model = two_layers("int8")
    run, expected = rt.trace(model, X, freeze=True), model(X)
    widen(model[0].weight)
    assert_close((run(X), run(X[:2])), (expected, expected[:2]), **CLOSE)

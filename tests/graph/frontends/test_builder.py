"""`rt.Graph`, and the views that graphs run natively."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn, remote

import remotetensor as rt
from graph.support import assert_like_torch, built, native_calls


def test_operators_methods_and_functions_combine():
    weight, bias = randn(6, 4), remote(randn(6))

    def function(x, y):
        return {"out": torch.tanh(2 - bias * F.linear(x, weight)) @ y, "top": x.max(1).indices}

    inputs = randn(3, 4), randn(6, 2)
    run = built(function, *inputs)
    assert_like_torch(run, function, *inputs)
    assert isinstance(run(*inputs)["out"], rt.RemoteTensor)
    assert native_calls(run, *inputs) == {"linear": 2, "max": 1}


def test_proxies_have_shapes_and_dtypes():
    graph = rt.Graph()
    y = (graph.input(2, 3, dtype=torch.int64) / 2).T
    assert (y.shape, y.dtype, y.ndim, y.size(0), len(y)) == ((3, 2), torch.float32, 2, 3, 3)
    assert repr(y) == "Proxy(float32[3, 2])"
    with pytest.raises(RuntimeError, match="broadcast"):
        y + graph.input(5)


INDEX = torch.tensor([[2, -1], [0, 1]])
NATIVE = [
    lambda x: (x.view(-1, 5), x.mT.reshape(3, -1), x.flatten(1), x.unflatten(1, (2, -1))),
    lambda x: (x.permute(2, 0, 1), x[0].T, x[0].t(), x.transpose(0, -1), x.data, x.detach()),
    lambda x: (x[:1].squeeze(), x[:1, :1].squeeze(1), x.unsqueeze(-1), x[:1].expand(2, 3, -1, -1)),
    lambda x: (x.narrow(1, -3, 2), x.select(2, -1), x.unfold(2, 3, 2), x.view_as(x)),
    lambda x: (*x.chunk(2, 2), *x.split(3, 1), *torch.split(x, [1, 2]), *x.unbind(1), *x),
    lambda x: (x[1], x[..., None, 1::2], x[-2:, -1, 7:], x[None, :, 1:-1], x[:], x[1, 2, 3]),
    lambda x: (x[INDEX], x[:, INDEX], x[INDEX, INDEX[0]], x[..., INDEX, INDEX]),
    lambda x: (F.pad(x, (1, 2)), F.pad(x, (0, 1, 2, 0), value=3.0)),
]


@pytest.mark.parametrize("of_an_input", [True, False])
@pytest.mark.parametrize("views", NATIVE)
def test_views_and_indexing_are_native(views, of_an_input):
    function = views if of_an_input else lambda x: views(x + 1)
    run = built(function, x := randn(3, 4, 5))
    with rt.strict():
        results = run(x)
    assert_close(results, function(x))
    assert_like_torch(run, function, x)


def test_an_index_out_of_range_raises_torchs_error():
    run = built(lambda x, i: x[i, i], randn(3, 4), torch.tensor([0]))
    with pytest.raises(IndexError):
        run(randn(3, 4), torch.tensor([3]))


def test_any_other_function_calls_torch():
    def function(x):
        values, indices = torch.cummax(x * 2, -1)
        return torch.linalg.inv(values + torch.eye(4) * 9) + indices, x[x > 0].sum()

    run = built(function, x := randn(4, 4))
    assert_like_torch(run, function, x)
    with rt.profile() as profile:
        run(x)
    assert set(profile.fallback) == {"cummax", "linalg_inv", "getitem"}
    with rt.strict(), pytest.raises(rt.FallbackError, match="cummax"):
        run(x)
    assert "cummax(%0, -1)  # calls torch" in str(run)


def test_only_what_the_outputs_need_runs():
    graph = rt.Graph()
    x = graph.input(4)
    x.cummax(-1)
    assert native_calls(graph.compile(x.exp()), randn(4)) == {"exp": 1}


def test_two_graphs_do_not_mix():
    first, second = rt.Graph(), rt.Graph()
    with pytest.raises(rt.GraphError, match="different graphs"):
        first.input(2) + second.input(2)
    with pytest.raises(rt.GraphError, match="different graphs"):
        first.compile(second.input(2))


@pytest.mark.parametrize(
    "read", [bool, int, float, torch.Tensor.item, torch.Tensor.tolist, lambda x: len(x.nonzero())]
)
def test_values_cannot_be_read(read):
    with pytest.raises(rt.GraphError, match="values of a symbolic tensor"):
        read(rt.Graph().input(1))


def test_calls_are_checked():
    graph = rt.Graph()
    run = graph.compile(graph.input(2, 3, name="a") - graph.input([3], name="b"))
    a, b = randn(3, 2).T, randn(3)
    assert_close(run(b=b, a=a), a - b)
    with pytest.raises(TypeError, match=r"takes the inputs \(a, b\)"):
        run(a)
    with pytest.raises(ValueError, match=r"input b .* float32\[3\], not float64\[3\]"):
        run(a, b.double())
    with pytest.raises(TypeError, match="must be a tensor"):
        run(a, 1)
    with pytest.raises(ValueError, match="no device"):
        graph.compile(graph.input(1), "tpu")


def test_constants_are_read_again_unless_frozen():
    graph, weight, x = rt.Graph(), torch.ones(3), randn(3)
    y = graph.input(3) * graph.constant(weight).exp() + graph.constant([1.0, 2.0, 3.0])
    live, frozen = graph.compile(y), graph.compile(y, freeze=True)
    weight.zero_()
    assert_close(live(x), x + torch.arange(1, 4))
    assert_close(frozen(x), x * torch.e + torch.arange(1, 4))
    weight.data = torch.ones(4)
    with pytest.raises(rt.GraphError, match="changed its shape"):
        live(x)


def test_a_strided_input_is_written_in_place():
    x = torch.zeros(3, 2).T
    built(lambda x: x.view(-1).add_(1), x)(x)
    assert x.sum() == 6


def test_gradients_flow_through_a_graph():
    x, weight = randn(2, 3).requires_grad_(), randn(3, 3).requires_grad_()
    function = lambda x: (x[:, 1:].sum() * (x @ weight).tanh()).sum()  # noqa: E731
    expected = torch.autograd.grad(function(x), (x, weight))
    assert_close(torch.autograd.grad(built(function, x)(x), (x, weight)), expected)


def test_what_is_recorded_after_compiling_is_no_part_of_the_result(implements):
    graph = rt.Graph()
    x = graph.input(2)
    run = graph.compile(torch.neg(x))
    x.add_(graph.input(2))
    implements(torch.neg)(lambda x: x * 5)  # Which compiles it again.
    assert (run(given := torch.ones(2)).tolist(), given.tolist()) == ([5, 5], [1, 1])

"""torch.compile captures accelerated models whole, and gives torch's results."""

import pytest
import torch
from common import (
    assert_close,
    convnet,
    gradients,
    mlp,
    randn,
    remote,
    small_transformer,
    tied,
    with_reference,
)
from torch import nn

import remotetensor as rt


class Recorder:
    """A backend that runs graphs unchanged, and keeps the names of their operations."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, example_inputs):
        calls = [node.target for node in graph.graph.nodes if node.op.startswith("call_")]
        self.graphs.append([getattr(target, "__name__", target) for target in calls])
        return graph.forward


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)


PLAIN_MODELS = {
    "mlp": (mlp, randn(3, 8), "linear"),
    "convnet": (convnet, randn(2, 3, 8, 8), "conv2d"),
    "tied": (tied, torch.arange(6), "embedding"),
    "encoder_layer": (encoder_layer, randn(2, 5, 8), "linear"),
}


@pytest.mark.parametrize("remote_input", [False, True])
@pytest.mark.parametrize("name", PLAIN_MODELS)
def test_a_torch_model_is_captured_whole(name, remote_input):
    build, x, operation = PLAIN_MODELS[name]
    model, reference = with_reference(build().eval())
    recorder = Recorder()
    compiled = torch.compile(model, backend=recorder, fullgraph=True)
    with torch.no_grad():
        for _ in range(2):
            assert_close(compiled(remote(x) if remote_input else x), reference(x))
    [graph] = recorder.graphs
    assert operation in graph


@pytest.mark.parametrize("name", ["bert", "llama", "vit", "resnet"])
def test_a_transformers_model_is_captured_whole(name):
    reference, inputs = small_transformer(name)
    model, _ = with_reference(reference)
    recorder = Recorder()
    with torch.no_grad():
        result = torch.compile(model, backend=recorder, fullgraph=True)(**inputs)
        assert_close(result[0], reference(**inputs)[0])
    [graph] = recorder.graphs
    operation, layer = ("conv2d", nn.Conv2d) if name == "resnet" else ("linear", nn.Linear)
    assert graph.count(operation) == sum(isinstance(m, layer) for m in model.modules())


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ["mlp", "convnet"])
def test_a_compiled_model_trains(name, backend):
    build, x, _ = PLAIN_MODELS[name]
    model, reference = with_reference(build())
    result = torch.compile(model, backend=backend, fullgraph=True)(remote(x))
    expected = reference(x)
    assert_close(result, expected)
    result.square().sum().backward()
    expected.square().sum().backward()
    assert_close(gradients(model), gradients(reference))
    assert_close(model.state_dict(), reference.state_dict())


def test_operations_around_a_graph_break_are_not_confused():
    def function(x):
        tripled = x * 3
        torch._dynamo.graph_break()
        return tripled, x / 3, x + 3

    x, recorder = randn(5), Recorder()
    assert_close(torch.compile(function, backend=recorder)(remote(x)), function(x))
    assert recorder.graphs == [["mul"], ["div", "add"]]


def test_calls_that_break_the_graph_run_natively_with_their_own_meaning():
    @torch.compiler.disable(recursive=False)
    def untraced(x):
        return x * 3, x / 3, torch.sub(x, 3)

    def function(x):
        return x.sin(), *untraced(x), x.tolist()

    x = randn(5)
    on_device = remote(x)
    with rt.profile() as profile:
        result = torch.compile(function, backend="eager")(on_device)
    assert_close(result, function(x))
    assert {"mul", "div", "sub"} <= set(profile.native)


def test_shapes_can_be_dynamic():
    model, reference = with_reference(mlp())
    recorder = Recorder()
    compiled = torch.compile(model, backend=recorder, fullgraph=True, dynamic=True)
    for rows in (3, 5, 7):
        assert_close(compiled(remote(randn(rows, 8))), reference(randn(rows, 8)))
    assert len(recorder.graphs) == 1


def test_metadata_views_and_writes_are_traced():
    def function(x):
        y = x.view(x.shape[0], -1, 2).transpose(0, 1).to(x.device, x.dtype)
        x[0] = x.size(1) + x.ndim + len(x)
        x += 1
        return torch.cat(y.chunk(2), 1).sum(-1).T, y.max(0).indices, 2 - x, -x @ x.mT, x > 0

    x = randn(3, 4)
    on_device = remote(x)
    assert_close(torch.compile(function, backend="eager", fullgraph=True)(on_device), function(x))
    assert_close(on_device, x)


@pytest.mark.parametrize("backend", ["eager", rt.graph.compile_graph], ids=["eager", "ours"])
def test_methods_that_torch_writes_in_python_are_traced(backend):
    def function(x):
        operators = 2 - x, 2 / x, x**2, 2**x, torch.ones(4) ** x, x // 2, 5 // x, 5 % x
        return operators, len(x) * x, *reversed(x), x.norm(), x.split(1), x.unflatten(1, (2, 2))

    def square_in_place(x):
        x **= 2

    x = randn(3, 4)
    on_device = remote(x)
    assert_close(torch.compile(function, backend=backend, fullgraph=True)(on_device), function(x))
    torch.compile(square_in_place, backend=backend, fullgraph=True)(on_device)
    assert_close(on_device, x**2)


def test_our_methods_are_traced():
    def function(x):
        return x.to_torch() * 2, x.cpu() * 2

    x = randn(3)
    result = torch.compile(function, backend="eager", fullgraph=True)(remote(x))
    assert_close(result, (x * 2, x * 2))
    if torch.__version__ >= "2.13":  # 2.11 runs the captured graph with subclass dispatch on.
        assert type(result[0]) is torch.Tensor


def test_a_compiled_model_follows_accelerate_new_weights_and_restore():
    model, x = mlp(), randn(3, 8)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(x)
    rt.accelerate(model)
    assert_close(compiled(x), mlp()(x))
    model.load_state_dict(mlp(seed=1).state_dict())
    assert_close(compiled(x), mlp(seed=1)(x))
    rt.restore(model)
    assert_close(compiled(x), mlp(seed=1)(x))
    assert type(compiled(x)) is torch.Tensor

"""`torch.compile(model, backend="remotetensor")`."""

import copy
import gc
import importlib.metadata
import re
import weakref
from pathlib import Path

import pytest
import torch
from common import assert_close, convnet, gradients, mlp, randn, small_transformer, with_reference
from torch import nn

import remotetensor as rt
from graph.support import CLOSE, compiled, native_calls


class Counting:
    graphs = 0

    def __call__(self, graph, examples):
        self.graphs += 1
        return rt.graph.compile_graph(graph, examples)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def test_the_entry_point_names_the_backend():
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    target = re.search(r'torch_dynamo_backends]\nremotetensor = "(.*)"', project)[1]
    assert importlib.metadata.EntryPoint("", target, "").load() is rt.graph.compile_graph


@pytest.mark.parametrize("kind", ["plain", "cpu", "npu", "int8"])
def test_models_of_every_kind_run_natively_and_keep_their_type(kind):
    model, x = mlp(), randn(3, 8)
    if kind != "plain":
        rt.accelerate(model, **{"weights" if kind == "int8" else "device": kind})
    run, expected = compiled(model, fullgraph=True), model(x)
    assert native_calls(run, x) == {"linear": 2, "fused": 1}
    assert type(run(x)) is type(expected)
    assert getattr(run(x), "remote_device", None) == getattr(expected, "remote_device", None)
    assert_close(run(x), expected, rtol=1e-3, atol=1e-3)


def test_one_graph_serves_every_size():
    def function(x):
        rows, cols = x.shape
        y = x[: rows // 2 + 1].reshape(-1)[cols - 1 :]
        return (y * 2).softmax(-1) + torch.arange(y.size(0)) / cols, rows * cols

    backend = Counting()
    run = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for shape in [(5, 7), (9, 4), (6, 11)]:
        assert_close(run(randn(*shape)), function(randn(*shape)))
    assert backend.graphs == 1


@pytest.mark.parametrize(
    ("weights", "cache"),
    [
        pytest.param("int8", "dynamic", marks=pytest.mark.slow),
        (None, "dynamic"),
        pytest.param(None, "static", marks=pytest.mark.slow),
    ],
)
def test_generate_does_not_compile_for_each_token(weights, cache):
    model, inputs = small_transformer("llama")
    rt.accelerate(model, weights=weights)
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "cache_implementation": cache}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    expected = model.generate(**inputs, **settings)
    backend = Counting()
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    with rt.profile() as profile:
        result = model.generate(**inputs, **settings)
    assert_close(result.logits, expected.logits, **CLOSE)
    assert backend.graphs <= 3
    assert profile.native["fused"] >= 12 * 3


def test_graph_breaks():
    def function(x):
        y = (x * 2).exp()
        return (y - 1).sin() if y.sum() > 5 else (y + 1).cos()

    run = compiled(function)
    for x in (torch.ones(4), -torch.ones(4)):
        assert_close(run(x), function(x))
        assert native_calls(run, x)["fused"] >= 1


@pytest.mark.parametrize("accelerated", [False, True])
def test_training_is_right(accelerated):
    (model, reference), x = with_reference(convnet()), randn(2, 3, 8, 8)
    model = model if accelerated else copy.deepcopy(reference)
    with torch.enable_grad():
        compiled(model)(x).square().sum().backward()
        reference(x).square().sum().backward()
    assert_close(gradients(model), gradients(reference), **CLOSE)
    assert_close(model.state_dict(), reference.state_dict(), **CLOSE)


def test_modes_inside_a_graph():
    model, x = mlp(), randn(3, 8)
    with torch.enable_grad():
        run = compiled(torch.no_grad()(lambda x: model(x)), fullgraph=True)
        with rt.strict():
            assert not run(x).requires_grad
        assert torch.is_grad_enabled()
    mixed = torch.autocast("cpu")(lambda x: model(x))
    assert_close(compiled(mixed)(x), mixed(x))
    exact = torch.autocast("cpu", enabled=False)(lambda x: model(x))
    assert native_calls(compiled(exact), x) == {"linear": 2, "fused": 1}
    with torch.autocast("cpu"):
        assert compiled(model)(x).dtype == torch.bfloat16


def test_updated_weights_are_seen_unless_frozen():
    model, other, x = mlp(), mlp(seed=1), randn(3, 8)
    live, frozen = compiled(model), compiled(model, options={"freeze": True})
    before = live(x)
    assert_close(frozen(x), before)
    model[0].weight.data.neg_()
    assert_close(live(x), model(x))
    assert_close(frozen(x), before)
    # Dynamo gives it the graph that was frozen with the first model's weights.
    assert_close(compiled(other, options={"freeze": True})(x), other(x))


def test_a_graph_follows_changes_to_quantized_weights():
    model, x = rt.accelerate(mlp(), weights="int8"), randn(3, 8)
    run = compiled(model)
    changes = [
        lambda: None,
        lambda: model.load_state_dict(mlp(seed=1).state_dict()),
        lambda: setattr(model[0].weight, "data", rt.quantize(randn(16, 8), "int4")),
        lambda: setattr(
            model[0].weight, "data", rt.quantize(randn(16, 8), "int8", transposed=True)
        ),
        lambda: rt.restore(model),
        lambda: rt.accelerate(model, weights="int4"),
    ]
    for change in changes:
        change()
        assert_close(run(x), model(x), **CLOSE)


def test_a_frozen_graph_still_updates_its_buffers():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    counter = Counter()
    run = compiled(counter, options={"freeze": True})
    assert [run(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]
    assert counter.calls == 3


def test_other_subclasses_and_control_flow_run_in_torch():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            args = (args[0], args[1] * 2) if func is torch.add else args
            return super().__torch_function__(func, types, args, kwargs or {})

    assert compiled(lambda x: torch.add(x, 1))(torch.zeros(1).as_subclass(Doubling)).item() == 2
    choose = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1  # noqa: E731
    assert_close(compiled(choose, fullgraph=True)(-torch.ones(2)), torch.full((2,), 2.0).cos() + 1)


def test_options(capsys):
    compiled(lambda x: (x + 1).relu(), options={"print": True})(randn(3))
    assert "# fused: add, relu" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="no option 'frozen'"):
        compiled(lambda x: x + 2, options={"frozen": True})(randn(3))


def test_buffers_are_frozen_and_arguments_are_not_whatever_their_names():
    class Scaling(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.full((2,), 3.0))

        def forward(self, my_buffers_list):
            return my_buffers_list * self.scale

    module, x = Scaling(), torch.ones(2)
    run = compiled(module, options={"freeze": True})
    run(x)
    module.scale.zero_()
    assert run(x.add_(1)).tolist() == [6, 6]


def test_a_frozen_graph_lets_go_of_the_model_and_of_its_copies():
    def footprint(seed):
        model = mlp(seed=seed)
        compiled(model, options={"freeze": True})(randn(3, 8))
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        return weight() is None, rt.memory_stats().allocated

    # Dynamo keeps the examples of the first.
    _, second, *later = map(footprint, range(5))
    assert second[0]
    assert later == [second] * 3

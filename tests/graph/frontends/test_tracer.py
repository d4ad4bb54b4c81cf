"""`rt.trace`: when it traces again, and what it does with a module's state."""

import copy
import dataclasses
import threading

import numpy
import pytest
import torch
from common import assert_close, convnet, gradients, mlp, randn, small_transformer, with_reference
from torch import nn

import remotetensor as rt
from graph.support import CLOSE, assert_like_torch, native_calls
from remotetensor.graph.frontends.trace_cache import CAPACITY, TraceCache


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama", "vit", "resnet"])
def test_a_transformers_model_runs_natively(name, freeze):
    model, inputs = small_transformer(name)
    traced = rt.trace(model, freeze=freeze, **inputs)
    if "attention_mask" in inputs:
        inputs["attention_mask"] = inputs["attention_mask"].flip(0)
    with rt.strict():
        result = traced(**inputs)
    expected = model(**inputs)
    assert type(result) is type(expected)
    assert_close(result[0], expected[0], **CLOSE)
    assert traced.traces == 1
    if name == "llama":
        assert_close(result[1].layers[0].keys, expected[1].layers[0].keys, **CLOSE)


def test_a_matmul_that_overwrites_its_residual_can_be_returned():
    narrow, wide = randn(8, 8), randn(24, 8)
    function = lambda x: (x @ wide.T) @ wide + x @ narrow  # noqa: E731
    assert_like_torch(rt.trace(function, x := randn(4, 8), freeze=True), function, x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (torch.vmap(torch.sin), "vmap"),
        (lambda x: x + rt.ones(8), "torch's factories"),
        (lambda x: x.to("npu"), "choose the device"),
        (lambda x: torch.from_numpy(numpy.zeros((4, 8), "f")).add_(x), "from_numpy"),
    ],
)
def test_what_cannot_be_recorded_is_an_error(function, cause):
    with pytest.raises(rt.GraphError, match=cause):
        rt.trace(function, randn(4, 8))


def test_a_copy_has_its_own_weights():
    model, x = mlp(), randn(3, 8)
    copied = copy.deepcopy(rt.trace(model, x))
    model[0].weight.zero_()
    assert_close(copied(x), mlp()(x))


def test_torchs_attention_layer_is_opened_up():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), randn(2, 5, 8)
    traced = rt.trace(layer, x)
    assert_close(traced(x), layer(x), **CLOSE)
    assert native_calls(traced, x)["linear"] == 4


def test_a_formula_is_one_kernel_and_says_so():
    traced = rt.trace(lambda x: x / (x.abs().mean(-1, keepdim=True) + 1), x := randn(4, 8))
    assert native_calls(traced, x) == {"fused": 1}
    assert "# fused: abs, mean, add, div" in str(traced)


def test_other_arguments_trace_again():
    traced = rt.trace(lambda x, scale=1: x.reshape(len(x), -1) * scale, torch.ones(1, 2).long())
    assert traced(torch.ones(1, 2).long(), scale=1.0).dtype == torch.float32
    assert traced(torch.ones(1, 2).long(), scale=1).dtype == torch.int64
    for _ in range(2):
        assert_close(traced(randn(2, 3)), randn(2, 3))
    assert traced.traces == 4


def test_one_tensor_given_twice_is_not_assumed_of_later_calls():
    x, y = randn(3), randn(3, seed=1)
    assert_close(rt.trace(torch.sub, x, x)(x, y), x - y)


UPDATES = {
    "in place": lambda model: model[0].weight.data.mul_(2),
    "data": lambda model: setattr(model[0].weight, "data", randn(16, 8)),
    "assign": lambda model: model.load_state_dict(mlp(seed=1).state_dict(), assign=True),
    "submodule": lambda model: model.__setitem__(2, nn.Tanh()),
    "hook": lambda model: model[1].register_forward_hook(lambda *given: -given[-1]),
    "quantize": lambda model: rt.accelerate(model, weights="int4"),
}


@pytest.mark.parametrize("update", UPDATES)
def test_updates_are_seen_but_for_writes_to_frozen_weights(update):
    model, x = mlp(), randn(3, 8)
    before = model(x)
    live, frozen = rt.trace(lambda x: model(x), x), rt.trace(model, x, freeze=True)
    UPDATES[update](model)
    assert not torch.allclose(model(x), before)
    assert_close(live(x), model(x), **CLOSE)
    is_followed = update in ("assign", "submodule", "hook")
    assert_close(frozen(x), model(x) if is_followed else before, **CLOSE)


def test_a_frozen_graph_keeps_its_weights_for_new_shapes():
    model = mlp()
    frozen = rt.trace(model, randn(3, 8), freeze=True)
    model[0].weight.zero_()
    assert_close(frozen(randn(5, 8)), mlp()(randn(5, 8)), **CLOSE)


def test_tracing_changes_nothing_and_training_updates_statistics():
    (model, reference), x = with_reference(convnet()), randn(2, 3, 8, 8)
    state = torch.get_rng_state()
    traced = rt.trace(lambda x: model(x) + torch.rand(4) * 0, x)
    assert torch.equal(torch.get_rng_state(), state)
    for mode in (True, True, False):
        model.train(mode), reference.train(mode)
        assert_close(traced(x), reference(x), **CLOSE)
        assert_close(model.state_dict(), reference.state_dict(), **CLOSE)


class Remembering(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def forward(self, x):
        self.memory = x * 2 if self.memory is None else self.memory + x
        return self.memory


def test_no_proxy_is_left_in_a_module_and_its_assignments_are_repeated():
    module = Remembering(None)
    rt.trace(module, randn(3))
    assert module.memory is None
    module.memory = memory = randn(3)
    traced = rt.trace(module, x := randn(3, seed=1))
    assert module.memory is memory
    for step in (1, 2, 3):
        assert traced(x) is module.memory
        assert_close(module.memory, memory + step * x)
    assert traced.traces == 1


def test_a_branch_on_a_value_is_guarded_if_that_is_cheap():
    function = lambda x: x if x.sum() > 0 else -x * 2  # noqa: E731
    traced = rt.trace(function, torch.ones(3))
    for value in (1.0, -2.0, 3.0, -4.0):
        assert_like_torch(traced, function, torch.full((3,), value))
    assert traced.traces == 2
    function = lambda x: x * torch.arange(4).sum().item()  # noqa: E731
    assert_like_torch(rt.trace(function, randn(3)), function, randn(3))


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x.outer(x).mm(x[:, None]).any() else -x, lambda x: x * x.sum().item()],
)
def test_other_reads_of_values_are_errors_with_the_users_line(function):
    with pytest.raises(rt.GraphError, match=r"cannot branch.*test_tracer.py:\d+"):
        rt.trace(function, randn(3))
    assert torch.compiler.is_compiling() is False


@dataclasses.dataclass
class Box:
    value: torch.Tensor


def test_objects_can_be_results_and_arguments():
    traced = rt.trace(lambda x: (Box(x + 1), 5, None), randn(3))
    box, *others = traced(torch.zeros(3))
    assert_close((box.value, others), (torch.ones(3), [5, None]))
    traced = rt.trace(lambda box: box.value * 2, box)
    assert_close(traced(Box(torch.full((3,), 4.0))), torch.full((3,), 8.0))
    assert traced.traces == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_gradients_are_right(freeze):
    (model, reference), x = with_reference(mlp()), randn(3, 8).requires_grad_()

    def function(model, x):
        with torch.no_grad():
            scale = x.abs().sum()
        return (model(x) * scale).square().sum()

    with torch.enable_grad():
        function(reference, x).backward()
        expected, x.grad = x.grad, None
        rt.trace(lambda x: function(model, x), x, freeze=freeze)(x).backward()
    assert_close(x.grad, expected, rtol=1e-3, atol=1e-3)
    assert_close(
        gradients(model), [None] * 6 if freeze else gradients(reference), rtol=1e-3, atol=1e-3
    )


def test_modes_inside_and_outside_are_honoured():
    model, x = mlp(), randn(3, 8)
    traced = rt.trace(model, x)
    with torch.autocast("cpu"):
        assert traced(x).dtype == torch.bfloat16
    assert rt.trace(torch.autocast("cpu")(model), x)(x).dtype == torch.bfloat16
    assert_close(torch.vmap(traced)(x[None]), model(x)[None])
    assert_close(rt.trace(lambda x: traced(x) + 1, x)(x), model(x) + 1)
    with torch.inference_mode():
        assert_close(rt.trace(model, x.clone(), freeze=True)(x), model(x))


def test_an_implementation_of_the_users_is_called(implements):
    implements(torch.Tensor.lgamma)(lambda x: x + 100)
    assert_close(rt.trace(lambda x: (x * 0).lgamma(), x := randn(13, 1))(x), x * 0 + 100)


def test_threads_share_a_graph():
    model = mlp()
    function = lambda x: model(x).cummax(-1).values + 1  # noqa: E731
    traced, wrong = rt.trace(function, randn(40, 8), freeze=True), []

    def work(seed):
        x = randn(40, 8, seed=seed)
        results = [traced(x) for _ in range(50)]
        wrong.append(sum(not torch.allclose(y, function(x), atol=1e-4) for y in results))

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [0] * 4


def test_memory_is_reused_within_a_call_and_freed_after_it():
    weight, x = torch.eye(64), randn(256, 64)

    def function(x):
        for _ in range(20):
            x = x @ weight
        return x

    traced = rt.trace(function, x)
    before = rt.memory_stats().allocated
    rt.reset_peak_memory()
    traced(x)
    assert rt.memory_stats().peak - before < 4 * x.nbytes
    assert rt.memory_stats().allocated <= before


@pytest.mark.parametrize("freeze", [False, True])
def test_on_the_npu_a_graph_is_one_launch_and_keeps_its_intermediates(freeze):
    model, x = rt.accelerate(mlp(), "npu"), randn(64, 8)
    traced = rt.trace(model, x, freeze=freeze)
    with rt.strict(), rt.profile() as profile:
        result = traced(x)
    assert (profile.launches, profile.bytes_to_device, profile.bytes_to_host) == (1, x.nbytes, 0)
    assert result.remote_device == "npu:0"
    assert_close(result, mlp()(x), rtol=1e-2, atol=1e-2)


def test_the_npu_hands_what_it_lacks_to_torch():
    function = lambda x: (torch.cat([x, x]).double().exp() + 1).float().relu()  # noqa: E731
    traced = rt.trace(function, x := randn(4, 8), device="npu")
    with rt.profile() as profile:
        result = traced(x)
    assert "cat" in profile.fallback
    assert "the kernel declined" in str(traced)
    assert result.remote_device == "npu:0"
    assert_close(result, function(x))


def test_the_graph_that_was_used_longest_ago_is_the_one_dropped(monkeypatch):
    monkeypatch.setattr(TraceCache, "may_trace", lambda _: True)
    traced = rt.trace(torch.mul, x := randn(1), 1.0)
    for factor in range(2, CAPACITY + 2):
        traced(x, float(factor)), traced(x, 1.0)
    assert traced.traces == CAPACITY + 1
    traced(x, 2.0)
    assert traced.traces == CAPACITY + 2


def test_training_and_evaluation_at_their_own_shapes_keep_their_graphs():
    model = mlp()
    traced = rt.trace(model.train(), randn(3, 8))
    for _ in range(2):
        model.eval(), traced(randn(5, 8))
        model.train(), traced(randn(3, 8))
    assert traced.traces == 2


def test_an_attribute_that_a_result_is_given_is_given_again():
    def function(x):
        y = x + 1
        y.label, y.twice = "sum", x * 2
        return y

    traced = rt.trace(function, randn(4, 8))
    traced.wrapped = None  # It would stand in for a graph that raised.
    y = traced(x := randn(4, 8, seed=1))
    assert y.label == "sum"
    assert_close(y.twice, x * 2)


def test_a_module_can_be_made_in_a_trace_once_dynamo_has_patched_its_class():
    layers, x = nn.ModuleList([nn.Tanh(), nn.ReLU()]), randn(3)
    torch.compile(lambda x: x + 1, backend="eager")(x)
    traced = rt.trace(lambda x: layers[:1][0](x), x)
    for _ in range(2):
        layers[:1]
        assert native_calls(traced, x) == {"tanh": 1}
    assert traced.traces == 1


def test_a_formatted_count_is_guarded_and_other_text_is_refused():
    traced = rt.trace(lambda x: (x + 1, f"{(x > 0).sum():02} positive"), torch.ones(3))
    assert [traced(torch.full((3,), x))[1] for x in (2.0, -1.0)] == ["03 positive", "00 positive"]
    assert traced.traces == 2
    with pytest.raises(rt.GraphError, match="into text"):
        rt.trace(lambda x: f"{x + 1}", torch.ones(3))

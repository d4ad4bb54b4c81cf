"""`accelerate(weights=...)`: which weights it takes, and the model afterwards."""

import copy
import gc
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, plain, randn, relative_error, small_transformer
from torch import nn

import remotetensor as rt
from remotetensor.weights import protocols
from weights.quantized.support import (
    TOKENS,
    assert_near,
    dequantized,
    each_format,
    formats,
    network,
    quantized,
)


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_kind_of_layer_runs_natively(format, dtype):
    model = rt.accelerate(network().to(dtype), weights=format)
    with torch.no_grad(), rt.strict(), rt.profile() as profile:
        result = model(TOKENS)
    assert [profile.native[name] for name in ("embedding", "linear", "addmm")] == [1, 2, 1]
    assert "dequantize" not in profile.native
    assert_near(result, dequantized(model)(TOKENS))
    assert relative_error(result, network()(TOKENS)) < (0.02 if format == "int8" else 0.1)
    assert model.head.weight is model.embed.weight


@pytest.mark.parametrize(("format", "bits"), [("int8", 8.5), ("int4", 5)])
def test_no_float_copy_is_kept_even_by_an_optimizer(format, bits):
    gc.collect()
    before = rt.memory_stats().allocated
    layer = rt.accelerate(nn.Linear(512, 512, bias=False))
    optimizer = torch.optim.SGD(layer.parameters())
    rt.accelerate(layer, weights=format)
    assert optimizer.param_groups[0]["params"][0] is layer.weight
    assert rt.memory_stats().allocated - before == pytest.approx(512 * 512 * bits / 8, rel=0.2)


def test_int4_keeps_tables_heads_and_small_narrowing_layers_at_8_bits():
    sizes = {"head": (64, 500), "key": (64, 16), "query": (64, 64), "up": (64, 256)}
    layers = {name: nn.Linear(*size) for name, size in (sizes | {"down": (256, 64)}).items()}
    model = rt.accelerate(nn.ModuleDict(layers | {"embed": nn.Embedding(500, 64)}), weights="int4")
    finer = {name for name, format in formats(model).items() if format == "int8"}
    assert finer == {"embed.weight", "head.weight", "key.weight"}
    assert len(formats(model)) == 6


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({"*": "int4", "up": None}, {"embed": "int8", "head": "int8", "down": "int4"}),
        ({"up": "int8", "*": "int4", "head": None}, {"up": "int8", "down": "int4"}),
        ({"[eh]*": "int4"}, {"embed": "int4", "head": "int4"}),
        ({"[ud]*": "int4", "down": "int8"}, {"up": "int4", "down": "int8"}),
    ],
)
def test_formats_by_module(weights, expected):
    assert formats(quantized(weights)) == {f"{name}.weight": f for name, f in expected.items()}


def test_a_pattern_covers_the_modules_inside():
    model = nn.ModuleDict({"a": nn.Sequential(nn.Linear(4, 4)), "ab": nn.Linear(4, 4)})
    assert formats(rt.accelerate(model, weights={"*": "int8", "a": None})) == {"ab.weight": "int8"}


@pytest.mark.parametrize(
    ("weights", "complaint"),
    [
        ("int5", "'int8' or 'int4'"),
        (8, "'int8' or 'int4'"),
        ({"up": "float"}, "'int8' or 'int4'"),
        ({"*": "int8", "typo": None}, "'typo' matches no module"),
        ("int8", "down.weight: it holds NaN"),
    ],
)
def test_a_bad_config_leaves_the_model_as_it_was(weights, complaint):
    model = network()
    model.down.weight.data[0, 0] = math.nan
    with pytest.raises(ValueError, match=complaint):
        rt.accelerate(model, weights=weights)
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())


def test_quantizing_nothing_warns():
    with pytest.warns(UserWarning, match="no weight was quantized"):
        rt.accelerate(network().double(), weights="int8")


def test_ties_by_storage_and_weights_held_by_a_graph():
    model = network()
    model.head.weight = nn.Parameter(model.embed.weight.data)
    loss = model(TOKENS).sum()
    rt.accelerate(model, weights="int8")
    assert len(formats(model)) == 4
    assert model.head.weight is model.embed.weight
    assert relative_error(model(TOKENS).sum(), loss) < 0.02


def test_calling_it_again():
    model = quantized()
    packed = model.up.weight.packed
    model.extra = nn.Linear(4, 4).requires_grad_(False)
    rt.accelerate(rt.accelerate(model), weights="int8")
    assert model.up.weight.packed is packed
    assert "extra.weight" in formats(model)
    assert formats(rt.accelerate(model, weights="int4"))["up.weight"] == "int4"


@each_format
def test_restore_gives_plain_trainable_floats(format):
    model = quantized(format)
    expected, weight = plain(model(TOKENS)), model.up.weight
    rt.restore(model)
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    assert model.up.weight is weight
    assert model.head.weight is model.embed.weight
    assert_near(model(TOKENS), expected)


@pytest.mark.parametrize("cross", [False, True])
def test_multi_head_attention(cross):
    torch.manual_seed(0)
    model = rt.accelerate(nn.MultiheadAttention(32, 4, batch_first=True).eval(), weights="int8")
    query = randn(2, 5, 32)
    memory = randn(2, 7, 32, seed=1) if cross else query
    with torch.no_grad(), rt.strict():
        result = model(query, memory, memory, need_weights=False)[0]
    assert len(formats(model)) == 2
    assert_near(result, dequantized(model)(query, memory, memory)[0])


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_transformers_models(name, tmp_path):
    model, inputs = small_transformer(name)
    rt.accelerate(model, weights="int4")
    with torch.no_grad(), rt.profile() as profile:
        result = model(**inputs)[0]
    assert "dequantize" not in profile.native
    model.save_pretrained(tmp_path)
    assert_near(result, type(model).from_pretrained(tmp_path)(**inputs)[0])
    model.resize_token_embeddings(64, mean_resizing=False)
    assert model.get_input_embeddings()(torch.tensor([63])).shape == (1, 32)


def test_autocast():
    model = quantized()
    with torch.no_grad(), torch.autocast("cpu"):
        assert_near(model(TOKENS), dequantized(model)(TOKENS))


def test_torch_func():
    layer, x = quantized().up, randn(3, 2, 40)
    reference = dequantized(layer)
    assert_near(torch.vmap(layer)(x), reference(x))
    assert_near(torch.func.jacrev(layer)(x[0, 0]), reference.weight)
    assert_near(torch.func.jvp(layer, (x,), (x,))[1], F.linear(x, reference.weight))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_does_not_record_results_as_constants():
    model = quantized()
    traced = torch.jit.trace(model, TOKENS)
    assert_near(traced(TOKENS.flip(1)), plain(model(TOKENS.flip(1))))


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_torch_compile(backend):
    torch.compiler.reset()
    model = quantized("int4")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch.no_grad():
        for tokens in (TOKENS, TOKENS[:1, :3]):
            with rt.profile() as profile:
                result = compiled(tokens)
            assert "dequantize" not in profile.native
            assert_near(result, plain(model(tokens)))
            model.up.weight.mul_(2)
    compiled(TOKENS).square().sum().backward()
    reference = dequantized(model)
    reference(TOKENS).square().sum().backward()
    assert_near(model.up.bias.grad, reference.up.bias.grad)


def test_torchs_cache_of_compiled_graphs_does_not_outlive_our_operators(monkeypatch):
    weight, read = quantized().up.weight, Path.read_bytes
    key = weight._stable_hash_for_caching()
    monkeypatch.setattr(protocols, "revision", protocols.revision.__wrapped__)
    assert weight._stable_hash_for_caching() == key
    monkeypatch.setattr(Path, "read_bytes", lambda x: read(x) + b"#" * (x.name == "kernels.py"))
    assert weight._stable_hash_for_caching() != key


def test_a_first_compilation_may_have_only_quantized_weights(monkeypatch):
    from torch._functorch._aot_autograd import runtime_wrappers

    admitted = getattr(runtime_wrappers, "HANDLED_TYPES", ())
    at_start = tuple(kind for kind in admitted if kind is not rt.RemoteTensor)
    monkeypatch.setattr(runtime_wrappers, "HANDLED_TYPES", at_start, raising=False)
    torch.compiler.reset()
    layer, x = rt.accelerate(nn.Linear(40, 8, bias=False), weights="int8"), randn(3, 40)
    assert_near(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), plain(layer(x)))


@pytest.mark.slow
def test_torch_export():
    model = quantized()
    exported = torch.export.export(model, (TOKENS,)).module()
    assert_near(exported(TOKENS.flip(1)), plain(model(TOKENS.flip(1))))


@each_format
def test_the_npu_holds_the_same_weights(format):
    on_host, model = quantized(format), quantized(format, "npu")
    assert model.up.weight.remote_device == "npu:0"
    assert_equal(model.state_dict(), on_host.state_dict())
    assert (model.up.weight + 1).remote_device == "npu:0"
    result = model(TOKENS)
    assert result.remote_device == "npu:0"
    assert relative_error(result, on_host(TOKENS)) < 0.01
    result.sum().backward()
    assert model.up.bias.grad.remote_device == "npu:0"
    assert on_host.up.weight.to("npu").remote_device == "npu:0"
    assert copy.deepcopy(model).up.weight.remote_device == "npu:0"
    assert_equal(rt.accelerate(model, "cpu")(TOKENS), on_host(TOKENS))


def test_module_cpu_takes_all_of_a_model_off_the_npu():
    model = quantized("int4", "npu").cpu()
    assert {p.remote_device for p in model.parameters() if hasattr(p, "format")} == {"cpu"}
    assert_equal(model(TOKENS), quantized("int4")(TOKENS))
    assert quantized("int4", "npu").double().up.weight.remote_device == "npu:0"


SHARERS = {
    "transposed": lambda w: nn.Parameter(w.T),
    "rows": lambda w: nn.Parameter(w[3:9]),
    "flat": lambda w: nn.Parameter(w.view(-1)),
    "buffer": nn.Buffer,
}


@pytest.mark.parametrize("name", SHARERS)
def test_a_weight_that_shares_memory_in_another_form_stays_float_and_tied(name):
    model = network()
    model.sharer = SHARERS[name](model.up.weight.detach())
    with pytest.warns(UserWarning, match="^up.weight: not quantized"):
        rt.accelerate(model, weights="int8")
    assert set(formats(model)) == {"embed.weight", "head.weight", "down.weight"}
    model.up.weight.data.zero_()
    assert not model.sharer.any()


def test_layers_tied_through_a_transpose_stay_tied():
    model = network()
    model.back = nn.Linear(75, 40)
    model.back.weight = nn.Parameter(model.up.weight.T)
    with pytest.warns(UserWarning, match="up.weight, back.weight: not quantized"):
        rt.accelerate(model, weights="int4")
    assert model.back.weight.data_ptr() == model.up.weight.data_ptr()


def test_a_tie_to_a_module_of_any_kind_is_kept():
    model = network()
    model.norm.mirror = nn.Parameter(model.up.weight.data)
    rt.accelerate(model, weights="int8")
    assert model.norm.mirror is model.up.weight
    assert model.up.weight.format == "int8"

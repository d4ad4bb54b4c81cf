"""Gradients pass through quantized layers, whose own weights are frozen."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, plain, randn, relative_error, small_transformer
from torch import nn
from torch.utils.checkpoint import checkpoint

import remotetensor as rt
from remotetensor.weights.quantized import packed_calls
from remotetensor.weights.quantized.formats import FORMATS
from weights.quantized.support import (
    TOKENS,
    assert_near,
    dequantized,
    each_format,
    formats,
    network,
    quantized,
    random_blocks,
    weight_of,
)


@each_format
@pytest.mark.parametrize("slab", [1, 1 << 22])
def test_first_and_second_derivatives(format, slab, monkeypatch):
    monkeypatch.setattr(packed_calls, "_SLAB_WEIGHTS", slab)

    def derivatives(weight):
        x, bias = randn(2, 3, 40).requires_grad_(), randn(50).requires_grad_()
        loss = F.linear(x, weight, bias).mul_(0.1).square().sum()
        first = torch.autograd.grad(loss, (x, bias), create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), x)

    weight = rt.quantize(randn(50, 40, seed=1), format)
    with rt.profile() as profile:
        ours = derivatives(weight)
    assert profile.native["linear"] == 1
    assert not {"linear", "mm"} & set(profile.fallback)
    for actual, expected in zip(ours, derivatives(weight.to_torch()), strict=True):
        assert_near(actual, expected)


def assert_backward_kernel_is_exact(weight, grad):
    x = grad.new_zeros(*grad.shape[:-1], weight.size(1)).requires_grad_()
    result = F.linear(x, weight)
    with rt.profile() as profile:
        (actual,) = torch.autograd.grad(result, x, grad)
    assert profile.native == {"linear_backward": 1}
    expected = grad.double() @ weight.to_torch().double()
    assert actual.dtype == grad.dtype
    assert relative_error(actual, expected) < 8 * torch.finfo(grad.dtype).eps


@pytest.mark.parametrize("format", FORMATS)
def test_the_backward_kernel_reads_each_format(on_each_instruction_set, format):
    weight = weight_of(random_blocks(FORMATS[format], 301, 70))
    assert_backward_kernel_is_exact(weight, randn(2, 35, 301))


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(1, 5, 3), (3, 530, 833), (401, 33, 420)])
def test_the_backward_kernel_at_any_size(keeps_thread_count, threads, tokens, rows, cols):
    torch.set_num_threads(threads)
    for dtype in (torch.float32, torch.bfloat16):
        weight = rt.quantize(randn(rows, cols).to(dtype), "int8")
        for grad in (randn(rows, tokens).to(dtype).T, torch.ones(1, dtype=dtype)):
            assert_backward_kernel_is_exact(weight, grad.expand(tokens, rows))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = quantized()
    gradients = []
    for each in (model, dequantized(model)):
        x = randn(3, 40).requires_grad_()
        block = nn.Sequential(each.up, nn.Tanh(), each.down)
        checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
        gradients.append(x.grad)
    assert_near(*gradients)


@pytest.mark.parametrize("used", ["w", "w[16:32]"])
@pytest.mark.parametrize("written", ["w", "w[16:32]", "w[16:][:16].T", "w[17]"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_between_the_passes_is_noticed(used, written, mode):
    names = {"w": quantized().up.weight}
    loss = F.linear(randn(3, 40).requires_grad_(), eval(used, names)).sum()
    with mode():
        eval(written, names).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("use", ["F.linear(x, w)", "x @ w.T", "F.embedding(TOKENS, w)"])
def test_an_adapter_added_in_place_gets_its_gradient(use):
    def gradient(weight):
        adapter = torch.zeros(50, 40, requires_grad=True)
        merged = weight.float()  # Of a quantized weight, this is a quantized copy.
        merged += adapter
        result = eval(use, globals() | {"w": merged, "x": randn(3, 40)})
        return torch.autograd.grad(result.sum(), adapter)[0]

    weight = rt.quantize(randn(50, 40, seed=1).bfloat16(), "int8")
    assert_near(gradient(weight), gradient(weight.to_torch()))


def test_a_model_quantized_in_inference_mode_can_be_trained():
    layer = nn.Linear(8, 8, bias=False)
    with torch.inference_mode():
        rt.accelerate(layer, weights="int8")
    x = torch.ones(8, requires_grad=True)
    layer(x).sum().backward()
    assert_near(x.grad, layer.weight.to_torch().sum(0))


def test_quantized_weights_are_frozen_and_the_rest_trains():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    rt.accelerate(model, weights="int8")
    weight, bias = model.up.weight.to_torch(), plain(model.up.bias).clone()
    model(TOKENS).square().sum().backward()
    optimizer.step()
    assert not model.up.weight.requires_grad
    assert_equal(model.up.weight, weight)
    assert not torch.equal(model.up.bias, bias)


@pytest.mark.filterwarnings("ignore:most weights stay float")
def test_in_a_partly_frozen_model_the_trainable_weights_stay_float():
    model = network()
    model.embed.requires_grad_(False)
    assert set(formats(rt.accelerate(model, weights="int8"))) == {"embed.weight", "head.weight"}
    assert not rt.restore(model).embed.weight.requires_grad


def sinusoids(rows, width=40):
    angles = torch.arange(rows)[:, None] * 1e-4 ** torch.linspace(0, 1, width // 2)
    return torch.cat([angles.sin(), angles.cos()], 1)


@pytest.mark.parametrize(
    ("frozen", "counts"),
    [
        (lambda: nn.Embedding.from_pretrained(sinusoids(9)), False),
        (lambda: nn.Embedding.from_pretrained(sinusoids(5000).bfloat16()), False),
        (lambda: nn.ParameterList([F.pad(sinusoids(196), (0, 0, 1, 0))[None]]), False),
        (lambda: nn.ParameterList([torch.zeros(1, 197, 8)]), False),
        (lambda: nn.Embedding(96, 40), True),
        (lambda: nn.Embedding.from_pretrained(randn(96, 400) * 0.5**0.5), True),
        (lambda: nn.ParameterList([randn(1, 197, 8)]), True),
        (lambda: nn.Linear(8, 8, bias=False), True),
    ],
)
@pytest.mark.parametrize("name", ["table", "position_wise"])
@pytest.mark.filterwarnings("ignore:.* partly frozen")
def test_only_a_frozen_table_of_sinusoids_leaves_a_model_wholly_trainable(frozen, counts, name):
    model = network()
    model.add_module(name, frozen().requires_grad_(False))
    rt.accelerate(model, weights="int8")
    assert model.up.weight.requires_grad == counts
    assert ("up.weight" in formats(model)) != counts


@pytest.mark.parametrize("weights", [None, {"0": "int8"}, {"0": "int4"}])
def test_a_table_of_sinusoids_does_not_keep_trainable_weights_from_streaming(weights):
    layers = (nn.Linear(64, 64) for _ in range(8))
    model = nn.Sequential(nn.Embedding.from_pretrained(sinusoids(200, 64)), *layers)
    for max_memory in (90_000, 80_000):  # The second time, the table is wrapped already.
        rt.accelerate(model, weights=weights, max_memory=max_memory)
        assert any(isinstance(layer.weight, rt.OffloadedWeight) for layer in model[1:])


def test_asking_for_a_gradient_makes_a_parameter_float_again():
    model = quantized()
    values = model.up.weight.to_torch()
    model.up.requires_grad_()
    model(TOKENS).sum().backward()
    assert "up.weight" not in formats(model)
    assert_equal(model.up.weight, values)
    assert model.up.weight.grad.any()


@each_format
@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora(format, adapters_first):
    peft = pytest.importorskip("peft")
    model, inputs = small_transformer("llama")
    if not adapters_first:
        rt.accelerate(model, weights=format)
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj", "up_proj"])
    model = peft.get_peft_model(model, config)
    if adapters_first:
        rt.accelerate(model, weights=format)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert len(trainable) == 6
    assert len(formats(model)) == 9

    optimizer = torch.optim.Adam(trainable.values(), lr=0.01)
    losses = []
    for _ in range(8):
        losses.append(model(**inputs, labels=inputs["input_ids"]).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.05

    with torch.no_grad():
        tuned = model(**inputs).logits
        with model.disable_adapter():
            untuned = model(**inputs).logits
        merged = model.merge_and_unload()
        assert len(formats(merged)) == 9
        assert relative_error(merged(**inputs).logits, tuned) < 0.3 * relative_error(untuned, tuned)

"""A quantized weight behaves as its dequantized values would, or raises."""

import copy
import io
import math
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from common import assert_close, assert_equal, plain, randn, relative_error
from torch import nn

import remotetensor as rt
from weights.quantized.support import (
    TOKENS,
    assert_near,
    dequantized,
    each_format,
    formats,
    network,
    quantized,
)


def weight_and_values(format="int8"):
    weight = rt.quantize(randn(48, 40), format)
    return weight, weight.to_torch()


def test_it_looks_like_the_float_matrix():
    weight = rt.quantize(randn(48, 40).bfloat16(), "int4")
    assert isinstance(weight, rt.RemoteTensor)
    assert (weight.shape, weight.dtype, weight.stride()) == ((48, 40), torch.bfloat16, (40, 1))
    assert (weight.remote_device, weight.requires_grad) == ("cpu", False)
    assert type(weight.to_torch()) is torch.Tensor
    assert "int4" in repr(weight)


@pytest.mark.parametrize(
    ("arguments", "kind", "complaint"),
    [
        (([[1.0]], "int8"), TypeError, "takes a torch.Tensor"),
        ((torch.ones(2, 2), "int3"), ValueError, "'int8' or 'int4'"),
        ((torch.ones(4), "int8"), ValueError, "not a matrix"),
        ((torch.ones(0, 4), "int8"), ValueError, "not a matrix"),
        ((torch.ones(2, 2).long(), "int8"), ValueError, "torch.int64"),
        ((torch.ones(2, 2, device="meta"), "int8"), ValueError, "meta device"),
        ((torch.tensor([[1, math.nan]]), "int8"), ValueError, "NaN or infinity"),
        ((torch.tensor([[1, -math.inf]]), "int4"), ValueError, "NaN or infinity"),
        ((torch.tensor([[1, 2e37]]), "int4"), ValueError, "beyond 1e"),
        ((torch.ones(2, 2), "int8", "abacus"), ValueError, "no device"),
    ],
)
def test_quantize_refuses(arguments, kind, complaint):
    with pytest.raises(kind, match=complaint):
        rt.quantize(*arguments)


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (lambda w: F.linear(torch.ones(2, 39), w), RuntimeError),
        (lambda w: F.linear(torch.ones(2, 39, requires_grad=True), w), RuntimeError),
        (lambda w: F.linear(torch.ones(2, 40).half(), w), RuntimeError),
        (lambda w: F.linear(torch.ones(2, 40), w, torch.ones(47)), RuntimeError),
        (lambda w: torch.ones(3, 2, 40).mm(w.T), RuntimeError),
        (lambda w: F.embedding(torch.tensor([48]), w), IndexError),
        (lambda w: F.embedding(torch.tensor([-1]), w), IndexError),
        (lambda w: F.embedding(torch.tensor([1.0]), w), RuntimeError),
    ],
)
def test_bad_calls_raise_as_in_torch(use, kind):
    for weight in weight_and_values():
        with pytest.raises(kind):
            use(weight)


def test_a_misaligned_weight():
    values = randn(5, 40)
    shifted = torch.frombuffer(bytearray(801), dtype=torch.float32, offset=1).view(5, 40)
    shifted.numpy()[:] = values.numpy()
    assert_equal(rt.quantize(shifted, "int8").to_torch(), rt.quantize(values, "int8").to_torch())


def test_a_plain_tensor_in_an_npus_memory():
    values = rt.randn(5, 40, device="npu").as_plain()
    expected = rt.quantize(values.clone(), "int8").to_torch()
    assert_equal(rt.quantize(values, "int8").to_torch(), expected)


READS = [
    "w + 1",
    "w.sum(0)",
    "w.clone()",
    "w.double()",
    "w[3]",
    "w[5:21, ::3]",
    "w[16:32]",
    "w[16:].T[2]",
    "w[torch.tensor([4, 1])]",
    "w.T.reshape(-1)",
    "w.view(6, 8, 40).permute(2, 0, 1)[1]",
    "w[1].expand(3, 40)",
    "w.chunk(3)",
    "torch.cat([w, w])",
    "torch.ones(2, 48) @ w",
    "F.linear(w, w)",
    "F.linear(torch.ones(2, 40), w, torch.ones(2, 48))",
    "torch.zeros_like(w)",
    "w[2, 3].item()",
    "w[:2].tolist()",
    "w.is_pinned()",
    "torch.ones(48, 40).map_(w, min)",
    "torch.tensor(w.numpy())",
    "w.cpu() * 1",
    "w.view(torch.int32) + 0",
    "w[16:32].view(torch.uint8)[3:, 5].clone()",
    "w[16:].view(torch.int64).view(torch.float32)[2] * 1",
    "w.T.to(torch.half, memory_format=torch.contiguous_format).view(-1) * 1",
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("source", READS)
def test_any_other_use_sees_the_dequantized_values(source, mode):
    weight, values = weight_and_values()
    with mode():
        assert_close(
            eval(source, globals() | {"w": weight}), eval(source, globals() | {"w": values})
        )


def test_dequantizing_shows_as_a_fallback_and_views_do_not():
    weight, _ = weight_and_values()
    with rt.profile() as profile:
        assert type(weight.detach().T[1:].sum()) is rt.RemoteTensor
    assert profile.reasons == {"sum": {"a quantized weight has to be dequantized": 1}}
    with rt.strict(), pytest.raises(rt.FallbackError, match="dequantized"):
        torch.ones(2, 48) @ weight


WRITES = [
    "w.mul_(2)",
    "w.data.copy_(other)",
    "w.data += other",
    "w.data = other.clone()",
    "w[3] = 1",
    "w.data[3:20].zero_()",
    "w[16:32].add_(1)",
    "w.T[5].fill_(2)",
    "w.view(-1)[::7].neg_()",
    "w.view(torch.int32).zero_()[3].view(torch.float32).fill_(1)",
    "w[16:32].view(torch.uint8)[:, 8:].zero_()",
    "w.detach().masked_fill_(other > 0, 0)",
    "torch.add(other, 1, out=w)",
    "torch._foreach_add_([w], [other])",
    "nn.init.eye_(w)",
    "w.apply_(abs)",
    "w.map_(other, max)",
    "w.map2_(w, other, max)",
    "F.relu(w, inplace=True)",
]


@pytest.mark.filterwarnings("ignore:a quantized weight was given an update")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("source", WRITES)
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_write_takes_effect(device, source, mode):
    layer = rt.accelerate(nn.Linear(40, 48, bias=False), device, weights="int8")
    values, x = layer.weight.to_torch(), randn(3, 40)
    with mode():
        for target in (layer.weight, values):
            exec(source, globals() | {"w": target, "other": randn(48, 40, seed=1)})
    assert relative_error(layer(x), F.linear(x, values)) < 0.02


@each_format
def test_a_write_leaves_the_other_blocks_exactly_as_they_were(format):
    weight, values = weight_and_values(format)
    weight[3, 32:] = values[3, 32:] = 0
    assert_equal(weight.to_torch(), values)


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda w: w.t_(), "cannot change the layout"),
        (lambda w: w.resize_(2, 2), "cannot change the layout"),
        (lambda w: w.set_(torch.ones(2)), "no storage"),
        (lambda w: w.numpy().fill(0), "read-only"),
        (lambda w: w.requires_grad_(), "frozen"),
        (lambda w: setattr(torch.ones(48, 40), "data", w), "incompatible tensor type"),
        (lambda w: setattr(rt.ones(48, 40), "data", w.data), "incompatible tensor type"),
    ],
)
def test_a_write_that_cannot_take_effect_raises(write, complaint):
    weight, values = weight_and_values()
    with pytest.raises((RuntimeError, ValueError), match=complaint):
        write(weight)
    assert_equal(weight.to_torch(), values)


def test_assigning_data_rebinds_as_in_torch():
    weight = quantized().embed.weight
    kept, values = weight.data, weight.to_torch()
    weight.data = torch.ones(60, 8)
    assert (weight.shape, weight.format) == ((60, 8), "int8")
    assert isinstance(weight, nn.Parameter)
    weight.data = kept
    assert_equal(weight.to_torch(), values)


@each_format
def test_a_deep_copy_is_quantized_tied_and_independent(format):
    model = quantized(format)
    expected = model(TOKENS)
    duplicate = copy.deepcopy(model)
    model.up.weight.zero_()
    assert formats(duplicate) == formats(model)
    assert duplicate.head.weight is duplicate.embed.weight
    assert isinstance(duplicate.up.weight, nn.Parameter)
    assert_equal(duplicate(TOKENS), expected)


def test_it_pickles_as_a_plain_tensor():
    weight = quantized().up.weight
    pickled = pickle.dumps(weight)
    assert b"remotetensor" not in pickled
    assert type(pickle.loads(pickled)) is nn.Parameter
    assert_equal(pickle.loads(pickled), weight.to_torch())


@each_format
def test_the_state_dict_holds_tied_floats(format):
    model = quantized(format)
    state = model.state_dict()
    assert_equal(state, dequantized(model).state_dict())
    assert list(state) == list(network().state_dict())
    assert not isinstance(state["down.weight"], rt.RemoteTensor)
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert model.state_dict()["head.weight"].data_ptr() != state["head.weight"].data_ptr()
    torch.save(state, file := io.BytesIO())
    assert b"remotetensor" not in file.getvalue()
    assert_equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), state)
    assert safetensors.torch.save({"weight": state["down.weight"]})


def test_a_state_dict_owes_nothing_to_an_earlier_one():
    """An earlier entry "0.weight" is freed, and another "0.weight" may get its address."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8)))
    inner = rt.accelerate(model, weights="int8")[1]
    for _ in range(200):
        inner.state_dict()
        assert_equal(model.state_dict()["1.0.weight"], inner[0].weight.to_torch())


@each_format
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_takes_effect(format, assign):
    model, other = quantized(format), network(seed=1)
    model.load_state_dict(other.state_dict(), assign=assign)
    for name, weight in model.named_parameters():
        if isinstance(weight, rt.QuantizedWeight):
            new = other.get_parameter(name)
            new.data = rt.quantize(new, weight.format, transposed=weight.transposed).to_torch()
    assert len(formats(model)) == (0 if assign else 4)
    assert_near(model(TOKENS), other(TOKENS))


@each_format
def test_loading_its_own_state_changes_nothing(format):
    model = quantized(format).bfloat16()
    before = model.state_dict()
    model.load_state_dict(before)
    assert_equal(model.state_dict(), before)


def test_converting_the_model_keeps_it_quantized_where_it_can():
    model = quantized()
    expected, before = plain(model(TOKENS)), formats(model)
    with torch.no_grad():
        assert relative_error(model.half()(TOKENS), expected) < 0.01
    assert formats(model.cpu().to("cpu").share_memory()) == before
    assert model.head.weight is model.embed.weight
    assert model.up.weight.dtype == torch.float16
    assert relative_error(model.double()(TOKENS), expected) < 0.01
    assert not formats(model)
    assert model.head.weight is model.embed.weight

"""What other tools have quantized is held exactly, multiplied natively and saved bit for bit."""

import copy

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, randn
from graph.support import in_every_way, native_calls
from torch import nn

import remotetensor as rt
from remotetensor.backend import host
from remotetensor.weights.quantized import packing
from remotetensor.weights.quantized.formats import FORMATS
from remotetensor.weights.quantized.reordered import ReorderedWeight
from weights.quantized.support import assert_near
from weights.quantized.test_experts import (
    ALL_USES,
    ENDS,
    IDS,
    INPUTS,
    OUTPUTS,
    X,
    assert_near_on,
    on_packed_bytes,
)

pytestmark = pytest.mark.filterwarnings("ignore:a quantized weight was given an update")


def held(name, codes, scales, offsets=None, dtype=torch.float32, transposed=False):
    format, (*experts, rows, cols) = FORMATS[name], codes.shape
    factors = (x if x is None else x.to(format.factors).flatten(0, -2) for x in (scales, offsets))
    packed = packing.pack(
        packing.Blocks(format, codes.to(torch.int8).flatten(0, -2), *factors), experts
    )
    shape = (*experts, cols, rows) if transposed else codes.shape
    return rt.QuantizedWeight.of_packed(packed, name, shape, dtype, transposed, host())


def holder(weight):
    return nn.ParameterList([nn.Parameter(weight, requires_grad=False)])


def assert_holds(weight, expected, folder):
    assert_equal(weight.to_torch(), expected)
    assert_equal(weight.blocks().values(weight.dtype), expected)
    x = randn(3, weight.size(1)).to(weight.dtype)
    with rt.strict():
        assert_equal(F.embedding(torch.arange(len(weight)), weight), expected)
        assert_near(F.linear(x, weight), F.linear(x, expected))
    rt.save(holder(weight), folder / "file")
    (loaded,) = rt.load(holder(expected.to("meta")), folder / "file")
    assert loaded.block_format == weight.block_format
    assert_equal(loaded.packed, weight.packed)


def halves(data, start):
    return data[..., start : start + 2].clone().view(torch.float16)


def nibbles(data):
    return torch.cat([data & 15, data >> 4], -1)


def q4_k(data):
    """Eight blocks share two float16 factors, which multiply their 6-bit scales and minima."""
    first, second, third = data[..., 4:16].split(4, -1)
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], -1) * halves(data, 0).float()
    minima = torch.cat([second & 63, third >> 4 | second >> 6 << 4], -1) * halves(data, 2).float()
    return "int4_f32", nibbles(data[..., 16:].unflatten(-1, (4, 32))), scales, -minima


# How many float16 factors a block begins with, and its format, codes, scales and offsets.
GGUF = {
    "Q8_0": (1, lambda x: ("int8_f16", x[..., 2:].view(torch.int8), halves(x, 0))),
    "Q4_0": (1, lambda x: ("int4_f16_zero", nibbles(x[..., 2:]), halves(x, 0), x[..., :1] * 0 + 8)),
    "Q4_1": (2, lambda x: ("int4_f16", nibbles(x[..., 4:]), halves(x, 0), halves(x, 2))),
    "Q4_K": (2, q4_k),
}


@pytest.mark.parametrize("name", GGUF)
def test_gguf_blocks(name, tmp_path):
    gguf = pytest.importorskip("gguf")
    kind, (factors, take_apart) = gguf.GGMLQuantizationType[name], GGUF[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    torch.manual_seed(0)
    data = torch.randint(256, (18, 512 // weights, size), dtype=torch.uint8)
    # From float16's subnormals to its largest.
    sizes = torch.randn(*data.shape[:2], factors) * torch.logspace(-7, 5, 18)[:, None, None]
    data[..., : 2 * factors] = sizes.clamp(-65504, 65504).half().view(torch.uint8)
    expected = torch.from_numpy(gguf.quants.dequantize(data.flatten(1).numpy(), kind))
    format, *parts = take_apart(data)
    assert_holds(held(format, *(x.flatten(1) for x in parts)), expected, tmp_path)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("int4_f16_zero", torch.float16),
        *((f"int{bits}_f32_zero", x) for bits in (4, 8) for x in packing.FLOATS),
    ],
)
def test_scales_and_zero_points(format, dtype, tmp_path, on_each_instruction_set):
    """GPTQ, AWQ and compressed-tensors compute this, in the dtype of their scales."""
    torch.manual_seed(0)
    low, high = FORMATS[format].codes
    codes, zeros = torch.randint(low, high + 1, (18, 160)), torch.randint(low, high + 2, (18, 3))
    scales, groups = (torch.randn(18, 3) / 100).to(dtype), torch.arange(160) // 64
    expected = (codes - zeros[:, groups]).to(dtype) * scales[:, groups]
    blocks = groups[::32]
    assert_holds(
        held(format, codes, scales[:, blocks], zeros[:, blocks], dtype), expected, tmp_path
    )


def by_activation_order(*shape, transposed=False):
    """With the values that GPTQ's `g_idx` gives it."""
    torch.manual_seed(0)
    *experts, rows, cols = shape
    g_idx = torch.rand(*experts, 1, cols).argsort() // 32
    codes, factors = torch.randint(16, shape), (*experts, rows, -(-cols // 32))
    scales, zeros = (torch.rand(factors) / 20).half(), torch.randint(16, factors)
    groups, order = g_idx.expand(shape), g_idx.argsort(stable=True)
    values = (codes - zeros.gather(-1, groups)) * scales.float().gather(-1, groups)
    stored = held(
        "int4_f16_zero", codes.gather(-1, order.expand(shape)), scales, zeros, transposed=transposed
    )
    return ReorderedWeight.of(stored, order.squeeze(-2)), values.mT if transposed else values


MATMULS = {
    "linear": lambda x, w: F.linear(x, w, x[0, :OUTPUTS]),
    "by keyword": lambda x, w: F.linear(input=x, weight=w),
    "matmul": lambda x, w: x.view(2, 3, -1) @ w.T + x[0] @ w.t(),
    "addmm": lambda x, w: torch.addmm(x[0, :OUTPUTS], x, w.T),
    "whole panels": lambda x, w: F.linear(x, w[:16]),
}


@pytest.mark.parametrize(
    ("use", "device"),
    [
        *((x, "cpu") for x in MATMULS | ALL_USES),
        *((x, "npu") for x in ("linear", "grouped", "chosen")),
    ],
)
def test_reordered_columns_are_multiplied_natively(use, device):
    if use in ALL_USES:
        (weight, values), call = (
            by_activation_order(4, OUTPUTS, INPUTS),
            lambda x, w: ALL_USES[use](x, w, IDS, ENDS),
        )
    else:
        (weight, values), call = by_activation_order(OUTPUTS, INPUTS), MATMULS[use]
    weight = weight.to(device)
    plain_x, x = X.clone().requires_grad_(), rt.RemoteTensor.from_torch(X, device).requires_grad_()
    expected = call(plain_x, values)
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode(), on_packed_bytes() as profile:
            assert_near_on(device, actual := call(x, weight), expected)
        assert "dequantize" not in profile.native
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert_near_on(device, x.grad, plain_x.grad)


@in_every_way("built", "dynamic")
def test_reordered_columns_in_graphs(make):
    (first, values), (second, more) = (
        by_activation_order(OUTPUTS, INPUTS, transposed=x) for x in (False, True)
    )
    run = make(lambda x: F.linear(x, first).relu() + x @ second, X)
    with torch.no_grad():
        assert_near(run(X), F.linear(X, values).relu() + X @ more)
    assert native_calls(run, X)["linear"] == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_follows_the_index_and_the_sizes():
    weight, values = by_activation_order(4, OUTPUTS, INPUTS)

    def function(x, ids, weight):
        return F.linear(x, weight[ids[0]]) + (x[:, None] @ weight.mT[ids])[:, 0]

    run = torch.jit.trace(lambda x, ids: function(x, ids, weight), (X, IDS))
    assert_near(run(X[:3], IDS[3:] - 1), function(X[:3], IDS[3:] - 1, values))


def test_a_graph_follows_a_new_order():
    (weight, _), (other, values) = (
        by_activation_order(OUTPUTS, INPUTS),
        by_activation_order(OUTPUTS, INPUTS),
    )
    run = rt.trace(lambda x: F.linear(x, weight), X)
    assert "quantized_linear(" in str(run)
    weight.data = ReorderedWeight.of(other.as_stored(), INPUTS - 1 - other.order)
    assert_near(run(X), F.linear(X, values.flip(1)))
    weight.data = other.as_stored()
    assert_near(run(X), F.linear(X, other.as_stored().to_torch()))


@pytest.mark.parametrize("shape", [(OUTPUTS, INPUTS), (3, OUTPUTS, INPUTS)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_reordered_columns_are_a_weight_like_any_other(shape, transposed, is_streamed, tmp_path):
    weight, values = by_activation_order(*shape, transposed=transposed)
    model = holder(weight).append(nn.Parameter(copy.deepcopy(weight), requires_grad=False))
    rt.accelerate(
        model, max_memory=weight.packed.nbytes + weight.order.nbytes + 64 if is_streamed else None
    )
    assert (model[0].format, isinstance(model[0], rt.QuantizedWeight)) == ("int4", not is_streamed)
    facing = lambda w: w if transposed else w.mT  # noqa: E731
    with on_packed_bytes():
        assert_near(X @ facing(model[0]), X @ facing(values))
        if len(shape) == 3:
            assert_near(
                X[:2, None] @ facing(model[0])[IDS[3:5]], X[:2, None] @ facing(values)[IDS[3:5]]
            )
        elif not transposed:
            assert_equal(F.embedding(IDS.abs(), model[0]), values[IDS.abs()])
    assert_equal(model.state_dict()["0"], values)
    assert_equal(copy.deepcopy(model).half()[0].to_torch(), values.half())
    rt.save(model, tmp_path / "file")
    loaded, _ = rt.load(nn.ParameterList(values.to("meta") for _ in model), tmp_path / "file")
    assert_equal((loaded.packed, loaded.order), (weight.packed, weight.order))

    model.load_state_dict({"0": (new := randn(*values.shape)), "1": values})
    assert [w.format for w in model] == ["int4", "int4"]
    assert (model[0] - new).abs().max() < 0.3
    assert_near(X @ facing(model[0]), X @ facing(model[0].to_torch()))
    model[1].add_(1e-5 * new)
    assert_equal(model[1].to_torch(), values + 1e-5 * new)

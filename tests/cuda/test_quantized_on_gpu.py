"""Quantized matmuls on real tensor cores, at real sizes. These need a GPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import remotetensor as rt
from remotetensor import backend
from remotetensor.dispatch.kernels import kernel
from remotetensor.weights.quantized import expert_kernels, packing
from remotetensor.weights.quantized.formats import FORMATS

pytestmark = pytest.mark.gpu
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


def random_weight(name, rows, cols, dtype):
    """One with every code, and its values in float64. Its products are of about unit size."""
    format = FORMATS[name]
    lowest, highest = format.codes
    codes = torch.randint(lowest, highest + 1, (rows, cols), dtype=torch.int8)
    scales, noise = torch.randn(2, rows, -(-cols // 32))
    scales, zeros = scales / highest / math.sqrt(cols), ((lowest + highest) / 2 + noise).round()
    offsets = {"none": None, "added": -zeros * scales, "zero_points": zeros}[format.offsets]
    offsets = None if offsets is None else offsets.to(format.factors)
    blocks = packing.Blocks(format, codes, scales.to(format.factors), offsets)
    weight = rt.QuantizedWeight.of_packed(
        packing.pack(blocks), name, codes.shape, dtype, False, backend.host()
    )
    return weight.to("cuda"), blocks.values(torch.float32).to("cuda").double()


def on_gpu(*shape, dtype):
    return rt.randn(*shape, device="cuda", dtype=dtype)


def assert_product(x, weight, values):
    with rt.strict():
        result, again = F.linear(x, weight), F.linear(x, weight)
    expected = (x.to_torch().double() @ values.T).to(x.dtype)
    rounding = max(torch.finfo(x.dtype).eps, 2e-6)
    assert_close(result.to_torch(), expected, rtol=rounding, atol=5e-6, equal_nan=True)
    assert_close(result.to_torch(), again.to_torch(), rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_multiplied_and_dequantized(name, dtype):
    weight, values = random_weight(name, 203, 1096, dtype)
    assert torch.equal(weight.to_torch(), values.float().to(dtype))
    for rows in (1, 3, 8, 13, 48):
        assert_product(on_gpu(rows, 1096, dtype=dtype), weight, values)
    assert_product(on_gpu(1096, 5, dtype=dtype).T, weight, values)


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("width, depth", [(576, 1536), (2048, 2048), (768, 14336), (14336, 576)])
def test_layers_of_real_sizes(name, width, depth):
    weight, values = random_weight(name, width, depth, torch.bfloat16)
    for rows in (1, 2, 4, 8, 16, 33):
        assert_product(on_gpu(rows, depth, dtype=torch.bfloat16), weight, values)


@each_dtype
@pytest.mark.parametrize("name", ["int8", "int4_f16_zero"])
def test_what_is_not_finite_gives_what_torch_gives(name, dtype):
    weight, values = random_weight(name, 40, 640, dtype)
    x = on_gpu(4, 640, dtype=dtype)
    x[0, 3], x[1, -1], x[2, 7] = math.inf, -math.inf, math.nan
    assert_product(x, weight, values)


@pytest.mark.parametrize("rows, is_ours", [(48, True), (49, False)])
def test_many_rows_are_left_to_cublas(rows, is_ours):
    weight, values = random_weight("int4", 64, 256, torch.float16)
    x = on_gpu(rows, 256, dtype=torch.float16)
    with rt.profile() as profile:
        result = F.linear(x, weight)
    assert ("linear" in profile.native) == is_ours
    assert_close(result.to_torch().double(), x.to_torch().double() @ values.T, rtol=0, atol=1e-2)


def test_a_gated_pair_is_replayed_on_new_values():
    (gate, gate_values), (up, up_values) = (
        random_weight(name, 1536, 576, torch.float32) for name in ("int4", "int8")
    )
    x, graph = on_gpu(1, 576, dtype=torch.float32), torch.cuda.CUDAGraph()
    fused = kernel("fused_quantized_linear", "linear")
    layers = [gate.packed, up.packed], [gate.matrix[0], up.matrix[0]], [1536, 1536]
    fused(x, *layers, None, None, "silu x0", True)
    with torch.cuda.graph(graph), rt.strict():
        out = fused(x, *layers, None, None, "silu x0", True)
    values = x.to_torch().normal_().double()
    graph.replay()
    assert_close(out.to_torch(), (F.silu(values @ gate_values.T) * (values @ up_values.T)).float())


@pytest.mark.parametrize("height", [2, 70])
def test_experts_take_their_own_rows(height):
    weights, values = zip(
        *(random_weight("int4", 40, 96, torch.float32) for _ in range(3)), strict=True
    )
    packed = torch.stack([weight.packed for weight in weights])
    x, chosen = on_gpu(4, height, 96, dtype=torch.float32), torch.tensor([2, 0, 2, 1]).to("cuda")
    result = expert_kernels.over_columns(x, packed, weights[0].matrix[0], 40, None, chosen)
    expected = x.to_torch().double() @ torch.stack(values)[chosen].mT
    assert_close(result.cpu().double(), expected.cpu(), rtol=1e-4, atol=1e-4, check_device=False)

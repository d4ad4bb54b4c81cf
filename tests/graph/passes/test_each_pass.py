"""Each pass alone: what it rewrites, and the near misses that it must leave."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from common import randn
from torch import nn

import remotetensor as rt
from graph.support import after, assert_like_torch, compiled, native_calls
from remotetensor.backend import native
from remotetensor.graph.passes import (
    batch_norm,
    copies,
    epilogues,
    gelu,
    in_place,
    layouts,
    prepacking,
    quantized_ops,
    rms_norm,
    rotary,
    rows,
    shared_inputs,
    spelling,
)

X, Y = randn(3, 5, 16), randn(3, 5, 16, seed=1)
W, V, B = randn(16, 16, seed=2), randn(32, 16, seed=3), randn(16, seed=4)
IMAGE, FILTERS = randn(2, 16, 12, 12), randn(16, 16, 3, 3, seed=1) / 12


def norm_layer():
    layer = nn.BatchNorm2d(16).eval()
    for seed, tensor in enumerate([layer.weight, layer.bias, layer.running_mean]):
        tensor.data = randn(16, seed=seed)
    layer.running_var.data = randn(16).abs() + 0.5
    return layer


def test_local_writes_become_plain_calls():
    def function(x, y):
        z = x.exp().view(15, 16)
        z += y.view(15, 16)
        return F.relu(z, inplace=True).mul_(2).t()

    assert after([in_place.remove_local_writes], function, X, Y) == ["exp", "add", "relu", "mul"]


def write_under_a_view(x):
    z = x.exp()
    row = z[0]
    z += 1
    return z, row


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1) * 2,
        lambda x: x[0].add_(1) * 2,
        lambda x: x.contiguous().add_(1) * 2,
        lambda x: x.exp().add_(x.double()),
        write_under_a_view,
    ],
)
def test_writes_that_can_be_seen_stay(function):
    assert "add_" in after([in_place.remove_local_writes], function, X)


def test_copies_and_transposes_are_removed():
    def function(x):
        y = F.dropout(x.float().clone(), 0.5, training=False) * 1.0
        return y.transpose(0, 1).contiguous().exp(), y.permute(1, 2, 0).permute(2, 0, 1).sin()

    assert after([copies.remove_copies], function, X) == ["exp", "sin"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone(),
        lambda x: x.clone().zero_() + x,
        lambda x: x.clone() + x.zero_(),
    ],
)
def test_a_copy_that_matters_stays(function):
    assert "clone" in after([copies.remove_copies], function, X)


def test_matmuls_with_a_matrix_become_linear():
    def function(x):
        return x @ W, torch.addmm(B, x.view(-1, 16), W).view(3, 5, 16), x @ x.mT

    assert after([spelling.spell_as_linear], function, X) == ["linear", "linear", "matmul"]


def test_a_scaled_addmm_is_not_linear():
    function = lambda x: torch.addmm(B, x[0], W, alpha=2)  # noqa: E731
    assert after([spelling.spell_as_linear], function, X) == ["addmm"]


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantized_weights_are_opened(format):
    weight, turned = rt.quantize(V, format), rt.quantize(W, format, transposed=True)

    def function(ids):
        return F.linear(F.embedding(ids, weight) @ turned, weight)

    passes = [spelling.spell_as_linear, quantized_ops.open_weights]
    calls = after(passes, function, torch.arange(7))
    assert calls == ["quantized_embedding", "quantized_linear", "quantized_linear"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: B * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        lambda x: x / (1e-3 + (x * x).mean(2, True)).sqrt() * B,
        lambda x: x.square().mean([-1], keepdim=True).add(0.5).rsqrt() * x,
    ],
)
def test_rms_norm_is_found(function):
    assert after([rms_norm.recognize], function, X) == ["rms_norm"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
        lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
        lambda x: x / torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * x.add_(1),
    ],
)
def test_what_resembles_rms_norm_is_left(function):
    assert "rms_norm" not in after([rms_norm.recognize], function, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2))),
        lambda x: (torch.erf(x * math.sqrt(0.5)) + 1) * x / 2,
        lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    ],
)
def test_gelu_is_found(function):
    assert after([gelu.recognize], function, X, rtol=1e-5, atol=1e-6) == ["gelu"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.41)),
        lambda x: x * 0.6 * (1.0 + torch.erf(x / math.sqrt(2))),
        lambda x: x * 0.5 * (1.0 + torch.tanh(x / math.sqrt(2))),
        lambda x: x.sin() * 0.5 * (1.0 + torch.erf(x / math.sqrt(2))),
    ],
)
def test_what_resembles_gelu_is_left(function):
    assert "gelu" not in after([gelu.recognize], function, X)


@pytest.mark.parametrize(
    ("function", "found"),
    [
        (lambda x: torch.cat((-x[..., 8:], x[..., :8]), -1), True),
        (lambda x: torch.cat((-x.chunk(2, -1)[1], x.chunk(2, -1)[0]), 2), True),
        (lambda x: torch.cat((-x[..., :8], x[..., 8:]), -1), False),
        (lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), -1), False),
        (lambda x: torch.cat((-x[..., 6:], x[..., :6]), -1), False),
        (lambda x: torch.cat((-x[..., 8:], x[..., :8]), 1), False),
    ],
)
def test_only_a_half_rotation_is_found(function, found):
    assert after([rotary.recognize], function, X) == (["row_program"] if found else ["neg", "cat"])


def test_batch_norm_is_split():
    assert after([batch_norm.split], norm_layer(), IMAGE) == ["row_program"] * 3


def test_constant_matmuls_of_one_input_merge():
    def function(x):
        return F.linear(x, W, B).sin(), F.linear(x, V).cos(), F.linear(x.exp(), W).neg()

    merge = [shared_inputs.merge_matmuls]
    assert after(merge, function, X, freeze=True).count("linear") == 2
    assert after(merge, function, X).count("linear") == 3


QUANTIZED = [shared_inputs.merge_quantized_matmuls, epilogues.absorb]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 5, 200])
def test_quantized_matmuls_of_one_input_merge_whatever_their_formats(rows, dtype):
    layers = [(700, "int4"), (19, "int8"), (130, "int4")]
    weights = [rt.quantize(randn(n, 300, seed=n).to(dtype) / 17, kind) for n, kind in layers]
    biases = [randn(n, seed=1).to(dtype) for n, _ in layers]

    def function(x):
        plain = [F.linear(x, weight).neg() for weight in weights]
        return plain + [F.linear(x, *layer).neg() for layer in zip(weights, biases, strict=True)]

    passes = [quantized_ops.open_weights, shared_inputs.merge_quantized_matmuls]
    calls = after(passes, function, randn(rows, 300).to(dtype), rtol=0, atol=0)
    assert sorted(calls) == ["fused_quantized_linear"] * 2 + ["neg"] * 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "width"), [(1, 640), (7, 37), (200, 300)])
def test_a_gate_joins_its_two_quantized_matmuls(rows, width, dtype):
    gate, up = (
        rt.quantize(randn(width, 300, seed=seed).to(dtype) / 17, format)
        for seed, format in enumerate(["int4", "int8"])
    )
    x, bias = randn(rows, 300, seed=2).to(dtype), randn(width, seed=3).to(dtype)
    passes = [quantized_ops.open_weights, shared_inputs.merge_quantized_matmuls]
    close = {} if dtype == torch.float32 else {"rtol": 3e-2, "atol": 1e-2}
    for function in (
        lambda x: F.silu(F.linear(x, gate)) * F.linear(x, up),
        lambda x: F.linear(x, up, bias) * F.linear(x, gate, bias).relu().square(),
        lambda x: F.linear(x, up) * F.linear(x, gate),
    ):
        assert after(passes, function, x, **close) == ["fused_quantized_linear"]


@pytest.mark.parametrize(
    "source",
    [
        "(y := linear(x).relu()) * linear(x) + y",
        "(y := linear(x)).relu() * y",
        "(y := linear(x)) * y",
        "linear(x).relu() * linear(-x)",
        "linear(x).softmax(-1) * linear(x)",
        "linear(x, B).relu() * linear(x)",
        "(linear(x) > 0) * linear(x)",
        "F.linear(x, narrow).sigmoid() * linear(x)",
        "linear(x).relu() * (x.add_(1), linear(x))[1]",
    ],
)
def test_what_only_looks_like_a_gate(source):
    weight, narrow = rt.quantize(W, "int8"), rt.quantize(W[:1], "int8")
    scope = globals() | {"linear": lambda x, *bias: F.linear(x, weight, *bias), "narrow": narrow}
    passes = [quantized_ops.open_weights, shared_inputs.merge_quantized_matmuls]
    assert "mul" in after(passes, eval(f"lambda x: {source}", scope), X)


def test_a_quantized_matmul_does_not_move_before_its_bias():
    first, second = rt.quantize(W, "int8"), rt.quantize(V[:16], "int8")

    def function(x):
        y = F.linear(x, first, B).sin()
        return F.linear(x, second, y[0, 0]).cos()

    calls = after([quantized_ops.open_weights, *QUANTIZED], function, X)
    assert calls.count("fused_quantized_linear") == 2


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize(("rows", "width"), [(1, 640), (7, 37), (200, 100)])
def test_bias_residual_and_activation_join_a_quantized_matmul(format, rows, width):
    weight, bias = rt.quantize(randn(width, 300) / 17, format), randn(width, seed=1)
    x, y = randn(rows, 300, seed=2), randn(rows, width, seed=3)
    passes = [quantized_ops.open_weights, *QUANTIZED]
    for residual in (y, y.T.contiguous().T):
        function = lambda x, y: F.gelu(F.linear(x, weight) + bias + y)  # noqa: E731
        assert after(passes, function, x, residual) == ["fused_quantized_linear"]
    scaled = after(passes, lambda x: F.linear(x, weight) * bias, x)
    assert scaled == ["fused_quantized_linear", "mul"]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("bias", [None, B])
def test_an_infinite_scale_gives_infinities(freeze, bias):
    scale = B.clone()
    scale[3], scale[5] = math.inf, -math.inf

    def function(x, image):
        planes = F.conv2d(image, FILTERS, bias) * scale.view(-1, 1, 1)
        return F.linear(x, W, bias) * scale, (F.linear(x.neg(), W) + B) * scale, planes

    assert_like_torch(rt.trace(function, X, IMAGE, freeze=freeze), function, X, IMAGE)


@pytest.mark.parametrize(
    ("dtype", "x", "weight", "bias", "scale"),
    [(torch.float16, 300, -1, 300, 300), (torch.float32, 1e-20, 1e20, 0, 1e20)],
)
def test_a_frozen_scale_does_not_overflow_a_weight_or_a_bias(dtype, x, weight, bias, scale):
    x, weight = (torch.full((16, 1), value, dtype=dtype) for value in (x, weight))
    bias, scale = (torch.full((16,), value, dtype=dtype) for value in (bias, scale))
    function = lambda x: F.linear(x, weight, bias) * scale  # noqa: E731
    assert_like_torch(rt.trace(function, x, freeze=True), function, x)


def test_a_frozen_finite_scale_joins_a_matmul_with_a_bias():
    function = lambda x: F.linear(x, W, B) * B.view(1, 1, 16)  # noqa: E731
    assert after([epilogues.absorb], function, X, freeze=True) == ["fused_linear"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2**x.T,
        lambda x: torch.pow(2, x.T * 2).sin() + 1,
        lambda x: (2**x.T).T.exp(),
        lambda x: x.T + 2**x.T,
    ],
)
def test_a_number_to_a_power_has_the_strides_of_torch(function):
    assert_like_torch(rt.trace(function, V), function, V)
    assert_like_torch(compiled(function), function, V)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: F.conv2d(x, FILTERS, padding=1) * 2**s.T,
        lambda x, s: (F.conv2d(x, FILTERS, padding=1) * 2**s.T).view(2, -1),
        lambda x, s: torch.rand_like(F.conv2d(x, FILTERS, padding=1).mT * 2**s.T),
        lambda x, s: F.conv2d(2 ** x.contiguous(memory_format=torch.channels_last), FILTERS),
    ],
)
def test_a_packed_convolutions_layout_does_not_leak_through_a_power(function):
    inputs = IMAGE / 4, randn(12, 12) / 4
    assert_like_torch(rt.trace(function, *inputs, freeze=True), function, *inputs)


def repeated(x, copies, dim=2):
    shape = [*x.shape[:dim], copies, *x.shape[dim:]]
    return x.unsqueeze(dim).expand(shape).reshape(x.size(0), -1, *x.shape[2:])


def attend_after_a_write(q, k, v):
    keys, values = repeated(k, 3), repeated(v, 3)
    k.mul_(2)
    return F.scaled_dot_product_attention(q, keys, values)


attend = F.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("function", "shares"),
    [
        (lambda q, k, v: attend(q, repeated(k, 3), repeated(v, 3), k[0, 0, :, :5].T > -1), True),
        (lambda q, k, v: attend(q, repeated(k, 3), repeated(v, 3), scale=2, is_causal=True), True),
        (lambda q, k, v: attend(q, repeated(k, 3, dim=1), repeated(v, 3, dim=1)), False),
        (lambda q, k, v: attend(q, repeated(k, 3), repeated(v[:, :1], 6)), False),
        (lambda q, k, v: attend(q[:, :1], repeated(k, 3), repeated(v, 3)), False),
        (attend_after_a_write, False),
    ],
)
def test_attention_reads_repeated_heads_where_they_lie(function, shares):
    inputs = randn(2, 6, 5, 8), randn(2, 2, 7, 8, seed=1), randn(2, 2, 7, 8, seed=2)
    run = rt.trace(function, *inputs)
    assert ("enable_gqa=True" in str(run)) == shares
    assert_like_torch(run, function, *inputs)


def test_matmuls_on_both_sides_of_a_write_do_not_merge():
    function = lambda x: (F.linear(x, W).sin(), F.linear(x.add_(1), V).cos())  # noqa: E731
    assert after([shared_inputs.merge_matmuls], function, X, freeze=True).count("linear") == 2


def test_bias_scale_residual_and_activation_join_a_matmul():
    function = lambda x, y: F.gelu(y + (F.linear(x, W) * B + B)) * 2  # noqa: E731
    assert after([epilogues.absorb], function, X, Y) == ["fused_linear"]


def test_batch_norm_residual_and_activation_join_a_convolution():
    norm = norm_layer()
    function = lambda x: (norm(F.conv2d(x, FILTERS, B, padding=1)) + x).relu()  # noqa: E731
    passes = [batch_norm.split, epilogues.absorb]
    assert after(passes, function, IMAGE, freeze=True) == ["fused_conv2d"]


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda x, y: F.linear(x, W).relu() + y, ["fused_linear", "add"]),
        (lambda x, y: ((z := F.linear(x, W)).relu(), z), ["linear", "relu"]),
        (lambda x, y: torch.add(F.linear(x, W), y, alpha=2), ["linear", "add"]),
        (lambda x, y: F.linear(x[0], W) + y, ["linear", "add"]),
        (lambda x, y: F.linear(x, W) + x.zero_(), ["linear", "zero__", "add"]),
        (lambda x, y: F.linear(x, W).softmax(-1), ["linear", "softmax"]),
    ],
)
def test_an_epilogue_takes_only_what_it_can_compute(function, calls):
    assert after([epilogues.absorb], function, X, Y) == calls


FORMULAS = {
    "chain": lambda x, y: (x * y + 1).tanh().clamp(-0.5, 0.7) ** 2 - 3 / (y.abs() + 1),
    "reused": lambda x, y: (z := x - y) * z.sigmoid() + z,
    "choice": lambda x, y: torch.where(x > y, x, 0.1 * y).masked_fill(y < -1, -math.inf),
    "softmax": lambda x, y: (x / 3 + y).softmax(-1) + (2 - x).log_softmax(-1),
    "layer norm": lambda x, y: F.layer_norm(x + y, [16], B.to(x.dtype), B.to(x.dtype)),
    "standardize": lambda x, y: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "one for each row": lambda x, y: ((x - y) ** 2).sum(-1),
    "maximum": lambda x, y: (x - x.amax(-1, True)).exp().sum(-1, True).log(),
    "extremes": lambda x, y: torch.max(x, y) - x.max(-1, keepdim=True).values,
    "lengths": lambda x, y: x / x.norm(dim=-1, keepdim=True) * y.std(-1, keepdim=True),
    "vector norm": lambda x, y: y / torch.linalg.vector_norm(x, dim=-1, keepdim=True),
    "broadcast": lambda x, y: (x[:, :1] * y + x[..., :1]).relu(),
    "comparison": lambda x, y: (x * y).abs() >= 0.5,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_one_pass(name, dtype):
    tolerance = 4 * torch.finfo(dtype).eps
    x, y = X.to(dtype), Y.to(dtype)
    calls = after([rows.fuse], FORMULAS[name], x, y, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert [call for call in calls if call != "to"] == ["row_program"]


def test_a_formula_too_long_for_one_program_takes_several():
    def function(x):
        for index in range(50):
            x = (x + X[index % 3, index % 5]).sin()
        return x

    calls = after([rows.fuse], function, X)
    assert 1 < calls.count("row_program") <= len(calls) < 10


def test_integers_and_other_dimensions_are_not_fused():
    large = torch.tensor([2**40 + 1])
    assert after([rows.fuse], lambda n: n * 3 + 1, large, rtol=0, atol=0) == ["mul", "add"]
    assert after([rows.fuse], lambda x: x.exp().sum(1, True), X) == ["exp", "sum"]


def test_constant_weights_are_packed():
    function = lambda x, image: (F.linear(x, V), F.conv2d(image, FILTERS, B, padding=1))  # noqa: E731
    pack = [prepacking.pack_weights]
    assert after(pack, function, X, IMAGE, freeze=True) == ["packed_linear", "packed_conv2d"]
    assert after(pack, function, X, IMAGE) == ["linear", "conv2d"]


def test_only_a_layout_that_can_be_seen_is_restored():
    function = lambda x: F.conv2d(F.conv2d(x, FILTERS), FILTERS).view(2, -1)  # noqa: E731
    calls = after([prepacking.pack_weights, layouts.restore_observed], function, IMAGE, freeze=True)
    assert calls == ["packed_conv2d", "packed_conv2d", "laid_out"]


def test_weights_are_folded_only_when_frozen():
    function = lambda x: x @ (W.exp().mT * torch.arange(16).cumsum(0))  # noqa: E731
    assert native_calls(rt.trace(function, X, freeze=True), X) == {"linear": 1}
    assert native_calls(rt.trace(function, X), X) == {"exp": 1, "mul": 1, "linear": 1}


@pytest.mark.parametrize("bound", ["min", "max"])
def test_a_lone_bound_of_nan_gives_what_this_torch_gives(bound):
    def function(x):
        return (x * 2).clamp(**{bound: math.nan}) + 1

    x = torch.randn(4, 8)
    torch.testing.assert_close(rt.trace(function, x)(x), function(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool])
@torch.no_grad()
def test_every_local_write_keeps_its_dtype(dtype):
    x, calls = (X.abs() + 1).to(dtype), []
    for op in sorted(native.operations()):
        for operands in (0, 1) if hasattr(x, f"{op}_") else ():
            with contextlib.suppress(TypeError, RuntimeError):  # Torch has no such call.
                getattr(x.clone(), f"{op}_")(*[x] * operands)
                calls.append((f"{op}_", operands))
    assert ("gt_", 1) in calls

    def function(x):
        return [getattr(x.clone(), name)(*[x] * operands) for name, operands in calls]

    results = rt.trace(function, x)(x)
    assert [call for call, y in zip(calls, results, strict=True) if y.dtype != dtype] == []


def test_a_view_that_torch_must_take_is_still_known_to_be_one():
    buffer = torch.zeros(2, 2, dtype=torch.uint16)

    def function(x):
        before = buffer.float()
        buffer[0].copy_(x)
        return before

    run = rt.trace(function, x := torch.ones(2, dtype=torch.uint16), freeze=True)
    assert [run(x).sum().item() for _ in range(2)] == [0, 2]

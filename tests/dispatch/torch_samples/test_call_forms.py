"""The ways to write a call that op_db leaves out: each gives torch's result, where it should."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt

from .operands import remote_copy

pytestmark = pytest.mark.filterwarnings("ignore")


def _operands():
    generator = torch.Generator().manual_seed(0)
    floats = {"x": (3, 4), "y": (3, 4), "s": (4, 4), "v": (4,), "image": (2, 4, 6, 6)}
    operands = {name: torch.rand(size, generator=generator) + 0.5 for name, size in floats.items()}
    for name in ("i", "j"):
        operands[name] = torch.randint(1, 4, (3, 4), generator=generator)
    return operands | {"m": operands["x"] > 1, "n": operands["y"] > 1}


def _as_function(code):
    return lambda **operands: eval(
        code, {"torch": torch, "F": F, "op": operator, "np": np} | operands
    )


def _each(text):
    return pytest.mark.parametrize(
        "code", [c.strip() for c in text.replace("\n", ";").split(";") if c.strip()]
    )


def _compare(checker, code, **options):
    checker.compare(_as_function(code), (), _operands())
    checker.assert_agreed(**options)


_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
_BITWISE = ["and", "or", "xor", "lshift", "rshift"]


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [(name, "x", "y") for name in _ARITHMETIC]
    + [(name, "i", "j") for name in _ARITHMETIC + _BITWISE if name != "truediv"],
)
def test_operators_are_native(checker, name, left, right):
    for code in (
        f"op.__{name}__({left}, {right})",
        f"op.__{name}__({left}, 3)",
        f"op.__{name}__(3, {right})",
        f"op.__i{name}__({left}, {right})",
        f"op.__i{name}__({left}, 3)",
        f"{left}.__r{name}__({right})",
    ):
        _compare(checker, code)
    assert checker.counts["native"] == 6, checker.reasons


@_each("""
    -x; abs(x); ~i; ~m; x @ s; s.__rmatmul__(x); 1 < x; 1 >= x; 2 == i; 2 != i
    m + n; m * n; m * True; m.add_(n); m.mul_(n); m.maximum(n); m.minimum(n); torch.max(m, n)
    m + 1; m * x; m / n; m.sign(); m.sum(); m.cumsum(0); m.max(); m.any(1); m & n; m.eq_(n)
    m.logical_xor(n); m.logical_not(); m.logical_and_(n); m.where(n, m); m.masked_fill(n, True)
    x.where(m, y); x.where(m, other=2); torch.where(m, 1, 0); torch.where(m, 1.5, i)
    x.masked_fill(m, torch.tensor(2)); x.masked_fill(m, torch.tensor(2.0, dtype=torch.float64))
    x.bfloat16().masked_fill(m, torch.tensor(-1.0)); x.lerp(y, torch.tensor(0.5))
    x.addcmul(y, v, value=2); x.addcdiv_(y, v); x.clamp(torch.tensor(0.8), 1.2)
    x.clip(0.8); x.clip_(max=1); x.clamp(y, y + 1); x.clamp(max=y); i.clamp(1.5, 2.5)
    x.true_divide_(2); x.divide(y, rounding_mode="floor"); x.div_(y, rounding_mode=None)
    x.arctan2_(y); x.fix_(); x.negative_(); torch.rsub(x, y, alpha=2); v.ger(v)
    torch.special.expit(x); torch.special.erf(x); torch.special.gammaln(x)
    torch.special.log1p(x); torch.special.expm1(x); torch.special.softmax(x, 1)
    torch.special.log_softmax(x, 1); torch.linalg.matmul(x, s); torch.linalg.vector_norm(x, 3, 1)
    F.relu(x - 1, inplace=True); F.relu_(x); F.relu6(x, True); F.leaky_relu_(x - 1, 0.2)
    F.elu(x - 1, 2.0, True); F.elu_(x - 1); F.silu(x, inplace=True); F.mish(x, inplace=True)
    F.hardsigmoid(x, True); F.hardswish(x, True); F.hardtanh_(x, 0.8, 1.2); F.tanh(x); F.sigmoid(x)
    F.softplus(x, 2, 1); F.gelu(x, approximate="tanh"); F.softmax(x, dim=0, dtype=torch.float64)
    x.norm(); x.norm(1, 0, True); x.norm(dim=(0, 1)); x.dist(y, 3); F.normalize(x, out=y)
    x.var(1); x.var(False); x.std(1, False, True); x.var(correction=0); x.var(dim=1, keepdim=True)
    x.max(1); x.min(dim=0, keepdim=True); x.argmax(); x.cumsum_(1); x.prod(1); x.sum([]); x.amax([])
    torch.concat([x, y], 1); torch.stack((x, i), -1); x.gather(1, i); x.index_select(1, i[0])
    F.embedding(i, s); F.linear(v, s, v); F.layer_norm(x, (4,), v, v); torch.layer_norm(x, [4])
    F.rms_norm(x, [4]); F.batch_norm(x, v, v)
    torch.batch_norm(x, v, None, v, v, False, 0.1, 1e-5, False)
    F.max_pool2d(image, 2); torch.max_pool2d(image, 3, 2, 1); F.avg_pool2d(image, (2, 3))
    F.adaptive_avg_pool2d(image, 2); F.adaptive_avg_pool2d(image, (1, 1))
    x.addmm_(y, s); s.addr_(v, v); x[0].addmv_(s, v); x.copy_(v); x.fill_(2); torch.zero_(x)
    x.to(torch.int8); x.to(i); x.to(dtype=torch.half); x.type_as(i); x.t().contiguous()
    x.type(torch.float64); x.equal(y); x.isclose(y, atol=0.3); torch.clone(x); x.new_zeros(2, 3)
    x.sum(np.int64(1)); x.sum((np.int32(0),)); i * np.int8(3); F.max_pool2d(image, np.int64(2))
    torch.linalg.norm(x); torch.linalg.norm(v, 3); torch.linalg.norm(image, dim=(1, 2))
    x.round(decimals=1); x.round_(decimals=2); F.linear(x, v); F.pad(image, (1, 0, 2, 3), value=2)
    F.adaptive_avg_pool2d(image, (None, 2)); F.avg_pool2d(image, 9, ceil_mode=True)
    F.conv_transpose2d(image[0], s.view(4, 1, 2, 2), stride=2); F.embedding_bag(i.int(), s)
""")
def test_native_forms(checker, code):
    _compare(checker, code)
    assert checker.counts["native"] == 1, checker.reasons


@_each("""
    F.layer_norm(x, 4); F.rms_norm(x, 4); F.adaptive_avg_pool2d(image, [2])
    F.group_norm(image, 3); F.batch_norm(x, v, v, eps=-1); F.hardtanh(x, 1, 0)
    F.embedding(i, s, padding_idx=4); F.embedding(i + 9, s); F.embedding(-i, s); F.embedding(x, s)
    F.dropout(x, 2, False); F.softmax(i, 0); F.normalize(i); F.relu(m); F.leaky_relu(i)
    m - n; x - m; x - True; -m; m.abs(); m.argmax(); m.clamp(n, n); m.add(n, alpha=0.5); m << n
    i.add(j, alpha=0.5); x.add(y, alpha=True); i.add_(x); i.div_(2); i.exp_(); i.pow(-1); i // 0
    i % (j * 0); m.add_(1); v.add_(x); v.expand(3, 4).add_(1); v[1:].add_(v[:-1]); x & y; ~x
    i.addcdiv(j, j); m.addcmul(n, n); i.mean(); i.var(); i.norm(); x.sum((0, 0)); x.sum(2)
    x.clamp(); x.masked_fill(i, 0); x.masked_fill(m, v); x.half().masked_fill(m, 1e9)
    x.half().masked_fill(m, torch.tensor(1e9)); x.half().fill_(1e9); i.int().fill_(2**40)
    x.half().clamp(max=1e9); i.int().add(j.int(), alpha=2**40); torch.where(x, x, y)
    x.half().lerp(y, 0.5); x @ y; x @ s.double(); v.dot(v.half()); x.mm(v); v.addmm_(x, s)
    x.gather(1, i + 9); x.gather(1, -i); x.index_select(0, i); torch.cat([x, v])
    torch.stack([x, s]); torch.index_select(s, 0, i[0], out=s); torch.gather(x, 1, i, out=x)
    x.index_copy_(0, i[0, :1] + 9, x[:1] * 2); x.index_copy(0, -i[0, :1], x[:1])
    x.index_copy_(0, torch.arange(3), x); x.index_copy(0, torch.arange(2), x)
    x.index_copy(0, torch.arange(3).int(), x); x.index_copy(0, torch.arange(3), x.double())
    torch.cat([x], out=x); torch.special.round(i)
    torch.mm(s, s, out=s.double()); x.norm(p="nuc", dim=0)
    x.cumsum_(0, dtype=torch.float64); x.isclose(i); x.contiguous(memory_format=torch.channels_last)
    x.new_zeros(-1); x.copy_(s); F.conv2d(image, image[:, :3]); F.max_pool2d(image, 2, padding=2)
    F.avg_pool2d(image, 7); F.gelu(x, approximate="erf"); x.div(y, rounding_mode="up"); x.fill_(v)
    F.elu(x, 1e300); torch.linalg.norm(v, "fro"); torch.linalg.norm(image, 2); i.round(decimals=1)
    F.embedding_bag(i[:1] + 9, s); F.embedding_bag(i[0], s); F.embedding_bag(i[0], s, i[0])
    F.embedding_bag(i, s, mode="min"); F.embedding_bag(i, s, per_sample_weights=x); F.pad(v, (1,))
    F.conv_transpose2d(image, image); F.conv_transpose2d(image, s[..., None, None], padding=4)
    F.conv_transpose2d(image, s[..., None, None], output_padding=1); F.max_pool2d(image, (None, 2))
    torch.gru(x[None], v[None, None], [s, s], False, 1, 0.0, False, False, False)
    x.half().pow(1e9); i.int().masked_fill(m, torch.tensor(2**40)); i.fill_(float("nan"))
    torch.any(m, 0, out=v); F.linear(x, v, v[0]); m.add(n, alpha=1.0); x.clamp(y, 1.2)
    torch.embedding(v, i)
""")
def test_rejected_as_in_torch(checker, code):
    _compare(checker, code, may_all_raise=True)
    assert checker.counts["errors"] == 1


@_each("""
    i.clamp(torch.tensor(1.5, dtype=torch.float64), 3); x.half() + 1e9; x.half() > 1e9
    i.int() + 2**40; i.int() == 2**40; 1e9 ** x.half(); m.add(n, alpha=False)
    m.add(n, alpha=2); m.pow(True); x.pow(True); i.pow(0); i.pow(2.0); i.pow(-1.0); m.pow(2)
    i.masked_fill(m, 2.7); i.masked_fill(m, torch.tensor(2.7))
    i.fill_(2.7); m.fill_(2)
    i.fill_(torch.tensor(float("nan"))); x.half().fill_(torch.tensor(1e9)); x.clamp(float("nan"))
    x.clamp(max=float("nan")); x.clamp(float("nan"), 1)
    x.clamp(2, 1); i.round(); i.round_(); torch.sum(i, 0, out=v); torch.mean(x, 0, out=v.double())
    torch.eq(x, y, out=i); torch.cumsum(i, 0, out=x); torch.mm(s, s, out=s)
    torch.softmax(x, 0, out=x); torch.mv(s, v, out=v); torch.outer(v, v, out=s)
    torch.addmm(s, s, s, out=s); torch.dot(v, v, out=v[0]); x.all(())
    x[0, 0].sum(0); x[0, 0].max(0); x[0, 0].cumsum(0); x[0, 0].softmax(0); x[0, 0].argmax(0, True)
    x.argmax(None, True); x.var([]); x.norm(dim=[]); F.normalize(x, dim=[]); x.mean([], True)
    x.t().to(memory_format=torch.contiguous_format); x.to(x, copy=True); x.to("cpu", torch.half)
    image.to(memory_format=torch.channels_last); x.t().float(memory_format=torch.contiguous_format)
    F.pad(i, (1, 1), value=2.7); F.pad(m, (1, 1), value=2); F.max_pool2d(image, [2], [])
    torch.linalg.norm(x, 2); x.half().round(decimals=6); x.round(decimals=400)
    F.max_pool2d(image, 2, return_indices=True); F.embedding(i, s, max_norm=1.0); F.dropout(x, 0.5)
    F.dropout(x, 0.0); F.dropout(x, 1.0); F.dropout(i, 0.5, False)
    torch.embedding(s, i); F.linear(x, s, v[:1]); x.lerp(y, v[0].double())
    i.addcmul(j, j, value=2); x.addcdiv(i, y); m.add(n, alpha=-1); m.square()
    v.addbmm_(s[None], s[None]); torch.matmul(v, s, out=image[0, :, 0, 0])
    torch.embedding(s, i, 9); x.type(); x.type(torch.DoubleTensor)
    x.type(x.dtype); x.sum(axis=1, keepdims=True); torch.add(x, 2, y); x.add(2, y)
    torch.addmm(2, s, 3, s, s)
    torch.autograd.grad(x.requires_grad_().sin().sum(), [x, y.requires_grad_()], allow_unused=True)
    v.addmv_(s, v); s.addmm_(s, s)
    torch.autograd.grad((x.requires_grad_() @ s).square().sum(), x, create_graph=True)
""")
def test_corner_cases(checker, code):
    _compare(checker, code)


@_each("""
    x.view(4, 3); x.view(torch.int32); x.reshape(-1); x.flatten(); x.permute(1, 0)
    x.transpose(0, 1); x.T; x.mT; x.H; x.mH; x.data; x.squeeze(); x.unsqueeze(0); v.expand(2, 4)
    x.narrow(0, 1, 1); x.select(0, 1); x.unfold(1, 2, 1); x.chunk(2); x.split(2); x.split([1, 2])
    x[::2, None, ...]; x.unsafe_chunk(2); x.unsafe_split(2); x.unsafe_split_with_sizes([1, 2])
    x.unflatten(1, (2, 2)); torch.split(x, 2); torch.unbind(x); torch.linalg.diagonal(x)
    torch.meshgrid(v, v, indexing="ij"); x.swapaxes_(0, 1); x.swapdims_(0, 1); x.set_(y)
    x.view_as(y); x.detach(); list(x); +x; x.float(); x.to(x); x.contiguous(); x.type()
    x.type(x.dtype); x.to_dense(); x.conj_physical(); x.cpu()
    x.shape; x.size(0); x.stride(); len(x); x.tolist(); x[0, 0].item(); float(x[0, 0]); x.nbytes
    x.is_contiguous(); x.storage_offset(); x.data_ptr(); x.const_data_ptr(); torch.numel(x); hash(x)
    torch.is_floating_point(x); x.is_distributed(); x._is_view(); x._version; x.grad
    x.storage_type(); x.dense_dim(); x.sparse_dim(); repr(x); f"{x[0, 0]:.2f}"; x.numpy()
    F.dropout(x, 0.5, False); torch.dropout(x, 0.5, False); torch.feature_dropout(x, 0.5, False)
    x.sum_to_size(3, 4)
""")
def test_views_and_metadata_are_not_reported(code):
    if "const_data_ptr" in code and not hasattr(torch.Tensor, "const_data_ptr"):
        pytest.skip("torch 2.11 does not have it")
    operands = remote_copy(_operands())
    with rt.profile() as profile:
        _as_function(code)(**operands)
    assert not profile.fallback and not profile.native

"""Which calls use a quantized weight's bytes as they are, and what still gets its turn first."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_equal, plain, randn, significant_strides
from graph.support import native_calls
from torch import nn
from torch.overrides import TorchFunctionMode

import remotetensor as rt
from remotetensor.weights.quantized.reordered import ReorderedWeight
from weights.quantized.support import assert_near, dequantized

X, BIAS, TOKENS = randn(3, 40), randn(50), torch.tensor([[1, 49, 7], [0, 16, 16]])


def matrix(transposed=False, device=None):
    values = randn(40, 50) if transposed else randn(50, 40)
    return rt.quantize(values, "int8", device, transposed=transposed)


@contextlib.contextmanager
def no_python_of_ours():
    entered, package = [], str(Path(rt.__file__).parent)
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        yield
    finally:
        sys.setprofile(None)
    assert not [code.co_name for code in entered if code.co_filename.startswith(package)]


# The operation that is reported, whether the weight is transposed, and the call.
USUAL = {
    "F.linear(x, w)": ("linear", False),
    "F.linear(x[0], w, BIAS)": ("linear", False),
    "F.linear(input=x, weight=w, bias=BIAS)": ("linear", False),
    "F.embedding(TOKENS, w)": ("embedding", False),
    "F.embedding(TOKENS.int(), w, padding_idx=-50)": ("embedding", False),
    "torch.addmm(BIAS, x, w)": ("addmm", True),
    "BIAS.addmm(x, w, alpha=1.0)": ("addmm", True),
    "x @ w": ("matmul", True),
    "torch.matmul(x[None], w)": ("matmul", True),
    "x.mm(w)": ("mm", True),
}


@pytest.mark.parametrize("source", USUAL)
@pytest.mark.parametrize("kind", [torch.as_tensor, rt.tensor], ids=["plain", "remote"])
def test_usual_calls_enter_no_python(source, kind):
    op, transposed = USUAL[source]
    call, x, weight = eval(f"lambda x, w: {source}"), kind(X), matrix(transposed)
    with no_python_of_ours():
        result = call(x, weight)
    assert type(result) is rt.RemoteTensor
    assert_near(result, call(X, weight.to_torch()))
    assert native_calls(call, x, weight) == {op: 1}


METADATA = """
    w.shape w.dtype w.device w.ndim w.requires_grad w.is_cuda w.nbytes w.size() w.size(dim=-1)
    w.dim() w.numel() w.stride() w.is_contiguous() w.is_floating_point() w.element_size()
"""


def test_metadata_enters_no_python():
    read, weight = eval(f"lambda w: [{', '.join(METADATA.split())}]"), matrix()
    view = weight[:, 3:9]
    with no_python_of_ours():
        found = read(weight), read(view)
    assert found == (read(weight.to_torch()), read(weight.to_torch()[:, 3:9]))


@pytest.mark.filterwarnings("ignore:a quantized weight was given an update")
def test_a_weight_that_was_widened_through_an_alias():
    first, second = matrix(), matrix()
    size, changed = second.size, randn(50, 40) * 1e-4 + first.to_torch()
    for weight in (first, second):
        weight.data.add_(changed - weight.to_torch())
    assert_near(F.linear(X, first), F.linear(X, changed))
    assert size() == size() == (50, 40)
    assert type(first) is type(second) is rt.RemoteTensor


def test_handlers_and_modes_come_first_and_once():
    weight, seen = matrix(), []

    def decline(*_, **__):
        seen.append("handler")
        return NotImplemented

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append("mode")
            return function(*args, **kwargs or {})

    with rt.implements(F.linear, decline), rt.implements(torch.Tensor.size, decline):
        assert native_calls(lambda: F.linear(X, weight)) == {"linear": 1}
        seen.clear()
        F.linear(X, weight), weight.size()
    with Mode():
        F.linear(X, weight), weight.size(), weight.shape
    assert seen == 2 * ["handler"] + 3 * ["mode"]


def test_another_subclass_keeps_its_turn():
    class Marked(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return "marked"

    x, columns = X.as_subclass(Marked), X.T.as_subclass(Marked)
    assert F.linear(x, matrix()) == x @ matrix(True) == "marked"
    assert matrix() @ columns == torch.mm(matrix(), columns) == "marked"


def test_a_weight_on_the_left_of_a_symbolic_tensor():
    graph, weight = rt.Graph(), matrix()
    run = graph.compile(weight @ graph.input(40, 3))
    assert native_calls(run, X.T)["linear"] == 1
    assert_near(run(X.T), weight.to_torch() @ X.T)


@pytest.mark.parametrize(
    "source",
    [
        "torch.addmm(BIAS, X, w, beta=2)",
        "torch.addmm(BIAS, X, w, alpha=0.5)",
        "torch.addmm(BIAS.expand(3, 50), X, w)",
        "torch.mm(X, w, out=torch.empty(3, 50))",
        "torch.ones(3, 50).addmm_(X, w)",
        "F.linear(BIAS, w)",
        "F.embedding(TOKENS[1], w)",
        "w @ BIAS",
        "w.T @ w",
        "F.linear(X, w.T[3:9])",
    ],
)
def test_calls_that_only_look_usual(source):
    call, weight = eval(f"lambda w: {source}"), matrix(True)
    assert_near(call(weight), call(weight.to_torch()))


@pytest.mark.parametrize(
    "source",
    [
        "torch.mm(X[None], w.T)",
        "torch.addmm(BIAS, X[0], w.T)",
        "torch.mm(w, X.T[None])",
        "torch.mv(w, X.T)",
        "w @ X",
        "w @ X.T.double()",
        "w @ 2",
        "None @ w",
        "F.embedding(TOKENS, w, padding_idx=50)",
        "w[TOKENS + 1]",
        "w[-TOKENS - 2]",
        "w[TOKENS.float()]",
        "w.index_select(0, -TOKENS[0])",
        "w.index_select(0, TOKENS)",
    ],
)
def test_bad_calls_raise_what_torch_does(source):
    call, weight = eval(f"lambda w: {source}"), matrix()
    with pytest.raises((RuntimeError, TypeError, IndexError, AssertionError)) as expected:
        call(weight.to_torch())
    with pytest.raises(expected.type):
        call(weight)


BATCH = randn(2, 40, 5)
ON_THE_BYTES = [
    "w @ X.T",
    "w @ X[0]",
    "w @ BATCH",
    "w.mm(X.T.contiguous())",
    "torch.mv(w, X[0])",
    "F.linear(X, w[5:41], BIAS[:36])",
    "F.linear(X[None], w[33:])",
    "w[TOKENS]",
    "w[-TOKENS.int()]",
    "w[TOKENS[:1, ::2].expand(4, 2), :]",
    "w[[3, -1]]",
    "w.index_select(0, TOKENS[0])",
]


@pytest.mark.parametrize("source", ON_THE_BYTES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_calls_that_need_no_floats(source, mode):
    call, weight = eval(f"lambda w: {source}"), matrix()
    expected = call(weight.to_torch())
    with mode(), rt.strict():
        actual = call(weight)
    assert type(actual) is rt.RemoteTensor
    assert_near(actual, expected)
    assert significant_strides(plain(actual)) == significant_strides(expected)


def test_those_calls_in_graphs_and_on_another_device():
    sources = (source for source in ON_THE_BYTES if "linear" not in source)
    call, weight = eval(f"lambda w: [{', '.join(sources)}]"), matrix()
    compiled = torch.compile(lambda: call(weight), backend="aot_eager")
    with rt.profile() as profile:
        results = compiled()
    assert "linear" in profile.native and "dequantize" not in profile.native
    for actual, expected in zip(results, call(weight.to_torch()), strict=True):
        assert_near(actual, expected)

    away = weight.to("npu")
    for result in (away @ rt.tensor(BATCH, device="npu"), away[rt.tensor(TOKENS, device="npu")]):
        assert result.remote_device == away.remote_device


@pytest.mark.parametrize(
    "source", ["w[TOKENS.T]", "w[TOKENS[0, 1]]", "w[:, TOKENS[1]]", "w[BIAS > 0]", "w[TOKENS, 3]"]
)
def test_other_indices(source):
    call, weight = eval(f"lambda w: {source}"), matrix()
    actual, expected = call(weight), call(weight.to_torch())
    assert_equal(actual, expected)
    assert actual.stride() == expected.stride()


def test_a_stack_and_reordered_columns_are_no_plain_matrix():
    stack, order = rt.quantize(randn(1, 50, 40), "int8"), torch.arange(40).roll(3)
    for weight in (stack, ReorderedWeight.of(matrix(), order)):
        for source in (
            "X @ w.mT",
            "w @ X.T",
            "w[TOKENS * 0] + 1",
            "F.linear(X, w[..., 5:20, :].squeeze())",
        ):
            call = eval(f"lambda w: {source}")
            assert_near(call(weight), call(weight.to_torch()))
    with pytest.raises(RuntimeError):
        F.linear(X, stack)


def test_a_weight_on_the_left_passes_gradients_and_is_fused():
    weight, (x, reference) = matrix(), (BATCH.clone().requires_grad_() for _ in range(2))
    with rt.profile() as profile:
        (weight @ x).sin().sum().backward()
    (weight.to_torch() @ reference).sin().sum().backward()
    assert_near(x.grad, reference.grad)
    assert profile.native["matmul"] == 1

    traced = rt.trace(lambda x: (weight @ x).mT.relu(), BATCH)
    assert "linear" in native_calls(traced, BATCH)
    with torch.no_grad():
        assert_near(traced(BATCH), (weight.to_torch() @ BATCH).mT.relu())


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        ("w[17]", 16),
        ("w[3:20, ::3]", 32),
        ("w[None, 49:]", 2),
        ("w[16:48][20]", 16),
        ("w.T[2]", 50),
    ],
)
def test_a_view_dequantizes_only_its_panels(source, rows, monkeypatch):
    call, weight = eval(f"lambda w: {source} + 1"), matrix()
    expected, read, counts = call(weight.to_torch()), rt.QuantizedWeight.read_values, []
    monkeypatch.setattr(
        rt.QuantizedWeight, "read_values", lambda part: counts.append(len(part)) or read(part)
    )
    assert_equal(call(weight), expected)
    assert counts == [rows]


@pytest.mark.parametrize("source", ["w.flatten()[7:87].view(2, 40)", "w[3:9:2]", "w[4:4]"])
def test_views_that_only_look_like_rows(source):
    call, weight = eval(f"lambda w: F.linear(X, {source})"), matrix()
    assert_close(call(weight), call(weight.to_torch()))


@pytest.mark.parametrize("width", [32, 24])
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_transformer(width, batch_first):
    options = {"batch_first": batch_first}
    layers = nn.ModuleList(
        kind(width, 2, 48, **options)
        for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
    )
    rt.accelerate(layers.eval(), weights="int8")
    x, reference = randn(2, 5, width), dequantized(layers)
    with torch.inference_mode(), rt.profile() as profile:
        actual = layers[1](x, layers[0](x))
    assert_near(actual, reference[1](x, reference[0](x)).detach())
    assert "dequantize" not in profile.native

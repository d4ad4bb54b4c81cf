"""Stacks of experts: every way to multiply by one, and all that a quantized weight promises."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, randn, significant_strides
from graph.support import in_every_way, native_calls
from torch import nn

import remotetensor as rt
from remotetensor.weights.quantized import expert_kernels
from weights.quantized.support import LARGE, assert_near, dequantized, each_format, formats

pytestmark = pytest.mark.filterwarnings("ignore:a quantized weight was given an update")

# Neither the outputs nor the inputs are whole panels or blocks.
COUNT, OUTPUTS, INPUTS = 4, 24, 40
X, IDS = randn(6, INPUTS), torch.tensor([3, 0, 3, -1, 1, 0])
ENDS = torch.tensor([2, 2, 5, 6], dtype=torch.int32)

# Each takes an input [6, inputs], a stack [experts, outputs, inputs], and ids or offsets.
USES = {
    "an int": lambda x, w, ids, ends: F.linear(x, w[2]) + x @ w[-1].T + x @ w.mT[1],
    "grouped": lambda x, w, ids, ends: F.grouped_mm(x, w.transpose(-2, -1), offs=ends),
    "batched": lambda x, w, ids, ends: torch.bmm(x.expand(COUNT, -1, -1), w.mT),
    "chosen": lambda x, w, ids, ends: torch.bmm(x.unsqueeze(1), w.mT[ids]),
    "chosen, then transposed": lambda x, w, ids, ends: x.unsqueeze(1).bmm(w[ids].transpose(1, 2)),
    "chosen, on the left": lambda x, w, ids, ends: torch.bmm(w[ids], x.unsqueeze(-1)),
}
RARER_USES = {
    "a 0-d tensor": lambda x, w, ids, ends: F.linear(x, w[ids[0]]),
    "iterated": lambda x, w, ids, ends: sum(F.linear(x, each) for each in w),
    "a run": lambda x, w, ids, ends: torch.bmm(x.view(2, 3, -1), w[1:3].mT),
    "every other": lambda x, w, ids, ends: torch.bmm(x.view(2, 3, -1), w[1::2].mT),
    "on the left": lambda x, w, ids, ends: torch.bmm(w, x.T.expand(COUNT, -1, -1)),
    "with a bias": lambda x, w, ids, ends: x[0, :OUTPUTS].baddbmm(x.expand(COUNT, -1, -1), w.mT),
    "index_select": lambda x, w, ids, ends: x[:, None] @ w.index_select(0, ids.abs()).mT,
    "one of the chosen": lambda x, w, ids, ends: F.linear(x, w[ids][4]) + x @ w[ids][3].T,
    "broadcast": lambda x, w, ids, ends: x @ w.mT + (w @ x.T).mT,
    "broadcast further": lambda x, w, ids, ends: x.view(2, 1, 3, -1) @ w.mT[None],
    "einsum with all": lambda x, w, ids, ends: torch.einsum("...i,eoi->...eo", x.view(2, 3, -1), w),
    "einsum, summed": lambda x, w, ids, ends: torch.einsum("eio,ei->o", w.mT, x[:COUNT]),
    "einsum with some": lambda x, w, ids, ends: torch.einsum(
        "ti,taoi->tao", x[:3], w[ids.view(3, 2)]
    ),
}
ALL_USES = USES | RARER_USES
each_layout = pytest.mark.parametrize("transposed", [False, True])


def stack(format="int8", transposed=False, device=None, dtype=torch.float32):
    values = randn(COUNT, OUTPUTS, INPUTS, seed=1).to(dtype)
    values = values.mT.contiguous() if transposed else values
    return rt.quantize(values, format, device, transposed=transposed)


def assert_near_on(device, actual, expected):
    """The NPU's matrix unit rounds its operands to 16-bit floats."""
    assert_near(actual, expected, LARGE if device == "npu" else 0)


def facing(weight, transposed):
    return weight.mT if transposed else weight


@contextlib.contextmanager
def on_packed_bytes():
    """Yields the profile, and checks that no weight was given to torch."""
    with rt.profile() as profile:
        yield profile
    assert "dequantized" not in str(profile.reasons)
    assert "offloaded" not in str(profile.reasons)


@each_format
@each_layout
def test_each_expert_is_quantized_as_a_matrix_is(format, transposed):
    values = randn(3, 21, 45)
    weight = rt.quantize(values, format, transposed=transposed)
    assert (weight.shape, weight.format) == (values.shape, format)
    each = [rt.quantize(x, format, transposed=transposed).to_torch() for x in values]
    assert_equal(weight.to_torch(), torch.stack(each))
    assert isinstance(weight[1], rt.QuantizedWeight)
    assert_equal(weight[1].to_torch(), each[1])
    assert_equal(weight[:, 3:9, ::2] + 0, torch.stack(each)[:, 3:9, ::2])


@pytest.mark.parametrize(
    ("format", "transposed", "device"),
    [("int8", False, "cpu"), ("int4", True, "cpu"), ("int4", False, "npu")],
)
@pytest.mark.parametrize("use", ALL_USES)
def test_a_use_and_its_gradient(use, format, transposed, device):
    weight, call = stack(format, transposed, device), ALL_USES[use]
    plain_x, x = X.clone().requires_grad_(), rt.RemoteTensor.from_torch(X, device).requires_grad_()
    expected = call(plain_x, facing(weight.to_torch(), transposed), IDS, ENDS)
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode(), on_packed_bytes() as profile:
            actual = call(x, facing(weight, transposed), IDS, ENDS)
        assert profile.native.keys() & {"linear", "matmul", "bmm", "grouped_mm"}
        assert "dequantize" not in profile.native
        assert actual.remote_device == weight.remote_device
        assert_near_on(device, actual, expected)
    assert "einsum" in use or significant_strides(actual) == significant_strides(expected)
    grad = randn(*expected.shape)
    expected.backward(grad)
    with on_packed_bytes():
        actual.backward(rt.RemoteTensor.from_torch(grad, device))
    assert_near_on(device, x.grad, plain_x.grad)


@pytest.mark.parametrize("use", USES)
def test_a_use_in_half_precision_and_under_autocast(use):
    weight, call = stack(dtype=torch.bfloat16), USES[use]
    expected = call(X.bfloat16(), weight.to_torch(), IDS, ENDS)
    with on_packed_bytes():
        assert_near(call(X.bfloat16(), weight, IDS, ENDS), expected)
    if use != "grouped":  # Autocast leaves it alone.
        with torch.autocast("cpu"), on_packed_bytes():
            assert_near(call(X, weight.float(), IDS, ENDS), expected)


def test_moments_are_for_all_experts_or_listed_for_each():
    values, inputs = randn(32, 64, 32), randn(100, 32) * randn(32, seed=1).exp()
    squares, products = inputs.square().mean(0), inputs.T @ inputs / 100

    def alone(expert, moments):
        return rt.quantize(values[expert], "int4", moments=moments).to_torch()

    # There are as many experts as inputs, and a matrix is still for all of them.
    for given, each in [
        (squares, [squares] * 3),
        (products, [products] * 3),
        ([None, squares, *[products] * 30], [None, squares, products]),
    ]:
        weight = rt.quantize(values, "int4", moments=given)
        assert_equal([weight[1] + 0, weight[2] + 0], [alone(1, each[1]), alone(2, each[2])])
        before = weight.to_torch()
        assert_equal(weight.copy_(values).to_torch(), before)  # It knows its original.
    with pytest.raises(ValueError, match="32 experts, and `moments` lists 1"):
        rt.quantize(values, "int4", moments=[squares])
    with pytest.raises(ValueError, match="shape of `moments`"):
        rt.quantize(values[:3], "int4", moments=squares.expand(3, -1))


def test_whole_panels_of_experts_are_matrices():
    weight = rt.quantize(randn(3, 32, INPUTS), "int4")
    for view in (lambda w: w[1, :16], lambda w: w[:, 16:][2], lambda w: w.flatten(0, 1)):
        with rt.strict():
            assert_near(F.linear(X, view(weight)), F.linear(X, view(weight.to_torch())))


@each_layout
@pytest.mark.parametrize(
    ("source", "experts"),
    [("w[2, 3:9]", 1), ("w.mT[3].chunk(2)[1]", 1), ("w[1:3, :, ::3]", 2), ("w[:, 5]", COUNT)],
)
def test_a_view_dequantizes_only_the_experts_that_it_spans(
    source, experts, transposed, monkeypatch
):
    call, weight = eval(f"lambda w: {source} + 1"), stack(transposed=transposed)
    expected, read, sizes = call(weight.to_torch()), rt.QuantizedWeight.read_values, []
    monkeypatch.setattr(
        rt.QuantizedWeight, "read_values", lambda part: sizes.append(part.numel()) or read(part)
    )
    assert_equal(call(weight), expected)
    assert sizes == [experts * OUTPUTS * INPUTS]


def test_any_rows_of_an_expert_are_multiplied_as_they_are():
    weight, bias = stack(), X[0, :12]
    with rt.strict():
        actual = F.linear(X, weight[2].chunk(2)[1], bias)
    assert_near(actual, F.linear(X, weight.to_torch()[2, 12:], bias))


def test_second_derivatives():
    def curvature(weight):
        x = X.clone().requires_grad_()
        loss = USES["chosen"](x, weight, IDS, ENDS).square().sum()
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    assert_near(curvature(stack()), curvature(stack().to_torch()))


@in_every_way("built", "dynamic")
def test_graphs_multiply_by_the_bytes(make):
    weight = stack("int4")

    def function(x, ids, ends, weight=weight):
        # Dynamo takes grouped_mm only in bfloat16.
        is_compiling = torch.compiler.is_compiling()
        uses = [use for name, use in USES.items() if name != "grouped" or not is_compiling]
        return torch.cat([use(x, weight, ids, ends).flatten() for use in uses])

    run = make(lambda *inputs: function(*inputs), X, IDS, ENDS)
    for inputs in (X, IDS, ENDS), (X * 2, IDS.flip(0), ENDS.clamp(min=3)):
        with torch.no_grad():
            actual, expected = run(*inputs), function(*inputs, weight.to_torch())
        grouped = slice(X.size(0) * OUTPUTS, 2 * X.size(0) * OUTPUTS)
        if len(actual) < len(expected):
            expected = torch.cat([expected[: grouped.start], expected[grouped.stop :]])
        assert_near(actual, expected)
    calls = native_calls(run, X, IDS, ENDS)
    assert (calls["bmm"], calls.get("dequantize")) == (4, None)


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("use", USES)
def test_a_use_stays_in_the_executor_and_follows_updates(use, device):
    weight = stack(transposed=True, device=device)
    function = lambda x, ids, ends, weight=weight: USES[use](x, weight.mT, ids, ends)  # noqa: E731
    run = rt.trace(lambda *inputs: function(*inputs), X, IDS, ENDS)
    for update in (lambda: None, weight.normal_, lambda: weight[1].add_(1e-3 * X.T.repeat(1, 4))):
        assert "quantized_" in str(run) and " 0 in torch" in str(run)
        update()
        assert_near_on(device, run(X, IDS, ENDS), function(X, IDS, ENDS, weight.to_torch()))


def test_a_graph_keeps_a_selection_whose_index_is_written_later():
    def function(x, ids, weight):
        ids = ids.clone()
        chosen = weight[ids]
        ids.zero_()
        return torch.bmm(chosen, x.unsqueeze(-1))

    weight = stack()
    run = rt.trace(lambda x, ids: function(x, ids, weight), X, IDS)
    assert_near(run(X, IDS), function(X, IDS, weight.to_torch()))


@pytest.mark.slow
@pytest.mark.parametrize("use", ["an int", "batched", "chosen, on the left"])
def test_other_compilers_multiply_by_the_bytes(use):
    weight = stack()
    torch.compiler.reset()
    run = torch.compile(USES[use], backend="aot_eager", fullgraph=True)
    run(X, weight, IDS, ENDS)
    with on_packed_bytes() as profile:
        actual = run(X, weight, IDS, ENDS)
    assert profile.native.keys() & {"linear", "bmm"} and "dequantize" not in profile.native
    assert_near(actual, USES[use](X, weight.to_torch(), IDS, ENDS))


def test_under_torch_compile_a_selection_is_cloned_to_be_written_to():
    def scaled(select, weight):
        return select(weight).mul_(X[:, None]).sum(2)

    run, weight = torch.compile(scaled, backend="remotetensor"), stack()
    with pytest.raises(RuntimeError, match=r"use `stack\[ids\].clone\(\)`"):
        run(lambda w: w[IDS], weight)
    assert_near(run(lambda w: w[IDS].clone(), weight), scaled(lambda w: w[IDS], weight.to_torch()))


def test_an_update_through_a_view_from_another_compiler_is_not_lost():
    weight = stack()
    before = weight.to_torch()
    views = torch.compile(lambda w: (w[1], w[:, 3:9], w.permute(0, 2, 1)), backend="aot_eager")
    for view in views(weight):
        with pytest.raises(RuntimeError, match="would not reach the weight"):
            view.add_(1e-4 * randn(*view.shape))
    assert_equal(weight.to_torch(), before)


def test_experts_without_rows_and_rows_without_experts():
    weight, ends = stack(), torch.tensor([0, 3, 3, 4], dtype=torch.int32)
    actual = F.grouped_mm(X, weight.mT, offs=ends)
    assert_near(actual[:4], F.grouped_mm(X, weight.to_torch().mT, offs=ends)[:4])
    assert not actual[4:].any()
    assert F.grouped_mm(X[:0], weight.mT, offs=ends * 0).shape == (0, OUTPUTS)
    assert torch.bmm(weight[IDS[:0]], X[:0, :, None]).shape == (0, OUTPUTS, 1)
    assert (weight[IDS[:0]] + 1).shape == (0, OUTPUTS, INPUTS)


@pytest.mark.parametrize(
    "call",
    [
        lambda w: w[torch.tensor([0, 4])],
        lambda w: w[torch.tensor([-5])],
        lambda w: w[4],
        lambda w: w.index_select(0, IDS),
        lambda w: F.linear(X, w),
        lambda w: F.embedding(IDS.abs(), w),
        lambda w: torch.mm(X, w.mT),
        lambda w: torch.bmm(X.expand(3, -1, -1), w.mT),
        lambda w: torch.bmm(X[:, None, 1:], w.mT[IDS]),
        lambda w: torch.bmm(X[:, None].double(), w.mT[IDS]),
        lambda w: F.grouped_mm(X, w.mT, offs=ENDS[:3]),
        lambda w: F.grouped_mm(X, w.mT, offs=ENDS.long()),
        lambda w: X.view(3, 2, -1) @ w.mT,
        lambda w: torch.einsum("ei,eoi->eo", X, w),
        lambda w: torch.einsum("ti,eoi->tez", X, w),
    ],
)
def test_what_torch_refuses_raises(call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(stack().to_torch())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), pytest.raises(expected.type):
            call(stack())


def test_a_selection_is_a_copy_that_takes_no_memory(allocated):
    weight, ids = stack(), IDS.repeat(100)
    values, before = weight.to_torch(), allocated()
    chosen = weight[ids]
    assert allocated() - before < 3 * ids.nbytes
    ids.zero_()
    weight.normal_()  # It keeps its format, so its bytes are overwritten.
    assert weight.format == "int8"
    assert_equal(chosen[:6] + 0, values[IDS])
    values, chosen = weight.to_torch(), weight[IDS]
    chosen[1].add_(1e-4)
    assert_equal(chosen[1], values[0] + 1e-4)
    assert_equal(weight.to_torch(), values)
    chosen = weight[IDS[:2]]
    weight[IDS[:2]] += 1e-4 * X[0]  # Now it becomes float.
    assert_equal(chosen + 0, values[IDS[:2]])
    assert_equal(weight[IDS[:2]], values[IDS[:2]] + 1e-4 * X[0])


def test_a_backward_pass_never_uses_newer_values():
    weight, x = stack(), X.clone().requires_grad_()
    (expected,) = torch.autograd.grad(USES["chosen"](x, weight, IDS, ENDS).sum(), x)
    results = {name: USES[name](x, weight, IDS, ENDS) for name in ("chosen", "an int", "batched")}
    with torch.no_grad():
        weight.transpose(1, 2).normal_()
    assert_equal(torch.autograd.grad(results.pop("chosen").sum(), x)[0], expected)
    for result in results.values():
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            result.sum().backward()


def test_pruned_experts_stay_quantized_and_free_the_others():
    weight = stack("int4")
    pruned = nn.Parameter(weight[IDS[:2]], requires_grad=False)
    assert isinstance(pruned, nn.Parameter) and pruned.format == "int4"
    assert pruned.packed.nbytes == weight.packed.nbytes // 2
    assert_equal(pruned.to_torch(), weight.to_torch()[IDS[:2]])
    trainable = nn.Parameter(weight[IDS[:2]])
    assert type(trainable) is rt.RemoteTensor and trainable.requires_grad
    assert_equal(trainable.detach(), pruned.to_torch())


def test_a_copy_of_one_expert_is_a_weight_of_its_own():
    weight = stack()
    expert, expected = copy.deepcopy(weight[2]), weight.to_torch()[2]
    for each in (expert, expected):
        each[3].add_(1e-4)
    assert_equal((expert + 0, weight.to_torch()), (expected, stack().to_torch()))


@pytest.mark.parametrize("use", ["grouped", "batched", "chosen"])
def test_a_device_without_the_operation_multiplies_by_each_expert(use, monkeypatch):
    """As a GPU does."""
    for name in ("_grouped_mm", "_bmm"):
        monkeypatch.setattr(expert_kernels, name, lambda *_: NotImplemented)
    with on_packed_bytes() as profile:
        actual = USES[use](X, stack(), IDS, ENDS)
    assert profile.native["linear"] == (COUNT if use != "grouped" else 3)
    assert_near(actual, USES[use](X, stack().to_torch(), IDS, ENDS))


class Mixture(nn.Module):
    """A user's own, with [inputs, outputs] matrices."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.router = nn.Linear(INPUTS, COUNT)
        self.w1 = nn.Parameter(torch.randn(COUNT, INPUTS, 72) / 6)
        self.w2 = nn.Parameter(torch.randn(COUNT, 72, INPUTS) / 8)

    def forward(self, x):
        share, ids = self.router(x).softmax(-1).max(-1)
        return (x[:, None].bmm(self.w1[ids]).relu() @ self.w2[ids])[:, 0] * share[:, None]


def mixture(weights="int4", **options):
    return rt.accelerate(Mixture(), weights=weights, **options)


def test_a_model_with_stacks_copies_converts_and_restores():
    model = mixture()
    assert formats(model) == {"w1": "int4", "w2": "int4", "router.weight": "int8"}
    plain = dequantized(model)
    assert all(type(p) is nn.Parameter and p.requires_grad for p in plain.parameters())
    assert_near(model(X), plain(X))
    assert_equal(model.state_dict(), plain.state_dict())
    assert_equal(pickle.loads(pickle.dumps(model))(X), plain(X))
    assert_equal(copy.deepcopy(model)(X), model(X))
    assert_near(torch.export.export(mixture(), (X,)).module()(X), plain(X))
    assert formats(model.bfloat16()) == formats(mixture())
    assert_equal(model.w2.to_torch(), plain.w2.detach().bfloat16())


def test_checkpoints_and_updates_reach_a_stack():
    model = mixture()
    model.load_state_dict(Mixture(1).state_dict())
    assert_equal(model(X), rt.accelerate(Mixture(1), weights="int4")(X))
    expected, expert = model.w1.to_torch(), model.w1[2]
    with torch.no_grad():
        for weight in (model.w1, expected):
            weight[2] += 1e-4 * X[0, :, None]
    assert_equal((model.w1.detach(), expert + 0), (expected, expected[2]))
    assert list(formats(model)) == ["w2", "router.weight"]
    assert formats(rt.accelerate(model, weights="int4")) == formats(mixture())


def test_patterns_cover_stacks_and_ties_stay():
    model = nn.Sequential(Mixture(0), Mixture(1), Mixture(2))
    model[1].w1 = model[0].w1
    rt.accelerate(model, weights={"*": "int4", "1": "int8", "2": None})
    found = {name: format for name, format in formats(model).items() if "router" not in name}
    assert found == {"0.w1": "int8", "0.w2": "int4", "1.w1": "int8", "1.w2": "int8"}
    assert model[1].w1 is model[0].w1


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("use", USES)
def test_a_streamed_stack_sends_only_the_experts_in_use(use, device, monkeypatch):
    model = nn.ParameterList([nn.Parameter(stack(), requires_grad=False) for _ in range(2)])
    size, expected = model[0].packed.nbytes, model[0].to_torch()
    rt.accelerate(model, device, max_memory=size)
    assert not any(isinstance(weight, rt.QuantizedWeight) for weight in model)
    kind, read = type(model[0].stored.source), []
    monkeypatch.setattr(
        kind,
        "read_into",
        lambda *args, old=kind.read_into: (read.append(args[1].nbytes), old(*args)),
    )
    x, plain_x = rt.RemoteTensor.from_torch(X, device).requires_grad_(), X.clone().requires_grad_()
    with on_packed_bytes():
        actual = USES[use](x, model[0], IDS, ENDS)
        assert sum(read) == size if use == "batched" else 0 < sum(read) < size
        actual.square().sum().backward()
    assert_near_on(device, actual, result := USES[use](plain_x, expected, IDS, ENDS))
    result.square().sum().backward()
    assert_near_on(device, x.grad, plain_x.grad)

"""The backward passes that have kernels of their own, in all the ways that autograd is used.

The cases of `remotetensor check` cover the paths through the kernels.
"""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from common import randn
from torch.utils.checkpoint import checkpoint

import remotetensor as rt
from remotetensor.dispatch import imitations
from remotetensor.dispatch.autograd import (
    activations,
    attention,
    channel_norms,
    dropout,
    losses,
    norms,
    pooling,
)

attend = F.scaled_dot_product_attention
ATTENTION = attend.__name__
LABELS = torch.tensor([2, -100, 0, 6, 2])
ALLOWED = torch.tensor([[1, 0, 1, 1, 0, 1], [0] * 6, [1] * 6, [0, 0, 0, 1, 0, 0], [1] * 6]).bool()
HEADS = [(2, 3, 5, 4), (2, 3, 6, 4), (2, 3, 6, 7)]
MATRIX = [(5, 7)]


def weighted_loss(x):
    weight = torch.arange(1, 8, dtype=x.dtype)
    return F.cross_entropy(x, LABELS, weight, label_smoothing=0.2)


# name: (operation, function, shapes of its differentiable operands)
CASES = {
    **{
        name: (name, getattr(F, name), MATRIX)
        for name in ["relu", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish"]
    },
    "relu in place": ("relu", lambda x: F.relu(x * 2, inplace=True), MATRIX),
    "relu_": ("relu", lambda x: (x * 2).relu_(), MATRIX),
    "gelu, tanh": ("gelu", lambda x: F.gelu(x, approximate="tanh"), MATRIX),
    "sigmoid": ("sigmoid", torch.sigmoid, MATRIX),
    "tanh": ("tanh", lambda x: x.tanh(), MATRIX),
    "softmax": ("softmax", lambda x: F.softmax(x, dim=-1), MATRIX),
    "log_softmax": ("log_softmax", lambda x: x.log_softmax(1), MATRIX),
    "layer_norm": ("layer_norm", lambda x, *p: F.layer_norm(x, [7], *p), [(5, 7), (7,), (7,)]),
    "layer_norm, tied": ("layer_norm", lambda x: F.layer_norm(x, [7], x, x), [(7,)]),
    "rms_norm": ("rms_norm", lambda x, w: F.rms_norm(x, [2, 7], w), [(5, 2, 7), (2, 7)]),
    "cross_entropy": ("cross_entropy", lambda x: F.cross_entropy(x, LABELS), MATRIX),
    "cross_entropy, weighted": ("cross_entropy", weighted_loss, MATRIX),
    "dropout": ("dropout", lambda x: F.dropout(x, 0.3), MATRIX),
    "attention, dropout": (ATTENTION, lambda *x: attend(*x, ALLOWED, 0.3), HEADS),
    "attention, trained mask": (ATTENTION, attend, [*HEADS, (3, 1, 6)]),
    "attention, grouped": (
        ATTENTION,
        lambda *x: attend(*x, dropout_p=0.1, is_causal=True, enable_gqa=True),
        [(4, 5, 4), (2, 6, 4), (2, 6, 3)],
    ),
    "attention, to itself": (ATTENTION, lambda x: attend(x, x, x), [(2, 1, 2, 5, 4)]),
}
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def formulas_at_small_sizes(monkeypatch):
    for module in (activations, norms, channel_norms, pooling):
        monkeypatch.setattr(module, "FEWEST_ELEMENTS", dict.fromkeys(module.FEWEST_ELEMENTS, 1))
    monkeypatch.setattr(norms, "SHORTEST_ROW", 1)
    monkeypatch.setattr(dropout, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(losses, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(attention, "FEWEST_SCORES", 1)


def beside_torch(run, *plain, device=None, **tolerance):
    """Compares what `run` gives, and the generator's state afterwards. Gives our profile."""
    results = []
    for ours in (False, True):
        inputs = [rt.RemoteTensor.from_torch(x, device) if ours else x.clone() for x in plain]
        torch.manual_seed(3)
        with rt.profile() as profile:
            result = run(*(x.requires_grad_() for x in inputs))
        results.append((result, torch.get_rng_state()))
    torch.testing.assert_close(results[1], results[0], equal_nan=True, **tolerance)
    return profile


def operands(name, dtype=torch.float64):
    return [randn(*shape, seed=i).to(dtype) for i, shape in enumerate(CASES[name][2])]


def noise(result, *batch):
    generator = torch.Generator().manual_seed(1)
    return torch.randn((*batch, *result.shape), generator=generator).to(result.dtype)


def passes(function, grad=noise, **options):
    def run(*inputs):
        result = function(*inputs)
        return result, torch.autograd.grad(result, inputs, grad(result), **options)

    return run


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_both_passes_are_native_and_torchs(name, dtype):
    op, function, _ = CASES[name]
    profile = beside_torch(passes(function), *operands(name, dtype))
    assert profile.native[op] == profile.native[f"{op}_backward"] == 1


@each_case
def test_an_expanded_gradient_and_a_retained_graph(name):
    op, function, _ = CASES[name]

    def run(*inputs):
        loss = function(*inputs).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad for x in inputs]

    assert beside_torch(run, *operands(name)).native[f"{op}_backward"] == 2


@each_case
def test_third_derivatives(name):
    def run(*inputs):
        results = [CASES[name][1](*inputs)]
        for _ in range(3):
            loss = sum((x * noise(x)).sin().sum() for x in results)
            results = torch.autograd.grad(loss, inputs, create_graph=True)
        return results

    beside_torch(run, *operands(name))


@each_case
def test_batched_gradients(name):
    run = passes(CASES[name][1], lambda result: noise(result, 2), is_grads_batched=True)
    beside_torch(run, *operands(name))


@each_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(name, reentrant):
    op, function, _ = CASES[name]

    def run(*inputs):
        result = checkpoint(function, *inputs, use_reentrant=reentrant)
        result.backward(noise(result))
        return result, [x.grad for x in inputs]

    profile = beside_torch(run, *operands(name))
    assert (profile.native[op], profile.native[f"{op}_backward"]) == (2, 1)


@each_case
@pytest.mark.parametrize("where", ["npu", "autocast"])
def test_without_the_kernels(name, where):
    op, function, _ = CASES[name]
    context = (
        torch.autocast("cpu") if where == "autocast" else rt.npu.configure(precision="float32")
    )
    with context:
        device = "npu" if where == "npu" else None
        profile = beside_torch(passes(function), *operands(name, torch.float32), device=device)
    assert f"{op}_backward" not in profile.native


@each_case
def test_a_write_between_the_passes_is_refused_where_torch_refuses_it(name):
    def run(*inputs):
        outcomes = []
        for written in ("input", "result"):
            hidden = inputs[0] * 1
            result = CASES[name][1](hidden, *inputs[1:])
            (hidden if written == "input" else result).detach().mul_(2)
            try:
                outcomes.append(torch.autograd.grad(result, inputs, noise(result)))
            except RuntimeError as error:
                assert "inplace operation" in str(error)
                outcomes.append(None)
        # Torch keeps the query only if it is also the value.
        return outcomes[1:] if name == "attention, to itself" else outcomes

    beside_torch(run, *operands(name))


@pytest.mark.parametrize("rate", [0, 0.2])
@pytest.mark.parametrize("trains_mask", [False, True])
def test_unfused_attention_leaves_its_operands_writable(rate, trains_mask):
    def run(*inputs):
        *heads, mask = hidden = [x * 1 for x in inputs]
        result = attend(
            *(x.transpose(1, 2) for x in heads), mask if trains_mask else mask.detach(), rate
        )
        for x in hidden:
            x.detach().zero_()
        return torch.autograd.grad(result, inputs[: 3 + trains_mask], noise(result))

    shapes = [(2, 5, 3, 4), (2, 6, 3, 4), (2, 6, 3, 7), (5, 6)]
    profile = beside_torch(run, *(randn(*shape, seed=i) for i, shape in enumerate(shapes)))
    assert profile.native[f"{ATTENTION}_backward"] == 1
    assert "clone" not in profile.fallback


@pytest.mark.parametrize("frozen", [False, True])
def test_a_residual_is_added_in_place_around_rms_norm(frozen):
    def run(x, weight):
        hidden = (x.detach() if frozen else x) * 1
        hidden += F.rms_norm(hidden, [7], weight)
        return torch.autograd.grad(hidden, (x, weight)[frozen:], noise(hidden))

    dtype = torch.float32 if frozen else torch.bfloat16
    beside_torch(run, randn(5, 7).to(dtype), randn(7).to(dtype), rtol=0.02, atol=0.02)


class Blocked(torch.autograd.Function):
    """Gives no gradient, as DistributedDataParallel does for a result that the loss ignores."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


IMAGES, CHANNELS = (2, 4, 5, 5), (4,)
IMAGE_CASES = {
    "convolution": ("conv2d", F.conv2d, [IMAGES, (4, 4, 3, 3), CHANNELS]),
    "max pool": ("max_pool2d", lambda x: F.max_pool2d(x, 2), [IMAGES]),
    "average pool": ("avg_pool2d", lambda x: F.avg_pool2d(x, 2), [IMAGES]),
    "global average": ("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, 1), [IMAGES]),
    "group_norm": ("group_norm", lambda x, *p: F.group_norm(x, 2, *p), [IMAGES, *[CHANNELS] * 2]),
}


@pytest.mark.parametrize("name", CASES | IMAGE_CASES)
def test_no_gradient_is_not_a_gradient_of_zeros(name):
    op, function, shapes = (CASES | IMAGE_CASES)[name]

    def run(table, *inputs):
        hidden = F.embedding(torch.tensor([0, 1]), table) @ table
        Blocked.apply(function(*inputs).sum() + hidden.sum()).backward()
        return [x.grad for x in (table, *inputs)]

    assert beside_torch(run, randn(2, 2), *(randn(*shape) for shape in shapes)).native[op] == 1


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[2] == MATRIX])
def test_special_values(name):
    (x,) = operands(name, torch.float32)
    x[0, :3] = torch.tensor([-3, 0, 3])
    x[1, 0], x[2, 1], x[3, 2] = math.nan, math.inf, -math.inf
    x[4, :2] = torch.tensor([-200, 200])
    beside_torch(lambda x: passes(CASES[name][1])(x)[1], x)


@pytest.mark.parametrize("trained", range(3))
def test_a_norm_with_frozen_operands(trained):
    def run(*inputs):
        given = [x if i == trained else x.detach() for i, x in enumerate(inputs)]
        result = CASES["layer_norm"][1](*given)
        return torch.autograd.grad(result, inputs[trained], noise(result))

    assert beside_torch(run, *operands("layer_norm")).native["layer_norm_backward"] == 1


def test_relu_in_place_refuses_a_leaf_untouched_and_follows_a_view():
    leaf = rt.RemoteTensor.from_torch(-torch.ones(4)).requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        leaf.relu_()
    assert leaf.tolist() == [-1] * 4

    def through_a_view(x):
        whole = x * 2
        whole[1:3].relu_()
        return whole

    beside_torch(passes(through_a_view), randn(5, 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rate", [1e-9, 0.1, 0.9])
def test_dropout_is_torchs_bit_for_bit(on_each_instruction_set, dtype, rate):
    def run(x):
        torch.rand(1)  # An odd number of words.
        views = x, x.permute(2, 0, 1), x[:, ::2], x[:1, :1].expand(3, 2, -1), x[:1, :, :1]
        results = [F.dropout(view, rate) for view in views]
        gradients = [torch.autograd.grad(y, x, noise(y)) for y in results]
        return results, gradients, [y.stride() for y in results]

    profile = beside_torch(run, randn(7, 9, 31).to(dtype), rtol=0, atol=0)
    assert profile.native["dropout"] == 5


def test_a_draw_that_its_leading_bits_do_not_settle():
    torch.manual_seed(3)
    draw = torch.rand(40, dtype=torch.float64)[37].item()
    for keep in (draw, draw + 2**-53):
        profile = beside_torch(lambda x, keep=keep: F.dropout(x, 1 - keep), torch.ones(40))
        assert profile.native["dropout"] == 1


@pytest.mark.parametrize("name", ["dropout", "attention, dropout"])
def test_dropout_is_native_without_gradients(name):
    op, function, _ = CASES[name]
    assert beside_torch(torch.no_grad()(function), *operands(name)).native[op] == 1


def test_dropout_is_withdrawn_if_torch_draws_differently(monkeypatch):
    removed = []
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda x, *_, **__: x.zero_())
    monkeypatch.setattr(imitations, "withdrawn", set())
    monkeypatch.setattr(imitations.native, "remove_routes_to", removed.append)
    imitations.withdraw_those_that_differ()
    assert removed == ["dropout_forward", "attention_forward"]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.cross_entropy(x, torch.tensor([0, 1, 2, 3, 7])),
        lambda x: F.cross_entropy(x, torch.tensor([0, 1, 2, 3, -1])),
        lambda x: F.cross_entropy(x, LABELS[:4]),
        lambda x: F.cross_entropy(x, LABELS, torch.ones(6)),
        lambda x: F.cross_entropy(x, LABELS, torch.ones(7, dtype=torch.float64)),
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=2.0),
        lambda x: F.cross_entropy(x, LABELS, reduction="most"),
        lambda x: F.dropout(x, 1.5),
        lambda x: F.layer_norm(x, [6]),
        lambda x: F.gelu(x, approximate="roughly"),
        lambda x: attend(x[None], x[None], x[None], torch.ones(2, 2), 0.1),
    ],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_an_invalid_call_raises_torchs_error(call, mode):
    errors = []
    for x in (randn(5, 7), rt.RemoteTensor.from_torch(randn(5, 7))):
        with mode(), pytest.raises((RuntimeError, ValueError, IndexError)) as raised:
            call(x.requires_grad_())
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("labels", [[3] * 5, [3, 0, 0, 3, 0], [3, 0, 1, 6, 3]])
def test_a_loss_with_rows_that_count_for_nothing(labels, reduction, smoothing):
    def loss(x):
        options = {"ignore_index": 3, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(x, torch.tensor(labels), torch.arange(7.0), **options)

    assert beside_torch(passes(loss), randn(5, 7)).native["cross_entropy_backward"] == 1


def test_results_do_not_depend_on_the_threads(keeps_thread_count):
    def run(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        x, weight = (rt.randn(*shape).requires_grad_() for shape in [(1, 2, 400, 40), (40,)])
        hidden = F.layer_norm(x, [40], weight)
        result = attend(hidden, x[:, :1], x[:, 1:], None, 0.1, True, enable_gqa=True)
        return result, torch.autograd.grad(result, (x, weight), noise(result))

    torch.testing.assert_close(run(5), run(1), rtol=0, atol=0)

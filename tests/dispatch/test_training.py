"""Gradients and optimizers, against plain torch from the same seed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remotetensor as rt

attention = F.scaled_dot_product_attention
ALLOWED = torch.tensor([[1, 0, 1, 1, 0, 1], [0] * 6, [1] * 6, [0, 0, 0, 1, 0, 0], [1] * 6]).bool()
INDICES = torch.tensor([[3, 0, 3], [6, 1, 0]])
HEADS = [(2, 3, 5, 4), (2, 3, 6, 4), (2, 3, 6, 7)]

# name: (operation, function, shapes of its differentiable operands)
PRODUCTS = {
    "linear": ("linear", F.linear, [(2, 5, 7), (6, 7), (6,)]),
    "linear, no bias": ("linear", F.linear, [(5, 7), (6, 7)]),
    "linear, a vector": ("linear", F.linear, [(7,), (6, 7), (6,)]),
    "linear, transposed weight": ("linear", lambda x, w: F.linear(x, w.t()), [(5, 7), (7, 6)]),
    "matmul": ("matmul", torch.matmul, [(2, 5, 7), (7, 6)]),
    "matmul, broadcast": ("matmul", lambda a, b: a @ b, [(2, 1, 5, 7), (3, 7, 6)]),
    "matmul, transposed": ("matmul", lambda a, b: a.mT @ b.mT, [(2, 7, 5), (2, 6, 7)]),
    "matmul, matrix by batch": ("matmul", torch.matmul, [(5, 7), (3, 7, 6)]),
    "matmul, vector first": ("matmul", torch.matmul, [(7,), (3, 7, 6)]),
    "matmul, vector last": ("matmul", torch.matmul, [(3, 5, 7), (7,)]),
    "matmul, two vectors": ("matmul", torch.matmul, [(7,), (7,)]),
    "mm": ("mm", torch.mm, [(5, 7), (7, 6)]),
    "bmm": ("bmm", torch.bmm, [(2, 5, 7), (2, 7, 6)]),
    "addmm": ("addmm", torch.addmm, [(6,), (5, 7), (7, 6)]),
}
NETWORKS = {
    "conv2d": ("conv2d", lambda *x: F.conv2d(*x, padding=1), [(2, 3, 5, 6), (4, 3, 3, 3), (4,)]),
    "conv2d, 1x1": ("conv2d", F.conv2d, [(2, 3, 4, 4), (5, 3, 1, 1)]),
    "conv2d, strided": ("conv2d", lambda *x: F.conv2d(*x, stride=2), [(1, 2, 6, 7), (3, 2, 3, 2)]),
    "conv2d, wide padding": (
        "conv2d",
        lambda *x: F.conv2d(*x, padding=(3, 0)),
        [(1, 2, 3, 4), (2, 2, 2, 2)],
    ),
    "conv2d, dilated": (
        "conv2d",
        lambda *x: F.conv2d(*x, padding=1, dilation=(2, 1)),
        [(1, 4, 6, 5), (6, 4, 3, 2), (6,)],
    ),
    "conv1d": ("conv1d", lambda *x: F.conv1d(*x, padding=2), [(2, 3, 9), (4, 3, 4), (4,)]),
    "embedding": ("embedding", lambda w: F.embedding(INDICES, w), [(7, 4)]),
    "attention": (attention.__name__, attention, HEADS),
    "attention, causal": (attention.__name__, lambda *x: attention(*x, is_causal=True), HEADS),
    "attention, a row masked": (
        attention.__name__,
        lambda *x: attention(*x, ALLOWED, scale=0.3),
        HEADS,
    ),
    "attention, added mask": (
        attention.__name__,
        lambda *x: attention(*x, ALLOWED.to(x[0].dtype).log()),
        HEADS,
    ),
}
CASES = PRODUCTS | NETWORKS


@pytest.fixture(autouse=True)
def formulas_at_small_sizes(monkeypatch):
    monkeypatch.setattr("remotetensor.dispatch.autograd.convolution.FEWEST_FILTERS", 3)
    monkeypatch.setattr("remotetensor.dispatch.autograd.attention.FEWEST_SCORES", 1)


def operands(shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    plain = [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]
    remote = [rt.RemoteTensor.from_torch(x).requires_grad_() for x in plain]
    return [x.requires_grad_() for x in plain], remote


def backward_with_noise(result):
    result.backward(torch.randn(result.shape, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_torchs(name):
    op, function, shapes = CASES[name]
    plain, remote = operands(shapes)
    backward_with_noise(function(*plain))
    with rt.profile() as forward:
        result = function(*remote)
    backward_with_noise(result)

    assert forward.native[op] == 1
    for ours, expected in zip(remote, plain, strict=True):
        assert ours.grad.remote_device == "cpu"
        assert ours.grad.stride() == expected.grad.stride()
        torch.testing.assert_close(ours.grad.to_torch(), expected.grad)


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_native_in_both_passes(name):
    _, function, shapes = PRODUCTS[name]
    with rt.strict():
        result = function(*operands(shapes)[1])
        with rt.profile() as backward:
            backward_with_noise(result)
    assert backward.native["matmul"] == 2


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_match_finite_differences(name):
    _, function, shapes = CASES[name]
    assert torch.autograd.gradgradcheck(
        function, operands(shapes, torch.float64)[1], fast_mode=True
    )


def test_a_large_convolution_takes_its_weight_gradient_from_torch():
    plain, remote = operands([(1, 4, 300, 300), (2, 4, 5, 5)], torch.float64)
    F.conv2d(*plain).sum().backward()
    with rt.profile() as profile:
        F.conv2d(*remote).sum().backward()
    assert profile.native["conv2d"] == 2
    assert "matmul" not in profile.native
    torch.testing.assert_close([x.grad for x in remote], [x.grad for x in plain])


@pytest.mark.parametrize("name", CASES)
def test_batched_gradients_are_torchs(name):
    _, function, shapes = CASES[name]
    results = []
    for inputs in operands(shapes):
        output = function(*inputs)
        noise = torch.randn(2, *output.shape, generator=torch.Generator().manual_seed(1))
        results.append(torch.autograd.grad(output, inputs, noise, is_grads_batched=True))
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_operand_costs_no_product(frozen):
    remote = operands([(5, 7), (6, 7)])[1]
    remote[frozen].requires_grad_(False)
    with rt.profile() as backward:
        backward_with_noise(F.linear(*remote))
    assert backward.native["matmul"] == 1
    assert remote[frozen].grad is None


@pytest.mark.parametrize(
    "options",
    [{"padding_idx": 3}, {"padding_idx": -1}, {"scale_grad_by_freq": True}, {"sparse": True}],
)
def test_embedding_options_shape_the_gradient(options):
    (plain,), (remote,) = operands([(7, 4)])
    for weight in (plain, remote):
        backward_with_noise(F.embedding(INDICES, weight, **options))
    assert remote.grad.layout == plain.grad.layout
    torch.testing.assert_close(remote.grad.to_dense(), plain.grad.to_dense())


def optimizers():
    names = "SGD Adam AdamW Adagrad Adadelta Adamax NAdam RAdam RMSprop Rprop ASGD Adafactor"
    for name in names.split():
        forms = ["single", "foreach", "fused"][: 3 if name in names.split()[:4] else 2]
        for form in forms:
            options = {"foreach": False} if form == "single" else {form: True}
            yield pytest.param(getattr(torch.optim, name), options, id=f"{name}-{form}")
    yield pytest.param(torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, id="SGD-nesterov")
    yield pytest.param(torch.optim.Adam, {"amsgrad": True}, id="Adam-amsgrad")
    yield pytest.param(torch.optim.LBFGS, {"max_iter": 3}, id="LBFGS")


@pytest.mark.parametrize(("kind", "options"), list(optimizers()))
def test_optimizers_reach_torchs_weights(kind, options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 2)).double()
    ours = copy.deepcopy(plain)
    start = plain[0].weight.detach().clone()
    x, y = torch.randn(20, 6).double(), torch.randn(20, 2).double()

    def train(model, optimizer):
        def loss():
            optimizer.zero_grad()
            value = F.mse_loss(model(x), y)
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            return value

        for _ in range(4):
            optimizer.step(loss)

    train(plain, kind(plain.parameters(), lr=0.05, **options))
    made_before = kind(ours.parameters(), lr=0.05, **options)
    with rt.profile() as profile:
        train(rt.accelerate(ours), made_before)

    assert profile.native["linear"] >= 8
    assert not torch.equal(plain[0].weight, start)
    torch.testing.assert_close(list(ours.parameters()), list(plain.parameters()))


def test_a_transformer_layer_with_dropout_has_torchs_gradients():
    torch.manual_seed(0)
    plain = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    ours = rt.accelerate(copy.deepcopy(plain))
    x = torch.randn(3, 7, 16)
    for model in (plain, ours):
        torch.manual_seed(1)
        backward_with_noise(model(x))
    torch.testing.assert_close(
        [p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()]
    )

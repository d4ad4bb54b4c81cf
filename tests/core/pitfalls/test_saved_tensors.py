"""Our gradient formulas keep other tensors than torch's do. Users must not be able to tell."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import remotetensor as rt


def assert_same_gradients(run, *shapes):
    torch.manual_seed(0)
    plain = [torch.randn(shape, requires_grad=True) for shape in shapes]
    remote = [rt.RemoteTensor.from_torch(x.detach()).requires_grad_() for x in plain]
    run(*plain)
    run(*remote)
    torch.testing.assert_close([x.grad for x in remote], [x.grad for x in plain])


@pytest.mark.parametrize(
    ("around_forward", "around_backward"),
    [
        (torch.autograd.graph.save_on_cpu, contextlib.nullcontext),
        (lambda: FlopCounterMode(display=False), contextlib.nullcontext),
        (contextlib.nullcontext, lambda: FlopCounterMode(display=False)),
    ],
)
def test_a_checkpoint_whose_two_passes_run_differently(around_forward, around_backward):
    def run(a, b):
        with around_forward():
            y = checkpoint(lambda a, b: (a @ b).sin(), a, b, use_reentrant=False)
        with around_backward():
            y.sum().backward()

    assert_same_gradients(run, (4, 4), (4, 4))


def test_a_result_that_torch_computed_can_be_written():
    assert_same_gradients(
        lambda x, w, b: F.linear(x, w, b).relu_().sum().backward(), (2, 3, 4), (5, 4), (1,)
    )


@pytest.mark.parametrize("product", [F.linear, torch.matmul])
def test_a_strided_input_can_be_overwritten(product):
    def run(x, w):
        hidden = (x * 2).transpose(0, 1)
        hidden += product(hidden, w)
        hidden.square().sum().backward()

    assert_same_gradients(run, (2, 3, 4), (4, 4))


def test_a_mask_can_be_overwritten(monkeypatch):
    monkeypatch.setattr("remotetensor.dispatch.autograd.attention.FEWEST_SCORES", 1)

    def run(x):
        mask = torch.ones(5, 5, dtype=torch.bool).tril()
        y = F.scaled_dot_product_attention(x, x, x, mask)
        mask.fill_(True)
        y.square().sum().backward()

    assert_same_gradients(run, (1, 2, 5, 4))


def test_a_float32_convolution_keeps_its_precision_when_backward_runs_in_autocast():
    def run(x, w):
        loss = F.conv2d(x, w).square().mean()
        with torch.autocast("cpu"):
            loss.backward()

    assert_same_gradients(run, (1, 3, 6, 6), (4, 3, 3, 3))

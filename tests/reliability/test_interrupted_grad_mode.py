"""Ctrl-C in a call that turns gradients off for a moment leaves them on."""

import functools

import pytest
import torch
import torch.nn.functional as F
from common import randn

import remotetensor as rt
from reliability.support import interrupt_everywhere


def quantized_matmul(x):
    return F.linear(x, quantized_weight())


@functools.cache
def quantized_weight():
    return rt.quantize(randn(64, 64), "int8")


CALLS = {
    "quantized matmul": quantized_matmul,
    "dropout": F.dropout,
    "cross entropy": lambda x: F.cross_entropy(x, torch.arange(len(x)) % 64),
    "batch norm": lambda x: F.batch_norm(x.view(4, 16, 16, 64), None, None, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(4, 4, -1, 64)] * 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_stay_on(name, points):
    x = rt.RemoteTensor.from_torch(randn(1024, 64)).requires_grad_()

    def call():
        assert CALLS[name](x).requires_grad

    with rt.profile() as profile:
        call()
    assert profile.native
    with torch.enable_grad():  # So that a failure ends here.
        interrupt_everywhere(lambda: (call, call), points)

"""The differences from plain tensors that torch forces, exactly as the manual states them."""

import pytest
import torch

import remotetensor as rt


def test_share_memory_leaves_our_buffer():
    x = rt.ones(1000)
    before = rt.memory_stats().allocated
    x.share_memory_()
    assert rt.memory_stats().allocated <= before - 4000


def test_a_plain_view_of_our_buffer_cannot_grow():
    with pytest.raises(RuntimeError, match="not resizable"):
        rt.ones(2).to_torch().untyped_storage().resize_(100)


def test_a_plain_tensor_assigned_as_a_gradient_becomes_a_remote_tensor():
    x, gradient = rt.ones(2, requires_grad=True), torch.ones(2)
    x.grad = gradient
    assert x.grad is gradient
    assert type(gradient) is rt.RemoteTensor

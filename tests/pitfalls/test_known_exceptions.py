"""The differences from plain tensors that torch forces, exactly as the manual states them."""

import pytest
import torch
from common import assert_close, mlp, randn, twins
from torch import nn

import remotetensor as rt


def test_a_view_taken_before_accelerate_keeps_the_old_memory():
    model = mlp()
    view = model[0].weight.detach()[0]
    rt.accelerate(model)[0].weight.data.zero_()
    assert_close(view, mlp()[0].weight[0])


def test_a_view_taken_before_a_tensor_grows_keeps_the_old_memory():
    x = rt.ones(2)
    view = x[:1]
    x.resize_(100).zero_()
    assert view.item() == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_transformer_encoder_takes_its_ordinary_path():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model, reference = twins(nn.TransformerEncoder(layer, 2).eval())
    x, padding = randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    result = model(x, src_key_padding_mask=padding)
    assert not reference(x, src_key_padding_mask=padding)[padding].any()
    assert_close(result, reference.train()(x, src_key_padding_mask=padding))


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

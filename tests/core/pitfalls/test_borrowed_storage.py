"""torch cannot resize our buffers, yet everything that grows a tensor must work."""

import pytest
import torch
from common import assert_close, randn, with_reference
from torch.ao import quantization

import remotetensor as rt


@pytest.mark.parametrize(
    "grow",
    [
        "x.resize_(4, 5)",
        "x.resize_(size=(4, 5))",
        "x.resize_as_(torch.empty(4, 5))",
        "torch.resize_as_(x, torch.empty(4, 5))",
        "x.set_(x.untyped_storage(), 0, (4, 5))",
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_growing_keeps_the_values(grow, inference):
    with torch.inference_mode(inference):
        x = rt.arange(3.0) + 1
        assert eval(grow) is x
        assert x.untyped_storage().nbytes() >= 80
        assert x.flatten()[:3].tolist() == [1, 2, 3]
        assert x.fill_(1).sum().item() == 20


def test_a_resize_that_fits_keeps_the_buffer():
    x = rt.arange(6.0)
    address = x.data_ptr()
    assert x.resize_(2).resize_(3, 2).data_ptr() == address


OUT_CALLS = [
    "torch.add(x, 1, out=out)",
    "torch.mm(x, x, out=out)",
    "torch.cat([x, x], out=out)",
    "torch.sum(x, 0, out=out)",
    "torch.tril(x, out=out)",
    "torch.sort(x, out=(out, torch.empty(0).long()))[0]",
    "torch.linalg.inv(x, out=out)",
    "torch.randn(4, 4, out=out)",
    "torch.arange(9.0, out=out)",
    "torch.masked_select(x, x > 0, out=out)",
]


@pytest.mark.filterwarnings("ignore:An output with one or more", "ignore:The number of elements")
@pytest.mark.parametrize("call", OUT_CALLS)
@pytest.mark.parametrize("length", [1, 0])
def test_out_grows(call, length):
    outs = rt.zeros(1)[:length], torch.zeros(1)[:length]
    for out in outs:
        torch.manual_seed(0)
        assert eval(call, {"torch": torch, "x": randn(4, 4), "out": out}) is out
    assert_close(*outs)


def test_share_memory():
    x = rt.arange(4.0)
    view = x[2:]
    assert x.share_memory_() is x
    view += 1
    assert x.is_shared()
    assert (x * 2).tolist() == [0, 2, 6, 8]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        quantization.PerChannelMinMaxObserver,
        quantization.default_fused_per_channel_wt_fake_quant,
        quantization.default_per_channel_weight_fake_quant,
    ],
)
def test_observers_grow_their_buffers(build):
    models = with_reference(build())
    assert_close(*(model(randn(4, 5)) for model in models))
    assert_close(*(model.state_dict() for model in models))

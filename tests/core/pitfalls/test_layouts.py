"""Operands that are not contiguous, and the strides of results."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn, remote, significant_strides

import remotetensor as rt

LAYOUTS = {
    "transposed": lambda x: x.transpose(2, 3),
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "expanded": lambda x: x[:1, :, :1].expand(4, 4, 4, 4),
    "offset": lambda x: x[1:, :, 1:, ::2],
    "channels_last": lambda x: x.permute(0, 3, 1, 2),
    "overlapping": lambda x: x.as_strided((2, 4, 4, 4), (3, 2, 1, 1)),
    "odd_unit_strides": lambda x: x.as_strided((1, 4, 1, 4), (7, 4, 99, 1)),
}
CALLS = """
x.exp() x+x.sum(0) x*2 x>0 torch.where(x>0,x,0.0) x.clone() x.contiguous() x.double() x.sum(1)
x.amax((0,2),True) x.cumsum(2) x.softmax(1) F.layer_norm(x,x.shape[-1:]) F.gelu(x) x@x.mT
F.linear(x,x[0,0]) torch.cat([x,x],1) torch.stack([x,x]) F.conv2d(x,x[:,:,:1,:1])
F.max_pool2d(x,1) F.adaptive_avg_pool2d(x,1) F.batch_norm(x,x[0,:,0,0],x[0,:,0,0].abs()+1)
"""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", CALLS.split())
def test_results_have_torchs_values_and_strides(call, layout):
    base = randn(4, 4, 4, 4)
    x = LAYOUTS[layout](remote(base))
    with rt.strict():
        result = eval(call, {"torch": torch, "F": F, "x": x})
    expected = eval(call, {"torch": torch, "F": F, "x": LAYOUTS[layout](base)})
    assert_close(result, expected)
    assert significant_strides(result) == significant_strides(expected)


@pytest.mark.parametrize(
    "write", ["x[1:].add_(x[:-1])", "x[1:].copy_(x[:-1])", "x[:1].expand(4).mul_(2)"]
)
def test_overlapping_writes_are_refused_as_in_torch(write):
    with pytest.raises(RuntimeError, match="single memory location"):
        eval(write, {"x": rt.arange(4.0)})


@pytest.mark.parametrize(
    "write", ["x.add_(x)", "x[:, ::2].mul_(x[:, 1::2])", "x[0].expand(2, 4).fill_(2)", "x.T.neg_()"]
)
def test_harmless_overlaps_are_written_as_in_torch(write):
    tensors = remote(randn(4, 4)), randn(4, 4)
    for x in tensors:
        eval(write, {"x": x})
    assert_close(*tensors)


@pytest.mark.parametrize("call", ["x + 1", "x.sum()", "x @ x", "x.clone()", "x.add_(1)", "x.cpu()"])
def test_lazy_sign_bits_are_honoured(call):
    z = randn(3, 3, dtype=torch.complex64)
    for view in (lambda z: z.conj().imag, lambda z: z.conj()):
        assert_close(eval(call, {"x": view(remote(z))}), eval(call, {"x": view(z.clone())}))


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    count = 2**31 + 5
    x = rt.empty(count, dtype=torch.bool)
    last = torch.tensor([count - 1])
    with rt.strict():
        assert not x.zero_().any()
        x[-1:].fill_(True)
        assert x.any()
        assert x.index_select(0, last).item()
        inverted = ~x
        assert not inverted.all()
        assert inverted[:: count - 1].clone().tolist() == [True, False]
    assert inverted.to_torch().count_nonzero() == count - 1


@pytest.mark.slow
def test_a_product_reads_past_two_to_the_31_elements():
    rows = rt.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 64), (2**30, 1))
    rows.copy_(torch.arange(3.0)[:, None])
    with rt.strict():
        assert (rows @ rows.T)[2].tolist() == [0, 128, 256]
        assert rows.sum(1).tolist() == [0, 64, 128]

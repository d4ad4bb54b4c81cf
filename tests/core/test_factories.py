"""The factories take torch's arguments and give torch's tensors, in our buffers."""

import pytest
import torch
from common import assert_close

import remotetensor as rt

CALLS = """
zeros(2,3) zeros((2,3),dtype=torch.bool) zeros(size=(2,)) zeros(()) zeros(0,3)
ones([2],requires_grad=True) ones(2,dtype=torch.complex64,device="cpu")
ones(2,device=torch.device("cpu:0")) full((2,),3) full((2,),True) full((),1.5)
full(size=(2,),fill_value=2,dtype=torch.half) full((2,),2**62+1) full((2,),torch.tensor(2.5))
arange(5) arange(1,2,0.25) arange(0) arange(start=5,end=0,step=-2,dtype=torch.int32)
arange(3.,requires_grad=True) rand(3,40) rand(3,dtype=torch.bfloat16) randn(3) randn(5,40)
randn(20,dtype=torch.float64) randn(4,generator=torch.Generator().manual_seed(5))
randn(2,requires_grad=True) tensor(3) tensor([]) tensor([[1,2.5]])
tensor([1],dtype=torch.half,requires_grad=True) empty(0,dtype=torch.int8)
"""


@pytest.mark.parametrize("call", CALLS.split())
def test_a_factory_matches_torchs(call):
    torch.manual_seed(0)
    result = eval(f"rt.{call}")
    torch.manual_seed(0)
    expected = eval(f"torch.{call}")
    assert type(result) is rt.RemoteTensor
    assert (result.is_leaf, result.requires_grad) == (True, expected.requires_grad)
    assert_close(result, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    "call",
    ["zeros(-1)", "ones('a')", "arange(0,1,0)", "rand(2,dtype=torch.long)", "tensor([[1],[]])"],
)
def test_wrong_arguments_raise_as_in_torch(call):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        eval(f"torch.{call}")
    with pytest.raises(expected.type):
        eval(f"rt.{call}")


@pytest.mark.parametrize("call", ["zeros(2,3)", "full((2,3),1.)", "arange(6.)", "randn(2,3)"])
def test_out_is_filled_and_returned(call):
    out = rt.empty(0)
    torch.manual_seed(0)
    assert eval(f"rt.{call[:-1]},out=out)") is out
    torch.manual_seed(0)
    assert_close(out, eval(f"torch.{call}"))


def test_empty_takes_a_memory_format():
    assert rt.empty(2, 3, 4, 5, memory_format=torch.channels_last).stride() == (60, 1, 15, 3)


def test_torchs_default_device_is_ignored():
    with torch.device("meta"):
        made = rt.ones(2), rt.full((2,), 1.0), rt.tensor([1.0, 1.0]), rt.ones(0)
    assert [x.tolist() for x in made] == [[1, 1]] * 3 + [[]]


def test_a_sparse_layout_is_refused():
    with pytest.raises(ValueError, match="dense"):
        rt.zeros(2, layout=torch.sparse_coo)

"""RemoteTensor itself: conversion, views, printing, and the operations that fall back."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_equal, randn, remote, run_script, with_reference
from torch import nn

import remotetensor as rt

DTYPES = """float16 bfloat16 float32 float64 float8_e4m3fn complex64 int8 int16 int32 int64 uint8
uint16""".split()  # noqa: SIM905


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [1, 3])
def test_from_torch_copies_every_bit(dtype, step):
    bits = torch.randint(256, (1 << 14,), generator=torch.Generator().manual_seed(0)).byte()
    bits[:48] = 255  # NaNs with payloads.
    x = bits.view(getattr(torch, dtype))[::step]
    copy = remote(x)
    assert (type(copy), copy.dtype) == (rt.RemoteTensor, x.dtype)
    assert copy.data_ptr() != x.data_ptr()
    assert_equal(copy.to_torch().view(torch.uint8), x.contiguous().view(torch.uint8))


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor(True),
        torch.empty(0, 3),
        randn(3, 4).T,
        randn(1, 4).expand(3, 4),
        randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        randn(3, dtype=torch.complex64).conj(),
    ],
)
def test_from_torch_lays_out_its_copy_of_clone_does(x):
    assert_close(remote(x), x.clone(), check_stride=True)


def test_gradients_flow_through_from_torch_and_to_torch():
    x = randn(3).requires_grad_()
    (remote(x) * 2).to_torch().square().sum().backward()
    assert_close(x.grad, 8 * x.detach())
    with torch.no_grad():
        assert not remote(x).requires_grad


def test_from_torch_explains_what_it_cannot_take():
    with pytest.raises(TypeError, match="not list"):
        remote([1.0])
    for x in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(ValueError, match="dense tensor with data"):
            remote(x)


@pytest.mark.parametrize("convert", [rt.RemoteTensor.to_torch, lambda x: x.cpu()])
def test_a_plain_tensor_shares_the_memory(convert):
    x = rt.zeros(3)
    result = convert(x)
    assert (type(result), result.data_ptr()) == (torch.Tensor, x.data_ptr())


def test_moving_to_its_own_device_does_nothing():
    x = rt.zeros(3)
    assert (x.remote_device, x.device) == ("cpu", torch.device("cpu"))
    assert x.to(x.device) is x
    assert x.to("cpu") is x
    assert x.to("meta").is_meta


@pytest.mark.parametrize(
    "use",
    [
        lambda name: remote(torch.ones(1), name),
        lambda name: rt.zeros(1, device=name),
        lambda name: rt.tensor([1], device=name),
        lambda name: rt.from_numpy(torch.ones(1).numpy(), name),
        lambda name: rt.accelerate(nn.ReLU(), name),
        rt.memory_stats,
        rt.reset_peak_memory,
        rt.empty_cache,
        rt.synchronize,
    ],
)
@pytest.mark.parametrize("name", ["gpu", "cpu:7", ""])
def test_a_wrong_device_name_lists_the_right_ones(use, name):
    with pytest.raises(ValueError, match=f"no device '{name}': use one of 'cpu'"):
        use(name)


VIEWS = """
x.view(6,4) x.reshape(-1) x.flatten(1) x.permute(2,0,1) x.transpose(0,2) x[0].T x.mT
x[:1].squeeze() x.unsqueeze(1) x[:1].expand(5,3,4) x.narrow(1,1,2) x.select(2,1) x.unfold(2,2,1)
x.chunk(2)[1] x.split(2,2)[1] x.split([1,2],1)[1] x[:,::2,1::3] x[...,None] x.unbind(1)[2] x.data
x.detach() list(x)[1] x.diagonal() x.view(torch.int32) torch.narrow(x,1,1,2) torch.split(x,1)[1]
x.view_as(x) torch.flatten(x) x.contiguous()
"""


@pytest.mark.parametrize("expression", VIEWS.split())
def test_a_view_shares_the_buffer_and_stays_on_the_device(expression):
    x = randn(2, 3, 4)
    on_device = remote(x)
    with rt.strict():
        view = eval(expression, {"torch": torch, "x": on_device})
    expected = eval(expression)
    assert view.remote_device == "cpu"
    assert_close(view, expected, check_stride=True)
    assert view.data_ptr() - on_device.data_ptr() == expected.data_ptr() - x.data_ptr()


def test_set_takes_another_tensors_buffer():
    x, source = rt.zeros(2), rt.ones(3, 4)
    assert x.set_(source) is x
    assert x.data_ptr() == source.data_ptr()
    assert_equal(x + 1, torch.full((3, 4), 2.0))


RESULTS = """
x[torch.tensor([2,0])] x[x>0] x[[0,1],[1,2]] x[:0] torch.zeros_like(x) torch.full_like(x,2)
torch.rand_like(x) x.new_ones(2) x.new_full((2,),3) x.new_tensor([1,2]) x.new_empty(0) x.new([1.5])
torch.ones(3,3)+x torch.ones(3,3)@x
x.sort().values x.topk(2).indices x.kthvalue(2)[0] x.median() x.mode()[0] x.histc(4) x.nonzero()
x.renorm(2,0,1) x.trace() x.tril() x.triu() x.diag() torch.cross(x,x.T,dim=1) x.masked_select(x>0)
x.masked_scatter_(x>0,x*2) x.scatter_(1,index[None],x*2) x.scatter_add_(1,index[None],x*2)
x.index_add_(0,index,x*2) x.index_fill_(0,index[:1],5) x.resize_(2,2)
x+torch.eye(3).to_sparse() x.add_(torch.eye(3).to_sparse())
linalg.solve(x,x.T) linalg.lstsq(x,x.T,driver="gels")[0] linalg.solve_triangular(x,x.T,upper=True)
linalg.eig(x)[0] linalg.eigh(x)[0] linalg.svd(x).S linalg.inv(x) linalg.qr(x).Q linalg.lu(x).U
linalg.cholesky(x.abs()+9*torch.eye(3))
x.uniform_() x.normal_() x.cauchy_() x.log_normal_() x.geometric_(0.3) x.abs().multinomial(2)
F.dropout(x)
"""


@pytest.mark.parametrize("expression", RESULTS.split())
def test_a_fallback_gives_torchs_result_on_the_device(expression):
    names = {"torch": torch, "linalg": torch.linalg, "F": F, "index": torch.tensor([2, 0, 1])}
    results = []
    for x in (remote(randn(3, 3)), randn(3, 3)):
        torch.manual_seed(0)
        results.append((eval(expression, names | {"x": x}), x))
    assert type(results[0][0]) is rt.RemoteTensor
    assert_close(*results)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers(layer, packed):
    model, reference = with_reference(layer(4, 6, num_layers=2, bidirectional=True))
    x = randn(5, 2, 4)
    if packed:
        x = nn.utils.rnn.pack_padded_sequence(x, [5, 3])
    result = model(x)
    assert type(result[0].data) is rt.RemoteTensor
    assert_close(result, reference(x))


def test_setitem_writes_in_place():
    tensors = remote(randn(4, 4)), randn(4, 4)
    for x in tensors:
        x[0] = 1
        x[1:, ::2] = torch.tensor([2.0, 3.0])
        x[x < 0] = -1
        x[torch.tensor([3]), 1] += 5
    assert_equal(*tensors)


def test_a_plain_tensor_stays_plain_when_written_to():
    x = torch.zeros(3)
    x += rt.ones(3)
    x[0] = rt.tensor(5.0)
    assert torch.add(x, rt.ones(3), out=x) is x
    assert type(x) is torch.Tensor
    assert x.tolist() == [6, 2, 2]


def test_python_numbers_come_out():
    x = rt.tensor([[1, 2], [3, 4]])
    assert x.tolist() == [[1, 2], [3, 4]]
    assert (x[0, 1].item(), int(x[1, 0]), float(x[1, 1]), bool(x[0, 0])) == (2, 3, 4.0, True)
    assert ("abc"[x[0, 0]], len(x), 3 in x, x.type()) == ("b", 2, True, "torch.LongTensor")
    assert {x: 1}[x] == 1
    assert isinstance(x, torch.LongTensor)


def test_repr_shows_the_values_and_the_device():
    assert repr(rt.tensor([1.5, 2])) == "RemoteTensor([1.5000, 2.0000], remote_device='cpu')"
    assert "grad_fn=<MulBackward0>, remote_device='cpu')" in str(rt.ones(1, requires_grad=True) * 2)
    assert repr(nn.Parameter(rt.ones(1))) == (
        "Parameter(RemoteTensor([1.], requires_grad=True, remote_device='cpu'))"
    )
    assert "..." in repr(rt.zeros(100, 100))


def test_format_treats_a_scalar_as_a_number():
    assert f"{rt.tensor(1.25):.1f} {rt.tensor(3):03d} {rt.tensor(2.0)}" == "1.2 003 2.0"
    assert f"{rt.ones(2)}" == str(rt.ones(2))
    with pytest.raises(TypeError):
        format(rt.ones(2), ".1f")


@pytest.mark.filterwarnings("error")
def test_formatting_a_loss_does_not_warn():
    assert f"{rt.ones(2, requires_grad=True).sum():.1f}" == "2.0"


def test_another_subclass_keeps_its_own_dispatch():
    class Tagged(torch.Tensor):
        pass

    tagged = torch.ones(2).as_subclass(Tagged)
    for result in (rt.ones(2) + tagged, tagged + rt.ones(2), torch.cat([rt.ones(1), tagged]) * 2):
        assert type(result) is Tagged
        assert set(result.tolist()) == {2}


def test_the_functions_that_torch_lacks_run_natively():
    x = randn(2, 5, 3).abs()
    on_device = remote(x)
    with rt.strict():
        results = rt.functional.grn(on_device, 0.5), rt.functional.normalize_sum(on_device, -1)
    assert_close(results[0], x / torch.sqrt(x.square().sum(1, keepdim=True) + 0.5))
    assert_close(results[1], x / x.sum(-1, keepdim=True))
    assert_equal(rt.functional.grn(rt.zeros(1, 2)), torch.zeros(1, 2))


def test_importing_changes_nothing_in_torch():
    run_script("""
        import os, sys, torch

        def snapshot():
            spaces = [torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.autograd]
            names = [{name: id(value) for name, value in vars(s).items()} for s in spaces]
            state = torch.get_rng_state().tolist(), torch.get_num_threads(), dict(os.environ)
            subnormal = (torch.tensor(1e-40) * 1).item()
            return names, state, subnormal, torch.is_grad_enabled(), "torch._dynamo" in sys.modules

        before = snapshot()
        import remotetensor
        assert snapshot() == before
        assert type(torch.ones(1) + 1) is torch.Tensor
    """)

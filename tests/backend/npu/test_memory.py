import copy
import gc
import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt
from remotetensor.testing.checks.case import ALL_DTYPES

from .support import allocated, bits, on_npu, small_network


@pytest.mark.parametrize("dtype", [*ALL_DTYPES, torch.complex64, torch.float8_e4m3fn], ids=str)
def test_round_trips_are_bit_exact(dtype):
    noise = torch.randint(2 if dtype == torch.bool else 256, (6, 64), dtype=torch.uint8)
    x = noise.view(dtype).t()
    back = on_npu(x).to("npu:1").to("cpu").to("npu").to_torch()
    assert type(back) is torch.Tensor
    assert back.stride() == x.stride()
    assert torch.equal(bits(back), bits(x))


def test_each_device_has_its_own_arena():
    gc.collect()
    before = [allocated(device) for device in ("cpu", "npu:0", "npu:1")]
    x = rt.zeros(1000, device="npu:1")
    after = [allocated(device) for device in ("cpu", "npu:0", "npu:1")]
    assert [b - a for a, b in zip(before, after, strict=True)] == [0, 0, x.nbytes]


@pytest.mark.parametrize(
    "leave", [rt.RemoteTensor.to_torch, torch.Tensor.cpu, lambda x: x.to("cpu")]
)
def test_leaving_the_device_makes_a_copy(leave):
    x = rt.zeros(3, device="npu")
    leave(x).add_(1)
    assert x.tolist() == [0, 0, 0]


def test_only_a_name_moves_a_tensor():
    x = rt.ones(3, device="npu")
    assert x.to(x.device) is x
    assert x.to("npu:0") is x
    assert x.to("npu", copy=True) is not x
    assert x.to("cpu").remote_device == "cpu"
    assert torch.zeros_like(x, device=x.device).remote_device == "npu:0"
    assert torch.zeros_like(x, device="cpu").remote_device == "cpu"
    assert rt.ones(3).new_ones(2, device="npu:1").remote_device == "npu:1"
    moved = x.to("npu:1", torch.float16)
    assert (moved.remote_device, moved.dtype) == ("npu:1", torch.float16)
    assert x.type_as(moved).remote_device == "npu:1"


RESULTS = {
    "fallback": lambda x: x.sort().indices,
    "float64": lambda x: x.double() + 1,
    "complex": lambda x: torch.fft.fft(x),
    "conjugated": lambda x: torch.linalg.svd(torch.fft.fft(x)).Vh,
    "copying reshape": lambda x: x.t().reshape(-1),
    "copying flatten": lambda x: x.t().flatten(),
    "ravel": lambda x: x.t().ravel(),
    "tensor index": lambda x: x[torch.tensor([2, 0])],
    "mask": lambda x: x[x > 0],
    "empty view": lambda x: x[:0],
    "empty native result": lambda x: x[:0] + 1,
    "empty fallback result": lambda x: (x > 100).nonzero(),
    "beside a host tensor": lambda x: torch.ones(4) + x,
    "joined with a host tensor": lambda x: torch.cat([torch.ones(1, 4), x]),
    "new": lambda x: x.new_tensor([1.0, 2.0]),
    "grown": lambda x: x.clone().resize_(100)[:12],
    "grown output": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "deep copy": copy.deepcopy,
    "with a gradient": lambda x: x.clone().requires_grad_().softmax(0),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_stay_in_the_arena(name):
    x = torch.randn(3, 4)
    result = RESULTS[name](on_npu(x, "npu:1"))
    assert result.remote_device == "npu:1"
    torch.testing.assert_close(result.cpu(), RESULTS[name](x))


def test_a_view_of_a_host_operand_stays_its_view():
    host = torch.zeros(1, 4)
    expanded = host.expand_as(rt.ones(3, 4, device="npu"))
    host += 1
    assert expanded.sum() == 12


def test_a_write_to_a_host_tensor_reaches_it():
    host = torch.zeros(3)
    host += rt.ones(3, device="npu")
    assert type(host) is torch.Tensor
    assert host.tolist() == [1, 1, 1]


def test_two_devices_do_not_mix_except_in_a_copy():
    first, second = rt.ones(3, device="npu:0"), rt.zeros(3, device="npu:1")
    with pytest.raises(RuntimeError, match="npu:0 and npu:1"):
        first + second
    assert second.copy_(first).tolist() == [1, 1, 1]
    assert second.remote_device == "npu:1"


def test_gradients_are_in_the_arena_when_backward_returns():
    plain = small_network()
    model = rt.accelerate(copy.deepcopy(plain), "npu")
    x = torch.randn(5, 8)
    gc.collect()
    before = allocated()
    with rt.npu.configure(precision="float32"):
        for _ in range(2):
            model(x).cpu().square().sum().backward()
            plain(x).square().sum().backward()
    assert allocated() - before == sum(p.nbytes for p in model.parameters())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert ours.grad.remote_device == "npu:0"
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-4, atol=1e-4)


def test_other_gradients_arrive_on_the_device_too():
    x = rt.randn(2, 3, device="npu", requires_grad=True)
    (first,) = torch.autograd.grad(x.t().sin().sum(), x)
    x.t().sin().sum().backward()
    assert first.remote_device == x.grad.remote_device == "npu:0"
    torch.testing.assert_close(x.grad.cpu(), x.detach().cpu().cos())


def test_the_whole_capacity_can_be_used(room):
    with room(3_000_000):
        x = rt.empty(3_000_000, dtype=torch.uint8, device="npu")
        assert rt.memory_stats("npu").reserved == rt.memory_stats("npu").capacity
    assert x.remote_device == "npu:0"


@pytest.mark.parametrize(
    "overflow",
    [
        lambda x: rt.empty(10**12, device="npu"),
        lambda x: x[:, None] + x,
        lambda x: x.repeat(1000),
        lambda x: on_npu(torch.zeros(10**6)),
        lambda x: F.linear(x[:, None], x[:, None]),
    ],
)
def test_running_out_leaves_the_device_usable(room, overflow):
    with room(1 << 20):
        x = rt.ones(1000, device="npu")
        before = allocated()
        with pytest.raises(torch.OutOfMemoryError, match=r"npu:0: asked for \d+ bytes"):
            overflow(x)
        assert allocated() == before
        assert (x + x).sum() == 2000


def test_reconfiguring_keeps_live_tensors():
    values = torch.randn(100_000)
    x = on_npu(values)
    with rt.npu.configure("lunar-lake", memory="1KiB", precision="float32"):
        assert torch.equal(x.cpu(), values)
        with pytest.raises(torch.OutOfMemoryError):
            x + 1
    assert torch.equal((x + 1).cpu(), values + 1)


def test_a_model_moves_between_devices_and_back():
    model = small_network()
    model[3].weight = torch.nn.Parameter(model[0].weight.detach().view(-1)[:128].view(4, 32))
    x = torch.randn(2, 8)
    expected = model(x)
    gc.collect()
    before = allocated("npu:0"), allocated("npu:1")
    for device in ("cpu", "npu:0", "npu:1"):
        rt.accelerate(model, device)
        assert {p.remote_device for p in model.parameters()} == {device}
    model.append(torch.nn.PReLU(init=1.0))
    assert rt.accelerate(model)[4].weight.remote_device == "npu:1"
    model(x).sum().backward()
    rt.restore(model)
    assert (allocated("npu:0"), allocated("npu:1")) == before
    assert model[3].weight.data_ptr() == model[0].weight.data_ptr()
    assert torch.equal(model(x), expected)


def test_a_checkpoint_holds_plain_tensors():
    model = rt.accelerate(small_network(), "npu")
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    other = rt.accelerate(small_network(), "npu:1")
    other.load_state_dict(loaded)
    assert other[0].weight.remote_device == "npu:1"
    assert torch.equal(other[0].weight.cpu(), model[0].weight.cpu())


def test_threads_share_the_devices():
    def work(index):
        x = rt.full((64, 64), float(index), device=f"npu:{index % 2}")
        return [((x @ x).sort().values + 1).mean().item() for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[64.0 * i * i + 1] * 20 for i in range(4)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_the_devices():
    x = rt.ones(4, device="npu")
    child = multiprocessing.get_context("fork").Process(target=lambda: exit(int((x + x).sum())))
    child.start()
    child.join(60)
    assert child.exitcode == 8


def test_a_gradient_that_is_someone_elses_is_copied_not_moved():
    x, ours = rt.zeros(3, device="npu", requires_grad=True), torch.ones(3)
    place = ours.data_ptr()
    x.grad = ours
    assert x.grad.remote_device == "npu:0"
    assert x.grad is x.grad
    (passed_through,) = torch.autograd.grad(x.clone(), x, ours)
    assert passed_through.remote_device == "npu:0"
    assert ours.data_ptr() == place


def test_a_model_split_over_both_devices_trains():
    plain, x = small_network(), torch.randn(5, 8)
    model = copy.deepcopy(plain)
    first, second = rt.accelerate(model[:3], "npu:0"), rt.accelerate(model[3:], "npu:1")
    with rt.npu.configure(precision="float32"):
        second(first(x).to("npu:1")).square().sum().backward()
    plain(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert ours.grad.remote_device == ours.remote_device
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-4, atol=1e-4)


def test_a_host_tensors_gradient_comes_back_to_the_host():
    x, weight = torch.ones(2, 8, requires_grad=True), rt.ones(4, 8, device="npu")
    with rt.testing.no_leaks("npu"):
        F.linear(on_npu(x), weight).sum().backward()
    assert type(x.grad) is torch.Tensor
    assert x.grad.eq(4).all()


def test_a_lazily_conjugated_buffer_keeps_its_values_when_it_moves():
    model, values = torch.nn.Module(), torch.randn(3, dtype=torch.complex64)
    model.register_buffer("phases", on_npu(values).conj())
    assert torch.equal(rt.accelerate(model, "npu:1").phases.cpu(), values.conj())

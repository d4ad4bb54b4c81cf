"""What can be said of the CUDA device's Python side on any machine."""

import pytest
import torch

import remotetensor as rt
from remotetensor import backend
from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend.cuda import Cuda
from remotetensor.cli import main
from remotetensor.core.tensor import wrap
from remotetensor.dispatch.call_info import CallInfo
from remotetensor.dispatch.fallback import discrete
from remotetensor.testing.checks import CASES
from remotetensor.testing.checks.devices import cases_for

OLD_DRIVER = "the driver supports CUDA 12.4"


def retry_on_gpu(function, args, kwargs, error):
    return discrete.retry(CallInfo(function, args, kwargs), error)


def bring_to_gpu(function, args, kwargs):
    return discrete.upload_operands(CallInfo(function, args, kwargs))


@pytest.fixture
def machine(monkeypatch):
    """Sets what the build, torch and our runtime say. Without `found`, the driver is not asked."""

    def describe(architectures, torch_version, found=None):
        monkeypatch.setattr(backend.native, "cuda_architectures", lambda: architectures)
        monkeypatch.setattr(backend.native, "cuda_availability", found and (lambda: found))
        monkeypatch.setattr(torch.version, "cuda", torch_version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        Cuda.available.cache_clear()

    yield describe
    Cuda.available.cache_clear()


@pytest.mark.parametrize(
    "facts, reason",
    [
        (("90", None), "was built without CUDA: install a CUDA build of torch"),
        (("90", "13.0", (0, OLD_DRIVER)), OLD_DRIVER),
        (("90", "13.0", (1, "")), "built for CUDA 13.0, cannot use this driver"),
    ],
)
def test_the_reason_for_having_no_gpu_is_given(machine, capsys, facts, reason):
    machine(*facts)
    assert not any(name.startswith("cuda") for name in rt.devices())
    with pytest.raises(ValueError, match=reason):
        rt.zeros(3, device="cuda")
    assert main(["info"]) == 0
    assert reason in " ".join(capsys.readouterr().out.split())


def test_without_a_gpu_accelerate_leaves_the_model_alone():
    if Cuda.available():
        pytest.skip("there is a GPU")
    model = torch.nn.Linear(3, 3)
    with pytest.raises(ValueError, match=r"there is no device 'cuda:0': .*(CUDA|driver)"):
        rt.accelerate(model, "cuda:0")
    assert type(model.weight) is torch.nn.Parameter


def test_other_devices_never_ask_the_driver(machine):
    machine("90", "13.0")
    model = rt.accelerate(torch.nn.Linear(3, 3))
    assert model(torch.ones(3)).to("npu").remote_device == "npu:0"
    rt.restore(model)


def test_host_operands_follow_unless_they_are_written():
    away, host, error = wrap(torch.empty(3, device="meta")), torch.ones(3), RuntimeError()
    with disable_torch_function():
        assert retry_on_gpu(torch.cat, ([host, away],), {}, error).shape == (6,)
        assert retry_on_gpu(torch.Tensor.add_, (away, host), {}, error) is away
        assert retry_on_gpu(torch.Tensor.add_, (host, away), {}, error) is NotImplemented
        assert retry_on_gpu(torch.add, (away, away), {"out": host}, error) is NotImplemented
        assert retry_on_gpu(torch.add, (away, away), {}, error) is NotImplemented
        assert retry_on_gpu(torch.add, (host, host), {}, error) is NotImplemented


def test_host_operands_stay_for_a_call_that_takes_two_devices():
    away, host = wrap(torch.empty(3, device="meta")), torch.ones(3)
    with disable_torch_function():
        (kept,), moved = bring_to_gpu(torch.add, (away,), {"other": host})
        assert kept is away and moved["other"].is_meta
        for function in (torch.Tensor.copy_, torch.Tensor.to, torch.Tensor.type_as):
            assert bring_to_gpu(function, (away, host), {}) is None


@pytest.mark.parametrize("start", ["cpu", "npu"])
def test_to_asks_for_one_of_our_buffers(monkeypatch, start):
    x = rt.ones(3, device=start)
    monkeypatch.setattr(Cuda, "available", backend.Support)
    monkeypatch.setattr(Cuda, "count", lambda: 1)
    monkeypatch.setattr(Cuda, "current_index", lambda: 0)
    monkeypatch.setattr(Cuda, "initialize", lambda _: None)
    monkeypatch.setattr(rt.RemoteTensor, "from_torch", lambda x, device: (x.dtype, device.name))
    assert x.to("cuda") == (torch.float32, "cuda:0")
    assert x.to(device="cuda", dtype=torch.int32) == (torch.int32, "cuda:0")


def test_a_quantized_weight_gets_a_second_try_too(monkeypatch):
    weight = rt.quantize(torch.ones(4, 8), "int8")
    monkeypatch.setattr("remotetensor.dispatch.fallback.discrete.retry", lambda *_: "tried again")
    assert torch.nn.functional.linear(torch.ones(3), weight) == "tried again"


def test_the_gpus_own_cases_hold_on_the_cpu():
    shared = {(case.operation, case.variant) for case in CASES}
    own = [case for case in cases_for(Cuda(0)) if (case.operation, case.variant) not in shared]
    assert len(own) > 30
    assert [case.failure(dtype) for case in own for dtype in case.dtypes] == [None] * 3 * len(own)


def test_a_call_is_not_given_copies_of_what_it_writes_or_when_memory_is_short():
    away, host = wrap(torch.empty(4, 3, device="meta")), torch.ones(3)
    norm = torch.nn.functional.batch_norm
    with disable_torch_function():
        assert retry_on_gpu(torch.add, (away, host), {}, torch.OutOfMemoryError()) is NotImplemented
        assert bring_to_gpu(norm, (away, host, host), {"training": True}) is None
        assert bring_to_gpu(norm, (away, host, host), {"training": False}) is not None

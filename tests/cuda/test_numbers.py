"""Python numbers beside half types, which torch's GPU kernels round otherwise than its CPU's."""

import pytest
import torch

import remotetensor as rt
from remotetensor import backend
from remotetensor.backend.cuda import Cuda
from remotetensor.testing.agreement import BIT_EXACT
from remotetensor.testing.checks.case import compare_with_torch

ROUNDED = torch.tensor(0.3, dtype=torch.bfloat16).item()


@pytest.mark.parametrize(
    "step, index, on_cpu, on_gpu",
    [
        ("add", 1, ROUNDED, ("add", 0.3)),
        ("sub", 0, ROUNDED, ("sub", 0.3)),
        ("mul", 0, ROUNDED, ("mul", 0.3)),
        ("mul", 1, 0.3, ("mul", 0.3)),
        ("div", 0, ROUNDED, ("div", ROUNDED)),
        ("div", 1, 0.3, ("mul", 1 / 0.3)),
        ("lt", 1, ROUNDED, ("lt", ROUNDED)),
        ("pow", 1, ROUNDED, ("pow", ROUNDED)),
    ],
)
def test_a_device_says_how_it_takes_a_number(step, index, on_cpu, on_gpu):
    for device in (backend.host(), backend.get_device("npu")):
        assert device.step_with_number(step, index, 0.3, torch.bfloat16) == (step, on_cpu)
    assert Cuda(0).step_with_number(step, index, 0.3, torch.bfloat16) == on_gpu


def test_a_check_runs_torch_on_the_device_that_it_checks():
    places = []

    def negate(x):
        places.append(str(x.device))
        return -x

    with rt.testing.simulate_cuda():
        compare_with_torch(negate, [torch.ones(3)], BIT_EXACT, "cuda")
    assert places == ["cuda:0", "cuda:0"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("number", [0.3, 7, torch.tensor(0.3)])
def test_numbers_and_host_scalars_give_torchs_bits(dtype, number):
    x = rt.randn(4096, dtype=dtype, device="cuda")
    for function in (
        lambda x: x + number,
        lambda x: number - x,
        lambda x: number * x,
        lambda x: x / number,
        lambda x: x // number,
        lambda x: x % number,
        lambda x: x.div(number, rounding_mode="trunc"),
        lambda x: x > number,
    ):
        assert torch.equal(function(x).to_torch(), function(x.to_torch()))

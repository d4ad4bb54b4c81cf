"""Tensors cross to the kernels through DLPack, which lacks some of torch's dtypes."""

import pytest
import torch

import remotetensor as rt

NAMES = [name for name in ("bits8", "bits16", "bits4x2", "bcomplex32") if hasattr(torch, name)]


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("device", ["cpu", "npu:1"])
@pytest.mark.parametrize("name", NAMES)
def test_a_result_is_a_remote_tensor_on_the_same_device(name, device):
    data = torch.arange(16, dtype=torch.uint8)
    view = rt.RemoteTensor.from_torch(data, device).view(getattr(torch, name))
    for result in (view, view.clone(), view.clone().view(torch.uint8)):
        assert type(result) is rt.RemoteTensor and result.remote_device == device
        assert torch.equal(result.view(torch.uint8).cpu(), data)

import pytest
import torch

import remotetensor as rt


@pytest.fixture(autouse=True)
def exact_npu():
    torch.manual_seed(0)
    with rt.npu.configure(precision="float32"):
        yield


@pytest.fixture(
    params=[
        "disk to cpu",
        "host to npu",
        "disk to npu",
        pytest.param("host to cuda", marks=pytest.mark.gpu),
    ]
)
def route(request, tmp_path, monkeypatch):
    """accelerate's arguments for one way of streaming."""
    source, _, device = request.param.split()
    if device == "cuda":
        if "cuda:0" not in rt.devices():
            pytest.skip("needs a GPU")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return {"device": device, "offload_dir": tmp_path / "spill" if source == "disk" else None}

"""A fallback passes every comparison with torch, so it must never be counted as native."""

import pytest
import torch

import remotetensor as rt


def test_a_native_call_runs_none_of_torchs_kernels():
    x = rt.ones(8, 8)
    with torch.profiler.profile() as trace, rt.profile() as profile:
        (x @ x).softmax(0).cummax(-1)
    kernels = {event.name for event in trace.events()}
    assert profile.native == {"matmul": 1, "softmax": 1}
    assert "aten::cummax" in kernels
    assert not {"aten::mm", "aten::softmax"} & kernels


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: x.view(torch.cfloat).exp(), "dtype"),
        (lambda x: x.requires_grad_().tan(), "gradient"),
        (torch.autocast("cpu")(lambda x: x @ x), "autocast"),
        (lambda x: x.view([1] * 8 + [4]).exp(), "dimensions"),
        (lambda x: x._neg_view().exp(), "negated|no native kernel"),
        (lambda x: x[torch.tensor([0])], "no native kernel"),
        (lambda x: torch.tril(x, out=torch.empty(2, 2)), "no native kernel"),
    ],
)
def test_every_way_into_torch_is_reported(call, reason):
    x = rt.ones(2, 2)
    with pytest.raises(rt.FallbackError, match=reason), rt.strict():
        call(x)

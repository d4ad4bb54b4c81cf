"""profile and strict."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt


def test_calls_are_counted_by_operation_whatever_their_spelling():
    x = rt.ones(3)
    with rt.profile() as profile:
        torch.add(x + 1, 1).add_(x)
        x.cummax(-1)
        torch.ones(3).exp()
    x.exp()
    assert (profile.native, profile.fallback) == ({"add": 3}, {"cummax": 1})


def test_views_and_metadata_are_not_counted():
    x = rt.ones(2, 3)
    with rt.profile() as profile:
        x.view(-1)[1:].unsqueeze(0).T.float().contiguous().to("cpu").cpu()
        x.shape, x.stride(), len(x), x.to_torch(), repr(x), hash(x), x.remote_device, x.tolist()
        x.type(), x.is_cuda, x.grad, f"{x[0, 0]:.1f}"
    assert (profile.native, profile.fallback) == ({}, {})


def test_the_table_says_why_a_call_fell_back():
    x, needing_gradient = rt.ones(3), rt.ones(3, requires_grad=True)
    with rt.profile() as profile:
        x.tan(), needing_gradient.tan(), x.cummax(-1)
    line = f"{__file__}:{inspect.currentframe().f_lineno - 1}"
    assert profile.reasons == {
        "tan": {"a gradient is needed": 1},
        "cummax": {"no native kernel": 1},
    }
    header, *rows, total = (re.split(r"\s{2,}", line.strip()) for line in str(profile).splitlines())
    assert header == ["measured time", "share", "operation", "calls", "ran in"]
    assert sorted(tuple(row[2:]) for row in rows) == [
        ("cummax", "1", f"torch: no native kernel ({line})"),
        ("tan", "1", "native"),
        ("tan", "1", f"torch: a gradient is needed ({line})"),
    ]
    assert total[0].startswith("1 native, 2 in torch: ")


def test_profiles_nest():
    x = rt.ones(3)
    with rt.profile() as outer:
        with rt.profile() as inner:
            x.exp()
        x.exp()
    assert (outer.native, inner.native) == ({"exp": 2}, {"exp": 1})


def test_strict_raises_before_a_fallback_writes_and_then_lets_go():
    x = rt.ones(2, 2)
    message = "tril would fall back to torch: no native kernel"
    with pytest.raises(rt.FallbackError, match=message), rt.strict():
        x.mul_(2).tril_()
    assert x.tolist() == [[2, 2], [2, 2]]
    assert x.tril_().tolist() == [[2, 0], [2, 2]]


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_an_invalid_call_raises_torchs_error_and_is_no_fallback(device):
    x = rt.ones(2, 3, device=device)
    with rt.profile() as profile, rt.strict():
        with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
            x @ x
        with pytest.raises(IndexError, match="Dimension out of range"):
            x.sum(2)
    assert not profile.fallback


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0, 0].gather(0, torch.tensor(0)),
        lambda x: x[0, 0].index_select(0, torch.tensor([0])),
        lambda x: x.gather(0, torch.zeros(0)),
        lambda x: x.lerp(x, torch.tensor(0.5, dtype=torch.float64)),
        lambda x: F.group_norm(x, 3),
        lambda x: F.scaled_dot_product_attention(x, x.expand(4, 2, 3), x.expand(4, 2, 3)),
    ],
)
def test_a_call_that_only_torch_takes_counts_as_a_fallback(function):
    with rt.profile() as profile:
        result = function(rt.ones(2, 3))
    assert sum(profile.fallback.values()) == 1
    torch.testing.assert_close(result.cpu(), function(torch.ones(2, 3)))


def test_a_graphs_invalid_step_raises_torchs_error_and_is_no_fallback():
    table = rt.ones(2, 3)
    traced = rt.trace(lambda rows: table.index_select(0, rows), rt.tensor([1]))
    with rt.profile() as profile, rt.strict(), pytest.raises(IndexError, match="out of range"):
        traced(rt.tensor([2]))
    assert not profile.fallback


def test_other_threads_are_unaffected():
    x = rt.ones(3)
    with rt.profile() as profile, rt.strict(), ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: x.exp().cummax(-1)).result().values.shape == (3,)
    assert not profile.native

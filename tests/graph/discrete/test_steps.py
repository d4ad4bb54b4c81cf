"""Which steps are ours on a GPU, what torch is asked for, and where the memory comes from."""

import copy

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, convnet
from torch import nn

import remotetensor as rt
from graph.discrete import stand_in
from graph.support import assert_like_torch
from remotetensor._torch.operators import observing
from remotetensor.core.growing import GrowingTensor
from remotetensor.graph.frontends.proxy import Recorder
from remotetensor.graph.passes import discrete
from remotetensor.graph.runtime.torch_steps import TorchSteps


@pytest.fixture
def asked(monkeypatch):
    """The steps that torch has taken, by name, with their operands."""
    calls, call = [], TorchSteps.call_directly

    def note(self, index, values):
        calls.append((self._nodes[index].call.name, values))
        return call(self, index, values)

    monkeypatch.setattr(TorchSteps, "call_directly", note)
    return calls


def names(calls):
    return [name for name, _ in calls]


@pytest.mark.parametrize("count, in_torch", [(2, []), (9, ["linear"])])
def test_a_large_matmul_keeps_its_bias_and_leaves_its_epilogue_to_one_kernel(
    device, asked, count, in_torch
):
    layer, x = nn.Linear(8, 8), torch.randn(count, 8)

    def function(x):
        return F.gelu(layer(x) + x) * 2

    fast = rt.trace(function, x)
    assert f"1 native (1 fused), {len(in_torch)} in torch" in str(fast)
    assert ("cuBLAS" in str(fast)) == bool(in_torch)
    assert_like_torch(fast, function, x)
    assert names(asked) == in_torch
    assert all(len(operands) == 3 for _, operands in asked)


def test_a_graph_made_for_few_rows_takes_many_in_no_more_launches_than_torch(device):
    layer = nn.Linear(8, 8)

    def function(x):
        return F.silu(layer(x))

    fast = rt.trace(function, torch.randn(2, 8))
    fast(torch.randn(3, 8))
    assert_like_torch(fast, function, torch.randn(9, 8))
    assert fast.traces == 2
    assert stand_in.count_steps(fast, torch.randn(9, 8)) == (1, 1)


def test_float64_runs_as_it_was_written(device, asked):
    x = torch.randn(3, 4, dtype=torch.float64)
    assert_like_torch(rt.trace(lambda x: (x + 1).softmax(1), x), lambda x: (x + 1).softmax(1), x)
    assert names(asked) == ["add", "softmax"]


@pytest.fixture
def only_torchs_memory(device):
    """On a GPU, freeing any of our own waits for all its work."""
    untouched = 1 << 30
    rt.backend.native.fail_allocation(device.name, untouched)
    yield
    assert rt.backend.native.fail_allocation(device.name, 0) == untouched


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max(1),
        lambda x: x.max(1).indices[1:] + 1,
        lambda x: (x * 2)[:, :0],
        lambda x: (x * 2).T.reshape(-1)[3:],
        lambda x: torch.cat([x.exp(), x.sin()]).split(2),
        lambda x: (x.sin() + x.cos().flip(0)).argsort(1),
        lambda x: x.mul_(2).tanh(),
    ],
)
def test_results_lie_in_torchs_memory(only_torchs_memory, function):
    x = torch.randn(4, 6)
    fast = rt.trace(function, x)
    assert_like_torch(fast, function, x)
    results = fast(x)
    for result in results if isinstance(results, tuple) else [results]:
        assert type(result) is rt.RemoteTensor and result.untyped_storage().resizable()


def test_memory_is_used_again_within_a_run_unless_python_has_seen_it(device, implements):
    kept = []
    implements(torch.flip)(lambda x, dims: kept.append(x) or x.clone())

    def function(x):
        x = torch.flip(x.cumsum(0), [0])
        for _ in range(6):
            x = x.cumsum(0)
        return x

    x, allocations = torch.randn(3, 4), []
    fast = rt.trace(function, x)
    executable = fast._cache.runners.latest._executable
    with observing(lambda f, args, kwargs: allocations.append(f) or f(*args, **kwargs)):
        executable([x])
    assert allocations.count(torch.ops.aten.empty_strided.default) == 3
    assert_close(kept[-1], x.cumsum(0))


def test_a_convolutional_network_calls_torch_once_for_each_convolution(device, asked):
    model, x = convnet().eval(), torch.randn(2, 3, 8, 8)
    assert_like_torch(rt.trace(model, x, freeze=True), model, x)
    assert names(asked).count("conv2d") == sum(isinstance(m, nn.Conv2d) for m in model.modules())


@pytest.mark.parametrize("width, matmuls", [(8, 1), (6, 2)])
def test_frozen_matmuls_merge_if_their_results_stay_aligned(device, asked, width, matmuls):
    first, second, x = nn.Linear(8, width), nn.Linear(8, width), torch.randn(9, 8)

    def function(x):
        return first(x) * second(x)

    assert_like_torch(rt.trace(function, x, freeze=True), function, x)
    assert names(asked).count("linear") == matmuls


@pytest.mark.parametrize("count, counts", [(1, (1, 0)), (99, (3, 2))])
def test_quantized_layers_merge_only_for_few_rows(count, counts):
    layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(2))
    gate, up = rt.accelerate(layers, weights="int8")

    def function(x):
        return F.silu(gate(x)) * up(x)

    expected = function(x := torch.randn(count, 128))
    with stand_in.in_use():
        fast = rt.trace(function, x)
        assert_close(fast(x), expected, rtol=0, atol=0.05)
        assert "fused_quantized_linear" in str(fast) if count == 1 else "cuBLAS" in str(fast)
        assert stand_in.count_steps(fast, x).ours == counts[0]


@pytest.mark.parametrize(
    "dtype, positions, is_masked, shapes",
    [
        (torch.bfloat16, 3, False, ((4, 3), 2)),  # Flash attention shares heads.
        (torch.float32, 3, False, ((4, 3), 4)),
        (torch.bfloat16, 3, True, ((4, 3), 4)),
        (torch.float32, 1, True, ((2, 2), 2)),
    ],
)
def test_grouped_heads_keep_torchs_fast_kernels(device, asked, dtype, positions, is_masked, shapes):
    def function(query, key, value, mask):
        key, value = (x[:, :, None].expand(2, 2, 2, 5, 8).reshape(2, 4, 5, 8) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value, mask if is_masked else None)

    query, key, value = torch.randn(2, 4, positions, 8), *torch.randn(2, 2, 2, 5, 8)
    mask = torch.arange(5).expand(2, 1, positions, 5) != 2
    inputs = query.to(dtype), key.to(dtype), value.to(dtype), mask
    assert_like_torch(rt.trace(function, *inputs), function, *inputs, rtol=0.02, atol=0.02)
    (query, key, *_) = dict(asked)["scaled_dot_product_attention"]
    assert (query.shape[1:3], key.shape[1]) == shapes


def test_torch_gets_the_dense_rows_that_the_code_asked_for(device, asked):
    def function(x):
        return F.scaled_dot_product_attention(x.mT.contiguous(), x, x).sum()

    x = torch.randn(1, 2, 8, 8)
    assert_like_torch(rt.trace(function, x), function, x)
    assert dict(asked)["scaled_dot_product_attention"][0].stride(-1) == 1


def test_attention_reads_a_growing_cache_where_it_lies(
    device, only_torchs_memory, asked, monkeypatch
):
    def step(x, cache):
        cache = torch.cat([cache, x], 2)
        return F.scaled_dot_product_attention(x, cache, cache), cache

    def attend(*args, **kwargs):
        lengths.append(args[1].size(2))
        return F.scaled_dot_product_attention(*args, **kwargs)

    monkeypatch.setattr(device, "attend_to_growing_cache", attend)
    ours = theirs = torch.randn(1, 2, 3, 8)
    fast, lengths = rt.trace(step, torch.randn(1, 2, 1, 8), ours), []
    for _ in range(6):
        x = torch.randn(1, 2, 1, 8)
        (actual, ours), (expected, theirs) = fast(x, ours), step(x, theirs)
        assert_close(actual, expected)
    assert lengths == [5, 6, 7, 8, 9]
    assert len({operands[1].data_ptr() for _, operands in asked[-3:]}) == 1
    assert type(ours) is GrowingTensor and "its cache grows" in str(fast)
    with stand_in.capturing(), pytest.raises(RuntimeError, match="before the capture"):
        ours.clone()
    assert_close(ours, theirs)
    assert ours.is_contiguous() and ours.untyped_storage().resizable()


def test_a_graph_built_by_hand_uploads_what_is_not_on_its_device():
    graph, weight = rt.Graph(), torch.randn(4, 4)
    y = (graph.input(3, 4) @ weight).relu()
    away = rt.randn(3, 4, device="npu")
    expected = (away.cpu() @ weight).relu()
    with stand_in.in_use() as device:
        result = graph.compile(y, device)(away)
        assert result.remote_device == device.name
    assert_close(result, expected)


def test_calls_that_involve_the_host_are_left_as_written(device, monkeypatch):
    here = torch.device("meta")
    monkeypatch.setattr(device, "torch_device", here)
    recorder = Recorder([])
    x = recorder.input(torch.empty(3, 4, device=here), "x", here)
    scale = recorder.input(torch.empty(()), "scale", torch.device("cpu"))
    results = [
        x * scale,
        x.new_zeros(3, device=torch.device("cpu")),
        x.to(here, torch.float16),
        x.to(device=here, copy=True),
        x.exp(),
    ]
    dag = recorder.dag.copy([y.node for y in results])
    discrete.leave_other_devices_to_torch(dag, device)
    assert [node.op for node in dag.nodes] == [None, None, "to", "to", "exp"]
    assert dag.nodes[3]["copy"]


def test_a_frozen_view_of_a_written_buffer_stays_live(device):
    total = torch.zeros(2, 4)
    first = total[0]

    def function(x):
        total.add_(x)
        return first * 2

    fast = rt.trace(function, x := torch.ones(2, 4), freeze=True)
    assert_close([fast(copy.copy(x)) for _ in range(2)], [x[0] * 2, x[0] * 4])


def test_host_operands_beside_a_gpus_are_uploaded_unless_they_are_written():
    recorder, gpu = Recorder([]), torch.device("cuda:0")
    x = recorder.input(torch.empty(3, 4), "x", torch.device("cpu"))
    weight = recorder.input(torch.empty(4, 4), "weight", gpu)
    y = F.linear(x, weight)
    moved = y.node["input"]
    assert y.device == moved.tensor.device == gpu and moved.operands == [x.node]
    with pytest.raises(RuntimeError, match=r"two (different )?devices"):
        torch.mm(x, weight, out=x)

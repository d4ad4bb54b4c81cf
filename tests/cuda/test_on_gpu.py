"""The CUDA device beside torch. These need a GPU: tools/test_on_gpu.sh runs them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import remotetensor as rt
from remotetensor.cli import main

pytestmark = pytest.mark.gpu


def on_gpu(*shape, **options):
    return rt.randn(*shape, device="cuda", **options)


def small_model():
    return nn.Sequential(
        nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32)
    )


def several_steps(x):
    return F.layer_norm(x * 2 + 1, x.shape[1:]).softmax(1).amax(0)


def keep_the_stream_busy():
    square = torch.ones(2048, 2048, device="cuda")
    for _ in range(4):
        square @ square


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_tensor_goes_there_and_back(dtype):
    whole = torch.randn(700, 4001).to(dtype)
    for x in (whole, whole.T, whole[::2, 1:], whole[0, 0], whole[:0]):
        before = rt.memory_stats("cuda").allocated
        there = rt.RemoteTensor.from_torch(x, "cuda")
        assert there.remote_device == "cuda:0" and there.is_cuda
        assert rt.memory_stats("cuda").allocated - before == x.nbytes
        assert there.to_torch().data_ptr() == there.data_ptr()
        assert type(there.cpu()) is torch.Tensor and torch.equal(there.cpu(), x)
        del there
        assert rt.memory_stats("cuda").allocated == before


def test_to_moves_between_all_kinds_of_device():
    x = rt.randn(5, 7)
    moved = x
    for device in ("cuda:0", "npu:0", "cuda:0", "cpu"):
        moved = moved.to(device)
        assert moved.remote_device == device
        assert torch.equal(moved.cpu(), x.cpu())


def test_to_keeps_torchs_meaning():
    x = rt.randn(5, 7, requires_grad=True)
    before = rt.memory_stats("cuda").allocated
    moved = x.to("cuda", torch.float64)
    assert rt.memory_stats("cuda").allocated - before == 2 * x.nbytes
    assert moved.to("cuda") is moved and moved.to("cuda", copy=True) is not moved
    moved.sum().backward()
    assert torch.equal(x.grad.cpu(), torch.ones(5, 7))


def test_an_upload_follows_a_download_that_is_still_queued():
    x = on_gpu(1 << 20)
    keep_the_stream_busy()
    assert torch.equal(x.to("cpu", non_blocking=True).to("cuda"), x)


def test_results_are_torchs_own_tensors():
    x = on_gpu(300, 256)
    before = rt.memory_stats("cuda").allocated
    with rt.strict():
        total = x.sum(1)
    assert type(total) is rt.RemoteTensor and total._base is None
    assert rt.memory_stats("cuda").allocated == before + total.nbytes
    assert_close(total.to_torch(), x.to_torch().sum(1), atol=1e-4, rtol=1e-5)


def test_what_has_no_kernel_runs_in_torch_and_stays_on_the_gpu():
    x, weight = on_gpu(64, 32), on_gpu(16, 32)
    with rt.profile() as profile:
        results = [F.linear(x[:4], weight), F.linear(x, weight), x.sort().values, x.double().exp()]
    assert profile.native == {"linear": 1}
    assert profile.fallback == {"linear": 1, "sort": 1, "double": 1, "exp": 1}
    assert all(result.remote_device == "cuda:0" for result in results)
    assert_close(results[0].to_torch(), results[1].to_torch()[:4], atol=1e-4, rtol=1e-5)


def test_host_operands_are_brought_over_but_never_written_elsewhere():
    x, host = on_gpu(4, 8), torch.randn(4, 8)
    with rt.strict():
        total = host + x
    assert_close(total.cpu(), host + x.cpu())
    assert_close(torch.einsum("ij,ij", x, host).cpu(), (host * x.cpu()).sum())
    assert host.type_as(x).is_cuda and x.type_as(host).is_cpu
    assert_close(torch.cat([x, host]).cpu(), torch.cat([x.cpu(), host]))
    with pytest.raises(RuntimeError, match="same device"):
        host.add_(x)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + host[:3]


@pytest.mark.parametrize("start, device", [("cpu", "cuda"), ("cuda", None)])
def test_a_model_is_accelerated_trained_and_restored(start, device):
    model = small_model().to(start)
    plain = copy.deepcopy(model).cuda()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
    rt.accelerate(model, device)

    tokens = torch.tensor([3, 1, 4])
    with torch.no_grad(), rt.profile() as profile:
        assert_close(model(tokens).to_torch(), plain(tokens.cuda()))
    assert profile.native == {"layer_norm": 1, "linear": 2, "gelu": 1}
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        each(tokens.cuda()).square().mean().backward()
        optimizer.step()
    rt.restore(model)
    assert all(type(p) is nn.Parameter for p in model.parameters())
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("rows", [1, 7, 100])
def test_a_quantized_product_is_that_of_the_dequantized_weight(weights, rows):
    values, x = torch.randn(70, 200), on_gpu(rows, 200)
    weight = rt.quantize(values, weights, "cuda")
    assert torch.equal(weight.to_torch().cpu(), rt.quantize(values, weights).to_torch())
    with rt.profile() as profile:
        result = F.linear(x, weight)
    assert ("linear" in profile.native) == (rows < 100)
    assert_close(result.to_torch(), x.to_torch() @ weight.to_torch().T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"max_memory": "12KiB"}])
@pytest.mark.parametrize("rows", [1, 100])
def test_a_quantized_model_takes_host_inputs(options, rows):
    model = rt.accelerate(small_model(), "cuda", weights="int8", **options).requires_grad_(False)
    for part, x in [(model, torch.randint(50, (rows,))), (model[2:], torch.randn(rows, 64))]:
        assert_close(part(x).to_torch(), part(x.cuda()).to_torch())


def test_kernels_run_on_the_current_stream():
    x, values, side = on_gpu(64, 512), torch.randn(64, 512, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        keep_the_stream_busy()
        x.to_torch().copy_(values)
        with rt.strict():
            result = several_steps(x)
    side.synchronize()
    assert_close(result.to_torch(), several_steps(values))


def test_a_buffer_is_not_reused_while_another_stream_reads_it():
    x, side = rt.ones(1 << 20, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        keep_the_stream_busy()
        total = x.sum()
    del x
    rt.zeros(1 << 20, device="cuda")
    side.synchronize()
    assert total.item() == 1 << 20


def test_a_captured_graph_replays_on_new_values():
    x, dropped, graph = on_gpu(64, 512), on_gpu(100 << 20), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del dropped
        one = rt.ones(512, device="cuda")
        with rt.strict():
            result = several_steps(x) + one
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(result.to_torch(), several_steps(x.to_torch()) + 1)


def test_the_device_works_after_running_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        rt.empty(rt.memory_stats("cuda").capacity, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(1).expand(1 << 20, 1 << 20).exp()
    assert rt.ones(5, device="cuda").sum().item() == 5


def test_what_torch_has_cached_is_no_reason_to_offload():
    model = nn.Sequential(*(nn.Linear(8192, 8192, device="meta") for _ in range(8)))
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda")
    rt.accelerate(model.to_empty(device="cpu"), "cuda")
    assert {type(p) for p in model.parameters()} == {rt.RemoteTensor}


def test_a_second_gpu_works_while_the_first_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    x = rt.randn(8, 64, device="cuda:1")
    with rt.strict():
        result = several_steps(x)
    assert result.remote_device == "cuda:1" and torch.cuda.current_device() == 0
    assert_close(result.cpu(), several_steps(x.cpu()))
    with pytest.raises(RuntimeError, match="same device"):
        x + on_gpu(8, 64)
    assert torch.equal(x[:, ::2].to("cuda:0").cpu(), x.cpu()[:, ::2])


@pytest.mark.parametrize("command", [["check"], ["bench", "--seconds", "0.2"]])
def test_the_commands_pass(command):
    assert main([*command, "--device", "cuda"]) == 0

"""What programs call in `torch.cuda` and `torch.accelerator`."""

import copy
import gc
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torch.utils.cpp_extension
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

pytestmark = pytest.mark.usefixtures("gpus")

MIB = 1 << 20


def test_there_are_gpus():
    assert torch.cuda.is_available() and torch.accelerator.is_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.accelerator.current_accelerator() == torch.device("cuda")
    assert torch.get_device_module() is torch.cuda
    assert torch.cuda.get_device_properties("cuda:1").total_memory == 256 * MIB
    assert torch.cuda.get_device_capability() == (8, 0) and torch.cuda.is_bf16_supported()
    assert torch.device(1) == torch.device("cuda", 1)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(2)


@pytest.mark.parametrize("select", [torch.cuda.device, torch.accelerator.device_index])
def test_a_bare_name_is_the_threads_current_device(select):
    with select(1), ThreadPoolExecutor(1) as pool:
        with torch.device("cuda"):
            by_default = nn.Linear(1, 1).weight
        made = [by_default, torch.ones(1).cuda(), torch.eye(1, device="cuda")]
        assert {x.device.index for x in made} == {torch.cuda.current_device()} == {1}
        assert pool.submit(lambda: torch.ones(1).cuda().device.index).result() == 0
        with pytest.raises(RuntimeError, match="cuda:1 and cpu"):
            pool.submit(lambda: made[1] + torch.ones(1)).result()
    assert torch.accelerator.current_device_index() == 0


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_a_legacy_type_sets_the_default_device():
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    x = torch.ones(1)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert (x.type(), torch.ones(1).type()) == ("torch.cuda.DoubleTensor", "torch.FloatTensor")


def test_memory_is_counted_for_each_device():
    before = [torch.cuda.memory_allocated(i) for i in range(2)]
    torch.cuda.reset_peak_memory_stats(1)
    x = torch.zeros(4 * MIB, dtype=torch.uint8, device=1)
    view, small = x[1:], torch.ones(1).to(1)
    (x + 1).sum()
    del x
    assert torch.cuda.memory_allocated(0) == before[0]
    assert torch.accelerator.memory_allocated(1) == before[1] + 4 * MIB + 512
    assert torch.cuda.max_memory_allocated(1) >= before[1] + 8 * MIB
    small.resize_(MIB // 4)
    del view
    assert torch.cuda.memory_allocated(1) == before[1] + MIB
    assert torch.cuda.memory_reserved(1) >= 8 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info(1) == (254 * MIB, 256 * MIB)
    assert "Allocated memory" in torch.cuda.memory_summary(1)


def test_memory_comes_back_without_the_collector():
    def step():
        layer = nn.Linear(8, 8).cuda()
        layer.register_full_backward_hook(lambda *_: None)
        x = torch.ones(8, requires_grad=True).cuda()
        x[:2] = torch.zeros(2)
        checkpoint(layer, x, use_reentrant=False).cpu().sum().backward()
        assert torch.cuda.memory_allocated() > before

    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        step()
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_what_autograd_saves_is_counted_unless_it_is_offloaded():
    x, held = torch.ones(MIB // 4, device="cuda", requires_grad=True), []
    for saving in (torch.enable_grad(), torch.autograd.graph.save_on_cpu(pin_memory=True)):
        before = torch.cuda.memory_allocated()
        with saving:
            loss = x.exp().exp().sum()
        held.append((torch.cuda.memory_allocated() - before) // MIB)
        loss.backward()
    assert held == [2, 0]


@pytest.mark.parametrize(
    "too_much",
    [
        lambda: torch.zeros(10**12, device="cuda"),
        lambda: torch.ones(1).expand(10**12).cuda(),
        lambda: torch.ones(10**6, 1).cuda() @ torch.ones(1, 10**6).cuda(),
        lambda: torch.ones(1).cuda().resize_(10**12),
        lambda: [torch.empty(MIB, device="cuda") for _ in range(100)],
        lambda: torch.empty(40 * MIB, device="cuda", requires_grad=True)[0].backward(),
    ],
)
def test_running_out_of_memory_raises_and_leaves_the_device_usable(too_much):
    with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"):
        too_much()
    assert torch.ones(2, device="cuda").sum() == 2


def test_a_fraction_limits_the_memory():
    torch.cuda.set_per_process_memory_fraction(0.01, 1)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(MIB, device=1)
    torch.cuda.set_per_process_memory_fraction(1.0, 1)
    assert torch.empty(MIB, device=1).is_cuda


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(9, device="cuda"),
        lambda: torch.empty(9, device="cuda").uniform_(),
        lambda: F.dropout(torch.ones(99, device="cuda")),
        lambda: torch.ones(99, device="cuda").multinomial(9),
    ],
)
def test_each_device_has_its_own_random_numbers(draw):
    torch.manual_seed(1)
    others = torch.get_rng_state(), torch.cuda.get_rng_state(1)
    first, state, second = draw(), torch.cuda.get_rng_state(), draw()
    assert not torch.equal(first, second)
    torch.cuda.manual_seed(1)
    with torch.random.fork_rng([0]):
        draw()
    assert torch.equal(draw(), first)
    torch.cuda.set_rng_state(state)
    assert torch.equal(draw(), second)
    assert all(map(torch.equal, others, (torch.get_rng_state(), torch.cuda.get_rng_state(1))))


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_the_hosts_generator_is_not_borrowed_while_other_threads_may_draw(grad_mode, monkeypatch):
    x, recurrent = torch.ones(1, 1, 2, 2, device="cuda"), nn.GRU(2, 2).cuda()
    monkeypatch.setattr(torch, "set_rng_state", None)
    with grad_mode():
        made = [F.scaled_dot_product_attention(x, x, x), F.dropout(x, training=False)]
        made += [recurrent(x[0])[0], torch.rand_like(x), torch.randn(2, out=x.new_empty(2))]
        made += [torch.randint(1, 3, (2,), device=0), torch.randperm(2, device=0)]
        made += [torch.randint_like(x, 3), torch.randn(2, device=0, dtype=torch.half)]
    assert all(y.is_cuda for y in made)


def test_generators():
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert generator.device.type == "cuda" and isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    drawn = [torch.rand(4, device="cuda", generator=x) for x in (copy.copy(generator), generator)]
    torch.manual_seed(3)
    assert drawn[0].tolist() == drawn[1].tolist() == torch.rand(4, device="cuda").tolist()
    hosts = pickle.loads(pickle.dumps(torch.Generator().manual_seed(3)))
    assert torch.equal(torch.rand(4, generator=hosts), torch.rand(4))
    assert generator.seed() == generator.initial_seed() == generator.clone_state().initial_seed()


@pytest.mark.parametrize("seed", [0, 1, -1, 2**40])
def test_a_seed_gives_the_gpus_other_numbers_than_the_host(seed):
    torch.manual_seed(seed)
    host, first, second = (torch.randn(999, device=x).cpu() for x in ("cpu", "cuda:0", "cuda:1"))
    assert torch.equal(first, second) and torch.cuda.initial_seed() == torch.initial_seed()
    assert torch.corrcoef(torch.stack([host, first]))[0, 1].abs() < 0.15
    unseeded = [torch.rand(9, device=x, generator=torch.Generator(x)) for x in ("cpu", "cuda")]
    assert unseeded[0].tolist() != unseeded[1].tolist()


@pytest.mark.parametrize("module", [torch.cuda, torch])
def test_streams_and_events(module):
    side, (start, end) = module.Stream(1), (module.Event(enable_timing=True) for _ in range(2))
    assert isinstance(side, torch.Stream) and side.device == torch.device("cuda:1")
    side.wait_stream(torch.cuda.current_stream())
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == torch.accelerator.current_stream() == side
        torch.ones(1).cuda().record_stream(side)
        torch.cuda.nvtx.range_push("step")
    assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1) != side
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    side.record_event(end).synchronize()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing=True"):
        start.elapsed_time(side.record_event())


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast_follows_cudas_lists(low):
    x, attention = torch.ones(2, 2, device="cuda"), nn.MultiheadAttention(2, 1).cuda()
    with torch.autocast("cuda", low):
        y = x @ x
        narrow = [y, y.relu(), y + y, torch.addcmul(y, y, y), y.sum(dtype=low)]
        narrow += [attention(x, x, x)[0], F.max_pool1d(y, 2)]
        wide = [y.softmax(0), y.sum(), y**2, F.layer_norm(y, [2]), torch.dot(y[0], x[0])]
        wide += [torch.inner(y, x), torch.special.log_softmax(y, 0)]
        wide += [F.cross_entropy(y, x[0].long()), x.cpu() @ x.cpu(), x.clone().addmm_(x, x)]
        assert (x.double() @ x.double()).dtype == torch.float64
    with torch.autocast("cpu"):
        wide.append(x @ x)
    assert [z.dtype for z in narrow] == [low] * len(narrow)
    assert [z.dtype for z in wide] == [torch.float32] * len(wide)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_a_scaler_skips_the_steps_that_overflow(options):
    layer, scaler = nn.Linear(2, 1).cuda(), torch.amp.GradScaler(init_scale=2.0**17)
    optimizer, changed = torch.optim.AdamW(layer.parameters(), **options), []
    for _ in range(3):
        before = layer.bias.item()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = layer(torch.ones(2).cuda()).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(layer.bias.item() != before)
    assert (changed, scaler.get_scale()) == ([False, False, True], 2.0**15)


def test_what_only_cuda_has_a_kernel_for():
    x = torch.arange(8.0, device="cuda").view(1, 1, 2, 2, 2)
    assert F.avg_pool3d(x.half(), 2).item() == 3.5
    assert x.long().histc(2).tolist() == [4, 4]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert F.scaled_dot_product_attention(*[x[0]] * 3).is_cuda


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (None, ["cuda:1", "cpu"]),
        ("cpu", ["cpu", "cpu"]),
        ("cuda", ["cuda:0", "cuda:0"]),
        (torch.device("cuda:1"), ["cuda:1", "cuda:1"]),
        ({"cuda:1": "cuda:0"}, ["cuda:0", "cpu"]),
        (lambda storage, _: storage.cuda(1), ["cuda:1", "cuda:1"]),
    ],
)
def test_files_remember_devices(location, expected):
    x, file = torch.arange(3.0, device=1), io.BytesIO()
    torch.save([nn.Parameter(x), torch.ones(1), x[1:]], file)
    first, second, view = torch.load(io.BytesIO(file.getvalue()), map_location=location)
    assert [str(first.device), str(second.device)] == expected
    assert view.data_ptr() == first.data_ptr() + 4 and view.tolist() == [1, 2]


def test_other_formats(tmp_path):
    x = torch.arange(3.0, device=1)
    safetensors.torch.save_file({"x": x}, tmp_path / "x")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "x", device="cuda:1")["x"], x)
    assert torch.equal(pickle.loads(pickle.dumps(x)), x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_loads_onto_a_gpu(tmp_path):
    layer, x = nn.Linear(2, 2), torch.ones(2)
    torch.jit.save(torch.jit.trace(layer, x), tmp_path / "layer")
    loaded = torch.jit.load(tmp_path / "layer", map_location=torch.device("cuda:1"))
    assert loaded.weight.device == torch.device("cuda:1")
    assert torch.equal(loaded(x.cuda(1)), layer(x).cuda(1))


@pytest.mark.parametrize("workers", [0, 1])
def test_pinned_memory(workers):
    x = torch.ones(4, 2)
    assert x.pin_memory()[1:].is_pinned() and not x.is_pinned()
    assert torch.ones(1, pin_memory=True).is_pinned()
    batches = list(DataLoader(x, 2, pin_memory=True, num_workers=workers))
    assert [batch.is_pinned() for batch in batches] == [True, True]
    assert not batches[0].to("cuda", non_blocking=True).is_pinned()


def test_a_forked_worker_cannot_use_a_gpu():
    loader = DataLoader(torch.ones(2, 1).cuda(), num_workers=1)
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(loader)


def test_torchs_profiler_shows_the_work_on_the_host(capfd):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(1, device="cuda").neg()
    assert "aten::neg" in profile.key_averages().table()
    assert "Failed to record" not in capfd.readouterr().err


def call_a_kernel_for_cuda_alone():
    @torch.library.custom_op("simulated::only_cuda", mutates_args=(), device_types="cuda")
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    kernel(torch.ones(1).cuda())


@pytest.mark.parametrize(
    "impossible",
    [
        lambda: torch.cuda.CUDAGraph(),
        lambda: torch.utils.cpp_extension.load("kernels", ["kernels.cu"]),
        lambda: torch.cuda.utilization(),
        pytest.param(
            lambda: torch.export.export(nn.Linear(1, 1).cuda(), (torch.ones(1).cuda(),)),
            marks=pytest.mark.slow,
        ),
        call_a_kernel_for_cuda_alone,
    ],
)
def test_what_needs_a_real_gpu_says_so(impossible):
    with pytest.raises(RuntimeError, match="simulate_cuda cannot"):
        impossible()

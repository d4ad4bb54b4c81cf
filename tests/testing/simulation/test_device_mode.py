import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from backend.npu.support import small_network
from common import run_script
from torch import nn
from torch.utils.checkpoint import checkpoint

import remotetensor as rt

pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture(scope="module")
def entered():
    with rt.npu.device_mode():
        yield


@pytest.fixture
def mode(entered):
    with rt.npu.configure(precision="float32"):
        yield


FACTORIES = {
    "zeros": lambda d: torch.zeros(3, device=d),
    "full": lambda d: torch.full((2,), 7, device=d),
    "keywords": lambda d: torch.ones(size=(2,), dtype=torch.int32, device=d),
    "nothing": lambda d: torch.zeros(0, 3, device=d),
    "randn": lambda d: torch.randn(4, device=d, requires_grad=True),
    "randint": lambda d: torch.randint(9, (4,), device=d),
    "arange": lambda d: torch.arange(5, device=d),
    "eye": lambda d: torch.eye(2, device=d),
    "tensor": lambda d: torch.tensor([1.5], device=d, requires_grad=True),
    "as_tensor": lambda d: torch.as_tensor(torch.ones(2), device=d),
    "like": lambda d: torch.ones_like(torch.zeros(2), device=d),
    "new": lambda d: torch.zeros(2).new_full((3,), 2, device=d),
    "to": lambda d: torch.ones(2).to(d, torch.float16, non_blocking=True),
    "to by keyword": lambda d: torch.ones(2).to(device=d, dtype=torch.int64),
    "to a tensor": lambda d: torch.ones(2).to(torch.zeros(1, dtype=torch.int32, device=d)),
    "type_as": lambda d: torch.ones(2).type_as(torch.zeros(1, device=d)),
    "a module": lambda d: nn.Linear(2, 2, device=d).weight,
    "by default": lambda d: by_default(d, lambda: nn.Linear(2, 2).weight),
}


def by_default(device, make):
    with torch.device(device):
        return make()


@pytest.mark.parametrize("as_device", [str, torch.device])
@pytest.mark.parametrize("name", FACTORIES)
def test_tensors_are_made_on_the_device(name, as_device):
    results = []
    for device in ("cpu", "npu:1"):
        torch.manual_seed(0)
        results.append(FACTORIES[name](as_device(device)))
    expected, x = results
    assert (x.device, x.remote_device) == (torch.device("npu", 1), "npu:1")
    assert (x.is_cpu, x.get_device()) == (False, 1)
    assert (x.requires_grad, x.is_leaf) == (expected.requires_grad, expected.is_leaf)
    torch.testing.assert_close(x.cpu(), expected)


@pytest.mark.parametrize(
    "leave",
    [
        lambda x: x.cpu(),
        lambda x: x.to("cpu"),
        lambda x: x.to(torch.device("cpu")),
        lambda x: x.to(torch.zeros(1)),
        lambda x: torch.ones_like(x, device="cpu"),
        lambda x: x.new_ones(2, device=torch.device("cpu")),
    ],
)
def test_a_tensor_goes_back_to_the_host(leave):
    x = leave(torch.ones(2, device="npu"))
    assert type(x) is torch.Tensor
    assert x.numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3) * x,
        lambda x: x.add_(torch.ones(3)),
        lambda x: x @ torch.ones(3, device="npu:1"),
        lambda x: x + torch.ones((), device="npu:1"),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.stack([x[0], torch.ones(())]),
        lambda x: nn.Linear(3, 3)(x),
        lambda x: F.embedding(torch.tensor([0]), x[None]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x[0]),
        lambda x: torch.neg(x, out=torch.empty(3)),
        lambda x: x.masked_fill(torch.ones(3, dtype=torch.bool), 0),
        lambda x: setattr(x, "grad", torch.ones(3)),
    ],
)
def test_placement_mistakes_raise(mistake):
    with pytest.raises(RuntimeError, match=r"at least two devices, npu:0 and (cpu|npu:1)"):
        mistake(torch.ones(3, device="npu"))


@pytest.mark.parametrize(
    "allowed",
    [
        lambda x: x * torch.tensor(2.0),
        lambda x: torch.tensor(2.0) - x,
        lambda x: x[torch.tensor([0, 2])],
        lambda x: x[torch.tensor([True, False, True])],
        lambda x: x.copy_(torch.zeros(3)),
        lambda x: x.view_as(torch.zeros(3, 1)),
        lambda x: (x.__setitem__(slice(2), torch.zeros(2)), x)[1],
    ],
)
def test_what_cuda_allows_is_allowed(allowed):
    result = allowed(torch.arange(3.0, device="npu"))
    assert result.device.type == "npu"
    assert torch.equal(result.cpu(), allowed(torch.arange(3.0)))


def test_numpy_needs_a_host_tensor():
    x = torch.ones(2, device="npu")
    for convert in (x.numpy, x.__array__):
        with pytest.raises(TypeError, match=r"npu:0 device type tensor to numpy.*Tensor.cpu\(\)"):
            convert()
    assert x.numpy(force=True).tolist() == x.tolist() == [1, 1]


def test_a_module_keeps_its_parameters_and_ties():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = weight = model[0].weight
    model(torch.randn(3, 4)).sum().backward()
    model.to("npu")
    assert model[2].weight is model[0].weight is weight
    assert isinstance(weight, nn.Parameter)
    assert {t.device.type for t in (*model.state_dict().values(), weight.grad)} == {"npu"}
    model.cpu()
    assert type(model[0].weight) is nn.Parameter
    assert {t.device.type for t in (*model.state_dict().values(), weight.grad)} == {"cpu"}


def train(model, device, **options):
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, **options)
    torch.manual_seed(1)
    x, labels = torch.randn(32, 8), torch.randint(4, (32,))
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), labels.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, optimizer


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("options", [{}, {"foreach": True}], ids=str)
def test_adamw_follows_torch(precision, options):
    model = small_network()
    expected, _ = train(copy.deepcopy(model), "cpu", **options)
    with rt.npu.configure(precision=precision), rt.profile() as profile:
        losses, optimizer = train(model, "npu", **options)
    assert losses == pytest.approx(expected, rel=1e-4 if precision == "float32" else 1e-2)
    assert profile.native["linear"] == 20
    assert {state["exp_avg"].device.type for state in optimizer.state.values()} == {"npu"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_mode_holds_during_backward(reentrant):
    def block(x):
        return F.dropout(x * torch.arange(3, device="npu"), 0.5).sin().sort()[0]

    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = torch.ones(8, 3, device="npu", requires_grad=True)
        x.register_hook(lambda grad: grad * torch.full((3,), 2.0, device="npu"))
        run(x).sum().backward()
        gradients.append(x.grad.cpu())
    assert gradients[0].any()
    assert torch.equal(*gradients)


def test_our_own_functions_work_inside_it():
    with rt.npu.device_mode():
        model = rt.accelerate(small_network(), "npu", weights="int8")
        x = rt.RemoteTensor.from_torch(torch.ones(2, 8), model[0].weight.device)
        assert model(x).device.type == copy.deepcopy(x).device.type == "npu"
        assert "npu:0" in repr(x)
        file = io.BytesIO()
        torch.save(x, file)
        assert torch.load(io.BytesIO(file.getvalue())).device.type == "cpu"
        assert type(rt.restore(model)(x.cpu())) is torch.Tensor
    assert x.device.type == "npu"


def test_errors_of_size_and_index():
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(10**12, device="npu")
    with pytest.raises(ValueError, match="no device 'npu:2'"):
        torch.ones(1).to("npu:2")


@pytest.mark.slow
def test_torch_is_untouched_by_the_import_and_works_after_the_mode():
    printed = run_script("""
import torch
before = set(vars(torch)), set(vars(torch.Tensor))
import remotetensor as rt
assert (set(vars(torch)), set(vars(torch.Tensor))) == before
assert torch._C._get_privateuse1_backend_name() == "privateuseone"
try:
    with rt.npu.device_mode():
        x = torch.ones(2, device="npu")
        raise KeyError
except KeyError:
    assert x.device.type == "cpu" and x.remote_device == "npu:0"
data = torch.utils.data.DataLoader(torch.randn(8, 4), 4, num_workers=1, pin_memory=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
compiled = torch.compile(model, fullgraph=True, backend="eager")
for batch in data:
    compiled(batch).sum().backward()
    optimizer.step()
torch.manual_seed(0)
with torch.random.fork_rng(), torch.profiler.profile(), torch.autocast("cpu"):
    print(model(batch).dtype)
""")
    assert printed == "torch.bfloat16\n"


@pytest.mark.slow
def test_torchs_spare_backend_is_left_to_others():
    printed = run_script("""
import torch, remotetensor as rt
torch.utils.rename_privateuse1_backend("other")
with rt.npu.device_mode():
    print(torch.ones(1, device="npu").device, torch.device("other"))
""")
    assert printed == "npu:0 other\n"


@pytest.mark.parametrize(
    ("call", "device"),
    [
        (lambda x: x.cpu().npu(), "npu:0"),
        (lambda x: x.cpu().type(x.type()), "npu:0"),
        (lambda x: x.type(torch.FloatTensor), "cpu"),
        (lambda x: x.type(torch.float16), "npu:0"),
        (lambda x: torch.zeros_like(x, device="meta"), "meta"),
        (lambda x: x.to_sparse() @ x, "npu:0"),
        pytest.param(torch.tensor, "npu:0", marks=pytest.mark.filterwarnings("ignore:To copy")),
    ],
)
def test_other_ways_to_name_a_device(call, device):
    result = call(torch.ones(2, 2, device="npu"))
    assert result.device == torch.device(device)
    assert result.is_npu == (device == "npu:0")


def test_integers_are_counted_as_on_cuda():
    counts = torch.histc(torch.tensor([0, 2, 2], device="npu"), bins=3, min=0, max=2)
    assert (counts.tolist(), counts.dtype, counts.device.type) == ([1, 0, 2], torch.int64, "npu")


def test_packed_sequences_keep_their_lengths_on_the_host():
    def run(network, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [1, 3], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(network(packed)[0])

    network, x = nn.GRU(4, 4), torch.randn(3, 2, 4)
    expected = run(network, x)
    output, lengths = run(network.to("npu"), x.to("npu"))
    assert (output.device.type, lengths.device.type) == ("npu", "cpu")
    torch.testing.assert_close((output.cpu(), lengths.cpu()), expected)


def test_function_transforms_are_no_placement_mistake():
    model, x = small_network().to("npu"), torch.randn(3, 8, device="npu")
    torch.testing.assert_close(torch.func.vmap(model)(x).cpu(), model(x).cpu())


def test_a_quantized_model_moves_as_it_is():
    model, x = rt.accelerate(nn.Linear(64, 64), weights="int8"), torch.randn(2, 64)
    expected = model(x)
    torch.testing.assert_close(model.to("npu")(x.to("npu")).cpu(), expected.cpu())
    assert (model.weight.format, model.weight.remote_device) == ("int8", "npu:0")


def test_compare_works_inside_it():
    report = rt.testing.compare(small_network().to("npu"), torch.randn(3, 8, device="npu"))
    assert report.ok
    assert len(report.steps) == 5


def lazy_network(**options):
    return nn.Sequential(nn.LazyLinear(4, **options), nn.LazyBatchNorm1d(**options))


LAZY_MOVES = {
    "to": lambda d: lazy_network().to(d),
    "made there": lambda d: lazy_network(device=d),
    "by default": lambda d: by_default(d, lazy_network),
    "converted since": lambda d: lazy_network().to(d).double().float(),
    "by way of the other": lambda d: lazy_network().to("npu:0").to(d),
    "copied": lambda d: copy.deepcopy(nn.LazyLinear(4).to(d)),
}


@pytest.mark.parametrize("name", LAZY_MOVES)
def test_a_lazy_module_is_made_where_it_was_moved(name):
    x, outcomes = torch.randn(5, 3), []
    for device in ("cpu", "npu:1"):
        model = LAZY_MOVES[name](device)
        parameters = list(model.parameters())
        assert parameters[0].device == torch.device(device)
        torch.manual_seed(0)
        model(x.to(device)).sin().sum().backward()
        assert all(isinstance(p, nn.Parameter) for p in parameters)
        tensors = [*parameters, *model.buffers(), *(p.grad for p in parameters)]
        assert {tensor.device for tensor in tensors} == {torch.device(device)}
        outcomes.append([tensor.cpu() for tensor in tensors])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_a_lazy_module_is_loaded_on_its_device():
    source = lazy_network()
    source(torch.randn(5, 3))
    model = lazy_network().npu()
    model.load_state_dict(source.state_dict())
    assert model[0].weight.is_npu and model[1].running_mean.is_npu
    torch.testing.assert_close(model.cpu().state_dict(), source.state_dict())


def test_a_bare_name_is_the_threads_current_device():
    with torch.npu.device(0):
        torch.npu.set_device(1)
        made = [
            torch.ones(2, device="npu"),
            torch.arange(2, device=torch.device("npu")),
            torch.ones(2).to("npu"),
            torch.ones(2).npu(),
            torch.ones(2).type("torch.npu.FloatTensor"),
            nn.Linear(2, 2).to("npu").weight,
            rt.accelerate(nn.Linear(2, 2), "npu").weight,
        ]
        assert {x.remote_device for x in made} == {"npu:1"}
        assert torch.npu.current_device() == 1
        assert torch.npu.memory_allocated() == rt.memory_stats("npu:1").allocated
        assert torch.ones(2).npu(0).remote_device == "npu:0"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.npu.current_device).result() == 0
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("device", [2, -1, "npu:2", "cpu"])
def test_only_an_npu_can_be_current(device):
    with pytest.raises(ValueError, match=r"no device|expected an NPU"):
        torch.npu.set_device(device)
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("device", ["cpu", "npu:1"])
def test_a_slices_bound_may_be_on_any_device(device):
    x, stop = torch.arange(4, device=device), torch.tensor(2, device="npu:0")
    x[stop:] = 0
    assert (x[:stop].device, x[:stop].tolist(), x.tolist()) == (x.device, [0, 1], [0, 1, 0, 0])


def test_a_number_names_a_device():
    made = [torch.ones(2, device=0), torch.ones(2).to(1), nn.Linear(2, 2).to(1).weight]
    assert [x.device.index for x in made] == [0, 1, 1]


def test_a_module_moves_from_one_npu_to_the_other():
    model, x = small_network().to("npu:0"), torch.randn(3, 8)
    expected = model(x.to("npu:0"))
    expected.sum().backward()
    model.to("npu:1")
    assert {t.device.index for p in model.parameters() for t in (p, p.grad)} == {1}
    assert torch.equal(model(x.to("npu:1")).cpu(), expected.cpu())


def test_the_other_npus_tensor_may_give_a_shape():
    x, other = torch.arange(6.0, device="npu:1").view(2, 3), torch.ones(6, device="npu:0")
    results = [x.view_as(other), x.t().reshape_as(other), x[0, 0].expand_as(other)]
    assert [(result.device.index, len(result)) for result in results] == [(1, 6)] * 3


def test_mistakes_in_a_backward_pass_raise():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, finish):
            ctx.finish = finish
            ctx.save_for_backward(y := x.exp())
            return y

        @staticmethod
        def backward(ctx, gradient):
            return ctx.finish(gradient * (ctx.saved_tensors[0] + 0)), None

    x = torch.zeros(3, device="npu", requires_grad=True)
    Exp.apply(x, lambda g: g * torch.ones(3, device=g.device)).sum().backward()
    assert x.grad.is_npu and x.grad.tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match=r"npu:0 and cpu(?s:.*)made at .*test_device_mode"):
        Exp.apply(x, lambda g: g * torch.ones(3)).sum().backward()
    with pytest.raises(RuntimeError, match="expected device npu:0 but got cpu"):
        Exp.apply(x, torch.Tensor.cpu).sum().backward()
    x.register_hook(lambda g: g + torch.ones(3))
    with pytest.raises(RuntimeError, match="npu:0 and cpu"):
        x.sin().sum().backward()


def test_autocast_generators_streams_and_files():
    generator, file = torch.Generator("npu").manual_seed(0), io.BytesIO()
    with torch.autocast("npu"), torch.npu.stream(torch.npu.Stream()) as stream:
        x = torch.rand(2, 2, device="npu", generator=generator)
        assert ((x @ x).dtype, (x @ x).sum().dtype) == (torch.float16, torch.float32)
        assert torch.npu.current_stream() == stream
    assert (x @ x).dtype == torch.float32
    torch.save(nn.Parameter(x), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="npu:1")
    assert isinstance(loaded, nn.Parameter) and loaded.remote_device == "npu:1"
    assert loaded.tolist() == x.tolist()

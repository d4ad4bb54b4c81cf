import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remotetensor as rt

from .support import LAYER, WIDTH, allocated, assert_close, offloaded, stack


def test_the_budget_bounds_the_device(route):
    plain, x, device = stack(), torch.randn(2, WIDTH), route["device"]
    before = allocated(device)
    model = rt.accelerate(copy.deepcopy(plain), max_memory=5 * LAYER, **route)
    rt.reset_peak_memory(device)
    for _ in range(3):
        with rt.profile() as profile, torch.no_grad():
            assert_close(model(x.to(model[0].weight.device)), plain(x))
        assert profile.native["linear"] == 20
    assert 4 * LAYER < rt.memory_stats(device).peak - before <= 5 * LAYER + 3 * x.nbytes


def test_what_fits_is_not_offloaded(route):
    model = rt.accelerate(stack(4, bias=False), max_memory=4 * LAYER, **route)
    assert not offloaded(model)
    assert route["offload_dir"] is None or not route["offload_dir"].exists()


def test_a_model_larger_than_the_device_streams_unasked():
    plain, x = stack(), torch.randn(8, WIDTH)
    with rt.npu.configure(memory=rt.memory_stats("npu").reserved + 6 * LAYER, precision="float32"):
        model = rt.accelerate(copy.deepcopy(plain), "npu")
        with torch.no_grad():
            assert_close(model(x), plain(x))


def steady_pass(model, x):
    with torch.no_grad():
        model(x)
        with rt.profile() as profile:
            model(x)
    return profile


@pytest.mark.parametrize("layers_that_fit", [1, 2, 5, 10, 15])
def test_a_pass_moves_little_more_than_what_does_not_fit(layers_that_fit):
    model = rt.accelerate(stack(bias=False), "npu", max_memory=layers_that_fit * LAYER)
    moved = steady_pass(model, rt.ones(1, WIDTH, device="npu")).bytes_to_device
    assert moved == sum(weight.nbytes for weight in offloaded(model))
    assert moved <= 1.25 * (20 - layers_that_fit) * LAYER


def test_from_the_second_pass_transfers_hide_behind_compute():
    model = rt.accelerate(stack(bias=False), "npu", max_memory=4 * LAYER)
    x = rt.ones(256, WIDTH, device="npu")
    with rt.npu.configure({"clock_hz": 1e8}), torch.no_grad():
        with rt.profile() as learning:
            model(x)
        waited = steady_pass(model, x).operations["stream"].simulated_seconds
    assert waited == pytest.approx(learning.operations["stream"].simulated_seconds / 18)


def test_simulated_time_is_in_proportion_to_size():
    def seconds(layers):
        model = rt.accelerate(stack(layers), "npu", max_memory=5 * LAYER)
        return steady_pass(model, torch.ones(1, WIDTH)).simulated_seconds

    assert seconds(50) == pytest.approx(2 * seconds(25), rel=0.03)


def test_the_order_may_change_from_pass_to_pass(route):
    plain, x = stack(), torch.randn(2, WIDTH)
    model = rt.accelerate(copy.deepcopy(plain), max_memory=4 * LAYER, **route)
    for _ in range(4):
        order = torch.randint(20, (30,)).tolist()
        ours, theirs = (nn.Sequential(*(m[i] for i in order)) for m in (model, plain))
        with torch.no_grad():
            assert_close(ours(x.to(model[0].weight.device)), theirs(x))


def test_a_large_weight_stays_so_that_the_window_can_be_small():
    model = nn.Sequential(*stack(bias=False), nn.Linear(WIDTH, 8 * WIDTH, bias=False))
    rt.accelerate(model, "npu", max_memory=12 * LAYER)
    assert not isinstance(model[-1].weight, rt.OffloadedWeight)
    assert len(offloaded(model)) == 18


READS = {
    "transposed": lambda w, x: x @ w.T,
    "sliced": lambda w, x: F.linear(x, w[3:40:2]),
    "by keyword": lambda w, x: F.linear(x, weight=w),
    "on the left": lambda w, x: w @ x.T,
    "twice": lambda w, x: w @ w,
    "elementwise": lambda w, x: (w * 2).sum(0) + x,
    "converted": lambda w, x: w.double(),
    "indexed": lambda w, x: w[torch.tensor([5, 1])],
    "einsum": lambda w, x: torch.einsum("bi,oi->bo", x, w),
    "looked up": lambda w, x: F.embedding(torch.tensor([[63, 0, 63]], device=x.device), w),
    "convolved": lambda w, x: F.conv1d(x[..., None], w[..., None]),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_weight_can_be_read_anywhere(route, weights, name):
    expected = rt.restore(rt.accelerate(stack(6), weights=weights))[-1].weight
    model = rt.accelerate(
        stack(6), weights=weights, max_memory=LAYER * (1 if weights else 2), **route
    )
    weight, x = model[-1].weight, torch.randn(2, WIDTH)
    assert isinstance(weight, rt.OffloadedWeight)
    with torch.inference_mode():
        result = READS[name](weight, x.to(weight.device))
        assert result.remote_device == weight.remote_device
        torch.testing.assert_close(result.cpu(), READS[name](expected, x), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_look_up_moves_only_its_rows_and_checks_them():
    model = nn.ModuleList([nn.Embedding(1000, WIDTH), nn.Embedding(1000, WIDTH)])
    rt.accelerate(model, "npu", max_memory=1000 * WIDTH * 4)
    with rt.profile() as profile:
        model[1](torch.tensor([7, 8, 9]))
    assert profile.bytes_to_device == 3 * WIDTH * 4
    for index in (-1, 1000):
        with pytest.raises(IndexError):
            model[1](torch.tensor([index]))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (
            lambda: nn.Sequential(*(nn.Conv2d(8, 8, 3) for _ in range(4))).to(
                memory_format=torch.channels_last
            ),
            (1, 8, 12, 12),
        ),
        (lambda: nn.TransformerEncoderLayer(16, 2, 48, 0.0), (3, 2, 16)),
        (lambda: nn.LSTM(16, 16, 3), (3, 2, 16)),
    ],
)
def test_other_layers(build, shape):
    plain, x = build(), torch.randn(shape)
    budget = sum(p.nbytes for p in plain.parameters()) * 0.6
    model = rt.accelerate(copy.deepcopy(plain), "npu", max_memory=int(budget))
    assert offloaded(model)
    with torch.no_grad():
        assert_close(model(x)[0], plain(x)[0])


def test_threads_take_turns_in_the_window(route):
    plain, inputs = stack(), torch.randn(8, 1, WIDTH)
    model = rt.accelerate(copy.deepcopy(plain), max_memory=4 * LAYER, **route).requires_grad_(False)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, inputs.to(model[0].weight.device)))
    assert_close(torch.stack(results), plain(inputs))


def test_gradients_reach_the_inputs_within_the_budget(route):
    plain, device = stack().requires_grad_(False), route["device"]
    for _ in range(2 if device == "cuda" else 1):  # The first pass makes cuBLAS's workspaces.
        model = None
        before = allocated(device)
        model = rt.accelerate(copy.deepcopy(plain), max_memory=4 * LAYER, **route)
        rt.reset_peak_memory(device)
        model(torch.ones(WIDTH, device=model[0].weight.device, requires_grad=True)).sum().backward()
    assert rt.memory_stats(device).peak - before < 5 * LAYER

    def derivatives(network):
        x = torch.linspace(-1, 1, WIDTH, device=network[0].weight.device).requires_grad_()
        (first,) = torch.autograd.grad(network(x).pow(3).sum(), x, create_graph=True)
        return torch.stack([first, *torch.autograd.grad(first.square().sum(), x)])

    torch.testing.assert_close(derivatives(model).cpu(), derivatives(plain), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", rt.graph.compile_graph])
def test_compiling(backend):
    torch.compiler.reset()
    plain, x = stack(4), torch.randn(2, WIDTH)
    model = rt.accelerate(copy.deepcopy(plain), max_memory=2 * LAYER)
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="cannot take offloaded weights"):
            torch.compile(model, backend=backend)(x)
        assert_close(rt.trace(model, x)(x), plain(x))


def test_a_budget_too_small_names_the_tensor_and_the_size(route):
    model = nn.Sequential(*stack(3), nn.Linear(WIDTH, 2 * WIDTH))
    needed = 2 * LAYER + 5 * WIDTH * 4
    with pytest.raises(
        torch.OutOfMemoryError, match=rf"3.weight takes 32.0 KiB .*\({needed} bytes\)"
    ):
        rt.accelerate(model, max_memory=needed - 1, **route)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    rt.accelerate(model, max_memory=needed, **route)
    assert len(offloaded(model)) == 4


@pytest.mark.parametrize("budget", [0, -5, "much", 1.5])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises((TypeError, ValueError), match="max_memory must be"):
        rt.accelerate(stack(1), max_memory=budget)


def test_a_view_moves_only_its_own_bytes(route):
    plain = nn.ParameterList(torch.randn(4, WIDTH, WIDTH) for _ in range(4)).requires_grad_(False)
    experts = rt.accelerate(copy.deepcopy(plain), max_memory=4 * LAYER, **route)[-1]
    x = torch.randn(2, WIDTH)
    for part in (lambda w: w[2], lambda w: w[1:3, 5:9].mT, lambda w: w[3].t()):
        for scale in (1, 2):
            experts.mul_(scale), plain[-1].mul_(scale)
            with rt.profile() as profile:
                weight = part(experts)
                result = x.to(weight.device) @ weight
            assert set(profile.fallback) == ({"matmul"} if weight.is_cuda else set())
            assert_close(result, x @ part(plain[-1]))
            assert profile.bytes_to_device < 1.25 * LAYER


def test_an_input_may_be_overwritten_after_a_frozen_layer(route):
    plain, gradients = stack().requires_grad_(False), []
    for model in (plain, rt.accelerate(copy.deepcopy(plain), max_memory=3 * LAYER, **route)):
        x = torch.ones(WIDTH, device=model[0].weight.device, requires_grad=True)
        hidden = model[0](x)
        hidden += model[-1](hidden)
        hidden.square().sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients)


def test_a_weight_may_be_the_term_added_to_a_matmul():
    weight = rt.accelerate(stack().requires_grad_(False), max_memory=3 * LAYER)[-1].weight
    x = torch.ones(WIDTH, WIDTH, requires_grad=True)
    torch.addmm(weight, x, x).sum().backward()
    assert_close(x.grad, torch.full_like(x, 2 * WIDTH))


def test_a_matmul_on_the_host_is_in_the_profile():
    weight = rt.accelerate(stack(), "npu", max_memory=3 * LAYER)[-1].weight
    x = rt.ones(2, WIDTH, device="npu")
    with rt.profile() as profile, torch.no_grad():
        torch.einsum("bi,oi->bo", x, weight)
    assert (profile.host_multiply_adds, profile.bytes_to_host) == (2 * WIDTH * WIDTH, x.nbytes)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_and_tracers_give_torchs_results(route):
    plain = stack(6).requires_grad_(False)
    model = rt.accelerate(copy.deepcopy(plain), max_memory=3 * LAYER, **route)
    x = torch.randn(2, WIDTH, device=model[0].weight.device)
    assert_close(torch.func.vmap(model)(x), plain(x.cpu()))
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(model, x[0], vectorize=True), jacobian(plain, x[0].cpu()))
    assert_close(torch.jit.trace(model, x)(x * 2), plain(x.cpu() * 2))

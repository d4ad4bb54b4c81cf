"""Moving and training a model on a GPU: a simulated one, and a real one where there is one."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad
from torch.optim import optimizer as optimizers
from torch.testing import assert_close

import remotetensor as rt
from remotetensor import backend
from remotetensor.dispatch import routes


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    torch.manual_seed(0)
    with rt.testing.simulate_cuda() if request.param == "simulated" else contextlib.nullcontext():
        yield request.param


def spy(monkeypatch, name):
    calls, function = [], getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda *a, **k: (calls.append(name), function(*a, **k))[1])
    return calls


def test_a_model_that_is_there_keeps_its_memory(gpu):
    model = nn.Sequential(nn.Linear(256, 256), nn.LSTM(4, 4)).cuda()
    addresses = [x.data_ptr() for x in model.parameters()]
    rt.reset_peak_memory("cuda")
    before = rt.memory_stats("cuda")
    for change, kind in ((rt.accelerate, rt.RemoteTensor), (rt.restore, nn.Parameter)):
        change(model)
        assert [(type(x), x.data_ptr()) for x in model.parameters()] == [
            (kind, address) for address in addresses
        ]
    assert rt.memory_stats("cuda").peak == before.allocated


def test_memory_is_counted_to_the_byte_whoever_asked_for_it(gpu):
    before = rt.memory_stats("cuda").allocated
    held = rt.ones(3, device="cuda"), torch.ones(5, device="cuda")
    assert rt.memory_stats("cuda").allocated - before == sum(x.nbytes for x in held)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_flattened_once_it_has_arrived(gpu, kind, monkeypatch):
    layer, x = kind(8, 16, num_layers=2), torch.randn(5, 3, 8)
    expected, flatten, seen = layer(x)[0], kind.flatten_parameters, []
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(
        kind, "flatten_parameters", lambda self: (seen.append(self), flatten(self))[1]
    )
    rt.accelerate(layer)
    assert not seen
    for change in (lambda model: rt.accelerate(model, "cuda"), rt.restore):
        change(layer)
        assert seen
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "RNN module weights")
            assert_close(layer(x.cuda())[0].cpu(), expected, atol=1e-4, rtol=1e-4)
        if gpu == "real":
            assert len({weight.untyped_storage() for weight in layer.parameters()}) == 1
        else:  # It has no cuDNN, so `restore` finds them apart again.
            seen.clear()


@contextlib.contextmanager
def as_after_a_call_on_a_gpu():
    types, supports = optimizers._foreach_supported_types[:], clip_grad._has_foreach_support
    routes._on_new_stream("cpu")
    try:
        yield
    finally:
        optimizers._foreach_supported_types[:], clip_grad._has_foreach_support = types, supports


def train(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(9, 8, device=model[0].bias.device)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
    return [x.detach().cpu() for x in model.parameters()]


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_gradients_are_clipped_and_applied_together(gpu, options, monkeypatch):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    expected = train(copy.deepcopy(model).cuda(), **options)
    step = "_fused_adamw_" if options else "_foreach_addcdiv_"
    calls = [spy(monkeypatch, name) for name in (step, "_foreach_norm", "_foreach_clamp_min_")]
    with as_after_a_call_on_a_gpu() if gpu == "simulated" else contextlib.nullcontext():
        assert_close(train(rt.accelerate(model, "cuda"), **options), expected)
    assert list(map(len, calls)) == [2, 2, 2]


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_elsewhere_they_still_reach_our_kernels_one_by_one(device):
    model = rt.accelerate(nn.Sequential(nn.Linear(8, 8)), device)
    with as_after_a_call_on_a_gpu(), rt.profile() as profile:
        train(model)
    assert profile.native["norm"] and not any("foreach" in name for name in profile.fallback)


def test_without_a_gpu_torch_keeps_its_own_choice_of_foreach():
    if backend.native.discrete_devices():
        pytest.skip("a GPU has been used")
    train(rt.accelerate(nn.Sequential(nn.Linear(8, 8))))
    assert rt.RemoteTensor not in optimizers._foreach_supported_types
    assert clip_grad._has_foreach_support is torch.utils._foreach_utils._has_foreach_support

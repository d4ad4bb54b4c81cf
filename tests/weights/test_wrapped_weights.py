"""What quantized and offloaded weights have in common."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, randn, relative_error
from torch import nn

import remotetensor as rt
from weights.quantized.support import TOKENS, network

FIXTURES = Path(__file__).parents[1] / "fixtures"
KINDS = {
    "quantized": {"weights": "int8"},
    "offloaded": {"max_memory": 32 * 32 * 4},
    "both": {"weights": "int8", "max_memory": 1100},
}


@pytest.fixture(params=KINDS)
def wrap(request):
    """Gives a layer whose weight is of that kind, and has an attribute."""

    def wrap(device="cpu", trainable=True):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3)))
        model[2].weight.note = "kept"
        layer = rt.accelerate(model.requires_grad_(trainable), device, **KINDS[request.param])[2]
        kind = rt.QuantizedWeight if request.param == "quantized" else rt.OffloadedWeight
        assert type(layer.weight) is kind
        return layer

    with torch.no_grad():
        yield wrap


def with_data(layer, data):
    layer.weight.data = data
    return layer


def moved_as_a_device(layer):
    with rt.npu.device_mode():
        return layer.to("npu:1")


CONVERSIONS = {
    "half": nn.Module.half,
    "double": nn.Module.double,
    "float": nn.Module.float,
    "cpu": nn.Module.cpu,
    "there and back": lambda layer: layer.bfloat16().double().float(),
    "share_memory": nn.Module.share_memory,
    "device_mode": moved_as_a_device,
    "accelerate": lambda layer: rt.accelerate(layer, "npu:1"),
    "larger data": lambda layer: with_data(layer, torch.ones(40, 32)),
    "a vector as data": lambda layer: with_data(layer, torch.ones(32)),
    "quantized data": lambda layer: with_data(layer, rt.quantize(torch.ones(8, 32), "int4")),
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
}


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_converted_weight_keeps_its_attributes_and_its_history(wrap, name, device, trainable):
    weight = rt.restore(CONVERSIONS[name](wrap(device, trainable))).weight
    assert type(weight) is nn.Parameter
    assert (vars(weight), weight.requires_grad) == ({"note": "kept"}, trainable)


@pytest.mark.parametrize("trainable", [True, False])
def test_an_assigned_weight_is_as_trainable_as_the_original(wrap, trainable):
    layer, values = copy.deepcopy(wrap(trainable=trainable)), torch.ones(32, 32)
    layer.load_state_dict({"weight": values}, assign=True)
    assert (layer.weight.data_ptr(), layer.weight.requires_grad) == (values.data_ptr(), trainable)


def assert_is_whole(model, state):
    """It is a plain model, whose hooks let it give and take a state_dict, and be pickled again."""
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    assert_equal(model.state_dict(), state)
    model.load_state_dict(doubled := {name: 2 * x for name, x in state.items()}, assign=True)
    assert_equal(model.state_dict(), doubled)
    assert b"remotetensor" not in pickle.dumps(model)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_whole_model_pickles_as_a_plain_one(wrap, protocol):
    layer = wrap()
    pickled = pickle.dumps(layer, protocol)
    assert b"remotetensor" not in pickled
    assert_is_whole(pickle.loads(pickled), {"weight": layer.weight.to_torch()})


def test_a_deep_copy_keeps_the_hooks_and_restore_removes_them(wrap):
    layer = copy.deepcopy(wrap())
    assert not isinstance(layer.state_dict()["weight"], rt.RemoteTensor)
    rt.restore(layer)
    assert not (layer._state_dict_hooks or layer._load_state_dict_pre_hooks)


def test_whole_models_that_version_0_1_0_pickled_open():
    """Never write this file again."""
    path = FIXTURES / "models-0.1.0.pt"
    assert b"remotetensor.wrapped.models" in path.read_bytes()
    saved = torch.load(path, weights_only=False)
    assert saved.keys() == {"accelerated", *KINDS}
    for model, state in saved.values():
        assert_is_whole(model, state)


def test_a_weight_frozen_since_stays_frozen_as_floats(wrap):
    assert not rt.restore(wrap().requires_grad_(False).double()).weight.requires_grad


USES = {
    "linear": lambda w, x: F.linear(x, w),
    "transposed": lambda w, x: x @ w.T,
    "add": lambda w, x: w + x,
    "reflected": lambda w, x: x * w[:3].sum(0),
    "cat": lambda w, x: torch.cat([w, x]),
    "einsum": lambda w, x: torch.einsum("bi,oi->bo", x, w),
    "look-up": lambda w, x: F.embedding(x.long(), w),
    "index": lambda w, x: w[x.long()],
}


@pytest.mark.parametrize("use", [*USES.values(), torch.Tensor.add_], ids=[*USES, "write"])
def test_an_operand_on_the_other_npu_is_refused(wrap, use):
    with pytest.raises(RuntimeError, match="two devices, npu:0 and npu:1"):
        use(wrap("npu:0").weight, rt.ones(32, 32, device="npu:1"))


@pytest.mark.parametrize("name", USES)
def test_beside_an_npus_tensor_a_host_weight_gives_results_there(wrap, name):
    weight, x = wrap().weight, torch.ones(32, 32)
    result = USES[name](weight, rt.RemoteTensor.from_torch(x, "npu:1"))
    assert result.remote_device == "npu:1"
    torch.testing.assert_close(result.cpu(), USES[name](weight.to_torch(), x), rtol=0, atol=1e-2)


def test_a_copy_may_cross_between_npus(wrap):
    weight, x = wrap("npu:0").weight, rt.ones(32, 32, device="npu:1")
    assert torch.equal(x.copy_(weight).cpu(), weight.to_torch())
    assert not weight.copy_(x.zero_()).to_torch().any()


def test_a_lazy_conjugate_of_an_offloaded_weight():
    plain = nn.ParameterList(randn(32, 32, seed=i, dtype=torch.complex64) for i in range(4))
    weight = rt.accelerate(copy.deepcopy(plain), max_memory=10_000)[-1]
    assert type(weight) is rt.OffloadedWeight
    for tensor in (weight, plain[-1]):
        (tensor.conj() * 1j + tensor.mH.imag[3]).real.sum().backward()
        tensor.data.conj().add_(1j)
    assert_equal([weight.grad, weight.conj() + 0], [plain[-1].grad, plain[-1].conj() + 0])


def test_cpu_brings_streamed_weights_along_with_the_others():
    model = rt.accelerate(network(), "npu", max_memory=16_000).cpu()
    assert {parameter.remote_device for parameter in model.parameters()} == {"cpu"}
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert relative_error(model(TOKENS), network()(TOKENS)) < 1e-6


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"max_memory": 16_000}], ids=str)
@pytest.mark.slow
def test_a_model_can_be_sent_to_a_spawned_process(options):
    layers = rt.accelerate(nn.Sequential(*(nn.Linear(48, 48) for _ in range(4))), **options)
    child = torch.multiprocessing.get_context("spawn").Process(target=layers, args=(randn(48),))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_traces_that_version_0_1_0_pickled_open():
    """Never write this file again."""
    traces, x, expected = torch.load(FIXTURES / "traces-0.1.0.pt", weights_only=False)
    for traced, device in zip(traces, ["cpu", "npu:0"], strict=True):
        with torch.no_grad():
            results = traced(x), pickle.loads(pickle.dumps(traced))(x)
        assert all(
            y.remote_device == device and relative_error(y, expected) < 1e-2 for y in results
        )

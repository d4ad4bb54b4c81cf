"""Whatever shared a tensor's memory before it moved still does afterwards."""

import gc

import numpy as np
import pytest
import torch
from common import assert_close, assert_equal, mlp, randn
from torch import nn

import remotetensor as rt

each_device = pytest.mark.parametrize("device", ["cpu", "npu"])

VIEWS = {
    "data": lambda w: w.data,
    "detach": lambda w: w.detach(),
    "transpose": lambda w: w.t(),
    "slice": lambda w: w.data[3:, 1::2],
    "bits": lambda w: w.data.view(torch.int32),
}


def assert_follows(view, take, weight):
    with torch.no_grad():
        weight.add_(1)
        assert_equal(view.detach().clone(), take(weight.detach().cpu().clone()))
        view.zero_()
        assert not take(weight.detach().cpu().clone()).any()


@each_device
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_follows_through_accelerate_and_restore(device, name):
    model = mlp()
    view = VIEWS[name](model[0].weight)
    rt.accelerate(model, device)
    assert model[0].weight.remote_device.startswith(device)
    assert_follows(view, VIEWS[name], model[0].weight)
    later = VIEWS[name](model[3].weight)
    rt.restore(model)
    assert_follows(view, VIEWS[name], model[0].weight)
    assert_follows(later, VIEWS[name], model[3].weight)


@pytest.mark.parametrize("options", [{"device": "npu"}, {"max_memory": 40_000}], ids=str)
def test_a_view_follows_in_a_process_that_has_frozen_its_objects(options):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    view = model[-1].weight.detach()
    gc.freeze()  # As a server does before it forks.
    rt.accelerate(model, **options)
    assert_follows(view, torch.detach, model[-1].weight)


@each_device
def test_parameters_stay_parts_of_the_flat_tensor_that_they_were_cut_from(device):
    model = mlp()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    rt.accelerate(model, device)
    flat.fill_(2)
    assert all(bool((parameter == 2).all()) for parameter in model.parameters())


@each_device
def test_a_view_of_a_mapped_checkpoint_follows_and_the_file_is_let_go(device, tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "model")
    model = mlp(1)
    model.load_state_dict(torch.load(tmp_path / "model", mmap=True), assign=True)
    view = model[0].weight.data.t()
    rt.accelerate(model, device)
    (tmp_path / "model").write_bytes(b"")
    assert_close(model(randn(2, 8)), mlp()(randn(2, 8)), atol=2e-3, rtol=0)
    assert_follows(view, torch.t, model[0].weight)


def test_arrays_stay_aliases_on_the_host():
    model, source = mlp().requires_grad_(False), np.zeros(16, np.float32)
    model[0].bias.data = torch.from_numpy(source)
    arrays = [source, model[0].weight.numpy(), np.from_dlpack(model[3].weight)]
    for value, change in enumerate((rt.accelerate, rt.restore), 1):
        for parameter in change(model).parameters():
            parameter.fill_(value)
        assert all((array == value).all() for array in arrays)


def test_an_array_that_cannot_follow_to_another_device_keeps_its_values():
    model = nn.Linear(512, 512)
    array, expected = model.weight.detach().numpy(), model.weight.detach().clone()
    rt.accelerate(model, "npu")
    gc.collect()
    litter = [torch.full((512, 512), 7.0) for _ in range(4)]
    assert litter and (array == expected.numpy()).all()


class Transposing(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
        self.kept = {"transposes": [self.layers[5].weight.data.t()]}

    def forward(self, x):
        return x @ self.kept["transposes"][0]


@pytest.mark.filterwarnings("ignore:layers.5.weight. not quantized")
@each_device
@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"max_memory": 60_000}], ids=str)
def test_a_view_that_a_module_holds_sees_weights_that_are_loaded_later(device, options):
    model, trained = rt.accelerate(Transposing(0), device, **options), Transposing(1)
    assert (type(model.layers[4].weight) is rt.RemoteTensor) == (not options)
    model.load_state_dict(trained.state_dict())
    assert_close(model(randn(2, 64)), trained(randn(2, 64)), atol=2e-3, rtol=0)


@each_device
@pytest.mark.parametrize("how", ["resize_", "out="])
def test_a_view_follows_a_tensor_that_grows(device, how):
    tensor = rt.zeros(4, device=device)
    view = tensor[1:3]
    if how == "resize_":
        tensor.resize_(1000).fill_(1)
    else:
        with pytest.warns(UserWarning, match="resized"):
            torch.add(rt.zeros(1000, device=device), 1, out=tensor)
    assert view.tolist() == [1, 1]


@each_device
@pytest.mark.parametrize("name", VIEWS)
def test_views_and_entries_follow_a_weight_that_is_offloaded_and_comes_back(device, name):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    weight = model[-1].weight
    view = VIEWS[name](weight.detach())
    rt.accelerate(model, device, max_memory=40_000)
    assert type(weight) is rt.OffloadedWeight
    entry = model.state_dict()["5.weight"]
    for change in (
        lambda _: None,
        lambda m: rt.accelerate(m, "cpu", max_memory=20_000),
        rt.restore,
    ):
        change(model)
        assert_follows(view, VIEWS[name], weight)
        assert_follows(entry, torch.detach, weight)


def test_a_row_of_a_parameter_can_be_updated_on_the_npu():
    weight = rt.accelerate(mlp(), "npu")[0].weight
    with torch.no_grad():
        weight[5] += 1
    assert_close(weight[5], mlp()[0].weight[5] + 1)

"""accelerate and restore."""

import weakref

import pytest
import torch
from common import (
    assert_close,
    assert_equal,
    convnet,
    mlp,
    randn,
    small_transformer,
    tied,
    with_reference,
)
from torch import nn

import remotetensor as rt
from remotetensor import backend
from remotetensor.core import storage


def tensors(model):
    return [*model.parameters(), *model.buffers()]


def test_the_model_and_its_tensors_are_changed_in_place():
    model = convnet()
    model[0].bias.requires_grad_(False)
    model[0].weight.note = "kept"
    before = tensors(model)
    assert rt.accelerate(model) is model
    assert all(a is b for a, b in zip(tensors(model), before, strict=True))
    assert {type(tensor) for tensor in before} == {rt.RemoteTensor}
    assert (model[0].weight.requires_grad, model[0].bias.requires_grad) == (True, False)
    assert model[0].weight.note == "kept"
    assert_equal(model.state_dict(), convnet().state_dict())


@pytest.mark.parametrize("name", ["bert", "llama", "vit", "resnet"])
def test_plain_inputs_give_torchs_results_from_our_kernels(name):
    reference, inputs = small_transformer(name)
    model, _ = with_reference(reference)
    with torch.no_grad(), rt.profile() as profile:
        result = model(**inputs)[0]
    assert type(result) is rt.RemoteTensor
    assert_close(result, reference(**inputs)[0])
    assert {"linear", "conv2d"} & set(profile.native)
    assert not {"linear", "conv2d", "scaled_dot_product_attention"} & set(profile.fallback)


def test_restore_gives_back_a_plain_model():
    model, x = rt.accelerate(convnet().eval()), randn(2, 3, 8, 8)
    model(x).sum().backward()
    assert rt.restore(model) is model
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert {type(p.grad) for p in model.parameters()} == {torch.Tensor}
    assert {type(b) for b in model.buffers()} == {torch.Tensor}
    assert not any(vars(tensor) for tensor in tensors(model))
    assert_equal(model(x), convnet().eval()(x))


def test_restore_reaches_tensors_that_a_module_kept_from_a_call():
    model = rt.accelerate(nn.utils.spectral_norm(nn.Linear(8, 4)))
    model.table = torch.ones(4) * model.bias.detach()
    model(randn(1, 8))
    rt.restore(model)
    assert type(model.table) is type(model.weight) is torch.Tensor


def test_calling_again_picks_up_only_new_parameters():
    model = rt.accelerate(mlp())
    address = model[0].weight.data_ptr()
    rt.accelerate(model.append(nn.Linear(4, 2)))
    assert type(model[-1].weight) is rt.RemoteTensor
    assert model[0].weight.data_ptr() == address


def test_ties_and_overlaps_survive_both_ways():
    model = tied()
    model.register_buffer("row", model[0].weight.detach()[3])
    model.register_buffer("bits", model[0].weight.detach().view(torch.uint8)[0, 1:])
    for convert in (rt.accelerate, rt.restore):
        convert(model)
        assert model[0].weight is model[1].weight
        assert model.row.data_ptr() == model[0].weight.data_ptr() + 3 * 8 * 4
        assert model.bits.data_ptr() == model[0].weight.data_ptr() + 1
        assert_equal(model.row, tied()[0].weight[3])


def test_unusual_tensors_keep_their_layout_and_values():
    model = nn.Module()
    originals = {
        "scalar": torch.tensor(2),
        "nothing": torch.empty(0, 3),
        "transposed": randn(3, 4).T,
        "expanded": randn(3).expand(2, 3),
        "offset": randn(9)[2::3],
        "sparse": torch.eye(2).to_sparse(),
    }
    for name, tensor in originals.items():
        model.register_buffer(name, tensor.detach())
    assert_close(rt.accelerate(model).state_dict(), originals, check_stride=True)
    assert_close(rt.restore(model).state_dict(), originals, check_stride=True)


def test_a_lazy_module_is_picked_up_once_it_has_run():
    model = rt.accelerate(nn.LazyLinear(3))
    model(randn(2, 5))
    assert type(rt.accelerate(model).weight) is rt.RemoteTensor


@pytest.mark.parametrize("built_inside", [False, True])
def test_inference_mode_does_not_leak_into_the_weights(built_inside):
    with torch.inference_mode(built_inside):
        model = mlp()
    with torch.inference_mode(not built_inside):
        rt.accelerate(model)
    assert model[0].weight.is_inference() == built_inside
    with torch.no_grad():
        assert_close(model(randn(2, 8)), mlp()(randn(2, 8)))


def test_weights_mapped_from_a_file_move_to_our_buffers(tmp_path):
    torch.save(mlp(seed=1).state_dict(), tmp_path / "state.pt")
    model = mlp()
    model.load_state_dict(torch.load(tmp_path / "state.pt", mmap=True), assign=True)
    mapped = model[0].weight.data_ptr()
    assert rt.accelerate(model)[0].weight.data_ptr() != mapped


def test_the_old_weights_are_let_go():
    model = mlp()
    old = [weakref.ref(p.untyped_storage()) for p in model.parameters()]
    rt.accelerate(model)
    assert [memory() for memory in old] == [None] * len(old)


@pytest.mark.parametrize("step", ["allocate", "view_of"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("successes", [0, 3, 5])
def test_failing_part_way_leaves_the_model_as_it_was(monkeypatch, step, error, successes):
    owner = backend.Device if step == "allocate" else storage
    real, calls = getattr(owner, step), iter(range(1000))

    def failing(*args):
        if next(calls) == successes:
            raise error
        return real(*args)

    monkeypatch.setattr(owner, step, failing)
    model = mlp()
    with pytest.raises(error):
        rt.accelerate(model)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert all(p.untyped_storage().resizable() for p in model.parameters())
    assert_equal(model.state_dict(), mlp().state_dict())


def test_a_weight_without_data_is_named():
    model = mlp().append(nn.Linear(4, 4, device="meta"))
    with pytest.raises(ValueError, match=r"4\.weight is on the meta device"):
        rt.accelerate(model)
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize("convert", [rt.accelerate, rt.restore])
def test_only_modules_are_taken(convert):
    with pytest.raises(TypeError, match="Module, not function"):
        convert(mlp)

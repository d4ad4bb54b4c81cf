"""nn.Parameter, and the parts of torch.nn that replace or convert parameters."""

import pytest
import torch
from common import assert_close, convnet, gradients, mlp, randn, tied, with_reference
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import remotetensor as rt


def test_a_parameter_is_both_types_and_its_results_are_not_parameters():
    module = nn.Module()
    module.weight = nn.Parameter(rt.ones(2))
    assert isinstance(module.weight, nn.Parameter)
    assert isinstance(module.weight, rt.RemoteTensor)
    assert [name for name, _ in module.named_parameters()] == ["weight"]
    for result in (module.weight * 2, module.weight.data, module.weight.detach(), module.weight[0]):
        assert not isinstance(result, nn.Parameter)


def test_a_parameter_can_be_wrapped_again():
    weight = rt.accelerate(mlp())[0].weight
    frozen = nn.Parameter(weight, requires_grad=False)
    assert (frozen.requires_grad, weight.requires_grad) == (False, True)
    assert frozen.data_ptr() == weight.data_ptr()


def test_a_tied_weight_gets_both_gradients():
    models = with_reference(tied())
    for model in models:
        model(torch.arange(4)).sum().backward()
    assert_close(*map(gradients, models))


def test_an_optimizer_made_and_used_before_accelerate_still_trains():
    models = mlp(), mlp()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.9) for m in models]
    for _ in range(3):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(randn(3, 8)).square().sum().backward()
            optimizer.step()
        rt.accelerate(models[0])
    assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_converting_a_module_keeps_it_accelerated_and_tied(dtype):
    model, x = rt.accelerate(tied()), torch.arange(4)
    weight = model[0].weight
    model(x).sum().backward()
    model.to(dtype)
    assert model[0].weight is model[1].weight is weight
    assert weight.dtype == weight.grad.dtype == dtype
    with torch.no_grad(), rt.strict():
        result = model(x)
    assert_close(result, tied().to(dtype)(x))


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model.cpu(),
        lambda model: model.to("cpu"),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.type(torch.FloatTensor),
        lambda model: model.requires_grad_(False),
    ],
)
def test_other_conversions_keep_the_results(convert):
    model, reference = map(convert, with_reference(convnet().eval()))
    assert type(model[0].weight) is rt.RemoteTensor
    assert_close(model(randn(2, 3, 8, 8)), reference(randn(2, 3, 8, 8)))


def test_a_module_moves_to_the_meta_device():
    model = rt.accelerate(mlp()).to("meta")
    assert model(torch.empty(2, 8, device="meta")).shape == (2, 4)
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize(
    "reparametrize",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda m: parametrize.remove_parametrizations(parametrizations.weight_norm(m), "weight"),
        lambda m: prune.l1_unstructured(m, "weight", 0.5),
        lambda m: prune.remove(prune.l1_unstructured(m, "weight", 0.5), "weight"),
    ],
)
def test_reparametrized_layers(reparametrize):
    outcomes = []
    for model in with_reference(mlp()):
        torch.manual_seed(0)
        reparametrize(model[0])
        result = model(randn(3, 8))
        result.sum().backward()
        outcomes.append((result, gradients(model)))
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fill", [nn.init.xavier_normal_, nn.init.trunc_normal_, nn.init.eye_])
def test_initializers_give_torchs_numbers(fill):
    weights = [model[0].weight for model in with_reference(mlp())]
    for weight in weights:
        torch.manual_seed(1)
        assert fill(weight) is weight
    assert_close(*weights)

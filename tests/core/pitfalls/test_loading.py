"""load_state_dict."""

import pytest
import torch
from common import assert_close, convnet, mlp, randn
from torch import nn

import remotetensor as rt


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("accelerated", ["source", "target", "source target"])
def test_loading_takes_effect(strict, assign, accelerated):
    models = {"source": convnet(seed=1).eval(), "target": convnet().eval()}
    for name in accelerated.split():
        rt.accelerate(models[name])
    model, x = models["target"], randn(2, 3, 8, 8)
    model(x)
    model.load_state_dict(models["source"].state_dict(), strict=strict, assign=assign)
    assert_close(model(x), convnet(seed=1).eval()(x))
    assert all(isinstance(p, nn.Parameter) and p.requires_grad for p in model.parameters())


def test_a_partial_state_of_another_dtype_is_converted():
    model = rt.accelerate(mlp())
    outcome = model.load_state_dict({"0.bias": torch.ones(16).half()}, strict=False)
    assert len(outcome.missing_keys) == 5
    assert type(model[0].bias) is rt.RemoteTensor
    assert_close(model[0].bias, torch.ones(16))


def test_assigned_weights_are_plain_until_the_next_accelerate():
    model = rt.accelerate(mlp())
    model.load_state_dict(mlp(seed=1).state_dict(), assign=True)
    assert type(model[0].weight) is nn.Parameter
    assert type(rt.accelerate(model)[0].weight) is rt.RemoteTensor


def test_a_wrong_shape_gets_torchs_message():
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.bias"):
        rt.accelerate(mlp()).load_state_dict({"0.bias": torch.ones(3)}, strict=False)


def test_loading_and_converting_by_swapping_tensors():
    model = rt.accelerate(mlp())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(mlp(seed=1).state_dict())
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert type(model[0].weight) is rt.RemoteTensor
    assert isinstance(model[0].weight, nn.Parameter)
    assert_close(model.state_dict(), mlp(seed=1).double().state_dict())

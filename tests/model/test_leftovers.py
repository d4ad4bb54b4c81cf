"""`accelerate` says which weights it leaves to torch, and why."""

import warnings

import pytest
import torch
from common import assert_close, convnet, mlp, randn, tied
from torch import nn

import remotetensor as rt


class Foreign(torch.Tensor):
    pass


def holding(tensor):
    model = mlp()
    model[0].extra = nn.Parameter(tensor, requires_grad=False)
    return model


def quantized_by_torch():
    return torch.ao.quantization.quantize_dynamic(mlp(), {"0"})


LEFT = {
    "subclass": (lambda: holding(randn(2).as_subclass(Foreign)), r"0\.extra \(.*subclass Foreign"),
    "sparse": (lambda: holding(torch.eye(2).to_sparse()), r"0\.extra \(.*sparse_coo"),
    "nested": (lambda: holding(torch.nested.nested_tensor([randn(2)])), r"0\.extra \(nested"),
    "complex": (lambda: holding(randn(2, dtype=torch.cfloat)), r"0\.extra \(.*complex64"),
    "float8": (lambda: holding(randn(2).to(torch.float8_e5m2)), r"0\.extra \(.*float8_e5m2"),
    "conjugate": (lambda: holding(randn(2, dtype=torch.cfloat).conj()), r"0\.extra \(.*conjugated"),
    "lazy": (lambda: nn.LazyLinear(3), r"weight, bias \(lazy: call `accelerate` again"),
    "packed": (quantized_by_torch, r"0\._packed_params \(packed by torch's quantization"),
    "script": (lambda: nn.Sequential(torch.jit.script(mlp())), r"torch: 0 \(TorchScript[^;]*$"),
    "nothing": (nn.GELU, "GELU has no parameters or buffers"),
}


@pytest.mark.parametrize("kind", LEFT)
def test_one_warning_at_the_users_line_names_the_weight_and_the_reason(kind):
    build, message = LEFT[kind]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = build()
    with pytest.warns(UserWarning, match=message) as caught:
        rt.accelerate(model)
    assert [warning.filename for warning in caught] == [__file__]


def test_many_weights_and_reasons_make_one_short_warning_and_the_rest_is_native():
    model = holding(torch.eye(2).to_sparse())
    model[0].unused = nn.ModuleList(nn.LazyLinear(2) for _ in range(50))
    with pytest.warns(UserWarning, match=r"sparse_coo\); 0.unused.0.weight, .* 96 more") as caught:
        rt.accelerate(model)
    assert len(caught) == 1
    with torch.no_grad(), rt.strict():
        assert_close(model(randn(2, 8)), mlp()(randn(2, 8)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("build", [mlp, convnet, tied, lambda: mlp().double()])
def test_a_model_that_is_taken_whole_has_no_warning(build):
    rt.restore(rt.accelerate(rt.accelerate(build()), compile=True))


@pytest.mark.filterwarnings("error")
def test_as_an_error_the_warning_leaves_the_model_as_it_was():
    model = holding(torch.eye(2).to_sparse())
    with pytest.raises(UserWarning):
        rt.accelerate(model)
    assert {type(x) for x in model.parameters()} == {nn.Parameter}


def test_a_frozen_parameter_that_keeps_the_weights_float_is_named():
    model = holding(torch.ones(1))
    message = r"no weight was quantized: 0\.weight, .* partly frozen \(0\.extra\)"
    with pytest.warns(UserWarning, match=message) as caught:
        rt.accelerate(model, weights="int8")
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_weights_in_training_are_reported_unless_they_are_the_smaller_part():
    def build(frozen):
        model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 64))
        model[frozen].requires_grad_(False)
        return model

    rt.accelerate(rt.accelerate(build(1), weights="int8"), weights="int8")
    rt.accelerate(build(0), weights={"*": "int8", "1": None})
    with pytest.warns(UserWarning, match=r"most weights stay float: 1\.weight "):
        rt.accelerate(build(0), weights="int8")

"""deepcopy, copy and pickle."""

import copy
import io
import pickle

import pytest
import torch
from common import assert_close, assert_equal, mlp, randn, remote, tied, with_reference
from torch import nn

import remotetensor as rt

TENSORS = [torch.tensor(2), torch.empty(0, 3), randn(3, 4).T, randn(5).bfloat16(), randn(2) > 0]


@pytest.mark.parametrize("x", TENSORS)
def test_deepcopy_keeps_type_device_dtype_and_values(x):
    original = remote(x)
    copied = copy.deepcopy(original)
    original.zero_()
    assert (type(copied), copied.remote_device) == (rt.RemoteTensor, "cpu")
    assert_close(copied, x, check_stride=True)


def test_deepcopy_keeps_aliases_gradients_and_attributes():
    x = rt.zeros(4, requires_grad=True)
    x.grad, x.notes = torch.ones(4), [1]
    copied, tail = copy.deepcopy([x, x.detach()[2:]])
    tail += 1
    assert (copied.tolist(), x.tolist()) == ([0, 0, 1, 1], [0] * 4)
    assert (copied.requires_grad, copied.grad.tolist(), copied.notes) == (True, [1] * 4, [1])
    assert copied.notes is not x.notes


def test_deepcopy_refuses_what_torch_refuses():
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(rt.ones(1, requires_grad=True) * 2)


def test_a_model_that_has_run_is_copied_with_its_ties():
    model, x = rt.accelerate(tied()), torch.arange(4)
    model(x).sum().backward()
    copied = copy.deepcopy(model)
    model[0].weight.data.zero_()
    assert copied[0].weight is copied[1].weight
    assert isinstance(copied[0].weight, nn.Parameter)
    with rt.profile() as profile:
        assert_close(copied(x), tied()(x))
    assert profile.native["linear"] == 1


def test_a_shallow_copy_shares_memory():
    x = rt.ones(2)
    copied = copy.copy(x)
    assert copied is not x
    assert (type(copied), copied.data_ptr()) == (rt.RemoteTensor, x.data_ptr())


@pytest.mark.parametrize("x", TENSORS)
def test_a_tensor_pickles_as_a_plain_one(x):
    data = pickle.dumps(remote(x))
    assert b"remotetensor" not in data
    assert_equal(pickle.loads(data), x)


def test_a_model_pickles_as_a_plain_one():
    model = pickle.loads(pickle.dumps(rt.accelerate(tied())))
    assert type(model[0].weight) is nn.Parameter
    assert model[0].weight is model[1].weight
    assert model[0].weight.requires_grad


def test_an_optimizers_state_resumes_with_weights_only():
    def step(model, optimizer):
        optimizer.zero_grad()
        model(randn(3, 8)).square().sum().backward()
        optimizer.step()

    models = with_reference(mlp())
    for model in models:
        step(model, first := torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
        torch.save(first.state_dict(), file := io.BytesIO())
        second = torch.optim.SGD(model.parameters())
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        step(model, second)
    assert_close(models[0].state_dict(), models[1].state_dict())

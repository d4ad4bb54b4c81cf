"""Arguments and results that the native dispatch must search without overflowing its stack."""

import functools

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt


def containing_itself():
    items = []
    items += [items] * 100
    return items


def dict_containing_itself():
    items = {}
    items["again"] = items
    return items


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 1.0)


@pytest.mark.parametrize("make", [containing_itself, dict_containing_itself, lambda: nested(10**5)])
def test_an_endless_container_is_an_error(make):
    x = rt.ones(3)

    def giving_it(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(giving_it, (x,), x)
        return containing_itself()

    for call in (lambda: F.pad(x, make()), lambda: x.new_tensor(make()), lambda: giving_it(x)):
        with pytest.raises(ValueError, match="holds itself, or is nested"):
            call()


def test_nesting_that_torch_takes_is_allowed():
    assert rt.ones(3).new_tensor(nested(60)).ndim == 60

"""Random histories of writes and moves, beside a float model that goes through the same."""

import copy
import random

import pytest
import torch
from common import assert_equal, relative_error
from torch import nn

import remotetensor as rt

pytestmark = pytest.mark.filterwarnings("ignore:a quantized weight was given an update")

PLACES = [
    {"device": device, "max_memory": budget}
    for device in ("cpu", "npu")
    for budget in (10_000, "1GiB")
]
ALIASES = [
    lambda layer: layer.weight,
    lambda layer: layer.weight.data,
    lambda layer: layer.weight.data.t(),
    lambda layer: layer.weight.data[16:32],
    lambda layer: layer.weight.data.view(-1)[5::7],
    lambda layer: layer.state_dict()["weight"],
    lambda layer: layer.state_dict()["weight"][3],
]


@pytest.mark.parametrize("seed", range(40))
@torch.no_grad()
def test_no_write_is_lost(seed):
    chance, _ = random.Random(seed), torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(40, 48, bias=False) for _ in range(6)))
    model[1].weight = model[0].weight
    rt.accelerate(model, weights=chance.choice(["int8", "int4"]), **chance.choice(PLACES))
    reference, aliases = rt.restore(copy.deepcopy(model)), []
    for _ in range(25):
        step = chance.random()
        if step < 0.4 or not aliases:
            take, index = chance.choice(ALIASES), chance.randrange(6)
            aliases.append((take(model[index]), take(reference[index])))
        elif step < 0.8:
            ours, theirs = chance.choice(aliases)
            change = 1e-5 * torch.randn(theirs.shape)
            ours.add_(change), theirs.add_(change)
        elif step < 0.95:
            rt.accelerate(model, **chance.choice(PLACES))
        else:
            rt.restore(model)
        assert_equal([x.cpu().clone() for x in model.parameters()], list(reference.parameters()))
    assert model[1].weight is model[0].weight
    assert relative_error(model[5](torch.ones(40)), reference[5](torch.ones(40))) < 2e-3
    assert all(parameter.requires_grad for parameter in rt.restore(model).parameters())

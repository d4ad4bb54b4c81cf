import json

import torch
from common import assert_equal

from model import zoo
from remotetensor.model.parameters import is_trainable, slots

TOKENS = torch.tensor([[5, 9, 20, 7]])


def saved(folder, name="llama", dtype=torch.float32, **changes):
    """Writes a tiny model as transformers does, and gives its class."""
    model = zoo.build(name, changes=changes).to(dtype)
    model.save_pretrained(folder)
    return type(model)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def describe(model):
    first = {}
    return {
        name: (
            (x.dtype, x.shape, getattr(x, "format", None), is_trainable(x)),
            (isinstance(x, torch.nn.Parameter), first.setdefault(id(x), name)),
        )
        for name, _, _, x in slots(model)
    }


def assert_same_model(actual, expected):
    """Bit for bit, with the same formats and ties."""
    assert type(actual) is type(expected)
    assert describe(actual) == describe(expected)
    for ours, theirs in zip(slots(actual), slots(expected), strict=True):
        assert_equal(ours.tensor.detach(), theirs.tensor.detach())

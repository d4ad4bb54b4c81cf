"""After any write to a weight, the next call uses the new values."""

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, convnet, randn, with_reference
from torch import nn

import remotetensor as rt

WRITES = [
    "w.data.copy_(new)",
    "w.data += new",
    "w.data = new",
    "w.copy_(new)",
    "w[0] = 1",
    "w.set_(new)",
    "earlier_view.mul_(2)",
    "array[...] = 0.5",
    "y = torch.empty(0); y.data = w; y.add_(1)",
    "w.untyped_storage().copy_(new.untyped_storage())",
    "torch.from_dlpack(w.detach()).neg_()",
    "torch._foreach_add_([w], [new])",
    "w.grad = new; torch.optim.AdamW([w], lr=0.1, fused=True).step()",
    "w.data += (new.flatten(1)[:, :2] @ new.flatten(1)[:2]).view_as(w)",
    "torch.nn.utils.vector_to_parameters(new.flatten(), [w])",
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["linear", "conv2d"])
@torch.no_grad()
def test_a_write_takes_effect(kind, write):
    torch.manual_seed(0)
    layer = nn.Linear(16, 8) if kind == "linear" else nn.Conv2d(4, 8, 3)
    x = randn(2, 4, 6, 16)
    model, reference = with_reference(layer)
    original = reference(x)
    for each in (model, reference):
        w = each.weight
        names = {"w": w, "earlier_view": w.detach()[1:], "array": w.detach().numpy()}
        each(x)
        exec(write, names | {"torch": torch, "new": randn(*w.shape)})
    with rt.strict():
        result = model(x)
    assert_close(result, reference(x), rtol=1e-5, atol=1e-4)
    assert not torch.allclose(reference(x), original)


@torch.no_grad()
def test_batch_norm_uses_its_latest_statistics():
    models, x = with_reference(convnet()), randn(2, 3, 8, 8)
    for model in models:
        model.eval()(x)
        model.train()(x + 3)
    assert_close(*(model.eval()(x) for model in models))


def test_embedding_renormalizes_its_weight_in_place():
    weights = rt.full((3, 4), 2.0), torch.full((3, 4), 2.0)
    assert_close(*(F.embedding(torch.tensor([1]), w, max_norm=1.0) for w in weights))
    assert_close(*weights)

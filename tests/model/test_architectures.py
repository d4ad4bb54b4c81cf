"""The transformers library's architectures are captured whole, and give torch's results."""

import copy

import pytest
import torch
from common import assert_close

import remotetensor as rt
from model import zoo
from remotetensor._torch.tensors import tree_leaves
from remotetensor.model.capture import captured_forwards

IN_EVERY_RUN = ("bert", "llama", "resnet")
SIZES = ((2, 7), (3, 9), (4, 12))

# Their own Python makes an int of a size, or it grows too complex, so each has its own graph.
GRAPH_FOR_EACH_SIZE = ("llava", "mamba", "swin")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def _cases(names):
    return [pytest.param(x, marks=[] if x in IN_EVERY_RUN else pytest.mark.slow) for x in names]


def _plain_and_captured(name, **options):
    model = zoo.build(name)
    return copy.deepcopy(model), rt.accelerate(model, compile=True, **options)


def _tensors(output):
    layers = getattr(output.get("past_key_values"), "layers", ())
    cached = [(getattr(x, "keys", None), getattr(x, "values", None)) for x in layers]
    return [x for x in tree_leaves((output, cached)) if isinstance(x, torch.Tensor)]


def _compare(plain, captured, inputs):
    assert_close(_tensors(captured(**inputs)), _tensors(plain(**inputs)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", _cases(zoo.ARCHITECTURES))
def test_it_is_captured_whole(name):
    plain, captured = _plain_and_captured(name)
    inputs = zoo.ARCHITECTURES[name].inputs
    is_symbolic = name not in GRAPH_FOR_EACH_SIZE
    has_mask = "attention_mask" in inputs(2, 7, False)
    for padded in (False, True) if has_mask and is_symbolic else (True,):
        for warm_up in SIZES[:2] if is_symbolic else ():
            captured(**inputs(*warm_up, padded))
        for size in SIZES:
            for _ in range(0 if is_symbolic else 2):
                captured(**inputs(*size, padded))
            before = rt.explain(captured)
            _compare(plain, captured, inputs(*size, padded))
            after = rt.explain(captured)
            assert (after.graphs, after.captured) == (before.graphs, {"": before.replays + 1})


@pytest.mark.parametrize("name", _cases(["gpt2", "resnet", "convnext", "t5"]))
def test_it_can_be_frozen(name):
    plain, captured = _plain_and_captured(name, freeze=True)
    for size in (*SIZES, (2, 20)):
        _compare(plain, captured, zoo.ARCHITECTURES[name].inputs(*size, True))
    report = rt.explain(captured)
    assert (report.graphs, report.captured) == (1, {"": 3}), report


@pytest.mark.slow
def test_an_unpadded_decoder_makes_no_mask():
    _, captured = _plain_and_captured("llama")
    for size in SIZES:
        captured(**zoo.text(*size, False))
    nodes = captured_forwards(captured)[""]._cache.runners.latest._executable._dag.nodes
    (attention,) = (x for x in nodes if x.op == "scaled_dot_product_attention")
    assert attention["is_causal"] and attention["attn_mask"] is None

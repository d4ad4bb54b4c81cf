"""Whole models on a device that answers as a GPU does, with the work that each call takes."""

import copy

import pytest
import torch
from common import relative_error

import remotetensor as rt
from graph.discrete import stand_in

transformers = pytest.importorskip("transformers")

LAYERS = 1
SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}


def bert(dtype):
    config = transformers.BertConfig(**SIZES, num_hidden_layers=LAYERS, max_position_embeddings=16)
    return transformers.BertModel(config).eval().to(dtype)


def llama(dtype, weights):
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=LAYERS, num_key_value_heads=2)
    return rt.accelerate(transformers.LlamaForCausalLM(config).eval().to(dtype), weights=weights)


def but_slow(first, *others):
    return [first, *(pytest.param(*x, marks=pytest.mark.slow) for x in others)]


@pytest.mark.parametrize("dtype, padding", but_slow((torch.bfloat16, 0), (torch.float32, 3)))
def test_bert_is_one_launch(dtype, padding):
    reference = bert(dtype)
    model = rt.accelerate(copy.deepcopy(reference), compile=True)
    mask = (torch.arange(12) < 12 - padding).long()[None]
    with stand_in.in_use():
        batches = [(torch.randint(128, (1, 12)), mask) for _ in range(5)]
        results = [model(*batch) for batch in batches]
        for batch, result in zip(batches, results, strict=True):
            for name, expected in reference(*batch).items():
                assert relative_error(result[name], expected) < 0.02
        explanation = rt.explain(model)
        assert (explanation.single_launches, explanation.step_by_step) == ({"": 2}, {})
        assert "single launch 2 times" in str(explanation)
        counts = stand_in.count_steps(model, *batches[0])
    # In a layer: two norms with their residuals and GELU; six matmuls and attention.
    assert counts.ours <= 3 * LAYERS + 3 and counts.torchs <= 7 * LAYERS + 8


def generate(model, ids, cache):
    options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    lengths = {"min_new_tokens": 8, "max_new_tokens": 8}
    return model.generate(ids, cache_implementation=cache, **options, **lengths)


@pytest.mark.parametrize(
    "dtype, weights, cache",
    but_slow(
        (torch.bfloat16, "int4", None),
        (torch.bfloat16, "int4", "static"),
        (torch.bfloat16, None, None),
        (torch.bfloat16, None, "static"),
        (torch.float32, None, None),
        (torch.float32, None, "static"),
    ),
)
def test_llama_generates(dtype, weights, cache):
    reference, ids = llama(dtype, weights), torch.randint(128, (1, 6))
    model = rt.accelerate(copy.deepcopy(reference), compile=True)
    with stand_in.in_use():
        result = generate(model, ids, cache)
        explanation = rt.explain(model)
        listing = str(explanation.latest[""])
    expected = reference(result.sequences[:, :-1]).logits[:, 5:]
    assert relative_error(torch.stack(result.logits, 1), expected) < 0.03
    if cache:
        assert explanation.single_launches[""] >= 3
    else:
        assert explanation.step_by_step == {"": "its cache grows in each call"}
    if weights and not cache:
        # In a layer: two norms, four matmuls, two rotations and two appends; attention.
        ours, torchs = (int(listing.split(x)[0].split()[-1]) for x in (" native", " in torch"))
        assert ours <= 10 * LAYERS + 6 and torchs <= LAYERS + 2


def test_generate_does_not_hand_a_captured_model_to_inductor():
    model = rt.accelerate(llama(torch.float32, None), compile=True)
    assert model.get_compiled_call(None) == model.__call__
    assert "get_compiled_call" not in vars(rt.restore(model))

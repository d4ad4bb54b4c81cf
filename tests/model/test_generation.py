"""Each family generates torch's tokens, with one graph's replay for each."""

import pytest
import torch

import remotetensor as rt
from model.generators import FAMILIES, TOKENS, WINDOW, ModelPair, prompt

IN_EVERY_RUN = ("llama", "mistral", "t5")
QUANTIZED = ("llama", "gemma3_text", "gpt2", "mixtral", "mamba", "t5")

# No kernel takes a quantized weight as a matmul's first operand.
IN_TORCH = {("mamba", "int8"): {"matmul"}}


def _case(name, weights=None):
    is_quick = name in IN_EVERY_RUN and not weights
    return pytest.param(name, weights, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "weights"), [*map(_case, FAMILIES), *(_case(x, "int8") for x in QUANTIZED)]
)
def test_graphs_serve_every_step(name, weights):
    pair = ModelPair(name, weights)
    pair.settle()
    _, expected = pair.generate(prompt(name, 7))
    pair.assert_served()
    assert len(set(expected.sequences[0, -TOKENS:].tolist())) > 2
    assert pair.steps_in_torch() <= IN_TORCH.get((name, weights), set())


@pytest.mark.parametrize("cache", [None, pytest.param("static", marks=pytest.mark.slow)])
def test_a_long_reply_settles_past_the_window(cache):
    pair = ModelPair("gemma3_text")
    pair.generate(max_new_tokens=4 * WINDOW, cache_implementation=cache)
    assert set(pair.steps[WINDOW:]) == {pair.forward.latest} and not pair.steps_in_torch()
    assert len(set(pair.steps[1:]) - {None}) <= 3


@pytest.mark.slow
def test_a_prompt_longer_than_the_window_needs_one_graph_for_its_steps():
    pair = ModelPair("mistral")
    pair.generate({"input_ids": prompt("mistral", 2 * WINDOW)["input_ids"]})
    assert set(pair.steps[1:]) == {pair.forward.latest}


@pytest.mark.slow
def test_longrope_changes_its_frequencies_in_the_midst_of_a_reply():
    pair = ModelPair("phi3")
    for length in (24, 40, 12):
        pair.generate(prompt("phi3", length))
    pair.assert_served()


@pytest.mark.slow
def test_a_scan_of_the_prompt_is_not_unrolled():
    pair = ModelPair("mamba")
    for length in (30, 31, 32, 33):
        pair.generate(prompt("mamba", length))
        pair.assert_served()
    assert rt.explain(pair.model).graphs == 1


@pytest.mark.slow
def test_a_loop_over_the_batch_is_unrolled():
    def add_rows(module, given, y):
        return torch.stack([y[row] + row for row in range(y.size(0))])

    def hooked(model):
        model.model.norm.register_forward_hook(add_rows)
        return model

    ModelPair("llama", change=hooked).settle(prompt("llama", 6, 3))


@pytest.mark.slow
def test_experts_in_a_python_loop_leave_the_rest_of_a_layer_to_graphs():
    def looping(model):
        model.set_experts_implementation("eager")
        return model

    pair = ModelPair("mixtral", change=looping)
    pair.generate()
    assert rt.explain(pair.model).captured["model.layers.0.self_attn"] > TOKENS // 2

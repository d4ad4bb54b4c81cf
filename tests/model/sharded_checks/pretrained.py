"""Models that transformers shards as it loads them."""

import pytest
import torch
import transformers
from common import assert_close, assert_equal, relative_error
from transformers import LlamaForCausalLM
from transformers.distributed import DistributedConfig

import remotetensor as rt
from model.sharded_checks.support import TOKENS, bytes_held, check, folder, local, matmuls, values


def save_models():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **sizes, **heads))
    model.save_pretrained(folder("llama"))
    rt.save_pretrained(rt.accelerate(model, weights="int4"), folder("int4"))
    config = transformers.MixtralConfig(num_local_experts=4, **sizes, **heads)
    transformers.MixtralForCausalLM(config).save_pretrained(folder("mixtral"))


def split(**sizes):
    return {"distributed_config": DistributedConfig(**sizes or {"tp_size": 2})}


@check(("tp_size",), ("fsdp_size",))
def transformers_shards(kind):
    cls, path = LlamaForCausalLM, folder("llama")
    theirs = cls.from_pretrained(path, **split(**{kind: 2}))
    theirs(TOKENS, labels=TOKENS).loss.backward()
    gradients = [local(x.grad) for x in theirs.parameters()]
    prompt = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS), "max_new_tokens": 2}
    expected = theirs.generate(**prompt)
    for ours in (
        rt.accelerate(cls.from_pretrained(path, **split(**{kind: 2}))),
        rt.from_pretrained(path, **split(**{kind: 2})),
    ):
        with rt.profile() as profile:
            ours(TOKENS, labels=TOKENS).loss.backward()
        assert matmuls(profile) >= 24, profile
        assert_close([local(x.grad) for x in ours.parameters()], gradients)
        with rt.profile() as profile:
            tokens = ours.generate(**prompt)
        assert profile.native["linear"] == 16
        assert_equal(tokens, expected)


@check(("int8",), ("int4",), ("saved",))
def from_pretrained_gives_each_rank_its_part_of_the_quantized_model(weights):
    path = folder("llama")
    if weights == "saved":
        alone, model = (rt.from_pretrained(folder("int4"), **x) for x in ({}, split()))
        with pytest.raises(ValueError, match=r"open it with rt\.from_pretrained"):
            LlamaForCausalLM.from_pretrained(folder("int4"), **split())
    else:
        alone, model = (rt.from_pretrained(path, weights=weights, **x) for x in ({}, split()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert bytes_held(model) < 0.55 * bytes_held(alone)
    for name, value in values(model).items():
        # A column's importance is relative to the others in its shard.
        is_refitted = weights == "int4" and ("o_proj" in name or "down_proj" in name)
        assert (value != alone.state_dict()[name]).float().mean() <= 0.2 * is_refitted, name
    with torch.no_grad(), rt.profile() as profile:
        logits = model(TOKENS).logits + 0
    assert profile.native["linear"] == 8
    assert relative_error(logits, alone(TOKENS).logits) < 0.02
    assert relative_error(model(TOKENS).logits + 0, logits) < 0.01


@check()
def from_pretrained_calibrates_shards_on_examples():
    path = folder("llama")
    options = {"weights": "int4", "calibration": TOKENS}
    fitted, alone = (values(rt.from_pretrained(path, **options, **x)) for x in (split(), {}))
    usual = values(rt.from_pretrained(path, weights="int4"))
    name = "model.layers.0.mlp.up_proj.weight"
    # Each shard has a signature of its own in its scales.
    assert relative_error(fitted[name], alone[name]) < relative_error(usual[name], alone[name]) / 8


@check()
def experts_are_divided_and_quantized():
    alone, model = (
        rt.from_pretrained(folder("mixtral"), weights="int4", **x)
        for x in ({}, split(tp_size=2, ep_size=2))
    )
    assert bytes_held(model) < 0.55 * bytes_held(alone)
    with torch.no_grad(), rt.profile() as profile:
        logits = model(TOKENS).logits + 0
    assert profile.native["grouped_mm"] == 2
    assert relative_error(logits, alone(TOKENS).logits) < 0.02

"""BERT-base and a Llama of a billion weights, in bfloat16."""

from functools import cache, partial
from typing import Any

import torch

from benchmarks.gpu.target import Target
from benchmarks.suite import Section
from benchmarks.whole_models import Forward, Generation, Models, random_llama
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS, random_model


@cache
def _bert(target: Target) -> Any:
    with target.device:
        return random_model(
            "bert",
            vocab_size=target.size(30522),
            hidden_size=target.size(768),
            intermediate_size=target.size(3072),
            num_hidden_layers=target.size(12),
        ).bfloat16()


def _llama(target: Target) -> Any:
    """The sizes of Llama 3.2 1B."""
    return random_llama(
        target.device,
        torch.bfloat16,
        vocab_size=target.size(128256),
        hidden_size=target.size(2048),
        intermediate_size=target.size(8192),
        num_hidden_layers=target.size(16),
        num_attention_heads=target.size(32),
        num_key_value_heads=target.size(8),
    )


def bert_sections(target: Target) -> list[Section]:
    length = target.size(128)
    compiled, eager = (Models(partial(_bert, target), {"compile": flag}) for flag in (True, False))
    rows = [
        Forward(f"1x{length}, compile", compiled, 1, length, floor=2.0),
        Forward(f"32x{length}, compile", compiled, 32, length, floor=1.0),
        Forward(f"1x{length}", eager, 1, length),
        Forward(f"32x{length}", eager, 32, length, floor=0.95),
    ]
    caption = "Each call has an attention mask, and is waited for."
    return [Section("BERT-base in bfloat16", rows, 1.5, caption)]


def generation_sections(target: Target) -> list[Section]:
    models = Models(partial(_llama, target), {"weights": "int4", "compile": True})
    tokens = target.size(NEW_TOKENS)
    caption = (
        f"`generate` adds {tokens} greedy tokens to a prompt of {PROMPT_TOKENS}: torch eager in "
        "bfloat16, and ours with int4 weights and `compile=True`. The error is that of the logits, "
        "from torch on the dequantized weights."
    )
    return [
        Section(
            f"Llama 1B, {cache or 'default'} cache",
            [Generation("generate", models, tokens, cache, floor=3.0)],
            seconds=3,
            caption="" if cache else caption,
        )
        for cache in (None, "static")
    ]

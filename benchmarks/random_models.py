"""The README's kinds of model with random weights, for a machine without the network."""

import argparse
from functools import cache, partial
from typing import Any

import torch

from benchmarks.suite import Benchmark, Section
from benchmarks.whole_models import Forward, Generation, Models, random_llama
from benchmarks.workloads import PROMPT_TOKENS, random_model, random_vision_model

NEW_TOKENS = 16
SECONDS = 0.5


@cache
def _minilm() -> Any:
    return random_model("bert", hidden_size=384, intermediate_size=1536, num_hidden_layers=6)


@cache
def _bert() -> Any:
    return random_model("bert")


@cache
def _resnet() -> Any:
    return random_vision_model("resnet").model


@cache
def _smollm(dtype: torch.dtype) -> Any:
    return random_llama(
        torch.device("cpu"),
        dtype,
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    )


@cache
def benchmarks() -> list[Benchmark]:
    minilm, smollm = Models(_minilm), partial(_smollm, torch.float32)
    forward, generation = partial(Forward, floor=1.0), partial(Generation, floor=1.0)
    return [
        forward("MiniLM 1x16", minilm, 1, 16),
        forward("MiniLM 16x64", minilm, 16, 64),
        forward("BERT-base 1x128", Models(_bert)),
        forward("BERT-base 1x128, compile", Models(_bert, {"compile": True})),
        forward("BERT-base 1x128, int8", Models(_bert, {"weights": "int8", "compile": True})),
        forward("ResNet-50", Models(_resnet)),
        forward("ResNet-50, freeze", Models(_resnet, {"freeze": True})),
        forward("SmolLM2-135M bfloat16 1x16", Models(partial(_smollm, torch.bfloat16)), 1, 16),
        generation("SmolLM2-135M generate", Models(smollm), NEW_TOKENS),
        generation(
            "SmolLM2-135M generate, int4",
            Models(smollm, {"weights": "int4", "compile": True}),
            NEW_TOKENS,
        ),
    ]


def sections(options: argparse.Namespace) -> list[Section]:
    caption = (
        "The sizes of the named models, in float32 unless named. Quantized rows have "
        "`compile=True`, and their error is from the dequantized model. `generate` adds "
        f"{NEW_TOKENS} greedy tokens to a prompt of {PROMPT_TOKENS}."
    )
    return [Section("Random weights, all threads", benchmarks(), SECONDS, caption)]

"""transformers' own `generate` beside llama.cpp and CTranslate2: `pip install .[peers]`."""

import argparse
from functools import partial

from benchmarks.models import SMOLLM
from benchmarks.peers.decoding import (
    LONG_PROMPT_TOKENS,
    READ_PROMPT_TOKENS,
    LongPrompt,
    PromptReading,
    ShortPrompt,
)
from benchmarks.peers.encoder_decoders import T5, EncoderDecoder, Whisper
from benchmarks.peers.variants import Batch, Capacity, Sampling
from benchmarks.suite import Section
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS

LARGER_SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"


def sections(options: argparse.Namespace) -> list[Section]:
    short = partial(ShortPrompt, exports=options.exports)
    long = partial(LongPrompt, exports=options.exports)
    reading = partial(PromptReading, exports=options.exports)
    encoder_decoder = partial(EncoderDecoder, exports=options.exports)
    return [
        Section(
            "Beside llama.cpp",
            [
                short("SmolLM2-135M int8", SMOLLM, "int8", 1.1),
                short("SmolLM2-135M int4", SMOLLM, "int4", 1.0),
                short("SmolLM2-360M int8", LARGER_SMOLLM, "int8", 1.1),
                short("SmolLM2-360M int4", LARGER_SMOLLM, "int4", 1.0),
                long("SmolLM2-135M, long prompt, int8", SMOLLM, "int8", 1.1),
                long("SmolLM2-135M, long prompt, int4", SMOLLM, "int4", 1.1),
            ],
            seconds=20,
            caption=f"Tokens a second, adding {NEW_TOKENS} greedy tokens to {PROMPT_TOKENS}, "
            f"against Q8_0 and Q4_0. After the long prompt, of {LONG_PROMPT_TOKENS:,} tokens, the "
            "clock starts at the first new token. llama.cpp runs with or without flash attention, "
            "whichever is faster. The bandwidth counts our weights, keys and values.",
        ),
        Section(
            "Reading a prompt, beside llama.cpp",
            [
                reading("SmolLM2-135M reads in int8", SMOLLM, "int8", None),
                reading("SmolLM2-135M reads in int4", SMOLLM, "int4", 1.8),
            ],
            seconds=12,
            caption=f"Tokens read a second, from a prompt of {READ_PROMPT_TOKENS} to the first "
            "new token, against Q8_0 and Q4_0.",
        ),
        Section(
            "Over our own plain rate",
            [
                Sampling("sampling, default top_k", SMOLLM, "int8", 0.9),
                Sampling("sampling, top_k=0", SMOLLM, "int8", 0.9, {"top_k": 0}),
                Batch("batch 8 over batch 1", SMOLLM, "int8", 3.0, 8),
                Capacity("StaticCache of 8,192 slots over 128", SMOLLM, "int8", 0.9, 128, 8192),
            ],
            seconds=10,
            caption="Tokens a second of SmolLM2-135M in int8. Sampling has top_p=0.9 and "
            "repetition_penalty=1.1, and is compared with greedy decoding.",
        ),
        Section(
            "Beside CTranslate2",
            [
                encoder_decoder("t5-small float32", T5(), None, 1.1),
                encoder_decoder("t5-small int8", T5(), "int8", 1.0),
                encoder_decoder("whisper-tiny float32", Whisper(), None, 1.1),
                encoder_decoder("whisper-tiny int8", Whisper(), "int8", 1.0),
            ],
            seconds=10,
            caption=f"One greedy call, with the encoder. T5 turns {T5.new_tokens} tokens into as "
            f"many, and Whisper the features of 30 s of sound into {Whisper.new_tokens}.",
        ),
    ]

"""Graphs beside ONNX Runtime, OpenVINO, llama.cpp and Inductor: `pip install .[peers]`."""

import argparse
from functools import partial

from benchmarks.models import BERT, RESNET, SMOLLM, VIT
from benchmarks.peers.decoding import Decoding, compiled_generate, traced_step
from benchmarks.peers.inference import Inference
from benchmarks.peers.readiness import Readiness
from benchmarks.suite import Section
from benchmarks.workloads import MINILM, NEW_TOKENS, PROMPT_TOKENS


def sections(options: argparse.Namespace) -> list[Section]:
    inference = partial(Inference, exports=options.exports)
    decoding = partial(Decoding, model=SMOLLM, exports=options.exports)
    return [
        Section(
            "Captured models and their peers",
            [
                inference("all-MiniLM-L6-v2 1x16", MINILM, 1, 16),
                inference("all-MiniLM-L6-v2 16x64", MINILM, 16, 64),
                inference("bert-base-uncased 1x128", BERT, 1, 128),
                inference("vit-base-patch16-224", VIT),
                inference("resnet-50", RESNET),
            ],
            seconds=20,
            caption="float32, `last_hidden_state`, fixed shapes. Ours are `rt.accelerate`'s.",
        ),
        Section(
            "Decoding beside llama.cpp",
            [
                decoding("SmolLM2-135M int8, traced step", "int8", "Q8_0", traced_step, 1.0),
                decoding("SmolLM2-135M int4, traced step", "int4", "Q4_0", traced_step, 1.0),
                decoding("SmolLM2-135M int8, generate", "int8", "Q8_0", compiled_generate, 0.8),
                decoding("SmolLM2-135M int4, generate", "int4", "Q4_0", compiled_generate, 0.7),
            ],
            seconds=20,
            caption=f"Tokens a second, adding {NEW_TOKENS} greedy tokens to {PROMPT_TOKENS}. The "
            "traced step is the plain loop of examples/decode.py, like llama.cpp's. `generate` is "
            "transformers' own, with `model.forward` compiled. Neither is frozen.",
        ),
        Section(
            "Time until ready",
            [Readiness("bert-base-uncased, first result", BERT)],
            seconds=1,
            caption="From a loaded model to its first result at 1x128, each in a new process with "
            "empty caches.",
        ),
    ]

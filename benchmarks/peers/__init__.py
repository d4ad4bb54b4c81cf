"""Graphs beside ONNX Runtime, OpenVINO and Inductor: `pip install .[peers]`."""

import argparse
from functools import partial

from benchmarks.models import BERT, RESNET, VIT
from benchmarks.peers.inference import Inference
from benchmarks.peers.quantized_inference import Int8Inference
from benchmarks.peers.readiness import Readiness
from benchmarks.suite import Section
from benchmarks.workloads import MINILM


def sections(options: argparse.Namespace) -> list[Section]:
    inference = partial(Inference, exports=options.exports)
    int8 = partial(Int8Inference, exports=options.exports)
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
            "Quantized models and their peer",
            [
                int8("all-MiniLM-L6-v2 int8 1x16", MINILM, 1, 16),
                int8("all-MiniLM-L6-v2 int8 16x64", MINILM, 16, 64, has_floors=False),
                int8("bert-base-uncased int8 1x128", BERT, 1, 128),
                int8("vit-base int8 224x224", VIT),
            ],
            seconds=15,
            caption="ONNX Runtime has `quantize_dynamic` int8 matmuls, per channel and with "
            "`reduce_range`. Cosines are means over `last_hidden_state`, against torch's in "
            "float32, on English text or a made-up picture.",
        ),
        Section(
            "Time until ready",
            [Readiness("bert-base-uncased, first result", BERT)],
            seconds=1,
            caption="From a loaded model to its first result at 1x128, each in a new process with "
            "empty caches.",
        ),
    ]

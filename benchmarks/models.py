"""Whole models in inference."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import ceilings, workloads
from benchmarks.flops import count_flops
from benchmarks.suite import Row, Section, below_floor, calls_cell, timing_cells
from benchmarks.workloads import MINILM, generation, prefill, pretrained, random_vision_model
from remotetensor.cli.display import format_seconds
from remotetensor.cli.workload import Workload, infer, run_side_by_side

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
RESNET = "microsoft/resnet-50"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224"


@dataclass(frozen=True)
class ModelBenchmark:
    name: str
    build: Callable[[], Workload]
    floor: float | None = 0.95  # No model may be noticeably slower than in torch.
    weights: str | None = None

    def measure(self, seconds: float) -> Row:
        workload = self.build()
        result = run_side_by_side(workload, seconds, weights=self.weights)
        cells = timing_cells(result.torch_seconds, result.our_seconds) | {
            "Floor": f"{self.floor}x" if self.floor else "",
            "Error": f"{result.error:.0e}",
            "accelerate": format_seconds(result.accelerate_seconds),
            **calls_cell(result.native, result.fallback),
        }
        if workload.step is workloads.generate_greedily:
            cells["Error"] = "same tokens" if result.agrees else "other tokens"
        elif workload.step is infer:
            # The counter hooks whatever requires a gradient, which fails in inference mode.
            workload.model.requires_grad_(False)
            fastest = count_flops(workload.run) / ceilings.fma_rate()
            cells["Of FMA"] = f"{fastest / result.our_seconds:.0%}"
        return Row(cells, below_floor(result.speedup, self.floor), result.agrees)


def _has_bfloat16_instructions() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def sections(options: argparse.Namespace) -> list[Section]:
    reference = [
        ModelBenchmark("all-MiniLM-L6-v2 1x16", partial(pretrained, MINILM, 1, 16), 1.5),
        ModelBenchmark("all-MiniLM-L6-v2 16x64", partial(pretrained, MINILM, 16, 64), 1.2),
        ModelBenchmark("bert-base-uncased 1x128", partial(pretrained, BERT, 1, 128), 1.3),
        ModelBenchmark("vit-base-patch16-224", partial(pretrained, VIT), 1.2),
        ModelBenchmark("resnet-50", partial(pretrained, RESNET), 1.3),
        ModelBenchmark("SmolLM2-135M generate", partial(generation, SMOLLM), 1.3),
        ModelBenchmark(
            "SmolLM2-135M bfloat16 1x128",
            partial(prefill, SMOLLM, 128, torch.bfloat16),
            None if _has_bfloat16_instructions() else 3.0,
        ),
    ]
    others: dict[str, Callable[[], Workload]] = {
        "whisper-tiny 30 s, 32 tokens": partial(pretrained, "openai/whisper-tiny", 1, 32),
        "wav2vec2-base 3 s": partial(pretrained, "facebook/wav2vec2-base-960h", 1, 150),
        "t5-small 1x128": partial(pretrained, "google-t5/t5-small", 1, 128),
        "gpt2 1x128": partial(pretrained, GPT2, 1, 128),
        "gpt2 generate": partial(generation, GPT2),
        "MobileNetV2, random": partial(random_vision_model, "mobilenet_v2"),
        "ConvNeXt-T, random": partial(random_vision_model, "convnext", layer_scale_init_value=0.5),
        "resnet-50 channels-last": partial(workloads.channels_last, RESNET),
        "nn.Transformer 2x64": workloads.torch_transformer,
        "nn.TransformerEncoder 2x64": workloads.torch_encoder,
        "nn.LSTM 8x64": workloads.lstm,
    }
    caption = (
        "float32 and batch 1 unless named. `generate` adds "
        f"{workloads.NEW_TOKENS} greedy tokens to a prompt of {workloads.PROMPT_TOKENS}. "
        '"Of FMA" is our share of the FMA ceiling, counting matmuls, convolutions and attention.'
    )
    return [
        Section("Reference models", reference, seconds=8, caption=caption),
        Section("Other models", [ModelBenchmark(*item) for item in others.items()], seconds=5),
    ]

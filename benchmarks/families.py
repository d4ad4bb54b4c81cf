"""Architectures unlike those of the `models` suite, at odd sizes, on all threads and on one."""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from timeit import Timer
from typing import Any

import torch
from torch import nn

import remotetensor as rt
from benchmarks.architectures import Recommender, Tagger, UNet
from benchmarks.scaling import threads
from benchmarks.suite import Row, Section, below_floor, calls_cell
from benchmarks.workloads import random_model, random_vision_model
from remotetensor.cli.example_inputs import example_inputs
from remotetensor.cli.timing import median_seconds
from remotetensor.cli.workload import Inputs, Workload
from remotetensor.testing.agreement import FLOAT32_TOLERANCE, relative_error

Size = tuple[int, int]  # The batch, and a length or the side of an image.

TEXT_SIZES = ((1, 19), (3, 77))
IMAGE_SIZES = ((1, 96), (3, 160))
VOCABULARY = 8000  # A look-up costs the same in a larger table, which takes long to fill.


def _tokens(model: nn.Module, batch: int, length: int) -> Inputs:
    return {"input_ids": torch.randint(VOCABULARY, (batch, length))}


def _images(model: nn.Module, batch: int, side: int, name: str = "pixel_values") -> Inputs:
    return {name: torch.randn(batch, 3, side, side)}


def _clicks(model: nn.Module, batch: int, bag: int) -> Inputs:
    return {
        "counts": torch.randn(batch, Recommender.COUNTS),
        "categories": torch.randint(Recommender.VALUES, (Recommender.FIELDS, batch, bag)),
    }


@dataclass(frozen=True)
class Family:
    architecture: str
    build: Callable[[], nn.Module]
    inputs: Callable[[Any, int, int], Inputs] = example_inputs
    sizes: tuple[Size, Size] = TEXT_SIZES

    @property
    def name(self) -> str:
        return f"{self.architecture} " + ", ".join(f"{a}x{b}" for a, b in self.sizes)

    def measure(self, seconds: float) -> Row:
        model = self.build().eval()
        accelerated = rt.accelerate(copy.deepcopy(model))
        speedups, errors = {}, []
        for label, size in zip(("Small", "Large"), self.sizes, strict=True):
            plain = Workload(model, self.inputs(model, *size))
            ours = replace(plain, model=accelerated)
            with rt.profile() as profile:
                actual = ours.run()
            errors.append(relative_error(actual, plain.run()))
            for column, count in ((label, torch.get_num_threads()), (f"{label}, 1 thread", 1)):
                with threads(count):
                    times = median_seconds([Timer(plain.run), Timer(ours.run)], seconds / 4)
                speedups[column] = times[0] / times[1]
        cells = {column: f"{speedup:.2f}x" for column, speedup in speedups.items()} | {
            "Error": f"{max(errors):.0e}",
            **calls_cell(profile.native, profile.fallback),
        }
        agrees = all(error < FLOAT32_TOLERANCE for error in errors)
        return Row(cells, below_floor(min(speedups.values()), 1.0), agrees)


def _text(name: str, model_type: str, **settings: object) -> Family:
    settings = {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "pad_token_id": 0} | settings
    return Family(name, partial(random_model, model_type, **settings))


def _vision(name: str, model_type: str, **settings: object) -> Family:
    def build() -> nn.Module:
        return random_vision_model(model_type, **settings).model

    return Family(name, build, _images, IMAGE_SIZES)


_TOWER = {"num_hidden_layers": 2}

FAMILIES = [
    replace(_vision("Swin-T", "swin", depths=[2, 2, 2, 1]), sizes=((1, 224), (3, 224))),
    _vision(
        "EfficientNet-B0",
        "efficientnet",
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        image_size=96,
    ),
    _vision("SegFormer-B0", "segformer"),
    _vision("RegNet-Y", "regnet", depths=[1, 1, 2, 1]),
    Family("U-Net", UNet, partial(_images, name="image"), ((1, 40), (3, 72))),
    Family(
        "CLIP ViT-B/32", partial(random_model, "clip", text_config=_TOWER, vision_config=_TOWER)
    ),
    _text(
        "DeBERTa-v3-base",
        "deberta-v2",
        hidden_size=768,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
    ),
    _text("ModernBERT-base", "modernbert"),
    _text("BART-large", "bart", num_hidden_layers=1, decoder_layers=1),
    _text(
        "Gemma-3-1B",
        "gemma3_text",
        hidden_size=1152,
        intermediate_size=6912,
        num_attention_heads=4,
        num_key_value_heads=1,
        num_hidden_layers=1,
    ),
    _text("Mamba-130M", "mamba"),
    _text(
        "Granite-1B mixture of experts",
        "granitemoe",
        hidden_size=1024,
        intermediate_size=512,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        num_hidden_layers=1,
    ),
    Family("GRU tagger", partial(Tagger, nn.GRU), _tokens),
    Family("LSTM tagger", partial(Tagger, nn.LSTM), _tokens),
    Family("DLRM recommender", Recommender, _clicks, ((3, 2), (509, 7))),
]


def sections(options: argparse.Namespace) -> list[Section]:
    caption = (
        "Speed-up of eager `rt.accelerate` over torch, in float32. The weights are random and the "
        "widths real, but depths and vocabularies are cut to keep the run short. Sizes are the "
        "batch by the length, the image's side or the bag's size."
    )
    return [Section("Model families", FAMILIES, seconds=10, caption=caption)]

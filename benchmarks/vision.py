"""Models for video, image generation, segmentation, detection and speech, with random weights."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models import ModelBenchmark
from benchmarks.suite import Section
from remotetensor.cli.pretrained import import_transformers
from remotetensor.cli.workload import Workload


class _Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut, self.activation = body, shortcut, activation

    def forward(self, x: Tensor) -> Any:
        return self.activation(self.body(x) + self.shortcut(x))


def _settled(model: nn.Module, **inputs: Any) -> Workload:
    """With the statistics of these inputs, so that activations stay near 1 as a trained model's."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.train().momentum = 1.0
    with torch.no_grad():
        model(**inputs)
    return Workload(model.eval(), inputs)


def video_resnet() -> Workload:
    """R3D-18, on its usual clip."""

    def convolution(inputs: int, outputs: int, *geometry: Any) -> nn.Module:
        layer = nn.Conv3d(inputs, outputs, *geometry, bias=False)  # type: ignore[misc]
        return nn.Sequential(layer, nn.BatchNorm3d(outputs))

    def block(inputs: int, outputs: int) -> nn.Module:
        stride = outputs // inputs
        first, second = (
            convolution(inputs, outputs, 3, stride, 1),
            convolution(outputs, outputs, 3, 1, 1),
        )
        shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)
        return _Residual(nn.Sequential(first, nn.ReLU(True), second), shortcut, nn.ReLU(True))

    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    model = nn.Sequential(
        convolution(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)),
        nn.ReLU(True),
        *map(block, widths, widths[1:]),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(512, 400),
    )
    return _settled(model, input=torch.randn(1, 3, 16, 112, 112))


def style_network() -> Workload:
    """The usual network for style transfer."""

    def layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, size, stride)
        norm = nn.InstanceNorm2d(outputs, affine=True)
        return [nn.ReflectionPad2d(size // 2), convolution, norm, nn.ReLU()]

    def block() -> nn.Module:
        body = nn.Sequential(*layer(128, 128), *layer(128, 128)[:-1])
        return _Residual(body, nn.Identity(), nn.Identity())

    model = nn.Sequential(
        *(*layer(3, 32, 9), *layer(32, 64, stride=2), *layer(64, 128, stride=2)),
        *(block() for _ in range(5)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), *layer(128, 64)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), *layer(64, 32)),
        *layer(32, 3, 9)[:2],
    )
    return Workload(model.eval(), {"input": torch.randn(1, 3, 256, 256)})


def diffusion_unet() -> Workload:
    """Stable Diffusion's first two widths, with one layer in each block."""
    model = importlib.import_module("diffusers").UNet2DConditionModel(
        block_out_channels=(320, 640),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=768,
    )
    inputs = {"sample": torch.randn(1, 4, 32, 32), "encoder_hidden_states": torch.randn(1, 77, 768)}
    return Workload(model.eval(), {**inputs, "timestep": torch.tensor([500])})


def _random(task: str, model_type: str, **settings: Any) -> Any:
    transformers = import_transformers()
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return getattr(transformers, f"AutoModel{task}").from_config(config).eval()


def segmenter() -> Workload:
    model = _random("ForSemanticSegmentation", "segformer", num_labels=150)
    return _settled(model, pixel_values=torch.randn(1, 3, 512, 512))


def detector() -> Workload:
    """Only its encoder's features are compared: its queries are a top-k of nearly equal scores."""

    def step(model: nn.Module, inputs: Any) -> object:
        with torch.inference_mode():
            return model(**inputs).encoder_last_hidden_state

    backbone = import_transformers().RTDetrResNetConfig(
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    model = _random(
        "ForObjectDetection",
        "rt_detr",
        backbone_config=backbone,
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=3,
    )
    workload = _settled(model, pixel_values=torch.randn(1, 3, 384, 384))
    return Workload(workload.model, workload.inputs, step)


def speech_model() -> Workload:
    model = _random("", "wav2vec2-conformer", num_hidden_layers=4)
    return _settled(model, input_values=torch.randn(1, 48_000))


def sections(options: argparse.Namespace) -> list[Section]:
    others: dict[str, Callable[[], Workload]] = {
        "SegFormer-B0 512x512": segmenter,
        "RT-DETR-R18 384x384": detector,
        "wav2vec2-conformer, 4 layers, 3 s": speech_model,
    }
    if importlib.util.find_spec("diffusers"):
        others["diffusers UNet, 2 levels, 32x32"] = diffusion_unet
    benchmarks = [
        ModelBenchmark("3-d ResNet-18 16x112x112", video_resnet, 1.15),
        ModelBenchmark("style transfer 256x256", style_network, 1.4),
        *(ModelBenchmark(*item) for item in others.items()),
    ]
    return [Section("Vision and speech", benchmarks, seconds=5, caption="float32, batch 1.")]

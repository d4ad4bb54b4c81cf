"""The NPU's estimates beside the times that OpenVINO publishes. docs/npu.md names the files."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import remotetensor as rt
from benchmarks.published import networks
from benchmarks.suite import Row, Section
from remotetensor.cli.pretrained import import_transformers

MOST_ERROR = 1.5
METEOR, LUNAR = "meteor-lake", "lunar-lake"


@dataclass(frozen=True)
class Network:
    name: str
    build: Callable[[], torch.nn.Module]
    shape: tuple[int, ...] | None
    """Of its tokens or its image. None is one generated token."""

    def estimate(self, weights: str | None) -> rt.npu.Estimate:
        with torch.device("meta"):
            model = self.build()
        if self.shape is None:
            return rt.npu.estimate_token(model, weights=weights)
        dtype = torch.long if len(self.shape) == 2 else torch.float32
        return rt.npu.estimate(model, torch.zeros(self.shape, dtype=dtype), weights=weights)


def _transformer(class_name: str, **config: Any) -> Callable[[], Any]:
    def build() -> Any:
        model_class = getattr(import_transformers(), class_name)
        return model_class(model_class.config_class(**config))

    return build


_LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
}
_IMAGENET = (1, 3, 224, 224)
RESNET = Network(
    "ResNet-50", _transformer("ResNetForImageClassification", num_labels=1000), _IMAGENET
)
MOBILENET = Network(
    "MobileNetV2", _transformer("MobileNetV2ForImageClassification", num_labels=1000), _IMAGENET
)
BERT = Network("BERT-base 1x128", _transformer("BertModel"), (1, 128))
BERT_LARGE = Network(
    "BERT-large 1x384", _transformer("BertForQuestionAnswering", **_LARGE), (1, 384)
)
LLAMA = Network("Llama-2-7B token", _transformer("LlamaForCausalLM"), None)
YOLO_V8N = Network("YOLOv8n", networks.YoloV8n, (1, 3, 640, 640))
YOLO_V5M = Network("YOLOv5m", networks.YoloV5m, (1, 3, 640, 640))
YOLO_V3_TINY = Network("YOLOv3-tiny", networks.YoloV3Tiny, (1, 3, 416, 416))
UNET = Network("U-Net", networks.UNet, (1, 3, 368, 480))


@dataclass(frozen=True)
class Published:
    network: Network
    preset: str
    milliseconds: float
    """One over the throughput."""
    source: str
    weights: str | None = None

    @property
    def name(self) -> str:
        return f"{self.network.name}, {self.weights or 'float16'}, {self.preset}"

    def estimated_milliseconds(self) -> float:
        with rt.npu.configure(self.preset):
            return self.network.estimate(self.weights).simulated_seconds * 1e3

    def measure(self, seconds: float) -> Row:
        estimated = self.estimated_milliseconds()
        ratio = estimated / self.milliseconds
        cells = {
            "Source": self.source,
            "Published, ms": f"{self.milliseconds:.3g}",
            "Simulated, ms": f"{estimated:.3g}",
            "Ratio": f"{ratio:.2f}",
        }
        return Row(cells, "" if 1 / MOST_ERROR <= ratio <= MOST_ERROR else f"past {MOST_ERROR}x")


FITTED = [
    Published(RESNET, METEOR, 2.60, "A"),
    Published(RESNET, LUNAR, 1.00, "C"),
    Published(BERT, METEOR, 15.1, "A"),
    Published(BERT, LUNAR, 5.14, "C"),
    Published(LLAMA, LUNAR, 196, "C"),
    Published(BERT_LARGE, METEOR, 1e3 / 6.61, "A"),
    Published(MOBILENET, METEOR, 1e3 / 1366.26, "A"),
    Published(MOBILENET, LUNAR, 1e3 / 3149.73, "B"),
    Published(YOLO_V8N, METEOR, 1e3 / 131.43, "A"),
    Published(YOLO_V8N, LUNAR, 1e3 / 469.58, "B"),
    Published(YOLO_V5M, LUNAR, 1e3 / 105.29, "B"),
    Published(UNET, METEOR, 1e3 / 10.36, "A"),
    Published(UNET, LUNAR, 1e3 / 37.1, "B"),
]
NOT_FITTED = [
    Published(RESNET, METEOR, 1e3 / 779.54, "A", "int8"),
    Published(RESNET, LUNAR, 1e3 / 2038.58, "B", "int8"),
    Published(BERT, METEOR, 1e3 / 81.73, "A", "int8"),
    Published(BERT, LUNAR, 1e3 / 179.86, "B", "int8"),
    Published(BERT_LARGE, METEOR, 1e3 / 8.71, "A", "int8"),
    Published(BERT_LARGE, LUNAR, 1e3 / 31.04, "B", "int8"),
    Published(MOBILENET, METEOR, 1e3 / 2009.22, "A", "int8"),
    Published(MOBILENET, LUNAR, 1e3 / 4151.21, "B", "int8"),
    Published(YOLO_V8N, METEOR, 1e3 / 128.65, "A", "int8"),
    Published(YOLO_V8N, LUNAR, 1e3 / 399.28, "B", "int8"),
    Published(YOLO_V5M, LUNAR, 1e3 / 129.88, "B", "int8"),
    Published(YOLO_V3_TINY, METEOR, 1e3 / 286.75, "A"),
    Published(YOLO_V3_TINY, METEOR, 1e3 / 390, "A", "int8"),
]


def sections(options: argparse.Namespace) -> list[Section]:
    caption = "Simulated times beside OpenVINO's published ones. Nothing here is our measurement."
    return [
        Section("Published NPU times that the parameters were fitted to", FITTED, 0, caption),
        Section("Published NPU times outside the fit", NOT_FITTED, 0, caption),
    ]

"""The layers of the convolutional networks in OpenVINO's tables that transformers lacks.

They are for their shapes. The detectors end with their boxes' decoding, where they have one.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Callable[[], nn.Module]


def conv(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, activation: Activation = nn.SiLU
) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


def doubled(image: Tensor) -> Tensor:
    return F.interpolate(image, scale_factor=2)


class Bottleneck(nn.Module):
    def __init__(self, width: int, first_size: int, residual: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(width, width, first_size), conv(width, width, 3))
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x)
        return x + y if self.residual else y


class C2f(nn.Module):
    """YOLOv8's stage."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = conv(inputs, outputs), conv((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(Bottleneck(half, 3, residual) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        y: Tensor = self.last(torch.cat(parts, 1))
        return y


class C3(nn.Module):
    """YOLOv5's stage."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool) -> None:
        super().__init__()
        half = outputs // 2
        blocks = (Bottleneck(half, 1, residual) for _ in range(depth))
        self.deep = nn.Sequential(conv(inputs, half), *blocks)
        self.shallow, self.last = conv(inputs, half), conv(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.last(torch.cat([self.deep(x), self.shallow(x)], 1))
        return y


class Backbone(nn.Module):
    """YOLOv5's and YOLOv8's. It gives features at strides of 8, 16 and 32."""

    def __init__(self, stage: type[C2f | C3], width: int, depths: Sequence[int], stem: int) -> None:
        super().__init__()
        self.stem = conv(3, width, stem, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                conv(width << i, width << i + 1, 3, 2),
                stage(width << i + 1, width << i + 1, depth, True),
            )
            for i, depth in enumerate(depths)
        )
        self.narrow, self.widen = conv(16 * width, 8 * width), conv(32 * width, 16 * width)

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [self.stem(image)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        pooled = [self.narrow(features[-1])]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        return [*features[2:4], self.widen(torch.cat(pooled, 1))]


class YoloV8n(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = Backbone(C2f, 16, (1, 2, 2, 1), stem=3)
        widths = ((384, 128), (192, 64), (192, 128), (384, 256))
        self.neck = nn.ModuleList(C2f(*pair, 1, False) for pair in widths)
        self.down = nn.ModuleList(conv(width, width, 3, 2) for width in (64, 128))
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(conv(width, n, 3), conv(n, n, 3), nn.Conv2d(n, n, 1))
                for width in (64, 128, 256)
            )
            for n in (64, 80)
        )
        self.expectation = nn.Conv2d(16, 1, 1, bias=False)

    def forward(self, image: Tensor) -> Tensor:
        fine, middle, coarse = self.backbone(image)
        middle = self.neck[0](torch.cat([doubled(coarse), middle], 1))
        fine = self.neck[1](torch.cat([doubled(middle), fine], 1))
        middle = self.neck[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.down[1](middle), coarse], 1))
        bins, classes = (
            torch.cat(
                [head(x).flatten(2) for head, x in zip(heads, (fine, middle, coarse), strict=True)],
                2,
            )
            for heads in (self.boxes, self.classes)
        )
        boxes = self.expectation(bins.unflatten(1, (4, 16)).transpose(1, 2).softmax(1))
        return torch.cat([boxes.squeeze(1), classes.sigmoid()], 1)


class YoloV5m(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = Backbone(C3, 48, (2, 4, 6, 2), stem=6)
        widths = ((768, 384), (384, 192), (384, 384), (768, 768))
        self.neck = nn.ModuleList(C3(*pair, 2, False) for pair in widths)
        self.narrow = nn.ModuleList(conv(width, width // 2) for width in (768, 384))
        self.down = nn.ModuleList(conv(width, width, 3, 2) for width in (192, 384))
        self.heads = nn.ModuleList(nn.Conv2d(width, 255, 1) for width in (192, 384, 768))

    def forward(self, image: Tensor) -> list[Tensor]:
        fine, middle, coarse = self.backbone(image)
        coarse = self.narrow[0](coarse)
        middle = self.narrow[1](self.neck[0](torch.cat([doubled(coarse), middle], 1)))
        fine = self.neck[1](torch.cat([doubled(middle), fine], 1))
        middle = self.neck[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.down[1](middle), coarse], 1))
        features = zip(self.heads, (fine, middle, coarse), strict=True)
        return [head(x).sigmoid() for head, x in features]


class YoloV3Tiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, size: int = 3) -> nn.Module:
            return conv(inputs, outputs, size, activation=nn.LeakyReLU)

        pairs = ((3, 16), (16, 32), (32, 64), (64, 128))
        stages = (nn.Sequential(layer(*pair), nn.MaxPool2d(2)) for pair in pairs)
        self.early = nn.Sequential(*stages, layer(128, 256))
        keep_size = nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)
        self.late = nn.Sequential(
            nn.MaxPool2d(2), layer(256, 512), *keep_size, layer(512, 1024), layer(1024, 256, 1)
        )
        self.coarse = nn.Sequential(layer(256, 512), nn.Conv2d(512, 255, 1))
        self.narrow = layer(256, 128, 1)
        self.fine = nn.Sequential(layer(384, 256), nn.Conv2d(256, 255, 1))

    def forward(self, image: Tensor) -> list[Tensor]:
        early = self.early(image)
        late = self.late(early)
        joined = torch.cat([doubled(self.narrow(late)), early], 1)
        return [self.coarse(late).sigmoid(), self.fine(joined).sigmoid()]


class UNet(nn.Module):
    def __init__(self, classes: int = 12) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(*(conv(x, outputs, 3, 1, nn.ReLU) for x in (inputs, outputs)))

        widths = (64, 128, 256, 512)
        self.first, self.last = stage(3, 64), nn.Conv2d(64, classes, 1)
        self.down = nn.ModuleList(stage(width, 2 * width) for width in widths)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * x, x, 2, 2) for x in reversed(widths))
        self.up = nn.ModuleList(stage(2 * width, width) for width in reversed(widths))

    def forward(self, image: Tensor) -> Tensor:
        skipped = [self.first(image)]
        for stage in self.down:
            skipped.append(stage(F.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for enlarge, stage in zip(self.enlarge, self.up, strict=True):
            x = stage(torch.cat([enlarge(x), skipped.pop()], 1))
        y: Tensor = self.last(x)
        return y

"""Volumes, resampling, padding and the other layers of image models."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.testing.agreement import BIT_EXACT, EQUAL, SUMMED, Tolerance
from remotetensor.testing.checks.case import ALL_DTYPES, FLOATS, Case, DTypes, Random

_Shape = tuple[int, ...]
_WIDE = (torch.float32, torch.float64)
_NUMBERS = tuple(dtype for dtype in ALL_DTYPES if dtype != torch.bool)


def _channels_last(random: Random, shape: _Shape) -> Tensor:
    return random(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _conv(
    variant: str, volume: _Shape, weight: _Shape, dtypes: DTypes = FLOATS, **options: Any
) -> Iterator[Case]:
    case = partial(Case, "conv3d", function=partial(F.conv3d, **options))
    yield case(variant, arguments=lambda r: (r(*volume), r(*weight), r(weight[0])), dtypes=dtypes)
    yield case(
        f"{variant}, channels last",
        arguments=lambda r: (_channels_last(r, volume), _channels_last(r, weight), r(weight[0])),
        dtypes=(torch.float32,),
    )


def _layer(
    name: str,
    variant: str,
    shape: _Shape,
    tolerance: Tolerance = SUMMED,
    dtypes: DTypes = FLOATS,
    **options: Any,
) -> Iterator[Case]:
    function = partial(getattr(F, name), **options)
    case = partial(Case, name, function=function, dtypes=dtypes, tolerance=tolerance)
    yield case(variant, arguments=lambda r: [r(*shape)])
    yield case(f"{variant}, channels last", arguments=lambda r: [_channels_last(r, shape)])


def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.instance_norm(x, weight=weight, bias=bias)


_LINE, _IMAGE, _VOLUME = (2, 19, 41), (2, 19, 6, 21), (2, 5, 7, 6, 9)

# fmt: off
FAMILIES = {
    "Images and volumes": [
        *_conv("as a matmul", (2, 3, 5, 6, 9), (12, 3, 3, 3, 3), padding=1),
        *_conv("small volumes together", (3, 4, 3, 4, 5), (20, 2, 2, 3, 2), padding=(1, 0, 1), groups=2),
        *_conv("strided and dilated", (2, 3, 9, 11, 13), (12, 3, 3, 2, 3), stride=(2, 1, 3), dilation=(2, 3, 1)),
        *_conv("direct", (2, 4, 4, 5, 9), (5, 4, 3, 3, 3), padding="same"),
        *_conv("1x1x1", (2, 19, 3, 4, 5), (21, 19, 1, 1, 1)),
        *_conv("one position", (5, 3, 2, 4, 4), (21, 3, 2, 4, 4), stride=(2, 4, 4)),
        *_conv("Winograd", (2, 16, 6, 15, 16), (32, 16, 3, 3, 3), _WIDE[:1], padding=1),
        Case("conv_transpose3d", "tiling", partial(F.conv_transpose3d, stride=(1, 2, 3)), lambda r: (r(*_VOLUME), r(5, 4, 1, 2, 3), r(4))),
        *_layer("max_pool1d", "padded", _LINE, EQUAL, kernel_size=3, stride=2, padding=1),
        *_layer("max_pool3d", "padded", _VOLUME, EQUAL, kernel_size=3, stride=2, padding=1),
        *_layer("max_pool3d", "dilated", _VOLUME, EQUAL, kernel_size=2, dilation=2, ceil_mode=True),
        *_layer("avg_pool1d", "padded", _LINE, kernel_size=3, stride=2, padding=1),
        *_layer("avg_pool3d", "padded", _VOLUME, SUMMED, _WIDE, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        *(case
          for kind, tolerance in {"avg": SUMMED, "max": EQUAL}.items()
          for axes, shape in enumerate((_LINE, _IMAGE, _VOLUME), 1)
          for size, variant in {1: "global", 4: "uneven"}.items()
          if (kind, axes) != ("avg", 2)
          for case in _layer(f"adaptive_{kind}_pool{axes}d", variant, shape, tolerance, output_size=size)),
        *_layer("interpolate", "nearest", _IMAGE, BIT_EXACT, scale_factor=2),
        *_layer("interpolate", "nearest-exact, shrinking", _VOLUME, BIT_EXACT, size=(9, 4, 5), mode="nearest-exact"),
        *_layer("interpolate", "linear", _LINE, scale_factor=1.7, mode="linear"),
        *_layer("interpolate", "bilinear", _IMAGE, scale_factor=(2.0, 1.5), mode="bilinear"),
        *_layer("interpolate", "bilinear, shrinking", (2, 3, 5, 50), size=(3, 20), mode="bilinear", align_corners=True),
        *_layer("interpolate", "bicubic", _IMAGE, size=(11, 37), mode="bicubic"),
        *_layer("interpolate", "trilinear", _VOLUME, scale_factor=2, mode="trilinear"),
        *_layer("interpolate", "area", _IMAGE, scale_factor=0.5, mode="area"),
        Case("grid_sample", "zeros", partial(F.grid_sample, align_corners=False), lambda r: (r(*_IMAGE), r(2, 9, 15, 2, low=-1.2, high=1.2)), _WIDE),
        Case("grid_sample", "border, one channel", partial(F.grid_sample, padding_mode="border", align_corners=True), lambda r: (r(2, 1, 6, 9), r(2, 9, 5, 2, low=-1.2, high=1.2)), _WIDE),
        *_layer("pad", "constant, cutting", _IMAGE, BIT_EXACT, ALL_DTYPES, pad=(-2, 3, 1, -1, 2, 0), value=1),
        *_layer("pad", "reflect", _IMAGE, BIT_EXACT, _NUMBERS, pad=(2, 3, 1, 0), mode="reflect"),
        *_layer("pad", "replicate", _VOLUME, BIT_EXACT, _NUMBERS, pad=(2, 3, 1, 0, 9, -1), mode="replicate"),
        *_layer("pad", "circular", _LINE, BIT_EXACT, ALL_DTYPES, pad=(41, 3), mode="circular"),
        *_layer("pixel_shuffle", "by 2", (2, 20, 5, 9), BIT_EXACT, ALL_DTYPES, upscale_factor=2),
        *_layer("pixel_shuffle", "wide", (1, 8, 3, 37), BIT_EXACT, ALL_DTYPES, upscale_factor=2),
        *_layer("pixel_unshuffle", "by 3", _IMAGE, BIT_EXACT, ALL_DTYPES, downscale_factor=3),
        Case("repeat", "with a new dimension", lambda x: x.repeat(2, 3, 1), lambda r: [r(21, 5).T], ALL_DTYPES, BIT_EXACT),
        Case("instance_norm", "affine", _instance_norm, lambda r: (r(*_IMAGE), r(19), r(19))),
        *_layer("instance_norm", "plain", _VOLUME),
        Case("instance_norm", "running statistics", partial(F.instance_norm, use_input_stats=False), lambda r: (r(*_LINE), r(19), r(19, low=1))),
        Case("prelu", "a slope for each channel", F.prelu, lambda r: (r(*_IMAGE), r(19)), FLOATS, BIT_EXACT),
        Case("prelu", "one slope, channels last", F.prelu, lambda r: (r.channels_last(*_IMAGE), r(1)), FLOATS, BIT_EXACT),
    ],
}

"""AWQ, as AutoAWQ and GPTQModel write it.

In the GEMM layout `qweight` is [inputs, words] and `qzeros` is [groups, words], with eight outputs
in each word. In the GEMV layout each output is a row, whose inputs or padded groups are packed.
"""

import torch
from torch import Tensor

from remotetensor.model.huggingface.deferred import evaluate
from remotetensor.model.huggingface.prequantized.groups import Grid, Groups, unpack, word_count
from remotetensor.model.huggingface.prequantized.layers import Checkpoint, Layer
from remotetensor.model.huggingface.prequantized.settings import (
    Settings,
    group_size_in,
    layout_in,
    one_of,
    unsupported,
    variants_in,
    within,
)
from remotetensor.weights.quantized.packing import FLOATS

_BITS, _PER_WORD = 4, 8
_ACTIVATIONS = ("act", "gelu_impl")
_AFTER_ACTIVATIONS = ("dense_4h_to_h", "down_proj", "fc_out", "c_proj")


def convert(checkpoint: Checkpoint, settings: Settings) -> None:
    if settings.get("backend") == "llm-awq":
        raise unsupported("its `backend` is 'llm-awq', whose layout is not supported")
    layout = layout_in(settings, ("version", "format", "checkpoint_format"), ("gemm", "gemv"))
    variants = variants_in(settings)
    for variant in variants:
        one_of(variant, "bits", [_BITS], _BITS)
    group_sizes = list(dict.fromkeys(group_size_in(variant, 128) for variant in variants))
    for layer in checkpoint.layers("qweight", "qzeros"):
        _convert(layer, group_sizes, layout == "gemm")
        layer.drop_unused_bias()
    for layer in checkpoint.layers("scales"):
        if layer.name.rpartition(".")[2] in _ACTIVATIONS:
            _fold_scales(checkpoint, layer)


def _convert(layer: Layer, group_sizes: list[int], is_gemm: bool) -> None:
    qweight, qzeros = (layer.take(part, [torch.int32], 2) for part in ("qweight", "qzeros"))
    scales = layer.take("scales", FLOATS, 2)
    unpacked = qweight.size(0), qweight.size(1) * _PER_WORD
    rows, cols = unpacked[::-1] if is_gemm else unpacked

    def shapes(grid: Grid) -> dict[str, tuple[int, ...]]:
        if is_gemm:
            return {"qzeros": (grid.groups, rows // _PER_WORD), "scales": (grid.groups, rows)}
        multiple = max(128 // grid.group_size, 1)
        words = -(-word_count(grid.groups, _BITS) // multiple) * multiple
        return {"qzeros": (rows, words), "scales": (rows, words * _PER_WORD)}

    grids = [Grid(rows, cols, _BITS, within(size, cols)) for size in group_sizes]
    grid = layer.grid_for(grids, shapes, qzeros=qzeros, scales=scales)

    def read() -> Groups:
        codes, factors, zeros = map(evaluate, (qweight, scales, qzeros))
        if is_gemm:
            return Groups(grid, _outputs_in(codes), factors.T, _outputs_in(zeros))
        if factors[:, grid.groups :].any():  # The padding hides a wrong size from the shapes.
            raise ValueError(f"it has more scales than groups of {grid.group_size} need")
        codes, zeros = unpack(codes, _BITS, cols), unpack(zeros, _BITS, grid.groups)
        if not (factors := factors[:, : grid.groups])[:, -1].any():
            raise ValueError(f"it has fewer scales than groups of {grid.group_size} need")
        return Groups(grid, codes, factors, zeros)

    layer.set_weight(grid, read, layer.is_transposed)


def _outputs_in(words: Tensor) -> Tensor:
    """A row for each output. A word holds its four even outputs, and then the odd ones."""
    fields = unpack(words.reshape(-1, 1), _BITS, _PER_WORD).view(len(words), -1, 2, 4)
    return fields.permute(1, 3, 2, 0).reshape(-1, len(words))


def _fold_scales(checkpoint: Checkpoint, activation: Layer) -> None:
    """AWQ divides an activation's results by these. Dividing the next weight does the same.

    That weight no longer has one scale for a block, and so is held as floats.
    """
    scales = evaluate(activation.take("scales", FLOATS, 1)).float()
    if not (scales.isfinite() & scales.reciprocal().isfinite()).all():
        raise activation.error("its scales are 0, or not finite")
    if (scales == 1).all():
        return
    parent = activation.name.rpartition(".")[0]
    for layer in (checkpoint.layer(f"{parent}.{name}") for name in _AFTER_ACTIVATIONS):
        if layer.has("weight"):
            weight = layer.take("weight", FLOATS, 2).float()
            if weight.size(0 if layer.is_transposed else 1) != len(scales):
                raise activation.error(f"its {len(scales)} scales do not fit {layer.name}")
            divisors = scales.unsqueeze(1) if layer.is_transposed else scales
            checkpoint.tensors[f"{layer.name}.weight"] = weight / divisors
            return
    raise activation.error("the layer that follows this scaled activation is not a known one")

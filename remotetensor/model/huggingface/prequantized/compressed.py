"""The integer weights of compressed-tensors, which llm-compressor writes.

The codes are signed. They are int8 in `weight`, or made unsigned and packed along the inputs in
`weight_packed`. A checkpoint that was saved dense has a float `weight`, rounded or still to round.
"""

import torch
from torch import Tensor

from remotetensor.model.huggingface.deferred import evaluate
from remotetensor.model.huggingface.prequantized.compressed_schemes import Scheme, Schemes
from remotetensor.model.huggingface.prequantized.groups import Grid, Groups, unpack, word_count
from remotetensor.model.huggingface.prequantized.layers import Checkpoint, Layer
from remotetensor.model.huggingface.prequantized.settings import Settings, within
from remotetensor.weights.quantized.packing import FLOATS

_INDICES = (torch.int32, torch.int64)
_ROUNDING_PARTS = {
    f"{rounded}_{factor}"
    for rounded in ("input", "output", "q", "k", "v")
    for factor in ("scale", "zero_point")
}


def convert(checkpoint: Checkpoint, settings: Settings) -> None:
    schemes, tensors = Schemes(settings), checkpoint.tensors
    is_rounded = settings.get("quantization_status") in ("compressed", "decompressed")
    for layer in checkpoint.layers("weight_packed", "weight_scale"):
        if is_rounded and layer.has("weight") and tensors[f"{layer.name}.weight"].dtype in FLOATS:
            for part in ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"):
                tensors.pop(f"{layer.name}.{part}", None)
        else:
            _convert(layer, schemes.of(layer))
    for key, tensor in list(tensors.items()):
        name, _, part = key.rpartition(".")
        if part == "weight" and (tensor.element_size() == 1 or not tensor.is_floating_point()):
            raise checkpoint.layer(name).error("its weight_scale is missing")
        if schemes.rounded and part in _ROUNDING_PARTS and not checkpoint.layer(name).wants(part):
            del tensors[key]
    schemes.warn_of_rounding()


def _convert(layer: Layer, scheme: Scheme) -> None:
    if is_packed := layer.has("weight_packed"):
        stored = layer.take("weight_packed", [torch.int32], 2)
        rows, cols = _declared_shape(layer)
    else:
        stored = layer.take("weight", [torch.int8, *FLOATS], 2)
        rows, cols = stored.shape
    grid = Grid(rows, cols, scheme.bits, within(scheme.group_size, cols))
    factors = (1, 1) if scheme.strategy == "tensor" else (rows, grid.groups)
    parts = {"weight_packed": stored} if is_packed else {}
    parts["weight_scale"] = scales = _as_matrix(layer.take("weight_scale", FLOATS))
    zeros = None
    if layer.has("weight_zero_point") or not scheme.is_symmetric:
        zeros = _as_matrix(layer.take("weight_zero_point", [torch.int8, torch.int32]))
        parts["weight_zero_point"] = zeros
    g_idx = None
    if layer.has("weight_g_idx") or (scheme.is_reordered and grid.groups > 1):
        parts["weight_g_idx"] = g_idx = layer.take("weight_g_idx", _INDICES, 1)
    has_packed_zeros = zeros is not None and zeros.dtype == torch.int32
    shapes = {
        "weight_packed": (rows, word_count(cols, grid.bits)),
        "weight_scale": factors,
        "weight_zero_point": (word_count(factors[0], grid.bits), factors[1])
        if has_packed_zeros
        else factors,
        "weight_g_idx": (cols,),
    }
    layer.grid_for([grid], lambda _: {part: shapes[part] for part in parts}, **parts)

    def read() -> Groups:
        points = None if zeros is None else evaluate(zeros)
        if points is not None:
            packed = points.dtype == torch.int32
            points = (
                unpack(points.T, grid.bits, factors[0]).T if packed else _unsigned(points, grid)
            )
            points = points.expand(rows, -1)
        order = None if g_idx is None else evaluate(g_idx)
        if order is not None and (order == -1).all() and not scheme.is_reordered:
            order = None  # As it was initialized.
        groups = Groups(grid, evaluate(stored), evaluate(scales).expand(rows, -1), points, order)
        if is_packed:
            return groups._replace(codes=unpack(groups.codes, grid.bits, cols))
        codes = _rounded(groups) if groups.codes.is_floating_point() else groups.codes
        return groups._replace(codes=_unsigned(codes, grid))

    layer.set_weight(grid, read)


def _declared_shape(layer: Layer) -> tuple[int, int]:
    shape = layer.take("weight_shape", _INDICES, 1)
    if len(shape) != 2 or min(sizes := evaluate(shape).tolist()) < 1:
        raise layer.error("its weight_shape is not that of a matrix")
    return sizes[0], sizes[1]


def _as_matrix(factors: Tensor) -> Tensor:
    return factors.reshape(-1, 1) if factors.dim() < 2 else factors


def _unsigned(signed: Tensor, grid: Grid) -> Tensor:
    unsigned = signed.view(torch.uint8) + grid.middle
    if int(unsigned.max()) >= 2**grid.bits:
        raise ValueError(f"its integers do not fit in {grid.bits} bits")
    return unsigned


def _rounded(dense: Groups) -> Tensor:
    """As compressed-tensors rounds them in each call: in the weight's dtype."""
    dense.check()
    if not dense.codes.isfinite().all():
        raise ValueError("its weight is not finite")
    groups, middle = dense.group_of_each_column(), dense.grid.middle
    steps = (dense.codes / dense.scales[:, groups]).nan_to_num_()
    if dense.zeros is not None:
        steps += dense.zeros[:, groups].to(steps.dtype) - middle
    return steps.clamp_(-middle, middle - 1).round_().to(torch.int8)

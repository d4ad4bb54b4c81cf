"""The work in each of ATen's operators. One that is not here runs on the host."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor.backend.npu.compiler.ir import Matmul, Work


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
"""Those that their schemas do not declare."""
FILLS = _names("""
    empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones
    new_full fill zero
""")
"""Their results do not depend on the values of their operands."""
RANDOM = _names("rand randn rand_like randn_like randint normal uniform bernoulli exponential")
REARRANGEMENTS = _names("cat stack _to_copy constant_pad_nd repeat")
"""Their consumers read the operands where they lie."""
LOOKUPS = _names("embedding index_select index gather")
INSERTIONS = _names("copy index_copy index_put")
CLAMPS = _names("relu hardtanh leaky_relu _prelu_kernel clamp clamp_min clamp_max threshold")
SCALES = _names("add sub rsub mul div neg")
BATCH_NORMS = _names("native_batch_norm _native_batch_norm_legit_no_training")

# The index of the left operand. The right one follows it.
_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "_int_mm": 0}
_MATMULS |= {"addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
_FUNCTIONS = _names("""
    gelu silu mish sigmoid tanh exp exp2 expm1 log log2 log10 log1p erf erfc erfinv sqrt rsqrt
    reciprocal sin cos tan asin acos atan atan2 sinh cosh elu celu softplus logit hardswish
    hardsigmoid glu log_sigmoid_forward polar cumsum cumprod grid_sampler_2d grid_sampler_3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""")
_COPIES = _names("""
    clone flip roll tril triu im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle
    masked_fill where floor_divide slice_scatter select_scatter scatter scatter_add scatter_reduce
    index_add index_fill upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d replication_pad3d
""")
_NORMS = _names("native_layer_norm native_group_norm _fused_rms_norm var std var_mean std_mean")
_SOFTMAXES = _names("_softmax _safe_softmax _log_softmax logsumexp topk sort histc")
_REDUCTIONS = _names("""
    sum nansum mean prod amax amin aminmax max min argmax argmin any all count_nonzero
    linalg_vector_norm
""")
_POOLS = _names("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d")
_ADAPTIVE_POOLS = _names("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d")


def multiplied(name: str, args: Sequence[Any]) -> Sequence[Tensor]:
    """The operands that go through the array."""
    if name in _MATMULS:
        return args[_MATMULS[name] :][:2]
    return args[:2] if name in ("convolution", "_grouped_mm") else ()


def shares_read(name: str, args: Sequence[Any]) -> dict[int, float]:
    """By `id`, the operands that are read only in part."""
    if name.startswith("_embedding_bag"):
        return {id(args[0]): args[1].numel() / max(len(args[0]), 1)}
    if name == "_grouped_mm" and (args[0].dim(), args[1].dim()) == (2, 3):
        # The experts that the tokens are expected to choose, if each chooses at random.
        return {id(args[1]): 1 - (1 - 1 / max(len(args[1]), 1)) ** len(args[0])}
    return {}


def work_in(name: str, operator: Any, args: Sequence[Any], result: Tensor) -> Work | None:
    size = result.numel()
    if name in _MATMULS:
        return Work((_matmul(*multiplied(name, args)),), tasks=1)
    if name == "convolution":
        return Work((_convolution(args, result),), tasks=1)
    if name == "_grouped_mm":
        rows = math.prod(result.shape[:-1])
        return Work((Matmul(1, rows, result.size(-1), args[0].size(-1)),), tasks=1)
    if name.startswith("_scaled_dot_product"):
        return _attention(*args[:3])
    if name.startswith("_embedding_bag"):
        return Work(arithmetic=args[1].numel() * args[0].size(1), tasks=1)
    if name in _FUNCTIONS or (name == "pow" and not _is_small_power(args[1])):
        return Work(functions=size, tasks=1)
    if name in _NORMS or (name == "native_batch_norm" and args[5]):  # It takes statistics.
        return Work(norms=args[0].numel(), tasks=1)
    if name in _SOFTMAXES:
        return Work(softmaxes=args[0].numel(), tasks=1)
    if name in _POOLS:
        sides = args[0].shape[-3 if "3d" in name else -2 :]
        window = math.prod(map(min, itertools.cycle(args[1]), sides))
        return Work(arithmetic=size * window, tasks=1)
    if name in _ADAPTIVE_POOLS or (name in _REDUCTIONS and _pools_an_image(args)):
        return Work(arithmetic=max(args[0].numel(), size), tasks=1)
    if name in _REDUCTIONS:
        return Work(norms=args[0].numel() / 2, tasks=1)  # A norm is two reductions.
    is_simple = any(name in names for names in (_COPIES, LOOKUPS, INSERTIONS, CLAMPS, BATCH_NORMS))
    if is_simple or name in RANDOM or torch.Tag.pointwise in operator.tags:
        return Work(arithmetic=size)
    return None


def _matmul(left: Tensor, right: Tensor) -> Matmul:
    rows = left.size(-2) if left.dim() > 1 else 1
    cols = right.size(-1) if right.dim() > 1 else 1
    return Matmul(math.prod(left.shape[:-2]), rows, cols, left.size(-1))


def _convolution(args: Sequence[Any], result: Tensor) -> Matmul:
    image, filters, transposed, groups = args[0], args[1], args[6], args[8]
    channels, rest = filters.size(0) // groups, math.prod(filters.shape[1:])
    if transposed:  # Each position of the input adds to a window of the result.
        return Matmul(groups, image.numel() // filters.size(0), rest, channels)
    return Matmul(groups, result.numel() // filters.size(0), channels, rest)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Work:
    """A static graph computes the masked scores too."""
    heads, queries, keys = math.prod(query.shape[:-2]), query.size(-2), key.size(-2)
    matmuls = (
        Matmul(heads, queries, keys, key.size(-1)),
        Matmul(heads, queries, value.size(-1), keys),
    )
    return Work(matmuls, softmaxes=heads * queries * keys, tasks=3)


def _is_small_power(exponent: object) -> bool:
    return isinstance(exponent, int | float) and exponent in (2, 3)


def _pools_an_image(args: Sequence[Any]) -> bool:
    return len(args) > 1 and isinstance(args[1], list) and len(args[1]) > 1

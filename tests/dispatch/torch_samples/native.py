"""Which of op_db's operators must run in our kernels."""

import torch

from remotetensor import backend

from .databases import OPERATORS

_OTHER_NAMES = """
    __radd__ __rand__ __rdiv__ __rmatmul__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__
    multi_head_attention_forward true_divide zero_
"""

_FLOATS_ONLY = """
    addmm addmv addbmm baddbmm addr dot mv mm bmm matmul __rmatmul__ linear conv1d conv2d
    avg_pool2d max_pool2d addcmul hardtanh conv_transpose1d conv_transpose2d
    conv3d avg_pool1d avg_pool3d max_pool1d max_pool3d interpolate
"""

# Variants that are another computation, and operators that run no kernel on these samples.
_WITHOUT_KERNELS = (
    "norm.nuc",
    "nn.functional.dropout",
    "nn.functional.conv_transpose3d",
    "contiguous",
    "multinomial",
)

# Why some samples of an operator go to torch. Every sample of the others must be native.
PARTLY_NATIVE = {
    **dict.fromkeys(["all", "any"], "an empty list of dimensions"),
    **dict.fromkeys(["cat", "stack", "std", "var", "group_norm", "rms_norm"], "empty inputs"),
    **dict.fromkeys(["gather", "index_select", "index_copy"], "0-d inputs and empty indices"),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d"], "dilation, and gaps between taps"),
    **dict.fromkeys(["sort", "argsort", "topk"], "stable sorts, short rows and 0-d inputs"),
    **dict.fromkeys(["scatter", "take_along_dim"], "0-d inputs, and empty or int32 indices"),
    **dict.fromkeys(["repeat", "pixel_shuffle", "pixel_unshuffle"], "empty inputs and results"),
    **{f"{x}avg_pool{n}d": "empty inputs" for x in ("", "adaptive_") for n in (1, 3)},
    **{f"{x}max_pool{n}d": "return_indices" for x in ("", "adaptive_") for n in (1, 2, 3)},
    "add": "bools scaled by alpha",
    "addbmm": "in place, an input that torch resizes",
    "addr": "an alpha of zero",
    "batch_norm": "empty inputs, and training in half types",
    "embedding": "max_norm",
    "embedding_bag": "max_norm",
    "grid_sample": "volumes, reflection, and modes other than bilinear",
    "instance_norm": "training",
    "linalg_norm": "matrix norms",
    "multi_head_attention_forward": "dropout and padding",
    "pad": "widths that cut off everything, and negative circular ones",
    "prelu": "empty inputs",
    "prod": "empty inputs and 8-bit results",
    "round": "empty inputs with decimals, and torch.special.round, which rejects integers",
    "scaled_dot_product_attention": "dropout, and a query that is broadcast",
}


def short_name(op):
    name = op.name.removeprefix("nn.functional.")
    return {"linalg.vector_norm": "vector_norm", "linalg.norm": "linalg_norm"}.get(name, name)


def has_kernel(op, dtype):
    name = short_name(op)
    if op.full_name.startswith(_WITHOUT_KERNELS):
        return False
    if name in ("sort", "argsort", "topk", "grid_sample"):
        return dtype in backend.native.operations()[name]
    if name.startswith("logical_"):
        return dtype == torch.bool
    if dtype == torch.bool and name in ("square", "clamp_min", "clamp_max"):
        return False
    return dtype.is_floating_point or name not in _FLOATS_ONLY.split()


_NAMES = {*backend.native.operations(), *_OTHER_NAMES.split()}
NATIVE_OPERATORS = [op for op in OPERATORS if short_name(op) in _NAMES]
OTHER_OPERATORS = [op for op in OPERATORS if short_name(op) not in _NAMES]

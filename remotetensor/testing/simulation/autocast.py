"""Autocast on a simulated device, by CUDA's lists in ATen/autocast_mode.h."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.dispatch.call_info import CallInfo, Function
from remotetensor.testing.simulation.accelerator import Accelerator

# Each list also has the functions that reach its operators from C++, as `cross_entropy_loss` does.
_LOWER = """
    convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    prelu addmm addmv addr matmul rmatmul linalg_matmul einsum mm mv linalg_vecdot linear addbmm
    baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm
    gru rnn_tanh rnn_relu scaled_dot_product_attention
"""
_FLOAT32 = """
    acos arccos asin arcsin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rdiv rsqrt sinh
    tan pow rpow square softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm
    nuclear_norm cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss_nd
    cross_entropy_loss hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp ctc_loss
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest_exact1d
    upsample_nearest_exact2d upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d upsample_bicubic2d_aa
    special_expm1 special_log1p special_erfinv special_logsumexp
"""
_FLOAT32_UNLESS_GIVEN = """
    prod softmax log_softmax cumprod cumsum sum norm linalg_norm linalg_vector_norm
    linalg_matrix_norm special_softmax special_log_softmax
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
    inner
"""
_LISTS = {
    name: names
    for names in (_LOWER, _FLOAT32, _FLOAT32_UNLESS_GIVEN, _WIDEST)
    for name in names.split()
}


def is_composite(function: Function) -> bool:
    """Whether it is one of `F`'s Python functions, whose inner calls are each cast on their own."""
    return getattr(function, "__globals__", None) is vars(F)


def _mapped(value: Any, cast: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, cast) for item in value)
    return cast(value) if isinstance(value, Tensor) else value


def with_casts(devices: Accelerator, call: CallInfo[Tensor], low: torch.dtype) -> CallInfo[Tensor]:
    if call.name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
            "Use binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss."
        )
    names = _LISTS.get(call.name)
    if names is None or call.is_in_place or call.kwargs.get("out") is not None:
        return call

    def is_eligible(x: Tensor) -> bool:
        is_narrow = x.is_floating_point() and x.dtype != torch.float64
        return is_narrow and devices.place_of(x) is not None

    dtype = low if names is _LOWER else torch.float32
    if names is _WIDEST and all(x.dtype == low for x in filter(is_eligible, call.operands)):
        return call
    given = (x for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.dtype))
    if names is _FLOAT32_UNLESS_GIVEN and any(given):
        return call

    def cast(x: Tensor) -> Tensor:
        if x.dtype == dtype or not is_eligible(x):
            return x
        casts, key = devices.selection.casts, (id(x), dtype)
        if key in casts:
            return casts[key][1]
        result: Tensor = devices.run(CallInfo(Tensor.to, (x, dtype), None), [devices.place_of(x)])
        # A weight is cast once, or autograd would hold a copy for each step of a loop.
        is_weight = result.requires_grad and x.is_leaf and x.dtype == torch.float32
        if is_weight and torch.is_autocast_cache_enabled():
            casts[key] = x, result
        return result

    kwargs = {key: _mapped(value, cast) for key, value in call.kwargs.items()}
    return CallInfo(call.function, _mapped(tuple(call.args), cast), kwargs)

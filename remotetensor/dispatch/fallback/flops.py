"""Counts the multiply-adds of a call that falls back from a mapped device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.tensors import tree_map_only
from remotetensor.dispatch.call_info import CallInfo

aten = torch.ops.aten

# Only these are worth a rehearsal.
_MATMULS = frozenset(
    """
    linear linear_cross_entropy matmul rmatmul imatmul linalg_matmul chain_matmul mm bmm addmm
    baddbmm addbmm int_mm scaled_mm mv addmv dot vdot tensordot linalg_multi_dot linalg_vecdot inner
    matrix_power linalg_matrix_power einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d conv_tbc convolution convolution_backward scaled_dot_product_attention
    scaled_dot_product_attention_math scaled_dot_product_flash_attention_for_cpu
    native_multi_head_attention multi_head_attention_forward lstm lstm_cell gru gru_cell rnn_tanh
    rnn_tanh_cell rnn_relu rnn_relu_cell
    """.split()  # noqa: SIM905
)

# Those that torch's counter lacks, from the shapes of their operands.
_FORMULAS: dict[Any, Callable[..., int]] = {
    **dict.fromkeys([aten.mv, aten.dot, aten.vdot], lambda a, *_: math.prod(a)),
    **dict.fromkeys([aten.addmv, aten.addmv_], lambda _, a, *__: math.prod(a)),
    **dict.fromkeys(
        [aten.addmm_, aten.baddbmm_, aten.addbmm, aten.addbmm_],
        lambda _, a, b, *__: math.prod(a) * b[-1],
    ),
}


def multiply_adds(call: CallInfo[Tensor]) -> int:
    """By torch's count, on a rehearsal without data. Zero if torch cannot rehearse the call."""
    if call.name in ("grouped_mm", "scaled_grouped_mm"):
        return _grouped(call.operands)
    if call.name == "bilinear":
        first, _, weight, *_ = call.operands
        return first.shape[:-1].numel() * weight.numel()
    if call.name not in _MATMULS:
        return 0
    from torch.utils.flop_counter import FlopCounterMode  # It takes a second to import.

    formulas = {operator: _as_flops(formula) for operator, formula in _FORMULAS.items()}
    try:
        args, kwargs = tree_map_only(Tensor, _without_data, (call.args, call.kwargs))
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter, torch.no_grad():
            call.function(*args, **kwargs)
    except RuntimeError:
        return 0
    return int(counter.get_total_flops()) // 2


def _as_flops(formula: Callable[..., int]) -> Callable[..., int]:
    return lambda *shapes, **_: 2 * formula(*shapes)


def _without_data(tensor: Tensor) -> Tensor:
    is_sizes = tensor.dtype == torch.int64 and tensor.dim() == 1  # Such as a packed sequence's.
    return tensor if is_sizes else torch.empty_like(tensor, device="meta")


def _grouped(operands: Sequence[Tensor]) -> int:
    """A mixture of experts' matmul. Offsets cut a matrix into groups, and may leave some of it."""
    a, b = [x for x in operands if x.dim() > 1][:2]
    rows, depth, columns = a.size(-2), a.size(-1), b.size(-1)
    offsets = next((x for x in operands if x.dtype == torch.int32), None)
    if offsets is None:
        return len(a) * rows * depth * columns
    used = int(offsets[-1]) if len(offsets) else 0
    if b.dim() == 3:
        return used * depth * columns
    return rows * used * (depth if a.dim() == 3 else columns)

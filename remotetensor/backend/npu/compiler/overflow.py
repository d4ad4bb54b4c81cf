"""Finds where a call's numbers first leave the range of float16."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_LARGEST = torch.finfo(torch.float16).max


def is_out_of_range(operands: Iterable[object]) -> bool:
    return any(_magnitude(operand) >= _LARGEST for operand in operands)


def _magnitude(operand: object) -> float:
    if isinstance(operand, int | float):
        return abs(operand) if math.isfinite(operand) else 0
    # A placeholder is a subclass, and has no values.
    is_plain = type(operand) in (Tensor, torch.nn.Parameter)
    if not (is_plain and isinstance(operand, Tensor) and operand.is_floating_point()):
        return 0
    if operand.numel() == 0 or operand.is_meta or operand.layout != torch.strided:
        return 0
    low, high = (float(bound) for bound in torch.aminmax(operand))
    if math.isfinite(high - low):
        return max(high, -low)
    # An infinity is a mask's, unless it is float16's own overflow.
    infinity = math.inf if operand.dtype == torch.float16 else 0.0
    return float(operand.nan_to_num(0.0, infinity, 0.0).abs().max())

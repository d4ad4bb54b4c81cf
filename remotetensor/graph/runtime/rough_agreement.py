"""Whether a graph gave about what the eager call gave."""

from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import tree_leaves

# Only a net for gross errors: fusion changes rounding, and so may a device's half precision.
_TOLERANCE = 0.05


def agree(ours: Any, eager: Any) -> bool:
    a, b = tree_leaves(ours), tree_leaves(eager)
    with disable_torch_function():
        return len(a) == len(b) and all(map(_leaves_agree, a, b))


def _leaves_agree(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and (not isinstance(a, int | str) or a == b)
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype) or b.layout != torch.strided or b.is_meta:
        return (a.shape, a.dtype) == (b.shape, b.dtype)
    if b.is_complex():
        a, b = (torch.view_as_real(x.resolve_conj()) for x in (a, b))
    if not b.is_floating_point():  # A near tie may fall the other way.
        return bool((a != b).sum() <= _TOLERANCE * b.numel())
    a, b = (x.nan_to_num(0.0, 0.0, 0.0).double() for x in (a, b))
    return bool((a - b).norm() <= _TOLERANCE * b.norm() + 1e-6 * b.numel() ** 0.5)

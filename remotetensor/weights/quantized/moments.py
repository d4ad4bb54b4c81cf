"""Turns the moments of a matrix's inputs into what the quantizer minimizes.

An error e in a row of weights costs e @ moments @ e. The moments come from a sample, often of
random tokens, so they are tempered. The constants were chosen on held-out text, for four models.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from remotetensor.core.tensor import RemoteTensor
from remotetensor.weights.quantized.packing import BLOCK_COLS, by_block

Moments = Tensor | Sequence[Tensor | None] | None
"""A list has those of each expert. As a tensor, they could be taken for one matrix of moments."""

# Added to each column's importance, of which 1 is typical: other inputs may use the idle ones.
_FLOOR = 0.3
# By then a column is as exact as bfloat16 scales allow.
_CEILING = 1000.0
# Correlations are divided by 1 + this. Most of them are chance, unless the sample is very large.
_DAMPING = 0.75


class Objective(NamedTuple):
    """The arguments of `quantize_rows`, as QuantizeTask in csrc/common/quantized_tasks.h has it."""

    importance: Tensor | None = None
    order: Tensor | None = None
    feedback: Tensor | None = None


def for_each_matrix(moments: Moments, shape: torch.Size, label: str) -> list[Tensor | None]:
    """Checked and plain, for a weight of the shape [rows, cols] or [experts, rows, cols]."""

    def checked(given: Any) -> Tensor | None:
        plain = given.to_torch() if isinstance(given, RemoteTensor) else given
        if plain is not None:
            _check(plain, shape[-1], label)
        return plain

    count = shape[:-2].numel()
    if len(shape) == 2 or not isinstance(moments, list | tuple):
        return [checked(moments)] * count
    if len(moments) != count:
        raise ValueError(
            f"cannot quantize {label}: it has {count} experts, and `moments` lists {len(moments)}"
        )
    return list(map(checked, moments))


def _check(moments: object, cols: int, label: str) -> None:
    if not isinstance(moments, Tensor) or not moments.is_floating_point():
        given = moments.dtype if isinstance(moments, Tensor) else type(moments).__name__
        raise TypeError(f"cannot quantize {label}: `moments` is {given}, not a float tensor")
    if moments.shape not in ((cols,), (cols, cols)):
        raise ValueError(
            f"cannot quantize {label}: it has {cols} inputs, so the shape of `moments` is "
            f"({cols},) or ({cols}, {cols}), not {tuple(moments.shape)}"
        )
    extremes = torch.stack(moments.detach().aminmax()).float()
    if not extremes.isfinite().all() or (_squares(moments) < 0).any():
        raise ValueError(
            f"cannot quantize {label}: `moments` holds NaN, infinity or a negative mean square"
        )


def objective_of(moments: Tensor, with_feedback: bool) -> Objective:
    """The moments are plain, float32 and on the host."""
    # Unlike the mean square, this is not swayed by one huge column. Nor is it 0 if most are idle.
    typical = float(_squares(moments).double().sqrt().mean())
    if typical == 0:
        return Objective()
    importance = _squares(moments) / typical / typical + _FLOOR
    weighted = Objective(importance.clamp(max=_CEILING))
    if moments.dim() == 1 or not with_feedback:
        return weighted

    # With moments = L @ L.T, the cost is a sum of squares, each of one column's error plus shares
    # of the later ones'. So rounding goes backwards, and each column cancels what it can (GPTQ).
    order = _lightest_first(importance)
    damped = moments[order.unsqueeze(1), order].div_(typical).div_(typical * (1 + _DAMPING))
    damped.diagonal().copy_(importance[order])
    lower, failed = torch.linalg.cholesky_ex(damped)
    del damped
    if failed:  # No inputs have such moments.
        return weighted
    roots = lower.diagonal().clone()
    feedback = lower.div_(roots).mT.flip(0, 1).contiguous()
    return Objective(roots.square().clamp(max=_CEILING).flip(0), order.flip(0), feedback)


def _squares(moments: Tensor) -> Tensor:
    return moments if moments.dim() == 1 else moments.diagonal()


def _lightest_first(importance: Tensor) -> Tensor:
    """The columns in order within each block, and the blocks in order."""
    blocks = by_block(importance.unsqueeze(0))[0]
    ranking = blocks.sum(1).argsort(stable=True)
    order = blocks.argsort(dim=1, stable=True)[ranking] + BLOCK_COLS * ranking.unsqueeze(1)
    return order[order < len(importance)]

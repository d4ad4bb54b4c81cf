"""What every gradient formula needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import saved_tensors_are_hooked


def formulas_are_safe() -> bool:
    # Checkpointing hooks the saved tensors and pairs those of two passes by position. Ours are
    # not in torch's order, and one of the passes may run in torch.
    return not (saved_tensors_are_hooked() or torch.is_inference_mode_enabled())


def as_output(result: Tensor) -> Tensor:
    """A fallback may give a view, and a Function's output must not be one to be writable."""
    return result.detach()


def without_autocast(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """The forward pass ran without it, and torch's own backward kernel would ignore it."""

    def run(ctx: Any, grad: Tensor) -> Any:
        with torch.autocast("cpu", enabled=False):
            return backward(ctx, grad)

    return run

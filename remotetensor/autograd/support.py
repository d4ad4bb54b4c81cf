"""What every gradient formula needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from remotetensor.torch_internals import is_view


def as_output(result: Tensor) -> Tensor:
    """A fallback may give a view, and a Function's output must not be one to be writable."""
    return result.detach() if is_view(result) else result


def without_autocast(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """The forward pass ran without it, and torch's own backward kernel would ignore it."""

    def run(ctx: Any, grad: Tensor) -> Any:
        with torch.autocast("cpu", enabled=False):
            return backward(ctx, grad)

    return run

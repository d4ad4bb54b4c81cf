"""Our matmuls for plain tensors. They give plain results, and reach no user's handler."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.dispatch.kernels import kernel


def _natively(name: str, in_torch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    ours = kernel(name, name)

    def run(*args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = NotImplemented if kwargs else ours(*args)
        if result is NotImplemented:
            return in_torch(*args, **kwargs)
        result.__class__ = Tensor
        return result

    return run


mm = _natively("mm", torch.mm)
addmm = _natively("addmm", torch.addmm)
linear = _natively("linear", F.linear)

"""Changes the form of a weight, and not which Python object it is."""

from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import PARAMETER_FLAG, swap_contents
from remotetensor.core.interrupts import uninterrupted
from remotetensor.core.tensor import TRAINABLE_FLAG


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    ours = {PARAMETER_FLAG, TRAINABLE_FLAG, *getattr(type(tensor), "own_names", tuple)()}
    return {name: value for name, value in vars(tensor).items() if name not in ours}


def standing_in(new: Tensor, old: Tensor) -> Tensor:
    """Gives a tensor that nobody else holds the attributes of `old`, and makes it a Parameter if
    that is one."""
    if isinstance(old, torch.nn.Parameter):
        if type(new) is Tensor:
            new.__class__ = torch.nn.Parameter
        elif type(new) is not torch.nn.Parameter:
            setattr(new, PARAMETER_FLAG, True)
    vars(new).update(user_attributes(old))
    return new


def copy_gradient(old: Tensor, new: Tensor) -> None:
    """If `new` can have it, and has none yet."""
    with disable_torch_function():
        grad = old.grad if old.is_leaf and new.is_leaf and new.requires_grad else None
        if grad is not None and grad.shape == new.shape and new.grad is None:
            new.grad = grad.to(new.device, new.dtype, copy=True)


def become(old: Tensor, new: Tensor) -> None:
    """Turns `old` into `new`, which is used up, for every module and optimizer that holds it."""
    copy_gradient(old, new)
    swap_contents(old, standing_in(new, old))


def become_at_once(old: Tensor, new: Tensor, **left_behind: Any) -> None:
    """As `become`, which Ctrl-C could leave half done. The old contents get these attributes."""

    def swap() -> None:
        swap_contents(old, standing_in(new, old))
        vars(new).update(left_behind)

    copy_gradient(old, new)  # On the caller's stream.
    uninterrupted(swap)

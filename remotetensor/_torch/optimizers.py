"""Where torch's optimizers pass from a parameter group to its arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from remotetensor._torch.lookup import private

Group = dict[str, Any]
Gather = Callable[[Group], Any]

_GATHER = "_init_group"
"""`step` calls it on each group, after the closure. It makes state, and lists what to update."""


_FOREACH = "Updating a GPU's tensors together"
_foreach_types = private("torch.optim.optimizer._foreach_supported_types", _FOREACH, [])
_clips_together = private(
    "torch.nn.utils.clip_grad._has_foreach_support", _FOREACH, lambda *_, **__: False
)


def admit_to_foreach(kind: type[Tensor]) -> None:
    """On a GPU, optimizers and gradient clipping then take its tensors together, as plain ones."""
    if kind in _foreach_types:
        return
    _foreach_types.append(kind)  # Optimizers never do so on the CPU.

    # Clipping has a list of types too, but that one counts on the CPU as well.
    def has_foreach_support(tensors: list[Tensor], device: torch.device) -> Any:
        others = tensors if device.type == "cpu" else [x for x in tensors if type(x) is not kind]
        return _clips_together(others, device)

    vars(clip_grad)["_has_foreach_support"] = has_foreach_support


def home_of_step(optimizer: Optimizer) -> str | None:
    """The module of torch.optim whose code is all that its `step` runs, if there is one."""
    step: Any = type(optimizer).step
    while hasattr(step, "__wrapped__") and _home(step).startswith("torch.optim."):
        step = step.__wrapped__
    gather: Any = getattr(optimizer, _GATHER, None)
    # The first torch.compile wraps it for good.
    while hasattr(gather, "__wrapped__") and _home(gather).startswith("torch._dynamo."):
        gather = gather.__wrapped__
    return _home(step) if _home(step) == _home(gather) else None


def _home(function: object) -> str:
    """Not `__module__`, which a wrapper copies."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def intercepting(optimizer: Optimizer, take: Callable[[Group, Gather], Group]) -> Any:
    """A stand-in for the `self` of one `step`. Torch updates what `take` leaves of each group.

    `take` is also given a function that has torch make a group's missing state. If torch no longer
    has the private method, `take` is never called.
    """

    def gather(group: Group, *lists: list[Any]) -> Any:
        own = getattr(optimizer, _GATHER)
        return own(take(group, lambda part: own(part, *([] for _ in lists))), *lists)

    return _StandIn(optimizer, gather)


class _StandIn:
    """Hooks see it among the arguments, so in all else it is the optimizer."""

    def __init__(self, optimizer: Optimizer, gather: Callable[..., Any]) -> None:
        object.__setattr__(self, "parts", (optimizer, gather))

    def __getattribute__(self, name: str) -> Any:
        optimizer, gather = object.__getattribute__(self, "parts")
        return gather if name == _GATHER else getattr(optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "parts")[0], name, value)

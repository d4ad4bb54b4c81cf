"""What a write to a wrapped weight is for, which decides whether it may be rounded."""

import copy
import dataclasses
import enum
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.tensors import foreach_copy
from remotetensor.dispatch.call_info import CallInfo

_OVERWRITING = (torch.ops.aten.copy_, foreach_copy, torch.ops.aten.fill_)


class Write(enum.Enum):
    UPDATE = enum.auto()
    """Arithmetic on the old values, or a write to a part of them."""
    OVERWRITE = enum.auto()
    """New values for all of it, which may have been computed from the old ones."""
    LOAD = enum.auto()
    """The same, by `load_state_dict`."""

    @staticmethod
    def by(call: CallInfo[Tensor]) -> "Write":
        operator: Any = call.function
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        overwrites = is_random or call.is_collective or operator.overloadpacket in _OVERWRITING
        return Write.OVERWRITE if overwrites else Write.UPDATE


Overflow = Callable[[Tensor, Tensor], Tensor | None]
"""Given a resident weight and its wider form, offloads that if the budget has no room for it."""


@dataclasses.dataclass
class Widening:
    """How the weights of one model widen. They all share it."""

    overflow: Overflow | None = None
    has_warned: bool = False

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Widening":
        return Widening(copy.copy(self.overflow), self.has_warned)

    def warn(self) -> None:
        if not self.has_warned:
            warnings.warn(
                "a quantized weight was given an update that rounding would lose. It now has a "
                "wider format or is float, as any other that needs it will be. "
                "rt.accelerate(model, weights=...) rounds such weights and makes them small again",
                stacklevel=1,
            )
        self.has_warned = True

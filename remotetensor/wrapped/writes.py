"""What a write to a wrapped weight is for, which decides whether it may be rounded."""

import enum
import warnings
from typing import Any

import torch

_COPIES = (torch.ops.aten.copy_, torch.ops.aten._foreach_copy_)


class Write(enum.Enum):
    UPDATE = enum.auto()
    """Arithmetic on the old values, or a write to a part of them."""
    OVERWRITE = enum.auto()
    """New values for all of it, which may have been computed from the old ones."""
    LOAD = enum.auto()
    """The same, by `load_state_dict`."""

    @staticmethod
    def by(operator: Any) -> "Write":
        overwrites = operator.overloadpacket in _COPIES or operator.namespace == "c10d"
        return Write.OVERWRITE if overwrites else Write.UPDATE


class WideningNotice:
    """The weights of a model share one, so that it is given once."""

    given = False

    def give(self) -> None:
        if not self.given:
            warnings.warn(
                "a quantized weight was given an update that rounding would lose. It now has a "
                "wider format or is float, as any other that needs it will be. "
                "rt.accelerate(model, weights=...) rounds such weights and makes them small again",
                stacklevel=1,
            )
        self.given = True

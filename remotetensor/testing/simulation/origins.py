"""Where each tensor was made. That is noted on its storage, so a view tells of its base."""

import os
import sys
import types
from collections.abc import Iterable

import torch
from torch import Tensor

from remotetensor._torch.devices import storage_of

_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INTERNAL = (os.path.dirname(torch.__file__) + os.sep, _OWN_FOLDER + os.sep)
_ORIGIN = "rt_origin"


def _users_line() -> str:
    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "torch's own code"


def note(results: Iterable[Tensor], operands: Iterable[Tensor] = ()) -> None:
    """For the results of a call, apart from those that share an operand's memory."""
    new = [x for x in map(storage_of, results) if x is not None and _ORIGIN not in vars(x)]
    if new:
        older, line = set(map(storage_of, operands)), _users_line()
        for storage in new:
            if storage not in older:
                vars(storage)[_ORIGIN] = line


def is_noted(tensor: Tensor) -> bool:
    return hasattr(storage_of(tensor), _ORIGIN)


def describe(tensor: Tensor) -> str:
    line = getattr(storage_of(tensor), _ORIGIN, None)
    made = f"at {line}" if line else "before the simulation, or by torch.Tensor(...)"
    shape = "nested" if tensor.is_nested else list(tensor.shape)
    return f"{str(tensor.dtype).removeprefix('torch.')} {shape}, made {made}"

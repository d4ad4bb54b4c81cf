"""Warns at the user's line, however many of our calls and torch's lie in between."""

import sys
import warnings
from types import FrameType

_LIBRARIES = ("remotetensor", "torch")
_MOST_NAMES = 4


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def warn_at_caller(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)

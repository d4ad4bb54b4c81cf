"""Warns at the user's line, however many of our calls and torch's lie in between."""

import sys
import warnings
from types import FrameType

_LIBRARIES = ("remotetensor", "torch")


def warn_at_caller(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)

"""When a call that `generate` makes, and that no graph serves, is worth a trace.

The first `generate` pays for every kind of call that it makes, since later ones will make them too.
After that a new kind of step is traced at once, and a call between steps only if it keeps coming.
"""

import math
import sys
import types

# So many misses, each within so many steps of the last, show a new kind of step. Two may precede
# the steps of any `generate`: the prompt, and the step whose cache holds one token.
_RUN, _NEAR = 3, 4

# So many of a module's calls are traced at first sight: those two, and a step.
_FIRST_TRACES = 3

# So many eager calls lose what a trace costs. Both grow with the number of operations.
_BREAK_EVEN = 64

# Fewer do if they are long: fusion is taken to save this share of any call's time.
_LEAST_GAIN = 0.1


def is_generating() -> bool:
    """Whether a `generate` of the transformers library is among the callers."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        is_named = frame.f_code.co_name == "generate"
        if is_named and str(frame.f_globals.get("__name__")).startswith("transformers."):
            return True
        frame = frame.f_back
    return False


class Progress:
    """That of a whole model."""

    def __init__(self) -> None:
        self.step = 0
        """It advances when some module is called again, so an encoder sees the decoder's steps."""
        self.is_warm = False
        """Whether `generate` has come to use some graph a second time."""


class Schedule:
    """That of one module."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._called = self._missed = self._run = self._waits = self._traces = 0
        self._waited, self._trace_seconds = 0.0, math.inf

    def note_call(self) -> None:
        progress = self._progress
        self._called = progress.step = progress.step + (self._called == progress.step)

    def note_miss(self) -> bool:
        """Whether it is a stray one, between steps that graphs serve."""
        step = self._progress.step
        self._run = self._run + 1 if step - self._missed <= _NEAR else 1
        self._missed = step
        return self._run < _RUN

    def note_trace(self, seconds: float) -> None:
        self._run, self._trace_seconds = 0, seconds
        self._traces += 1

    def note_wait(self, seconds: float) -> None:
        self._waits += 1
        self._waited += seconds

    def note_reuse(self) -> None:
        self._progress.is_warm = self._progress.is_warm or is_generating()

    def take_turn(self) -> bool:
        """Whether a stray miss may be traced. If so, the next one waits anew."""
        has_lost = self._waits >= _BREAK_EVEN or self._waited * _LEAST_GAIN > self._trace_seconds
        is_first = not self._progress.is_warm and self._traces < _FIRST_TRACES
        if is_due := has_lost or is_first:
            self._waits, self._waited = 0, 0.0
        return is_due

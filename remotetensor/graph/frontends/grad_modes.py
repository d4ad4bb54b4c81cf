"""What recorded code does about gradients: the modes that it reads and sets, and custom Functions.

None of that reaches `__torch_function__`, so it is seen through Python's profiling hook.
"""

import dataclasses
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch

from remotetensor._torch.custom_functions import (
    APPLY_CODE,
    apply_in_python,
    forwards_without_apply,
)
from remotetensor._torch.modes import forward_gradients_enabled
from remotetensor.graph.ir.dag import Dag

_NO_GRAD = {torch.no_grad.__enter__.__code__: 1, torch.no_grad.__exit__.__code__: -1}
_INFERENCE_MODE = torch.inference_mode.__enter__.__code__


@dataclasses.dataclass
class Application:
    """A call of a custom `autograd.Function`."""

    function: Any
    args: Any
    kwargs: Any
    frame: FrameType | None
    """None once it has returned."""
    gradients: bool | None = None
    is_tracked: bool = False
    """Whether its results require a gradient."""
    result: Any = None


class GradientObserver:
    """One for each recorder. It never displaces a profiler of the user's."""

    def __init__(self, dag: Dag) -> None:
        self._dag = dag
        self.was_read = False
        """Whether the code may do otherwise in another gradient mode. `no_grad` does not count."""
        self.application: Application | None = None
        """The outermost one that is running, or that has returned and is still to be recorded."""
        self._enabled_outside = torch.is_grad_enabled()
        self._forward_outside = forward_gradients_enabled()
        self._applying_outside = len(_frames_of([id(APPLY_CODE)]))
        self._forwards = {id(code): code for code in forwards_without_apply()}
        self._forwards_outside = len(_frames_of(self._forwards))
        self._thread: int | None = None
        self._no_grad_depth = 0
        self.listener: Callable[[FrameType, str, Any], None] | None = None

    def observe(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls it, with no profiler set. The listener gets the events of that call alone."""
        with apply_in_python():
            self._thread = threading.get_ident()
            sys.setprofile(self._see)
            try:
                return function(*args, **kwargs)
            finally:
                self._thread = None
                sys.setprofile(None)

    def pause(self) -> None:
        """The recorder's own work is long, and of no interest."""
        if sys.getprofile() == self._see:
            sys.setprofile(None)
        else:
            self.was_read = True

    def resume(self) -> None:
        is_wanted = self._thread == threading.get_ident() or self._is_applying()
        if is_wanted and sys.getprofile() is None:
            sys.setprofile(self._see)

    def override(self) -> bool | None:
        """Whether the code has turned gradients on or off for the call that it is making."""
        enabled = torch.is_grad_enabled()
        is_inherited = enabled == self._enabled_outside and (enabled or not self._no_grad_depth)
        return None if is_inherited else enabled

    def new_application(self) -> Application | None:
        """The call whose `forward` has begun since this was last asked. Ask while paused."""
        if forward_gradients_enabled() or self._is_applying():
            return None
        frames = _frames_of([id(APPLY_CODE)])[self._applying_outside :]
        if not frames or sys.getprofile():
            is_explained = torch.is_inference_mode_enabled() or not self._forward_outside
            is_in_forward = len(_frames_of(self._forwards)) > self._forwards_outside
            self._dag.lacks_gradients |= bool(frames) or is_in_forward or not is_explained
            return None
        cls, args, kwargs = (frames[0].f_locals[name] for name in ("cls", "args", "kwargs"))
        self.application = Application(cls.apply, args, kwargs, frames[0])
        return self.application

    def _is_applying(self) -> bool:
        return self.application is not None and self.application.frame is not None

    def _see(self, frame: FrameType, event: str, value: Any) -> None:
        if self.listener and self._thread:
            self.listener(frame, event, value)
        if event == "call":
            self._no_grad_depth += _NO_GRAD.get(frame.f_code, 0)
            self.was_read |= frame.f_code is _INFERENCE_MODE
        elif event == "c_call":
            if value is torch.is_grad_enabled or value is torch.is_inference_mode_enabled:
                self.was_read |= not _is_no_grad(frame) and not _is_no_grad(frame.f_back)
        elif event == "return" and self.application and frame is self.application.frame:
            self.application.frame, self.application.result = None, value
            self.application.gradients = self.override()
            self.application.is_tracked &= torch.is_grad_enabled()
            if self._thread is None:
                sys.setprofile(None)


def _is_no_grad(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code in _NO_GRAD


def _frames_of(code_ids: Collection[int]) -> list[FrameType]:
    """Those that are running, from the outermost."""
    frames = traceback.walk_stack(None) if code_ids else ()
    return [frame for frame, _ in frames if id(frame.f_code) in code_ids][::-1]

"""Keeps Ctrl-C out of steps that must not be cut short.

Python runs signal handlers only in the main thread, so such steps run on another.
"""

import _thread
import contextlib
from collections.abc import Callable

from remotetensor._torch.modes import disable_torch_function


def uninterrupted(action: Callable[[], object]) -> None:
    """Runs it on another thread. What a signal raises here meanwhile is raised when it ends."""
    unclaimed, raised, ended = [action], [], []
    running = _thread.allocate_lock()
    running.acquire()

    def work() -> None:
        with contextlib.suppress(IndexError):  # Another thread has it.
            job = unclaimed.pop()
            try:
                with disable_torch_function():
                    job()
            except BaseException as error:
                raised.append(error)
            del job  # It holds tensors, which must go before the caller goes on.
            ended.append(True)
            running.release()

    while not ended:
        try:  # An interrupt may come before or after a thread starts, so each turn starts one.
            try:
                _thread.start_new_thread(work, ())  # `Thread.start` can hang if interrupted.
            except RuntimeError:  # The process can have no more.
                work()
            running.acquire()
        except BaseException as error:
            raised.append(error)
    if raised:
        raise raised.pop()

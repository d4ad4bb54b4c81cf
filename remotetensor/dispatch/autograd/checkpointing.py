"""Our gradient formulas inside `torch.utils.checkpoint`.

A checkpoint pairs the tensors that its two passes save by position, and our formulas save other
tensors than torch's. So the second pass must take our formulas exactly where the first did. It
takes none unless the first pass did, and otherwise runs without whatever would turn them off.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sized
from typing import Any

from remotetensor._torch.checkpoints import checkpoint_of, is_early_stop
from remotetensor._torch.modes import (
    enable_torch_function,
    modes_off,
    saved_tensors_hook,
    transforms_off,
)


class _Thread(threading.local):
    hook: object = None
    """Torch's pack hook, during a `_Recomputation`."""
    formulas = 0


_thread = _Thread()


class _Recomputation:
    def __init__(self, function: Callable[..., None], saved: Sized) -> None:
        self._function, self._saved = function, saved
        self._positions: list[int] = []

    def expect_formula(self) -> None:
        self._positions.append(len(self._saved))

    def __call__(self, *args: Any) -> None:
        outer = _thread.hook, _thread.formulas
        try:
            _thread.hook, _thread.formulas = saved_tensors_hook(), 0
            # The first pass had no dispatch mode or transform, or it would have reached no formula.
            with enable_torch_function(), modes_off(), transforms_off(), _until_stopped():
                self._function(*args)
            self._check(_thread.formulas)
        finally:
            _thread.hook, _thread.formulas = outer

    def _check(self, formulas: int) -> None:
        before_last_save = sum(position < len(self._saved) for position in self._positions)
        if not before_last_save <= formulas <= len(self._positions):
            raise RuntimeError(
                f"a checkpointed function made {len(self._positions)} native calls that need a "
                f"gradient, and {formulas} when it was recomputed: both passes must make the same "
                "calls in the same modes, or the checkpoint needs use_reentrant=True"
            )


@contextlib.contextmanager
def _until_stopped() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_early_stop(error):
            raise


def admits_formula(pack_hook: object) -> bool:
    """Whether one may save tensors through this hook. If so, it is counted."""
    if pack_hook is _thread.hook:
        _thread.formulas += 1
        return True
    checkpoint = checkpoint_of(pack_hook)
    # Other hooks may pair tensors too. They also give a checkpoint's inputs back as plain tensors.
    if checkpoint is None or checkpoint.inputs_are_hooked:
        return False
    recomputation = checkpoint.recompute
    if not isinstance(recomputation, _Recomputation):
        recomputation = _Recomputation(recomputation, checkpoint.saved)
        checkpoint.recompute_with(recomputation)
    recomputation.expect_formula()
    return True

"""The inside of `torch.utils.checkpoint(use_reentrant=False)`."""

from collections.abc import Callable, Sized
from typing import Any

_PACK_HOOK = ("torch.utils.checkpoint", "_checkpoint_hook.__init__.<locals>.pack_hook")


class Checkpoint:
    """One checkpointed call, while its first pass runs."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.saved: Sized = frame.weak_holders
        """Has an item for each tensor that was saved so far, and does not keep the call alive."""
        self.recompute: Callable[..., None] = frame.recompute_fn
        self.inputs_are_hooked = any(x.unpack_hook is not None for x in _saved_inputs(frame))

    def recompute_with(self, function: Callable[..., None]) -> None:
        self._frame.recompute_fn = function


def _saved_inputs(frame: Any) -> list[Any]:
    if hasattr(frame, "input_saver"):  # Torch 2.11.
        return list(frame.input_saver.grad_fn._raw_saved_tensors)
    return [x for x in frame.saved_args if type(x).__name__ == "SavedTensor"]


def checkpoint_of(pack_hook: Any) -> Checkpoint | None:
    """None for anyone else's hook, and for a checkpoint that this torch builds another way."""
    try:
        if (pack_hook.__module__, pack_hook.__qualname__) != _PACK_HOOK:
            return None
        return Checkpoint(pack_hook.__closure__[0].cell_contents)
    except AttributeError:
        return None


def is_early_stop(error: BaseException) -> bool:
    """A recomputation ends with it once the last tensor is saved."""
    return type(error).__name__ == "_StopRecomputationError"

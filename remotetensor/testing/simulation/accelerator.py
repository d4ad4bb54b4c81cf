"""What a simulation asks of its devices, and which of them are in force."""

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from remotetensor.dispatch.call_info import CallInfo

Place = int | None
"""A device's number, or None for the host."""

HOST = torch.device("cpu")

entered: list["Accelerator"] = []
"""Those whose contexts are open, on any thread. The last is in force."""


def in_force() -> "Accelerator":
    if not entered:
        raise RuntimeError("this belongs to a simulated device, whose context has ended")
    return entered[-1]


class _Selection(threading.local):
    def __init__(self) -> None:
        self.index = 0
        self.in_autograd = False
        self.streams: dict[int, int] = {}
        self.casts: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        """Each weight and its cast, until the outermost autocast ends."""


class Accelerator(abc.ABC):
    """The devices of one kind."""

    seed_mask = 0
    """Flipped in its generators' seeds, so that they do not draw the host's numbers."""
    sees_subclasses = False
    """Whether it answers inside a subclass's `__torch_function__` too."""

    def __init__(self, kind: str, count: int) -> None:
        self.kind, self.count, self.selection = kind, count, _Selection()

    # Names

    @abc.abstractmethod
    def device(self, index: int | None) -> torch.device:
        """As `torch.device(kind, index)`."""

    def device_at(self, place: Place) -> torch.device:
        return HOST if place is None else self.device(place)

    def is_named(self, device: object) -> bool:
        """Whether a `device` argument means this kind. A number does."""
        if isinstance(device, str | torch.device):
            return str(device).partition(":")[0] == self.kind
        return hasattr(device, "__index__") and not isinstance(device, bool | Tensor)

    def index_of(self, device: Any = None) -> int:
        """The number of the device that an argument names. It raises if there is none such."""
        if device is None or str(device) == self.kind:
            return self.current()
        if not self.is_named(device):
            raise ValueError(f"Expected a {self.kind} device, but got: {device}")
        number = str(device).removeprefix(f"{self.kind}:")
        if not number.isdecimal() or int(number) >= self.count:
            raise self.no_such_device(number)
        return int(number)

    @abc.abstractmethod
    def no_such_device(self, number: str) -> Exception: ...

    def current(self) -> int:
        return self.selection.index

    def select(self, index: int) -> None:
        self.selection.index = index

    def exchange(self, index: int) -> int:
        """Selects a device and gives the one before. As in torch, a negative one does nothing."""
        if index < 0:
            return -1
        before = self.current()
        self.select(self.index_of(index))
        return before

    # Tensors

    def is_own_code(self) -> bool:
        """Whether the code that is running wants the host's view of its tensors."""
        return False

    @abc.abstractmethod
    def place_of(self, tensor: Tensor) -> Place: ...

    def can_check(self, call: CallInfo[Tensor]) -> bool:
        """Whether `place_of` is right about all its operands."""
        return True

    @abc.abstractmethod
    def run(self, call: CallInfo[Tensor], places: Sequence[Place]) -> Any:
        """Runs a call, whose results go where its operands are."""

    @abc.abstractmethod
    def run_at(self, place: Place, call: CallInfo[Tensor]) -> Any:
        """Runs a call with a `device` argument. One that is not ours has the place None."""

    @abc.abstractmethod
    def copy_to(self, place: Place, tensor: Tensor, **conversion: Any) -> Tensor:
        """A copy in another place, which takes `Tensor.to`'s keywords. Gradients flow back."""

    def moved(self, place: Place, tensor: Tensor) -> Tensor:
        return tensor if self.place_of(tensor) == place else self.copy_to(place, tensor)

    def special_calls(self) -> dict[Any, Callable[..., Any]]:
        """By torch function, what runs in its place. That may decline with NotImplemented."""
        return {}

    @contextlib.contextmanager
    def in_autograd(self) -> Iterator[None]:
        """Where users' code meets tensors that no call has returned."""
        before, self.selection.in_autograd = self.selection.in_autograd, True
        try:
            yield
        finally:
            self.selection.in_autograd = before

    @abc.abstractmethod
    def backward_pass(self) -> contextlib.AbstractContextManager[Any]:
        """Around autograd's engine, which makes tensors without a call that a mode would see."""

    @abc.abstractmethod
    def users_backward(self, place: Place) -> None:
        """Told that a pass is entering a hook or a custom Function, with gradients in a place."""

    def builtin_backward(self) -> None:  # noqa: B027
        """Told that it has left again."""

    # Memory and state

    @abc.abstractmethod
    def allocate(self, index: int, size: int) -> UntypedStorage: ...

    def saved_location(self, storage: UntypedStorage) -> str | None:
        """What `torch.save` writes for a storage, unless that is the host."""
        return None

    def on_loaded(self, tensor: Tensor) -> None:  # noqa: B027
        """Told of each tensor that `torch.load` makes."""

    @abc.abstractmethod
    def memory_stats(self, index: int) -> dict[str, Any]:
        """In the form of `memory_stats_as_nested_dict`."""

    @abc.abstractmethod
    def memory_info(self, index: int) -> tuple[int, int]:
        """The free bytes, and the capacity."""

    @abc.abstractmethod
    def reset_peak(self, index: int) -> None: ...

    def reset_totals(self, index: int) -> None:  # noqa: B027
        """Of the bytes ever allocated and freed, if those are counted."""

    @abc.abstractmethod
    def empty_cache(self) -> None: ...

    def autocast_dtype(self) -> torch.dtype | None:
        """None unless autocast is on for this kind, on this thread."""
        enabled = torch.is_autocast_enabled(self.kind)
        return torch.get_autocast_dtype(self.kind) if enabled else None

    @abc.abstractmethod
    def install(self, undo: contextlib.ExitStack) -> None:
        """Replaces the names of torch's that only this kind needs."""

"""The result of a `cat` that a graph has made in place, as it does for a cache of keys and values.

It lies in a reserve (csrc/graph/reserve.h): its strides leave room for more rows, and it shares its
memory with the tensors that it grew from. Only a graph may see that, so any other use first turns
it into the contiguous RemoteTensor, with memory of its own, that torch would have given.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from remotetensor._torch.compiler import hide_from_dynamo
from remotetensor._torch.modes import disable_torch_function, inference_mode
from remotetensor._torch.tracing import without_modes
from remotetensor.backend import device_of, is_capturing, native
from remotetensor.core.tensor import RemoteTensor

_METADATA = frozenset(
    (
        *("shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cpu", "requires_grad"),
        *("__class__", "__torch_function__", "__torch_dispatch__"),
    )
)

_one_at_a_time = threading.RLock()


class GrowingTensor(RemoteTensor):
    def __getattribute__(self, name: str) -> Any:
        """Some methods, such as `as_subclass`, never reach `__torch_function__`."""
        if name in _METADATA:
            return object.__getattribute__(self, name)
        settle(self)
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        settle(self)
        setattr(self, name, value)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", None)
        name = getattr(func.__self__, "__name__", None) if name == "__get__" else name  # type: ignore[attr-defined]
        if name in _METADATA or not _settle_among((args, kwargs)):
            with disable_torch_function():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def settle(value: object) -> None:
    """Makes a GrowingTensor an ordinary RemoteTensor, in place. It ignores any other object."""
    if type(value) is not GrowingTensor:
        return
    with _one_at_a_time, without_modes(), inference_mode(torch.Tensor.is_inference(value)):
        if type(value) is not GrowingTensor:
            return
        if is_capturing() and (device := device_of(value)).is_discrete:
            raise RuntimeError(
                f"a cache that a graph has grown on {device} is first used during a capture: "
                "call `contiguous()` on its tensors before the capture begins"
            )
        if (copy := native.leave_reserve(value)) is not None:
            if (device := device_of(copy)).is_discrete:
                device.wait_for_queue()  # Its user takes it for finished, on whatever stream.
            object.__setattr__(value, "data", copy)
        object.__setattr__(value, "__class__", RemoteTensor)


def _settle_among(values: Iterable[Any]) -> bool:
    found = False
    for value in values:
        if type(value) is GrowingTensor:
            settle(value)
            found = True
        elif isinstance(value, list | tuple | dict):
            found |= _settle_among(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, slice):
            found |= _settle_among((value.start, value.stop, value.step))
    return found


hide_from_dynamo(settle)
native.set_growing_type(GrowingTensor, settle)

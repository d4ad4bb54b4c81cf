"""The tensors of lazy modules. Until they are made they are empty, and keep torch's classes."""

from typing import Any

from torch import Tensor, nn

from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import PARAMETER_FLAG, make_subclass
from remotetensor.backend import mapped_device_of
from remotetensor.core.tensor import RemoteTensor


class _BeingMade(Tensor):
    cls_to_become = RemoteTensor


def memory_of(lazy: Tensor) -> Tensor:
    """An ordinary tensor on its empty storage, which is all that tells the device."""
    with disable_torch_function():
        memory: Tensor = make_subclass(RemoteTensor if mapped_device_of(lazy) else Tensor, lazy)
    return memory


def like(lazy: Tensor, converted: Any) -> Any:
    """`Module.to` keeps a buffer's result in place of the buffer, so that must be lazy too."""
    return make_subclass(type(lazy), converted) if isinstance(converted, Tensor) else converted


def make_on_device(lazy: Tensor) -> None:
    """Called as `materialize` sets the data. Its next step is to become `self.cls_to_become`."""
    if isinstance(lazy, nn.Parameter):
        setattr(lazy, PARAMETER_FLAG, True)
    lazy.__class__ = _BeingMade

"""The tensors of lazy modules. Until they are made they are empty, and keep torch's classes."""

from typing import Any

from torch import Tensor, nn

from remotetensor.backend import native
from remotetensor.tensor import RemoteTensor
from remotetensor.torch_internals import PARAMETER_FLAG, dispatch_off, make_subclass


class _BeingMade(Tensor):
    cls_to_become = RemoteTensor


def memory_of(lazy: Tensor) -> Tensor:
    """An ordinary tensor on its empty storage, which is all that tells the device."""
    with dispatch_off():
        return make_subclass(RemoteTensor if native.npu_holding(lazy) else Tensor, lazy)


def like(lazy: Tensor, converted: Any) -> Any:
    """`Module.to` keeps a buffer's result in place of the buffer, so that must be lazy too."""
    return make_subclass(type(lazy), converted) if isinstance(converted, Tensor) else converted


def make_on_npu(lazy: Tensor) -> None:
    """Called as `materialize` sets the data. Its next step is to become `self.cls_to_become`."""
    if isinstance(lazy, nn.Parameter):
        setattr(lazy, PARAMETER_FLAG, True)
    lazy.__class__ = _BeingMade

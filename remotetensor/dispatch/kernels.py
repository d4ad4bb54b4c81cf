"""Calls the operations of the native table that no torch function is routed to."""

from collections.abc import Callable
from typing import Any

from remotetensor._torch.compiler import untraced
from remotetensor.backend import native
from remotetensor.core.tensor import RemoteTensor

Kernel = Callable[..., Any]


def kernel(op: str, reported_as: str, gradient: Kernel | None = None) -> Kernel:
    """An operation of the native table. It gives NotImplemented for an unsupported call."""

    def unsupported(*_: Any, **__: Any) -> Any:
        return NotImplemented

    native.route_to_op(unsupported, op, reported_as, False, False, None)
    if gradient:
        native.set_gradient(unsupported, reported_as, untraced(gradient))
    call = native.torch_function
    return lambda *args, **kwargs: call(RemoteTensor, unsupported, (), args, kwargs or None)

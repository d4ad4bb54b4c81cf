"""The calls whose operands or results change class: beside other subclasses, and in autograd."""

from typing import Any

import torch

from remotetensor import profiler
from remotetensor.backend import mapped_device_of
from remotetensor.core.tensor import TRAINABLE_FLAG, RemoteTensor, as_remote
from remotetensor.dispatch.call_info import Function
from remotetensor.dispatch.fallback.mapped import gradient_beside
from remotetensor.dispatch.overrides import run_handlers


def with_foreign_operands(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Leaves a call to another subclass's `__torch_function__`, showing it plain tensors."""
    # Some calls, such as autograd.grad, are about the very tensors and not their values.
    if (handled := run_handlers(function, args, kwargs)) is not NotImplemented:
        return handled
    originals = {}

    def unwrap(value: Any) -> Any:
        if isinstance(value, RemoteTensor):
            plain = value.as_plain()
            originals[id(plain)] = (plain, value)
            return plain
        if isinstance(value, list | tuple) and any(isinstance(v, torch.Tensor) for v in value):
            return (list if isinstance(value, list) else tuple)(map(unwrap, value))
        return value

    result = function(*map(unwrap, args), **{key: unwrap(v) for key, v in kwargs.items()})
    for plain, original in originals.values():
        if plain.shape != original.shape:  # It was resized, as `out=` tensors are.
            original.data = plain
    return originals.get(id(result), (None, result))[1]


def to_host(tensor: RemoteTensor, **options: Any) -> torch.Tensor:
    return tensor.to_torch().cpu(**options)


def before_requires_grad(tensor: torch.Tensor, *_: Any, **__: Any) -> Any:
    """From now on it is the user who decides whether the tensor is trained."""
    vars(tensor).pop(TRAINABLE_FLAG, None)
    return NotImplemented


def timed_as_backward(function: Function) -> Function:
    """Torch's own gradient formulas reach no `__torch_function__`, so they are timed as one."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with profiler.timed("backward", "torch's autograd engine"):
            return function(*args, **kwargs)

    return run


def giving_remote_gradients(grad: Function) -> Function:
    """The autograd engine makes plain tensors, but a gradient belongs where its input is."""

    def placed(gradient: Any, input: Any) -> Any:
        if not isinstance(input, RemoteTensor):
            return gradient
        if type(gradient) is torch.Tensor and gradient.layout == torch.strided:
            gradient = as_remote(gradient)
        if mapped_device_of(input) and isinstance(gradient, RemoteTensor):
            return gradient_beside(input, gradient)
        return gradient

    def run(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return tuple(map(placed, grad(outputs, inputs, *args, **kwargs), inputs))

    return run

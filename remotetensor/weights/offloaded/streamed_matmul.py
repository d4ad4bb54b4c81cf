"""Matmuls and convolutions, for which an offloaded weight is streamed to its device.

The backward pass streams it again, where autograd would keep every weight on the device. A streamed
weight's own gradient is a plain tensor, in host memory unless its device is a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function, enable_torch_function, is_watched
from remotetensor._torch.tensors import grouped_mm_function
from remotetensor.core import factories
from remotetensor.core.tensor import RemoteTensor, as_remote
from remotetensor.dispatch.autograd.support import Formula, as_output
from remotetensor.dispatch.call_info import Function
from remotetensor.weights.base import WrappedWeight

_Matmul = Callable[..., Tensor]
"""Takes the weight on its device, and then the other operands that gradients involve."""


def _streamed(matmul: _Matmul, weight: Any, *inputs: Tensor) -> Tensor:
    with weight.whole().streamer.lock:
        with disable_torch_function():
            resident = weight.on_device()
        return matmul(resident, *inputs)


class _StreamedMatmul(Formula):
    """It is linear in its other operands, so unless the weight learns, zeros can stand for them."""

    @staticmethod
    def forward(ctx: Any, matmul: _Matmul, weight: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weight, *(inputs if ctx.needs_input_grad[1] else ()))
        kind = weight.device.type
        ctx.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        # A saved view comes back as a new object, which is not of our class.
        ctx.matmul, ctx.weight, ctx.zeros = matmul, weight, [_zeros_like(x) for x in inputs]
        return as_output(_streamed(matmul, weight, *inputs))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, *saved = ctx.saved_tensors  # It raises if the weight has been written to since.
        is_differentiated, needed = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with ctx.weight.whole().streamer.lock:
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                inputs = [x.view_as(x) for x in saved] or [zeros() for zeros in ctx.zeros]
                operands = [_Fetch.apply(ctx.weight), *inputs]
                result = ctx.matmul(*operands)
            wanted = [x for x, is_needed in zip(operands, needed, strict=True) if is_needed]
            grads = torch.autograd.grad(
                result, wanted, as_remote(grad), create_graph=is_differentiated
            )
        found = iter([off_device(grads[0]), *grads[1:]] if needed[0] else grads)
        return None, *(next(found) if is_needed else None for is_needed in needed)


class _Fetch(Formula):
    @staticmethod
    def forward(ctx: Any, weight: Any) -> Tensor:
        with disable_torch_function():
            return as_output(weight.on_device())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return off_device(grad)


def off_device(x: Tensor) -> Tensor:
    return as_remote(x).to_torch()  # type: ignore[attr-defined, no-any-return]


def _zeros_like(x: Tensor) -> Callable[[], Tensor]:
    options = {"dtype": x.dtype, "requires_grad": x.requires_grad}
    if isinstance(x, RemoteTensor):
        return partial(factories.zeros, x.shape, device=x.remote_device, **options)
    return partial(torch.zeros, x.shape, device=x.device, **options)


def _serve(function: Function, addend: tuple[int, str], _: type, *args: Any, **kwargs: Any) -> Any:
    """`addend` is the position and the name of the term that is added, which is not streamed."""
    operands: dict[Any, Any] = dict(enumerate(args)) | kwargs
    places = [k for k, x in operands.items() if isinstance(x, WrappedWeight) and x.IS_STREAMED]
    # Tracers and transforms must see the weight itself, not a buffer that comes and goes.
    if len(places) != 1 or places[0] in addend or "out" in kwargs or is_watched():
        return NotImplemented
    weight, keys = operands.pop(places[0]), []
    if torch.is_grad_enabled():
        tensors = {key: x for key, x in operands.items() if isinstance(x, Tensor)}
        keys = [key for key in tensors if weight.requires_grad or tensors[key].requires_grad]
    # The closure must not keep them alive.
    inputs, count = [operands.pop(key) for key in keys], len(args)

    def matmul(*tensors: Tensor) -> Tensor:
        given = operands | dict(zip([*places, *keys], tensors, strict=True))
        positional = [given.pop(index) for index in range(count)]
        with enable_torch_function():
            return function(*positional, **given)  # type: ignore[no-any-return]

    return (_StreamedMatmul.apply if keys else _streamed)(matmul, weight, *inputs)


_BIAS_FIRST = (torch.addmm, torch.baddbmm, Tensor.addmm)
_BIAS_LAST = (
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d),
    *(torch.matmul, torch.mm, torch.bmm, torch.mv, grouped_mm_function),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm, Tensor.mv),
)
MATMULS: dict[Any, Function] = {f: partial(_serve, f, (0, "input")) for f in _BIAS_FIRST}
MATMULS |= {f: partial(_serve, f, (2, "bias")) for f in _BIAS_LAST}

"""The calls for which an offloaded weight is streamed to its device. Others read it on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor import factories, torch_internals
from remotetensor.autograd.support import as_output
from remotetensor.calls import Function
from remotetensor.offload.lookup import look_up
from remotetensor.offload.weight import OffloadedView, OffloadedWeight
from remotetensor.tensor import RemoteTensor, as_remote
from remotetensor.torch_internals import dispatch_off, dispatch_on

_OFFLOADED = (OffloadedWeight, OffloadedView)

_PRODUCTS = (
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.mv),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm, Tensor.addmm, Tensor.mv),
)


class _Refetching(torch.autograd.Function):
    """Autograd would keep every weight on the device until the backward pass. This makes the call
    again there. It is linear in its other operands, so zeros can stand for them, and none is kept.
    """

    @staticmethod
    def forward(ctx: Any, call: Function, weight: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        kind = weight.device.type
        ctx.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        ctx.call, ctx.zeros = call, [_zeros_like(x) for x in inputs]
        return as_output(call(*inputs))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # It raises if the weight has been written to since.
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            inputs = [zeros(requires_grad=True) for zeros in ctx.zeros]
            result = ctx.call(*inputs)
        return (
            None,
            None,
            *torch.autograd.grad(result, inputs, as_remote(grad), create_graph=is_differentiated),
        )


def _zeros_like(x: Tensor) -> Callable[..., Tensor]:
    if isinstance(x, RemoteTensor):
        return partial(factories.zeros, x.shape, dtype=x.dtype, device=x.remote_device)
    return partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)


def _is_a_factor(function: Function, place: int | str) -> bool:
    """Rather than the term that is added to the product."""
    if function.__name__ in ("addmm", "baddbmm"):
        return place not in (0, "input")
    return place not in (2, "bias")


def _streaming(function: Function) -> Function:
    def serve(*args: Any, **kwargs: Any) -> Any:
        operands: dict[Any, Any] = dict(enumerate(args)) | kwargs
        places = [key for key, value in operands.items() if isinstance(value, _OFFLOADED)]
        # Tracers and transforms must see the weight itself, not a buffer that comes and goes.
        if len(places) != 1 or "out" in kwargs or torch_internals.is_watched():
            return NotImplemented
        if not _is_a_factor(function, places[0]):
            return NotImplemented
        weight = operands[places[0]]
        owner = weight.whole()
        learning = torch.is_grad_enabled()
        trained = [
            key
            for key, value in operands.items()
            if learning and getattr(value, "requires_grad", False)
        ]

        def call(*inputs: Tensor) -> Any:
            given = operands | dict(zip(trained, inputs, strict=True))
            with owner.streamer.lock:
                with dispatch_off():
                    given[places[0]] = weight.on_device()
                positional = [given.pop(index) for index in range(len(args))]
                with dispatch_on():
                    return function(*positional, **given)

        owner.warn_if_trained()
        if not trained:
            return call()
        inputs = [operands[key] for key in trained]
        operands |= dict.fromkeys(trained)  # Or `call` would keep them alive.
        return _Refetching.apply(call, weight, *inputs)

    return serve


def _share_memory(weight: OffloadedWeight) -> Tensor:
    weight.streamer.share(weight.stored)
    return weight


def install() -> None:
    products = {function: _streaming(function) for function in _PRODUCTS}
    OffloadedView.FUNCTIONS = products
    OffloadedWeight.FUNCTIONS = products | {
        F.embedding: look_up,
        Tensor.share_memory_: _share_memory,
        Tensor.is_shared: lambda weight: weight.stored.source.is_shared(),
    }

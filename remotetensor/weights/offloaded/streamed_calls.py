"""The calls for which an offloaded weight is streamed to its device. Others read it on the host."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor import _torch
from remotetensor._torch import enable_torch_function
from remotetensor.dispatch.call_info import Function
from remotetensor.weights.offloaded.gradients import StreamedProduct, streamed
from remotetensor.weights.offloaded.lookup import look_up
from remotetensor.weights.offloaded.offloaded_weight import OffloadedView, OffloadedWeight

_OFFLOADED = (OffloadedWeight, OffloadedView)

_PRODUCTS = (
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.mv),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm, Tensor.addmm, Tensor.mv),
)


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
        if len(places) != 1 or "out" in kwargs or _torch.is_watched():
            return NotImplemented
        if not _is_a_factor(function, places[0]):
            return NotImplemented
        weight = operands.pop(places[0])
        keys = [
            key
            for key, x in operands.items()
            if torch.is_grad_enabled()
            and isinstance(x, Tensor)
            and (weight.requires_grad or x.requires_grad)
        ]
        # The product must not keep them alive.
        inputs, count = [operands.pop(key) for key in keys], len(args)

        def product(*tensors: Tensor) -> Tensor:
            given = operands | dict(zip([*places, *keys], tensors, strict=True))
            positional = [given.pop(index) for index in range(count)]
            with enable_torch_function():
                return function(*positional, **given)  # type: ignore[no-any-return]

        return (StreamedProduct.apply if keys else streamed)(product, weight, *inputs)

    return serve


def _share_memory(weight: OffloadedWeight) -> Tensor:
    weight.streamer.share(weight.stored)
    return weight


def _address(weight: OffloadedWeight) -> Any:
    """Libraries tell tied weights by it. It is that of the bytes where they wait."""
    stored = weight.stored
    if stored.addressed is None:
        stored.addressed = weight.streamer.alias(stored)
    return NotImplemented if stored.addressed is None else stored.addressed.data_ptr()


def install() -> None:
    products = {function: _streaming(function) for function in _PRODUCTS}
    OffloadedView.FUNCTIONS = products
    OffloadedWeight.FUNCTIONS = products | {
        F.embedding: look_up,
        Tensor.data_ptr: _address,
        Tensor.share_memory_: _share_memory,
        Tensor.is_shared: lambda weight: weight.stored.source.is_shared(),
    }

"""Calls that name a device: `tensor.to(device)`, `torch.zeros_like(tensor, device=device)`."""

from typing import Any

from torch import Tensor

from remotetensor import backend, profiler
from remotetensor._torch.modes import disable_torch_function, is_watched
from remotetensor._torch.tensors import is_wrapper
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.dispatch.call_info import CallInfo

# A device makes these itself, with nothing sent.
_CONSTANTS = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"),
    *("full", "full_like", "new_full"),
}


def target_of(call: CallInfo[Any]) -> type[backend.Device] | None:
    """The kind of device that it names, if it is we who must put the result there.

    To torch a mapped device's tensor is the host's, so only a string names the host.
    """
    named = call.device_argument
    kind = backend.kind_of(named)
    if kind is None or kind.is_mapped:
        return kind
    if not isinstance(named, str):
        return None
    is_move = call.function is Tensor.to and not is_watched()
    return kind if kind.is_host or (is_move and kind.available()) else None


def moved(tensor: Tensor, device: backend.Device) -> Tensor:
    if isinstance(tensor, RemoteTensor) and backend.device_of(tensor) is device:
        return tensor
    if isinstance(tensor, RemoteTensor) and is_wrapper(tensor):
        return tensor.to(device.name)  # A quantized weight stays one.
    return RemoteTensor.from_torch(tensor, device)


def converted(call: CallInfo[Tensor]) -> Tensor:
    """All that a call of `Tensor.to` with a device asks for, but the move."""
    tensor, *rest = call.args
    if "device" in call.kwargs:
        result: Tensor = tensor.to(*rest, **call.kwargs | {"device": tensor.device})
    else:
        result = tensor.to(tensor.device, *rest[1:], **call.kwargs)
    return result


def run_on(device: backend.Device, call: CallInfo[Tensor]) -> Any:
    """Runs a function that has a `device` argument, and puts its result on one of ours."""
    if call.function is Tensor.to:
        return moved(converted(call), device)
    host = backend.host()
    with disable_torch_function():
        result = call.function(*call.args, **call.kwargs | {"device": host.torch_device})
        fresh = on_host(call.fresh(result))
        size = storage.relocate(fresh, device)
    if call.name not in _CONSTANTS:
        profiler.record_transfer(host, device, size)
    for tensor in fresh:
        wrap(tensor)
    # Functions such as as_tensor may hand back their operand.
    return moved(result, device) if isinstance(result, Tensor) and not fresh else result


def on_host(tensors: list[Tensor]) -> list[Tensor]:
    return [x for x in tensors if storage.is_in_host_memory(x) and not backend.mapped_device_of(x)]

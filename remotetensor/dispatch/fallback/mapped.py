"""Calls on a mapped device's tensors that none of its kernels runs.

Torch reads that memory where it is mapped, so the copy to the host is only counted. The copy back
is real: results move to the device.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled

from remotetensor import backend, profiler
from remotetensor._torch.compiler import untraced
from remotetensor._torch.modes import disable_torch_function, inference_mode, jit_tracing
from remotetensor._torch.tensors import has_accumulation_hook
from remotetensor.backend import device_of, mapped_device_of
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import CallInfo, tensors_in
from remotetensor.dispatch.fallback import moves
from remotetensor.dispatch.fallback.flops import multiply_adds
from remotetensor.dispatch.placement import require_one_device

# These read a tensor's values into Python.
_READS = {
    *("item", "tolist", "numpy", "array", "is_nonzero", "dlpack"),
    *("bool", "int", "float", "complex", "index"),
}

# These read only as much of their operands as they give.
_LOOKUPS = {"embedding", "index_select", "gather", "getitem", "take", "take_along_dim"}

# These give a tensor other memory on purpose.
_SETTING_STORAGE = {"set", "share_memory"}

# The second result of these, the lengths, is the host's on any device.
GIVING_LENGTHS = {"pack_padded_sequence", "pad_packed_sequence"}

_COPIES = (Tensor.copy_, Tensor.module_load)


def run_off_host(call: CallInfo[Tensor], proceed: Callable[[], tuple[Any, bool]]) -> Any:
    """For a call that has a mapped device's tensor, or that names a device.

    `proceed` runs it in torch, and also tells whether that was a fallback.
    """
    if moves.target_of(call):
        return moves.run_on(backend.get_device(call.device_argument), call)
    operands = call.operands
    resident = list(filter(mapped_device_of, operands))
    if not resident:
        return proceed()[0]
    devices = backend.devices_among(resident)
    if call.function in _COPIES and len(operands) == 2 and len(devices) == len(resident):
        return _copy_between_devices(call)
    if call.function in (Tensor.to, Tensor.type_as) and len(devices) == 2:
        return moves.moved(operands[0].to(operands[1].dtype), devices[1])
    if len(devices) > 1:
        require_one_device(call, devices)

    name, device = call.name, devices[0]
    with disable_torch_function():
        _keep_gradients_on_device(resident)
    result, fell_back = proceed()
    if name in _SETTING_STORAGE or jit_tracing():
        return result
    with disable_torch_function():
        results = [] if name == "tolist" else tensors_in(result)
        if name in GIVING_LENGTHS:
            del results[1:]
        grown = [tensor for tensor in resident if not mapped_device_of(tensor)]
        size = storage.relocate(moves.on_host(call.fresh(results)) + grown, device)
        if fell_back:
            record_fallback(call, device, resident, size)
        elif size:
            profiler.record_transfer(device, device, size, name)
        elif name in _READS and not results:
            profiler.record_transfer(device, backend.host(), resident[0].nbytes, name)
    return result


def gradient_beside(source: Tensor, gradient: Tensor) -> Tensor:
    """The gradient on its tensor's device. It is copied: it may be DDP's, or the user's."""
    with disable_torch_function(), inference_mode(False):
        device = device_of(source)
        if not storage.is_in_host_memory(gradient) or device_of(gradient) is device:
            return gradient
        return RemoteTensor.from_torch(gradient, device)


def keep_on_device(source: Tensor, result: Tensor) -> Tensor:
    """Puts a tensor's `grad`, or its reshaped copy, on its device."""
    with disable_torch_function():
        if result.shape == source.shape:
            source.grad = result = gradient_beside(source, result)
            return result
        device = device_of(source)
        size = storage.relocate(moves.on_host([result]), device)
    profiler.record_transfer(device, device, size, "reshape")
    return result


@untraced
def _move_gradient(leaf: Tensor) -> None:
    if mapped_device_of(leaf) and leaf.grad is not None:
        keep_on_device(leaf, leaf.grad)


def _keep_gradients_on_device(tensors: list[Tensor]) -> None:
    """Autograd accumulates on the host. Any gradient that this misses moves when it is read."""
    for leaf in tensors if is_grad_enabled() else ():
        if leaf.requires_grad and leaf.is_leaf and not has_accumulation_hook(leaf, _move_gradient):
            leaf.register_post_accumulate_grad_hook(_move_gradient)


def _copy_between_devices(call: CallInfo[Tensor]) -> Any:
    target, source = call.operands
    with disable_torch_function():
        result = call.run()
        if not source.is_meta and not target.is_meta:
            profiler.record_transfer(device_of(source), device_of(target), _size([source]))
    return result


def _size(tensors: list[Tensor]) -> int:
    distinct = {id(tensor): tensor for tensor in tensors if storage.has_ordinary_memory(tensor)}
    return sum(min(tensor.nbytes, storage.span_bytes(tensor)) for tensor in distinct.values())


def record_fallback(
    call: CallInfo[Tensor], device: backend.Device, resident: list[Tensor], made: int
) -> None:
    """Counts what it costs to run a call on the host: `made` is the bytes of its results."""
    host, name = backend.host(), call.name
    read = min(_size(resident), made) if name in _LOOKUPS else _size(resident)
    returned = made + _size(list(filter(mapped_device_of, call.written)))
    backend.native.record_transfer(device.name, host.name, read)
    device.record_fallback(
        read + returned, lambda: multiply_adds(call) if profiler.is_open() else 0
    )
    profiler.record_transfer(host, device, returned, name)

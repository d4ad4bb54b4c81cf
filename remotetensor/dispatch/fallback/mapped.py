"""Calls on an NPU's tensors that none of its kernels runs.

Torch reads the arena where it is mapped, so the copy to the host is only counted. The copy back is
real: results move into the arena.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, is_grad_enabled

from remotetensor import backend, profiler
from remotetensor._torch import (
    disable_torch_function,
    has_accumulation_hook,
    inference_mode,
    is_watched,
    jit_tracing,
    untraced,
)
from remotetensor.backend import native
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, npus_among
from remotetensor.dispatch.call_info import Function, name_of, tensors_in, written_by
from remotetensor.dispatch.fallback import moves
from remotetensor.dispatch.fallback.flops import multiply_adds

# These read a tensor's values into Python.
_READS = {
    *("item", "tolist", "numpy", "array", "is_nonzero", "dlpack"),
    *("bool", "int", "float", "complex", "index"),
}

# These read only as much of their operands as they give.
_LOOKUPS = {"embedding", "index_select", "gather", "getitem", "take", "take_along_dim"}

# These give a tensor other memory on purpose.
_REHOUSING = {"set", "share_memory"}

# The second result of these, the lengths, is the host's on any device.
_GIVING_LENGTHS = {"pack_padded_sequence", "pad_packed_sequence"}

# These copy between devices, or read only an operand's shape or type.
ACROSS_DEVICES = {
    *("copy", "module_load", "foreach_copy", "has_compatible_shallow_copy_type"),
    *("view_as", "expand_as", "reshape_as", "resize_as", "broadcast_tensors", "new_tensor"),
    *("result_type", "is_same_size", "is_set_to", "atleast_1d", "atleast_2d", "atleast_3d"),
}

_COPIES = (Tensor.copy_, Tensor.module_load)


def run_beside_npu(
    function: Function, args: Any, kwargs: dict[str, Any], proceed: Callable[[], tuple[Any, bool]]
) -> Any:
    """`proceed` runs the call in torch, and also tells whether that was a fallback."""
    named = moves.device_argument(function, args, kwargs)
    if moves.names_npu(named) or (isinstance(named, str) and named.startswith("cpu")):
        return moves.made_on(backend.resolve_device(named), function, args, kwargs)
    operands = tensors_in(*args, *kwargs.values())
    resident = [tensor for tensor in operands if native.npu_holding(tensor)]
    if not resident:
        return proceed()[0]
    devices = npus_among(resident)
    if function in _COPIES and len(operands) == 2 and (len(devices) == 2 or len(resident) == 1):
        return _copy_between_devices(function, args, kwargs, *operands)
    if function in (Tensor.to, Tensor.type_as) and len(devices) == 2:
        return moves.moved(args[0].to(operands[1].dtype), storage.device_of(operands[1]))
    name, device = name_of(function), devices[0]
    if len(devices) > 1 and name not in ACROSS_DEVICES:
        raise mixed_devices_error(function, devices)

    with disable_torch_function():
        _keep_gradients_on_device(resident)
    result, fell_back = proceed()
    if name in _REHOUSING or jit_tracing():
        return result
    with disable_torch_function():
        results = [] if name == "tolist" else tensors_in(result)
        if name in _GIVING_LENGTHS:
            del results[1:]
        grown = [tensor for tensor in resident if not native.npu_holding(tensor)]
        size = storage.relocate(moves.new_tensors(results, operands) + grown, device)
        if fell_back:
            charge_fallback(function, args, kwargs, resident, size)
        elif size:
            profiler.record_transfer(device, device, size, name)
        elif name in _READS and not results:
            profiler.record_transfer(device, "cpu", resident[0].nbytes, name)
    return result


def mixed_devices_error(function: Function, devices: Iterable[str]) -> RuntimeError:
    first, second, *_ = sorted(devices, key=lambda name: (name == "cpu", name))
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}! (in {name_of(function)})"
    )


def require_one_npu(function: Function, operands: list[Tensor]) -> None:
    """For calls on wrapped weights, whose values torch can read wherever they are."""
    if len(operands) < 2 or function in (Tensor.to, Tensor.type_as) or is_watched():
        return
    if len(devices := npus_among(operands)) > 1 and name_of(function) not in ACROSS_DEVICES:
        raise mixed_devices_error(function, devices)


def gradient_beside(source: Tensor, gradient: Tensor) -> Tensor:
    """The gradient on its tensor's NPU. It is copied, not moved: it may be DDP's, or the user's."""
    with disable_torch_function(), inference_mode(False):
        device = storage.device_of(source)
        if not storage.is_in_host_memory(gradient) or storage.device_of(gradient) == device:
            return gradient
        return RemoteTensor.from_torch(gradient, device)


def keep_on_npu(source: Tensor, result: Tensor) -> Tensor:
    """Puts a tensor's `grad`, or its reshaped copy, on its device."""
    with disable_torch_function():
        if result.shape == source.shape:
            source.grad = result = gradient_beside(source, result)
            return result
        device = storage.device_of(source)
        size = storage.relocate(moves.new_tensors([result], ()), device)
    profiler.record_transfer(device, device, size, "reshape")
    return result


@untraced
def _move_gradient(leaf: Tensor) -> None:
    if native.npu_holding(leaf) and leaf.grad is not None:
        keep_on_npu(leaf, leaf.grad)


def _keep_gradients_on_device(tensors: list[Tensor]) -> None:
    """Autograd accumulates on the host. Any gradient that this misses moves when it is read."""
    for tensor in tensors if is_grad_enabled() else ():
        if (
            tensor.requires_grad
            and tensor.is_leaf
            and not has_accumulation_hook(tensor, _move_gradient)
        ):
            tensor.register_post_accumulate_grad_hook(_move_gradient)


def _copy_between_devices(
    function: Function, args: Any, kwargs: dict[str, Any], target: Tensor, source: Tensor
) -> Any:
    with disable_torch_function():
        result = function(*args, **kwargs)
        if not source.is_meta and not target.is_meta:
            profiler.record_transfer(
                storage.device_of(source), storage.device_of(target), _size([source])
            )
    return result


def _size(tensors: list[Tensor]) -> int:
    distinct = {id(tensor): tensor for tensor in tensors if storage.has_ordinary_memory(tensor)}
    return sum(min(tensor.nbytes, storage.span_bytes(tensor)) for tensor in distinct.values())


def charge_fallback(
    function: Function, args: Any, kwargs: dict[str, Any], resident: list[Tensor], made: int
) -> None:
    name = name_of(function)
    read = min(_size(resident), made) if name in _LOOKUPS else _size(resident)
    written = _size([t for t in written_by(function, args, kwargs) if native.npu_holding(t)])
    native.record_transfer("npu", "cpu", read)
    work = multiply_adds(function, args, kwargs) if profiler.is_open() else 0
    native.record_fallback(read + made + written, work)
    profiler.record_transfer("cpu", "npu", made + written, name)

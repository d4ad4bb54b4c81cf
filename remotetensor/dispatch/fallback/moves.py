"""Calls that name a device: `tensor.to("npu")`, `torch.zeros_like(tensor, device="cpu")`."""

from collections.abc import Iterable
from typing import Any

import torch

from remotetensor import backend, profiler
from remotetensor._torch import disable_torch_function, is_wrapper, tree_leaves
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.dispatch.call_info import Function, name_of, tensors_in

_HOST = torch.device("cpu")

# A device makes these itself, with nothing sent.
_CONSTANTS = ("empty", "zeros", "ones", "full")


def device_argument(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if function is torch.Tensor.to and len(args) > 1 and isinstance(args[1], backend.DeviceName):
        return args[1]
    return kwargs.get("device")


def names_npu(device: Any) -> bool:
    return isinstance(device, backend.DeviceName) and str(device).startswith("npu")


def moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    if isinstance(tensor, RemoteTensor) and tensor.remote_device == device:
        return tensor
    if isinstance(tensor, RemoteTensor) and is_wrapper(tensor):
        return tensor.to(device)  # A quantized weight stays one.
    return RemoteTensor.from_torch(tensor, device)


def converted_in_place_of_moving(args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """All that a call of `Tensor.to` with a device asks for, but the move."""
    tensor = args[0]
    if "device" in kwargs:
        result: torch.Tensor = tensor.to(*args[1:], **kwargs | {"device": tensor.device})
    else:
        result = tensor.to(tensor.device, *args[2:], **kwargs)
    return result


def made_on(device: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a function that has a `device` argument, and puts its result on one of ours."""
    if function is torch.Tensor.to:
        return moved(converted_in_place_of_moving(args, kwargs), device)
    with disable_torch_function():
        result = function(*args, **kwargs | {"device": _HOST})
        operands = tensors_in(*args, *kwargs.values())
        fresh = new_tensors(tree_leaves(result), operands)
        size = storage.relocate(fresh, device)
    if not any(word in name_of(function) for word in _CONSTANTS):
        profiler.record_transfer("cpu", device, size)
    for tensor in fresh:
        wrap(tensor)
    # Functions such as as_tensor may hand back their operand.
    return moved(result, device) if isinstance(result, torch.Tensor) and not fresh else result


def new_tensors(results: Iterable[Any], operands: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The results that are in host memory which no operand shares. Dispatch is off."""
    on_host = [
        result
        for result in results
        if storage.is_in_host_memory(result) and not backend.native.npu_holding(result)
    ]
    if not on_host:
        return []
    shared = {t.untyped_storage() for t in operands if storage.is_in_host_memory(t)}
    return [result for result in on_host if result.untyped_storage() not in shared]

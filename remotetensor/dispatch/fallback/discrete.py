"""Calls on a device that torch knows too, such as a GPU, that cannot run as they stand.

Torch function is disabled in all of these.
"""

from typing import Any

import torch
from torch import Tensor

from remotetensor import backend, profiler
from remotetensor._torch.tensors import tree_map_only
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import CallInfo
from remotetensor.dispatch.placement import spans_devices


def _device_of(call: CallInfo[Tensor]) -> backend.Device | None:
    away = (x for x in call.operands if isinstance(x, RemoteTensor) and not x.is_cpu)
    return next(map(backend.device_of, away), None)


def upload_operands(call: CallInfo[Tensor]) -> Any:
    """The arguments with their host tensors copied to the device, or None if they must stay."""
    device = _device_of(call)
    if device is None or spans_devices(call) or not any(x.is_cpu for x in call.operands):
        return None
    if any(x.is_cpu for x in call.written):
        return None

    def uploaded(x: Tensor) -> Tensor:
        if not x.is_cpu:
            return x
        profiler.record_transfer(backend.device_of(x), device, x.nbytes)
        return x.to(device.torch_device)

    return tree_map_only(Tensor, uploaded, (call.args, call.kwargs))


def retry(call: CallInfo[Tensor], error: Exception) -> Any:
    """The result of a call that has failed in torch, or NotImplemented if there is nothing to try.

    Beyond the native operations, only torch knows which operands may stay on the host, such as
    indices and lengths. So they are moved once it has refused them.
    """
    if isinstance(error, torch.OutOfMemoryError):
        has_room = backend.make_room(backend.device_for(call.operands).name)
        return call.run() if has_room and not call.may_write else NotImplemented
    moved = upload_operands(call)
    return call.function(*moved[0], **moved[1]) if moved else NotImplemented

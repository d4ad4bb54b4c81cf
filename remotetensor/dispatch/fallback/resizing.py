"""Lets torch grow a tensor whose buffer is ours, and so cannot be resized."""

from typing import Any

import torch

from remotetensor import backend
from remotetensor._torch.modes import disable_torch_function
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import CallInfo, tensors_in


def with_outputs(call: CallInfo[torch.Tensor]) -> Any:
    """Runs a call with `out=`, whose tensors torch may need to grow. Dispatch is off."""
    borrowed = [
        (tensor, tensor.detach())
        for tensor in tensors_in(call.kwargs["out"])
        if isinstance(tensor, RemoteTensor) and not tensor.untyped_storage().resizable()
    ]
    try:
        return call.run()
    except RuntimeError:
        if not any(storage.has_outgrown(tensor) for tensor, _ in borrowed):
            raise
    while borrowed:
        tensor, before = borrowed.pop()
        tensor.data = before
        del before  # Or there would be a view to look for.
        storage.make_growable(tensor)
    return call.run()


def before_resize(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Lets `resize_` grow a tensor. One that still fits its storage keeps it."""
    with disable_torch_function():
        count = torch.empty(0, device="meta").resize_(*args, **kwargs).numel()
        needed = (count + tensor.storage_offset()) * tensor.element_size()
        if needed > tensor.untyped_storage().nbytes() and not tensor.requires_grad:
            if device := backend.mapped_device_of(tensor):
                old, larger = tensor.untyped_storage(), device.allocate(int(needed))
                storage.bytes_of(larger, 0, len(old)).copy_(storage.bytes_of(old, 0, len(old)))
                storage.grow(tensor, larger)
            else:
                storage.make_growable(tensor)
    return NotImplemented


def before_resize_as(tensor: torch.Tensor, the_template: torch.Tensor, **_: Any) -> Any:
    return before_resize(tensor, the_template.shape)


def before_observing(_input: torch.Tensor, *state: Any, **_: Any) -> Any:
    """The fused fake-quantization observer resizes its buffers from C++."""
    with disable_torch_function():
        for tensor in state:
            if isinstance(tensor, RemoteTensor):
                storage.make_growable(tensor)
    return NotImplemented


def before_addbmm(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Alone among the in-place matmuls, `addbmm_` resizes a tensor that it has to broadcast."""
    given = (*args, kwargs.get("batch1"), kwargs.get("batch2"))
    batches = [value for value in given if isinstance(value, torch.Tensor) and value.dim() == 3]
    if len(batches) != 2:
        return NotImplemented
    return before_resize(tensor, (batches[0].size(1), batches[1].size(2)))

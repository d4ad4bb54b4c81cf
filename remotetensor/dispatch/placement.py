"""What follows from where a call runs: which operands it may mix, and where its results go."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from remotetensor import backend
from remotetensor._torch.modes import is_watched
from remotetensor._torch.tensors import tree_map_only
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import CallInfo

# These copy between devices, or read only an operand's shape or type.
_ACROSS_DEVICES = {
    *("to", "type_as", "copy", "module_load", "foreach_copy", "has_compatible_shallow_copy_type"),
    *("view_as", "expand_as", "reshape_as", "resize_as", "broadcast_tensors", "new_tensor"),
    *("result_type", "is_same_size", "is_set_to", "atleast_1d", "atleast_2d", "atleast_3d"),
}


def spans_devices(call: CallInfo[Tensor]) -> bool:
    """Whether its operands may be on any devices."""
    return call.name in _ACROSS_DEVICES


def require_one_device(call: CallInfo[Tensor], devices: Iterable[backend.Device]) -> None:
    """Raises as CUDA does. Torch would not, since it reads mapped memory wherever it is."""
    distinct = sorted(set(devices), key=lambda device: (device.is_host, device.name))
    if len(distinct) > 1 and any(x.is_mapped for x in distinct) and not spans_devices(call):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{distinct[0]} and {distinct[1]}! (in {call.name})"
        )


def place_results(result: Any, operands: list[Tensor], wrap: Callable[[Tensor], Tensor]) -> Any:
    """Makes the new plain tensors of a result RemoteTensors, on the device of the operands."""

    def place(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or any(tensor is x for x in operands):
            return tensor
        if tensor.is_meta or not storage.has_ordinary_memory(tensor):
            return tensor
        device = backend.device_for(operands)
        stays = device.is_host or is_watched() or backend.device_of(tensor) is device
        return wrap(tensor) if stays else RemoteTensor.from_torch(tensor, device)

    return tree_map_only(Tensor, place, result)

"""A graph on a device that torch knows too, and whose kernels take only some of its steps."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from remotetensor.backend import Device, Support
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.operations import BOOKKEEPING
from remotetensor.graph.ir.values import Info, TensorInfo
from remotetensor.graph.passes.matching import is_tensor

# For a size that varies, and of which no example is known.
_LARGE = 1024

# Torch's attention needs rows that start at a multiple of so many bytes.
_ALIGNMENT = 16


def takes(device: Device | None, op: str, operands: Iterable[Node]) -> Support:
    """Whether a step would be native at the sizes that were recorded.

    If not, fusing into it would only give torch more calls to make. Other devices fuse regardless.
    """
    if device is None or not device.is_discrete:
        return Support()
    return device.supports_call(op, [_example(x.tensor) for x in operands if is_tensor(x)])


def _example(info: TensorInfo) -> Any:
    guessed = [size if type(size) is int else _LARGE for size in info.shape]
    return info.example_shape if len(info.example_shape) == info.rank else guessed, info.dtype


def can_be_a_slice(device: Device | None, node: Node) -> bool:
    """Whether its rows may lie beside others' in a wider result, which torch's steps will read."""
    if device is None or not device.is_discrete:
        return True
    return type(node.shape[-1]) is int and node.shape[-1] * node.dtype.itemsize % _ALIGNMENT == 0


def leave_other_devices_to_torch(dag: Dag, device: Device) -> None:
    """The code may compute on the host too. Those calls are made as they were written."""
    here = device.torch_device
    for node in (*dag.sources, *dag.nodes):
        node.info = _unreadable_unless_on(node.info, here)
    for node in dag.nodes:
        if any(_is_elsewhere(x.info, here) for x in (node, *node.operands)):
            node.left_to_torch = "it involves another device"
            node.rebind()
        elif not node.op and node.call.function is Tensor.to and len(node.operands) == 1:
            _spell_as_cast(node)


def _is_elsewhere(info: Info, here: Any) -> bool:
    if isinstance(info, tuple):
        return any(_is_elsewhere(item, here) for item in info)
    return isinstance(info, TensorInfo) and info.device not in (None, here)


def _unreadable_unless_on(info: Info, here: Any) -> Info:
    if isinstance(info, tuple):
        return tuple(_unreadable_unless_on(item, here) for item in info)
    if isinstance(info, TensorInfo) and _is_elsewhere(info, here):
        return dataclasses.replace(info, ordinary=False)
    return info


def _spell_as_cast(node: Node) -> None:
    """`x.to(device, dtype)`, for the device that it is on."""
    (x, *given), kwargs = node.call.args, node.call.kwargs
    if node.call.device_argument is not None and x.tensor.ordinary and len(given) <= 3:
        kept = {name: kwargs[name] for name in ("copy", "memory_format") if name in kwargs}
        node.become(Tensor.to, x, node.dtype, **kept)


def leave_other_dtypes_to_torch(dag: Dag, device: Device) -> None:
    """Fused, a formula that the device cannot compute would take torch longer than as written."""
    for node in dag.nodes:
        floats = [x for x in (node, *node.operands) if is_tensor(x) and x.dtype.is_floating_point]
        if node.op and node.op not in BOOKKEEPING and floats:
            layouts = [((1,), x.dtype) for x in floats]
            if reason := device.supports_call("row_program", layouts).reason:
                node.left_to_torch = reason
                node.rebind()

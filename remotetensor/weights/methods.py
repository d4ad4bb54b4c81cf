"""The Tensor methods that would reach for a wrapped weight's memory, which it does not have."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from remotetensor._torch.compiler import is_being_compiled
from remotetensor._torch.modes import (
    is_watched,
)
from remotetensor._torch.tensors import tree_map_only
from remotetensor.backend import device_of, get_device
from remotetensor.dispatch.overrides import handle
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.operators import weights_in


def _refuse_memory(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "a quantized or offloaded weight has no floats in memory: use `weight.to_torch()`"
    )


class _AbsentStorage(torch.UntypedStorage):
    """It is on the meta device, so torch refuses to put a tensor on it. A write would be lost."""

    data_ptr = copy_ = fill_ = resize_ = share_memory_ = byteswap = _refuse_memory
    __getitem__ = __setitem__ = _refuse_memory


def _storage(weight: Tensor) -> Any:
    """Torch's own has a null address. Only a compiler, which never reads it, gets that one."""
    is_compiler = is_being_compiled()
    return NotImplemented if is_compiler else _AbsentStorage(weight.nbytes, device="meta")


def _to(weight: Any, *args: Any, **kwargs: Any) -> Any:
    """As for any RemoteTensor, a string names one of our devices."""
    device = args[0] if args else kwargs.get("device")
    if not isinstance(weight, WrappedWeight) or not isinstance(device, str) or device == "meta":
        return NotImplemented
    target = get_device(device)
    moved = weight if target is device_of(weight) else weight.copied(target)
    kwargs.pop("device", None)
    return moved.to(moved.device, *args[1:], **kwargs)


def _cpu(weight: WrappedWeight, **options: Any) -> Any:
    if options or is_watched():
        return NotImplemented
    if not device_of(weight).is_host:
        values = weight.to_torch().cpu()
        weight.shared.fetched = weakref.ref(values)
        return values
    # Here torch gives the tensor itself, so a write to the result must reach it.
    is_tracked = weight.requires_grad and torch.is_grad_enabled()
    return NotImplemented if is_tracked else weight.state_entry()


def _requires_grad(weight: WrappedWeight, requires_grad: bool = True) -> Tensor:
    weight.requires_grad = requires_grad
    return weight


def _share_memory(weight: WrappedWeight) -> Any:
    for part in weight.PARTS:
        getattr(weight, part).share_memory_()
    return weight if weight.PARTS else NotImplemented


def _as_array(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(weight: WrappedWeight, *args: Any, **kwargs: Any) -> Any:
        array = function(weight.to_torch(), *args, **kwargs)
        array.flags.writeable = False  # A write would not reach the weight.
        return array

    return run


def _asking_a_part(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda weight: (
        function(getattr(weight, weight.PARTS[0])) if weight.PARTS else NotImplemented
    )


def _by_element(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(target: Tensor, *args: Any) -> Tensor:
        result = function(*tree_map_only(WrappedWeight, lambda w: w.to_torch(), (target, *args)))
        return target.copy_(result) if isinstance(target, WrappedWeight) else target

    return run


def _refuse_export(weight: WrappedWeight, **_: Any) -> None:
    raise BufferError(f"a {type(weight).__name__} has no memory to share: use `weight.to_torch()`")


def _scatter(tensor: Tensor, scatter_list: Any = None, **options: Any) -> Any:
    """Its operator has the parts in a list of lists, where torch looks for no subclass."""
    if not weights_in(scatter_list or []):
        return NotImplemented
    parts = tree_map_only(WrappedWeight, WrappedWeight.copy_of_values, scatter_list)
    return torch.distributed.scatter(tensor, parts, **options)


if torch.distributed.is_available():
    handle(torch.distributed.scatter, _scatter)


# These reach for the storage, or mean something else here, without calling an operator.
METHODS: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.cpu: _cpu,
    Tensor.requires_grad_: _requires_grad,
    Tensor.share_memory_: _share_memory,
    **{method: _by_element(method) for method in (Tensor.apply_, Tensor.map_, Tensor.map2_)},
    Tensor.tolist: lambda weight: weight.copy_of_values().tolist(),
    Tensor.numpy: _as_array(Tensor.numpy),
    Tensor.__array__: _as_array(Tensor.__array__),
    Tensor.__dlpack__: _refuse_export,
    Tensor.data_ptr: _asking_a_part(Tensor.data_ptr),
    Tensor.untyped_storage: _storage,
    Tensor.storage: _refuse_memory,
    Tensor.is_pinned: lambda weight, *_: False,
    Tensor.is_shared: _asking_a_part(Tensor.is_shared),
}

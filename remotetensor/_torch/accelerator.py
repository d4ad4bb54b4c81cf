"""By dotted name, what to put in torch's place so that it has a simulated accelerator.

They are the lowest names that Python can reach, so that torch's public functions stay its own and
work however they were imported.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from remotetensor._torch.lookup import SIMULATION, needed_for

Names = dict[str, Any]

# These look at the machine, or list torch's functions, as they are imported.
_REMEMBERING = ("torch._dynamo", "torch.utils.checkpoint", "torch.utils.cpp_extension")


def import_those_that_remember() -> None:
    for name in _REMEMBERING:
        with contextlib.suppress(ImportError):  # The last needs setuptools.
            importlib.import_module(name)
    torch.overrides.get_ignored_functions()


@needed_for(SIMULATION)
def default_device_setting() -> torch.device | None:
    """What `torch.set_default_device` was last given on this thread."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


@needed_for(SIMULATION)
def push_default_device(device: Any) -> None:
    """As `with torch.device(...)`. The mode's own `__enter__` would reorder the stack of modes."""
    torch.overrides._push_mode(torch.utils._device.DeviceContext(device))


@needed_for(SIMULATION)
def pop_default_device() -> None:
    torch.overrides._pop_mode()


def _grouped(lists: Any, with_indices: bool = False) -> Any:
    """The tensors of optimizers and of clipping, by the device and dtype of the first list's."""
    groups: dict[Any, tuple[list[list[Tensor | None]], list[int]]] = {}
    for index, first in enumerate(lists[0]):
        members, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for position, (group, tensors) in enumerate(zip(members, lists, strict=True)):
            if not tensors:
                continue
            group.append(tensor := tensors[index])
            if position and tensor is not None and tensor.device != first.device and tensor.dim():
                raise RuntimeError(
                    "Tensors of the same index must be on the same device and the same dtype "
                    f"except `step` tensors, but found {first.device} and {tensor.device}"
                )
        if with_indices:
            indices.append(index)
    return groups


def runtime(devices: Any, stream: Any) -> Names:
    """What lies beneath `torch.accelerator`."""

    def by_index(function: Callable[[int], Any]) -> Callable[[int], Any]:
        return lambda index: function(devices.index_of(index))

    dtypes = {x for x in vars(torch).values() if isinstance(x, torch.dtype)}
    functions = {
        "getAccelerator": lambda: devices.device(None),
        "getDeviceIndex": devices.current,
        "setDeviceIndex": devices.exchange,
        "exchangeDevice": devices.exchange,
        "maybeExchangeDevice": devices.exchange,
        "getDeviceCapability": by_index(lambda _: {"supported_dtypes": dtypes}),
        "getStream": stream.current,
        "setStream": stream.make_current,
        "synchronizeDevice": by_index(lambda _: None),
        "isAllocatorInitialized": lambda: True,
        "emptyCache": devices.empty_cache,
        "emptyHostCache": lambda: None,
        "getDeviceStats": by_index(devices.memory_stats),
        "getMemoryInfo": by_index(devices.memory_info),
        "resetPeakStats": by_index(devices.reset_peak),
        "resetAccumulatedStats": by_index(devices.reset_totals),
    }
    return {f"torch._C._accelerator_{name}": value for name, value in functions.items()} | {
        "torch._C._get_accelerator": lambda *_: devices.device(None),
        "torch._C._group_tensors_by_device_and_dtype": _grouped,
    }


@needed_for(SIMULATION)
def admitting(kind: str) -> Names:
    """For a kind that torch has not heard of."""
    has_autocast = torch._C._is_autocast_available
    fused = [*torch.utils._foreach_utils._get_fused_kernels_supported_devices(), kind]
    # Checkpointing sees a saved result before it has moved to the device, and its copy afterwards.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns | {
        "default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}
    }
    return {
        "torch.utils.checkpoint._allowed_determinism_checks_to_fns": checks,
        "torch._C._is_autocast_available": lambda name: name == kind or has_autocast(name),
        "torch.optim.optimizer._get_fused_kernels_supported_devices": lambda: fused,
    }


@needed_for(SIMULATION)
def any_autocast(is_enabled: Callable[[], bool]) -> Names:
    """Recurrent layers ask this before they refuse an input of another dtype."""
    real = torch._C._is_any_autocast_enabled
    return {"torch._C._is_any_autocast_enabled": lambda: is_enabled() or real()}


@needed_for(SIMULATION)
def serialization(
    locate: Callable[[UntypedStorage], str | None],
    restore: Callable[[UntypedStorage, Any], UntypedStorage | None],
    on_loaded: Callable[[Tensor], None],
) -> Names:
    """`locate` and `restore` answer None for a device that is not theirs."""
    rebuild, move = torch._utils._rebuild_tensor, torch._utils._to

    def rebuilt(*args: Any) -> Any:
        on_loaded(tensor := rebuild(*args))
        return tensor

    def moved(storage: UntypedStorage, device: Any, non_blocking: bool = False) -> Any:
        restored = restore(storage, device)
        return move(storage, device, non_blocking) if restored is None else restored

    registry = [(0, locate, restore), *torch.serialization._package_registry]
    return {
        "torch.serialization._package_registry": registry,
        "torch._utils._rebuild_tensor": rebuilt,
        "torch.storage._to": moved,
    }


@needed_for(SIMULATION)
def autograd(on_applied: Callable[[Any, Any], None], wrap_hook: Callable[[Any], Any]) -> Names:
    """`on_applied` gets a custom Function's inputs and result, `wrap_hook` saved tensors' hooks."""
    real_apply = vars(torch._C._FunctionBase)["apply"]
    push_hooks = torch._C._autograd._push_saved_tensors_default_hooks

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        on_applied(args, result := real_apply(cls, *args, **kwargs))
        return result

    def push(pack: Any, unpack: Any) -> None:
        push_hooks(wrap_hook(pack), wrap_hook(unpack))

    return {
        "torch.autograd.function._SingleLevelFunction.apply": classmethod(apply),
        "torch._C._autograd._push_saved_tensors_default_hooks": push,
    }

"""An ordinary call, and the calls that move a tensor."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.devices import default_device, is_factory, storage_of
from remotetensor.dispatch.call_info import CallInfo, tensors_in
from remotetensor.testing.simulation import autocast, origins, rules
from remotetensor.testing.simulation.accelerator import HOST, Accelerator, Place

_PINNED = "rt_pinned"


def run(devices: Accelerator, call: CallInfo[Tensor]) -> Any:
    if wants_pinning := call.kwargs.get("pin_memory"):
        call = CallInfo(call.function, call.args, call.kwargs | {"pin_memory": False})
    result = _run(devices, call)
    if call.name != "tolist":
        origins.note(tensors_in(result), call.operands)
    if wants_pinning:
        _require_host(devices, result)
        setattr(storage_of(result), _PINNED, True)
    return result


def _run(devices: Accelerator, call: CallInfo[Tensor]) -> Any:
    places = [devices.place_of(x) for x in call.operands]
    device = call.kwargs.get("device")
    if device is None and is_factory(call.function):
        device = default_device() or _implied_device(devices, call)
    place = next((at for at in places if at is not None), None)
    is_ours = devices.is_named(device)
    target = devices.index_of(device) if is_ours else None
    if generator := call.kwargs.get("generator"):
        is_real = str(device) != "meta" and not any(x.is_meta for x in call.operands)
        if is_real:
            rules.check_generator(devices, generator, place if device is None else target)
    if is_ours or (device is not None and place is not None):
        call = CallInfo(call.function, call.args, call.kwargs | {"device": device})
        return devices.run_at(target, call)
    if place is None:
        return devices.run(call, places)
    if low := devices.autocast_dtype():
        call = autocast.with_casts(devices, call, low)
    with _without_hosts_autocast():
        return rules.run_checked(devices, call, places)


def _implied_device(devices: Accelerator, call: CallInfo[Tensor]) -> torch.device | None:
    """`torch.tensor(x)` is where `x` is, but `torch.zeros(n)` and `torch.tensor([x])` are not."""
    takes_data = "tensor" in call.name or call.name == "asarray"
    sources = [*(call.args if takes_data else ()), call.kwargs.get("out")]
    source = next((x for x in reversed(sources) if isinstance(x, Tensor)), None)
    if source is None:
        return HOST if call.operands else None
    return device_of(devices, source)


def _without_hosts_autocast() -> contextlib.AbstractContextManager[Any]:
    is_on = torch.is_autocast_enabled(HOST.type)
    return torch.autocast(HOST.type, enabled=False) if is_on else contextlib.nullcontext()


def device_of(devices: Accelerator, tensor: Tensor) -> torch.device:
    place = devices.place_of(tensor)
    return tensor.device if place is None else devices.device(place)


def to(devices: Accelerator, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.to`, in each of its forms."""
    names = ["device", "dtype", "non_blocking", "copy"]
    if args and isinstance(args[0], Tensor):
        names = ["other", *names[2:]]
    elif args and isinstance(args[0], torch.dtype | type):
        return NotImplemented
    options = dict(zip(names, args, strict=False)) | kwargs
    if (other := options.pop("other", options.pop("tensor", None))) is not None:
        options |= {"device": device_of(devices, other), "dtype": other.dtype}
    device, source = options.pop("device", None), devices.place_of(tensor)
    is_ours = devices.is_named(device)
    if device is None or (source is None and not is_ours):
        return NotImplemented
    target: Place = devices.index_of(device) if is_ours else None
    if target == source:
        result = devices.run(CallInfo(Tensor.to, (tensor,), options), [source])
    else:
        options.pop("copy", None)
        if not is_ours and torch.device(device).type != HOST.type:
            tensor = devices.copy_to(None, tensor)
            return tensor.to(device, **options)
        result = devices.copy_to(target, tensor, **options)
    origins.note([result], [tensor])
    return result


def legacy_type(
    devices: Accelerator, tensor: Tensor, dtype: Any = None, non_blocking: bool = False
) -> Any:
    """A legacy type, such as `torch.FloatTensor`, names a device too."""
    place, prefix = devices.place_of(tensor), f"torch.{devices.kind}."
    if dtype is None:
        return tensor.type() if place is None else tensor.type().replace("torch.", prefix)
    if isinstance(dtype, torch.dtype):
        return NotImplemented
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    if name.startswith(prefix):
        converted = torch.empty(0, device=HOST).type(name.replace(prefix, "torch.")).dtype
        return to(devices, tensor, devices.device(place), converted)
    return NotImplemented if place is None else to(devices, tensor, HOST).type(dtype)


def _require_host(devices: Accelerator, tensor: Tensor) -> None:
    if devices.place_of(tensor) is not None:
        name = legacy_type(devices, tensor)
        raise RuntimeError(f"cannot pin '{name}' only dense CPU tensors can be pinned")


def pin(devices: Accelerator, tensor: Tensor, device: Any = None) -> Any:
    _require_host(devices, tensor)
    if is_pinned(devices, tensor):
        return tensor
    pinned = run(devices, CallInfo(Tensor.clone, (tensor,), None))
    setattr(storage_of(pinned), _PINNED, True)
    return pinned


def is_pinned(_: Accelerator, tensor: Tensor, device: Any = None) -> bool:
    return hasattr(storage_of(tensor), _PINNED)

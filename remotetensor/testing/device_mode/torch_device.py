"""Makes "npu" a device type that torch can parse. Torch has no way to undo that."""

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import backend_registration

from remotetensor import _torch, backend
from remotetensor.backend import interrupts

_Device = backend.DeviceName | int | None


def _npu(device: _Device = None) -> str:
    name = backend.resolve_device(f"npu:{device}" if isinstance(device, int) else device or "npu")
    if not name.startswith("npu"):
        raise ValueError(f"expected an NPU, not {device!r}")
    return name


def _set_device(device: _Device) -> None:
    backend.npu.current.name = _npu(device)


@interrupts.context
def _device(device: _Device) -> Iterator[None]:
    before = _npu()
    try:
        _set_device(device)
        yield
    finally:
        _set_device(before)


# What torch and accelerator code look for in `torch.npu`. It must not claim to be available:
# torch's optimizers, data loader and compiler would then ask it for streams and pinned memory.
_FUNCTIONS: dict[str, Any] = {
    "is_available": lambda: False,
    "is_initialized": lambda: False,
    "device_count": lambda: sum(
        name.startswith("npu") for name in backend.native.built_in_devices()
    ),
    "current_device": lambda: torch.device(_npu()).index,
    "set_device": _set_device,
    "device": _device,
    "synchronize": lambda device=None: backend.synchronize(_npu(device)),
    "empty_cache": lambda: backend.empty_cache("npu"),
    "memory_allocated": lambda device=None: backend.memory_stats(_npu(device)).allocated,
    "max_memory_allocated": lambda device=None: backend.memory_stats(_npu(device)).peak,
    "reset_peak_memory_stats": lambda device=None: backend.reset_peak_memory(_npu(device)),
    "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
    # Random numbers come from the host's generator.
    "manual_seed_all": lambda seed: None,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "_is_in_bad_fork": lambda: False,
}


def _to_npu(self: Any, device: _Device = None, **options: Any) -> Any:
    return self.to(_npu(device), **options)


# Torch can generate these, but its own call `to` and `device` with the mode off.
_MEMBERS = (
    (torch.Tensor, "npu", _to_npu),
    (torch.nn.Module, "npu", _to_npu),
    (torch.Tensor, "is_npu", property(lambda tensor: tensor.device.type == "npu")),
)

_module = types.ModuleType("torch.npu")
vars(_module).update(_FUNCTIONS)


def register() -> None:
    if vars(torch).get("npu") is _module:
        return
    holder = _torch.custom_backend_name()
    if holder != "privateuseone":
        raise RuntimeError(
            f"device_mode needs torch's one slot for a custom device, but {holder!r} holds it. "
            'rt.accelerate(model, "npu") works without it.'
        )
    backend_registration.rename_privateuse1_backend("npu")
    _torch.register_device_module("npu", _module)
    for owner, name, member in _MEMBERS:
        setattr(owner, name, member)

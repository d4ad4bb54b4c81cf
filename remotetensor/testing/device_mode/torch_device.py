"""Makes a kind of mapped device one that torch can parse. Torch has no way to undo that."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import backend_registration

from remotetensor import backend
from remotetensor._torch.devices import register_device_module
from remotetensor._torch.lookup import MissingInTorch

_Name = backend.DeviceName | int | None
_registered: type[backend.Device] | None = None


def _resolve(kind: type[backend.Device], name: _Name = None) -> backend.Device:
    device = backend.get_device(
        f"{kind.kind}:{name}" if isinstance(name, int) else name or kind.kind
    )
    if not isinstance(device, kind):
        raise ValueError(f"expected an {kind.kind.upper()}, not {name!r}")
    return device


def _device_module(kind: type[backend.Device]) -> types.ModuleType:
    """What torch and accelerator code look for in a module such as `torch.cuda`."""
    find = functools.partial(_resolve, kind)

    @contextlib.contextmanager
    def as_current(device: _Name) -> Iterator[None]:
        before = find()
        try:
            find(device).make_current()
            yield
        finally:
            before.make_current()

    module = types.ModuleType(f"torch.{kind.kind}")
    vars(module).update(
        # Otherwise torch's optimizers, data loader and compiler ask for streams and pinned memory.
        is_available=lambda: False,
        is_initialized=lambda: False,
        device_count=kind.count,
        current_device=kind.current_index,
        set_device=lambda device: find(device).make_current(),
        device=as_current,
        synchronize=lambda device=None: find(device).synchronize(),
        empty_cache=lambda: find().empty_cache(),
        memory_allocated=lambda device=None: find(device).memory_stats().allocated,
        max_memory_allocated=lambda device=None: find(device).memory_stats().peak,
        reset_peak_memory_stats=lambda device=None: backend.reset_peak_memory(find(device)),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random numbers come from the host's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
    )
    return module


def register(kind: type[backend.Device]) -> None:
    global _registered
    name = kind.kind
    if _registered is kind:
        return
    try:
        backend_registration.rename_privateuse1_backend(name)
        register_device_module(name, _device_module(kind))
    except MissingInTorch:
        raise
    except RuntimeError as error:
        raise RuntimeError(
            f"device_mode needs torch's one slot for a custom device, but that is taken: {error} "
            f'rt.accelerate(model, "{name}") works without it.'
        ) from None
    _registered = kind

    # Torch can generate these, but its own call `to` and `device` with the mode off.
    def move(self: Any, device: _Name = None, **options: Any) -> Any:
        return self.to(_resolve(kind, device).name, **options)

    setattr(torch.Tensor, name, move)
    setattr(torch.nn.Module, name, move)
    setattr(torch.Tensor, f"is_{name}", property(lambda tensor: tensor.device.type == name))

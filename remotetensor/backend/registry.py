"""The kinds of device, and the device that a name or a tensor stands for."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import _native as native
from remotetensor.backend.device import Device, Support

DeviceName = str | torch.device | Device

_HOST = "cpu"
_Kind = TypeVar("_Kind", bound=type[Device])
_kinds: dict[str, type[Device]] = {}
_devices: dict[str, Device] = {}


class _Foreign(Device):
    """One of torch's that is none of ours, such as the meta device."""

    kind = "foreign"

    def __init__(self, name: str) -> None:
        self.name = name

    def supports_graphs(self) -> Support:
        return Support(f"{self} is not one of our devices")


def register(kind: _Kind) -> _Kind:
    _kinds[kind.kind] = kind
    return kind


@contextlib.contextmanager
def standing_in(kind: type[Device]) -> Iterator[None]:
    """Puts a kind in the place of the registered one of its name, for a while."""

    def take_devices() -> dict[str, Device]:
        return {
            name: _devices.pop(name) for name, x in list(_devices.items()) if x.kind == kind.kind
        }

    real, devices = _kinds[kind.kind], take_devices()
    register(kind)
    try:
        yield
    finally:
        take_devices()
        register(real)
        _devices.update(devices)


def kinds() -> list[type[Device]]:
    return list(_kinds.values())


def kind_of(name: object) -> type[Device] | None:
    """The kind of ours that a value names, whether or not there is such a device."""
    return _kinds.get(str(name).partition(":")[0]) if isinstance(name, DeviceName) else None


def _named(name: str) -> Device:
    """For the names that torch and the native module give, which need no checking."""
    if name not in _devices:
        kind = kind_of(name)
        device = kind(int(name.partition(":")[2] or 0)) if kind else _Foreign(name)
        _devices[name] = _devices.setdefault(device.name, device)
    return _devices[name]


def _usable(kind: type[Device]) -> list[Device]:
    return [_named(f"{kind.kind}:{i}") for i in range(kind.count() if kind.available() else 0)]


def host() -> Device:
    return _named(_HOST)


def devices() -> list[str]:
    """The names of the devices that can be used."""
    return [device.name for kind in _kinds.values() for device in _usable(kind)]


def get_device(name: DeviceName | None) -> Device:
    """The device that a user means. None is the host."""
    if name is None:
        return host()
    if not isinstance(name, DeviceName):
        raise TypeError(f"a device is a name such as 'npu:0', or a torch.device, not {name!r}")
    # Only its own kind is asked: counting GPUs starts the driver, which spoils a fork.
    if kind := kind_of(name):
        if reason := kind.available().reason:
            raise ValueError(f"there is no device {str(name)!r}: {reason}")
        _, has_index, index = str(name).partition(":")
        for device in _usable(kind):
            if str(device.index) == (index if has_index else str(kind.current_index())):
                device.initialize()
                return device
    known = ", ".join(map(repr, devices()))
    raise ValueError(f"there is no device {str(name)!r}: use one of {known}")


def wait_for_queues() -> bool:
    """Waits for what the thread has sent to the devices in use. False if none has a queue."""
    names = native.discrete_devices()
    for name in names:
        _named(name).wait_for_queue()
    return bool(names)


def notice_stream(name: str) -> bool:
    return _named(name).notice_stream()


def make_room(name: str) -> bool:
    """Drops a device's captured graphs, whose memory torch cannot free. False if none went."""
    pool = _named(name).graph_pool
    return pool is not None and pool.give_back()


def is_capturing() -> bool:
    """Whether the calling thread's stream is being captured, as inside `torch.cuda.graph`."""
    for kind in _kinds.values():  # noqa: SIM110
        if kind.is_discrete and kind.is_capturing():
            return True
    return False


def devices_among(values: Sequence[object]) -> list[Device]:
    """Those, besides the host, that hold the tensors among some values: in order, each once.

    This is the rule that places calls, in the native module too: a call runs on the first.
    """
    return [_named(name) for name in native.devices_among(values)]


def device_for(values: Sequence[object]) -> Device:
    """Where a call on these values runs."""
    return next(iter(devices_among(values)), host())


def device_of(tensor: torch.Tensor) -> Device:
    """The device that holds a tensor of any class."""
    if devices := devices_among((tensor,)):
        return devices[0]
    with disable_torch_function():
        return _named(str(tensor.device))


def mapped_device_of(value: object) -> Device | None:
    """The mapped device in whose memory a tensor's own storage lies. It is quick to say None."""
    return _named(name) if (name := native.mapped_device_of(value)) else None

"""The devices: one interface, a registry, and a module or folder for each kind."""

try:
    import remotetensor.backend._native as native
except ModuleNotFoundError:
    raise ImportError(
        f"the native module in {__path__[0]} is not built for this Python. Run `pip install .` "
        "in that checkout, or leave it to use a copy that is already installed."
    ) from None

from remotetensor.backend import cpu, npu, cuda  # isort: skip  # In the order of `devices()`.
from remotetensor.backend.device import Device, GraphPass, MemoryStats, Support
from remotetensor.backend.graph_pool import GraphPool
from remotetensor.backend.registry import (
    DeviceName,
    device_for,
    device_of,
    devices,
    devices_among,
    get_device,
    host,
    is_capturing,
    kind_of,
    kinds,
    make_room,
    mapped_device_of,
    notice_stream,
    register,
    standing_in,
    wait_for_queues,
)

__all__ = [
    "Device",
    "DeviceName",
    "GraphPass",
    "GraphPool",
    "MemoryStats",
    "Support",
    "cpu",
    "cuda",
    "device_for",
    "device_of",
    "devices",
    "devices_among",
    "empty_cache",
    "get_device",
    "host",
    "is_capturing",
    "kind_of",
    "kinds",
    "make_room",
    "mapped_device_of",
    "memory_stats",
    "native",
    "notice_stream",
    "npu",
    "register",
    "reset_peak_memory",
    "standing_in",
    "synchronize",
    "wait_for_queues",
]


def memory_stats(device: DeviceName | None = None) -> MemoryStats:
    """How much of a device's memory our buffers take."""
    return get_device(device).memory_stats()


def reset_peak_memory(device: DeviceName | None = None) -> None:
    """Starts `memory_stats(device).peak` afresh, from what is allocated now."""
    get_device(device).reset_peak_memory()


def empty_cache(device: DeviceName | None = None) -> None:
    """Gives the freed buffers that were kept for reuse back to the device."""
    get_device(device).empty_cache()


def synchronize(device: DeviceName | None = None) -> None:
    """Waits for the work already sent to a device."""
    get_device(device).synchronize()

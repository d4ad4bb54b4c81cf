"""Devices and their memory. This package is the only importer of the native module."""

import os
from typing import NamedTuple

import torch

try:
    import remotetensor.backend._native as native
except ModuleNotFoundError:
    raise ImportError(
        f"the native module in {__path__[0]} is not built for this Python. Run `pip install .` "
        "in that checkout, or leave it to use a copy that is already installed."
    ) from None

from remotetensor.backend import cuda, npu

__all__ = [
    "DeviceName",
    "MemoryStats",
    "allocate",
    "cuda",
    "devices",
    "empty_cache",
    "instruction_set",
    "instruction_sets",
    "measure_fma_rate",
    "measure_read_rate",
    "memory_stats",
    "native",
    "npu",
    "reset_peak_memory",
    "resolve_device",
    "select_instruction_set",
    "synchronize",
]

DeviceName = str | torch.device

instruction_set = native.instruction_set
instruction_sets = native.instruction_sets
select_instruction_set = native.select_instruction_set
measure_fma_rate = native.measure_fma_rate
measure_read_rate = native.measure_read_rate

if _level := os.environ.get("REMOTETENSOR_ISA"):
    try:
        select_instruction_set(_level)
    except ValueError as error:
        raise ImportError(f"REMOTETENSOR_ISA: {error}") from None


class MemoryStats(NamedTuple):
    """A device's memory, in bytes."""

    allocated: int
    """Held by live tensors."""
    reserved: int
    """Taken from the device: what is allocated, and freed buffers kept for reuse."""
    peak: int
    """The most that was allocated since `reset_peak_memory`."""
    capacity: int


def devices() -> list[str]:
    """The names of the devices that can be used."""
    return native.built_in_devices() + cuda.devices()


def resolve_device(device: DeviceName | None) -> str:
    """The name that `devices()` has for a device. None is the CPU."""
    if not isinstance(device, DeviceName | None):
        raise TypeError(f"a device is a name such as 'npu:0', or a torch.device, not {device!r}")
    name = "cpu" if device is None else str(device)
    name = npu.current.name if name == "npu" else name
    is_gpu = name.startswith("cuda")  # Listing GPUs starts the driver, which spoils a fork.
    name = cuda.resolve(name) if is_gpu else name
    for known in cuda.devices() if is_gpu else native.built_in_devices():
        if name.removesuffix(":0") == known.removesuffix(":0"):
            return known
    raise ValueError(f"there is no device {name!r}: use one of {', '.join(map(repr, devices()))}")


def allocate(device: str, size: int) -> torch.UntypedStorage:
    """An uninitialized buffer of `size` bytes."""
    if device.startswith("cuda"):
        return cuda.allocate(device, size)
    return native.allocate(device, size).untyped_storage()


def memory_stats(device: DeviceName | None = None) -> MemoryStats:
    """How much of a device's memory our buffers take."""
    return MemoryStats(*native.memory_stats(resolve_device(device)))


def reset_peak_memory(device: DeviceName | None = None) -> None:
    """Starts `memory_stats(device).peak` afresh, from what is allocated now."""
    native.reset_peak_memory(resolve_device(device))


def empty_cache(device: DeviceName | None = None) -> None:
    """Gives the freed buffers that were kept for reuse back to the device."""
    native.empty_cache(resolve_device(device))


def synchronize(device: DeviceName | None = None) -> None:
    """Waits for the work already sent to a device."""
    native.synchronize(resolve_device(device))

"""Checks on how code treats a device's memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from remotetensor import backend


def _allocated(devices: list[str]) -> dict[str, int]:
    # A backward pass that failed leaves its tensors in autograd's queue until the next one runs.
    with torch.inference_mode(False):
        torch.ones((), device="cpu", requires_grad=True).backward()
    gc.collect()
    return {device: backend.get_device(device).bytes_in_buffers() for device in devices}


@contextmanager
def no_leaks(device: backend.DeviceName | None = None) -> Iterator[None]:
    """Raises AssertionError if the block leaves more allocated: by default, on any device."""
    devices = backend.devices() if device is None else [backend.get_device(device).name]
    before = _allocated(devices)
    yield
    after = _allocated(devices)
    leaks = [f"{after[d] - before[d]} bytes on {d}" for d in devices if after[d] > before[d]]
    if leaks:
        raise AssertionError(f"leaked {' and '.join(leaks)}")


@contextmanager
def fail_allocation(nth: int, device: backend.DeviceName = "npu") -> Iterator[None]:
    """Makes the device's `nth` allocation in the block, from 1, raise torch.OutOfMemoryError."""
    if type(nth) is not int or not 0 < nth < 2**63:
        raise ValueError(f"allocations are counted in whole numbers from 1, so not {nth!r}")
    name = backend.get_device(device).name
    outer = backend.native.fail_allocation(name, nth)
    try:
        yield
    finally:
        backend.native.fail_allocation(name, outer)

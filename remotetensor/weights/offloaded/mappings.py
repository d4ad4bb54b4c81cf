"""Ranges of files as tensors, which take no memory until they are read."""

import ctypes
import os
import weakref

import torch
from torch import Tensor

from remotetensor.backend import native


class Mapping:
    """Unlike one of Python's, it costs no descriptor, and can be pointed at another range."""

    def __init__(self, descriptor: int, offset: int, size: int, shared: bool) -> None:
        self.size, self.address = size, 0
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
        self.point_at(descriptor, offset, shared)
        weakref.finalize(self, native.unmap_file, self.address, size).atexit = False

    def point_at(self, descriptor: int, offset: int, shared: bool) -> None:
        """Its tensors follow. Writes to them reach the file only if it is `shared`."""
        result = native.map_file(descriptor, offset, self.size, shared, self.address)
        if result < 0:
            raise OSError(-result, f"cannot map offloaded weights: {os.strerror(-result)}")
        self.address = result

    def memory(self) -> memoryview:
        """Valid only while the mapping lives."""
        return memoryview((ctypes.c_char * self.size).from_address(self.address)).cast("B")

    def tensor(self, start: int, size: int, owner: object = None) -> Tensor:
        """Its storage keeps the mapping and `owner` alive."""
        buffer = (ctypes.c_char * size).from_address(self.address + start)
        vars(buffer)["loan"] = loan = _Loan(self, owner)
        self._loans.add(loan)
        return torch.frombuffer(buffer, dtype=torch.uint8)

    def has_tensors(self) -> bool:
        return bool(self._loans)


class _Loan:
    def __init__(self, *kept: object) -> None:
        self.kept = kept

"""A call to make both ways, and the seeded tensors to make it with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from remotetensor import profiler
from remotetensor._torch.tensors import tree_map_only
from remotetensor.backend import DeviceName, get_device
from remotetensor.core.tensor import RemoteTensor
from remotetensor.testing.agreement import SUMMED, Tolerance, first_difference

DTypes = tuple[torch.dtype, ...]

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)
BOOL = (torch.bool,)
NUMBERS = FLOATS + INTEGERS
NUMBERS_AND_BOOL = NUMBERS + BOOL
ALL_DTYPES = (*NUMBERS_AND_BOOL, torch.int16, torch.int8, torch.uint8)


class Random:
    """Makes uniformly random tensors, the same ones for the same seed."""

    def __init__(self, dtype: torch.dtype, seed: int = 0) -> None:
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(
        self, *shape: int, low: float = -3, high: float = 3, dtype: torch.dtype | None = None
    ) -> Tensor:
        dtype = dtype or self.dtype
        fractions = torch.rand(shape, dtype=torch.float64, generator=self._generator)
        if dtype == torch.bool:
            return fractions < 0.5
        values = low + (high - low) * fractions
        return (values if dtype.is_floating_point else values.round().long()).to(dtype)

    def mask(self, *shape: int) -> Tensor:
        return self(*shape, dtype=torch.bool)

    def indices(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator)

    def channels_last(self, *shape: int) -> Tensor:
        return self(*shape).contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True)
class Case:
    operation: str
    variant: str
    """Which path through the kernel this takes."""
    function: Callable[..., Any]
    arguments: Callable[[Random], Sequence[Any]]
    dtypes: DTypes = FLOATS
    tolerance: Tolerance = SUMMED
    casts_to: torch.dtype | None = None

    def failure(self, dtype: torch.dtype, device: DeviceName | None = None) -> str | None:
        """What is wrong with our result, or None if it is torch's and came from our kernels."""
        arguments = self.arguments(Random(dtype))
        problem = compare_with_torch(self.function, arguments, self.tolerance, device)
        return problem and f"{self.operation} ({self.variant}) in {dtype_name(dtype)}: {problem}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compare_with_torch(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    tolerance: Tolerance,
    device: DeviceName | None = None,
) -> str | None:
    """The first difference from torch's result on the same device. A fallback counts as one."""
    place = get_device(device).torch_device

    def in_torch(copy: Callable[[Tensor], Tensor]) -> Any:
        return function(*tree_map_only(Tensor, copy, arguments))

    expected = in_torch(lambda x: copy_with_layout(x, lambda memory: memory.to(place, copy=True)))
    remote = tree_map_only(Tensor, lambda x: remote_with_layout(x, device), arguments)
    try:
        with profiler.strict(), profiler.profile() as profile:
            actual = function(*remote)
    except profiler.FallbackError as error:
        return str(error)
    if not profile.native and actual is not remote[0]:
        return "no kernel ran"
    return first_difference(
        actual, expected, tolerance, lambda: in_torch(lambda x: _in_float64(x).to(place))
    )


def copy_with_layout(x: Tensor, copy: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
    """Copies all of the memory under `x`, so that gaps, overlaps and the offset stay."""
    memory = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    return copy(memory).as_strided(x.shape, x.stride(), x.storage_offset())


def remote_with_layout(x: Tensor, device: DeviceName | None = None) -> Tensor:
    return copy_with_layout(x, lambda memory: RemoteTensor.from_torch(memory, device))


def _in_float64(x: Tensor) -> Tensor:
    return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)

"""torch's factories, with `device=` naming one of ours."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy.typing
import torch

from remotetensor.backend import DeviceName, device_of, get_device
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, wrap


def _filled(
    fill: Callable[[torch.Tensor], object],
    *size: Any,
    device: DeviceName | None,
    out: RemoteTensor | None = None,
    **options: Any,
) -> RemoteTensor:
    target = get_device(device)
    if out is not None:
        torch.empty(*size, device=out.device, out=out, **options)
        fill(out.detach())
        return out
    prototype = torch.empty(*size, device="meta", **options)
    if not storage.has_ordinary_memory(prototype):
        raise ValueError(f"a RemoteTensor is dense, so its layout cannot be {prototype.layout}")
    result = storage.empty_like(prototype, target)
    fill(result)
    return wrap(result.requires_grad_(prototype.requires_grad))


def _copied(values: torch.Tensor, device: DeviceName | None) -> RemoteTensor:
    result = RemoteTensor.from_torch(values.detach(), get_device(device))
    result.requires_grad_(values.requires_grad)
    return result


def empty(*size: Any, device: DeviceName | None = None, **options: Any) -> RemoteTensor:
    """As torch.empty."""
    return _filled(lambda _: None, *size, device=device, **options)


def zeros(*size: Any, device: DeviceName | None = None, **options: Any) -> RemoteTensor:
    """As torch.zeros."""
    return _filled(lambda x: x.zero_(), *size, device=device, **options)


def ones(*size: Any, device: DeviceName | None = None, **options: Any) -> RemoteTensor:
    """As torch.ones."""
    return _filled(lambda x: x.fill_(1), *size, device=device, **options)


def full(
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: torch.dtype | None = None,
    device: DeviceName | None = None,
    **options: Any,
) -> RemoteTensor:
    """As torch.full."""
    if dtype is None and options.get("out") is not None:
        dtype = options["out"].dtype
    value = torch.full((), fill_value, dtype=dtype, device="cpu")
    return _filled(lambda x: x.fill_(value), size, dtype=value.dtype, device=device, **options)


def rand(
    *size: Any,
    generator: torch.Generator | None = None,
    device: DeviceName | None = None,
    **options: Any,
) -> RemoteTensor:
    """As torch.rand, with the same numbers for the same seed."""
    return _filled(lambda x: x.uniform_(generator=generator), *size, device=device, **options)


def randn(
    *size: Any,
    generator: torch.Generator | None = None,
    device: DeviceName | None = None,
    **options: Any,
) -> RemoteTensor:
    """As torch.randn, with the same numbers for the same seed."""
    return _filled(lambda x: x.normal_(generator=generator), *size, device=device, **options)


def arange(*bounds: Any, device: DeviceName | None = None, **options: Any) -> RemoteTensor:
    """As torch.arange."""
    target = get_device(device)
    values = torch.arange(*bounds, device="cpu", **options)
    return _copied(values, target) if options.get("out") is None else cast(RemoteTensor, values)


def tensor(data: Any, *, device: DeviceName | None = None, **options: Any) -> RemoteTensor:
    """As torch.tensor."""
    return _copied(torch.tensor(data, device="cpu", **options), device)


def from_numpy(array: numpy.typing.NDArray[Any], device: DeviceName | None = None) -> RemoteTensor:
    """As torch.from_numpy: on the CPU, the tensor shares the array's memory."""
    return _shared_if_possible(torch.from_numpy(array), device)


def from_dlpack(source: Any, device: DeviceName | None = None) -> RemoteTensor:
    """As torch.from_dlpack: on the CPU, the tensor shares the source's memory."""
    return _shared_if_possible(torch.utils.dlpack.from_dlpack(source), device)


def _shared_if_possible(values: torch.Tensor, device: DeviceName | None) -> RemoteTensor:
    home = device_of(values)
    target = get_device(home if device is None else device)
    return (
        wrap(values) if target is home and home.is_host else RemoteTensor.from_torch(values, target)
    )

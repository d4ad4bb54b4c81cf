"""Puts tensors on storage of a chosen kind. Call these with dispatch off."""

from collections.abc import Sequence

import torch

from remotetensor import backend


def span_bytes(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def view_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def bytes_of(storage: torch.UntypedStorage, start: int, size: int) -> torch.Tensor:
    return view_of(storage, torch.uint8, start, [size], [1])


def empty_like(prototype: torch.Tensor, device: str) -> torch.Tensor:
    """As torch.empty_like, in one of the device's buffers."""
    layout = torch.empty_like(prototype, device="meta")
    buffer = backend.allocate(device, span_bytes(layout))
    return view_of(buffer, layout.dtype, 0, layout.shape, layout.stride())


def has_ordinary_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def make_growable(tensor: torch.Tensor) -> None:
    """Moves a tensor to torch's own memory if its storage is borrowed, and so cannot be resized."""
    storage = tensor.untyped_storage()
    if not storage.resizable():
        layout = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = view_of(storage.clone(), tensor.dtype, *layout)

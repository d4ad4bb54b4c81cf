"""Puts tensors on storage of a chosen kind. Call these with dispatch off."""

import weakref
from collections.abc import Iterable, Sequence

import torch

from remotetensor._torch.modes import inference_mode, jit_tracing, modes_off
from remotetensor._torch.tensors import is_wrapper, negative_view
from remotetensor.backend import Device
from remotetensor.core import views


def first_byte(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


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


def empty_like(prototype: torch.Tensor, device: Device) -> torch.Tensor:
    """As torch.empty_like, in one of the device's buffers."""
    layout = torch.empty_like(prototype, device="meta")
    buffer = device.allocate(span_bytes(layout))
    return view_of(buffer, layout.dtype, 0, layout.shape, layout.stride())


def has_ordinary_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def has_storage(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in a storage of its own."""
    return has_ordinary_memory(tensor) and not (tensor.is_meta or is_wrapper(tensor))


def is_in_host_memory(value: object) -> bool:
    """Whether it is a tensor with a storage of its own that the host can address."""
    return isinstance(value, torch.Tensor) and value.is_cpu and has_storage(value)


def has_outgrown(tensor: torch.Tensor) -> bool:
    """A failed resize leaves the larger shape on the small buffer."""
    return first_byte(tensor) + span_bytes(tensor) > tensor.untyped_storage().nbytes()


def view_like(tensor: torch.Tensor, storage: torch.UntypedStorage, start: int = 0) -> torch.Tensor:
    """The tensor as it lies in a copy of its storage, or of the part from the byte `start` on."""
    offset = int(tensor.storage_offset()) - start // tensor.element_size()
    view = view_of(storage, tensor.dtype, offset, tensor.shape, tensor.stride())
    if tensor.is_neg():
        view = negative_view(view).detach()
    return view.conj().detach() if tensor.is_conj() else view


def put_on(tensor: torch.Tensor, storage: torch.UntypedStorage, start: int = 0) -> None:
    """As `view_like`, in place."""
    with inference_mode(tensor.is_inference()):
        tensor.data = view_like(tensor, storage, start)


def relocate(tensors: Iterable[torch.Tensor], device: Device) -> int:
    """Moves the tensors' whole storages to a device, and returns the bytes copied.

    The tensors keep their identity, their layout, their history and their ties to one another.
    """
    if jit_tracing():  # It would record the move.
        return 0
    copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    with modes_off():
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            source = tensor.untyped_storage()
            if source not in copies:
                size = source.nbytes()
                copies[source] = device.allocate(size)
                bytes_of(copies[source], 0, size).copy_(bytes_of(source, 0, size))
            put_on(tensor, copies[source])
    return sum(source.nbytes() for source in copies)


def make_growable(tensor: torch.Tensor) -> None:
    """Moves a tensor to torch's own memory if its storage is borrowed, and so cannot be resized."""
    storage = tensor.untyped_storage()
    if not storage.resizable():
        grow(tensor, storage.clone())


def grow(tensor: torch.Tensor, larger: torch.UntypedStorage) -> None:
    """Puts a tensor and its views on a copy of their storage, as growing does in torch."""
    old = tensor.untyped_storage()
    for view in views.other_views([tensor]):
        follow(view, larger, old)
    put_on(tensor, larger)


def follow(
    view: torch.Tensor, new: torch.UntypedStorage, old: torch.UntypedStorage, start: int = 0
) -> None:
    """As `put_on`, for a tensor that we only found."""
    if not old.resizable():  # It may be the base of a NumPy array, which cannot follow.
        weakref.finalize(view, id, old).atexit = False
    put_on(view, new, start)

"""Copies of a sample's operands that keep their strides, offsets and shared memory."""

import torch

import remotetensor as rt
from remotetensor import backend


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def _copy(operands, allocate, kind):
    storages, copies = {}, {}

    def copy(tensor):
        if tensor.layout != torch.strided or not tensor.is_cpu:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        source = tensor.detach().resolve_conj().resolve_neg()
        original = source.untyped_storage()
        if original not in storages:
            storages[original] = allocate(original.nbytes()).copy_(original)
        layout = (source.storage_offset(), source.shape, source.stride())
        copied = torch.empty(0, dtype=source.dtype).set_(storages[original], *layout)
        copied.__class__ = kind
        return copied.requires_grad_() if tensor.requires_grad else copied

    def copy_once(tensor):
        if id(tensor) not in copies:
            copies[id(tensor)] = copy(tensor)
        return copies[id(tensor)]

    return map_tensors(copy_once, operands)


def plain_copy(operands):
    return _copy(operands, torch.UntypedStorage, torch.Tensor)


def remote_copy(operands, growable=False):
    """In our buffers, or if `growable` in torch's, where the results of fallbacks are."""
    allocate = torch.UntypedStorage if growable else backend.host().allocate
    return _copy(operands, allocate, rt.RemoteTensor)


def float64_copy(operands, jitter=0.0):
    """Each value is moved up or down, at random, by `jitter` times itself."""
    generator = torch.Generator().manual_seed(0)

    def widen(tensor):
        if not tensor.is_floating_point():
            return tensor
        signs = 2 * torch.randint(2, tensor.shape, generator=generator).double() - 1
        wide = tensor.detach().double() * (1 + jitter * signs)
        return wide.requires_grad_(tensor.requires_grad)

    return map_tensors(widen, plain_copy(operands))


def upstream_gradient(output):
    """Exact in every dtype, and different for neighbouring elements."""
    return (torch.arange(output.numel()) % 7 - 2).view(output.shape).to(output.dtype)

"""Keeps plain views of a float weight tied to it when it is offloaded, or comes back."""

from collections.abc import Iterable

import torch
from torch import Tensor

from remotetensor._torch.tensors import is_wrapper
from remotetensor.core import storage, views
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.layout import Layout


def bring_along(replacements: Iterable[tuple[Tensor, Tensor]], known: set[int]) -> None:
    """Puts the views of each pair's first tensor on the memory of its second. Dispatch is off.

    `known` has the ids of the model's own tensors.
    """
    pairs = [(old, new) for old, new in replacements if _has_floats(old) and _has_floats(new)]
    plain = [old for old, _ in pairs if not is_wrapper(old)]
    used = views.storages_used_elsewhere(plain)
    homes: dict[torch.UntypedStorage, list[tuple[Tensor, Tensor]]] = {}
    for old, new in pairs:
        own = old.shared.exported if isinstance(old, WrappedWeight) else {old.untyped_storage()}
        for memory in own if is_wrapper(old) else used.intersection(own):
            homes.setdefault(memory, []).append((old, new))
    for view in views.tensors_on(homes.keys()):
        for old, new in () if id(view) in known else homes[view.untyped_storage()]:
            if _follow(view, old, new):
                break


def _has_floats(tensor: Tensor) -> bool:
    if isinstance(tensor, WrappedWeight):
        return tensor.can_train()
    return storage.has_ordinary_memory(tensor) and not (tensor.is_meta or is_wrapper(tensor))


def _follow(view: Tensor, old: Tensor, new: Tensor) -> bool:
    start, first = storage.first_byte(old), storage.first_byte(view)
    is_inside = start <= first and first + storage.span_bytes(view) <= start + old.nbytes
    if not is_inside or Layout.of(old)._replace(offset=0) != Layout.of(new):
        return False
    target = new.plain_alias() if isinstance(new, WrappedWeight) else new
    if target is None or target.device != view.device or start % view.element_size():
        return False
    storage.follow(view, target.untyped_storage(), view.untyped_storage(), start)
    return True

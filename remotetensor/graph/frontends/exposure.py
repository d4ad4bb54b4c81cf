"""Tells when a weight may be written behind its version counter. Dispatch is off."""

import sys
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from remotetensor._torch.tensors import is_shared_between_processes
from remotetensor.backend import native
from remotetensor.core import storage, views
from remotetensor.core.tensor import RemoteTensor

_METHODS = ("numpy", "__array__", "__dlpack__", "untyped_storage", "storage", "data_ptr")

# `cpu` and `to_torch` come to `as_subclass`, and `other.data = weight` to `_assign_to`.
native.set_exposing_names(
    {"data", "as_subclass", "_assign_to", *_METHODS}
    | {Tensor.data.__get__, *(getattr(Tensor, name) for name in _METHODS)}  # type: ignore[attr-defined]
)


class Memory:
    """A storage. All that freeze it share one of these, so that other references to it show."""

    def __init__(self, held: torch.UntypedStorage) -> None:
        self._storage = held

    @staticmethod
    def of(tensor: Tensor) -> "Memory":
        held = tensor.untyped_storage()
        return _memories.setdefault(id(held), Memory(held))

    def watch(self) -> native.Watch:
        """It counts the times that a RemoteTensor on these bytes hands them out."""
        return native.Watch(self._storage.data_ptr(), self._storage.nbytes())

    def references(self) -> int:
        return sys.getrefcount(self._storage)

    def has_other_owners(self) -> bool:
        return views.is_foreign(self._storage) or is_shared_between_processes(self._storage)


_memories = weakref.WeakValueDictionary[int, Memory]()


def lent_out(weights: Iterable[Tensor]) -> set[int]:
    """The ids of those that something other than these could write at any time, unseen."""
    own = {id(x): x for x in weights}
    seen = [x for x in own.values() if type(x) is RemoteTensor and storage.is_in_host_memory(x)]
    memories = {id(x): Memory.of(x) for x in seen}
    aliased = set(map(id, views.storages_used_elsewhere(seen)))
    unheld = torch.empty(0, device="cpu")
    usual = Memory.of(unheld).references()

    def is_ours_alone(weight: Tensor) -> bool:
        memory = memories[id(weight)]
        is_held = id(weight.untyped_storage()) in aliased or memory.references() > usual
        return not (is_held or memory.has_other_owners())

    return own.keys() - set(map(id, filter(is_ours_alone, seen)))


def why_lent(weight: Tensor) -> str:
    if type(weight) is not RemoteTensor:
        return "it is no RemoteTensor: call `accelerate` again"
    if Memory.of(weight).has_other_owners():
        return "an array or another process may own its memory: assign a clone to its `.data`"
    return "something else holds its memory, such as a state_dict, an array or an output's grad_fn"

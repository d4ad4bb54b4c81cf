"""Finds whatever else uses a tensor's memory, so that it is not left behind. Dispatch is off."""

import gc
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from remotetensor._torch.tensors import (
    frees_its_own_memory,
    is_held_natively,
    is_wrapper,
    storage_users,
)

BORROWED, _ASSIGNED = "is_borrowed", "was_assigned"
"""A storage's attributes, if an array may own its memory: a move found it so, or `.data =` did."""

_PRIVATE = "is_private"


def note_private(tensor: Tensor) -> None:
    """Of one whose memory nothing else can reach, as a buffer that we have read a file into."""
    vars(tensor.untyped_storage())[_PRIVATE] = True


def may_be_borrowed(memory: torch.UntypedStorage) -> bool:
    return not (memory.resizable() or _PRIVATE in vars(memory) or frees_its_own_memory(memory))


def note_assigned(data: Tensor) -> None:
    """Of a plain tensor that has become a RemoteTensor's data."""
    if not is_wrapper(data) and may_be_borrowed(memory := data.untyped_storage()):
        vars(memory)[_ASSIGNED] = True


def is_foreign(memory: torch.UntypedStorage) -> bool:
    return BORROWED in vars(memory) or _ASSIGNED in vars(memory)


def storages_used_elsewhere(tensors: Sequence[Tensor]) -> set[torch.UntypedStorage]:
    """Those of theirs that another tensor, an array or an autograd graph has a hold on."""
    users = Counter(tensor.untyped_storage() for tensor in tensors)
    exported = (x for x in tensors if is_held_natively(x) and not x.requires_grad)
    return {x.untyped_storage() for x in exported} | {
        storage for storage, count in users.items() if storage_users(storage) > count
    }


def other_views(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The other Python tensors on their storages."""
    known = set(map(id, tensors))
    return [x for x in tensors_on(storages_used_elsewhere(tensors)) if id(x) not in known]


def tensors_on(storages: Iterable[torch.UntypedStorage]) -> list[Tensor]:
    wanted = {storage for storage in storages if storage.nbytes()}
    found = _search(wanted)
    counts = Counter(tensor.untyped_storage() for tensor in found)
    if any(storage_users(x) > counts[x] for x in wanted) and gc.get_freeze_count():
        # `gc.freeze` may hide the rest. To freeze again would make newer objects leak.
        gc.unfreeze()
        return _search(wanted)
    return found


def _search(wanted: set[torch.UntypedStorage]) -> list[Tensor]:
    # Torch keeps no list of them, but every instance refers to its class.
    classes = (Tensor, *Tensor.__subclasses__())
    return [
        found
        for found in (gc.get_referrers(*classes) if wanted else ())
        if type(found) in classes and not is_wrapper(found) and found.untyped_storage() in wanted
    ]


def private_file_mappings() -> list[range]:
    """The addresses at which this process reads files, such as checkpoints, in place."""
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    return [
        range(*(int(end, 16) for end in span.split(b"-")))
        for span, permissions, _, _, inode, *_ in rows
        if permissions.endswith(b"p") and inode != b"0"
    ]

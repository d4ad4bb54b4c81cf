"""Points a model on the meta device at its safetensors files, without reading its weights."""

import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from remotetensor._torch.modules import TRANSFORMERS_INITIALIZER, put_own_tensor
from remotetensor.backend import host
from remotetensor.core import storage
from remotetensor.core.tensor import PLAIN_TYPES
from remotetensor.model.checkpoint_files import Keys, entries_of, files_of, holds_checkpoint
from remotetensor.model.file_format import dtype_kind, mismatch, require_match
from remotetensor.model.offloading import streamer_of
from remotetensor.model.parameters import Slot, require_filled, slots
from remotetensor.model.transaction import Transaction
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.offloaded.safetensors_header import Entry
from remotetensor.weights.offloaded.sources import InFile
from remotetensor.weights.offloaded.streamer import Stored, Streamer

_COMPARED_AT_ONCE = 1 << 22


class _Checkpoint(Keys):
    def __init__(self, model: nn.Module, path: Path) -> None:
        self.entries = entries_of(files_of(path))
        super().__init__(model, self.entries)
        unused = sorted(self.entries.keys() - self.keys_of(_by_name(model)))
        self._unused = {key.rpartition(".")[0]: key for key in unused}
        self._same_values = functools.cache(_same_values)

    def conflict(self, names: list[str]) -> str | None:
        """Why the names cannot be one tensor."""
        for one, other in itertools.pairwise(dict.fromkeys(self.keys_of(names))):
            if not self._same_values(self.entries[one], self.entries[other]):
                return (
                    f"{one} and {other} differ in the file, but are tied in the model: give one "
                    "of them a tensor of its own"
                )
        return None

    def missing_scale(self, key: str) -> str | None:
        """Float8 weights are often stored beside scales, without which they mean nothing."""
        entry = self.entries[key]
        is_narrow = entry.dtype and entry.dtype.is_floating_point and entry.dtype.itemsize == 1
        extra = self._unused.get(key.rpartition(".")[0]) or self._unused.get(key)
        if is_narrow and extra:
            return f"{key} is {entry.dtype_name} and comes with {extra}, which the model lacks"
        return None


def fill(
    transaction: Transaction, path: str | os.PathLike[str] | None, folder: Path | None
) -> None:
    """From `accelerate`'s `checkpoint`, or from its `offload_dir` if that holds one."""
    model = transaction.model
    if not any(slot.tensor.is_meta for slot in slots(model)):
        if path is not None and not streamer_of(model):
            raise ValueError("`checkpoint` is for a model on the meta device: this one has weights")
        return
    if path is None and folder and holds_checkpoint(folder):
        path = folder
    if path is not None:
        require_filled(model)
        transaction.replace(_replacements(transaction, Path(path).resolve()))


def _replacements(transaction: Transaction, path: Path) -> list[tuple[Tensor, Tensor]]:
    """They are all offloaded: `arrange_weights` reads in those that are to stay."""
    model, streamer = transaction.model, Streamer(host(), None, None)
    checkpoint, held = _Checkpoint(model, path), {slot.name: slot for slot in slots(model)}
    replacements, problems = [], _extra_states(model, checkpoint)
    for tensor, names in _ties(transaction, checkpoint):
        tied = {id(old): old for old in (tensor, *(held[name].tensor for name in names))}.values()
        key = next(iter(checkpoint.keys_of(names)), "")
        entry = checkpoint.entries[key] if key else None
        new: Tensor | None = None
        if _keeps_its_values(held[names[0]], tensor, entry):
            new = tensor if len(tied) > 1 else None
        elif entry is None:
            if (new := _recomputed(transaction, held[names[0]])) is None:
                problems.append(f"the checkpoint has no {names[0]}")
        elif problem := (
            mismatch(names[0], tensor, entry.shape, entry.dtype, entry.dtype_name)
            or checkpoint.missing_scale(key)
            or checkpoint.conflict(names)
        ):
            problems.append(problem)
        else:
            new = _from_entry(tensor, entry, streamer)
        if new is not None:
            replacements += [(old, new) for old in tied]
    require_match(path, problems)
    return replacements


def _keeps_its_values(slot: Slot, tensor: Tensor, entry: Entry | None) -> bool:
    """Most that have values are loaded too: `init_empty_weights` gives buffers initial ones."""
    if tensor.is_meta:
        return False
    if entry is None or type(tensor) not in PLAIN_TYPES or not storage.has_ordinary_memory(tensor):
        return True
    if isinstance(tensor, nn.Parameter):
        return tensor.shape != entry.shape  # Such as a new head.
    return not slot.is_persistent


def _extra_states(model: nn.Module, checkpoint: _Checkpoint) -> list[str]:
    """`set_extra_state` may do anything, so a failure could not undo it."""
    names = (
        f"{path}._extra_state".lstrip(".")
        for path, module in model.named_modules()
        if type(module).set_extra_state is not nn.Module.set_extra_state
    )
    return [f"only load_state_dict can load {key}" for key in checkpoint.keys_of(names)]


def _same_values(one: Entry, other: Entry) -> bool:
    if one.dtype is None or other.dtype is None or one.shape != other.shape:
        return False
    if dtype_kind(one.dtype) != dtype_kind(other.dtype):
        return False
    one, other = sorted((one, other), key=lambda entry: -entry.size)
    both = [
        Stored(InFile.of(entry).converted(entry.dtype, one.dtype), one.size)
        for entry in (one, other)
    ]
    for start in range(0, one.size, _COMPARED_AT_ONCE):
        size = min(_COMPARED_AT_ONCE, one.size - start)
        if not torch.equal(*(stored.part(start, size).read() for stored in both)):
            return False
    return True


def _by_name(model: nn.Module) -> dict[str, Tensor]:
    return {slot.name: slot.tensor for slot in slots(model)}


def _on_stand_ins(
    transaction: Transaction, model: nn.Module, action: Callable[[], object]
) -> dict[str, Tensor]:
    """Runs `action` while a model has new meta tensors, and undoes what it did to the modules.

    Returns, by name, the original whose stand-in the action left there.
    """
    held = _by_name(model)
    stand_ins = {id(tensor): _stand_in(tensor) for tensor in held.values()}
    states = [(vars(module), dict(vars(module))) for module in model.modules()]

    def undo() -> None:
        for state, before in states:
            state |= before
            for name in state.keys() - before.keys():
                del state[name]

    transaction.on_failure.callback(undo)
    for state, before in states:
        state |= {k: copy.copy(v) for k, v in before.items() if type(v) in (dict, list, set)}
    for _, module, name, tensor in slots(model):
        put_own_tensor(module, name, stand_ins[id(tensor)])
    action()
    originals, now = {id(stand_ins[id(x)]): x for x in held.values()}, _by_name(model)
    undo()
    return {name: originals.get(id(now.get(name)), old) for name, old in held.items()}


def _stand_in(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor) or not storage.has_ordinary_memory(tensor):
        return tensor
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _ties(transaction: Transaction, checkpoint: _Checkpoint) -> Iterator[tuple[Tensor, list[str]]]:
    """Each tensor with its names. Some ways of building on the meta device lose ties, so they are
    made again, unless the checkpoint tells the tensors apart."""
    held = tied = _by_name(transaction.model)
    if callable(tie_weights := getattr(transaction.model, "tie_weights", None)):
        tied = _on_stand_ins(transaction, transaction.model, tie_weights)
    for tensor, names in _grouped(tied):
        if checkpoint.conflict(names):
            yield from _grouped({name: held[name] for name in names})
        else:
            yield tensor, names


def _grouped(tensors: dict[str, Tensor]) -> Iterable[tuple[Tensor, list[str]]]:
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in tensors.items():
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return found.values()


def _from_entry(tensor: Tensor, entry: Entry, streamer: Streamer) -> Tensor:
    if not tensor.numel():
        return torch.empty_like(tensor, device="cpu", requires_grad=tensor.requires_grad)
    source = InFile.of(entry).converted(entry.dtype, tensor.dtype)
    weight = OffloadedWeight.in_checkpoint(source, tensor, streamer)
    weight.requires_grad = tensor.requires_grad
    return weight


def _recomputed(transaction: Transaction, slot: Slot) -> Tensor | None:
    """A buffer that no checkpoint holds, such as rotary frequencies, if the model can make it."""
    _, module, attribute, blank = slot
    initialize = getattr(transaction.model, TRANSFORMERS_INITIALIZER, None)
    has_values = any(not parameter.is_meta for parameter in module.parameters())
    if initialize is None or has_values or slot.is_persistent:
        return None
    # Two different fillings tell a buffer that was set from one that was left alone.
    results = [torch.full_like(blank, filling, device="cpu") for filling in (0, 1)]

    def recompute() -> None:
        for result in results:
            setattr(module, attribute, result)
            initialize(module)

    _on_stand_ins(transaction, module, recompute)
    return results[0] if torch.equal(*results) else None

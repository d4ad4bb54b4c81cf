"""Saves a model, quantized weights included, to one file, and fills a model from it."""

import os
import uuid
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from remotetensor import backend
from remotetensor._torch.distributed import is_dtensor
from remotetensor.backend.sizes import Size
from remotetensor.core import storage
from remotetensor.model import file_format, parameters
from remotetensor.model.destination import Destination, home_of
from remotetensor.model.parameters import Slot, is_trainable, wrapped_weights
from remotetensor.model.staging import Staging, room_for
from remotetensor.model.transaction import Transaction, transact
from remotetensor.weights.base import WrappedWeight

_Model = TypeVar("_Model", bound=nn.Module)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a model's parameters and buffers to one file, quantized weights as they are.

    The file appears whole or not at all: if this fails, an earlier file at `path` is untouched.

    It includes the buffers that `state_dict` leaves out. A model that is sharded, or has a module
    with `get_extra_state`, is refused. So is one that another thread writes to meanwhile.
    """
    parameters.require_module(model)
    names: dict[object, str] = {}
    tensors, ties = {}, {}
    held = _slots(model)
    for name, *_, tensor in held:
        if tensor.is_meta or is_lazy(tensor) or not storage.has_ordinary_memory(tensor):
            raise ValueError(f"cannot save {name}: it is sparse, lazy or on the meta device")
        first = names.setdefault(parameters.tie_key(tensor), name)
        if first == name:
            tensors[name] = tensor
        else:
            ties[name] = first
    transient = [slot.name for slot in held if not slot.is_persistent]

    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its folder does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {path}: it is a folder, so name a file in it")
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.touch(exist_ok=False)
        file_format.write(draft, file_format.Contents(tensors, ties, transient))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if target.is_file():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def load(
    model: _Model,
    path: str | os.PathLike[str],
    device: backend.DeviceName | None = None,
    *,
    max_memory: Size | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
) -> _Model:
    """Fills a model from a file that `save` wrote, accelerates it, and returns it.

    The model may be on the meta device, and then takes the file's dtypes. A file that is damaged
    or made for another model raises ValueError. Whatever the error, the model is as it was.
    For that, the tensors that it overwrites are copied first: a model on the meta device needs no
    such memory. `max_memory` and `offload_dir` are `accelerate`'s.
    """

    def prepare(transaction: Transaction) -> None:
        target = home_of(model) if device is None else device
        destination = Destination(model, target, max_memory, offload_dir)
        room = room_for(destination.device, destination.max_memory)
        _fill(transaction, Path(path), Staging(room, destination.folder))
        destination.apply(transaction)

    transact(model, prepare)
    return model


def _fill(transaction: Transaction, path: Path, staging: Staging) -> None:
    """It reads one tensor at a time."""
    held = _slots(transaction.model)
    if any(slot.tensor.is_meta for slot in held):
        parameters.require_filled(transaction.model)
    file, replacements = file_format.Reader(path), []
    made: dict[object, Tensor] = {}
    for tensor, key in _match(held, file, path):
        if key not in file.index.quantized and _is_writable(tensor):
            transaction.write(tensor, file.read(key))
            continue
        # Building on the meta device tends to lose ties, so there the file's are made again.
        if (tie := key if tensor.is_meta else parameters.tie_key(tensor)) not in made:
            new = file.read(key) if tensor.is_meta else file.read(key).to(tensor.dtype)
            made[tie] = staging.hold(new, parameters.is_matrix(tensor) and new.is_floating_point())
        parameters.set_trainable(made[tie], is_trainable(tensor))
        replacements.append((tensor, made[tie]))
    transaction.replace(replacements)
    staging.streamer.names = frozenset(slot.name for slot in held)


def _slots(model: nn.Module) -> list[Slot]:
    wrapped_weights(model)  # They catch up with their updates.
    if any(map(is_dtensor, model.parameters())):
        raise ValueError("a sharded model is saved and loaded with torch.distributed.checkpoint")
    for prefix, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(
                f"{prefix or 'the model'} has extra state, which this file cannot hold: use its "
                "state_dict"
            )
    return parameters.slots(model)


def _match(held: list[Slot], file: file_format.Reader, path: Path) -> list[tuple[Tensor, str]]:
    """Each of the model's tensors that the file fills, with the name of the file's."""
    keys = {name: name for name in file.names} | file.index.ties
    known = {*(slot.name for slot in held), *file.index.transient}
    problems = [f"the model has no {name}" for name in keys if name not in known]
    pairs: dict[int, tuple[Tensor, str]] = {}
    first_names: dict[object, str] = {}
    for slot in held:
        name, tensor, key = slot.name, slot.tensor, keys.get(slot.name)
        problem = f"the file has no {name}"
        if key is not None:
            source = file.blank(key)
            # A buffer that is not persistent is a cache. An empty one takes the file's size.
            shape = tensor.shape if tensor.is_meta and not slot.is_persistent else source.shape
            problem = file_format.mismatch(name, tensor, shape, source.dtype, str(source.dtype))
        if key is None or problem:
            if slot.is_persistent or tensor.is_meta:  # Otherwise the model can keep its own.
                problems.append(problem)
        elif key != keys[first := first_names.setdefault(parameters.tie_key(tensor), name)]:
            problems.append(f"{name} is tied to {first} in the model, but not in the file")
        else:
            pairs[id(tensor)] = tensor, key
    file_format.require_match(path, problems)
    return list(pairs.values())


def _is_writable(tensor: Tensor) -> bool:
    if tensor.is_meta or isinstance(tensor, WrappedWeight):
        return False
    return storage.has_ordinary_memory(tensor) and all(
        stride or size < 2 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )

"""Saves a model, quantized weights included, to one file, and fills a model from it."""

import os
import uuid
from pathlib import Path
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from remotetensor import backend
from remotetensor._torch import is_persistent, own_tensors
from remotetensor.backend.sizes import Size
from remotetensor.core import storage
from remotetensor.model import file_format
from remotetensor.model.placement import Placement
from remotetensor.model.state_dict import is_trainable, set_trainable, wrapped_weights
from remotetensor.model.tensors import require_filled, require_module, tie_key
from remotetensor.model.transaction import Transaction, transact
from remotetensor.weights import WrappedWeight
from remotetensor.weights.offloaded import OffloadedWeight
from remotetensor.weights.quantized import QuantizedWeight

_Model = TypeVar("_Model", bound=nn.Module)


class _Slot(NamedTuple):
    tensor: Tensor
    persistent: bool
    """False for a buffer that `state_dict` leaves out."""


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a model's parameters and buffers to one file, quantized weights as they are.

    The file appears whole or not at all: if this fails, an earlier file at `path` is untouched.
    """
    require_module(model)
    names: dict[object, str] = {}
    tensors, ties = {}, {}
    slots = _slots(model)
    for name, (tensor, _) in slots.items():
        if (
            tensor.is_meta
            or nn.parameter.is_lazy(tensor)
            or not storage.has_ordinary_memory(tensor)
        ):
            raise ValueError(f"cannot save {name}: it is sparse, lazy or on the meta device")
        first = names.setdefault(tie_key(tensor), name)
        if first == name:
            tensors[name] = tensor.for_saving() if isinstance(tensor, OffloadedWeight) else tensor
        else:
            ties[name] = first
    transient = [name for name, slot in slots.items() if not slot.persistent]

    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its folder does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {path}: it is a folder, so name a file in it")
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.is_file() else draft).stat().st_mode
        file_format.write(draft, file_format.Contents(tensors, ties, transient))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask.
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
    `max_memory` and `offload_dir` are `accelerate`'s.
    """
    require_module(model)

    def prepare(transaction: Transaction) -> None:
        placement = Placement.of(model, device, max_memory, offload_dir)._replace(is_named=True)
        _fill(transaction, Path(path))
        placement.apply(transaction)

    transact(model, prepare)
    return model


def _fill(transaction: Transaction, path: Path) -> None:
    slots = _slots(transaction.model)
    if any(slot.tensor.is_meta for slot in slots.values()):
        require_filled(transaction.model)
    replacements, writes = _plan(slots, _match(slots, file_format.read(path), path))
    while writes:  # The file's values are let go as the old ones are set aside.
        transaction.write(*writes.pop())
    transaction.replace(replacements)


def _slots(model: nn.Module) -> dict[str, _Slot]:
    wrapped_weights(model)  # They catch up with their updates.
    slots = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(
                f"{prefix or 'the model'} has extra state, which this file cannot hold: use its "
                "state_dict"
            )
        for name, tensor in own_tensors(module).items():
            slots[f"{prefix}.{name}".lstrip(".")] = _Slot(tensor, is_persistent(module, name))
    return slots


def _match(
    slots: dict[str, _Slot], contents: file_format.Contents, path: object
) -> dict[str, Tensor]:
    """The file's tensor for each slot that takes one."""
    stored = contents.tensors | {name: contents.tensors[to] for name, to in contents.ties.items()}
    problems = [
        f"the model has no {name}"
        for name in stored
        if name not in slots and name not in contents.transient
    ]
    sources: dict[str, Tensor] = {}
    first_names: dict[object, str] = {}
    for name, (tensor, persistent) in slots.items():
        source = stored.get(name)
        problem = _mismatch(name, tensor, source, persistent)
        if source is None or problem:
            # A buffer that is not persistent is a cache: the model can keep its own.
            if persistent or tensor.is_meta:
                problems.append(problem)
        elif source is not stored[first := first_names.setdefault(tie_key(tensor), name)]:
            problems.append(f"{name} is tied to {first} in the model, but not in the file")
        else:
            sources[name] = source
    file_format.require_match(path, problems)
    return sources


def _mismatch(name: str, tensor: Tensor, source: Tensor | None, persistent: bool) -> str:
    if source is None:
        return f"the file has no {name}"
    # An empty cache takes the size that it had grown to.
    if source.shape != tensor.shape and (persistent or not tensor.is_meta):
        shapes = f"{tuple(source.shape)} in the file, and {tuple(tensor.shape)} in the model"
        return f"{name} has the shape {shapes}"
    if len({(x.is_floating_point(), x.is_complex()) for x in (source, tensor)}) > 1:
        return f"{name} is {source.dtype} in the file, and {tensor.dtype} in the model"
    return ""


_Pairs = list[tuple[Tensor, Tensor]]


def _is_writable(tensor: Tensor) -> bool:
    if (
        tensor.is_meta
        or isinstance(tensor, WrappedWeight)
        or not storage.has_ordinary_memory(tensor)
    ):
        return False
    return all(
        stride or size < 2 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _plan(slots: dict[str, _Slot], sources: dict[str, Tensor]) -> tuple[_Pairs, _Pairs]:
    """The tensors to replace and those to write to, each with its new contents."""
    replacements, writes, used = [], [], set()
    made: dict[object, Tensor] = {}
    targets = {id(slots[name].tensor): (slots[name].tensor, new) for name, new in sources.items()}
    for tensor, source in targets.values():
        if not isinstance(source, QuantizedWeight) and _is_writable(tensor):
            writes.append((tensor, source))
            continue
        # Building on the meta device tends to lose ties, so there the file's are made again.
        if (new := source if tensor.is_meta else made.get(tie_key(tensor))) is None:
            new = made[tie_key(tensor)] = source.to(tensor.dtype, copy=id(source) in used)
        used.add(id(source))
        set_trainable(new, is_trainable(tensor))
        replacements.append((tensor, new))
    return replacements, writes

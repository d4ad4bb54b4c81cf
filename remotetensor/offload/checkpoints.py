"""Points a model on the meta device at its safetensors files, without reading its matrices."""

import contextlib
import copy
import errno
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from remotetensor import interrupts, storage, torch_internals
from remotetensor.files.model_format import require_match
from remotetensor.model_tensors import is_partly_frozen
from remotetensor.offload.files import CheckpointFile
from remotetensor.offload.safetensors_header import LONGEST_HEADER, Entry, read_header
from remotetensor.offload.sources import InFile
from remotetensor.offload.streamer import Stored, Streamer
from remotetensor.offload.weight import OffloadedWeight
from remotetensor.wrapped import Layout


def holds_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        for pattern in (
            "model.safetensors",
            "model.safetensors.index.json",
            "*.safetensors.index.json",
        ):
            if len(found := list(path.glob(pattern))) == 1:
                return _files(found[0])
        if not holds_checkpoint(path):
            raise FileNotFoundError(f"the folder {path} has no safetensors file")
        return sorted(path.glob("*.safetensors"))
    return _shards(path) if path.suffix == ".json" else [path]


def _shards(index: Path) -> list[Path]:
    file = CheckpointFile(index)
    text = os.pread(file.descriptor, min(file.size, LONGEST_HEADER), 0)
    try:
        names = json.loads(text)["weight_map"].values()
        shards = [index.parent / name for name in dict.fromkeys(names)]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(f"{index} is not the index of a sharded checkpoint") from None
    for shard in shards:
        if not shard.exists():
            raise FileNotFoundError(errno.ENOENT, f"{index} names a missing shard", str(shard))
    return shards


def _entries(path: Path) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name in interrupts.between(_files(path)):
        for key, entry in read_header(CheckpointFile(name)).items():
            if key in entries:
                raise ValueError(
                    f"{key} is in both {entries[key].file.path} and {name}: name one file"
                )
            entries[key] = entry
    return entries


def attach_checkpoint(model: nn.Module, path: Path) -> list[tuple[Tensor, Tensor]]:
    """The replacements for a model's meta tensors. The model is left as it is.

    Matrices stay in the files. Dispatch is off.
    """
    stored = _entries(path)
    keys = dict(zip(_current_names(model, stored), stored, strict=False)) | {k: k for k in stored}
    # transformers' checkpoints may have been saved with a head, or without one.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def keys_of(names: Iterable[str]) -> list[str]:
        forms = (key for name in names for key in (name, prefix + name, name.removeprefix(prefix)))
        return [keys[form] for form in forms if form in keys]

    held = _by_name(model)
    unused = {key.rpartition(".")[0]: key for key in sorted(stored.keys() - keys_of(held))}
    streamer, partly_frozen = Streamer("cpu", None, None), is_partly_frozen(model)
    replacements, problems = [], []
    for tensor, names in interrupts.between(_ties(model)):
        tied = {id(old): old for old in (tensor, *(held[name] for name in names))}.values()
        new: Tensor | None = None
        if not tensor.is_meta:
            new = tensor if len(tied) > 1 else None
        elif not (found := keys_of(names)):
            if (new := _recomputed(model, names[0])) is None:
                problems.append(f"the checkpoint has no {names[0]}")
        elif problem := _mismatch(names[0], tensor, stored[found[0]]) or _unscaled(
            found[0], stored[found[0]], unused
        ):
            problems.append(problem)
        else:
            stays = not isinstance(tensor, nn.Parameter) or (tensor.requires_grad and partly_frozen)
            new = _from_entry(tensor, stored[found[0]], streamer, stays)
        if new is not None:
            replacements += [(old, new) for old in tied]
    require_match(path, problems)
    return replacements


def _by_name(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict((*parameters, *model.named_buffers(remove_duplicate=False)))


@contextlib.contextmanager
def _on_stand_ins(model: nn.Module) -> Iterator[dict[int, Tensor]]:
    """Gives a model new meta tensors for a while, and then undoes what was done to its modules.

    It yields the originals, by the id of their stand-ins.
    """
    originals = {id(tensor): tensor for tensor in _by_name(model).values()}
    stand_ins = {key: _stand_in(tensor) for key, tensor in originals.items()}
    states = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for state, before in states:
            state |= {k: copy.copy(v) for k, v in before.items() if type(v) in (dict, list, set)}
        for module in model.modules():
            for name, tensor in torch_internals.own_tensors(module).items():
                torch_internals.put_own_tensor(module, name, stand_ins[id(tensor)])
        yield {id(stand_ins[key]): tensor for key, tensor in originals.items()}
    finally:
        for state, before in states:
            state |= before
            for name in state.keys() - before.keys():
                del state[name]


def _stand_in(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor) or not storage.has_ordinary_memory(tensor):
        return tensor
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _ties(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each tensor with its names. Some ways of building on the meta device lose ties."""
    held = tied = _by_name(model)
    if callable(tie_weights := getattr(model, "tie_weights", None)):
        with _on_stand_ins(model) as originals:
            tie_weights()
            now = _by_name(model)
            tied = {name: originals.get(id(now.get(name)), old) for name, old in held.items()}
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in tied.items():
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())


def _current_names(model: nn.Module, keys: Iterable[str]) -> list[str]:
    """transformers 5 has renamed the modules of some models, and not their checkpoints' keys."""
    loading = sys.modules.get("transformers.core_model_loading")
    if not loading or not hasattr(model, "base_model_prefix"):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    changes = get_model_conversion_mapping(cast(Any, model))
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    return [loading.rename_source_key(key, renamings, [])[0] for key in keys]


def _mismatch(name: str, tensor: Tensor, entry: Entry) -> str | None:
    if entry.dtype is None:
        return f"{name} is {entry.dtype_name} of the shape {entry.shape}, which torch cannot hold"
    if _kind(entry.dtype) != _kind(tensor.dtype):
        return f"{name} is {entry.dtype_name} in the file, and {tensor.dtype} in the model"
    if entry.shape != tensor.shape:
        return f"{name} is {entry.shape} in the file, and {tuple(tensor.shape)} in the model"
    return None


def _kind(dtype: torch.dtype) -> tuple[bool, ...]:
    """Equal for dtypes that convert. Torch converts nothing to or from packed 4-bit floats."""
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.float4_e2m1fn_x2


def _unscaled(key: str, entry: Entry, unused: dict[str, str]) -> str | None:
    """Float8 weights are often stored beside scales, without which their values mean nothing."""
    is_narrow = entry.dtype and entry.dtype.is_floating_point and entry.dtype.itemsize == 1
    if is_narrow and (extra := unused.get(key.rpartition(".")[0]) or unused.get(key)):
        return f"{key} is {entry.dtype_name} and comes with {extra}, which the model does not have"
    return None


def _from_entry(tensor: Tensor, entry: Entry, streamer: Streamer, stays: bool) -> Tensor:
    if not tensor.numel():
        return torch.empty_like(tensor, device="cpu", requires_grad=tensor.requires_grad)
    source = InFile(entry.file, entry.offset, entry.size)
    if entry.dtype and entry.dtype != tensor.dtype:
        source = source._replace(conversion=(entry.dtype, tensor.dtype))
    layout = Layout.of(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    weight = OffloadedWeight.make(
        layout,
        torch.device("cpu"),
        stored=Stored(source, tensor.nbytes),
        streamer=streamer,
        packing=None,
    )
    weight.requires_grad = tensor.requires_grad
    return (
        weight.on_host().requires_grad_(tensor.requires_grad)
        if stays or tensor.dim() < 2
        else weight
    )


def _recomputed(model: nn.Module, name: str) -> Tensor | None:
    """A buffer that no checkpoint holds, such as rotary frequencies, if the model can make it."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    initialize = getattr(model, torch_internals.TRANSFORMERS_INITIALIZER, None)
    has_values = any(not parameter.is_meta for parameter in module.parameters())
    if initialize is None or has_values or torch_internals.is_persistent(module, attribute):
        return None
    # Two different fillings tell a buffer that was set from one that was left alone.
    blank = getattr(module, attribute)
    results = [torch.full_like(blank, filling, device="cpu") for filling in (0, 1)]
    with _on_stand_ins(module):
        for result in results:
            setattr(module, attribute, result)
            initialize(module)
    return results[0] if torch.equal(*results) else None

"""Points a model on the meta device at its safetensors files, without reading its matrices."""

import json
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import safetensors
import torch
from torch import Tensor, nn

from remotetensor import interrupts, torch_internals
from remotetensor.files.model_format import require_match
from remotetensor.model_tensors import is_partly_frozen
from remotetensor.offload.files import WeightFile
from remotetensor.offload.sources import InFile
from remotetensor.offload.streamer import Stored, Streamer
from remotetensor.offload.weight import OffloadedWeight
from remotetensor.wrapped import Layout

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class _Entry(NamedTuple):
    source: InFile
    dtype: str
    shape: tuple[int, ...]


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
    if path.suffix != ".json":
        return [path]
    try:
        names = json.loads(path.read_bytes())["weight_map"].values()
        return [path.parent / name for name in dict.fromkeys(names)]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not the index of a sharded checkpoint") from None


def _entries(path: Path) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for name in _files(path):
        file = WeightFile(name)
        try:
            safetensors.safe_open(
                name, "pt"
            )  # It checks the header, but keeps the offsets private.
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{name} is truncated, damaged or not a safetensors file ({error})"
            ) from None
        with name.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            if key in entries:
                raise ValueError(
                    f"{key} is in both {entries[key].source.file.path} and {name}: name one file"
                )
            start, end = entry["data_offsets"]
            source = InFile(file, 8 + length + start, end - start)
            entries[key] = _Entry(source, entry["dtype"], tuple(entry["shape"]))
    return entries


def attach_checkpoint(model: nn.Module, path: Path) -> list[tuple[Tensor, Tensor]]:
    """The replacements for a model's meta tensors. Matrices stay in the files. Dispatch is off."""
    entries = _entries(path)
    entries = dict(zip(_current_names(model, entries), entries.values(), strict=False)) | entries
    if callable(tie_weights := getattr(model, "tie_weights", None)):
        tie_weights()  # Some ways of building on the meta device lose ties.
    # transformers' checkpoints may have been saved with a head, or without one.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        if tensor.is_meta:
            found.setdefault(id(tensor), (tensor, []))[1].append(name)

    streamer, partly_frozen = Streamer("cpu", None, None), is_partly_frozen(model)
    replacements, problems = [], []
    for tensor, names in interrupts.between(found.values()):
        keys = (key for name in names for key in (name, prefix + name, name.removeprefix(prefix)))
        entry = next((entries[key] for key in keys if key in entries), None)
        if entry is None:
            new = _recomputed(model, names[0])
            problem = f"the checkpoint has no {names[0]}" if new is None else None
        elif not (problem := _mismatch(names[0], tensor, entry)):
            stays = not isinstance(tensor, nn.Parameter) or (tensor.requires_grad and partly_frozen)
            new = _from_entry(tensor, entry, streamer, stays)
        if problem:
            problems.append(problem)
        elif new is not None:
            replacements.append((tensor, new))
    require_match(path, problems)
    return replacements


def _current_names(model: nn.Module, keys: Iterable[str]) -> list[str]:
    """transformers 5 has renamed the modules of some models, and not their checkpoints' keys."""
    loading = sys.modules.get("transformers.core_model_loading")
    if not loading or not hasattr(model, "base_model_prefix"):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    changes = get_model_conversion_mapping(cast(Any, model))
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    return [loading.rename_source_key(key, renamings, [])[0] for key in keys]


def _mismatch(name: str, tensor: Tensor, entry: _Entry) -> str | None:
    if entry.shape != tensor.shape:
        return f"{name} is {entry.shape} in the file, and {tuple(tensor.shape)} in the model"
    dtype = _DTYPES.get(entry.dtype)
    if dtype is None or dtype.is_floating_point != tensor.is_floating_point():
        return f"{name} is {entry.dtype} in the file, and {tensor.dtype} in the model"
    return None


def _from_entry(tensor: Tensor, entry: _Entry, streamer: Streamer, stays: bool) -> Tensor:
    if not tensor.numel():
        return torch.empty_like(tensor, device="cpu", requires_grad=tensor.requires_grad)
    source, stored_dtype = entry.source, _DTYPES[entry.dtype]
    if stored_dtype != tensor.dtype:
        source = source._replace(conversion=(stored_dtype, tensor.dtype))
    layout = Layout.of(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    weight = OffloadedWeight.make(
        layout,
        torch.device("cpu"),
        stored=Stored(source, tensor.nbytes),
        streamer=streamer,
        packing=None,
    )
    weight.was_trainable = tensor.requires_grad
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
    blank = getattr(module, attribute)
    # Two different fillings tell a buffer that was set from one that was left alone.
    results = [torch.full_like(blank, filling, device="cpu") for filling in (0, 1)]
    try:
        for result in results:
            setattr(module, attribute, result)
            initialize(module)
    finally:
        setattr(module, attribute, blank)
    return results[0] if torch.equal(*results) else None

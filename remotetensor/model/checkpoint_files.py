"""The files of a safetensors checkpoint, their entries, and the keys that a model's names find."""

import errno
import json
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, cast

from torch import nn

from remotetensor.weights.offloaded.files import CheckpointFile
from remotetensor.weights.offloaded.safetensors_header import LONGEST_HEADER, Entry, read_header

_MAIN_FILES = ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json")


def holds_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def files_of(path: Path) -> list[Path]:
    if path.is_dir():
        for pattern in _MAIN_FILES:
            if len(found := list(path.glob(pattern))) == 1:
                return files_of(found[0])
        if not holds_checkpoint(path):
            raise FileNotFoundError(f"the folder {path} has no safetensors file")
        return sorted(path.glob("*.safetensors"))
    return _shards(path) if path.suffix == ".json" else [path]


def shard_names(index: Path) -> list[Path]:
    file = CheckpointFile(index)
    text = os.pread(file.descriptor, min(file.size, LONGEST_HEADER), 0)
    try:
        names = json.loads(text)["weight_map"].values()
        return [Path(name) for name in dict.fromkeys(names)]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(f"{index} is not the index of a sharded checkpoint") from None


def _shards(index: Path) -> list[Path]:
    shards = [index.parent / name for name in shard_names(index)]
    for shard in shards:
        if not shard.exists():
            raise FileNotFoundError(errno.ENOENT, f"{index} names a missing shard", str(shard))
    return shards


def entries_of(files: Iterable[Path]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name in files:
        for key, entry in read_header(CheckpointFile(name)).items():
            if key in entries:
                raise ValueError(
                    f"{key} is in both {entries[key].file.path} and {name}: name one file"
                )
            entries[key] = entry
    return entries


class Keys:
    """A checkpoint's keys, as a model's names find them."""

    def __init__(self, model: nn.Module, keys: Collection[str]) -> None:
        renamed = zip(_current_names(model, keys), keys, strict=False)
        self._keys = dict(renamed) | {key: key for key in keys}
        # transformers' checkpoints may have been saved with a head, or without one.
        self._prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def keys_of(self, names: Iterable[str]) -> list[str]:
        """Those that it has."""
        forms = ((name, self._prefix + name, name.removeprefix(self._prefix)) for name in names)
        found = (next((form for form in some if form in self._keys), None) for some in forms)
        return [self._keys[form] for form in found if form is not None]


def _current_names(model: nn.Module, keys: Iterable[str]) -> list[str]:
    """transformers 5 has renamed the modules of some models, and not their checkpoints' keys."""
    loading = sys.modules.get("transformers.core_model_loading")
    if not loading or not hasattr(model, "base_model_prefix"):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    changes = get_model_conversion_mapping(cast(Any, model))
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    return [loading.rename_source_key(key, renamings, [])[0] for key in keys]

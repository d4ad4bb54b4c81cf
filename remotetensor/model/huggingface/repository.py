"""A model's files, on the Hub or in a folder, and the deferred tensors in them."""

import dataclasses
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.tensors import offset_in_checkpoint
from remotetensor.model import checkpoint_files
from remotetensor.model.huggingface.deferred import from_entry
from remotetensor.weights.offloaded.files import CheckpointFile
from remotetensor.weights.offloaded.safetensors_header import Entry

HUB_OPTIONS: dict[str, Any] = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
    "revision": "main",
    "subfolder": "",
    "token": None,
}
"""transformers' options for finding files, with its defaults."""


@dataclasses.dataclass(frozen=True)
class Repository:
    name: str
    options: dict[str, Any]

    @staticmethod
    def named(name: str | os.PathLike[str], options: dict[str, Any]) -> "Repository":
        """All its files are of one commit, and the Hub is asked only once which that is."""
        from transformers.utils.hub import resolve_revision

        name = os.path.expanduser(name)
        if not os.path.exists(name) and (not name or os.path.isabs(name) or name[0] == "."):
            raise FileNotFoundError(f"there is no folder {name!r}")
        asked = {key: options[key] for key in ("token", "local_files_only", "cache_dir")}
        revision = resolve_revision(name, options["revision"], **asked)
        return Repository(name, options | {"revision": revision})

    def find(self, file_name: str) -> Path | None:
        """Downloads it if need be."""
        from transformers.utils.hub import cached_file

        if os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file: name the model's folder")
        found = cached_file(
            self.name, file_name, _raise_exceptions_for_missing_entries=False, **self.options
        )
        return Path(found) if found else None

    def require(self, *file_names: str) -> Path:
        """The first that it has."""
        for file_name in file_names:
            if found := self.find(file_name):
                return found
        raise FileNotFoundError(f"{self.name} has no {' or '.join(file_names)}")

    def tensors(self, config: Any, variant: str | None, safe: bool | None) -> dict[str, Tensor]:
        """From the files that transformers would choose. `safe` is its `use_safetensors`."""
        from transformers.utils.hub import get_checkpoint_shard_files

        infix = f".{variant}" if variant else ""
        names = []
        if safe is not False:
            names += [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
        if not safe:
            names += [f"pytorch_model{infix}.bin", f"pytorch_model.bin.index{infix}.json"]
        if explicit := getattr(config, "transformers_weights", None):
            if os.path.isabs(explicit) or os.pardir in Path(explicit).parts:
                raise ValueError(f"the config of {self.name} names weights outside it: {explicit}")
            names = [explicit]
        files = [self.require(*names)]
        if files[0].suffix == ".json":
            checkpoint_files.shard_names(files[0])  # For its error, if this is no index.
            shards, _ = get_checkpoint_shard_files(self.name, str(files[0]), **self.options)
            files = list(map(Path, shards))
        files += filter(None, map(self.find, getattr(type(config), "extra_files", ())))
        pickles = [file for file in files if file.suffix != ".safetensors"]
        entries = checkpoint_files.entries_of(file for file in files if file not in pickles)
        tensors = {key: from_entry(key, entry) for key, entry in entries.items()}
        for file in pickles:
            tensors |= _pickled_tensors(file)
        return tensors


def _pickled_tensors(path: Path) -> dict[str, Tensor]:
    """A file of `torch.save` is a zip archive, whose tensors can be read where they lie."""
    try:
        in_place = _is_readable_in_place(path)
        loaded = torch.load(path, "meta" if in_place else "cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise ValueError(f"{path} is damaged, or holds more than tensors ({error})") from None
    if not isinstance(loaded, dict) or not all(isinstance(x, Tensor) for x in loaded.values()):
        raise ValueError(f"{path} is not a state dict")
    if not in_place:
        return loaded
    file = CheckpointFile(path)
    views: dict[object, Tensor] = {}  # Tied weights are one view.

    def in_file(key: str, blank: Tensor) -> Tensor:
        storage, size = blank.untyped_storage(), blank.element_size()
        start, skipped = offset_in_checkpoint(storage), int(blank.storage_offset())
        if start + storage.nbytes() > file.size:
            raise ValueError(f"{path} is damaged: {key} ends after the file")
        start, described = start + skipped * size, (str(blank.dtype), blank.dtype)
        if blank.is_contiguous():
            tensor = from_entry(key, Entry(file, start, blank.nbytes, *described, blank.shape))
        else:
            count = storage.nbytes() // size - skipped
            rest = from_entry(key, Entry(file, start, count * size, *described, (count,)))
            tensor = rest.as_strided(blank.shape, blank.stride())
        return views.setdefault((start, blank.shape, blank.stride(), blank.dtype), tensor)

    return {key: in_file(key, blank) for key, blank in loaded.items()}


def _is_readable_in_place(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        orders = (archive.read(x) for x in archive.namelist() if x.endswith("/byteorder"))
        is_raw = all(x.compress_type == zipfile.ZIP_STORED for x in archive.infolist())
        return is_raw and b"big" not in orders

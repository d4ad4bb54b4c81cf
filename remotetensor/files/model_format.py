"""Reads and writes the file that docs/file-format.md specifies.

Files of every version must open forever. So the layout here is plain rows, and owes nothing to
the layout in memory, which is free to change.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor import interrupts
from remotetensor.quantization import QuantizedWeight, packing
from remotetensor.tensor import RemoteTensor

VERSION = 1

_KEY = "remotetensor"
_BLOCK = 32
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    ties: dict[str, str]
    """Further names of tensors."""
    transient: list[str]
    """The names of the buffers that `state_dict` leaves out."""


def write(path: Path, contents: Contents) -> None:
    entries: dict[str, Tensor] = {}
    quantized, storages = {}, set()
    for name, tensor in interrupts.between(contents.tensors.items()):
        if isinstance(tensor, QuantizedWeight):
            entries |= _encode(name, tensor)
            quantized[name] = {
                "format": tensor.format,
                "shape": list(tensor.shape),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "transposed": tensor.transposed,
            }
            continue
        plain = tensor.to_torch() if isinstance(tensor, RemoteTensor) else tensor
        plain = plain.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # safetensors refuses tensors that share a storage, even if they do not overlap.
        entries[name] = plain.clone() if plain.untyped_storage() in storages else plain
        storages.add(plain.untyped_storage())
    index = {
        "version": VERSION,
        "quantized": quantized,
        "ties": contents.ties,
        "transient": contents.transient,
    }
    try:
        safetensors.torch.save_file(entries, path, {_KEY: json.dumps(index, separators=(",", ":"))})
    except safetensors.SafetensorError as error:
        raise OSError(f"the file could not be written: {error}") from None


def _encode(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    codes, scales, offsets = packing.unpack(weight.packed.cpu(), *weight.matrix_size())
    if offsets is not None:
        codes = F.pad(codes, (0, codes.size(1) % 2)).view(torch.uint8)
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    parts = {"codes": codes, "scales": scales, "offsets": offsets}
    return {
        f"{name}.{part}": tensor.clone(memory_format=torch.contiguous_format)
        for part, tensor in parts.items()
        if tensor is not None
    }


def read(path: Path) -> Contents:
    """Its quantized weights are on the CPU, and no tensor refers to the file."""
    path.open("rb").close()  # For the usual errors, with the path in them.
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _read_version_1(file, _index(file))
    except safetensors.SafetensorError as error:
        problem = f"it is truncated, damaged or not a safetensors file ({error})"
    except _Unreadable as error:
        problem = str(error)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"its index is damaged ({type(error).__name__}: {error})"
    raise ValueError(f"cannot load {path}: {problem}")


def require_match(path: object, problems: list[str]) -> None:
    """Raises if there are ways in which a file's tensors do not fit a model."""
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"{path} does not match this model: {'; '.join(problems[:5])}{more}")


class _Unreadable(Exception):
    pass


def _index(file: Any) -> Any:
    text = (file.metadata() or {}).get(_KEY)
    if text is None:
        raise _Unreadable("it is a safetensors file, but rt.save did not write it")
    index = json.loads(text)
    if index["version"] != VERSION:
        raise _Unreadable(
            f"its format version is {index['version']!r}, and this release of remotetensor reads "
            f"version {VERSION}"
        )
    return index


def _read_version_1(file: Any, index: Any) -> Contents:
    unread = set(file.keys())

    def take(name: str, dtype: torch.dtype, shape: tuple[int, int]) -> Tensor:
        unread.remove(name)
        tensor: Tensor = file.get_tensor(name)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise _Unreadable(f"it is damaged: {name} is not {dtype} of the shape {shape}")
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise _Unreadable(f"it is damaged: {name} is not finite")
        return tensor

    tensors: dict[str, Tensor] = {}
    for name, entry in interrupts.between(index["quantized"].items()):
        shape, transposed = tuple(entry["shape"]), bool(entry["transposed"])
        rows, cols = shape[::-1] if transposed else shape
        if not all(type(size) is int and size > 0 for size in shape):
            raise _Unreadable(f"it is damaged: {name} has the shape {shape}")
        factors = (torch.bfloat16, (rows, -(-cols // _BLOCK)))
        if entry["format"] == "int8":
            codes, offsets = take(f"{name}.codes", torch.int8, (rows, cols)), None
        elif entry["format"] == "int4":
            pairs = take(f"{name}.codes", torch.uint8, (rows, -(-cols // 2)))
            codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)[:, :cols]
            offsets = take(f"{name}.offsets", *factors)
        else:
            raise _Unreadable(f"it is damaged: {name} has the format {entry['format']!r}")
        blocks = packing.Blocks(codes.view(torch.int8), take(f"{name}.scales", *factors), offsets)
        dtype = _DTYPES[entry["dtype"]]
        tensors[name] = QuantizedWeight.of_packed(
            packing.pack(blocks), shape, dtype, transposed, "cpu"
        )
    tensors |= {name: file.get_tensor(name).clone() for name in interrupts.between(unread)}
    for name, first in index["ties"].items():
        if name in tensors or first not in tensors:
            raise _Unreadable(f"it is damaged: {name} cannot be tied to {first}")
    return Contents(tensors, index["ties"], list(index["transient"]))

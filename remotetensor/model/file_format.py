"""Reads and writes the file that docs/file-format.md specifies.

Files of every version must open forever. So the layout here is plain rows, and owes nothing to
the layout in memory, which is free to change.
"""

from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.backend import host
from remotetensor.core.tensor import RemoteTensor
from remotetensor.io.model_index import Index, Quantized, Unreadable, checksum
from remotetensor.weights.quantized import packing
from remotetensor.weights.quantized.formats import FORMATS
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight

_KEY = "remotetensor"
_BLOCK = 32


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    ties: dict[str, str]
    """Further names of tensors."""
    transient: list[str]
    """The names of the buffers that `state_dict` leaves out."""


def write(path: Path, contents: Contents) -> None:
    entries: dict[str, Tensor] = {}
    quantized, storages = {}, set()
    for name, tensor in contents.tensors.items():
        if isinstance(tensor, QuantizedWeight):
            entries |= _encode(name, tensor)
            shape = tuple(tensor.shape)
            quantized[name] = Quantized(tensor.format, shape, tensor.dtype, tensor.transposed)
            continue
        plain = tensor.to_torch() if isinstance(tensor, RemoteTensor) else tensor
        plain = plain.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # safetensors refuses tensors that share a storage, even if they do not overlap.
        entries[name] = plain.clone() if plain.untyped_storage() in storages else plain
        storages.add(plain.untyped_storage())
    checksums = {name: checksum(x) for name, x in entries.items()}
    index = Index(quantized, contents.ties, contents.transient, checksums)
    try:
        safetensors.torch.save_file(entries, path, {_KEY: index.dumps()})
    except safetensors.SafetensorError as error:
        raise OSError(f"the file could not be written: {error}") from None


def _encode(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    _, codes, scales, offsets = weight.blocks()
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
            if (text := (file.metadata() or {}).get(_KEY)) is None:
                raise Unreadable("it is a safetensors file, but rt.save did not write it")
            return _read_version_1(file, Index.loads(text))
    except safetensors.SafetensorError as error:
        problem = f"it is truncated, damaged or not a safetensors file ({error})"
    except Unreadable as error:
        problem = str(error)
    raise ValueError(f"cannot load {path}: {problem}")


def dtype_kind(dtype: torch.dtype) -> tuple[bool, ...]:
    """Equal for dtypes that convert. Torch converts nothing to or from packed 4-bit floats."""
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.float4_e2m1fn_x2


def mismatch(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None, dtype_name: str
) -> str:
    """Why an entry of a file cannot fill a model's tensor, if it cannot."""
    if dtype is None:
        return f"{name} is {dtype_name} of the shape {shape}, which torch cannot hold"
    if dtype_kind(dtype) != dtype_kind(tensor.dtype):
        return f"{name} is {dtype_name} in the file, and {tensor.dtype} in the model"
    if shape != tensor.shape:
        return f"{name} is {tuple(shape)} in the file, and {tuple(tensor.shape)} in the model"
    return ""


def require_match(path: object, problems: list[str]) -> None:
    """Raises if there are ways in which a file's tensors do not fit a model."""
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"{path} does not match this model: {'; '.join(problems[:5])}{more}")


def _read_version_1(file: Any, index: Index) -> Contents:
    unread = set(file.keys())
    if index.checksums is not None and (odd := unread ^ index.checksums.keys()):
        raise Unreadable(f"it is damaged: its entries and its index disagree about {min(odd)}")

    def take(name: str) -> Tensor:
        if name not in unread:
            raise Unreadable(f"it is damaged: it has no {name}")
        unread.remove(name)
        tensor: Tensor = file.get_tensor(name).clone()
        if index.checksums is not None and checksum(tensor) != index.checksums[name]:
            raise Unreadable(f"it is damaged: the checksum of {name} does not match its data")
        return tensor

    def take_part(name: str, dtype: torch.dtype, shape: tuple[int, int]) -> Tensor:
        tensor = take(name)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise Unreadable(f"it is damaged: {name} is not {dtype} of the shape {shape}")
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise Unreadable(f"it is damaged: {name} is not finite")
        if dtype == torch.int8 and tensor.min() < -127:
            raise Unreadable(f"it is damaged: {name} holds the code -128")
        return tensor

    tensors: dict[str, Tensor] = {}
    for name, (format, shape, dtype, transposed) in index.quantized.items():
        rows, cols = shape[::-1] if transposed else shape
        factors = (torch.bfloat16, (rows, -(-cols // _BLOCK)))
        if format == "int8":
            codes, offsets = take_part(f"{name}.codes", torch.int8, (rows, cols)), None
        else:
            pairs = take_part(f"{name}.codes", torch.uint8, (rows, -(-cols // 2)))
            codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)[:, :cols]
            offsets = take_part(f"{name}.offsets", *factors)
        scales = take_part(f"{name}.scales", *factors)
        packed = packing.pack(
            packing.Blocks(FORMATS[format], codes.view(torch.int8), scales, offsets)
        )
        tensors[name] = QuantizedWeight.of_packed(packed, format, shape, dtype, transposed, host())
    if twice := unread & tensors.keys():
        raise Unreadable(f"it is damaged: {min(twice)} is stored both quantized and not")
    tensors |= {name: take(name) for name in sorted(unread)}
    for name, first in index.ties.items():
        if name in tensors or first not in tensors:
            raise Unreadable(f"it is damaged: {name} cannot be tied to {first}")
    if unknown := set(index.transient) - tensors.keys() - index.ties.keys():
        raise Unreadable(f"its index is damaged: there is no transient buffer {min(unknown)}")
    return Contents(tensors, index.ties, index.transient)

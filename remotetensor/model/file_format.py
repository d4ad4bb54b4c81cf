"""Reads and writes the file that docs/file-format.md specifies.

Files of every version must open forever. So the layout here is plain rows, and the panels in memory
are free to change.
"""

import reprlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from remotetensor._torch.modes import inference_mode
from remotetensor.backend import host
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.io.model_index import Index, Quantized, Unreadable, checksum
from remotetensor.weights.quantized import packing
from remotetensor.weights.quantized.formats import FORMATS, Format
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight
from remotetensor.weights.quantized.reordered import ReorderedWeight

_KEY = "remotetensor"
_BLOCK = 32
_OFFSETS = {"none": None, "added": "offsets", "zero_points": "zeros"}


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
            described = tensor.block_format, tuple(tensor.shape), tensor.dtype, tensor.transposed
            quantized[name] = Quantized(*described, reordered=tensor.order is not None)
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
    """The codes have the weight's own name and never its shape. So another reader raises, where it
    would take the weight for missing and leave it random."""
    format = FORMATS[weight.block_format]
    codes, scales, offsets = packing.to_rows(weight.packed.cpu(), format, weight.matrix[1])
    entries = {name: codes, f"{name}.scales": scales}
    if offsets is not None:
        entries[f"{name}.{_OFFSETS[format.offsets]}"] = offsets
    if weight.order is not None:
        entries[f"{name}.order"] = weight.order.cpu().int()
    return entries


def read(path: Path) -> Contents:
    """Its quantized weights are on the CPU, and no tensor refers to the file."""
    path.open("rb").close()  # For the usual errors, with the path in them.
    try:
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            if (text := (file.metadata() or {}).get(_KEY)) is None:
                raise Unreadable("it is a safetensors file, but rt.save did not write it")
            return _read(file, Index.loads(text))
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


class _Entries:
    """Each is read once, and checked."""

    def __init__(self, file: Any, checksums: dict[str, int] | None) -> None:
        self._file, self._checksums, self.unread = file, checksums, set(file.keys())
        if checksums is not None and (odd := self.unread ^ checksums.keys()):
            raise Unreadable(f"it is damaged: its entries and its index disagree about {min(odd)}")

    def take(self, name: str) -> Tensor:
        if name not in self.unread:
            raise Unreadable(f"it is damaged: it has no {name}")
        self.unread.remove(name)
        tensor: Tensor = self._file.get_tensor(name)
        if self._checksums is not None and checksum(tensor) != self._checksums[name]:
            raise Unreadable(f"it is damaged: the checksum of {name} does not match its data")
        return tensor

    def take_part(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = self.take(name)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise Unreadable(
                f"it is damaged: {name} is {tensor.dtype} of the shape {tuple(tensor.shape)}, and "
                f"not {dtype} of the shape {reprlib.repr(shape)}"
            )
        if tensor.is_floating_point() and not all(x.isfinite() for x in tensor.aminmax()):
            raise Unreadable(f"it is damaged: {name} is not finite")
        return tensor


def _codes_of_version_1(
    entries: _Entries, name: str, format: Format, rows: int, cols: int
) -> Tensor:
    if format.bits == 4:
        pairs = entries.take_part(name, torch.uint8, rows, -(-cols // 2))
        return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)[:, :cols].view(torch.int8)
    codes = entries.take_part(name, torch.int8, rows, cols)
    if codes.min() == -128:
        raise Unreadable(f"it is damaged: {name} holds the code -128")
    return codes


def _empty(shape: tuple[int, ...]) -> Tensor:
    """In the CPU device's own memory, where the weight can stay."""
    with inference_mode(False):
        return storage.empty_like(torch.empty(shape, dtype=torch.uint8, device="meta"), host())


def _decode(entries: _Entries, name: str, described: Quantized, version: int) -> QuantizedWeight:
    if (format := FORMATS.get(described.format)) is None:
        raise Unreadable(
            f"{name} has the format {reprlib.repr(described.format)}, which this release of "
            "remotetensor does not know"
        )
    _, shape, dtype, transposed, reordered = described
    *experts, rows, cols = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    blocks = (*experts, rows, -(-cols // _BLOCK))
    scales, offsets = entries.take_part(f"{name}.scales", format.factors, *blocks), None
    if part := _OFFSETS[format.offsets]:
        offsets = entries.take_part(f"{name}.{part}", format.factors, *blocks)
    if version == 1:
        codes = _codes_of_version_1(entries, f"{name}.codes", format, rows, cols)
        packed = packing.pack(packing.Blocks(format, codes, scales, offsets))
    else:
        codes = entries.take_part(name, torch.uint8, *blocks, _BLOCK * format.bits // 8)
        packed = wrap(packing.from_rows(packing.Rows(codes, scales, offsets), format, _empty))
    weight = QuantizedWeight.of_packed(packed, format.name, shape, dtype, transposed, host())
    if not reordered:
        return weight
    order = entries.take_part(f"{name}.order", torch.int32, *experts, cols)
    if (order.sort().values != torch.arange(cols, device="cpu")).any():
        raise Unreadable(f"it is damaged: {name}.order does not hold each column once")
    return ReorderedWeight.of(weight, order)


def _read(file: Any, index: Index) -> Contents:
    entries = _Entries(file, index.checksums)
    tensors: dict[str, Tensor] = {
        name: _decode(entries, name, described, index.version)
        for name, described in index.quantized.items()
    }
    if twice := entries.unread & tensors.keys():
        raise Unreadable(f"it is damaged: {min(twice)} is stored both quantized and not")
    tensors |= {name: entries.take(name) for name in sorted(entries.unread)}
    for name, first in index.ties.items():
        if name in tensors or first not in tensors:
            raise Unreadable(f"it is damaged: {name} cannot be tied to {first}")
    if unknown := set(index.transient) - tensors.keys() - index.ties.keys():
        raise Unreadable(f"its index is damaged: there is no transient buffer {min(unknown)}")
    return Contents(tensors, index.ties, index.transient)

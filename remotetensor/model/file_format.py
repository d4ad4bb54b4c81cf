"""Reads and writes the file that docs/file-format.md specifies.

Files of every version must open forever. So the layout here is plain rows, and the panels in memory
are free to change.
"""

import contextlib
import math
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from remotetensor._torch.modes import inference_mode
from remotetensor.backend import host
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.io.model_index import Index, Quantized, Unreadable, checksum, data_of
from remotetensor.model.heap import Trimmer
from remotetensor.weights.layout import dense_strides
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.offloaded.safetensors_header import DTYPES, encode_header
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
    """It encodes each tensor twice, so as to hold only one: the checksums precede the data."""
    quantized: dict[str, Quantized] = {}
    blanks, checksums = {}, {}
    for key, entry in _entries(contents.tensors, quantized):
        blanks[key], checksums[key] = entry.to("meta"), checksum(entry)
    index = Index(quantized, contents.ties, contents.transient, checksums)
    header, offsets = encode_header(blanks, {_KEY: index.dumps()})
    with path.open("wb") as file:
        file.write(header)
        for key, entry in _entries(contents.tensors, quantized):
            file.seek(offsets[key])
            file.write(data_of(entry))
            if checksum(entry) != checksums[key]:  # The file would never open.
                raise RuntimeError(
                    f"cannot save {key}: it changed meanwhile. Stop whatever writes to the model"
                )


def _entries(
    tensors: dict[str, Tensor], quantized: dict[str, Quantized]
) -> Iterator[tuple[str, Tensor]]:
    """Contiguous and on the host. It describes the quantized weights in `quantized`."""
    trimmer = Trimmer()
    for name, tensor in tensors.items():
        trimmer.note_read(tensor)
        if isinstance(tensor, OffloadedWeight):
            tensor = tensor.on_host() if (mapped := tensor.mapped()) is None else mapped
        if isinstance(tensor, QuantizedWeight):
            described = tensor.block_format, tuple(tensor.shape), tensor.dtype, tensor.transposed
            quantized[name] = Quantized(*described, reordered=tensor.order is not None)
            yield from _encode(name, tensor).items()
        else:
            plain = tensor.to_torch() if isinstance(tensor, RemoteTensor) else tensor
            yield name, plain.detach().cpu().resolve_conj().resolve_neg().contiguous()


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


class Reader:
    """Reads one tensor at a time. Quantized ones are on the CPU, and none refers to the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.open("rb").close()  # For the usual errors, with the path in them.
        with self._explained():
            self._file = safetensors.safe_open(path, "pt", backend="pread")
            if (text := (self._file.metadata() or {}).get(_KEY)) is None:
                raise Unreadable("it is a safetensors file, but rt.save did not write it")
            self.index = Index.loads(text)
            self._entries = _Entries(self._file, self.index.checksums)
            self.names = _names(self.index, self._entries.keys)
            """Of its tensors, without their ties."""

    def read(self, name: str) -> Tensor:
        with self._explained():
            if described := self.index.quantized.get(name):
                return _decode(self._entries, name, described, self.index.version)
            return self._entries.take(name)

    def blank(self, name: str) -> Tensor:
        """A tensor of that one's shape and dtype, on the meta device."""
        with self._explained():
            if described := self.index.quantized.get(name):
                stored = tuple(self._file.get_slice(f"{name}.scales").get_shape())
                if stored != (blocks := _blocks_of(described)):  # Its sizes may be anything.
                    raise Unreadable(
                        f"it is damaged: {name}.scales is of the shape {stored}, and not "
                        f"{reprlib.repr(blocks)}"
                    )
                return torch.empty(described.shape, dtype=described.dtype, device="meta")
            entry = self._file.get_slice(name)
            if (dtype := DTYPES.get(entry.get_dtype())) is None:
                raise Unreadable(f"{name} is {entry.get_dtype()}, which torch cannot hold")
            return torch.empty(entry.get_shape(), dtype=dtype, device="meta")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except safetensors.SafetensorError as error:
            problem = f"it is truncated, damaged or not a safetensors file ({error})"
            raise ValueError(f"cannot load {self._path}: {problem}") from None
        except Unreadable as error:
            raise ValueError(f"cannot load {self._path}: {error}") from None


def is_ours(path: Path) -> bool:
    """Whether `rt.save` wrote it. A damaged file is left for its reader to explain."""
    try:
        return _KEY in (safetensors.safe_open(path, "pt", backend="pread").metadata() or {})
    except safetensors.SafetensorError:
        return False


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
    """Each is checked as it is read."""

    def __init__(self, file: Any, checksums: dict[str, int] | None) -> None:
        self._file, self._checksums, self.keys = file, checksums, set(file.keys())
        if checksums is not None and (odd := self.keys ^ checksums.keys()):
            raise Unreadable(f"it is damaged: its entries and its index disagree about {min(odd)}")

    def take(self, name: str) -> Tensor:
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
        memory = host().allocate(math.prod(shape))
        return storage.view_of(memory, torch.uint8, 0, shape, dense_strides(shape))


def _blocks_of(described: Quantized) -> tuple[int, ...]:
    """The shape of its scales."""
    *experts, rows, cols = described.shape
    rows, cols = (cols, rows) if described.transposed else (rows, cols)
    return *experts, rows, -(-cols // _BLOCK)


def _decode(entries: _Entries, name: str, described: Quantized, version: int) -> QuantizedWeight:
    format = FORMATS[described.format]
    shape, dtype, transposed, reordered = described[1:]
    blocks, cols = _blocks_of(described), shape[-2 if transposed else -1]
    *experts, rows, _ = blocks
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


def _names(index: Index, keys: set[str]) -> list[str]:
    parts = set()
    for name, described in index.quantized.items():
        if (format := FORMATS.get(described.format)) is None:
            raise Unreadable(
                f"{name} has the format {reprlib.repr(described.format)}, which this release of "
                "remotetensor does not know"
            )
        suffixes = ["scales", _OFFSETS[format.offsets], "order" if described.reordered else None]
        parts |= {f"{name}.{suffix}" for suffix in suffixes if suffix}
        parts.add(f"{name}.codes" if index.version == 1 else name)
    if absent := parts - keys:
        raise Unreadable(f"it is damaged: it has no {min(absent)}")
    if twice := (keys - parts) & index.quantized.keys():
        raise Unreadable(f"it is damaged: {min(twice)} is stored both quantized and not")
    names = dict.fromkeys([*index.quantized, *sorted(keys - parts)])
    for name, first in index.ties.items():
        if name in names or first not in names:
            raise Unreadable(f"it is damaged: {name} cannot be tied to {first}")
    if unknown := set(index.transient) - names.keys() - index.ties.keys():
        raise Unreadable(f"its index is damaged: there is no transient buffer {min(unknown)}")
    return list(names)

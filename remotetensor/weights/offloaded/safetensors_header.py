"""Reads and writes a safetensors file's header. The library keeps the offsets to itself, and can
neither open nor write a file that is larger than memory."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from remotetensor.io import json_objects
from remotetensor.weights.offloaded.files import CheckpointFile

LONGEST_HEADER = 100_000_000  # The library's limit.
_MOST_DIMENSIONS = 64

DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_BITS = {name: 8 * dtype.itemsize for name, dtype in DTYPES.items()}
_BITS |= {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class Entry(NamedTuple):
    file: CheckpointFile
    offset: int
    size: int
    dtype_name: str
    dtype: torch.dtype | None
    """None if torch has no tensor for it."""
    shape: tuple[int, ...]
    """As torch counts, for which two 4-bit floats are one element."""


def encode_header(
    blanks: Mapping[str, torch.Tensor], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """For tensors of those shapes and dtypes. Gives the offset of each in the file too."""
    names, end = {dtype: name for name, dtype in DTYPES.items()}, 0
    for key, blank in blanks.items():
        if blank.dtype not in names:
            raise ValueError(f"cannot save {key}: a safetensors file cannot hold {blank.dtype}")

    def place(key: str) -> tuple[object, ...]:
        """The widest come first, so that all are aligned without gaps."""
        dtype = blanks[key].dtype
        return -dtype.itemsize, dtype == torch.bool, names[dtype], key

    fields: dict[str, Any] = {}
    for key in sorted(blanks, key=place):
        name, shape = names[blanks[key].dtype], list(blanks[key].shape)
        if name == "F4":
            shape[-1] *= 2
        start, end = end, end + blanks[key].nbytes
        fields[key] = {"dtype": name, "shape": shape, "data_offsets": [start, end]}
    whole = {"__metadata__": metadata} | fields
    text = json.dumps(whole, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {key: len(header) + x["data_offsets"][0] for key, x in fields.items()}


def read_header(file: CheckpointFile) -> dict[str, Entry]:
    try:
        return _entries(file)
    except (RecursionError, ValueError) as error:
        raise ValueError(
            f"{file.path} is truncated, damaged or not a safetensors file ({error})"
        ) from None


def _entries(file: CheckpointFile) -> dict[str, Entry]:
    length = int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    if length > min(file.size - 8, LONGEST_HEADER):
        raise ValueError(f"its header claims {length} bytes, in a file of {file.size}")
    text = os.pread(file.descriptor, length, 8).decode()
    try:
        header = json_objects.parse(text)
    except ValueError as error:
        raise ValueError(f"its header {error}") from None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    header.pop("__metadata__", None)
    entries = {key: _entry(file, 8 + length, key, fields) for key, fields in header.items()}

    end = 8 + length
    for key, entry in sorted(entries.items(), key=lambda item: (item[1].offset, item[1].size)):
        if entry.offset != end:
            raise ValueError(f"{key} starts at byte {entry.offset}, and should at byte {end}")
        end += entry.size
    if end != file.size:
        raise ValueError(f"its tensors end at byte {end}, and the file at byte {file.size}")
    return entries


def _entry(file: CheckpointFile, base: int, key: str, fields: Any) -> Entry:
    match fields:
        case {"dtype": str(name), "shape": list(shape), "data_offsets": [start, end]}:
            pass
        case _:
            raise ValueError(f"{key} does not have a dtype, a shape and two offsets")
    if not (_is_count(start) and _is_count(end) and start <= end):
        raise ValueError(f"{key} has impossible offsets")
    if len(shape) > _MOST_DIMENSIONS or not all(map(_is_count, shape)):
        raise ValueError(f"{key} has an impossible shape")
    if name in _BITS and math.prod(shape) * _BITS[name] != 8 * (end - start):
        raise ValueError(f"{key} is {name} of the shape {tuple(shape)}, in {end - start} bytes")
    dtype = DTYPES.get(name)
    if dtype == torch.float4_e2m1fn_x2:
        if shape[-1] % 2:
            dtype = None
        else:
            shape[-1] //= 2
    return Entry(file, base + start, end - start, name, dtype, tuple(shape))


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63

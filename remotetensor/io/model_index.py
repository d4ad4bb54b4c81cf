"""The JSON index in a file of `rt.save`. See docs/file-format.md."""

import json
import reprlib
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from remotetensor.io import json_objects

VERSION = 2

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_KEYS = {"version", "quantized", "ties", "transient"}
_CHECKSUM_KEYS = {"checksums", "index_checksum"}


class Unreadable(Exception):
    """Why a file cannot be loaded."""


class Quantized(NamedTuple):
    format: str
    """The name of a row in the table of formats, unless the file is damaged or newer."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool
    reordered: bool = False


class Index(NamedTuple):
    quantized: dict[str, Quantized]
    ties: dict[str, str]
    transient: list[str]
    checksums: dict[str, int] | None
    """Of every entry in the file, if it has them."""
    version: int = VERSION

    def dumps(self) -> str:
        quantized = {
            name: weight._asdict() | {"dtype": str(weight.dtype).removeprefix("torch.")}
            for name, weight in self.quantized.items()
        }
        fields = self._asdict() | {"quantized": quantized}
        return _canonical(fields | {"index_checksum": _checksum_of_index(fields)})

    @staticmethod
    def loads(text: str) -> "Index":
        try:
            fields = json_objects.parse(text)
        except ValueError as error:
            raise Unreadable(f"its index is damaged: it {error}") from None
        _require(type(fields) is dict and type(fields.get("version")) is int, "it", fields)
        if not 1 <= (version := fields["version"]) <= VERSION:
            raise Unreadable(
                f"its format version is {version}, and this release of remotetensor "
                f"reads versions 1 to {VERSION}"
            )
        _require(fields.keys() in (_KEYS, _KEYS | _CHECKSUM_KEYS), "its list of keys", [*fields])
        _require_holding(fields, "quantized", dict, dict)
        _require_holding(fields, "ties", dict, str)
        _require_holding(fields, "transient", list, str)
        quantized = {name: _quantized(name, x, version) for name, x in fields["quantized"].items()}
        if "checksums" in fields:
            _require_holding(fields, "checksums", dict, int)
            if fields.pop("index_checksum") != _checksum_of_index(fields):
                raise Unreadable("its index is damaged: its checksum does not match")
        return Index(
            quantized, fields["ties"], fields["transient"], fields.get("checksums"), version
        )


def checksum(tensor: Tensor) -> int:
    """Of a contiguous tensor on the host. It covers the dtype and the shape too."""
    description = f"{str(tensor.dtype).removeprefix('torch.')}{_canonical(list(tensor.shape))}"
    return zlib.crc32(data_of(tensor), zlib.crc32(description.encode()))


def data_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the host."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _canonical(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


def _checksum_of_index(fields: dict[str, Any]) -> int:
    return zlib.crc32(_canonical(fields).encode())


def _require(is_valid: bool, what: str, value: object) -> None:
    if not is_valid:
        raise Unreadable(f"its index is damaged: {what} is {reprlib.repr(value)}")


def _require_holding(fields: dict[str, Any], key: str, container: type, element: type) -> None:
    value = fields[key]
    _require(type(value) is container, key, value)
    items = value.values() if container is dict else value
    _require(all(type(item) is element for item in items), key, value)


def _quantized(name: str, entry: dict[str, Any], version: int) -> Quantized:
    keys = Quantized._fields[: 4 if version == 1 else None]
    _require(entry.keys() == set(keys), name, entry)
    format, shape, dtype, *flags = (entry[key] for key in keys)
    has_sizes = type(shape) is list and all(type(size) is int and size > 0 for size in shape)
    _require(
        has_sizes and 2 <= len(shape) <= (2 if version == 1 else 3), f"the shape of {name}", shape
    )
    is_format = format in ("int8", "int4") if version == 1 else type(format) is str
    _require(is_format, f"the format of {name}", format)
    _require(dtype in tuple(_DTYPES), f"the dtype of {name}", dtype)
    for key, flag in zip(keys[3:], flags, strict=True):
        _require(type(flag) is bool, f"`{key}` of {name}", flag)
    return Quantized(format, tuple(shape), _DTYPES[dtype], *flags)

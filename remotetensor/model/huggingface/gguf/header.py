"""The header of a GGUF file, checked against the file's size.

The gguf package's reader believes every count, and takes seconds over a vocabulary.
"""

import math
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from remotetensor.weights.offloaded.files import CheckpointFile

_MAGIC = b"GGUF"
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_ALIGNMENT = 32
_MOST_DIMENSIONS = 4

# Far beyond any model's, and few enough to walk through in a second or two.
_MOST_ENTRIES = 1 << 16
_MOST_STRINGS = 1 << 22
# Longer values belong to the tokenizer, and are skipped.
_LONGEST_KEPT = 1 << 12


class Kind(NamedTuple):
    """One of ggml's tensor types."""

    name: str
    block_weights: int
    block_bytes: int


class TensorInfo(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]
    """In torch's order."""
    offset: int
    """From the header's `data_start`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.kind.block_weights * self.kind.block_bytes


class Skipped(NamedTuple):
    """Stands for a long string or array, or any array of strings."""

    length: int


class Header:
    """Raises ValueError for a file that is damaged, or has tensors of other types than `kinds`."""

    def __init__(self, file: CheckpointFile, kinds: Mapping[int, Kind]) -> None:
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, TensorInfo] = {}
        self._encoded: dict[str, bytes] = {}
        with open(file.descriptor, "rb", closefd=False) as stream:
            cursor = _Cursor(stream, file.size)
            self._parse(cursor, kinds)
        alignment = self.metadata.get("general.alignment", _ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {alignment!r}, which is no power of two")
        self.data_start = cursor.at + -cursor.at % alignment
        self._check_places(alignment, file.size)

    def outline(self) -> bytes:
        """A small file with the same settings and tensors' names. What was skipped is empty."""
        kept = [value for key, value in self._encoded.items() if key != "general.alignment"]
        one_float = struct.pack("<IQIQ", 1, 1, 0, 0)
        tensors = [_encode(name) + one_float for name in self.tensors]
        counts = struct.pack("<IQQ", 3, len(tensors), len(kept))
        return b"".join([_MAGIC, counts, *kept, *tensors, bytes(2 * _ALIGNMENT)])

    def _parse(self, cursor: "_Cursor", kinds: Mapping[int, Kind]) -> None:
        if cursor.read(min(len(_MAGIC), cursor.size)) != _MAGIC:
            raise ValueError("it is not a GGUF file")
        version = cursor.number("I")
        if version and not version & 0xFFFF:
            raise ValueError("it is big-endian: convert it with gguf-convert-endian")
        if version not in (2, 3):
            raise ValueError(f"it has GGUF version {version}, and only 2 and 3 are known")
        tensors = cursor.count("tensors", _MOST_ENTRIES)
        for _ in range(cursor.count("metadata keys", _MOST_ENTRIES)):
            if (key := cursor.name()) in self.metadata:
                raise ValueError(f"it has the metadata key {key!r} twice")
            self.metadata[key], encoded = _parse_value(cursor, key)
            self._encoded[key] = _encode(key) + encoded
        if (parts := self.metadata.get("split.count", 0)) not in (0, 1):
            raise ValueError(
                f"it is one of {parts} parts of a split model: "
                "join them with llama-gguf-split --merge"
            )
        for _ in range(tensors):
            if (name := cursor.name()) in self.tensors:
                raise ValueError(f"it has two tensors named {name!r}")
            self.tensors[name] = _parse_tensor(cursor, name, kinds)

    def _check_places(self, alignment: int, size: int) -> None:
        """Tensors that do not overlap cannot take more memory than the file's size implies."""
        end = 0
        for name, tensor in sorted(self.tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset < end or tensor.offset % alignment:
                raise ValueError(f"{name!r} is misaligned, or overlaps another tensor")
            end = tensor.offset + tensor.size
            if self.data_start + end > size:
                raise ValueError(
                    f"it is truncated or damaged: {name!r}, of shape {tensor.shape}, would "
                    f"end at byte {self.data_start + end:,} of {size:,}"
                )


def _parse_value(cursor: "_Cursor", key: str) -> tuple[Any, bytes]:
    """And its bytes for the outline."""
    nothing = struct.pack("<IIQ", _ARRAY, _STRING, 0)
    kind = cursor.number("I")
    if kind in _NUMBERS:
        number = cursor.number(_NUMBERS[kind])
        return number, struct.pack(f"<I{_NUMBERS[kind]}", kind, number)
    if kind == _STRING:
        if (length := cursor.number("Q")) > _LONGEST_KEPT:
            cursor.skip(length)
            return Skipped(length), nothing
        text = cursor.text(length)
        return text, struct.pack("<I", kind) + _encode(text)
    if kind == _ARRAY and (kind := cursor.number("I")) == _STRING:
        length = cursor.count(f"strings in {key!r}", _MOST_STRINGS)
        for _ in range(length):
            cursor.skip(int.from_bytes(cursor.read(8), "little"))
        return Skipped(length), nothing
    if kind not in _NUMBERS:
        raise ValueError(f"the metadata key {key!r} holds values of the unknown type {kind}")
    code, length = _NUMBERS[kind], cursor.number("Q")
    if length > _LONGEST_KEPT or key.startswith("tokenizer."):
        cursor.skip(length * struct.calcsize(f"<{code}"))
        return Skipped(length), nothing
    numbers = cursor.numbers(code, length)
    return numbers, struct.pack(f"<IIQ{length}{code}", _ARRAY, kind, length, *numbers)


def _parse_tensor(cursor: "_Cursor", name: str, kinds: Mapping[int, Kind]) -> TensorInfo:
    if not 1 <= (dimensions := cursor.number("I")) <= _MOST_DIMENSIONS:
        raise ValueError(f"{name!r} declares {dimensions} dimensions")
    shape = cursor.numbers("Q", dimensions)[::-1]
    number, offset = cursor.number("I"), cursor.number("Q")
    if (kind := kinds.get(number)) is None:
        known = ", ".join(kind.name for kind in kinds.values())
        raise ValueError(f"{name!r} has ggml's type {number}, which is none of {known}")
    if 0 in shape or shape[-1] % kind.block_weights:
        raise ValueError(f"{name!r} has the shape {shape}, which {kind.name} blocks do not fill")
    return TensorInfo(kind, shape, offset)


def _encode(text: str) -> bytes:
    return struct.pack("<Q", len(encoded := text.encode())) + encoded


class _Cursor:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self.size, self.at = stream, size, 0

    def _advance(self, size: int) -> None:
        if self.at + size > self.size:
            raise ValueError(
                f"it is truncated or damaged: its header needs {size:,} bytes at "
                f"byte {self.at:,} of {self.size:,}"
            )
        self.at += size

    def skip(self, size: int) -> None:
        self._advance(size)
        self._stream.seek(self.at)

    def read(self, size: int) -> bytes:
        self._advance(size)
        return self._stream.read(size)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self.read(layout.size))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, what: str, most: int) -> int:
        count: int = self.number("Q")
        if count > most:
            raise ValueError(f"it is damaged: it declares {count:,} {what}")
        return count

    def text(self, size: int) -> str:
        try:
            return self.read(size).decode()
        except UnicodeDecodeError:
            raise ValueError(
                f"it is damaged: the text before byte {self.at:,} is no UTF-8"
            ) from None

    def name(self) -> str:
        return self.text(self.count("bytes in a name", _LONGEST_KEPT))

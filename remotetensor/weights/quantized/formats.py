"""The table of formats in csrc/common/quantized.h."""

from typing import Literal, NamedTuple

import torch

from remotetensor.backend import native


class Format(NamedTuple):
    """How a block of 32 weights is stored."""

    number: int
    """Native operations take this."""
    name: str
    bits: int
    factors: torch.dtype
    """Of the scales and offsets."""
    offsets: Literal["none", "added", "zero_points"]

    @property
    def family(self) -> str:
        """What users call it: "int8" or "int4"."""
        return f"int{self.bits}"

    @property
    def codes(self) -> tuple[int, int]:
        """The lowest and the highest."""
        return (-128, 127) if self.bits == 8 else (0, 15)


NUMBERED = [
    Format(number, name, bits, getattr(torch, factors), offsets)
    for number, (name, bits, factors, offsets) in enumerate(native.quantized_formats())
]
FORMATS = {format.name: format for format in NUMBERED}
FAMILIES = tuple(dict.fromkeys(format.family for format in NUMBERED))
"""The formats that the quantizer makes."""


def check_format(format: object) -> None:
    if not isinstance(format, str) or format not in FAMILIES:
        choices = " or ".join(map(repr, FAMILIES))
        raise ValueError(f"the format of weights is {choices}, not {format!r}")

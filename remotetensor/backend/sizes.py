"""Sizes of memory, as people write them."""

import re
from fractions import Fraction

Size = int | str

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_LARGEST = 1 << 60


def parse_size(size: Size, name: str) -> int:
    """The bytes in a number of bytes, or in text such as "256MiB" or "1.5 GB"."""
    if isinstance(size, bool) or not isinstance(size, Size):
        raise TypeError(f"{name} must be a number of bytes or text such as '256MiB', not {size!r}")
    count = size if isinstance(size, int) else 0
    written = isinstance(size, str) and re.fullmatch(
        r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([a-z]*)", size.strip().lower()
    )
    if written and written[2] in _UNITS:
        count = int(Fraction(written[1]) * _UNITS[written[2]])
    if not 0 < count <= _LARGEST:
        raise ValueError(
            f"{name} must be a positive size, in bytes or in KB, MB, GB, TB, KiB, MiB, GiB or TiB "
            f"(such as '256MiB'), not {size!r}"
        )
    return count


def format_size(count: float) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"

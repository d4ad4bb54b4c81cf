"""Turns the cells of a text table into a tensor: decimal marks, missing values and dtypes."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import torch

NO_VALUE = frozenset(["", "-", "--", "?", ".", "na", "n/a", "#n/a", "<na>", "none", "null"])
_GROUPING_MARKS = ",.' \u2019\u00a0\u202f"
_MINUS = "\u2212"


class Row(NamedTuple):
    line: int
    last_line: int  # A quoted cell may span lines.
    cells: list[str]

    def __str__(self) -> str:
        shown = [repr(cell[:40]) for cell in self.cells[:6]]
        return f"[{', '.join(shown + ['...'] * (len(self.cells) > 6))}]"


def _syntax(decimal: str, thousands: str | None) -> str:
    point, whole = re.escape(decimal), "[0-9]+"
    if thousands:
        whole = f"(?:[1-9][0-9]{{0,2}}(?:{re.escape(thousands)}[0-9]{{3}})+|[0-9]+)"
    digits = f"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]{{1,9}})?"
    return f"[-+{_MINUS}]?(?:{digits}|(?ai:nan|inf|infinity))"


_STYLES = [(".", None), (",", None)] + [
    (point, mark) for mark in _GROUPING_MARKS for point in ".," if point != mark
]
_ANY_STYLE = re.compile("|".join(_syntax(*style) for style in _STYLES))
_GROUPED_OR_DECIMAL = re.compile(f"[-+{_MINUS}]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")


def looks_numeric(cell: str) -> bool:
    """Whether it is a number with some decimal mark and thousands separator."""
    return _ANY_STYLE.fullmatch(cell) is not None


def to_tensor(
    rows: list[Row],
    dtype: torch.dtype | None,
    delimiter: str,
    decimal: str | None,
    thousands: str | None,
    missing: float | None,
) -> torch.Tensor:
    """The rows, all of one length, as a plain tensor."""
    if decimal is None:
        decimal = _find_decimal_mark(rows, delimiter, thousands)
    texts = list(_in_python_syntax(rows, decimal, thousands, missing))
    target = dtype or torch.get_default_dtype()
    try:
        if target.is_floating_point:
            values = _floats(texts, len(rows[0].cells), target, may_round=dtype is not None)
        else:
            values = _integers(texts, target)
    except _DoesNotFit as error:
        index, fix = error.args
        row, column = divmod(index, len(rows[0].cells))
        cell = rows[row].cells[column]
        value = f"missing={missing}" if cell.lower() in NO_VALUE else repr(cell)
        raise ValueError(
            f"{_place(rows[row], column)}: {value} does not fit {target}: {fix}"
        ) from None
    return values.view(len(rows), -1)


def _place(row: Row, column: int) -> str:
    return f"line {row.line}, column {column + 1}"


def _find_decimal_mark(rows: list[Row], delimiter: str, thousands: str | None) -> str:
    if thousands in (".", ","):
        return "," if thousands == "." else "."
    marked: dict[str, list[tuple[Row, int]]] = {".": [], ",": []}
    for row in rows:
        for column, cell in enumerate(row.cells):
            mark = "." if cell.rfind(".") > cell.rfind(",") else ","
            if cell.count(mark) == 1 and looks_numeric(cell):
                if not _GROUPED_OR_DECIMAL.fullmatch(cell):
                    return mark
                marked[mark].append((row, column))
    # Semicolons are the custom of the countries that write a thousand as 1.000.
    # Elsewhere the sign is a column such as 980 and 1.250, whose small numbers have no decimals.
    columns = {column for _, column in marked["."]} if delimiter != "," else set()
    whole = [row.cells[i].lstrip("-") for row in rows for i in columns if "." not in row.cells[i]]
    sizes = [len(cell) for cell in whole if cell.isdigit()]
    for mark in ",." if delimiter == ";" or (sizes and max(sizes) <= 3) else ",":
        for row, column in marked[mark]:
            raise ValueError(
                f"{_place(row, column)}: the {mark!r} in {row.cells[column]!r} could mark decimals "
                f"or thousands: pass decimal={mark!r} or thousands={mark!r}"
            )
    return "."


def _in_python_syntax(
    rows: list[Row], decimal: str, thousands: str | None, missing: float | None
) -> Iterator[str]:
    is_number = re.compile(_syntax(decimal, thousands)).fullmatch
    respelling = str.maketrans({_MINUS: "-", decimal: "."} | ({thousands: ""} if thousands else {}))
    for row in rows:
        for column, cell in enumerate(row.cells):
            if is_number(cell):
                yield cell.translate(respelling)
            elif missing is not None and cell.lower() in NO_VALUE:
                yield str(missing + 0)  # False is 0.
            else:
                raise ValueError(
                    f"{_place(row, column)}: {_complaint(cell, decimal, row is rows[-1])}"
                )


def _complaint(cell: str, decimal: str, in_last_row: bool) -> str:
    footer = ", or pass skip_footer=1 if the row is a footer" if in_last_row else ""
    if cell.lower() in NO_VALUE:
        return f"{cell!r} is a missing value: pass missing=float('nan') or another number{footer}"
    styles = sorted(_STYLES, key=lambda style: style[0] != decimal)
    for point, mark in styles:
        if re.fullmatch(_syntax(point, mark), cell):
            options = f"decimal={point!r}" + (f", thousands={mark!r}" if mark else "")
            return (
                f"{cell!r} is not written like a plain number with {decimal!r} for decimals: "
                f"correct it, or pass {options} if the whole file is written so"
            )
    hint = ", or pass delimiter= if it is several" if re.search(r"\d[\s|;:]+[-\d]", cell) else ""
    return f"{cell[:60]!r} is not a number: correct it{hint}{footer}"


class _DoesNotFit(Exception):
    """Its arguments are the number's index and the fix."""


def _floats(texts: list[str], width: int, dtype: torch.dtype, may_round: bool) -> torch.Tensor:
    wide = torch.tensor([float(text) for text in texts], dtype=torch.float64, device="cpu")
    values = wide.to(dtype)
    kept = values.double()
    wider = "correct it" if dtype == torch.float64 else "pass dtype=torch.float64"
    for index in (~kept.isfinite()).nonzero().flatten().tolist():
        if Decimal(texts[index]).is_finite():
            raise _DoesNotFit(index, f"it is too large, so {wider}")
    if may_round:
        return values
    # Everyone expects 0.1 to be rounded, but not an identifier or a timestamp, nor a value to 0.
    allow = f"or dtype={dtype} to round it"
    whole_and_exact = 2 / torch.finfo(dtype).eps
    for index in (wide.abs() >= whole_and_exact).nonzero().flatten().tolist():
        number, rounded = Decimal(texts[index]), Decimal(kept[index].item())
        shows_units = number.is_finite() and int(number.as_tuple().exponent) <= 0  # Unlike 6e23.
        if shows_units and abs(number - rounded) >= 1:
            exact = "dtype=torch.int64 or " if number == int(number) else ""
            raise _DoesNotFit(
                index, f"it would become {rounded}, so pass {exact}dtype=torch.float64, {allow}"
            )
    for index in ((kept == 0) & (wide != 0)).nonzero().flatten().tolist():
        raise _DoesNotFit(index, f"it would become 0, so {wider}, {allow}")
    for index in _lost_steps(wide.view(-1, width), kept.view(-1, width))[:1]:
        raise _DoesNotFit(
            index, f"it would equal the {texts[index - width]} above it, so {wider}, {allow}"
        )
    return values


def _lost_steps(exact: torch.Tensor, rounded: torch.Tensor) -> list[int]:
    """The cells that rounding makes equal to the one above, in columns where that is common.

    It happens by chance in any long column, and to probabilities as they approach 1.
    """
    sizes = exact[1:].abs()
    steps = exact.diff(dim=0).abs() > 1e-14 * sizes  # Not the noise of 0.1 + 0.2.
    lost = steps & (rounded.diff(dim=0) == 0) & (sizes > 1)
    lost &= lost.sum(0) > steps.sum(0) / 10
    return (lost.flatten().nonzero().flatten() + exact.shape[1]).tolist()


def _integers(texts: list[str], dtype: torch.dtype) -> torch.Tensor:
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    integers = []
    for index, number in enumerate(map(Decimal, texts)):  # A float would lose digits past 2**53.
        if not (number.is_finite() and low <= number <= high and number == int(number)):
            raise _DoesNotFit(
                index,
                f"it holds whole numbers from {low} to {high}, so pass a wider or a float dtype",
            )
        integers.append(int(number))
    return torch.tensor(integers, dtype=dtype, device="cpu")

"""`from_csv`: finds the table in a text file, and refuses to guess where it could be misread."""

import csv
import os
import re
from collections.abc import Iterator
from itertools import pairwise

import torch

from remotetensor.backend import (
    DeviceName,
    get_device,
)
from remotetensor.core.tensor import RemoteTensor
from remotetensor.io.csv_numbers import NO_VALUE, Row, looks_numeric, to_tensor

_DELIMITERS = "\t;,"  # A tie goes to the first, since a comma may be part of a number.
_LINES_SAMPLED = 1000
_YEARS = range(1800, 2200)
# "1.2x", "$5", "2024-01-31", "O.5" or a spreadsheet's "#DIV/0!", but not "x1" or "2024 results".
_DAMAGED_NUMBER = re.compile(r"(?!.*[^\W\d]{3})(\W*|[lIOo][.,])\d.*|#[A-Z/0]+[!?]", re.DOTALL)


def from_csv(
    path: str | os.PathLike[str],
    device: DeviceName | None = None,
    *,
    dtype: torch.dtype | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    missing: float | None = None,
    skip_lines: int | None = None,
    skip_footer: int | None = None,
    skip_empty_rows: bool = False,
    encoding: str = "utf-8",
) -> RemoteTensor:
    """Reads a table of numbers as a [rows, columns] tensor.

    The delimiter, and any title or header above the numbers, are found without help. Whatever is
    ambiguous raises a ValueError that names the line, the value and the option that settles it.

    Args:
        dtype: torch's default unless given. Naming a float dtype allows any rounding to it.
        delimiter: the character between cells.
        decimal: "." or ",".
        thousands: the character that groups digits.
        missing: the value for empty cells and for marks such as "NA".
        skip_lines: exactly how many lines precede the numbers. No header is then looked for.
        skip_footer: how many rows to leave out at the end, not counting empty ones. No row of
            totals is then looked for.
        skip_empty_rows: whether to leave out rows of nothing but delimiters.
    """
    device = get_device(device)
    _check_options(dtype, delimiter, decimal, thousands, skip_lines, skip_footer)
    try:
        with open(path, encoding=encoding, newline="") as file:
            lines = list(file)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}): pass its encoding, such as "
            "encoding='cp1252' or encoding='utf-16'"
        ) from None
    lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]

    try:
        skipped = skip_lines or 0
        separator = delimiter or _find_delimiter(
            lines[skipped:][:_LINES_SAMPLED], (decimal, thousands)
        )
        rows = _without_footer(list(_split(lines, separator, skipped)), skip_footer or 0)
        headings = rows[: _count_headings(rows)] if skip_lines is None else []
        header = next((row for row in reversed(headings) if any(row.cells)), None)
        rows = [row for row in rows[len(headings) :] if any(row.cells) or not skip_empty_rows]
        if not any(any(row.cells) for row in rows):
            raise ValueError("there are no rows of numbers")
        if skip_lines is None and header is None:
            _reject_numeric_header(rows)
        if separator == "," and delimiter is None:
            _reject_split_numbers(rows, header)
        _check_shape(rows, separator, allow_empty=missing is not None)
        if header or missing is None:
            rows = _without_margins(rows, header)
        values = to_tensor(rows, dtype, separator, decimal, thousands, missing)
        if skip_footer is None:
            _reject_totals(values, rows[-1])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return RemoteTensor.from_torch(values, device)


def _check_options(
    dtype: torch.dtype | None,
    delimiter: str | None,
    decimal: str | None,
    thousands: str | None,
    skip_lines: int | None,
    skip_footer: int | None,
) -> None:
    if dtype is not None and (not isinstance(dtype, torch.dtype) or dtype.is_complex):
        raise TypeError(f"dtype must be a real torch dtype, such as torch.float64, not {dtype!r}")
    for name, mark in (("delimiter", delimiter), ("thousands", thousands)):
        if mark is not None and (len(mark) != 1 or mark.isalnum() or mark in '"+-\r\n'):
            raise ValueError(f"{name} must be one separating character, not {mark!r}")
    if decimal not in (None, ".", ",") or (decimal and decimal == thousands):
        raise ValueError(f"decimal must be '.' or ',', and differ from thousands, not {decimal!r}")
    for name, count in (("skip_lines", skip_lines), ("skip_footer", skip_footer)):
        if count is not None and count < 0:
            raise ValueError(f"{name} cannot be negative, as {count} is")


def _split(
    lines: list[str], delimiter: str, skipped: int = 0, strict: bool = True
) -> Iterator[Row]:
    """The rows that are not blank. Unless strict, an open quote swallows the lines after it."""
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = skipped + 1
    try:
        for cells in reader:
            last_line = skipped + reader.line_num
            if lines[line - 1].strip() or (len(cells) > 1 and delimiter != " "):
                yield Row(line, last_line, [cell.strip() for cell in cells])
            line = last_line + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line}: cannot split {lines[line - 1].strip()[:60]!r} ({error}): correct its "
            f"quotes, or pass skip_lines= if it is above the numbers"
        ) from None


def _find_delimiter(lines: list[str], number_marks: tuple[str | None, ...]) -> str:
    def evidence(delimiter: str) -> tuple[int, int]:
        rows = _split(lines, delimiter, strict=False)
        split = [row for row in rows if len(row.cells) > 1]
        numbers = sum(looks_numeric(cell) for row in split for cell in row.cells)
        return sum(_is_numeric(row) for row in split), numbers

    # Commas that belong to numbers can be delimiters too only if those numbers are quoted.
    quoted = any(looks_numeric(text) for line in lines for text in line.split('"')[1::2])
    candidates = _DELIMITERS if quoted or "," not in number_marks else _DELIMITERS[:-1]
    return max(candidates, key=evidence)


def _is_numeric(row: Row) -> bool:
    return any(row.cells) and all(looks_numeric(cell) for cell in row.cells if cell)


def _could_be_data(cell: str) -> bool:
    marks_no_value = bool(cell) and cell.lower() in NO_VALUE
    return marks_no_value or looks_numeric(cell) or bool(_DAMAGED_NUMBER.fullmatch(cell))


def _without_footer(rows: list[Row], count: int) -> list[Row]:
    while count > 0 and rows:
        count -= any(rows.pop().cells)
    return rows


def _count_headings(rows: list[Row]) -> int:
    """How many rows at the top are titles and headers, beyond doubt."""
    first = next((i for i, row in enumerate(rows) if _is_numeric(row)), None)
    above = [row for row in rows[:first] if any(row.cells)]
    doubtful = [row for row in above if any(map(_could_be_data, row.cells))]
    if first is None:
        # The first row that could be data has the cell to complain about.
        return rows.index(doubtful[0]) if doubtful else len(rows)
    if not above:
        return 0
    width = sum(map(bool, rows[first].cells))
    if above[-1] not in doubtful and sum(map(bool, above[-1].cells)) >= width:
        # Above a full header, a short line such as "Year,2024" is a title.
        doubtful = [row for row in doubtful if sum(map(bool, row.cells)) >= width]
    if width == 1 < len(above) and any(map(looks_numeric, " ".join(above[-1].cells).split())):
        doubtful.append(above[-1])  # Under a header, "about 1.5" has no neighbour to give it away.
    if doubtful:
        row = doubtful[0]
        cell = next(cell for cell in row.cells if cell and not looks_numeric(cell))
        if all(not c or looks_numeric(c) or c.lower() in NO_VALUE for c in row.cells):
            return rows.index(row)  # Data with missing values.
        raise ValueError(
            f"line {row.line}: {cell!r} is not a number, but {row} could be data: correct it, or "
            f"pass skip_lines={above[-1].last_line} if it is a title or header"
        )
    # Empty rows under a title are spacing, but under a header they may be data that is missing.
    is_title = sum(map(bool, above[-1].cells)) == 1 < width
    return first if is_title else rows.index(above[-1]) + 1


def _whole_numbers(row: Row) -> list[int]:
    """Empty unless the row holds nothing else."""
    cells = [cell for cell in row.cells if cell]
    return list(map(int, cells)) if all(re.fullmatch(r"-?[0-9]{1,30}", c) for c in cells) else []


def _reject_numeric_header(rows: list[Row]) -> None:
    """Looks for a first row that has a pattern which the second lacks."""
    if len(rows) < 2:
        return
    first, second = map(_whole_numbers, rows[:2])

    def steps(numbers: list[int]) -> set[int]:
        return {b - a for a, b in pairwise(numbers)}

    def are_years(numbers: list[int]) -> bool:
        return len(numbers) > 1 and all(number in _YEARS for number in numbers)

    if len(first) > 1 and first == list(range(len(first))) and not second:
        kind = "column numbers"  # As pandas heads unnamed columns.
    elif are_years(first) and len(set(first)) == len(first) and not are_years(second):
        kind = "a header of years"
    elif len(first) > 3 and len(steps(first)) == 1 != len(steps(second)) and first[0] != first[1]:
        kind = "a header of evenly spaced numbers"
    else:
        return
    raise ValueError(
        f"line {rows[0].line}: {rows[0]} could be {kind}: pass "
        f"skip_lines={rows[0].last_line} if so, or skip_lines={rows[0].line - 1} if it is data"
    )


def _reject_totals(values: torch.Tensor, last: Row) -> None:
    """Looks for a last row that sums every column, with too many terms for that to be chance."""
    terms, totals = values[:-1].double(), values[-1].double()
    adds_up = torch.isclose(terms.nansum(0), totals, rtol=1e-6, atol=0)
    counts = (terms.nan_to_num() != 0).sum(0) * (totals != 0)
    if adds_up.all() and totals.isfinite().all() and counts.max() > 1 and counts.sum() > 4:
        raise ValueError(
            f"line {last.line}: {last} could be the totals of the rows above: pass skip_footer=1 "
            "if so, or skip_footer=0 if it is data"
        )


def _reject_split_numbers(rows: list[Row], header: Row | None) -> None:
    """Looks for signs that commas inside numbers were taken for delimiters."""
    rows = [row for row in rows if any(row.cells)]
    named = len(header.cells) if header else 0
    if named > 1:
        suspects = [row for row in rows if len(row.cells) > named and row.cells[-1]]
        plausible = all(
            any(looks_numeric(f"{a},{b}") for a, b in pairwise(row.cells)) for row in suspects
        )
    else:
        # Under one name, or with a leading zero as in "1,05", a row may be a single number.
        suspects = [
            row for row in rows if len(row.cells) > 1 and (named or re.match(r"0\d", row.cells[-1]))
        ]
        plausible = all(looks_numeric(",".join(row.cells)) for row in rows)
    if suspects and plausible and (named <= 1 or len(suspects) == len(rows)):
        row = suspects[0]
        fix = "quote the numbers" if named > 1 else "pass decimal=',' or thousands=','"
        raise ValueError(
            f"line {row.line}: a comma in {','.join(row.cells)!r} could be part of a number: "
            f"{fix} if so, or pass delimiter=',' if there are {len(row.cells)} columns"
        )


def _check_shape(rows: list[Row], delimiter: str, allow_empty: bool) -> None:
    filled = [row for row in rows if any(row.cells)]
    first = filled[0]
    for row in rows:
        if not any(row.cells) and not allow_empty:
            raise ValueError(
                f"line {row.line}: every cell is empty: pass skip_empty_rows=True to leave such "
                "rows out, or missing=float('nan') to keep them"
            )
        has_text = any(row.cells) and not any(map(_could_be_data, row.cells))
        if len(row.cells) == len(first.cells) and not has_text:
            continue
        problem = (
            "is not a row of numbers"
            if has_text
            else f"has {len(row.cells)} cells where line {first.line}, {first}, has "
            f"{len(first.cells)}"
        )
        fixes = ["correct it"]
        after = [later for later in filled if later.line >= row.line]
        if len(after) == len(filled) - 1:
            title_end = row.last_line if has_text else first.last_line
            fixes.append(f"pass skip_lines={title_end} if {first} is a title")
        if after and (len(after) == 1 or not any(map(_is_numeric, after))):
            fixes.append(f"pass skip_footer={len(after)} if it starts a footer")
        if delimiter == "," and all(looks_numeric(",".join(r.cells)) for r in (first, row)):
            fixes.append("pass decimal=',' or thousands=',' if each line is one number")
        raise ValueError(f"line {row.line}: {row} {problem}: {', or '.join(fixes)}")


def _without_margins(rows: list[Row], header: Row | None) -> list[Row]:
    """Leaves out the columns at either side that have neither a name nor a value."""
    width = len(rows[0].cells)
    named = [header] if header and len(header.cells) > 1 else []
    used = [i for i in range(width) if any(any(row.cells[i : i + 1]) for row in named + rows)]
    return [row._replace(cells=row.cells[used[0] : used[-1] + 1]) for row in rows]

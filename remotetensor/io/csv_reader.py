"""`from_csv`: numpy reads a table of plain numbers, and any other is read cell by cell."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache, partial
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
import torch

from remotetensor.backend import DeviceName, get_device
from remotetensor.core.tensor import RemoteTensor

_Row = tuple[int, list[str]]  # The number of its line, and its cells.
_Marks = tuple[str, str | None, str | None]  # The delimiter, and the decimal and thousands marks.
_DIGITS = r"((\d+|[1-9]\d?\d?({group}\d\d\d)+)({point}\d*)?|{point}\d+)(e[-+]?\d{{1,4}})?"
_NUMBER = f"(?ai)[-+\u2212]?({_DIGITS}|nan|inf|infinity)"
_is_number = re.compile(_NUMBER.format(point="[.,]", group="[.,' \u2019\xa0\u202f]")).fullmatch
_is_missing = re.compile(r"(?i)|--?|[?.]|n/?a|#n/a|<na>|none|null").fullmatch
# "1.2x", "$5", "2024-01-31", "O.5" or a spreadsheet's "#DIV/0!", but not "x1" or "2024 results".
_is_damaged = re.compile(r"(?s)(?!.*[^\W\d]{3})(\W*|[lIOo][.,])\d.*|#[A-Z/0]+[!?]").fullmatch
_LEAVE_OUT = "correct it, or pass skip_lines= for a title, skip_footer= for notes"
_TEXT_IN_EACH_ROW = "and no row has only numbers: remove any column of text"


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
    """Reads a table of numbers as a [rows, columns] tensor. docs/csv.md has the options."""
    path, device, top, footer = Path(path), get_device(device), skip_lines or 0, skip_footer or 0
    if dtype is not None and (not isinstance(dtype, torch.dtype) or dtype.is_complex):
        raise TypeError(f"dtype must be a real torch dtype, such as torch.float64, not {dtype!r}")
    if bad := [m for m in (delimiter, thousands) if m and not re.fullmatch(r'_|[^\w"+\r\n-]', m)]:
        raise ValueError(f"a delimiter must be one separating character, not {bad[0]!r}")
    if decimal not in (None, ".", ",") or (decimal and decimal == thousands):
        raise ValueError(f"decimal must be '.' or ',', and differ from thousands, not {decimal!r}")
    if min(top, footer) < 0:
        raise ValueError(f"skip_lines and skip_footer cannot be negative, as {min(top, footer)} is")
    try:
        with path.open(encoding=encoding) as file:
            head = [*islice(file, top, top + 9), *file.readlines(2**15)]
            sep = delimiter or _find_delimiter(head, "," in (decimal, thousands))
            rest = _split(chain(head, file), sep, top, skip_empty_rows)
            rows = list(islice(rest, None if footer else len(head)))
            while footer and rows:
                footer -= any(rows.pop()[1])
            names, rows = _split_header(rows) if skip_lines is None else ([], rows)
            if not (filled := [cells for _, cells in rows if any(cells)]):
                raise ValueError("there are no rows of numbers at its top: see skip_lines=")
            if sep == "," and not delimiter and _has_split_numbers(filled, len(names)):
                fix = "quote them, pass decimal=',' or thousands=',', or else pass delimiter=','"
                raise _error(rows[0], f"could be numbers with commas in them: {fix}")
            point = decimal or {".": ",", ",": "."}.get(thousands or "") or _shown_point(rows)
            table = cache(lambda: _parse([*rows, *rest], names, (sep, point, thousands), missing))
            load = partial(np.loadtxt, path, delimiter=sep, comments=None, encoding=encoding)
            wide, dots_are_points = None, point == "." or (sep == "," and not point)
            with suppress(ValueError, OSError):
                if path.is_file() and (dots_are_points or b"." not in path.read_bytes()):
                    wide = None if skip_footer else load(skiprows=rows[0][0] - 1, ndmin=2)
            wide = np.array([cells for _, cells in table()], float) if wide is None else wide
            values = _cast(wide, table, dtype)
            if skip_footer is None and _ends_in_totals(wide):
                raise _error(table()[-1], "could be totals: pass skip_footer=1, else skip_footer=0")
    except ValueError as error:
        fix = ": pass its encoding, such as encoding='cp1252' or encoding='utf-16'"
        raise ValueError(f"{path}: {error}{fix * isinstance(error, UnicodeError)}") from None
    del wide
    return RemoteTensor.from_torch(values, device)


def _error(row: _Row, fault: str, at: int | None = None) -> ValueError:
    place = f": {row[1]!s:.80}" if at is None else f", column {at + 1}: {row[1][at]!r:.60}"
    return ValueError(f"line {row[0]}{place} {fault}")


def _split(lines: Iterable[str], delimiter: str, top: int, skip_empty: bool) -> Iterator[_Row]:
    lines = (x.lstrip("\ufeff") for x in lines)
    text = (x if x.strip() or delimiter in x.strip(" ") else "" for x in lines)
    reader, line = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True), top
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if any(cells) if skip_empty else cells:
                yield line + 1, cells
            line = top + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line + 1}: {error}: mend its quotes, or see skip_lines=") from None


def _find_delimiter(lines: list[str], numbers_have_commas: bool) -> str:
    """A comma loses a tie. Where numbers have commas, only one beside a quote can be it."""
    cut = {"\t": "\t", ";": ";", ",": '" *,|, *"' if numbers_have_commas else r',(?![\d"]+\t\W*\d)'}
    cells = {m: [c for x in lines for c in re.split(cut[m], x) if c != x] for m in cut}
    return max(cut, key=lambda m: sum(bool(_is_number(c.strip('"\ufeff \t\n'))) for c in cells[m]))


def _split_header(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The cells of the last title or header, and the rows below it."""
    filled = [(line, list(filter(None, cells))) for line, cells in rows if any(cells)]
    data = ((n, len(r)) for n, r in filled if all(_is_number(c) or _is_missing(c) for c in r))
    first, width = next(data, (0, 0))
    above = [row for row in filled if row[0] < first or not first]
    last, names = above[-1] if above else (0, [])
    for row in above:
        # Under a header, "about 1.5" has no neighbour to give it away. "Year,2024" is a title.
        words = " ".join(row[1]).split() if width == 1 and row != above[0] else row[1]
        is_title = len(row[1]) < width and row != above[-1]
        if not is_title and any(_is_number(w) or _is_missing(w) or _is_damaged(w) for w in words):
            cells = dict(rows)[row[0]]
            at = next(i for i, c in enumerate(cells) if not (_is_number(c) or _is_missing(c)))
            fault = "in a row that could be data: correct it" if first else _TEXT_IN_EACH_ROW
            fix = f"or pass delimiter= or skip_lines={last if first else ''}"
            raise _error((row[0], cells), f"is not a number, {fault}, {fix}", at)
    if not above and filled[1:] and _is_numeric_header(filled[0][1], filled[1][1]):
        fix = f"pass skip_lines={first} if so, or skip_lines={first - 1} if it is data"
        raise _error(filled[0], f"could be years, column numbers or evenly spaced labels: {fix}")
    # Empty rows under a title are spacing, but under a header they may be data that is missing.
    start = first if len(names) == 1 < width else last + 1
    return dict(rows).get(last, []), [row for row in rows if row[0] >= start]


def _is_numeric_header(*rows: list[str]) -> bool:
    """Whether the first has years, even steps or pandas's column numbers, unlike the second."""
    a, b = ([float(c) if re.fullmatch(r"-?\d+", c) else np.nan for c in row] for row in rows)
    years = [all(1800 <= number < 2200 for number in row) for row in (a, b)]
    even = [len(row) > 3 and np.ptp(np.diff(row)) == 0 for row in (a, b)]
    is_numbered = a == list(range(len(a))) and np.nan in b
    return len(set(a)) == len(a) > 1 and ([True, False] in (years, even) or is_numbered)


def _has_split_numbers(rows: list[list[str]], keys: int) -> bool:
    """Whether commas in numbers pass for delimiters: signs are too few keys, or a 0 as in 1,05."""
    if keys > 1:
        return all(any(_is_number(",".join(p)) for p in pairwise(r) if any(r[keys:])) for r in rows)
    signs = (r[1:] and (keys or re.match(r"0\d", r[-1])) for r in rows)
    return any(signs) and all(_is_number(",".join(r)) for r in rows)


def _shown_point(rows: list[_Row]) -> str | None:
    numbers = (cell for _, cells in rows for cell in cells if _is_number(cell))
    clear = (c for c in numbers if not re.fullmatch(r"[-+\u2212]?[1-9]\d?\d?[.,]\d\d\d", c))
    return next((mark for c in clear if c.count(mark := max(".,", key=c.rfind)) == 1), None)


def _parse(rows: list[_Row], names: list[str], marks: _Marks, missing: float | None) -> list[_Row]:
    """The cells in Python's syntax, less the columns at either side with no name and no value."""
    sep, point, group = marks[0], marks[1] or _shown_point(rows), marks[2] or ""
    syntax = re.compile(_NUMBER.format(point=f"[{point or '.'}]", group=re.escape(group) or "$"))
    spelling = str.maketrans("\u2212" + (point or "."), "-.", group)
    used = {i for _, cells in [(0, names[1:] and names), *rows] for i, c in enumerate(cells) if c}
    # A thousand is 1.000 where semicolons are the custom, and may be so in a column with 980.
    small = {i for _, r in rows for i, c in enumerate(r) if re.fullmatch(r"-?\d\d?\d?", c)}
    doubtful = set() if point or sep == "," else used if sep == ";" else small
    width = next(len(cells) for _, cells in rows if any(cells))
    columns = range(width)[min(used) : max(used) + 1] if names or missing is None else range(width)

    def spell(row: _Row, at: int) -> str:
        if len(row[1]) != width:
            raise _error(row, f"is not {width} cells wide: {_LEAVE_OUT}, or decimal=',' for 1,5")
        if syntax.fullmatch(cell := row[1][at]) and not (at in doubtful and "." in cell):
            return cell.translate(spelling)
        if _is_missing(cell) and missing is not None:
            return str(missing + 0)  # False is 0.
        if _is_missing(cell):
            raise _error(row, "is missing: pass missing=float('nan'), or skip_empty_rows=True", at)
        if _is_number(cell) and (found := re.findall(r"[^\w+\u2212-]", cell)):
            mark = found[0]  # With another after it, it cannot be the decimal one.
            fix = f"decimal={mark!r} or " * (found in (["."], [","])) + f"thousands={mark!r}"
            raise _error(row, f"has a {mark!r} whose meaning is unclear: pass {fix}", at)
        raise _error(row, f"is not a number: {_LEAVE_OUT}, or delimiter= if it is several", at)

    return [(row[0], [spell(row, at) for at in columns]) for row in rows]


def _cast(wide: np.ndarray, rows: Callable[[], list[_Row]], to: torch.dtype | None) -> torch.Tensor:
    """Everyone expects 0.1 to be rounded, but not an identifier, a timestamp, or a value to 0."""
    values = torch.from_numpy(wide).to(dtype := to or torch.get_default_dtype())
    is_whole = not dtype.is_floating_point
    kept = (values if is_whole or dtype.itemsize > 2 else values.float()).numpy()
    spoiled, limit = (kept != wide, 2.0**48) if is_whole else (np.zeros(wide.shape, bool), np.inf)
    if to is None:
        spoiled, limit = (kept == 0) & (wide != 0), 2 / torch.finfo(dtype).eps
        # Steps vanish by chance in any long column, and from probabilities as they approach 1.
        i, at = np.nonzero((kept[1:] == kept[:-1]) & (wide[1:] != wide[:-1]))
        lost = (abs(wide[i, at]) > 1) & ~np.isclose(wide[i, at], wide[i + 1, at], 1e-14, 0)
        steps = ((wide[1:] > wide[:-1]) | (wide[1:] < wide[:-1])).sum(0)
        spoiled[i + 1, at] |= lost & (np.bincount(at, lost)[at] > steps[at] / 10)
    for row, column in np.argwhere(spoiled | (kept >= limit) | (kept <= -limit)):
        old = Decimal(rows()[row][1][column])
        with suppress(OverflowError, ValueError):  # A float64 has lost the digits past 2**53.
            kept[row, column] = int(old) if is_whole else kept[row, column]
        new, unit = Decimal(kept.item(row, column)), np.inf if "E+" in str(old) else 1  # 6e23.
        is_off = old != new and (is_whole or abs(old - new) >= unit)
        if is_off or (spoiled[row, column] and not is_whole):
            fix = "dtype=torch.int64 or dtype=torch.float64" + f", or dtype={dtype}" * (to is None)
            raise _error(rows()[row], f"would become {new} in {dtype}: pass {fix}", column)
    return values


def _ends_in_totals(wide: np.ndarray) -> bool:
    """Whether the last row sums every column, with too many terms for that to be chance."""
    adds_up = np.allclose(torch.from_numpy(wide[:-1]).nansum(0), wide[-1], 1e-6, 0)
    return adds_up and int(((wide[:-1] != 0) & (wide[-1] != 0)).sum()) > max(4, sum(wide[-1] != 0))

"""Terminal output. Markup is off everywhere, so that a name with [brackets] stays as typed."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table


def make_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def make_progress() -> Progress:
    """A bar on stderr that erases itself.

    It is drawn only by `update(..., refresh=True)`: a drawing thread would take the interpreter
    lock in the middle of a measurement.
    """
    console = make_console(stderr=True)
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )


def print_facts(facts: Mapping[str, str]) -> None:
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in facts.items():
        table.add_row(label, value)
    make_console().print(table)


def some_of(items: Sequence[str], shown: int = 5) -> str:
    rest = f", and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + rest


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            value = seconds / size
            return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"

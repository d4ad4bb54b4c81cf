"""Prints results as rich tables or as Markdown."""

from rich import box
from rich.table import Table

from benchmarks.suite import Row, Section
from remotetensor.cli.display import make_console, print_facts

UNWRAPPED_WIDTH = 200


def print_header(facts: dict[str, str], markdown: bool) -> None:
    if markdown:
        print("\n".join(f"- {label}: {value}" for label, value in facts.items()))
    else:
        print_facts(facts)


def print_section(section: Section, rows: dict[str, Row], markdown: bool) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row.cells))
    header = ["Benchmark", *columns, "Flag"]
    lines = [
        [name, *(row.cells.get(column, "") for column in columns), _flag(row)]
        for name, row in rows.items()
    ]
    (_print_markdown if markdown else _print_table)(section, header, lines)


def _flag(row: Row) -> str:
    """A row without cells has no result that could differ."""
    return row.shortfall if row.agrees or not row.cells else "DIFFERS from torch"


def _print_markdown(section: Section, header: list[str], lines: list[list[str]]) -> None:
    print(f"\n### {section.title}\n")
    if section.caption:
        print(f"{section.caption}\n")
    alignment = ["---", *["---:"] * (len(header) - 2), "---"]
    for cells in (header, alignment, *lines):
        print("|", " | ".join(cell.replace("|", r"\|") for cell in cells), "|", flush=True)


def _print_table(section: Section, header: list[str], lines: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in header:
        is_text = title in (header[0], header[-1])
        table.add_column(title, justify="left" if is_text else "right", overflow="fold")
    for cells in lines:
        table.add_row(*cells, style="red" if cells[-1] else None)
    console = make_console()
    if not console.is_terminal:
        console.width = UNWRAPPED_WIDTH
    console.print(f"\n{section.title}", style="bold")
    if section.caption:
        console.print(section.caption, style="dim")
    console.print(table)

"""Draws docs/speed.svg from the tables in docs/performance.md: `python tools/draw_chart.py`."""

from pathlib import Path

from matplotlib import pyplot, rcParams
from matplotlib.axes import Axes

DOCS = Path(__file__).parents[1] / "docs"
SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}
COLOURS = {
    "ONNX Runtime": "#c8c8c8",
    "OpenVINO": "#8c8c8c",
    "compile": "#7fb2dd",
    "freeze": "#1f6fb4",
}


def table_under(heading: str) -> list[dict[str, str]]:
    section = (DOCS / "performance.md").read_text().partition(f"## {heading}\n")[2]
    table = section[section.index("\n|") :].strip().partition("\n\n")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def seconds(cell: str) -> float:
    number, unit = cell.split()
    return float(number) * SECONDS[unit]


def draw(axes: Axes, title: str, names: list[str], speedups: dict[str, list[float]]) -> None:
    height = 0.8 / len(speedups)
    for index, (runtime, values) in enumerate(speedups.items()):
        places = [row - 0.4 + (index + 0.5) * height for row in range(len(names))]
        bars = axes.barh(
            places, values, height, label=runtime, color=COLOURS.get(runtime, COLOURS["freeze"])
        )
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.14, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel="Speed-up over torch eager")


def main() -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, (eager, frozen) = pyplot.subplots(1, 2, figsize=(10, 4.6), layout="constrained")

    rows = [row for row in table_under("Models") if "bfloat16" not in row["Benchmark"]]
    ours = [float(row["Speed-up"].rstrip("x")) for row in rows]
    draw(eager, "rt.accelerate, float32", [row["Benchmark"] for row in rows], {"Ours": ours})

    rows = table_under("Graphs beside their peers")
    speedups = {
        name: [seconds(row["torch"]) / seconds(row[name]) for row in rows] for name in COLOURS
    }
    draw(frozen, "Captured models, float32", [row["Benchmark"] for row in rows], speedups)
    frozen.legend(loc="center right", frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

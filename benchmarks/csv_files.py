"""`rt.from_csv` beside numpy.loadtxt, on files of plain numbers."""

import argparse
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import Timer
from typing import Any

import numpy as np
import torch

import remotetensor as rt
from benchmarks.memory import in_new_process, resident_bytes
from benchmarks.suite import Row, Section
from remotetensor.cli.display import format_seconds
from remotetensor.cli.timing import median_seconds
from remotetensor.testing.agreement import relative_error

LIMIT = 2.0


def _peak_bytes(read: Any, path: Path, small: Path) -> int:
    read(small)  # Brings in the code.
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = resident_bytes("VmRSS")
    read(path)
    return resident_bytes("VmHWM") - before


@dataclass(frozen=True)
class CsvFile:
    rows: int
    columns: int
    format: str

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}, `{self.format}`"

    def measure(self, seconds: float) -> Row:
        values = 100 * torch.randn(self.rows, self.columns, dtype=torch.float64).numpy()
        readers: list[Any] = [partial(np.loadtxt, delimiter=",", ndmin=2), rt.from_csv]
        with tempfile.TemporaryDirectory() as folder:
            path, small = Path(folder, "large.csv"), Path(folder, "small.csv")
            np.savetxt(path, values, self.format, ",")
            np.savetxt(small, values[:9], self.format, ",")
            expected, actual = (read(path) for read in readers)
            times = median_seconds([Timer(partial(read, path)) for read in readers], seconds)
            peaks = [in_new_process(_peak_bytes, read, path, small) for read in readers]
            size = path.stat().st_size
        time, peak = times[1] / times[0], peaks[1] / peaks[0]
        cells = {
            "File": f"{size / 1e6:.0f} MB",
            "loadtxt's time": format_seconds(times[0]),
            "Our time": f"{time:.2f}x",
            "loadtxt's peak": f"{peaks[0] / 1e6:.1f} MB",
            "Our peak": f"{peak:.2f}x",
        }
        agrees = relative_error(actual, torch.from_numpy(expected).float()) == 0
        return Row(cells, f"over {LIMIT}x" if max(time, peak) > LIMIT else "", agrees)


def sections(options: argparse.Namespace) -> list[Section]:
    files = [CsvFile(100_000, 20, "%.5f"), CsvFile(700, 1000, "%.18e"), CsvFile(5_000_000, 1, "%d")]
    return [Section("Reading CSV files", files, seconds=3, caption="Lower is better.")]

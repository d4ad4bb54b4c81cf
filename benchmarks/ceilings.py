"""The machine's limits, measured on torch's threads."""

from functools import cache
from pathlib import Path

from remotetensor import backend

MIB = 2**20
# Noise only lowers a rate, and a low ceiling would flatter every share of it: take the best.
SAMPLES = 15


@cache
def fma_rate() -> float:
    """float32 FLOP/s."""
    return max(backend.native.measure_fma_rate() for _ in range(SAMPLES))


@cache
def read_rate(nbytes: int) -> float:
    """Bytes/s, from whichever level of cache or memory holds a buffer of this size."""
    return max(backend.native.measure_read_rate(nbytes) for _ in range(SAMPLES))


@cache
def cold_bytes() -> int:
    """A working set that the last-level cache cannot hold."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    last_level = max((int(path.read_text().rstrip("K\n")) * 1024 for path in sizes), default=0)
    return max(4 * last_level, 128 * MIB)


def describe() -> dict[str, str]:
    return {
        "FMA ceiling": f"{fma_rate() / 1e9:.0f} GFLOP/s in float32",
        "Read ceiling": ", ".join(
            f"{read_rate(nbytes) / 1e9:.0f} GB/s over {nbytes // MIB} MiB"
            for nbytes in (4 * MIB, cold_bytes())
        ),
    }

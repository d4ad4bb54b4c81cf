"""Times runtimes that each have a thread pool of their own."""

import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

from remotetensor.cli.timing import MIN_ROUNDS
from remotetensor.cli.usage import UsageError

# The previous runtime's threads spin for a while after its last call.
PAUSE_SECONDS = 0.15
TURN_SECONDS = 0.3


def import_peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(
            f'this suite needs {name}: pip install ".[peers]" in the checkout'
        ) from error


def median_seconds_apart(runs: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Each one's median time per call. They take turns, with a pause before each turn."""
    for run in runs.values():
        run()
    samples: dict[str, list[float]] = {name: [] for name in runs}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < MIN_ROUNDS or time.perf_counter() < end:
        for name, run in runs.items():
            time.sleep(PAUSE_SECONDS)
            samples[name] += _turn(run)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _turn(run: Callable[[], object]) -> list[float]:
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times

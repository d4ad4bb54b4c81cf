"""Times runtimes that each have a thread pool of their own."""

import importlib
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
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


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds_apart(runs: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Each one's median time per call, after a first call."""
    for run in runs.values():
        run()
    return medians_apart({name: partial(seconds_of, run) for name, run in runs.items()}, seconds)


def medians_apart(timers: Mapping[str, Callable[[], float]], seconds: float) -> dict[str, float]:
    """The median of the times that each reports. They take turns, with a pause before each turn."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < MIN_ROUNDS or time.perf_counter() < end:
        for name, timer in timers.items():
            time.sleep(PAUSE_SECONDS)
            end_of_turn = time.perf_counter() + TURN_SECONDS
            while time.perf_counter() < end_of_turn:
                samples[name].append(timer())
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}

"""The one timer behind `bench` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Sequence
from timeit import Timer

MIN_ROUNDS = 3
# Long enough to hide the clock's cost, short enough that all contenders meet the same noise.
TURN_SECONDS = 0.02


def median_seconds(
    contenders: Sequence[Timer],
    seconds: float,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> list[float]:
    """Each contender's median time per call, over about `seconds` in all.

    A machine's speed drifts, so the contenders take turns, after a warm-up that is not counted.
    `on_progress` gets the fraction done, between rounds.
    """
    turn_seconds = min(TURN_SECONDS, seconds / (MIN_ROUNDS * len(contenders)))
    calls_per_turn = [_warm_up(contender, turn_seconds) for contender in contenders]
    rounds: list[list[float]] = []
    start = time.perf_counter()
    done = 0.0
    while done < 1:
        turns = zip(contenders, calls_per_turn, strict=True)
        rounds.append([contender.timeit(calls) / calls for contender, calls in turns])
        done = min((time.perf_counter() - start) / seconds, len(rounds) / MIN_ROUNDS, 1)
        on_progress(done)
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _warm_up(contender: Timer, turn_seconds: float) -> int:
    """Runs the contender until it has filled a turn, and returns how many calls that takes."""
    calls = 1
    while (elapsed := contender.timeit(calls)) < turn_seconds:
        calls *= 2
    return max(1, round(calls * turn_seconds / elapsed))

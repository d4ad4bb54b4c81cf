"""Lays a profile's timelines out in Chrome's trace format, which Perfetto opens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from remotetensor.profiler.usage import Event, Span

# The two have different clocks, so each is a process of its own.
_SIMULATED, _MEASURED = 1, 2
_LANES = {
    **dict.fromkeys(("compute", "DMA", "host", "modules"), _SIMULATED),
    **dict.fromkeys(("measured modules", "measured operations"), _MEASURED),
}
_PLACES = {lane: {"pid": pid, "tid": tid} for tid, (lane, pid) in enumerate(_LANES.items(), 1)}

_Record = dict[str, Any]


def chrome_trace(spans: Sequence[Span], events: Sequence[Event], dropped: int) -> _Record:
    """`dropped` is the number of calls before these."""
    title = "Measured time" + (f" (without the first {dropped} calls)" if dropped else "")
    records = [*_labels(_MEASURED, title), *_measured(spans)]
    if events:
        records += [*_labels(_SIMULATED, "NPU (simulated time)"), *_simulated(events)]
    return {"traceEvents": records, "displayTimeUnit": "ns"}


def _measured(spans: Sequence[Span]) -> Iterator[_Record]:
    spans = sorted(spans, key=lambda span: span.start)  # A call is noted after those inside it.
    times = [(span.start - spans[0].start, span.end - spans[0].start) for span in spans]
    for (site, modules, *_), (start, end) in zip(spans, times, strict=True):
        details = {"ran_in": site.ran_in, "line": site.line, "module": modules and modules[-1]}
        given = {key: text for key, text in details.items() if text}
        yield _span(site.operation, "measured operations", start, end, **given)
    yield from _module_spans([span.modules for span in spans], times, "measured modules")


def _simulated(events: Sequence[Event]) -> Iterator[_Record]:
    # Whole nanoseconds, or rounding would make neighbours overlap.
    seconds = itertools.accumulate((event.usage.seconds for event in events), initial=0.0)
    times = list(itertools.pairwise(round(time * 1e9) for time in seconds))
    for event, (start, end) in zip(events, times, strict=True):
        yield from _phases(event, start, end)
        memory = {"bytes": event.usage.peak_memory}
        yield {"name": "memory", "ph": "C", "pid": _SIMULATED, "ts": start / 1e3, "args": memory}
    yield from _module_spans([event.modules for event in events], times, "modules")


def _labels(process: int, title: str) -> Iterator[_Record]:
    yield {"name": "process_name", "ph": "M", "pid": process, "tid": 0, "args": {"name": title}}
    for lane, place in _PLACES.items():
        if place["pid"] == process:
            yield {"name": "thread_name", "ph": "M", **place, "args": {"name": lane}}


def _span(name: str, lane: str, start: int, end: int, **details: Any) -> _Record:
    times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
    return {"name": name, "cat": lane, "ph": "X", **_PLACES[lane], **times, "args": details}


def _phases(event: Event, start: int, end: int) -> Iterator[_Record]:
    name, modules, used = event
    where = {"module": modules[-1]} if modules else {}
    in_turn: list[tuple[str, str, float, _Record]] = [
        (f"{name}: to host", "DMA", used.to_host_seconds, {"bytes": used.bytes_to_host}),
        (name, "host", used.host_seconds, {"multiply_adds": used.host_multiply_adds}),
        (f"{name}: to device", "DMA", used.to_device_seconds, {"bytes": used.bytes_to_device}),
        (f"{name}: launch", "host", used.launch_seconds, {}),
    ]
    for label, lane, seconds, details in in_turn:
        if seconds:
            finish = min(start + round(seconds * 1e9), end)
            yield _span(label, lane, start, finish, **where, **details)
            start = finish
    if used.dma_seconds:
        finish = min(start + round(used.dma_seconds * 1e9), end)
        yield _span(name, "DMA", start, finish, **where, bytes=used.dma_bytes)
    if used.compute_seconds:
        begin = max(end - round(used.compute_seconds * 1e9), start)
        yield _span(name, "compute", begin, end, **where, multiply_adds=used.multiply_adds)


def _module_spans(
    stacks: Sequence[tuple[str, ...]], times: Sequence[tuple[int, int]], lane: str
) -> Iterator[_Record]:
    """A module's span lasts from the first to the last of a run of operations inside it."""
    for depth in range(1, max(map(len, stacks), default=0) + 1):
        first = 0
        for path, run in itertools.groupby(modules[:depth] for modules in stacks):
            last = first + len(list(run))
            if len(path) == depth:
                yield _span(path[-1], lane, times[first][0], times[last - 1][1])
            first = last

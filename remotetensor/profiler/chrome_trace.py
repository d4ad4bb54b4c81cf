"""Lays simulated events out in Chrome's trace format, which Perfetto opens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from remotetensor.profiler.usage import Event

_LANES = ("compute", "DMA", "host", "modules")

_Record = dict[str, Any]


def chrome_trace(events: Sequence[Event]) -> _Record:
    # Whole nanoseconds, or rounding would make neighbours overlap.
    seconds = itertools.accumulate((event.usage.seconds for event in events), initial=0.0)
    times = [round(time * 1e9) for time in seconds]
    records = [_label("process_name", 0, "NPU (simulated time)")]
    records += [_label("thread_name", index, lane) for index, lane in enumerate(_LANES, 1)]
    for event, (start, end) in zip(events, itertools.pairwise(times), strict=True):
        records += _phases(event, start, end)
        memory = {"bytes": event.usage.peak_memory}
        records.append({"name": "memory", "ph": "C", "pid": 1, "ts": start / 1e3, "args": memory})
    records += _module_spans(events, times)
    return {"traceEvents": records, "displayTimeUnit": "ns"}


def _label(kind: str, lane: int, text: str) -> _Record:
    return {"name": kind, "ph": "M", "pid": 1, "tid": lane, "args": {"name": text}}


def _span(name: str, lane: str, start: int, end: int, **details: Any) -> _Record:
    times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
    place = {"pid": 1, "tid": _LANES.index(lane) + 1}
    return {"name": name, "cat": lane, "ph": "X", **place, **times, "args": details}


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


def _module_spans(events: Sequence[Event], times: Sequence[int]) -> Iterator[_Record]:
    for depth in range(1, max((len(event.modules) for event in events), default=0) + 1):
        first = 0
        for path, run in itertools.groupby(event.modules[:depth] for event in events):
            last = first + len(list(run))
            if len(path) == depth:
                yield _span(path[-1], "modules", times[first], times[last])
            first = last

"""A profile's parts as text, the costliest first."""

from collections.abc import Mapping, Sequence

from remotetensor.backend.sizes import format_size
from remotetensor.profiler.usage import Cost, ModuleCost, Site

_MODULES_SHOWN = 10


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def _share(seconds: float, total: float) -> str:
    return f"{seconds / total:.1%}" if total else ""


def _text(name: str) -> str:
    """A user's name must not break a row, or command the terminal."""
    return name if name.isprintable() else repr(name)


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """`sides` has a format's `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in rows]


def site_table(sites: Mapping[Site, Cost], total: float) -> list[str]:
    rows = [("measured time", "share", "operation", "calls", "ran in")]
    for site, cost in sorted(sites.items(), key=lambda item: -item[1].seconds):
        times = milliseconds(cost.seconds), _share(cost.seconds, total)
        place = f"{site.ran_in} ({site.line})" if site.line else site.ran_in
        rows.append((*times, _text(site.operation), str(cost.calls), _text(place)))
    return _aligned(rows, ">><><")


def module_table(modules: Mapping[str, ModuleCost], total: float) -> list[str]:
    ranked = sorted(modules.items(), key=lambda item: -item[1].own_seconds)
    rows = [("own time", "share", "with submodules", "module")]
    for name, cost in ranked[:_MODULES_SHOWN]:
        own = milliseconds(cost.own_seconds), _share(cost.own_seconds, total)
        rows.append((*own, milliseconds(cost.seconds), _text(name)))
    hidden = len(ranked) - _MODULES_SHOWN
    return _aligned(rows, ">>><") + ([f"and {hidden} more modules"] if hidden > 0 else [])


def simulated_table(operations: Mapping[str, Cost], total: Cost) -> list[str]:
    ranked = sorted(operations.items(), key=lambda item: -item[1].simulated_seconds)
    rows = [("on the NPU", "simulated time", "to device", "to host", "peak memory")]
    for name, cost in [*ranked, ("total", total)]:
        if cost.simulated_seconds or cost.bytes_to_device:
            to_device, to_host, peak = map(
                format_size, (cost.bytes_to_device, cost.bytes_to_host, cost.peak_memory)
            )
            rows.append(
                (_text(name), milliseconds(cost.simulated_seconds), to_device, to_host, peak)
            )
    return _aligned(rows, "<>>>>")

"""How much of the host's memory this process has, and how much more it can have."""

import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from remotetensor.backend.cpu import mounts
from remotetensor.backend.cpu.mounts import read_system_file


class _Controller(NamedTuple):
    """What a version of cgroups calls its files, and the rows of memory.stat."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]


_V1 = _Controller(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
# Past memory.high a process is not killed, but it is slowed to a crawl.
_V2 = _Controller(
    ("memory.max", "memory.high"),
    "memory.current",
    ("active_file", "inactive_file", "slab_reclaimable"),
)


def available_memory() -> int:
    """The bytes that it can add without swapping, being refused or being killed."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine = _table(mounts.PROC / "meminfo").get("MemAvailable", installed)
    return max(min([machine, *_room_in_cgroups(), *_room_under_rlimits()]), 0)


def held_memory() -> int | None:
    """The bytes that it holds, without its mappings of files. None if the system does not say."""
    status = _table(mounts.PROC / "self/status")
    if "RssAnon" not in status:
        return None
    return sum(status.get(row, 0) for row in ("RssAnon", "RssShmem", "VmSwap", "HugetlbPages"))


def _table(path: Path) -> dict[str, int]:
    rows = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", read_system_file(path), re.MULTILINE)
    return {name: int(count) * (1024 if unit else 1) for name, count, unit in rows}


def _number(path: Path) -> int | None:
    text = read_system_file(path).strip()
    return int(text) if text.isdecimal() else None


def _room_under_rlimits() -> Iterator[int]:
    status = _table(mounts.PROC / "self/status")
    for kind, usage in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - status.get(usage, 0)


def _room_in_cgroups() -> Iterator[int]:
    for controller, folder in _cgroups():
        stat = _table(folder / "memory.stat")
        reclaimable = sum(stat.get(row, 0) for row in controller.reclaimable)
        used = max((_number(folder / controller.usage) or 0) - reclaimable, 0)
        limits = [_number(folder / name) for name in controller.limits]
        limits.append(stat.get("hierarchical_memory_limit"))  # Of ancestors that a container hides.
        yield from (limit - used for limit in limits if limit is not None)


def _cgroups() -> Iterator[tuple[_Controller, Path]]:
    """The folders of this process's memory cgroup, and of its ancestors."""
    listed = read_system_file(mounts.PROC / "self/cgroup")
    groups = {
        name: Path(group)
        for names, group in re.findall(r"^\d+:([^:\n]*):(.*)$", listed, re.MULTILINE)
        for name in names.split(",")
    }
    for mount in mounts.mounts():
        if mount.kind == "cgroup2":
            controller, group = _V2, groups.get("")
        elif mount.kind == "cgroup" and "memory" in mount.options:
            controller, group = _V1, groups.get("memory")
        else:
            continue
        if group and group.is_relative_to(mount.root) and ".." not in group.parts:
            inner = group.relative_to(mount.root)
            yield controller, mount.point / inner
            for folder in (mount.point / parent for parent in inner.parents):
                if _number(folder / "memory.use_hierarchy") != 0:
                    yield controller, folder

"""Where our files go: the `offload_dir`, or a default."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from remotetensor.backend.cpu.mounts import mounts

_IN_RAM = ("tmpfs", "ramfs", "rootfs", "devtmpfs", "hugetlbfs")
_RAM_DISKS = ("/dev/ram", "/dev/zram")
_LARGE_TEMPORARY_FILES = Path("/var/tmp")


def require_folder(folder: Path) -> None:
    """Raises OSError unless a file can be made there. It leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with contextlib.suppress(FileNotFoundError):
            folder.stat()  # A name may be too long.
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise unwritable(error, folder) from None


def unwritable(error: OSError, folder: Path) -> OSError:
    return OSError(error.errno, f"cannot write offloaded weights: {error.strerror}", str(folder))


def default_folder() -> Path:
    """The first of the usual places that is on a disk and can be written to."""
    reasons = []
    for folder in dict.fromkeys(_candidates()):
        try:
            if not _is_in_ram(folder):
                tempfile.TemporaryFile(dir=folder).close()
                return folder
            reasons.append(f"{folder}: In RAM")
        except OSError as error:
            reasons.append(f"{folder}: {error.strerror}")
    raise OSError(
        "offloaded weights need a folder on a disk: name one as `offload_dir`. The usual ones will "
        f"not do ({'; '.join(reasons)})"
    )


def _candidates() -> Iterator[Path]:
    with contextlib.suppress(FileNotFoundError):  # None of those that it knows can be written to.
        yield Path(tempfile.gettempdir())
    yield _LARGE_TEMPORARY_FILES
    home = os.path.expanduser("~")
    for name in (os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", home):
        if os.path.isabs(name):
            yield Path(name)


def _is_in_ram(folder: Path) -> bool:
    by_device = {mount.device: mount for mount in mounts()}
    mount = by_device.get(folder.stat().st_dev)
    # An overlay is written to its upper layer, which a container cannot see.
    for option in mount.options if mount else ():
        name, _, upper = option.partition("=")
        if name == "upperdir" and os.path.isdir(upper):
            mount = by_device.get(os.stat(upper).st_dev)
    return mount is not None and (mount.kind in _IN_RAM or mount.source.startswith(_RAM_DISKS))

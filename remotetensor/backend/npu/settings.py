"""What the simulated devices are set to."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from remotetensor.backend import _native as native
from remotetensor.backend.npu.hardware import PRESETS, Hardware
from remotetensor.backend.sizes import Size, parse_size

PRECISIONS = ("float16", "float32")


class Settings(NamedTuple):
    hardware: Hardware
    memory: int
    """Of each device, in bytes."""
    precision: str
    """Of matmuls, convolution and attention."""


_DEFAULT = _current = Settings(PRESETS["meteor-lake"], 4 << 30, "float16")


def settings() -> Settings:
    """The settings in force."""
    return _current


def _apply(new: Settings) -> None:
    global _current
    native.configure_npu(new.hardware, new.memory, new.precision == "float16")
    _current = new


class _Configured(contextlib.AbstractContextManager[Settings]):
    def __init__(self, before: Settings, new: Settings) -> None:
        self._before, self._new = before, new

    def __enter__(self) -> Settings:
        _apply(self._new)
        return self._new

    def __exit__(self, *_: object) -> None:
        _apply(self._before)


def configure(
    preset: str | Hardware | Mapping[str, Any] | None = None,
    *,
    memory: Size | None = None,
    precision: str | None = None,
) -> contextlib.AbstractContextManager[Settings]:
    """Sets up both NPUs, at once. Used in a `with`, it undoes that at the end.

    `preset` is a name in `PRESETS`, a `Hardware`, or a dict of changes to the default preset.
    Whatever is left out takes its default: "meteor-lake", 4 GiB and "float16".
    Live tensors stay valid, even if they no longer fit.
    """
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be 'float16' or 'float32', not {precision!r}")
    capacity = _DEFAULT.memory if memory is None else parse_size(memory, "memory")
    before, new = _current, Settings(_hardware(preset), capacity, precision or _DEFAULT.precision)
    _apply(new)
    return _Configured(before, new)


def _hardware(preset: str | Hardware | Mapping[str, Any] | None) -> Hardware:
    if preset is None or isinstance(preset, Hardware):
        return preset or _DEFAULT.hardware
    if isinstance(preset, Mapping):
        known = [field.name for field in dataclasses.fields(Hardware)]
        for name in preset.keys() - known:
            raise ValueError(f"the NPU has no parameter {name!r}: it has {', '.join(known)}")
        return dataclasses.replace(_DEFAULT.hardware, **preset)
    if not isinstance(preset, str) or preset not in PRESETS:
        raise ValueError(
            f"there is no NPU preset {preset!r}: use {' or '.join(map(repr, PRESETS))}, or an "
            "rt.npu.Hardware of your own"
        )
    return PRESETS[preset]


_apply(_DEFAULT)

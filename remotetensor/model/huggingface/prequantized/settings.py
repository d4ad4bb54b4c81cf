"""Checked reads of a checkpoint's quantization config."""

from collections.abc import Collection
from typing import Any

Settings = dict[str, Any]

_REQUIRED: Any = object()


def unsupported(what: str) -> ValueError:
    return ValueError(f"cannot load this quantized checkpoint: {what}")


def setting(settings: Any, key: str, kind: type, default: Any = _REQUIRED) -> Any:
    """A null is the same as a missing key."""
    if not isinstance(settings, dict):
        raise unsupported(f"its config has {settings!r} in place of an object with `{key}`")
    if (value := settings.get(key)) is None:
        if default is _REQUIRED:
            raise unsupported(f"its config has no `{key}`")
        return default
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise unsupported(f"its `{key}` is {value!r}, which is not of type {kind.__name__}")
    return value


def one_of(settings: Any, key: str, choices: Collection[Any], default: Any = _REQUIRED) -> Any:
    value = setting(settings, key, type(next(iter(choices))), default)
    value = value.lower() if isinstance(value, str) else value
    if value not in choices:
        known = ", ".join(map(repr, choices))
        raise unsupported(f"its `{key}` is {value!r}, and the supported ones are {known}")
    return value


def group_size_in(settings: Any, default: Any = _REQUIRED) -> int:
    """-1 stands for a whole row."""
    size: int = setting(settings, "group_size", int, default)
    if size < 1 and size != -1:
        raise unsupported(f"its `group_size` is {size}, which is neither positive nor -1")
    return size


def within(group_size: int, cols: int) -> int:
    return cols if group_size == -1 else min(group_size, cols)


def layout_in(settings: Settings, keys: Collection[str], choices: Collection[str]) -> str:
    """The tools have had several keys for it. The first choice is the default."""
    named = {one_of(settings, key, choices) for key in keys if settings.get(key) is not None}
    if len(named) > 1:
        raise unsupported(f"its config names the formats {' and '.join(sorted(named))}")
    return named.pop() if named else next(iter(choices))


def variants_in(settings: Settings) -> list[Settings]:
    """The settings, then each of GPTQModel's `dynamic` overrides of them.

    A layer's shapes tell which one it has. The overrides' patterns would not, because they name the
    modules as they were in the quantizing process.
    """
    for key, feature in {
        "rotation": "a rotation of the activations",
        "activation": "activations in a narrow float",
        "adapter": "an adapter that corrects the weights",
        "is_marlin_format": "Marlin's layout",
    }.items():
        if settings.get(key):
            raise unsupported(f"its `{key}` asks for {feature}, which is not supported")
    dynamic = setting(settings, "dynamic", dict, {})
    overrides = (setting(dynamic, key, dict, {}) for key in dynamic if not key.startswith("-:"))
    return [settings, *(settings | override for override in overrides)]

"""Nested arguments, with a graph's values among them."""

from collections.abc import Callable
from typing import Any

import torch

from remotetensor.graph.ir.info import Info


class Value:
    info: Info


def substitute(value: Any, convert: Callable[[Any], Any], kind: Any = Value) -> Any:
    """Copies nested arguments, with `convert` applied to each item of a kind."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [substitute(item, convert, kind) for item in value]
        if type(value) is torch.Size and all(type(item) is int for item in items):
            return torch.Size(items)  # `x.new(size)` reads a mere tuple as data.
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: substitute(item, convert, kind) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*substitute((value.start, value.stop, value.step), convert, kind))
    return value


def values_in(arguments: Any) -> list[Any]:
    found: dict[Value, None] = {}
    substitute(arguments, found.setdefault)
    return list(found)

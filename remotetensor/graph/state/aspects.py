"""Reads and writes a part of an object's state, without running any method of its class."""

import collections
import dataclasses
import functools
import gc
import itertools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from remotetensor.backend import native

Reading = native.Reading


class Aspect(NamedTuple):
    """A part of an object's state, which reads as a tuple."""

    reading: Reading
    argument: Any = None
    write: Callable[[Any, Sequence[Any]], object] | None = None
    """Makes an object read as these values. None if no code can write to it."""
    can_change: bool = True

    def read(self, subject: Any) -> tuple[Any, ...]:
        return native.read_state(self.reading, subject, self.argument)


def same_values(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(native.same_value, a, b))


@dataclasses.dataclass(slots=True, eq=False)
class Fact:
    subject: Any
    aspect: Aspect
    values: tuple[Any, ...]

    def now(self) -> tuple[Any, ...]:
        return self.aspect.read(self.subject)

    def has_changed(self) -> bool:
        return not same_values(self.values, self.now())


Change = tuple[Fact, tuple[Any, ...]]
"""With what its subject has come to hold."""


def called(read: Callable[[Any], Any], write: Any = None) -> Aspect:
    return Aspect(Reading.CALL, read, write)


def _write_attributes(subject: Any, values: Sequence[Any]) -> None:
    now = ATTRIBUTES.read(subject)
    for name, old, new in zip(("__class__", "__dict__"), now, values, strict=True):
        if old is not new:
            object.__setattr__(subject, name, new)


def as_dict(flat: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def changed_keys(before: Sequence[Any], after: Sequence[Any]) -> list[Any]:
    old, new = as_dict(before), as_dict(after)
    kept = old.keys() & new.keys()
    return [x for x in old | new if x not in kept or not native.same_value(old[x], new[x])]


def dict_class(table: dict[Any, Any]) -> Any:
    return collections.OrderedDict if issubclass(type(table), collections.OrderedDict) else dict


def set_items(table: dict[Any, Any], flat: Sequence[Any]) -> None:
    put = dict_class(table).__setitem__
    for at in range(0, len(flat), 2):
        put(table, flat[at], flat[at + 1])


def _delete_items(table: dict[Any, Any], keys: Sequence[Any]) -> None:
    for key in keys:
        if dict.__contains__(table, key):
            dict_class(table).__delitem__(table, key)


def _write_items(table: dict[Any, Any], flat: Sequence[Any]) -> None:
    if dict.__len__(table):  # Only what is out of order goes: another thread may be reading.
        keys, now = flat[::2], ITEMS.read(table)[::2]
        same = itertools.takewhile(bool, map(native.same_value, keys, now))
        _delete_items(table, now[sum(same) :])
    if dict_class(table) is dict:
        dict.update(table, zip(flat[::2], flat[1::2], strict=True))
    else:
        set_items(table, flat)


def writes(aspect: Aspect, before: Sequence[Any], after: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The functions, each with its values, that take an object from one reading to the other.

    They leave a dictionary's other entries alone, which another thread may assign meanwhile.
    """
    if aspect is ITEMS:
        old, new, changed = as_dict(before), as_dict(after), changed_keys(before, after)
        if same_values([x for x in old | new if x in new], after[::2]):
            gone = [key for key in changed if key not in new]
            given = [x for key in changed if key in new for x in (key, new[key])]
            return [x for x in ((_delete_items, gone), (set_items, given)) if x[1]]
    return [(aspect.write, after)]


def _write_optional(put: Any, remove: Any, subject: Any, values: Sequence[Any]) -> None:
    if values:
        put(subject, values[0])
    else:
        remove(subject)


def read_optional(get: Any, subject: Any) -> tuple[Any, ...]:
    try:
        return (get(subject),)
    except (AttributeError, ValueError, LookupError):
        return ()


def slot(descriptor: Any) -> Aspect:
    write = functools.partial(_write_optional, descriptor.__set__, descriptor.__delete__)
    return called(functools.partial(read_optional, descriptor.__get__), write)


def entry(key: Any) -> Aspect:
    write = functools.partial(
        _write_optional,
        lambda table, value: dict.__setitem__(table, key, value),
        lambda table: dict.pop(table, key, None),
    )
    return Aspect(Reading.ENTRY, key, write)


def class_items(cls: type) -> Aspect:
    """Of `class_dict(cls)`, which only the class itself may write to."""

    def write(table: dict[str, Any], flat: Sequence[Any]) -> None:
        wanted = as_dict(flat)
        for name in table.keys() - wanted.keys():
            type.__delattr__(cls, name)
        for name, value in wanted.items():
            if name not in table or table[name] is not value:
                type.__setattr__(cls, name, value)

    return Aspect(Reading.ITEMS, None, write)


def class_dict(cls: type) -> dict[str, Any]:
    table: dict[str, Any] = gc.get_referents(type.__dict__["__dict__"].__get__(cls))[0]
    return table


def _local_dict(local: threading.local) -> dict[str, Any]:
    table: dict[str, Any] = threading.local.__getattribute__(local, "__dict__")
    return table


ATTRIBUTES = Aspect(Reading.ATTRIBUTES, None, _write_attributes)
ITEMS = Aspect(Reading.ITEMS, None, _write_items)
ELEMENTS = Aspect(Reading.ELEMENTS, can_change=False)
LAYOUT = Aspect(Reading.LAYOUT, False)
CELL = Aspect(Reading.CELL, None, slot(vars(types.CellType)["cell_contents"]).write)
LINEAGE = called(lambda cls: (cls.__name__, *cls.__mro__))
ANSWER = called(lambda query: (query(),))
"""Of a function that takes nothing."""
FUNCTION = Aspect(Reading.FUNCTION)
LOCAL = called(lambda x: ITEMS.read(_local_dict(x)), lambda x, v: _write_items(_local_dict(x), v))

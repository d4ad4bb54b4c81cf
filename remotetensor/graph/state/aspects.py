"""How each kind of object is read and written, without running any method of its class."""

import collections
import contextvars
import dataclasses
import datetime
import decimal
import functools
import gc
import inspect
import itertools
import operator
import random
import re
import threading
import types
import typing
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.lib.array_utils import byte_bounds

from remotetensor._torch import tracing
from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import native
from remotetensor.core import storage
from remotetensor.graph.state import purity

Reading = native.Reading

MAX_ARRAY_BYTES = 1 << 20
"""Every call compares an array's bytes, so a larger one counts as unreadable."""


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


def called(read: Callable[[Any], Any], write: Any = None) -> Aspect:
    return Aspect(Reading.CALL, read, write)


def _immutable(read: Callable[[Any], Any]) -> Aspect:
    return Aspect(Reading.CALL, read, can_change=False)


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


def _read_optional(get: Any, subject: Any) -> tuple[Any, ...]:
    try:
        return (get(subject),)
    except (AttributeError, ValueError, LookupError):
        return ()


def _slot(descriptor: Any) -> Aspect:
    write = functools.partial(_write_optional, descriptor.__set__, descriptor.__delete__)
    return called(functools.partial(_read_optional, descriptor.__get__), write)


def _refilling(base: Any, fill: Any) -> Callable[[Any, Sequence[Any]], None]:
    def write(subject: Any, values: Sequence[Any]) -> None:
        base.clear(subject)
        fill(subject, values)

    return write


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


def _read_context(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    """Its value, and then its value or default."""
    return variable.get(_read_context), *_read_optional(contextvars.ContextVar.get, variable)


def _read_array(array: Any) -> tuple[Any, ...]:
    return array.dtype.str, repr(array.shape), numpy.ndarray.tobytes(array)


def _write_array(array: Any, values: Sequence[Any]) -> None:
    array[...] = numpy.frombuffer(values[2], array.dtype).reshape(array.shape)


def _local_dict(local: threading.local) -> dict[str, Any]:
    table: dict[str, Any] = threading.local.__getattribute__(local, "__dict__")
    return table


ATTRIBUTES = Aspect(Reading.ATTRIBUTES, None, _write_attributes)
ITEMS = Aspect(Reading.ITEMS, None, _write_items)
ELEMENTS = Aspect(Reading.ELEMENTS, can_change=False)
LAYOUT = Aspect(Reading.LAYOUT, False)
CELL = Aspect(Reading.CELL, None, _slot(vars(types.CellType)["cell_contents"]).write)
LINEAGE = called(lambda cls: (cls.__name__, *cls.__mro__))
ANSWER = called(lambda query: (query(),))
"""Of a function that takes nothing."""
FUNCTION = Aspect(Reading.FUNCTION)
LOCAL = called(lambda x: ITEMS.read(_local_dict(x)), lambda x, v: _write_items(_local_dict(x), v))
_REFERENTS = _immutable(gc.get_referents)
_OWNER = _immutable(lambda method: (method.__self__, method.__name__))
_TEXT = _immutable(lambda value: (repr(value),))
_DEQUE: Any = collections.deque
_DEQUE_ITEMS = called(lambda x: tuple(_DEQUE.__iter__(x)), _refilling(_DEQUE, _DEQUE.extend))
_CONTEXT = called(_read_context, lambda variable, values: variable.set(values[0]))

# By the class in C that gives an object its layout.
_BY_BASE: dict[Any, tuple[Aspect, ...]] = {
    **dict.fromkeys((object, types.SimpleNamespace, int, float, str, bytes), ()),
    torch.Tensor.__base__: (),
    random.Random.__base__: (),  # Only its methods use its state, and none of them is pure.
    dict: (ITEMS,),
    collections.OrderedDict: (ITEMS,),
    collections.defaultdict: (ITEMS, _slot(vars(collections.defaultdict)["default_factory"])),
    list: (Aspect(Reading.ELEMENTS, None, lambda x, v: list.__setitem__(x, slice(None), v)),),
    set: (Aspect(Reading.MEMBERS, None, _refilling(set, set.update)),),
    frozenset: (_immutable(lambda x: tuple(frozenset.__iter__(x))),),
    _DEQUE: (_immutable(lambda x: (x.maxlen,)), _DEQUE_ITEMS),
    bytearray: (called(lambda x: (bytes(x),), lambda x, v: x.__setitem__(slice(None), v[0])),),
    numpy.ndarray: (called(_read_array, _write_array),),
    slice: (_immutable(operator.attrgetter("start", "stop", "step")),),
    range: (_TEXT,),
    complex: (_TEXT,),
    functools.partial: (_immutable(operator.attrgetter("func", "args", "keywords")),),
    types.MethodType: (_immutable(operator.attrgetter("__func__", "__self__")),),
    types.BuiltinMethodType: (_OWNER,),
    types.MethodWrapperType: (_OWNER,),
    weakref.ref: (_immutable(lambda x: (weakref.ref.__call__(x),)),),  # Guards keep it alive.
    contextvars.ContextVar: (_CONTEXT,),
    threading.local: (LOCAL,),
    **dict.fromkeys((property, staticmethod, classmethod, types.MappingProxyType), (_REFERENTS,)),
    **dict.fromkeys((operator.attrgetter, operator.itemgetter), (_REFERENTS,)),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), (_REFERENTS,)),
    operator.methodcaller: (_REFERENTS,),
}

VALUES = frozenset((type(None), bool, int, float, str, bytes, torch.device))
"""Equal ones stand for one another."""

_ANNOTATIONS = map(
    type, (typing.ClassVar, typing.ClassVar[int], typing.Hashable, typing.TypeVar("_"))
)

# Nothing that Python can read of these changes. Torch reads a generator when the graph runs.
_STATELESS = (
    *(type(...), type(NotImplemented), types.CodeType, types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, type(vars(Aspect)["reading"])),
    *(
        type(datetime.datetime_CAPI),
        re.Pattern,
        decimal.Decimal,
        datetime.date,
        datetime.time,
        datetime.timedelta,
    ),
    *(type(threading.Lock()), type(threading.RLock())),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo),
    *(torch.Generator, type(torch.FloatTensor), type(torch.ops), type(torch.ops.aten)),
    *(type(torch.ops.aten.t), type(torch.ops.aten.t.default)),
    *(dataclasses.Field, inspect.Signature, *_ANNOTATIONS, *tracing.STATELESS),
    *(numpy.dtype, numpy.ufunc, type(numpy.sum)),
)

_HEAP, _IMMUTABLE = 1 << 9, 1 << 8


def is_mutable(cls: type) -> bool:
    return cls.__flags__ & (_HEAP | _IMMUTABLE) == _HEAP


def is_stateless(value: Any) -> bool:
    cls = type(value)
    if cls in VALUES or cls is object or (cls is tuple and not value):
        return True
    if cls is types.BuiltinFunctionType:
        is_unbound = value.__module__ is not None or issubclass(type(value.__self__), type | None)
        return is_unbound or purity.must_be_seen(value)
    return issubclass(cls, _STATELESS) or tracing.is_enumeration(cls)


def base_in_c(cls: Any) -> Any:
    while is_mutable(cls) and type(class_dict(cls).get("__new__")) is not types.BuiltinFunctionType:
        cls = cls.__base__
    return cls


def is_under(array: Any, tensor: torch.Tensor) -> bool:
    """Whether a tensor lies in the memory of an array or a bytearray."""
    with disable_torch_function():
        if not storage.is_in_host_memory(tensor):
            return False
        memory = tensor.untyped_storage()
    start, end = byte_bounds(numpy.asarray(array))
    return start < memory.data_ptr() + memory.nbytes() and memory.data_ptr() < end


def is_array(value: Any) -> bool:
    return issubclass(type(value), numpy.ndarray | bytearray)


def aspects_of(value: Any) -> dict[Aspect, str | None] | None:
    """All of its state, each part with its attribute's name. None if some cannot be read."""
    if issubclass(type(value), numpy.ndarray) and (
        value.dtype.hasobject or value.nbytes > MAX_ARRAY_BYTES
    ):
        return None
    return _aspects_of_class(type(value))


_known = weakref.WeakKeyDictionary[type, Any]()


def _aspects_of_class(cls: type) -> dict[Aspect, str | None] | None:
    if cls in _known:
        known: dict[Aspect, str | None] = _known[cls]
        return known
    base = base_in_c(cls)
    own = (ELEMENTS,) if issubclass(base, tuple) else _BY_BASE.get(base)
    own = (_TEXT,) if issubclass(base, numpy.number | numpy.bool_) else own
    if own is None:
        return None
    slots = {
        _slot(member): name
        for each in filter(is_mutable, cls.__mro__)
        for name, member in class_dict(each).items()
        if type(member) is types.MemberDescriptorType and member.__objclass__ is each is not base
    }
    # A thread-local's dictionary is another on each thread.
    aspects = dict.fromkeys(own if base is threading.local else (ATTRIBUTES, *own)) | slots
    if not slots:  # They would keep their class alive.
        _known[cls] = aspects
    return aspects

"""Which aspects each kind of object has, and which objects have no state at all."""

import collections
import contextvars
import dataclasses
import datetime
import decimal
import functools
import gc
import inspect
import operator
import random
import re
import threading
import types
import typing
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from numpy.lib.array_utils import byte_bounds

from remotetensor._torch import tracing
from remotetensor._torch.modes import disable_torch_function
from remotetensor.core import storage
from remotetensor.graph.state import purity
from remotetensor.graph.state.aspects import (
    ATTRIBUTES,
    ELEMENTS,
    ITEMS,
    LOCAL,
    Aspect,
    Reading,
    called,
    class_dict,
    read_optional,
    slot,
)

MAX_ARRAY_BYTES = 1 << 20
"""Every call compares an array's bytes, so a larger one counts as unreadable."""


def _immutable(read: Callable[[Any], Any]) -> Aspect:
    return Aspect(Reading.CALL, read, can_change=False)


def _refilling(base: Any, fill: Any) -> Callable[[Any, Sequence[Any]], None]:
    def write(subject: Any, values: Sequence[Any]) -> None:
        base.clear(subject)
        fill(subject, values)

    return write


def _read_context(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    """Its value, and then its value or default."""
    return variable.get(_read_context), *read_optional(contextvars.ContextVar.get, variable)


def _read_array(array: Any) -> tuple[Any, ...]:
    return array.dtype.str, repr(array.shape), numpy.ndarray.tobytes(array)


def _write_array(array: Any, values: Sequence[Any]) -> None:
    array[...] = numpy.frombuffer(values[2], array.dtype).reshape(array.shape)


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
    collections.defaultdict: (ITEMS, slot(vars(collections.defaultdict)["default_factory"])),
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
        slot(member): name
        for each in filter(is_mutable, cls.__mro__)
        for name, member in class_dict(each).items()
        if type(member) is types.MemberDescriptorType and member.__objclass__ is each is not base
    }
    # A thread-local's dictionary is another on each thread.
    aspects = dict.fromkeys(own if base is threading.local else (ATTRIBUTES, *own)) | slots
    if not slots:  # They would keep their class alive.
        _known[cls] = aspects
    return aspects

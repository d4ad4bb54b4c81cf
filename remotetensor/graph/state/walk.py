"""Follows objects to all that they hold, and notes each one's state.

An instance or a container is followed whole. The attributes of libraries' modules and classes are
followed only by the names that have been mentioned, or there would be no end.
"""

import abc
import collections
import functools
import gc
import logging
import sys
import types
import weakref
from collections.abc import Iterable, Sequence, Set
from typing import Any

import torch

from remotetensor._torch import compiler, custom_functions, tracing
from remotetensor._torch.modules import TABLES_FOR_SAVING
from remotetensor.core.growing import settle
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.state import aspects, code_names, objects, purity
from remotetensor.graph.state.aspects import ATTRIBUTES, ITEMS, Aspect, Fact
from remotetensor.graph.state.hazards import Hazards
from remotetensor.graph.state.variables import LRU_CACHE, MAX_VALUES, Transparent
from remotetensor.weights import WrappedWeight
from remotetensor.weights.identity import user_attributes

# A longer container's strings are a vocabulary or the like, and not names of attributes.
_MAX_NAMES = 64

_CALLING_FROM_C = (functools.partial, collections.defaultdict, types.MethodType, LRU_CACHE)
_CACHED_RESULTS = aspects.called(lambda cached: sorted(gc.get_referents(cached), key=id))
_DEFINITIONS = (type, types.FunctionType, types.ModuleType, type(None))


def _is_callable_object(value: Any) -> bool:
    return callable(value) and type(value) is not types.FunctionType


def _has_attributes(table: collections.OrderedDict[Any, Any]) -> bool:
    """Asking for its `__dict__` would make one."""
    first = gc.get_referents(table)[:1]
    return bool(first) and type(first[0]) is dict and bool(vars(table))


class Walk:
    def __init__(self, variables: dict[int, Any]) -> None:
        self.variables = variables
        """In the order found. The first is the call's arguments."""
        self.facts: list[Fact] = []
        self.constants: dict[int, Any] = {}
        self.memoized: set[types.CodeType] = set()
        """The code of the functions behind an `lru_cache`."""
        self.names: set[str] = set()
        self._unnamed = collections.defaultdict[str, list[Any]](list)
        self._functions = collections.defaultdict[types.CodeType, dict[int, Any]](dict)
        self._run: set[types.CodeType] = set()
        self._held_modules: list[tuple[None, Any]] = []
        """The libraries' that are in some object, where any code might find them."""
        self._entries: dict[tuple[int, str], Fact] = {}
        self._holders = collections.defaultdict[int, list[Any]](list)
        self._unreadable, self._impure = Hazards(self._holders), Hazards(self._holders)
        self._texts: set[str] = set()
        self._passed = {"__defaults__"}
        self.computes_names = self._may_call_from_c = False
        self._weak: list[weakref.ref[Any]] = []
        self._pending = collections.deque[Any]()
        self._count = 0

    def note(self, subject: Any, aspect: Aspect) -> tuple[Any, ...]:
        self.facts.append(fact := Fact(subject, aspect, aspect.read(subject)))
        self._count += len(fact.values) + 1
        if self._count > MAX_VALUES:
            raise GraphError(f"its code can reach over {MAX_VALUES:,} values, too many to check")
        return fact.values

    def _entry(self, table: dict[str, Any], name: str) -> tuple[Any, ...]:
        if compiler.is_compiling_flag(table, name):  # The tracer sets it, as may another thread.
            return ()
        if (id(table), name) not in self._entries:
            self.note(table, aspects.entry(name))
            self._entries[id(table), name] = self.facts[-1]
        return self._entries[id(table), name].values

    def mention(self, names: Iterable[str]) -> None:
        for name in set(names) - self.names:
            self.names.add(name)
            for value in self._unnamed.pop(name, ()):
                self._reach(value, name)

    def _follow_by_name(
        self, found: list[tuple[Any, Any]], names: Set[str], with_absent: bool = False
    ) -> None:
        """From a library's module, a piece of code gets only what it names itself.

        What it gets is added to `found`.
        """
        seen = set()
        for name, value in found:
            if not code_names.is_library_module(value):
                self._reach(value, name)
            elif id(value) not in seen:
                seen.add(id(value))
                self._reach(type(value), None)
                table = ATTRIBUTES.read(value)[1]
                wanted = {*names, "__getattr__"}
                for attribute in wanted if with_absent else table.keys() & wanted:
                    found += [(attribute, x) for x in self._entry(table, attribute)]

    def _reach(self, value: Any, holder: Any) -> None:
        """`holder` is the name of the attribute that holds it, or else the container."""
        if type(value) is str:
            self._texts.update(names := code_names.names_in(value))
            return self.mention(names)
        if purity.must_be_seen(value):
            is_called = issubclass(type(holder), _CALLING_FROM_C) and callable(value)
            (self._unreadable if is_called else self._impure).add(holder, value)
        if type(value) is types.BuiltinMethodType and custom_functions.is_apply(value):
            self._reach(value.__self__, holder)
        if id(value) not in self.variables and objects.is_stateless(value):
            if type(value) is torch.Generator:
                self.constants[id(value)] = value
            return None
        is_new = id(value) not in self._holders
        holders = self._holders[id(value)]
        if holder is not None:
            holders.append(holder)
            self._unreadable.add_holder(holder, value)
            self._impure.add_holder(holder, value)
        if is_new and value is not sys.modules:
            if id(value) not in self.variables:
                self.constants[id(value)] = value
            self._pending.append(value)
        return None

    def _drain(self) -> None:
        while self._pending or self._weak:
            if self._pending:
                self._open(self._pending.popleft())
            else:
                self._open_weak(self._weak.pop())
        self._unreadable.check(None if self.computes_names else self.names)
        if self._may_call_from_c:
            self._impure.check(self._passed)

    def _open_weak(self, reference: weakref.ref[Any]) -> None:
        """Guards would keep its object alive, which is harmless only for a part of the model."""
        value = weakref.ref.__call__(reference)
        is_part = issubclass(type(value), torch.Tensor | torch.nn.Module | dict)
        if issubclass(type(value), _DEFINITIONS) or (is_part and id(value) in self._holders):
            self._open_instance(reference)
        else:
            self._unreadable.add(reference, reference)

    def _open(self, value: Any) -> None:
        cls = type(value)
        if objects.is_mutable(cls):
            if issubclass(cls, Transparent):
                return self._reach(value.wrapped, value)
            self._reach(cls, None)
        if any(value is context for context in tracing.HIDING_CALLS):
            self._unreadable.add(value, value)
        elif issubclass(cls, type):
            self._open_class(value)
        elif cls is types.FunctionType:
            self._register(value)
            self._open_namespace(vars(value), whole=False)
            if not code_names.is_library(value.__module__):  # Its signature may be read.
                self.note(value, aspects.FUNCTION)
        elif cls is LRU_CACHE:
            self._open_cache(value)
        elif code_names.is_library_module(value):
            self._held_modules.append((None, value))
            for code in list(self._run):
                self._follow_by_name([(None, value)], code_names.names_of(code).attributes)
        elif issubclass(cls, types.ModuleType | logging.Logger):
            self._open_namespace(ATTRIBUTES.read(value)[1], issubclass(cls, types.ModuleType))
        elif issubclass(cls, weakref.ref) and id(value) not in self.variables:
            self._weak.append(value)
        else:
            self._open_instance(value)
        return None

    def _open_instance(self, value: Any) -> None:
        settle(value)
        parts = objects.aspects_of(value)
        if parts is None:
            self._unreadable.add(value, value)
        may_vary = objects.is_mutable(type(value)) or id(value) in self.variables
        for aspect, name in (parts or {}).items():
            self._open_aspect(value, aspect, name, may_vary)

    def _open_aspect(self, value: Any, aspect: Aspect, name: str | None, may_vary: bool) -> None:
        if aspect is not ATTRIBUTES:
            values = self.note(value, aspect)
            if aspect is aspects.LOCAL:
                return self._reach_attributes(values)
            for each in values:
                if type(each) is not str or len(values) <= _MAX_NAMES:
                    self._reach(each, name or value)
            return None
        if type(value) is collections.OrderedDict and not (may_vary or _has_attributes(value)):
            return None  # A model has thousands, as tables of hooks.
        table = (self.note(value, aspect) if may_vary else aspect.read(value))[1]
        if table is None or id(table) in self._holders:
            return None
        self._holders[id(table)] = []
        if id(table) not in self.variables:
            self.constants[id(table)] = table
        flat = self.note(table, ITEMS)
        if issubclass(type(value), WrappedWeight):  # Its parts are for the graph to look up.
            self._entry(vars(value.shared), "successor")
            flat = ITEMS.read(user_attributes(value))
        return self._reach_attributes(flat)

    def _reach_attributes(self, flat: Sequence[Any]) -> None:
        for name, value in zip(flat[::2], flat[1::2], strict=True):
            if name in TABLES_FOR_SAVING and name not in self.names:
                self._unnamed[name].append(value)
            else:
                self._reach(value, str(name))

    def _open_namespace(self, table: dict[str, Any], whole: bool, aspect: Aspect = ITEMS) -> None:
        flat = self.note(table, aspect)
        self.constants[id(table)] = table
        for name, value in zip(flat[::2], flat[1::2], strict=True):
            is_special = str(name).startswith("__")
            if name in self.names or (_is_callable_object(value) if is_special else whole):
                self._reach(value, str(name))
            else:
                self._unnamed[name].append(value)

    def _open_class(self, cls: type) -> None:
        if not objects.is_mutable(cls) or tracing.is_dynamos_table(cls):
            return
        if cls is torch.autograd.Function and not custom_functions.APPLY_IS_PYTHON:
            return self._reach(cls.__base__, None)  # The tracer has replaced its `apply`.
        table = aspects.class_dict(cls)
        self._open_namespace(
            table, not code_names.is_library(table.get("__module__")), aspects.class_items(cls)
        )
        for base in cls.__mro__[1:]:
            self._reach(base, None)
        if not code_names.is_library(table.get("__module__")):
            self.note(cls, aspects.LINEAGE)
            if type(cls) is abc.ABCMeta:  # Any class may be registered as its subclass.
                self.note(abc.get_cache_token, aspects.ANSWER)
        for member in table.values():  # Python finds some methods by names that no code mentions.
            is_wrapper = issubclass(type(member), property | staticmethod | classmethod)
            for function in gc.get_referents(member) if is_wrapper else (member,):
                if type(function) is types.FunctionType:
                    self._register(function)

    def _open_cache(self, cached: Any) -> None:
        """Its entries must stay. Others may join them."""
        function = cached.__wrapped__
        self.memoized.add(getattr(function, "__code__", None))  # type: ignore[arg-type]
        parts = [x for x in gc.get_referents(cached) if x is not vars(cached)]
        table = [x for x in parts if type(x) is dict][-1]
        for key in table:
            self.note(table, aspects.entry(key))
        if cached.cache_parameters()["maxsize"] is None:  # Otherwise they are among the parts.
            parts += ITEMS.read(table)
        elif not code_names.is_library(getattr(function, "__module__", None)):
            self.note(
                cached, _CACHED_RESULTS
            )  # A full cache uses an entry again for another result.
        for part in parts:
            if part is not table:
                self._reach(part, cached)

    def _register(self, function: types.FunctionType) -> None:
        known = self._functions[function.__code__]
        if id(function) not in known:
            known[id(function)] = function
            if function.__code__ in self._run:
                self._open_function(function)

    def _open_function(self, function: types.FunctionType) -> None:
        code, _, _, *defaults = self.note(function, aspects.FUNCTION)
        self.mention(("__defaults__", *code.co_freevars))
        for value in defaults:
            self._reach(value, "__defaults__")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.constants:
                self.constants[id(cell)] = cell
                for value in self.note(cell, aspects.CELL):
                    self._reach(value, name)

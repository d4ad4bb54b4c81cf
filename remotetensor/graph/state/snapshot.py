"""Finds every object that running code can reach, and notes what each held before it could write.

It starts from the function and its arguments, and takes in each piece of code as that begins to
run. An instance or a container is followed whole. Globals, and the attributes of libraries' modules
and classes, are followed only by the names that the code mentions, or there would be no end.
"""

import abc
import collections
import dataclasses
import enum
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
from remotetensor.graph.state import aspects, code_names, purity
from remotetensor.graph.state.aspects import ATTRIBUTES, ITEMS, Aspect
from remotetensor.graph.state.hazards import Hazards, Unreadable
from remotetensor.weights import WrappedWeight
from remotetensor.weights.identity import user_attributes

MAX_VALUES = 500_000

# A longer container's strings are a vocabulary or the like, and not names of attributes.
_MAX_NAMES = 64

_LRU_CACHE = type(functools.cache(int))
_CALLING_FROM_C = (functools.partial, collections.defaultdict, types.MethodType, _LRU_CACHE)
_CACHED_RESULTS = aspects.called(lambda cached: sorted(gc.get_referents(cached), key=id))
_BACK_DOORS = {"__globals__", "__builtins__", "__closure__"}
_DEFINITIONS = (type, types.FunctionType, types.ModuleType, type(None))


class Transparent:
    """A wrapper that, while its thread traces, does nothing but call what it wraps."""

    wrapped: Any


# An argument of these kinds must be the very same one. Any other need only be alike.
_CONSTANT_KINDS = (
    *(type, types.ModuleType, types.FunctionType, _LRU_CACHE, torch.nn.Module, logging.Logger),
    *(enum.Enum, int, float, str, bytes, WrappedWeight, Transparent),
)


@dataclasses.dataclass(slots=True, eq=False)
class Fact:
    subject: Any
    aspect: Aspect
    values: tuple[Any, ...]

    def now(self) -> tuple[Any, ...]:
        return self.aspect.read(self.subject)

    def has_changed(self) -> bool:
        return not aspects.same_values(self.values, self.now())


Change = tuple[Fact, tuple[Any, ...]]
"""With what its subject has come to hold."""


def find_variables(roots: list[Any]) -> dict[int, Any]:
    """By id, those of some objects and their contents that need only be alike in another call."""
    found: dict[int, Any] = {}
    for value in roots:
        if id(value) in found or aspects.is_stateless(value):
            continue
        if not issubclass(type(value), _CONSTANT_KINDS) and (parts := aspects.aspects_of(value)):
            found[id(value)] = value
            roots += (x for aspect in parts for x in aspect.read(value))
        if len(roots) > MAX_VALUES:
            raise GraphError(f"its arguments hold over {MAX_VALUES:,} values, too many to check")
    return found


def _is_callable_object(value: Any) -> bool:
    return callable(value) and type(value) is not types.FunctionType


def _has_attributes(table: collections.OrderedDict[Any, Any]) -> bool:
    """Asking for its `__dict__` would make one."""
    first = gc.get_referents(table)[:1]
    return bool(first) and type(first[0]) is dict and bool(vars(table))


class Snapshot:
    def __init__(self, function: Any, arguments: Any, varying: Iterable[Any] = ()) -> None:
        """`varying` is state that is another object in each call, and so is like an argument."""
        self.facts: list[Fact] = []
        self.arguments, self.varying = arguments, {id(value): value for value in varying}
        self.variables = find_variables([arguments, *self.varying.values()])
        """In the order found. The first is `arguments`."""
        self.inputs = [x for x in self.variables.values() if isinstance(x, torch.Tensor)]
        self.integers: list[Any] = []
        """The last of the variables: the symbols that stand for ints."""
        self.is_outdated = False
        """Whether code has run that will not run again, as a module's does when it is imported."""
        self.constants: dict[int, Any] = {}
        self.memoized: set[types.CodeType] = set()
        """The code of the functions behind an `lru_cache`."""
        self.names: set[str] = set()
        self.listed: set[int] = set()
        """The ids of what was given to code that may take any attribute, as `vars` does."""
        self.risky_lines: dict[types.CodeType, dict[int, list[str]]] = {}
        """Those that name a way to an unreadable object. They count only if they run."""
        self._unnamed = collections.defaultdict[str, list[Any]](list)
        self._functions = collections.defaultdict[types.CodeType, dict[int, Any]](dict)
        self._entered: set[tuple[types.CodeType, int]] = set()
        self._run: set[types.CodeType] = set()
        self._held_modules: list[tuple[None, Any]] = []
        """The libraries' that are in some object, where any code might find them."""
        self._nested: set[types.CodeType] = set()
        self._entries: dict[tuple[int, str], Fact] = {}
        self._holders = collections.defaultdict[int, list[Any]](list)
        self._unreadable, self._impure = Hazards(self._holders), Hazards(self._holders)
        self._texts: set[str] = set()
        self._passed = {"__defaults__"}
        self.computes_names = self._may_call_from_c = False
        self._weak: list[weakref.ref[Any]] = []
        self._pending = collections.deque[Any]()
        self._count = 0
        for root in (function, arguments):
            self._reach(root, None)
        for root in (function, arguments):
            self._holders[id(root)].append(None)
        self._drain()

    def __contains__(self, value: Any) -> bool:
        """Whether it was there before the code ran."""
        is_old_function = type(value) is types.FunctionType and value.__code__ not in self._nested
        return id(value) in self.constants or id(value) in self.variables or is_old_function

    def unreached(self) -> set[int]:
        """The ids of the `varying` values that the code could not get at after all."""
        return self.varying.keys() & self.variables.keys() - self._holders.keys()

    def is_temporary(self, tensor: torch.Tensor) -> bool:
        """Whether the code made it and its memory, as `from_numpy(numpy.zeros(2))` does."""
        return tensor not in self and not any(aspects.is_under(x, tensor) for x in self.arrays())

    def arrays(self) -> list[Any]:
        return list(filter(aspects.is_array, (*self.constants.values(), *self.variables.values())))

    def changes(self) -> list[Change]:
        readings = ((fact, fact.now()) for fact in self.facts)
        return [(fact, now) for fact, now in readings if not aspects.same_values(fact.values, now)]

    def undo(self, changes: Sequence[Change]) -> None:
        for fact, now in changes:
            for write, values in aspects.writes(fact.aspect, now, fact.values):
                if write:
                    write(fact.subject, values)

    def is_unread(self, fact: Fact) -> bool:
        """Whether it is of a container that the code would have been stopped from reading."""
        has_variables = any(id(value) in self.variables for value in fact.values)
        return self._unreadable.is_inside(fact.subject) and not has_variables

    def knows(self, code: types.CodeType) -> bool:
        return code in self._functions or code in self._nested

    def has_entered(self, frame: types.FrameType) -> bool:
        return (frame.f_code, id(frame.f_globals)) in self._entered

    def enter(self, frame: types.FrameType, can_watch_lines: bool) -> None:
        """Call it before the frame's code does anything for the first time."""
        code, scope = frame.f_code, frame.f_globals
        self._entered.add((code, id(scope)))
        is_library = code_names.is_library(scope.get("__name__"))
        # A library's plain function, as NumPy's C code calls, has only its globals to read.
        if not (self.knows(code) or (is_library and code.co_freevars in ((), ("__class__",)))):
            raise GraphError(f"`{code.co_name}` was called by way of an object that cannot be read")
        names = code_names.names_of(code)
        self._run.add(code)
        self._nested.update(names.nested)
        risky = self._unreadable.names() & set(code.co_names) if can_watch_lines else set()
        if lines := code_names.lines_naming(code, risky):
            self.risky_lines[code] = lines
        unread = {name for some in lines.values() for name in some}
        if code is torch.nn.Module.__init__.__code__:  # As when a list of layers is sliced.
            unread |= TABLES_FOR_SAVING
        self.mention(names.attributes - unread)
        if not code_names.is_framework(scope.get("__name__")):
            self._passed |= names.passed
            self._may_call_from_c |= names.may_call_from_c
        for function in list(self._functions.get(code, {}).values()):
            self._open_function(function)
        imported = code_names.imported_names(names, scope)
        found: list[tuple[Any, Any]] = [(None, x) for name in imported for x in self.module(name)]
        for name in names.globals:
            values = self._entry(scope, name) or self._entry(frame.f_builtins, name)
            found += [(name, value) for value in values]
        found += self._held_modules
        if not is_library:
            self._follow_users_code(found, names)
        else:
            if "sys" in names.globals and "modules" in names.attributes:
                listed = (scope.get("__name__"), *names.attributes)
                found += [(None, sys.modules[x]) for x in listed if x in sys.modules]
            self._follow_by_name(found, names.attributes)
        self._drain()

    def _follow_users_code(self, found: list[tuple[Any, Any]], names: code_names.CodeNames) -> None:
        """With more care than a library's, of which there is too much."""
        self.computes_names |= names.computes_names
        self._follow_by_name(found, names.attributes, names.looks_up)
        if names.computes_names:
            self._drain()
            self._follow_by_name(found, self._texts | names.attributes, names.looks_up)
        doors = [("modules", "sys.modules") for _, value in found if value is sys.modules]
        for name, door in (*doors, *((x, x) for x in _BACK_DOORS & names.attributes)):
            raise Unreadable(name, f"it reads `{door}`, which a graph cannot follow")

    def module(self, name: str) -> tuple[Any, ...]:
        """The one that an import gives, if it is loaded."""
        if name in sys.modules and code_names.is_framework(name):
            return (sys.modules[name],)
        return self._entry(sys.modules, name)

    def mention(self, names: Iterable[str]) -> None:
        for name in set(names) - self.names:
            self.names.add(name)
            for value in self._unnamed.pop(name, ()):
                self._reach(value, name)

    def add(self, values: Iterable[Any], code: types.CodeType) -> None:
        """For the modules and names that some code has come by in ways that were not foreseen."""
        texts, modules = [], []
        for value in values:
            if type(value) is str:
                texts += code_names.names_in(value)
            elif issubclass(type(value), types.ModuleType):
                modules.append((None, value))
        if modules or not self.names.issuperset(texts):
            self.mention(texts)
            self._follow_by_name(modules, {*code_names.names_of(code).attributes, *texts})
            self._drain()

    def add_integer(self, symbol: Any) -> None:
        if id(symbol) not in self.variables:
            self.integers.append(symbol)
            self.variables[id(symbol)] = symbol
            self._holders[id(symbol)] = []  # So that it is never looked into.

    def include(self, value: Any) -> None:
        self._reach(value, None)
        self._drain()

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

    def _follow_by_name(
        self, found: list[tuple[Any, Any]], names: Set[str], with_absent: bool = False
    ) -> None:
        """From a library's module, a piece of code gets only what it names itself."""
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
        if id(value) not in self.variables and aspects.is_stateless(value):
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
        if aspects.is_mutable(cls):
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
        elif cls is _LRU_CACHE:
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
        parts = aspects.aspects_of(value)
        if parts is None:
            self._unreadable.add(value, value)
        may_vary = aspects.is_mutable(type(value)) or id(value) in self.variables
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
        if not aspects.is_mutable(cls) or tracing.is_dynamos_table(cls):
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
        code, *defaults = self.note(function, aspects.FUNCTION)
        self.mention(("__defaults__", *code.co_freevars))
        for value in defaults:
            self._reach(value, "__defaults__")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.constants:
                self.constants[id(cell)] = cell
                for value in self.note(cell, aspects.CELL):
                    self._reach(value, name)
